package run

// Waiting in line in this process, as an attached job and berth claim do.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// A grant is a lease and how it came about.
type grant struct {
	choice
	lease  *ledger.Lease // nil if the job claims nothing and the ledger is unusable
	waited time.Duration // 0 if there was room
}

// leased returns those of the chosen devices that the lease is for, in its order.
func (g grant) leased() (devices []driver.Device) {
	for _, granted := range g.lease.Devices() {
		i := slices.IndexFunc(g.devices, func(d driver.Device) bool { return d.Info().UUID == granted.UUID })
		devices = append(devices, g.devices[i])
	}
	return devices
}

// chooseDevices returns the devices that the job may have, unless it could never start on them.
func (r *runner) chooseDevices() (choice, error) {
	if err := r.limitTime(); err != nil {
		return choice{}, err
	}
	c, err := choose(r.machine, r.allotted, r.Options)
	if err != nil {
		return c, err
	}
	return c, r.vet(c)
}

// vet refuses what could never start on the chosen devices, and says what is
// surprising about them.
func (r *runner) vet(c choice) error {
	if c.noGPU != nil {
		outcome := "the job runs on the CPU"
		if r.Mem != nil || r.MemAuto {
			outcome = "--mem claims host memory"
		}
		r.warn(fmt.Sprintf("no GPU, so %s: %v; add --devices cpu if you meant that", outcome, c.noGPU))
	}
	if r.Cap && c.kind() != driver.CUDA {
		r.warn("--cap has no effect here: it limits only PyTorch's CUDA allocator")
	}
	onHost := valueOf(r.RAM)
	if c.kind() == driver.CPU {
		r.countRAMAsMem()
		onHost = r.claim.bytes
	}
	if limit := r.allotted.Memory.Least(); limit.Amount > 0 && onHost > limit.Amount {
		return fmt.Errorf("need %s, which can never fit: the limit on host memory is %s (%s); ask for less",
			size.Format(onHost), size.FormatBelow(limit.Amount, onHost), limit.From)
	}
	return r.checkEnforce(c)
}

// countRAMAsMem is for a job with no GPU, whose --mem and --ram are both host memory.
func (r *runner) countRAMAsMem() {
	if r.RAM == nil {
		return
	}
	r.Mem = new(r.mem() + *r.RAM)
	r.MemAuto = false
	r.RAM = nil
	r.claim = claim{bytes: *r.Mem}
}

// request returns what this process asks of the ledger.
func (r *runner) request(c choice) ledger.Request {
	ask := r.newRequest(c).forLedger(ledger.Devices(c.devices...), r.claim)
	ask.Name = r.name()
	return ask
}

// acquire gets a lease, or gives up as the flags say. While it waits, it tells inLine its place.
func (r *runner) acquire(ctx context.Context, c choice, ask ledger.Request, inLine func(int)) (g grant, err error) {
	g.choice = c
	l := ledger.New(ledger.DefaultDir(), r.warn)
	if r.noWait() {
		g.lease, err = tryAcquire(l, ask)
	} else {
		g.lease, g.waited, err = r.wait(ctx, l, ask, inLine)
	}
	return g, err
}

func tryAcquire(l *ledger.Ledger, ask ledger.Request) (*ledger.Lease, error) {
	lease, err := l.TryAcquire(ask)
	if errors.Is(err, ledger.ErrBusy) {
		err = fmt.Errorf("no room now: %w", err)
	}
	return lease, err
}

// wait stands in line, and returns for how long.
func (r *runner) wait(ctx context.Context, l *ledger.Ledger, ask ledger.Request, inLine func(place int)) (
	*ledger.Lease, time.Duration, error,
) {
	if r.Timeout != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, *r.Timeout)
		defer cancel()
	}
	began := time.Now()
	progress := &progress{say: r.say, hint: ask.Whole && !r.MemAuto}
	ask.Waiting = func(status ledger.Status) {
		keepHeapSmall()
		inLine(status.Place)
		progress.tell(status)
	}
	lease, err := l.Acquire(ctx, ask)
	var waited time.Duration
	if progress.hasSpoken() {
		waited = time.Since(began)
	}
	switch busy, wasBusy := errors.AsType[*ledger.BusyError](err); {
	case wasBusy && errors.Is(err, context.DeadlineExceeded):
		err = fmt.Errorf("gave up after %s, %s in line: %w", text.Duration(*r.Timeout), ledger.Ordinal(busy.Place), busy)
	case wasBusy && ctx.Err() != nil:
		err = context.Cause(ctx)
	}
	return lease, waited, err
}

// A waiter's figures change all the time. It speaks at once when the kind of
// reason changes or it nears the front, and otherwise this seldom.
const (
	repeatAfter = 10 * time.Minute
	nearFront   = 3
)

// A progress tells a user why a job waits.
type progress struct {
	say       func(string)
	hint      bool // it takes whole GPUs, perhaps only for want of --mem
	told      ledger.Status
	toldAt    time.Time
	bestPlace int // of those told; a place goes up and down as others pass
}

func (p *progress) hasSpoken() bool { return !p.toldAt.IsZero() }

func (p *progress) tell(status ledger.Status) {
	nearsFront := status.Place < p.bestPlace && status.Place <= nearFront
	gainsStart := p.told.Start.IsZero() && !status.Start.IsZero()
	if p.hasSpoken() && status.Cause == p.told.Cause && !nearsFront && !gainsStart && time.Since(p.toldAt) < repeatAfter {
		return
	}
	p.say("waiting, " + status.String())
	if p.hint && !p.hasSpoken() {
		p.say("without --mem a job takes whole GPUs; with it, the job can share one")
	}
	if !p.hasSpoken() || status.Place < p.bestPlace {
		p.bestPlace = status.Place
	}
	p.told = status
	p.toldAt = time.Now()
}
