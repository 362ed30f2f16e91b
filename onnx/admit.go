package onnx

// This file decides when a run may start and when it may grow. gate.go has the rules.

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text/errtext"
)

const (
	// poll is how often a run looks for room that nobody will tell it about.
	poll = time.Millisecond

	// Slack that the statistics show may lie in the gaps between blocks. So near the
	// limit a run proves that some of it can be allocated: up to two of the pool's pages.
	maxProof = 4 << 20

	// minGuess is the least that an unmeasured run is expected to need.
	minGuess = 64 << 20
)

// A demand is what a run asks of the device.
type demand struct {
	inputs  int64 // they exist already
	outputs int64 // the foreseen ones, which are still to be made

	measured  bool
	workspace int64
	blocks    int64 // to be taken as the run goes; for an unmeasured run, a guess
	peak      int64 // the least that these very shapes took with no workspace, or 0 if unknown
}

// A situation is a gate and its device at one moment, as one run sees them.
type situation struct {
	gateState
	limit, live, reserved int64
	setAside, ownSetAside int64 // what is unused of all reservations, and of the run's
}

func (r *run) situation() situation {
	// Runs free their memory before they leave, so reading in this order never finds
	// the device both idle and full of their memory.
	now := situation{gateState: r.gate.state()}
	stats := r.handle.Stats()
	now.limit = int64(stats.Limit)
	now.live = int64(stats.Live)
	now.reserved = int64(stats.Reserved)
	now.setAside = int64(stats.SetAside)
	now.ownSetAside = r.setAside()
	return now
}

// taken is the memory that is live or that reservations hold.
func (s *situation) taken() int64 { return s.live + s.setAside }

// lendable is what the run could borrow if it were alone. Runs may share a reservation.
func (s *situation) lendable() int64 { return min(s.parked, max(s.setAside-s.ownSetAside, 0)) }

// room is what the run could take if there were no other.
func (s *situation) room() int64 {
	if s.limit == 0 {
		return 2 * tooLarge
	}
	return s.limit - s.taken() + s.ownSetAside
}

// roomBesideOthers is what the run can take while others are going. Its own reservation
// needs no slack.
func (s *situation) roomBesideOthers() int64 {
	return max(s.room()-s.promised-s.slack(), s.ownSetAside)
}

// slack is the part of the limit that concurrent runs leave to their callers. It also
// covers the pages that blocks fill only in part.
func (s *situation) slack() int64 {
	n := max(s.limit-s.weights, 0)
	return max(n/8, min(n/4, 64<<20))
}

// proof is the size of a block that must still fit after a run has taken n bytes beside
// others, or 0 if the pool can grow by that much anyway.
func (s *situation) proof(n int64) int64 {
	proof := min(s.slack()/2, maxProof)
	if n <= s.ownSetAside || s.reserved+n+2*proof <= s.limit {
		return 0
	}
	return proof
}

// A verdict is the outcome of one try to start a run.
type verdict int

const (
	started verdict = iota
	waitForRuns
	waitForTensors // that no run holds
	refused
)

// admit waits for the run's turn and has it take its memory. Unless it fails, the run
// must leave the gate.
func (r *run) admit(ctx context.Context) error {
	if !r.gate.joinEmptyLine() {
		if err := r.waitParked(ctx, r.gate.joinLine); err != nil {
			return err
		}
	}
	defer r.gate.leaveLine()
	r.patience = patience{}
	for {
		verdict, err := r.tryToStart()
		switch verdict {
		case started:
			r.gate.enter(&r.ticket)
			r.patience.forgetRefusal()
			return nil
		case refused:
			return err
		case waitForRuns:
			r.patience = patience{}
			err = r.waitParked(ctx, r.gate.awaitChange)
		case waitForTensors:
			err = r.patience.wait(ctx, r.manager.Config())
		}
		if err != nil {
			return err
		}
	}
}

// waitParked lends the run's unused reservation while it waits.
func (r *run) waitParked(ctx context.Context, wait func(context.Context) error) error {
	unused := r.setAside()
	inputs := r.inputBytes()
	r.gate.park(unused, inputs)
	defer r.gate.park(-unused, -inputs)
	return wait(ctx)
}

