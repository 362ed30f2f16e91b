package berth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/text/errtext"
)

// A reservation sets bytes of a device aside for one scope. It takes no memory. It only
// keeps the Manager's other allocations and reservations from counting on those bytes:
//
//	live + set aside <= capacity
//
// The capacity is the limit, or what the device has for this Manager if that is less. As the
// scope makes tensors, bytes pass from set aside to live, and they pass back when a tensor
// is freed. Requests that do not fit wait in one line. Only its head looks for room: after
// each free, and at intervals for what other processes and idle caches give up.

const (
	// waitInterval is how long the head of the line sleeps if nothing wakes it.
	waitInterval = 5 * time.Millisecond

	// roomLifetime is how long a reading of the device's room admits reservations, since a
	// reading takes longer than many requests do. A refusal always reads anew.
	roomLifetime = 50 * time.Millisecond
)

// A budget is the reservations of one Handle.
type budget struct {
	setAside atomic.Int64 // the unused parts of all reservations; changes under mu
	waiting  atomic.Int64 // len(line)
	keptFree atomic.Int64

	mu           sync.Mutex
	reservations int             // that have not ended
	line         []chan struct{} // each wakes one caller of Reserve
	evictors     []*func() bool  // replaced, never changed in place
	room         room            // the device's, as last read
	roomReadAt   time.Time
}

// A reservation's fields are guarded by its budget's mu.
type reservation struct {
	h     *Handle
	size  int64
	drawn int64 // may pass size
	ended bool
}

// Reserve waits until n bytes fit on the device, and returns a scope that has them set
// aside. Callers are served in order of arrival. The bytes must fit under the limit and in
// the device's free memory, beside all live tensors and other reservations.
//
// The tensors of the scope and of those inside it draw on the reservation, and refill it
// when they are freed. Within it the limit never refuses them, even if gaps between blocks
// take the pool past it. Beyond it they are ordinary allocations. Closing the scope ends
// the reservation. It binds this Manager alone; [Manager.Acquire] binds other processes.
//
// More than the limit or the device could ever hold gives an [*OutOfMemoryError] at once.
// If ctx ends the wait, the error is one too, and also matches ctx's.
func (h *Handle) Reserve(ctx context.Context, n Size) (*Scope, error) {
	if err := cmp.Or(h.checkReservation(n), checkContext(ctx, "waiting for room")); err != nil {
		return nil, err
	}
	b := &h.budget
	b.mu.Lock()
	r, turn, err := h.reserveOrQueueLocked(int64(n))
	b.mu.Unlock()
	if turn != nil {
		r, err = h.waitInLine(ctx, int64(n), turn)
		b.leaveLine(turn)
	}
	if err != nil {
		return nil, err
	}
	return r.newScope(), nil
}

// TryReserve is [Handle.Reserve] without the wait, for work that holds memory already and
// so must not queue behind others. It passes the line, and evicts nothing.
func (h *Handle) TryReserve(n Size) (*Scope, error) {
	if err := h.checkReservation(n); err != nil {
		return nil, err
	}
	h.budget.mu.Lock()
	defer h.budget.mu.Unlock()
	r, err := h.reserveLocked(int64(n), 0)
	if err != nil {
		return nil, err
	}
	return r.newScope(), nil
}

// KeepFree makes [Handle.Reserve] leave n bytes free while any other reservation is open,
// so that the work it admits still finds room for what it did not reserve. It replaces the
// earlier amount, which is zero at first. A negative n counts as zero.
func (h *Handle) KeepFree(n Size) {
	if h.valid() {
		h.budget.keptFree.Store(min(max(0, int64(n)), maxReservation))
		h.budget.wake()
	}
}

// OnPressure has evict called when a tensor or the first waiting reservation does not fit,
// until remove is called. It should free one idle thing, such as a cached model, and report
// whether it did. It may be called from several goroutines at once, and may use the Manager.
func (h *Handle) OnPressure(evict func() bool) (remove func()) {
	if !h.valid() || evict == nil {
		return func() {}
	}
	b := &h.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	b.evictors = append(slices.Clip(b.evictors), &evict)
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.evictors = slices.DeleteFunc(slices.Clone(b.evictors), func(e *func() bool) bool { return e == &evict })
	}
}

