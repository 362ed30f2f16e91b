package berth

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/memory/transfer"
)

// Three records stand behind a tensor:
//
//	Tensor    what the program holds; the collector watches it, so nothing of ours points at it
//	ref       one reference: a dtype, a shape and an offset into a storage
//	storage   the bytes, shared by views, and listed with the Handle that is their home
//
// A storage is in one of three states:
//
//	present    block is on the home device
//	spilled    block is on the host; the next use brings it back
//	released   it has no block, and is on no list, or a closing scope is seeing to both
//
// A move swaps the block inside the storage, so every view follows. While a storage is
// in use, by a borrow or a copy, its block does not change.
//
// Locks are taken in this order: a scope's holdings, storages by id, Handle.placing,
// the pool, Handle.mu. The spiller, which goes against that order, only try-locks.
type storage struct {
	first  ref // the reference that made it, here to save an allocation
	id     uint64
	nbytes int64
	home   homePointer // changes under mu

	mu      sync.Mutex // held for the whole of a move
	block   alloc.Block
	extra   *storageExtra
	refs    int32
	borrows int32 // Buffers that are out
	copies  int32 // our own copies in progress
	pinned  bool
	spilled bool // changes under mu and the home's mu
	revoked bool // its Manager is closed
	gone    bool // released

	prev, next *storage // guarded by the home's mu
}

// A homePointer is an atomic pointer whose first value is set for free, before it is shared.
type homePointer struct {
	first *Handle
	later atomic.Pointer[Handle]
}

func (p *homePointer) Store(h *Handle) { p.later.Store(h) }

func (p *homePointer) Load() *Handle {
	if h := p.later.Load(); h != nil {
		return h
	}
	return p.first
}

// storageExtra is what few storages have.
type storageExtra struct {
	wrapped bool   // the memory is someone else's
	release func() // tells them that it is no longer needed; may be nil

	streams []Stream // of the borrows that are out with BorrowOn
	fences  []fence  // work that outlasts its borrow, at most one for each stream
}

// A fence is the end of the work that a stream had been given at a Release.
type fence struct {
	stream Stream
	event  driver.Event
}

// The methods below need st.mu held, unless they say otherwise.

func (st *storage) extras() *storageExtra {
	if st.extra == nil {
		st.extra = &storageExtra{}
	}
	return st.extra
}

func (st *storage) wrapped() bool { return st.extra != nil && st.extra.wrapped }
func (st *storage) inUse() bool   { return st.borrows > 0 || st.copies > 0 }

// holder returns the handle whose pool the block came from.
func (st *storage) holder() *Handle {
	h := st.home.Load()
	if st.spilled {
		return h.m.spillTarget.Load()
	}
	return h
}

// span returns the whole of the block.
func (st *storage) span() transfer.Span { return st.holder().span(st.block, st.nbytes) }

func (h *Handle) span(b alloc.Block, n int64) transfer.Span {
	return transfer.Span{Port: h.opened.Load().port, Addr: b.Addr, Len: n}
}

// unlock lets go of st.mu, and first of the memory if nothing needs it any more.
func (st *storage) unlock() error {
	if st.gone || st.inUse() || st.refs > 0 && !st.revoked {
		st.mu.Unlock()
		return nil
	}
	st.gone = true
	if st.wrapped() {
		err := errors.Join(st.settle(nil), st.home.Load().unregister(st))
		st.mu.Unlock()
		if st.extra.release != nil {
			st.extra.release()
		}
		return err
	}
	err := st.dropBlock()
	err = also(err, st.home.Load().unregister(st))
	st.mu.Unlock()
	return err
}

// dropBlock gives the block back to its pool, which keeps it aside while streams may
// still be using it.
func (st *storage) dropBlock() error {
	h := st.holder()
	switch pool := h.opened.Load().pool; {
	case st.nbytes == 0:
	case st.extra != nil && len(st.extra.fences) > 0:
		events := make([]driver.Event, len(st.extra.fences))
		for i, f := range st.extra.fences {
			events[i] = f.event
		}
		st.extra.fences = nil
		pool.Park(st.block, events)
	default:
		pool.Free(st.block)
	}
	if st.spilled {
		return h.leave()
	}
	return nil
}

// revoke ends every reference, as the Manager closes, and reports whether a borrow
// keeps the memory. It takes st.mu.
func (st *storage) revoke() (borrowed bool, err error) {
	st.mu.Lock()
	st.revoked = true
	borrowed = st.borrows > 0 // in the return statement, it could be read after the unlock
	return borrowed, st.unlock()
}

// A ref is one reference to a storage. Only freed, epoch and name change.
type ref struct {
	st     *storage
	offset int64
	nbytes int64
	dims   [4]int // the shape, unless it is longer
	rare   *refExtra
	name   atomic.Pointer[string]
	epoch  atomic.Uint32 // counts changes of owner, under st.mu
	freed  atomic.Bool   // set under st.mu
	dtype  DType
	rank   uint8 // of dims
}

// refExtra is what few references have. It does not change.
type refExtra struct {
	shape []int     // one that is too long for dims
	stack []uintptr // of a storage's first reference, with Config.RecordStacks
}

func (r *ref) extras() *refExtra {
	if r.rare == nil {
		r.rare = &refExtra{}
	}
	return r.rare
}

func (r *ref) shape() []int {
	if r.rare != nil && r.rare.shape != nil {
		return r.rare.shape
	}
	return r.dims[:r.rank]
}

func (r *ref) setShape(shape []int) {
	if len(shape) > len(r.dims) {
		r.extras().shape = append([]int(nil), shape...)
		return
	}
	r.rank = uint8(copy(r.dims[:], shape))
}

// drop ends the reference. st.mu must be held, and let go with unlock.
func (r *ref) drop() {
	r.freed.Store(true)
	r.st.refs--
}

// usable returns nil unless the reference has ended. st.mu must be held.
func (r *ref) usable() error {
	switch {
	case r.freed.Load():
		return r.freedError()
	case r.st.revoked:
		return r.revokedError()
	}
	return nil
}

func (r *ref) revokedError() error {
	return errorf(errors.Join(ErrFreed, ErrClosed), "%s was freed when its Manager was closed", r.describe())
}

func (r *ref) freedError() error {
	return errorf(ErrFreed, "%s is already freed; to use a tensor after its scope closes, pass it to Scope.Keep", r.describe())
}
