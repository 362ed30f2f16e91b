package run

// berth claim holds a lease for a process that berth did not start, such as a notebook's kernel.
// It waits as an attached job does. It then has no command to wait for, so it watches the process
// and its descendants from outside, and gives the room back when the last of them has ended. It
// never signals them.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/torchenv"
	"github.com/berth/berth/internal/queue/watch"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/system/users"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

const (
	// claimPoll is how soon a claim notices that its process has ended.
	claimPoll = 100 * time.Millisecond
	// claimLook is how often it looks for new children, and samples their memory.
	claimLook = time.Second
)

// Granted is what berth claim has been given.
type Granted struct {
	ID        string
	Devices   []string // as this process's environment numbers them
	UUIDs     []string
	Bytes     int64 // on each; 0 if they are held whole
	Simulated bool
}

// ClaimOutput is where berth claim's words go.
type ClaimOutput struct {
	Output
	// Granted prints the grant, and returns where messages go from then on.
	Granted func(Granted) (Output, error)
}

// Claim waits for room for the process pid, holds it until a signal comes or the process
// and its descendants have ended, and returns the exit status.
func Claim(o *Options, pid int, out ClaimOutput) (status int, err error) {
	h := &holder{runner: &runner{Options: o, Output: out.Output, machine: platform.Real()}, pid: pid}
	if err := h.run(out.Granted); err != nil {
		status, _ = statusOf(err)
		return status, err
	}
	return 0, nil
}

// A holder is the berth process of one claim.
type holder struct {
	*runner
	pid    int
	family *proc.Family
	lease  *ledger.Lease
	others []int // the orphans that the ledger has been told of

	granted     Granted
	peak        int64
	warnedUse   bool
	warnedTime  bool
	warnedStray bool
	grantedTime time.Time
}

func (h *holder) run(announce func(Granted) (Output, error)) error {
	if err := h.checkAsk(); err != nil {
		return err
	}
	if err := h.findProcess(); err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(context.Background())
	defer stop(nil)
	stopOnSignal(ctx, stop)

	g, err := h.waitForRoom(ctx)
	if err != nil {
		return err
	}
	h.lease = g.lease
	defer h.lease.Release()
	h.granted = h.describe(g)
	h.Output, err = announce(h.granted)
	if err != nil {
		return err
	}
	h.say(fmt.Sprintf("claim %s holds %s for process %d and its children; Ctrl-C or 'berth cancel %[1]s' releases it",
		h.granted.ID, h.granted.words(), h.pid))
	h.hold(ctx)
	h.warnOfWhatStays(context.Cause(ctx))
	h.lease.Release()
	h.say(fmt.Sprintf("released after %s; sampled peak %s", text.Duration(time.Since(h.grantedTime)), size.Format(h.peak)))
	return nil
}

func (h *holder) findProcess() error {
	process, found := proc.Stat(h.pid)
	if !found || process.Zombie {
		return fmt.Errorf("there is no process %d to hold a claim for; give a running one with --pid", h.pid)
	}
	if uid, known := proc.Owner(h.pid); known && uid != os.Getuid() {
		return fmt.Errorf("process %d belongs to another user (%s); you can claim only for your own", h.pid, users.Name(uid))
	}
	if h.Name == "" {
		h.Name = process.Name
	}
	// Other berth processes have leases of their own, and two holders must not wait for each other.
	self, _ := proc.Stat(os.Getpid())
	h.family = proc.NewFamily(process, func(p proc.Info) bool { return p.PID != h.pid && p.Name == self.Name })
	return nil
}

// stopOnSignal makes Ctrl-C and SIGTERM end ctx. A closed terminal or pipe ends nothing: the
// process may live on.
func stopOnSignal(ctx context.Context, stop context.CancelCauseFunc) {
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	go func() {
		select {
		case s := <-signals:
			stop(&child.Interrupt{Signal: s.(syscall.Signal)})
		case <-ctx.Done():
		}
	}()
}

// waitForRoom stands in line. The ledger ends the wait if the process ends meanwhile.
func (h *holder) waitForRoom(ctx context.Context) (grant, error) {
	h.readAllotment()
	h.claim = claim{bytes: h.mem()}
	c, err := h.chooseOwnDevices()
	if err != nil {
		return grant{}, err
	}
	ask := h.request(c)
	ask.PID = h.pid
	if lease := h.tryInPlace(c, ask); lease != nil {
		return grant{choice: c, lease: lease}, nil
	}
	return h.acquire(ctx, c, ask, func(int) {})
}

// tryInPlace asks for room now on the GPUs that the process already uses, where it has a context
// and perhaps its tensors. It returns nil if there is none, or if the flags choose for it.
func (h *holder) tryInPlace(c choice, ask ledger.Request) *ledger.Lease {
	if c.listed || h.Pack || h.Disperse {
		return nil
	}
	ask.Devices = slices.DeleteFunc(slices.Clone(ask.Devices), func(d ledger.Device) bool { return !h.uses(d) })
	if len(ask.Devices) < ask.Count {
		return nil
	}
	lease, _ := ledger.New(ledger.DefaultDir(), h.warn).TryAcquire(ask) // the ordinary request reports any trouble
	return lease
}

