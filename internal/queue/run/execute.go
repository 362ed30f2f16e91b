package run

// What a wrapper does around one attempt: it records the start, ends the command when a
// limit is passed, and decides whether the job is over or waits again.

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/queue/advice"
	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// limitPoll is how often a running job looks whether it must give way.
const limitPoll = 250 * time.Millisecond

// An execution is one attempt of a job, with what its wrapper knows beyond the attempt.
type execution struct {
	*runner
	grant     grant
	slurmStep proc.ID
	outputEnd func() []byte // see attempt
	onStart   func()

	result      result
	cancelled   bool // through the ledger, as root does it
	interrupted bool // someone told the wrapper to stop, so the job is not tried again
	// lostTo says why the job is lost whatever its status: all around it is being ended.
	lostTo jobs.Cause
}

// An interruption remembers whether this process has been told to stop.
type interruption struct{ seen atomic.Bool }

// watchInterruptions must follow [child.NewRelay], which looks which signals are ignored.
func watchInterruptions() *interruption {
	i := new(interruption)
	arrived := make(chan os.Signal, 1)
	for _, sig := range []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM} {
		if !signal.Ignored(sig) {
			signal.Notify(arrived, sig)
		}
	}
	go func() {
		<-arrived
		i.seen.Store(true)
	}()
	return i
}

// begin records that an attempt starts, unless the job no longer waits as it did.
func (e *execution) begin(stillWaits func(*jobs.Revision) bool) (began bool, err error) {
	last := jobs.Attempt{Host: here().Host}
	last.Started = time.Now()
	last.Claim = e.claim.bytes
	last.Whole = e.claim.bytes == 0 && e.grant.kind() != driver.CPU
	last.Status = jobs.NoStatus
	for _, d := range e.grant.lease.Devices() {
		last.Devices = append(last.Devices, d.Name)
	}
	return e.record.change(func(next *jobs.Revision) bool {
		if !stillWaits(next) {
			return false
		}
		next.State = jobs.Running
		next.Wrapper = proc.Self()
		next.Attempts++
		next.Last = last
		return true
	})
}

// run makes the attempt, which must have begun, and releases the lease.
func (e *execution) run() {
	if e.claim.why != "" {
		e.say(e.claim.why)
	}
	stops := make(chan jobs.Cause, 1)
	ended := make(chan struct{})
	a := &attempt{runner: e.runner, grant: e.grant, stops: stops, outputEnd: e.outputEnd, onSettled: e.noteSettled}
	a.onStart = func(pid int, _ []string) {
		e.record.noteChild(pid)
		go e.enforceLimits(stops, ended)
		e.onStart()
	}
	var err error
	e.result, err = a.run()
	close(ended)
	e.cancelled = e.grant.lease.Cancelled()
	if err != nil {
		e.warn(err.Error())
		e.result = result{Outcome: e.record.snapshot().Last.Outcome}
		e.result.Ended = time.Now()
		e.result.Status, e.result.signal = statusOf(err)
		e.result.Cause = advice.PlainCause(e.result.Status, e.result.signal)
		return
	}
	if e.result.Cause == jobs.CauseTimeLimit && e.result.Status == 0 {
		e.result.Status = StatusNoRoom // as timeout(1) gives: it did not finish, however gracefully it stopped
	}
	e.record.remember(e.result.Outcome, e.grant.kind() == driver.CPU)
}

// enforceLimits sends the cause for which the command must be stopped, if one arises before it has ended.
func (e *execution) enforceLimits(stops chan<- jobs.Cause, ended <-chan struct{}) {
	var timeUp, poll <-chan time.Time
	if e.Time != nil {
		timeUp = time.After(*e.Time)
	}
	if e.Preemptible || e.slurmStep != (proc.ID{}) {
		poll = time.Tick(limitPoll)
	}
	stop := func(cause jobs.Cause, why string) {
		e.warn(fmt.Sprintf("%s; sending SIGTERM, and SIGKILL after %s", why, text.Duration(Grace)))
		stops <- cause
	}
	for {
		select {
		case <-ended:
			return
		case <-timeUp:
			stop(jobs.CauseTimeLimit, "the job has reached its time limit of "+text.Duration(*e.Time))
			return
		case <-poll:
		}
		switch {
		case detach.HasEnded(e.slurmStep):
			stop(jobs.CauseStranded, "the SLURM job that this one belongs to has ended")
			return
		case e.Preemptible && e.grant.lease.MustYield():
			stop(jobs.CausePreempted, "another job needs this room, and this one is preemptible")
			return
		}
	}
}

