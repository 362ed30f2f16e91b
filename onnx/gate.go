package onnx

// A gate shares one device's limit among the runs of all its models. Runs start in order
// of arrival, and the run at the head of the line is of one of two kinds.
//
// A measured run has a plan: earlier runs say what it needs. It waits until that fits,
// and takes its workspace and outputs from the pool before it starts.
//
// An unmeasured run is promised a generous guess, if that fits. Far from the limit it
// always does, and so nobody waits. Near the limit the run starts with no promise, as soon
// as no other unmeasured run is going.
//
// Either kind takes further blocks as it goes, while they fit. When one does not, the run
// is blocked: it waits inside the runtime's allocator for other runs to end, and no new
// run starts. If all the others are blocked too, it yields: it is stopped, gives its
// memory back and joins the line again. If it is the only run, it waits a while for
// tensors outside any run to go, and then overdraws the limit.
//
// A run that waits in line is parked. It cannot use its reservation before the runs ahead
// of it end, so waiting for that would be in vain. Instead the only run borrows the unused
// reservations of the parked ones, and no run starts until it has ended. Nor does it wait
// for tensors to go if all but a few are its own or the inputs of parked runs.
//
// Runs that go side by side leave some slack, for the inputs of the requests behind them.
// Without a limit, a run waits only while the pool refuses it memory that another run
// will give back.

import (
	"context"
	"sync"

	"github.com/berth/berth"
)

// needWindow is the number of runs for which the gate remembers a large one, at least.
const needWindow = 1024

type gate struct {
	manager *berth.Manager
	handle  *berth.Handle
	models  int // guarded by gates

	head    chan struct{} // full while a run is at the head of the line
	changed chan struct{} // tells that run when another has ended or is no longer blocked

	mu sync.Mutex
	gateState

	// The most that a run took outside its own reservation, in the last window of runs and
	// in this one.
	lastNeed, need int64
	runsInWindow   int
}

// A gateState says what is going on behind a gate.
type gateState struct {
	running    int
	unmeasured int   // of the running
	blocked    int   // of the running
	promised   int64 // what running runs may still take

	parked       int64 // what is unused of the parked runs' reservations
	parkedInputs int64
	borrowing    bool // the only run may have taken some of parked

	weights       int64 // of all models
	cachedWeights int64 // of those that a cache can evict
}

var gates = struct {
	sync.Mutex
	byHandle map[*berth.Handle]*gate
}{byHandle: map[*berth.Handle]*gate{}}

// gateOf returns the device's gate, which must be dropped.
func gateOf(m *berth.Manager, h *berth.Handle) *gate {
	gates.Lock()
	defer gates.Unlock()
	g := gates.byHandle[h]
	if g == nil {
		g = &gate{manager: m, handle: h, head: make(chan struct{}, 1), changed: make(chan struct{}, 1)}
		gates.byHandle[h] = g
	}
	g.models++
	return g
}

func (g *gate) drop() {
	gates.Lock()
	defer gates.Unlock()
	g.models--
	if g.models == 0 {
		delete(gates.byHandle, g.handle)
		g.handle.KeepFree(0)
	}
}

func (g *gate) addWeights(n int64, cached bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.weights += n
	if cached {
		g.cachedWeights += n
	}
}

func (g *gate) state() gateState {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.gateState
}

// park adds what a waiting run holds, or with negative sizes removes it.
func (g *gate) park(unused, inputs int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.parked += unused
	g.parkedInputs += inputs
}

// borrow reports whether t's run is the only one and may take n bytes of the parked.
func (g *gate) borrow(t *ticket, n int64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.running > 1 || n > g.parked {
		return false
	}
	t.borrows, g.borrowing = true, true
	return true
}

// joinEmptyLine is joinLine for the usual case, in which nobody waits.
func (g *gate) joinEmptyLine() bool {
	select {
	case g.head <- struct{}{}:
		return true
	default:
		return false
	}
}

// joinLine waits until the caller is at the head of the line, which it must then leave.
func (g *gate) joinLine(ctx context.Context) error {
	select {
	case g.head <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (g *gate) leaveLine() { <-g.head }

// keepRoomFor has reservations and model caches leave room for a run that needs n bytes,
// until many runs have needed less.
func (g *gate) keepRoomFor(n int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	before := max(g.lastNeed, g.need)
	g.need = max(g.need, n)
	if after := max(g.lastNeed, g.need); after != before {
		g.handle.KeepFree(berth.Size(after))
	}
}

// countRunLocked moves the window of keepRoomFor on.
func (g *gate) countRunLocked() {
	g.runsInWindow++
	if g.runsInWindow == needWindow {
		g.handle.KeepFree(berth.Size(g.need))
		g.lastNeed, g.need, g.runsInWindow = g.need, 0, 0
	}
}

// A ticket is a run's permission to start.
type ticket struct {
	limit     int64 // 0 for none
	allowance int64 // the most that the runtime could ever hold for the run
	covered   int64 // what its reservation has left beside the foreseen outputs; may be negative

	measured bool
	borrows  bool
	promise  int64 // what is left of it
}

func (g *gate) enter(t *ticket) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.countRunLocked()
	g.running++
	g.promised += t.promise
	if !t.measured {
		g.unmeasured++
	}
}

// leave ends a run, which must have freed its memory.
func (g *gate) leave(t *ticket) {
	g.mu.Lock()
	g.running--
	g.promised -= t.promise
	if !t.measured {
		g.unmeasured--
	}
	if t.borrows {
		g.borrowing = false
	}
	g.mu.Unlock()
	g.wakeHead()
}

func (g *gate) wakeHead() {
	select {
	case g.changed <- struct{}{}:
	default:
	}
}

// redeem notes that a run has taken n bytes, which need no longer be promised to it.
func (g *gate) redeem(t *ticket, n int64) {
	n = min(n, t.promise)
	if n == 0 {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	t.promise -= n
	g.promised -= n
}

// block counts a run as blocked, until unblock or a yield.
func (g *gate) block() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.blocked++
}

func (g *gate) unblock() {
	g.mu.Lock()
	g.blocked--
	g.mu.Unlock()
	g.wakeHead()
}

// yieldIfAllBlocked unblocks the calling run, and reports true, if it and others could only
// wait for each other. The others then wait for it to end.
func (g *gate) yieldIfAllBlocked() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.running == 1 || g.blocked < g.running {
		return false
	}
	g.blocked--
	return true
}
