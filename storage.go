package berth

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/memory/transfer"
	"github.com/berth/berth/internal/system/callsite"
	"github.com/berth/berth/internal/text"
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

func (st *storage) inUse() bool { return st.borrows > 0 || st.copies > 0 }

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

// This file orders a storage's uses with work on the caller's streams. Its methods need
// st.mu held and the storage present, as one with any fence or stream is.

// fenceStream marks the end of the work that s has been given, in place of an earlier
// mark on s. Where no event can be had, it waits for the device instead.
func (st *storage) fenceStream(s Stream) error {
	h := st.home.Load()
	o := h.opened.Load()
	if st.nbytes == 0 {
		return nil
	}
	if o.fencer == nil {
		return h.failed("wait for", o.ctx.Sync())
	}
	event, err := o.fencer.Record(driver.Stream(s))
	if err != nil {
		return h.failed("record an event on a stream of", errors.Join(err, o.ctx.Sync()))
	}
	x := st.extras()
	if i := slices.IndexFunc(x.fences, func(f fence) bool { return f.stream == s }); i >= 0 {
		event, x.fences[i].event = x.fences[i].event, event
		return h.failed("free an event of", o.fencer.FreeEvent(event))
	}
	x.fences = append(x.fences, fence{s, event})
	return nil
}

// settle waits for the fences, except one on the given stream, whose later work is
// ordered after it anyway.
func (st *storage) settle(except *Stream) (err error) {
	if st.extra == nil {
		return nil
	}
	h := st.home.Load()
	st.extra.fences = slices.DeleteFunc(st.extra.fences, func(f fence) bool {
		if except != nil && f.stream == *except {
			return false
		}
		err = errors.Join(err, transfer.Finish(h.opened.Load().ctx, f.event))
		return true
	})
	return h.failed("wait for a stream of", err)
}

// settleAll also waits for the work so far of streams whose borrows are still out.
func (st *storage) settleAll() (err error) {
	if st.extra == nil {
		return nil
	}
	for _, s := range st.extra.streams {
		err = errors.Join(err, st.fenceStream(s))
	}
	return errors.Join(err, st.settle(nil))
}

// spill moves the bytes to the host, of which the storage becomes a user. st.mu must
// be held.
func (st *storage) spill() error {
	h := st.home.Load()
	host, err := h.m.host()
	if err == nil {
		err = host.enter()
	}
	if err != nil {
		return err
	}
	h.m.spillTarget.Store(host)
	if err := st.shift(host); err != nil {
		return errors.Join(err, host.leave())
	}
	h.relist(st, true)
	return nil
}

// bringBack makes the storage present and the most recently used. st.mu must be held.
func (st *storage) bringBack() error {
	h := st.home.Load()
	if !st.spilled {
		if h.m.settings.Load().Spill {
			h.relist(st, false)
		}
		return nil
	}
	host := st.holder()
	if err := st.shift(h); err != nil {
		return err
	}
	h.relist(st, false)
	return host.leave()
}

// shift puts the bytes in a new block of to and frees the old one, or else changes
// nothing. The caller holds st.mu, and marks the storage spilled or present.
func (st *storage) shift(to *Handle) error {
	if _, err := to.open(); err != nil {
		return err
	}
	b, err := to.allocate(st.nbytes)
	if err != nil {
		return err
	}
	if err := st.copyTo(to, b); err != nil {
		to.giveBack(b, st.nbytes)
		return err
	}
	st.holder().giveBack(st.block, st.nbytes)
	st.block = b
	return nil
}

// copyTo copies the bytes to a block of another device. st.mu must be held, and the
// storage not be in use.
func (st *storage) copyTo(to *Handle, b alloc.Block) error {
	if err := st.settle(nil); err != nil {
		return err
	}
	return to.failed("copy from "+st.holder().device.String()+" to", transfer.Copy(to.span(b, st.nbytes), st.span()))
}

// sortStorages puts storages in the order in which they are locked, and drops repeats.
func sortStorages(all []*storage) []*storage {
	slices.SortFunc(all, func(a, b *storage) int { return cmp.Compare(a.id, b.id) })
	return slices.Compact(all)
}

// hold returns why the storage cannot leave its device, or nil. st.mu must be held.
func (st *storage) hold() error {
	switch {
	case st.pinned, st.wrapped():
		return ErrPinned
	case st.borrows > 0:
		return ErrBorrowed
	}
	return nil
}

func (r *ref) label() string {
	if name := r.name.Load(); name != nil {
		return *name
	}
	return ""
}

func (r *ref) typeAndShape() string { return r.dtype.String() + text.Shape(r.shape()) }

// describe names the tensor in an error.
func (r *ref) describe() string {
	if name := r.label(); name != "" {
		return "tensor " + strconv.Quote(name) + " (" + r.typeAndShape() + ")"
	}
	return "tensor " + r.typeAndShape()
}

// span returns the reference's part of the block. st.mu must be held.
func (r *ref) span() transfer.Span {
	s := r.st.span()
	s.Addr += driver.Addr(r.offset)
	s.Len = r.nbytes
	return s
}

func (r *ref) info() TensorInfo {
	info := TensorInfo{
		Name: r.label(), Device: r.st.home.Load().device, DType: r.dtype,
		Shape: slices.Clone(r.shape()), Bytes: Size(r.st.nbytes),
	}
	if rare := r.st.first.rare; rare != nil {
		info.Stack = slices.Clone(rare.stack)
	}
	return info
}

// takeBack ends a borrow that lend started.
func (st *storage) takeBack(on *Stream) error {
	st.mu.Lock()
	var err error
	if on != nil {
		i := slices.Index(st.extra.streams, *on)
		st.extra.streams = slices.Delete(st.extra.streams, i, i+1)
		err = st.fenceStream(*on)
	}
	st.borrows--
	return also(err, st.unlock())
}

func (r *ref) notOnHost(home *Handle) error {
	return errorf(ErrNotHost, "%s is on %s, which the CPU cannot address; copy it out with Values or ToArray, or send it to the CPU", r.describe(), home.device)
}

// reportLeak logs a leak, with its TensorInfo under the key "tensor", then counts it.
func (r *ref) reportLeak(what string) {
	h, info := r.st.home.Load(), r.info()
	where := callsite.Line(info.Stack)
	if where == "" {
		where = "unknown; set Config.RecordStacks"
	}
	h.m.Logger().Warn("berth: leak: "+what, "tensor", info, "made_at", where)
	h.leaks.Add(1)
}
