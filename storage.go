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
//	present    its block is on the home device
//	spilled    its block is on the host; the next use brings it back
//	released   it has no block, and is on no list
//
// A move swaps the block inside the storage, so every view follows. While a storage is
// in use, by a borrow or a copy, its block does not change. It is released when it has
// neither a reference nor a use.
//
// Locks are taken in this order: a scope's holdings, storages by id, Handle.placing, a
// budget, the pool, Handle.mu. The spiller goes against that order, so it only try-locks.
// In this package, a method whose name ends in Locked needs its receiver's mu held; for a
// ref, that is the storage's.

type storage struct {
	first  ref // the reference that made it, here to save an allocation
	id     uint64
	nbytes int64
	home   atomic.Pointer[Handle] // changes under mu

	mu       sync.Mutex // held for the whole of a move
	block    alloc.Block
	extra    *storageExtra
	refs     int32
	borrows  int32 // Buffers that are out
	copies   int32 // our own copies in progress
	pinned   bool
	spilled  bool // changes under mu and the home's mu
	revoked  bool // its Manager is closed
	released bool

	prev, next *storage // guarded by the home's mu
}

// storageExtra is what few storages have.
type storageExtra struct {
	wrapped bool   // the memory is someone else's
	release func() // tells them that it is no longer needed; may be nil

	reservation *reservation // that its bytes are drawn on, or nil

	streams []Stream // of the borrows that are out with BorrowOn
	fences  []fence  // work that outlasts its borrow, at most one for each stream
}

// A fence is the end of the work that a stream had been given at a Release.
type fence struct {
	stream Stream
	event  driver.Event
}

var lastStorageID atomic.Uint64

// sortStorages puts storages in the order in which they are locked, and drops repeats.
func sortStorages(all []*storage) []*storage {
	slices.SortFunc(all, func(a, b *storage) int { return cmp.Compare(a.id, b.id) })
	return slices.Compact(all)
}

func (st *storage) extraLocked() *storageExtra {
	if st.extra == nil {
		st.extra = &storageExtra{}
	}
	return st.extra
}

func (st *storage) isWrappedLocked() bool { return st.extra != nil && st.extra.wrapped }
func (st *storage) isInUseLocked() bool   { return st.borrows > 0 || st.copies > 0 }

// whyFixedLocked returns why the storage cannot leave its device, or nil.
func (st *storage) whyFixedLocked() error {
	switch {
	case st.pinned, st.isWrappedLocked():
		return ErrPinned
	case st.borrows > 0:
		return ErrBorrowed
	}
	return nil
}

// locationLocked returns the handle whose pool the block came from.
func (st *storage) locationLocked() *Handle {
	h := st.home.Load()
	if st.spilled {
		return h.m.spillTarget.Load()
	}
	return h
}

// unlockAndRelease lets go of st.mu. If nothing needs the storage any more, it first frees
// the memory, which closes the device if that was its last user.
func (st *storage) unlockAndRelease() error {
	isReferenced := st.refs > 0 && !st.revoked
	if st.released || isReferenced || st.isInUseLocked() {
		st.mu.Unlock()
		return nil
	}
	st.released = true
	home := st.home.Load()
	var err error
	var tellOwner func()
	if st.isWrappedLocked() {
		err = st.waitForFencesLocked(nil)
		st.refundLocked()
		tellOwner = st.extra.release
	} else {
		err = st.freeBlockLocked()
	}
	err = appendError(err, home.unregister(st))
	st.mu.Unlock()
	if tellOwner != nil {
		tellOwner()
	}
	return err
}

// freeBlockLocked gives the block back to its pool, which keeps it aside while streams
// may still be using it.
func (st *storage) freeBlockLocked() error {
	st.refundLocked()
	h := st.locationLocked()
	if st.extra != nil && len(st.extra.fences) > 0 {
		events := make([]driver.Event, len(st.extra.fences))
		for i, f := range st.extra.fences {
			events[i] = f.event
		}
		st.extra.fences = nil
		h.opened.Load().pool.Park(st.block, events)
		h.budget.wake()
	} else {
		h.freeBlock(st.block, st.nbytes)
	}
	if st.spilled {
		return h.removeUser()
	}
	return nil
}

// refundLocked returns the storage's bytes to the reservation that they were drawn on. It
// comes before the memory is freed, so that nobody else finds room in between.
func (st *storage) refundLocked() {
	if st.extra != nil && st.extra.reservation != nil {
		st.extra.reservation.draw(-st.nbytes)
		st.extra.reservation = nil
	}
}

// revoke ends every reference, as the Manager closes, and reports whether a borrow
// keeps the memory.
func (st *storage) revoke() (borrowed bool, err error) {
	st.mu.Lock()
	st.revoked = true
	borrowed = st.borrows > 0 // in the return statement, it could be read after the unlock
	return borrowed, st.unlockAndRelease()
}

// endBorrow ends a borrow that Tensor.startBorrow began.
func (st *storage) endBorrow(on *Stream) error {
	st.mu.Lock()
	var err error
	if on != nil {
		i := slices.Index(st.extra.streams, *on)
		st.extra.streams = slices.Delete(st.extra.streams, i, i+1)
		err = st.fenceStreamLocked(*on)
	}
	st.borrows--
	return appendError(err, st.unlockAndRelease())
}

