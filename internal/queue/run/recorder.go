package run

import (
	"fmt"
	"sync"
	"time"

	"github.com/berth/berth/internal/queue/jobs"
)

// A recorder is a wrapper's hold on its job's record. It is safe for concurrent use.
//
// An attached job is stored only once it waits or starts, so that a refusal leaves nothing
// behind. If it cannot be stored, it lives on in memory alone.
type recorder struct {
	store jobs.Store
	say   func(string)

	mu     sync.Mutex
	job    *jobs.Job
	view   *jobs.View   // nil while the job is not stored
	beacon *jobs.Beacon // may be nil
	broken bool         // the store has failed an attached job, and is left alone
}

// snapshot returns a copy of the job as last read.
func (rec *recorder) snapshot() *jobs.Job {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	j := *rec.job
	return &j
}

// refresh takes in what other processes have stored, such as a request to cancel.
func (rec *recorder) refresh() {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	if rec.view != nil {
		_ = rec.view.Read() // the next change reads again
	}
}

func (rec *recorder) isStored() bool {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	return rec.view != nil
}

// change stores the next revision unless edit declines. An error comes only for a detached job.
func (rec *recorder) change(edit func(next *jobs.Revision) bool) (changed bool, err error) {
	rec.mu.Lock()
	defer rec.mu.Unlock()
	if rec.view != nil {
		done, err := rec.view.Change([]*jobs.Job{rec.job}, func(_ *jobs.Job, next *jobs.Revision) bool { return edit(next) })
		if err == nil || !rec.job.Attached {
			return len(done) > 0, err
		}
		rec.giveUpLocked(err)
	}
	if !edit(&rec.job.Revision) {
		return false, nil
	}
	if rec.view == nil && !rec.broken {
		rec.submitLocked()
	}
	return true, nil
}

// changeSurely is change for a job's end, which waits for a full disk to have room again.
func (rec *recorder) changeSurely(edit func(next *jobs.Revision) bool) error {
	for {
		_, err := rec.change(edit)
		if !jobs.IsFull(err) {
			return err
		}
		time.Sleep(time.Second)
	}
}

func (rec *recorder) submitLocked() {
	var err error
	rec.beacon, err = rec.store.AnnounceWrapper(rec.job.ID)
	if err == nil {
		rec.view, err = rec.store.Submit(*rec.job.Submission, []*jobs.Job{rec.job}, rec.job.Revision)
	}
	if err != nil {
		rec.giveUpLocked(err)
	}
}

func (rec *recorder) giveUpLocked(err error) {
	if !rec.broken {
		rec.say(fmt.Sprintf("this job runs, but 'berth ls' will not know how it went: %v", err))
	}
	rec.broken = true
}

func (rec *recorder) noteChild(pid int) {
	if rec.beacon != nil {
		rec.beacon.SetChild(pid)
	}
}

func (rec *recorder) history(n int) []jobs.Run {
	if rec.store.Dir() == "" {
		return nil
	}
	return rec.store.LatestRuns(rec.job.CommandKey(), n)
}

// remember adds an attempt to its command's history. One with no end is still running.
func (rec *recorder) remember(outcome jobs.Outcome, onHost bool) {
	if !rec.isStored() {
		return
	}
	j := rec.snapshot()
	run := jobs.Run{
		ID: j.ID, Attempt: j.Attempts, Args: j.Args, Group: j.Group, Sweep: sweepOf(j), Running: outcome.Ended.IsZero(),
		Claim: outcome.Claim, Whole: outcome.Whole, Host: onHost, Peak: outcome.Peak, Need: outcome.Need, Cause: outcome.Cause,
	}
	if !run.Running {
		run.Took = outcome.Ended.Sub(outcome.Started)
		run.PeakAt = outcome.PeakAt
	}
	_ = rec.store.Remember(j.CommandKey(), run) // it serves only guesses
}

// close ends the wrapper's presence. The job's end must have been stored.
func (rec *recorder) close() {
	if rec.beacon != nil {
		rec.beacon.Leave()
	}
}

// sweepOf names the jobs that are alike enough to be sized by one another, or is "".
func sweepOf(j *jobs.Job) string {
	if j.Sweep != "" {
		return j.Sweep
	}
	return j.Group
}