// maxReservation is beyond any device, and keeps sums of sizes from overflowing.
const maxReservation = 1 << 56

func (h *Handle) checkReservation(n Size) error {
	switch {
	case !h.valid():
		return errNoAllocator
	case n < 0:
		return fmt.Errorf("berth: cannot set %d bytes aside; the size cannot be negative", n)
	case n > maxReservation:
		return errorf(ErrOutOfMemory, "cannot set %s aside, which is more than any device has; check the size", n)
	}
	return nil
}

// reserveOrQueueLocked grants n bytes, refuses them for good, or joins the line and returns
// the channel that wakes the caller there. It needs the budget's mu, as do all that follow.
func (h *Handle) reserveOrQueueLocked(n int64) (r *reservation, turn chan struct{}, err error) {
	b := &h.budget
	if len(b.line) == 0 {
		r, err = h.reserveLocked(n, b.keptFree.Load())
	} else {
		err = h.refusalLocked(n)
	}
	if !mayFitLater(err) {
		return r, nil, err
	}
	turn = make(chan struct{}, 1)
	b.line = append(b.line, turn)
	b.waiting.Add(1)
	if len(b.line) == 1 {
		turn <- struct{}{}
	}
	return nil, turn, nil
}

func mayFitLater(err error) bool {
	full, ok := errors.AsType[*OutOfMemoryError](err)
	return ok && full.Requested <= full.Total && (full.Limit == 0 || full.Requested <= full.Limit)
}

// waitInLine sleeps until turn says that the caller is at the head, and then until n bytes fit.
func (h *Handle) waitInLine(ctx context.Context, n int64, turn chan struct{}) (*reservation, error) {
	b := &h.budget
	var interval <-chan time.Time // nil behind the head
	for {
		select {
		case <-turn:
		case <-interval:
		case <-ctx.Done():
			h.ooms.Add(1)
			b.mu.Lock()
			refusal := h.refusalLocked(n)
			b.mu.Unlock()
			return nil, errtext.Newf(ctx.Err(), "%w (stopped waiting for room: %w)", refusal, context.Cause(ctx))
		}
		b.mu.Lock()
		r, err := h.reserveLocked(n, b.keptFree.Load())
		b.mu.Unlock()
		if !mayFitLater(err) {
			return r, err
		}
		if b.evictOne() {
			b.wake()
		}
		interval = time.After(waitInterval)
	}
}

// reserveLocked sets n bytes aside if they fit, with spare more while other reservations are open.
func (h *Handle) reserveLocked(n, spare int64) (*reservation, error) {
	b := &h.budget
	if h.isClosed() {
		return nil, errManagerClosed
	}
	if b.reservations == 0 {
		spare = 0
	}
	// The bytes are set aside before the live ones are read, and takeBlock does the reverse.
	// So of a reservation and an allocation that race, at least one sees the other.
	b.setAside.Add(n)
	fits, err := h.hasCapacityLocked(spare)
	if !fits {
		b.setAside.Add(-n)
		return nil, cmp.Or(err, h.refusalLocked(n))
	}
	b.reservations++
	return &reservation{h: h, size: n}, nil
}

// hasCapacityLocked reports whether n bytes fit beside those that are live or set aside.
func (h *Handle) hasCapacityLocked(n int64) (bool, error) {
	b := &h.budget
	need := h.poolStats().Live + b.setAside.Load() + n
	overLimit := h.limit.Load() > 0 && need > h.limit.Load()
	isRecent := time.Since(b.roomReadAt) < roomLifetime
	if isRecent && (overLimit || need <= b.room.live+b.room.available) {
		return !overLimit, nil
	}
	r, err := h.deviceRoom(0)
	if err != nil {
		return false, err
	}
	b.room = r
	b.roomReadAt = time.Now()
	return !overLimit && need <= r.live+r.available, nil
}