// awaitChange waits for a run to end, but not for long, since callers free tensors too.
func (g *gate) awaitChange(ctx context.Context) error {
	select {
	case <-g.changed:
	case <-time.After(10 * poll):
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (r *run) tryToStart() (verdict, error) {
	now := r.situation()
	if now.blocked > 0 || now.borrowing {
		return waitForRuns, nil
	}
	d := r.demand(now.limit > 0)
	r.ticket = ticket{limit: now.limit, allowance: r.allowance(&now, &d), measured: d.measured}
	r.ticket.covered = now.ownSetAside - d.outputs
	if r.ticket.allowance < 0 {
		return refused, r.overBudget(0)
	}
	if now.limit > 0 && d.outputs+d.peak <= r.ticket.allowance {
		r.gate.keepRoomFor(d.peak - r.ticket.covered)
	}
	if now.running > 0 {
		return r.startBesideOthers(&now, &d)
	}
	return r.startAlone(&now, &d)
}

// allowance is what the runtime could hold for the run if all else that can go had gone.
func (r *run) allowance(now *situation, d *demand) int64 {
	if now.limit == 0 {
		return tooLarge
	}
	// Inputs that are wrapped, or shared, are not all in the pool.
	inputs := min(d.inputs, max(now.live-now.weights, 0))
	return now.limit - (now.weights - r.evictableWeights(now)) - inputs - d.outputs
}

// evictableWeights are those of the other models that a cache holds.
func (r *run) evictableWeights(now *situation) int64 {
	if r.cached {
		return now.cachedWeights - r.size
	}
	return now.cachedWeights
}

func (r *run) startBesideOthers(now *situation, d *demand) (verdict, error) {
	room := now.roomBesideOthers() - d.outputs
	switch {
	case d.workspace+d.blocks <= room:
		r.ticket.promise = d.blocks
	case d.measured || now.unmeasured > 0 || room < 0:
		return waitForRuns, nil
	}
	err := r.takeMemory(r.allocator(), d.workspace, now.proof(d.outputs+d.workspace))
	switch {
	case err == nil:
		return started, nil
	case waitingMayCure(err):
		return waitForRuns, nil
	}
	return refused, err
}

func (r *run) startAlone(now *situation, d *demand) (verdict, error) {
	room := now.room() - d.outputs
	outOfReach := now.taken() - now.lendable()
	if r.patience.isWorthAsking(outOfReach) && d.workspace+d.blocks <= room {
		if r.takeMemory(r.allocator(), d.workspace, 0) == nil {
			r.ticket.promise = d.blocks
			return started, nil
		}
	}

	// With no workspace, a run needs only its peak. Asking the pool for that much makes
	// a cache evict idle models. A peak that can never fit may have depended on the
	// inputs' values, so the run is tried anyway.
	r.ticket.measured = false
	var proof int64
	if d.peak > room+now.lendable() && d.peak <= r.ticket.allowance {
		proof = d.peak
	}
	if r.patience.isWorthAsking(outOfReach) {
		err := r.takeMemory(r.allocator(), 0, proof)
		if err == nil {
			return started, nil
		}
		if !waitingMayCure(err) {
			return refused, err
		}
		r.patience.noteRefusal(err, outOfReach)
	}

	// The requests behind this run may hold the models and the reservations that are in
	// its way, and they cannot end before it does.
	mayOverdraw := r.evictableWeights(now) > 0 || now.setAside > now.ownSetAside
	isInVain := mayOverdraw && now.limit > 0 && waitsInVain(now, r.ticket.allowance+d.outputs, d.outputs+d.peak)
	if !isInVain && !r.patience.isSpent(r.manager.Config()) {
		return waitForTensors, nil
	}
	if mayOverdraw {
		if err := r.takeMemory(r.overdraft(), 0, 0); err != nil {
			return refused, err
		}
		return started, nil
	}
	return refused, r.patience.refusal
}

// waitsInVain reports whether too little can go while the only run waits for n bytes, of the
// allowance that it has left. If they fit, it is gaps between blocks that are in the way.
func waitsInVain(now *situation, allowance, n int64) bool {
	withinReach := now.room() + now.lendable()
	mayGo := allowance - now.parkedInputs - withinReach
	return mayGo < max(n-withinReach, small)
}

// errYielded is why a run got no block when it had to give way to another.
var errYielded = errors.New("the run gave way to another")

// blockWithinLimit gets a run that has started a block of n bytes, and waits for room if it
// must. It returns neither a block nor an error if the run may overdraw.
func (r *run) blockWithinLimit(n int64) (*block, error) {
	if b := r.tryWithinGuess(n); b != nil {
		return b, nil
	}
	if b, err := r.tryForBlock(n); b != nil || err != nil {
		return b, err
	}
	r.gate.block()
	for !r.gate.yieldIfAllBlocked() {
		now := r.situation() // before the try, so that what goes meanwhile counts in one of them
		b, err := r.tryForBlock(n)
		isAlone := now.running == 1
		config := r.manager.Config()
		mayOverdraw := isAlone && (r.patience.isSpent(config) || waitsInVain(&now, r.ticket.allowance-r.heap.heldBy(&r.usage), n))
		if b != nil || err != nil || mayOverdraw {
			r.gate.unblock()
			return b, err
		}
		if isAlone {
			err = r.patience.wait(r.ctx, config)
		} else {
			time.Sleep(poll)
			err = r.ctx.Err()
		}
		if err != nil {
			r.gate.unblock()
			return nil, err
		}
	}
	return nil, errYielded
}

// tryWithinGuess spares a run that is far from the limit a look at the device for each block.
func (r *run) tryWithinGuess(n int64) *block {
	if r.ticket.measured || n > r.ticket.promise {
		return nil
	}
	b, err := newBlock(r.allocator(), r.heap.intermediate, berth.Uint8, int(n))
	if err != nil {
		return nil // tryForBlock finds out why
	}
	r.gate.redeem(&r.ticket, n)
	return b
}

// tryForBlock returns neither a block nor an error if there is no room now.
func (r *run) tryForBlock(n int64) (*block, error) {
	now := r.situation()
	now.promised -= r.ticket.promise
	isAlone := now.running == 1
	room := now.roomBesideOthers()
	proof := now.proof(n)
	if isAlone {
		room = now.room()
		proof = 0
	}
	if n > room && r.heap.hasFreedBlocks(&r.usage) {
		return r.tryWithoutFreedBlocks(n)
	}
	if shortfall := n - room; isAlone && shortfall > 0 && shortfall <= now.lendable() && r.gate.borrow(&r.ticket, shortfall) {
		return newBlock(r.overdraft(), r.heap.intermediate, berth.Uint8, int(n))
	}
	// A run that is alone asks in any case, so that a cache evicts idle models.
	if (!isAlone && n > room) || (isAlone && !r.patience.isWorthAsking(now.taken())) {
		return nil, nil
	}

	b, err := newBlockLeaving(r.allocator(), r.heap.intermediate, n, proof)
	switch {
	case err == nil:
		r.gate.redeem(&r.ticket, n)
		r.patience.forgetRefusal()
		return b, nil
	case !waitingMayCure(err):
		return nil, err
	case r.heap.hasFreedBlocks(&r.usage):
		return r.tryWithoutFreedBlocks(n)
	case isAlone:
		r.patience.noteRefusal(err, now.taken())
	}
	return nil, nil
}

func (r *run) tryWithoutFreedBlocks(n int64) (*block, error) {
	if err := r.heap.returnFreedBlocks(&r.usage); err != nil {
		return nil, err
	}
	return r.tryForBlock(n)
}

// overBudget is the error of a run for which the runtime wanted n bytes.
func (r *run) overBudget(n int64) error {
	t := &r.ticket
	if t.limit == 0 {
		return errtext.Newf(berth.ErrOutOfMemory, "the run needs at least %v on %v, which no device has; check the inputs' values",
			berth.Size(n), r.handle.Device())
	}
	return errtext.Newf(berth.ErrOutOfMemory, "the run needs at least %v on %v with its weights and inputs, and the limit is %v; "+
		"use smaller inputs or raise the limit", berth.Size(t.limit+n-t.allowance), r.handle.Device(), berth.Size(t.limit))
}

// patience bounds a run's wait for memory that tensors outside any run hold. Those are
// usually the outputs of the last runs and soon go, but may be the waiter's own.
type patience struct {
	waited time.Duration

	refusal        error // the pool's last
	takenAtRefusal int64
}

// isWorthAsking reports whether anything has been freed since the pool last refused.
func (p *patience) isWorthAsking(taken int64) bool {
	return p.refusal == nil || taken < p.takenAtRefusal
}

func (p *patience) noteRefusal(err error, taken int64) { p.refusal, p.takenAtRefusal = err, taken }

// forgetRefusal is for a run that goes on to ask for something else.
func (p *patience) forgetRefusal() { p.refusal = nil }

func (p *patience) isSpent(c berth.Config) bool { return p.waited >= retryTime(c) }

// wait sleeps briefly.
func (p *patience) wait(ctx context.Context, c berth.Config) error {
	p.waited += poll
	if c.Sleep == nil {
		time.Sleep(poll)
	} else if err := c.Sleep(ctx, poll); err != nil {
		return err
	}
	return ctx.Err()
}

// retryTime is how long a Manager's retries last.
func retryTime(c berth.Config) time.Duration {
	if c.RetryWait > 0 && time.Duration(c.Retries) > math.MaxInt64/c.RetryWait {
		return math.MaxInt64
	}
	return time.Duration(c.Retries) * c.RetryWait
}
