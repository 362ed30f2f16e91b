// Package sizing chooses claims from measured peaks, for --mem auto and for advice. It opens no
// file and reads no clock.
//
// A claim is a guess that is corrected both ways. It starts at the peak that earlier runs
// predict, plus a margin. If that is too much, the job gives the rest back once its own peak has
// settled. If it is too little, the job grows into free room, or fails and is run again with more.
package sizing

import (
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// A Run is an earlier attempt of the same script in the same folder.
type Run struct {
	Args   []string
	Sweep  string // the same for jobs that were submitted together, or ""
	State  State
	Peak   int64
	PeakAt time.Duration // how long after its start it reached the peak
	Need   int64         // if it ran short, the claim to try next; 0 for a whole GPU
}

// A State says how far the peak of a run can be believed.
type State int

// The states of a run.
const (
	Succeeded State = iota // the peak is what it needs
	Settled                // it still runs, and has stopped growing
	RanShort               // it needs more than the peak
	Failed                 // it may have ended before it took its memory
)

// A Choice is the claim for a job.
type Choice struct {
	Bytes  int64 // 0 for a whole GPU
	Why    string
	Unseen bool // nothing like it has been measured
	Trim   Trim
}

// A Trim says whether a job may lower its claim once its peak has settled.
type Trim struct {
	Allowed bool          `json:"allowed,omitempty"`
	Floor   int64         `json:"floor,omitempty"` // a peak that the job is known to reach
	After   time.Duration `json:"after,omitempty"` // by when runs like it have reached their peaks; 0 if none has ended
}

// How many of the latest runs count: of the very same command, and in all.
const (
	sameRuns = 5
	allRuns  = 200
)

// Choose returns the claim for the command args, which belongs to sweep, given the history of
// its script, oldest first. A claim above most becomes a whole GPU.
func Choose(args []string, sweep string, history []Run, most int64) Choice {
	runs := keep(history, func(r Run) bool { return r.State == RanShort || (r.State != Failed && r.Peak > 0) })
	choice := fromSameCommand(keep(runs, func(r Run) bool { return slices.Equal(r.Args, args) }))
	if choice.Why == "" {
		choice = fromSimilarCommands(args, sweep, runs)
	}
	if choice.Bytes > most {
		choice.Bytes = 0
	}
	return choice
}

// fromSameCommand returns the zero Choice if there are no runs.
func fromSameCommand(runs []Run) Choice {
	if len(runs) == 0 {
		return Choice{}
	}
	runs = latest(runs, sameRuns)
	peak := highestPeak(runs)
	last := runs[len(runs)-1]
	if last.State != RanShort {
		why := fmt.Sprintf("the same command peaked at %s in %s", size.Format(peak), text.Count(len(runs), "run"))
		return Choice{Bytes: WithMargin(peak), Why: why}
	}
	choice := Choice{Why: "the same command ran short of memory last time"}
	if last.Need > 0 {
		choice.Bytes = max(last.Need, WithMargin(peak))
	}
	return choice
}

func fromSimilarCommands(args []string, sweep string, runs []Run) Choice {
	runs = measured(runs)
	source := "this script with other arguments"
	if ofSweep := keep(runs, func(r Run) bool { return sweep != "" && r.Sweep == sweep }); len(ofSweep) > 0 {
		runs = ofSweep
		source = "its sweep"
	}
	if len(runs) == 0 {
		// Alone, it keeps its GPU. In a sweep, the others are waiting for the room.
		return Choice{Why: "no run of this command has been measured yet", Unseen: true, Trim: Trim{Allowed: sweep != ""}}
	}
	runs = latest(runs, allRuns)
	peak := predict(args, runs)
	return Choice{
		Bytes: WithMargin(peak),
		Why:   fmt.Sprintf("a peak of %s is expected from %s of %s", size.Format(peak), text.Count(len(runs), "run"), source),
		Trim:  Trim{Allowed: true, After: timeToPeak(runs)},
	}
}

// measured drops the runs that have no peak, and those that ran short and have been run again.
func measured(runs []Run) []Run {
	var kept []Run
	for _, run := range runs {
		kept = slices.DeleteFunc(kept, func(old Run) bool { return old.State == RanShort && slices.Equal(old.Args, run.Args) })
		if run.Peak > 0 {
			kept = append(kept, run)
		}
	}
	return kept
}

// timeToPeak returns by when a job like the runs should have reached its peak: half as late
// again as nine in ten of those that have ended. It returns 0 if none has.
func timeToPeak(runs []Run) time.Duration {
	var times []time.Duration
	for _, run := range latest(keep(runs, func(r Run) bool { return r.State != Settled && r.PeakAt > 0 }), 20) {
		times = append(times, run.PeakAt)
	}
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return times[len(times)*9/10] * 3 / 2
}

func keep(runs []Run, wanted func(Run) bool) []Run {
	return slices.DeleteFunc(slices.Clone(runs), func(r Run) bool { return !wanted(r) })
}

func latest(runs []Run, n int) []Run { return runs[max(0, len(runs)-n):] }

func highestPeak(runs []Run) (peak int64) {
	for _, run := range runs {
		peak = max(peak, run.Peak)
	}
	return peak
}

// WithMargin returns the claim for a peak: a tenth more, rounded up by at most a thirty-second.
func WithMargin(peak int64) int64 { return roundUp(peak+peak/10, 32) }

// Advice returns a claim for a peak that is easy to type: a tenth more, rounded up by at most a quarter.
func Advice(peak int64) int64 { return roundUp(peak+peak/10, 4) }

// Raise returns the claim to try after a job ran short of memory: half as much again as it had,
// or enough for what it is known to have wanted, if that is more.
func Raise(had, wanted int64) int64 { return max(roundUp(had+had/2, 4), Advice(wanted)) }

// roundUp rounds n up to a multiple of 1 GiB, 256 MiB, 64 MiB and so on: the largest that is at
// most one of so many parts of n.
func roundUp(n, parts int64) int64 {
	step := int64(size.GiB)
	for step > size.MiB && step > n/parts {
		step /= 4
	}
	return (n + step - 1) / step * step
}

// Flag writes a claim as --mem takes it, rounded up to whole MiB.
func Flag(n int64) string {
	if n%size.GiB == 0 {
		return fmt.Sprintf("%dGiB", n/size.GiB)
	}
	return fmt.Sprintf("%dMiB", (n+size.MiB-1)/size.MiB)
}
