package run

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// A waiter's figures change all the time. It speaks at once when the kind of
// reason changes or it nears the front, and otherwise this seldom.
const (
	repeatAfter = 10 * time.Minute
	nearFront   = 3
)

// vet refuses what could never start on the chosen devices, and says what is
// surprising about them.
func (r *runner) vet(c choice) error {
	if c.noGPU != nil {
		outcome := "the job runs on the CPU"
		if r.Mem != nil {
			outcome = "--mem claims host memory"
		}
		r.warn(fmt.Sprintf("no GPU, so %s: %v; add --devices cpu if you meant that", outcome, c.noGPU))
	}
	if r.Cap && c.kind() != driver.CUDA {
		r.warn("--cap has no effect here: it limits only PyTorch's CUDA allocator")
	}
	if limit := r.allotted.Memory.Least(); c.kind() == driver.CPU && limit.Amount > 0 && r.claim.bytes > limit.Amount {
		return fmt.Errorf("need %s, which can never fit: the limit on host memory is %s (%s); ask for less",
			size.Format(r.claim.bytes), size.FormatBelow(limit.Amount, r.claim.bytes), limit.From)
	}
	return nil
}

func (r *runner) request(c choice) ledger.Request {
	req := ledger.Request{
		Devices:  ledger.Devices(c.devices...),
		Count:    r.count(),
		Bytes:    r.claim.bytes,
		Whole:    r.claim.bytes == 0 && c.kind() != driver.CPU,
		Headroom: r.Headroom,
		ID:       ledger.NewID(),
		Name:     r.name(),
		Parent:   os.Getenv(ledger.EnvLease),
	}
	if r.Disperse {
		req.Order = ledger.Disperse
	} else if c.listed {
		req.Order = ledger.Listed
	}
	if r.supervisor != nil {
		req.ID = r.supervisor.ID()
	}
	return req
}

// accept makes sure that a detached job has a status.
func (r *runner) accept() error {
	if r.supervisor == nil {
		return nil
	}
	return r.supervisor.Accept()
}

// A grant is a lease and how it came about.
type grant struct {
	choice
	lease  *ledger.Lease // nil if the job claims nothing and the ledger is unusable
	waited time.Duration // 0 if there was room
}

// apply does all that may block before the command starts, until ctx ends.
func (r *runner) apply(ctx context.Context) (g grant, err error) {
	if g.choice, err = choose(r.machine, r.allotted, r.Options); err != nil {
		return g, err
	}
	if err := r.vet(g.choice); err != nil {
		return g, err
	}
	l, req := ledger.New(ledger.DefaultDir(), r.warn), r.request(g.choice)
	if r.Timeout == nil || *r.Timeout > 0 {
		g.lease, g.waited, err = r.wait(ctx, l, req)
	} else if g.lease, err = l.TryAcquire(req); errors.Is(err, ledger.ErrBusy) {
		err = fmt.Errorf("no room now: %w", err)
	}
	if err != nil && req.Bytes == 0 && !req.Whole && !r.Detach {
		r.warn(fmt.Sprintf("%v; running all the same, since the job claims nothing", err))
		return g, nil
	}
	return g, err
}

// wait stands in line, and returns for how long.
func (r *runner) wait(ctx context.Context, l *ledger.Ledger, req ledger.Request) (lease *ledger.Lease, waited time.Duration, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if r.Timeout != nil {
		defer time.AfterFunc(*r.Timeout, func() { cancel(context.DeadlineExceeded) }).Stop()
	}
	began := time.Now()
	var told ledger.Status
	var toldAt time.Time
	req.Waiting = func(s ledger.Status) {
		if err := r.accept(); err != nil {
			cancel(err)
			return
		}
		if toldAt.IsZero() || s.Cause != told.Cause || s.Place != told.Place && s.Place <= nearFront || time.Since(toldAt) > repeatAfter {
			r.say("waiting, " + s.String())
			if toldAt.IsZero() && req.Whole {
				r.say("without --mem a job takes whole GPUs; with it, the job can share one")
			}
			told, toldAt = s, time.Now()
		}
		if r.supervisor != nil {
			r.supervisor.Dismiss()
		}
	}
	lease, err = l.Acquire(ctx, req)
	if !toldAt.IsZero() {
		waited = time.Since(began)
	}
	switch busy, ok := errors.AsType[*ledger.BusyError](err); {
	case ok && errors.Is(err, context.DeadlineExceeded):
		err = fmt.Errorf("gave up after %s, %s in line: %w", text.Duration(*r.Timeout), ledger.Ordinal(busy.Place), busy)
	case ok && ctx.Err() != nil:
		err = context.Cause(ctx)
	}
	return lease, waited, err
}
