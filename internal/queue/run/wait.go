package run

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/jobs"
)

// strandedAfter is how long a job must look stranded to be given up on. From another machine
// it looks so for a moment while its dispatcher is being replaced.
const strandedAfter = 3 * time.Second

// Wait returns once each job is over or stranded, or else ctx's error.
func (js *Jobs) Wait(ctx context.Context, waited []*jobs.Job) error {
	left := newWaitlist(js, waited)
	err := js.poll(ctx, func() (bool, error) { return left.isEmpty(), nil })
	js.DropUnusedEnvironments() // so that it is so when the command returns
	return err
}

// Follow copies a job's output from offset on, until the job is over or stranded.
func (js *Jobs) Follow(w io.Writer, j *jobs.Job, offset int64) error {
	left := newWaitlist(js, []*jobs.Job{j})
	return js.poll(context.Background(), func() (done bool, err error) {
		done = left.isEmpty() // first, so that the last copy has all of the output
		offset, err = js.Store().CopyLog(w, j, offset)
		return done, err
	})
}

// A waitlist is the jobs that a command still waits for.
type waitlist struct {
	*Jobs
	left     []*jobs.Job
	stranded time.Time // since when all that are left have been
	toldHeld bool
}

func newWaitlist(js *Jobs, waited []*jobs.Job) *waitlist {
	return &waitlist{Jobs: js, left: slices.Clone(waited)}
}

func (w *waitlist) isEmpty() bool {
	w.left = slices.DeleteFunc(w.left, func(j *jobs.Job) bool { return j.State.Over() })
	mayStart := func(j *jobs.Job) bool { return !j.IsStranded() }
	if slices.ContainsFunc(w.left, mayStart) {
		w.stranded = time.Time{}
		w.tellIfHeld()
		return false
	}
	if w.stranded.IsZero() {
		w.stranded = time.Now()
	}
	isUncertain := func(j *jobs.Job) bool { return j.Cause == "" }
	return !slices.ContainsFunc(w.left, isUncertain) || time.Since(w.stranded) > strandedAfter
}

func (w *waitlist) tellIfHeld() {
	i := slices.IndexFunc(w.left, func(j *jobs.Job) bool { return j.State == jobs.Held && !j.IsStranded() })
	if i >= 0 && !w.toldHeld {
		w.note(fmt.Sprintf("job %s is held, so this waits until 'berth release' or 'berth cancel'", w.describe(w.left[i].ID)))
		w.toldHeld = true
	}
}

// gapInWork is how long nothing may have been unfinished within one stretch of work.
const gapInWork = time.Minute

// PresentWork returns what wait --all waits for: the detached jobs here that are unfinished,
// and those that have ended since there was last a minute with none. So a job that failed
// before the command was given still counts, and yesterday's does not. Held and cancelled
// jobs are left out.
func (js *Jobs) PresentWork() []*jobs.Job {
	own := slices.DeleteFunc(js.Jobs(), func(j *jobs.Job) bool {
		return j.Attached || j.State == jobs.Held || j.State == jobs.Cancelled || !j.Site.IsHere() || !IsWithinReach(j)
	})
	now := time.Now()
	ended := func(j *jobs.Job) time.Time {
		if j.State.Over() {
			return j.At
		}
		return now
	}
	byEnd := slices.Clone(own)
	slices.SortFunc(byEnd, func(a, b *jobs.Job) int { return ended(b).Compare(ended(a)) })
	since := now
	for _, j := range byEnd {
		if since.Sub(ended(j)) > gapInWork {
			break
		}
		if j.Submitted.Before(since) {
			since = j.Submitted
		}
	}
	return slices.DeleteFunc(own, func(j *jobs.Job) bool { return since.Sub(ended(j)) > gapInWork })
}
