package berth

import (
	"errors"
	"runtime"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/memory/dtype"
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

// alignment is that of one real number of the type.
func (d DType) alignment() int64 {
	if d == Complex32 || d == Complex64 || d == Complex128 {
		return int64(d.ItemSize()) / 2
	}
	return int64(d.ItemSize())
}

// sizeOf returns the bytes of a tensor, if there can be one of that type and shape.
func sizeOf(dt DType, shape []int) (int64, error) {
	if !dtype.DType(dt).Valid() {
		return 0, errorf(ErrDType, "%v is not an element type; use a constant such as Float32", dt)
	}
	if len(shape) > maxRank {
		return 0, errorf(ErrShape, "a shape has at most %d dimensions, not %d", maxRank, len(shape))
	}
	n, err := dtype.Bytes(dtype.DType(dt), shape)
	if err != nil {
		return 0, errorf(ErrShape, "%w", err)
	}
	return n, nil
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