// refusalLocked returns the error for a reservation of n bytes. The device's room has been read.
func (h *Handle) refusalLocked(n int64) error {
	pool := h.poolStats()
	r := h.budget.room
	r.live, r.cached = pool.Live, pool.Reserved-pool.Live
	return h.outOfMemory(n, r)
}

// takeBlock asks the pool once for n > 0 bytes. It draws them on r, unless that is nil, and
// leaves the other reservations alone. Its errors are the pool's.
func (h *Handle) takeBlock(n int64, r *reservation) (alloc.Block, error) {
	b := &h.budget
	pool := h.opened.Load().pool
	if r == nil && b.setAside.Load() == 0 {
		block, err := pool.Alloc(n)
		if err != nil || b.setAside.Load() == 0 {
			return block, err
		}
		pool.Free(block) // a reservation was made meanwhile
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	uncovered := min(n, maxReservation) - r.unusedLocked()
	if uncovered > 0 && b.setAside.Load() > r.unusedLocked() {
		if fits, err := h.hasCapacityLocked(uncovered); err == nil && !fits {
			stats := pool.Stats()
			return alloc.Block{}, &alloc.OutOfMemory{Requested: n, Live: stats.Live, Reserved: stats.Reserved}
		}
	}
	block, err := pool.Alloc(n)
	if err != nil && uncovered <= 0 && isRefusedByLimit(err) {
		block, err = h.takeBlockPastLimit(n)
	}
	if err == nil && r != nil {
		r.changeLocked(r.size, r.drawn+n)
	}
	return block, err
}

func isRefusedByLimit(err error) bool {
	full, ok := errors.AsType[*alloc.OutOfMemory](err)
	return ok && full.Cause == nil
}

// charge counts n more bytes of someone else's memory on the open device, or fewer if n is
// negative, and draws them on r unless that is nil.
func (h *Handle) charge(n int64, r *reservation) error {
	wentOver, err := h.opened.Load().pool.Charge(n)
	h.charged.Add(n)
	if wentOver {
		h.overdrafts.Add(1)
	}
	if r != nil {
		r.draw(n)
	}
	h.budget.wake()
	return h.failed("give back cached memory of", err)
}

// wake has the head of the line, if there is one, look for room again.
func (b *budget) wake() {
	if b.waiting.Load() > 0 {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.wakeLocked()
	}
}

func (b *budget) wakeLocked() {
	if len(b.line) > 0 {
		select {
		case b.line[0] <- struct{}{}:
		default:
		}
	}
}

func (b *budget) leaveLine(turn chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	i := slices.Index(b.line, turn)
	b.line = slices.Delete(b.line, i, i+1)
	b.waiting.Add(-1)
	b.wakeLocked()
}

// evictOne reports whether a function given to OnPressure freed something. The caller must
// hold no lock.
func (b *budget) evictOne() bool {
	b.mu.Lock()
	evictors := b.evictors
	b.mu.Unlock()
	return slices.ContainsFunc(evictors, func(evict *func() bool) bool { return (*evict)() })
}

func (r *reservation) newScope() *Scope {
	s := newScope(r.h, &holdings{reservation: r})
	s.reservation = r
	return s
}

func (r *reservation) unusedLocked() int64 {
	if r == nil {
		return 0
	}
	return max(0, r.size-r.drawn)
}

func (r *reservation) changeLocked(size, drawn int64) {
	before := r.unusedLocked()
	r.size, r.drawn = size, drawn
	r.h.budget.setAside.Add(r.unusedLocked() - before)
}

// draw counts n more live bytes against the reservation, or fewer if n is negative.
func (r *reservation) draw(n int64) {
	r.h.budget.mu.Lock()
	defer r.h.budget.mu.Unlock()
	r.changeLocked(r.size, r.drawn+n)
}

// end gives up the unused bytes for good, and returns how many those were. r may be nil.
func (r *reservation) end() (unused int64) {
	if r == nil {
		return 0
	}
	b := &r.h.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.ended {
		return 0
	}
	unused = r.unusedLocked()
	r.ended = true
	r.changeLocked(0, r.drawn)
	b.reservations--
	b.wakeLocked()
	return unused
}
