package berth

import (
	"cmp"
	"errors"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
)

// An allocation asks the device's pool for a block, and wraps it in a storage. If the pool
// refuses, berth makes room, cheapest way first, and asks again after each step:
//
//  1. the functions given to OnPressure drop what is idle;
//  2. a garbage collection reclaims tensors that were dropped without being freed;
//  3. with Config.Spill, the least recently used tensors move to the host.

// An Allocator makes tensors with unspecified contents. A [*Handle] makes them for the
// caller to free, and a [*Scope] frees them itself. One of your own, which wraps one of
// these, must return a new tensor of exactly that type and shape, or an error.
type Allocator interface {
	Empty(dt DType, shape ...int) (*Tensor, error)
}

var errNoAllocator = errorf(ErrClosed, "the allocator is nil or was not made by berth; "+
	"use a Handle from Manager.Handle, whose error says why there is none, or a Scope made on one")

// Empty returns a tensor with unspecified contents, which the caller must free. With no
// shape it holds one element. It does not wait for room; [Handle.Reserve] does. On a full
// device it first calls the functions of [Handle.OnPressure], reclaims dropped tensors, and
// spills idle ones if [Config.Spill] is set. The error is then an [*OutOfMemoryError].
func (h *Handle) Empty(dt DType, shape ...int) (*Tensor, error) {
	st, err := h.newStorage(dt, shape, nil, (*Handle).allocate)
	if err != nil {
		return nil, err
	}
	return ownedByCaller(&st.first), nil
}

// Overdraft returns an allocator for a foreign runtime's callback, which can neither
// wait nor take no for an answer. It goes past the limit and the ledger where they
// would refuse, counting that in [Stats.Overdrafts], and never waits, collects or
// spills. Only a full device makes it fail. The caller frees its tensors.
func (h *Handle) Overdraft() Allocator { return overdraft{h: h} }

type overdraft struct {
	h           *Handle
	reservation *reservation // to draw on, or nil
}

func (o overdraft) Empty(dt DType, shape ...int) (*Tensor, error) {
	st, err := o.h.newStorage(dt, shape, o.reservation, (*Handle).overdraw)
	if err != nil {
		return nil, err
	}
	return ownedByCaller(&st.first), nil
}

// UnsafeWrap returns a tensor over memory of this device that someone else allocated.
// The memory must hold the whole tensor, not be on Go's heap, and stay valid until
// release is called. That happens once, on any goroutine, after the last view and
// borrow are gone, and not at all if UnsafeWrap fails; release may be nil.
//
// The tensor is never moved or spilled, and its bytes are in no [Stats].
func (h *Handle) UnsafeWrap(addr uintptr, release func(), dt DType, shape ...int) (*Tensor, error) {
	st, err := h.describeStorage(dt, shape)
	if err != nil {
		return nil, err
	}
	if st.nbytes > 0 && (addr == 0 || addr%uintptr(dt.alignment()) != 0) {
		return nil, errorf(ErrDType, "address %#x is null or not aligned for %v; copy the data instead", addr, dt)
	}
	st.block.Addr = driver.Addr(addr)
	st.extra = &storageExtra{wrapped: true, release: release}
	if !h.register(st) {
		return nil, errManagerClosed
	}
	return ownedByCaller(&st.first), nil
}

// describeStorage opens the device and returns a storage with one reference, but with
// no block yet and on no list.
func (h *Handle) describeStorage(dt DType, shape []int) (*storage, error) {
	if !h.valid() {
		return nil, errNoAllocator
	}
	n, err := sizeOf(dt, shape)
	if err != nil {
		return nil, err
	}
	if err := h.open(); err != nil {
		return nil, err
	}
	st := &storage{nbytes: n, refs: 1}
	st.home.Store(h)
	st.first.st, st.first.dtype, st.first.nbytes = st, dt, n
	st.first.setShape(shape)
	if stack := h.m.recordStack(); stack != nil {
		st.first.extra = cmp.Or(st.first.extra, &refExtra{})
		st.first.extra.stack = stack
	}
	return st, nil
}

// A blockSource returns a block of n > 0 bytes from an open device, and draws them on r
// unless that is nil.
type blockSource func(h *Handle, n int64, r *reservation) (alloc.Block, error)

// newStorage returns a registered storage with one reference.
func (h *Handle) newStorage(dt DType, shape []int, r *reservation, source blockSource) (*storage, error) {
	st, err := h.describeStorage(dt, shape)
	if err != nil {
		return nil, err
	}
	if st.nbytes > 0 {
		if st.block, err = source(h, st.nbytes, r); err != nil {
			return nil, err
		}
	}
	if r != nil {
		st.extra = &storageExtra{reservation: r}
	}
	if !h.register(st) {
		h.freeBlock(st.block, st.nbytes)
		return nil, errManagerClosed
	}
	return st, nil
}

