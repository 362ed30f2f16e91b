package run

import (
	"context"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/queue/sweep"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text/errtext"
)

// An attached is a job whose wrapper is the user's own berth run.
type attached struct {
	*runner
	choice choice
	asked  *request // nil until the devices are chosen
	others *Jobs    // nil unless it comes after some
}

// runAttached waits in line and runs the command, as often as --retries says.
func (r *runner) runAttached() (exit, error) {
	a := &attached{runner: r}
	if err := a.prepareRecord(); err != nil {
		return exit{}, err
	}
	defer a.tidyUp()
	r.relay = child.NewRelay()
	interruptions := watchInterruptions()
	for {
		g, err := child.Await(r.relay, a.awaitTurn)
		e := &execution{runner: r, grant: g, onStart: func() {}}
		if err == nil && g.lease == nil {
			return exit{}, r.command.Exec(r.environ(g.devices, 0))
		}
		if err == nil {
			err = a.begin(e)
		}
		if err != nil {
			a.giveUp(g, err)
			return exit{}, err
		}
		e.run()
		e.interrupted = interruptions.seen.Load() || e.result.signal == syscall.SIGINT
		e.announceRetry()
		_ = e.recordEnd() // an attached job's recorder reports its own trouble
		if r.record.snapshot().State != jobs.Waiting {
			return exit{e.result.Status, e.result.signal}, nil
		}
	}
}

// prepareRecord makes the job in memory.
func (a *attached) prepareRecord() (err error) {
	dir, _ := os.Getwd() // a folder that has been deleted does not stop an attached job
	script := new(sweep.Namer).Script(a.Args)
	j := &jobs.Job{ID: jobs.NewIDs(1)[0], Name: publicName(a.Name, script), Script: script, Args: a.Args}
	j.Submission = &jobs.Submission{Dir: dir}
	j.Revision = jobs.Revision{State: jobs.Waiting, Status: jobs.NoStatus, Site: here(), Attached: true, Wrapper: proc.Self()}
	a.record = &recorder{job: j, say: a.say}
	a.record.store, err = jobs.DefaultStore()
	if err != nil {
		a.record.giveUpLocked(err)
	}
	if !a.hasDependencies() {
		return nil
	}
	a.others, err = Open(a.warn)
	if err != nil {
		return err
	}
	return a.others.resolveDependencies(&a.Submitting, j.Submission)
}

// awaitTurn does all that may block before an attempt, until ctx ends.
func (a *attached) awaitTurn(ctx context.Context) (grant, error) {
	if a.asked == nil {
		if err := a.prepareRequest(ctx); err != nil {
			return grant{}, err
		}
	}
	j := a.record.snapshot()
	devices := ledger.Devices(a.choice.devices...)
	a.claim = a.asked.claimOf(j, devices, func() []jobs.Run { return a.record.history(jobs.AllRuns) })
	ask := a.asked.forLedger(devices, a.claim)
	identify(&ask, j, a.record.history(policy.History))
	g, err := a.acquire(ctx, a.choice, ask, func(place int) {
		a.store()
		if place == 1 && (ask.Whole || ask.Bytes > 0) {
			a.prepareTap()
		}
	})
	if err != nil && ctx.Err() == nil && ask.Bytes == 0 && !ask.Whole && !a.needsWrapper() {
		a.warn(fmt.Sprintf("%v; running all the same, since the job claims nothing", err))
		return g, nil
	}
	return g, err
}

func (a *attached) prepareRequest(ctx context.Context) (err error) {
	a.claim = claim{bytes: a.mem()}
	a.choice, err = a.chooseDevices()
	if err != nil {
		return err
	}
	a.asked = a.newRequest(a.choice)
	a.record.job.Request = a.asked.encode()
	a.record.job.Claim = a.mem()
	if a.others == nil {
		return nil
	}
	ask := a.asked.forLedger(ledger.Devices(a.choice.devices...), a.claim)
	if err := ledger.New(ledger.DefaultDir(), a.warn).Vet(ask); err != nil {
		return err
	}
	return a.awaitDependencies(ctx)
}

// store makes sure that a job which has to wait is in the store.
func (a *attached) store() {
	if !a.record.isStored() {
		_, _ = a.record.change(func(*jobs.Revision) bool { return true })
	}
}

func (a *attached) awaitDependencies(ctx context.Context) error {
	submission := a.record.snapshot().Submission
	told := false
	return a.others.poll(ctx, func() (done bool, err error) {
		pending, failed := a.others.Dependencies(submission)
		if failed != "" {
			a.store()
			return true, a.others.dependencyError(failed)
		}
		if pending != "" && !told {
			a.store()
			a.say("waiting for job " + a.others.describe(pending) + " to end")
			told = true
		}
		return pending == "", nil
	})
}

func (a *attached) begin(e *execution) error {
	began, _ := e.begin(func(next *jobs.Revision) bool { return !next.Cancelling })
	if !began {
		return errtext.Newf(ledger.ErrCancelled, "cancelled before the job started")
	}
	return nil
}

func (a *attached) giveUp(g grant, cause error) {
	if g.lease != nil {
		g.lease.Release()
	}
	if a.record.isStored() {
		_, _ = a.record.change(func(next *jobs.Revision) bool {
			endUnstarted(next, cause)
			return true
		})
	}
}

func (a *attached) tidyUp() {
	a.record.close()
	if a.record.isStored() {
		wakeAfterEnd(a.record.store, a.record.snapshot().Site, false) // another job may come after this one
		a.record.store.Prune(time.Now())
	}
}
