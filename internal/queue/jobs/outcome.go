package jobs

import "time"

// A Cause says why a job or an attempt did not succeed. It is empty after a success.
type Cause string

// The causes of a failure.
const (
	CauseExit        Cause = "exit"          // the command gave a status other than 0, or could not start
	CauseSignal      Cause = "signal"        // a signal ended the command
	CauseOutOfMemory Cause = "out_of_memory" // the command or the kernel said so
	CauseOverClaim   Cause = "over_claim"    // it took room that was promised to another job
	CauseTimeLimit   Cause = "time_limit"    // it passed --time, or waited longer than --timeout
	CauseDependency  Cause = "dependency"    // a job that it comes after did not succeed
	CauseReboot      Cause = "reboot"        // the machine restarted under it
	CausePreempted   Cause = "preempted"     // it gave way; only an attempt ends so, since its job waits again
	CauseStranded    Cause = "stranded"      // its SLURM allocation ended under it; never shown as a cause
)

// An Outcome is what came of running a job's command once.
type Outcome struct {
	Devices        []string
	Started, Ended time.Time
	Claim          int64         // on each device, at the end; 0 for whole GPUs or no claim
	Whole          bool          // it had its GPUs to itself
	Peak           int64         // the most that it was seen to use on one device; 0 if unknown
	PeakAt         time.Duration // how long it took to reach that; only the history keeps it
	Need           int64         // after it ran short of memory, the claim to try next; 0 for a whole GPU
	Status         int           // as a shell gives it
	Cause          Cause
}