func (h *holder) uses(d ledger.Device) bool {
	if d.Processes == nil {
		return false
	}
	processes, _ := d.Processes() // without the list, no GPU is preferred
	return slices.ContainsFunc(processes, func(p driver.Process) bool { return p.PID == h.pid })
}

// chooseOwnDevices is chooseDevices for a process whose view of the GPUs is fixed. A job can
// be given a MIG slice that CUDA hides from this process, and a claim cannot.
func (h *holder) chooseOwnDevices() (choice, error) {
	c, err := h.chooseDevices()
	if err != nil {
		return c, err
	}
	c.devices = slices.DeleteFunc(c.devices, func(d driver.Device) bool { return d.Info().Index < 0 })
	if len(c.devices) < h.count() {
		return c, errors.New("CUDA does not show this process the GPUs that it asks for; start it with berth run instead")
	}
	return c, nil
}

// sleep reports whether d has passed before ctx has ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func (h *holder) describe(g grant) Granted {
	out := Granted{ID: g.lease.ID(), Bytes: h.claim.bytes}
	for _, d := range g.leased() {
		out.Devices = append(out.Devices, platform.Name(d))
		out.UUIDs = append(out.UUIDs, d.Info().UUID)
		out.Simulated = out.Simulated || d.Info().Simulated
	}
	return out
}

func (g Granted) words() string {
	amount := "all"
	if g.Bytes > 0 {
		amount = size.Format(g.Bytes)
	}
	s := amount + " of " + strings.Join(g.Devices, ", ")
	if g.Simulated {
		s += " (simulated)"
	}
	return s
}

// hold returns when the claim should be released.
func (h *holder) hold(ctx context.Context) {
	h.grantedTime = time.Now()
	var nextLook time.Time
	for sleep(ctx, claimPoll) && !h.lease.Cancelled() {
		if time.Now().Before(nextLook) && !h.family.Shrunk() {
			continue
		}
		began := time.Now()
		h.family.Look()
		tops := h.family.Tops()
		if len(tops) == 0 {
			return
		}
		h.recordOrphans(tops)
		h.sample()
		h.lookForStrays()
		nextLook = began.Add(max(claimLook, watch.RestAfter(time.Since(began), false)))
	}
}

// recordOrphans makes the lease count the descendants that can no longer be reached from the process.
func (h *holder) recordOrphans(tops []int) {
	orphans := slices.DeleteFunc(tops, func(pid int) bool { return pid == h.pid })
	if !slices.Equal(orphans, h.others) && h.lease.SetOthers(orphans) == nil { // else the next look tries again
		h.others = orphans
	}
}

// sample warns, once each, of use beyond the claim and of time beyond the limit.
func (h *holder) sample() {
	for _, s := range h.lease.Sample() {
		h.peak = max(h.peak, s.Used)
		if !s.IsOverClaim() {
			continue
		}
		if !h.warnedUse {
			h.warnedUse = true
			h.warn(fmt.Sprintf("warning: process %d uses %s on %s, %s more than its claim of %s; it or another job may run out of memory",
				h.pid, size.Format(s.Used), s.Name, size.Format(s.Used-s.Claim), size.Format(s.Claim)))
		}
	}
	if h.Time != nil && !h.warnedTime && time.Since(h.grantedTime) > *h.Time {
		h.warnedTime = true
		h.warn(fmt.Sprintf("warning: claim %s has outlasted its --time of %s, and others may be waiting; release it when you can",
			h.lease.ID(), text.Duration(*h.Time)))
	}
}

// warnOfWhatStays speaks when a claim ends and its process goes on. SIGINT comes from a person,
// by Ctrl-C or from a notebook, where tensors outlive the claim for days unless somebody is told.
func (h *holder) warnOfWhatStays(cause error) {
	if h.lease.Cancelled() {
		h.warn(fmt.Sprintf("claim %s was cancelled; what process %d still holds now counts as use outside the queue",
			h.granted.ID, h.pid))
		return
	}
	if interrupt, signalled := errors.AsType[*child.Interrupt](cause); !signalled || interrupt.Signal != syscall.SIGINT {
		return
	}
	for _, s := range h.lease.Sample() {
		if !s.Host && s.Used > torchenv.ContextBytes {
			h.warn(fmt.Sprintf("warning: process %d still holds %s of %s, which others cannot use; "+
				"delete its tensors and empty the cache, or end it", h.pid, size.Format(s.Used), s.Name))
		}
	}
}

// lookForStrays warns once of memory on another GPU. The others stay visible to the process, and
// its framework takes the first by default. A bare context, as an earlier claim leaves, is let be.
func (h *holder) lookForStrays() {
	if h.warnedStray {
		return
	}
	for _, stray := range h.lease.Strays(ledger.Devices(platform.Cards(h.machine)...)) {
		if stray.Used > torchenv.ContextBytes {
			h.warnedStray = true
			h.warn(fmt.Sprintf("warning: process %d uses %s on %s, but claim %s is for %s; "+
				"put the work on the device that was granted, or claim this one too",
				h.pid, size.Format(stray.Used), stray.Name, h.lease.ID(), h.granted.words()))
		}
	}
}
