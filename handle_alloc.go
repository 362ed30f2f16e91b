package berth

import (
	"errors"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
)

// An Allocator makes tensors with unspecified contents. A [*Handle] makes them for the
// caller to free, and a [*Scope] frees them itself. One of your own, which wraps one of
// these, must return a new tensor of exactly that type and shape, or an error.
type Allocator interface {
	Empty(dt DType, shape ...int) (*Tensor, error)
}

const (
	maxRank  = 64 // dimensions, as in numpy
	maxStack = 32 // recorded frames
)

// Empty returns a tensor with unspecified contents, which the caller must free. With no
// shape it holds one element. On a full device it first collects dropped tensors, and
// spills idle ones if [Config.Spill] is set; the error is then an [*OutOfMemoryError].
func (h *Handle) Empty(dt DType, shape ...int) (*Tensor, error) {
	st, err := h.newStorage(dt, shape, (*Handle).allocate)
	if err != nil {
		return nil, err
	}
	return ownedByCaller(&st.first), nil
}

// Overdraft returns an allocator for a foreign runtime's callback, which can neither
// wait nor take no for an answer. It goes past the limit and the ledger where they
// would refuse, counting that in [Stats.Overdrafts], and never waits, collects or
// spills. Only a full device makes it fail. The caller frees its tensors.
func (h *Handle) Overdraft() Allocator { return overdraft{h} }

type overdraft struct{ h *Handle }

func (o overdraft) Empty(dt DType, shape ...int) (*Tensor, error) {
	st, err := o.h.newStorage(dt, shape, (*Handle).overdraw)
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
	if _, err := h.open(); err != nil {
		return nil, err
	}
	st := &storage{nbytes: n, refs: 1, home: homePointer{first: h}}
	st.first.st, st.first.dtype, st.first.nbytes = st, dt, n
	st.first.setShape(shape)
	if h.m.settings.Load().RecordStacks {
		var pcs [maxStack]uintptr
		st.first.extras().stack = slices.Clone(pcs[:runtime.Callers(3, pcs[:])])
	}
	return st, nil
}

var errNoAllocator = errorf(ErrClosed, "the allocator is nil or was not made by berth; use a Handle from Manager.Handle, whose error says why there is none, or a Scope made on one")

func (h *Handle) newStorage(dt DType, shape []int, take func(*Handle, int64) (alloc.Block, error)) (*storage, error) {
	st, err := h.describeStorage(dt, shape)
	if err != nil {
		return nil, err
	}
	if st.nbytes > 0 {
		if st.block, err = take(h, st.nbytes); err != nil {
			return nil, err
		}
	}
	if !h.register(st) {
		h.giveBack(st.block, st.nbytes)
		return nil, errManagerClosed
	}
	return st, nil
}

// giveBack frees a block of n bytes that no stream has seen.
func (h *Handle) giveBack(b alloc.Block, n int64) {
	if n > 0 {
		h.opened.Load().pool.Free(b)
	}
}

// allocate returns a block of n bytes, n > 0, from the open device.
func (h *Handle) allocate(n int64) (alloc.Block, error) {
	b, err := h.opened.Load().pool.Alloc(n)
	if err != nil {
		return h.allocateUnderPressure(n, err)
	}
	return b, nil
}

func (h *Handle) overdraw(n int64) (alloc.Block, error) {
	b, over, err := h.opened.Load().pool.Overdraw(n)
	if err != nil {
		return b, h.allocationError(n, err)
	}
	if over {
		h.overdrafts.Add(1)
	}
	return b, nil
}

// allocationError words a pool's refusal, and counts it.
func (h *Handle) allocationError(n int64, err error) error {
	var full *alloc.OutOfMemory
	switch {
	case errors.Is(err, alloc.ErrClosed):
		return errManagerClosed
	case !errors.As(err, &full):
		return h.failed("allocate "+Size(n).String()+" on", err)
	}
	h.ooms.Add(1)
	r, _ := h.room(h.m.settings.Load()) // without the device's figures, the pool's still help
	r.live, r.cached, r.headroom = full.Live, full.Reserved-full.Live, 0
	e := h.noRoom(n, r)
	e.LargestGap = Size(full.LargestGap)
	return e
}

// This file is what happens after the pool has refused: collect dropped tensors, spill
// idle ones, and only then fail.

const (
	// collectEvery spaces out collections while spilling works, since a spilling
	// program comes here on most allocations.
	collectEvery = time.Second

	// busyTries is how often, a millisecond apart, the spiller comes back for storages
	// that were locked or being copied.
	busyTries = 100
)

var lastCollection atomic.Pointer[time.Time]

func collectedLately() bool {
	at := lastCollection.Load()
	return at != nil && time.Since(*at) < collectEvery
}