// fenceStreamLocked marks the end of the work that s has been given, in place of an
// earlier mark on s. Where no event can be had, it waits for the device instead.
func (st *storage) fenceStreamLocked(s Stream) error {
	if st.nbytes == 0 {
		return nil
	}
	h := st.home.Load()
	o := h.opened.Load()
	if o.fencer == nil {
		return h.failed("wait for", o.ctx.Sync())
	}
	event, err := o.fencer.Record(driver.Stream(s))
	if err != nil {
		return h.failed("record an event on a stream of", errors.Join(err, o.ctx.Sync()))
	}
	extra := st.extraLocked()
	i := slices.IndexFunc(extra.fences, func(f fence) bool { return f.stream == s })
	if i < 0 {
		extra.fences = append(extra.fences, fence{s, event})
		return nil
	}
	earlier := extra.fences[i].event
	extra.fences[i].event = event
	return h.failed("free an event of", o.fencer.FreeEvent(earlier))
}

// waitForFencesLocked waits for the work of ended borrows, except on the given stream,
// whose later work is ordered after it anyway.
func (st *storage) waitForFencesLocked(except *Stream) (err error) {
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

// waitForStreamsLocked also waits for the work so far of borrows that are still out.
func (st *storage) waitForStreamsLocked() (err error) {
	if st.extra == nil {
		return nil
	}
	for _, s := range st.extra.streams {
		err = errors.Join(err, st.fenceStreamLocked(s))
	}
	return errors.Join(err, st.waitForFencesLocked(nil))
}

// spillLocked moves the bytes to the host, of which the storage becomes a user.
func (st *storage) spillLocked() error {
	h := st.home.Load()
	host, err := h.m.host()
	if err != nil {
		return err
	}
	if err := host.addUser(); err != nil {
		return err
	}
	h.m.spillTarget.Store(host)
	if err := st.replaceBlockLocked(host); err != nil {
		return errors.Join(err, host.removeUser())
	}
	h.relist(st, true)
	return nil
}

// bringBackLocked makes the storage present and the most recently used.
func (st *storage) bringBackLocked() error {
	h := st.home.Load()
	if !st.spilled {
		if h.m.settings.Load().Spill {
			h.relist(st, false)
		}
		return nil
	}
	host := st.locationLocked()
	if err := st.replaceBlockLocked(h); err != nil {
		return err
	}
	h.relist(st, false)
	return host.removeUser()
}

// replaceBlockLocked puts the bytes in a new block of to and frees the old one, or else
// changes nothing. The caller marks the storage spilled or present.
func (st *storage) replaceBlockLocked(to *Handle) error {
	b, err := to.allocateForMove(st.nbytes)
	if err != nil {
		return err
	}
	if err := st.copyToLocked(to, b); err != nil {
		to.freeBlock(b, st.nbytes)
		return err
	}
	st.refundLocked()
	st.locationLocked().freeBlock(st.block, st.nbytes)
	st.block = b
	return nil
}

// copyToLocked copies the bytes to a block of another device. The storage must not be in use.
func (st *storage) copyToLocked(to *Handle, b alloc.Block) error {
	if err := st.waitForFencesLocked(nil); err != nil {
		return err
	}
	from := st.locationLocked()
	err := transfer.Copy(to.span(b, st.nbytes), from.span(st.block, st.nbytes))
	return to.failed("copy from "+from.device.String()+" to", err)
}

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

// A ref is one reference to a storage. Only freed, epoch and name change.
type ref struct {
	st     *storage
	offset int64
	nbytes int64
	dims   [4]int // the shape, unless it is longer
	extra  *refExtra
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

func (r *ref) shape() []int {
	if r.extra != nil && r.extra.shape != nil {
		return r.extra.shape
	}
	return r.dims[:r.rank]
}

func (r *ref) setShape(shape []int) {
	if len(shape) > len(r.dims) {
		r.extra = &refExtra{shape: append([]int(nil), shape...)} // unlike slices.Clone, this lets shape stay on the stack
		return
	}
	r.rank = uint8(copy(r.dims[:], shape))
}

func (r *ref) isView() bool { return r != &r.st.first }

// dropLocked ends the reference. The caller lets go of the lock with unlockAndRelease.
func (r *ref) dropLocked() {
	r.freed.Store(true)
	r.st.refs--
	if r.isView() {
		r.st.home.Load().views.Add(-1)
	}
}

// viewsLocked returns how many of the storage's references are views.
func (st *storage) viewsLocked() int64 {
	if st.first.freed.Load() {
		return int64(st.refs)
	}
	return int64(st.refs) - 1
}

// spanLocked returns the reference's part of the block.
func (r *ref) spanLocked() transfer.Span {
	return r.st.locationLocked().span(r.st.block, r.st.nbytes).Slice(r.offset, r.nbytes)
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

func (r *ref) info() TensorInfo {
	info := TensorInfo{
		Name: r.label(), Device: r.st.home.Load().device, DType: r.dtype,
		Shape: slices.Clone(r.shape()), Bytes: Size(r.st.nbytes),
	}
	if extra := r.st.first.extra; extra != nil {
		info.Stack = slices.Clone(extra.stack)
	}
	return info
}

func (r *ref) revokedError() error {
	return errorf(errors.Join(ErrFreed, ErrClosed), "%s was freed when its Manager was closed", r.describe())
}

func (r *ref) freedError() error {
	return errorf(ErrFreed, "%s is already freed; to use a tensor after its scope closes, pass it to Scope.Keep", r.describe())
}

func (r *ref) notOnHostError(home *Handle) error {
	return errorf(ErrNotHost, "%s is on %s, which the CPU cannot address; copy it out with Values or ToArray, or send it to the CPU",
		r.describe(), home.device)
}