// freeBlock frees a block of n bytes that no stream is using.
func (h *Handle) freeBlock(b alloc.Block, n int64) {
	if n > 0 {
		h.opened.Load().pool.Free(b)
		h.budget.wake()
	}
}

func isRefusal(err error) bool { return errors.Is(err, driver.ErrOutOfMemory) }

// allocate is the [blockSource] of Empty. The caller must hold no lock.
func (h *Handle) allocate(n int64, r *reservation) (alloc.Block, error) {
	b, err := h.takeBlock(n, r)
	if err == nil {
		return b, nil
	}
	if !isRefusal(err) || h.neverFits(n) {
		return b, h.allocationError(n, err)
	}
	for isRefusal(err) && h.budget.evictOne() {
		b, err = h.takeBlock(n, r)
	}
	if isRefusal(err) {
		b, err = h.collectAndSpill(n, r)
	}
	return b, h.allocationError(n, err)
}

// allocateForMove is allocate for a caller that holds storages locked, and so cannot call
// out to evictors. It opens the device, and n may be zero.
func (h *Handle) allocateForMove(n int64) (alloc.Block, error) {
	if err := h.open(); err != nil || n == 0 {
		return alloc.Block{}, err
	}
	b, err := h.takeBlock(n, nil)
	if isRefusal(err) && !h.neverFits(n) {
		b, err = h.collectAndSpill(n, nil)
	}
	return b, h.allocationError(n, err)
}

// overdraw is the [blockSource] of Overdraft.
func (h *Handle) overdraw(n int64, r *reservation) (alloc.Block, error) {
	b, err := h.takeBlockPastLimit(n)
	if err == nil && r != nil {
		r.draw(n)
	}
	return b, h.allocationError(n, err)
}

func (h *Handle) takeBlockPastLimit(n int64) (alloc.Block, error) {
	b, wentOver, err := h.opened.Load().pool.Overdraw(n)
	if wentOver {
		h.overdrafts.Add(1)
	}
	return b, err
}

func (h *Handle) neverFits(n int64) bool {
	if limit := h.limit.Load(); limit > 0 && n > limit {
		return true
	}
	total, _, err := h.dev.Memory()
	return err == nil && n > total
}

// maxBusyWaits is how often, a millisecond apart, the spiller comes back for storages
// that were locked or being copied.
const maxBusyWaits = 100

// collectAndSpill makes room for n bytes that the pool has refused, and takes them.
func (h *Handle) collectAndSpill(n int64, r *reservation) (alloc.Block, error) {
	h.collector.collectIfWorthwhile(&h.leaks)
	b, err := h.takeBlock(n, r)
	if !h.spills(h.m.settings.Load()) {
		return b, err
	}
	for waits := 0; isRefusal(err); b, err = h.takeBlock(n, r) {
		spilled, busy := h.spillOne()
		if spilled {
			continue
		}
		if !busy || waits == maxBusyWaits {
			break
		}
		waits++
		time.Sleep(time.Millisecond)
	}
	return b, err
}

// spills reports whether moving the device's tensors to the host is allowed and helps.
func (h *Handle) spills(s *settings) bool { return s.Spill && !h.isHost() && !h.info.Unified }

// spillOne moves the least recently used idle storage to the host. If there is none,
// busy says whether one may soon be idle.
func (h *Handle) spillOne() (spilled, busy bool) {
	st, busy := h.lockVictim()
	if st == nil {
		return false, busy
	}
	defer st.mu.Unlock()
	if err := st.spillLocked(); err != nil {
		h.m.Logger().Warn("berth: cannot spill to the host", "device", h.device, "error", err)
		return false, false
	}
	return true, false
}

// lockVictim returns the storage to spill next, with its mu held.
func (h *Handle) lockVictim() (victim *storage, busy bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for st := h.present.head; st != nil; st = st.next {
		if st.nbytes == 0 {
			continue
		}
		if !st.mu.TryLock() {
			busy = true
			continue
		}
		if st.whyFixedLocked() == nil && !st.isInUseLocked() {
			return st, false
		}
		busy = busy || st.copies > 0
		st.mu.Unlock()
	}
	return nil, busy
}

// allocationError words a pool's error, if there is one, and counts a refusal.
func (h *Handle) allocationError(n int64, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, alloc.ErrClosed) {
		return errManagerClosed
	}
	full, ok := errors.AsType[*alloc.OutOfMemory](err)
	if !ok {
		return h.failed("allocate "+Size(n).String()+" on", err)
	}
	h.ooms.Add(1)
	r, _ := h.deviceRoom(0) // without the device's figures, the pool's still help
	r.live, r.cached = full.Live, full.Reserved-full.Live
	e := h.outOfMemory(n, r)
	e.LargestGap = Size(full.LargestGap)
	return e
}