// allocateUnderPressure tries to get the n bytes that the pool refused with err.
func (h *Handle) allocateUnderPressure(n int64, err error) (b alloc.Block, _ error) {
	pool := h.opened.Load().pool
	full := func() bool { return errors.Is(err, driver.ErrOutOfMemory) }
	if !full() || h.neverFits(n) {
		return b, h.allocationError(n, err)
	}
	collected := false
	collect := func() {
		collectGarbage()
		collected = true
		b, err = pool.Alloc(n)
	}
	spill := h.spills(h.m.settings.Load())
	if !spill || !collectedLately() {
		collect()
	}
	for waits := 0; spill && full(); b, err = pool.Alloc(n) {
		spilled, busy := h.spillOne()
		if spilled {
			continue
		}
		if waits++; !busy || waits > busyTries {
			break
		}
		time.Sleep(time.Millisecond)
	}
	if full() && !collected {
		collect()
	}
	if err != nil {
		return b, h.allocationError(n, err)
	}
	return b, nil
}

func (h *Handle) neverFits(n int64) bool {
	if limit := h.limit.Load(); limit > 0 && n > limit {
		return true
	}
	total, _, err := h.dev.Memory()
	return err == nil && n > total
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
	if err := st.spill(); err != nil {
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
		if !st.pinned && !st.inUse() && !st.wrapped() && !st.gone {
			return st, false
		}
		busy = busy || st.copies > 0 || st.gone
		st.mu.Unlock()
	}
	return nil, busy
}

// A Handle lists the storages whose home it is, for Live, Close and the spiller. Each
// is on one of two lists, present or spilled, and counts as a user of the device.

// A storageList is linked through its storages, least recently used first. The
// Handle's mu guards it.
type storageList struct {
	head, tail   *storage
	count, bytes int64
}

func (l *storageList) push(st *storage) {
	st.prev, st.next = l.tail, nil
	if l.tail != nil {
		l.tail.next = st
	} else {
		l.head = st
	}
	l.tail = st
	l.count++
	l.bytes += st.nbytes
}

func (l *storageList) remove(st *storage) {
	if st.prev != nil {
		st.prev.next = st.next
	} else {
		l.head = st.next
	}
	if st.next != nil {
		st.next.prev = st.prev
	} else {
		l.tail = st.prev
	}
	st.prev, st.next = nil, nil
	l.count--
	l.bytes -= st.nbytes
}

// listOf returns the list that st belongs on. st.mu must be held.
func (h *Handle) listOf(st *storage) *storageList {
	if st.spilled {
		return &h.spilled
	}
	return &h.present
}

var storageIDs atomic.Uint64 // the last one that a Handle has set aside

// newID returns an id above all earlier ones of the process. A Handle sets aside a run
// of them, and draws on it until another Handle has set aside a later one. h.mu must be
// held.
func (h *Handle) newID() uint64 {
	const run = 1 << 10
	if h.lastID%run == 0 || storageIDs.Load()-h.lastID >= run {
		h.lastID = storageIDs.Add(run) - run
	}
	h.lastID++
	return h.lastID
}

// register lists a new storage, unless the Manager is closed.
func (h *Handle) register(st *storage) bool {
	h.mu.Enter()
	open := !h.closed
	if open {
		st.id = h.newID()
		h.present.push(st)
		h.users++
	}
	h.mu.Leave()
	return open
}

// unregister takes st off its list, and closes the device if it was the last user.
// st.mu must be held.
func (h *Handle) unregister(st *storage) error {
	h.mu.Enter()
	h.listOf(st).remove(st)
	return h.dropUsers(1)
}

// release is dropBlock and unregister for the storages of retired entries, with one
// taking of each lock.
func (h *Handle) release(retired []entry) error {
	h.opened.Load().pool.FreeEach(len(retired), func(i int) alloc.Block { return retired[i].ref.st.block })
	h.mu.Enter()
	for _, e := range retired {
		h.present.remove(e.ref.st)
	}
	return h.dropUsers(len(retired))
}

// relist makes st the most recently used of the present or the spilled storages.
// st.mu must be held.
func (h *Handle) relist(st *storage, spilled bool) {
	h.mu.Enter()
	defer h.mu.Leave()
	h.listOf(st).remove(st)
	st.spilled = spilled
	h.listOf(st).push(st)
}

// adopt makes h the home of st. The caller is a user of h and holds st.mu. The storage
// is on neither device's list for a moment, so Manager.storages is held off.
func (h *Handle) adopt(st *storage) error {
	h.m.rehoming.RLock()
	defer h.m.rehoming.RUnlock()
	err := st.home.Load().unregister(st)
	st.home.Store(h)
	st.spilled = false
	h.mu.Lock()
	defer h.mu.Unlock()
	h.present.push(st)
	h.users++
	return err
}