// noteSettled lets the rest of a sweep be sized by a run that has not ended.
func (e *execution) noteSettled(peak int64) {
	outcome := e.record.snapshot().Last.Outcome
	outcome.Peak = peak
	e.record.remember(outcome, e.grant.kind() == driver.CPU)
	_, _ = e.record.change(func(next *jobs.Revision) bool { // the job's end records it again
		next.Last.Peak = peak
		return next.State == jobs.Running
	})
	if e.MemAuto && e.record.isStored() {
		ring(e.record.store, e.record.snapshot().Site, signalChanged)
	}
}

// conclude turns the revision of a running job into the one that follows the attempt.
func (e *execution) conclude(next *jobs.Revision) {
	outcome := e.result.Outcome
	next.Last.Outcome = outcome
	next.Status = outcome.Status
	next.Cause = outcome.Cause
	switch {
	case next.Cancelling || e.cancelled:
		next.State = jobs.Cancelled
	case e.lostTo != "":
		next.State = jobs.Lost
		next.Status = jobs.NoStatus
		next.Cause = e.lostTo
		next.Last.Cause = e.lostTo
	case outcome.Cause == "":
		next.State = jobs.Done
		next.Environment = ""
	case outcome.Cause == jobs.CausePreempted:
		waitAgain(next) // in its old place
	default:
		next.State = jobs.Failed
		e.considerRetry(next)
	}
	next.Cancelling = false
}

func (e *execution) considerRetry(next *jobs.Revision) {
	claim, extra := e.nextClaim(e.claim, e.result.Outcome)
	extra = extra && !next.Attached
	if e.interrupted || (!extra && next.Retried >= e.Retries) {
		return
	}
	if !extra {
		next.Retried++
	}
	if claim.bytes != e.claim.bytes {
		next.Claim = claim.bytes
		next.Raised = true
	}
	next.Arrived = int64(ledger.Now())
	waitAgain(next)
}

func waitAgain(next *jobs.Revision) {
	next.State = jobs.Waiting
	next.Status = jobs.NoStatus
	next.Cause = ""
}

// announceRetry says so if the job will be tried again.
func (e *execution) announceRetry() {
	e.record.refresh()
	before := e.record.snapshot().Revision
	next := before
	e.conclude(&next)
	if next.State != jobs.Waiting {
		return
	}
	message := "the job waits for another turn"
	if next.Retried > before.Retried {
		message = fmt.Sprintf("trying again, %d of %d", next.Retried, e.Retries)
	}
	switch {
	case !next.Raised || next.Claim == e.claim.bytes:
	case next.Claim == 0:
		message += ", with a whole GPU"
	default:
		message += ", with a claim of " + size.Format(next.Claim)
	}
	e.say(message)
}

// recordEnd stores what follows the attempt.
func (e *execution) recordEnd() error {
	return e.record.changeSurely(func(next *jobs.Revision) bool {
		e.conclude(next)
		return true
	})
}

// errDependency matches the error of a job that cannot start because another did not succeed.
var errDependency = errors.New("a dependency failed")

// endUnstarted turns the revision of a waiting job into that of one which err kept from starting.
func endUnstarted(next *jobs.Revision, err error) {
	status, by := statusOf(err)
	next.State = jobs.Failed
	next.Status = status
	next.Cause = jobs.CauseExit
	next.Cancelling = false
	switch {
	case by != 0 || errors.Is(err, ledger.ErrCancelled):
		next.State = jobs.Cancelled
		next.Cause = ""
	case errors.Is(err, errDependency):
		next.Status = jobs.NoStatus
		next.Cause = jobs.CauseDependency
	case errors.Is(err, ledger.ErrBusy):
		next.Cause = jobs.CauseTimeLimit
	}
}
