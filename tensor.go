package berth

import (
	"cmp"
	"runtime"

	"github.com/berth/berth/internal/memory/mapped"
	"github.com/berth/berth/internal/memory/transfer"
	"github.com/berth/berth/internal/text"
)

// The Tensor's methods that copy elements are in tensor_copy.go and tensor_slice.go.

// A Tensor is a reference to dense, row-major elements on a device. Make one with an
// [Allocator], and do not copy the struct.
//
// Once it is freed, every method that returns an error gives [ErrFreed], and the others
// still describe what it was. A nil or zero Tensor counts as freed.
type Tensor struct {
	*ref

	// The owner, guarded by st.mu: a scope, which the tensor keeps reachable, or else
	// the caller, watched by a backstop.
	scope *Scope
	guard *backstop[ref]
}

func ownedByCaller(r *ref) *Tensor { return &Tensor{ref: r, guard: tensorWatcher.watch(r)} }

var errNilTensor = errorf(ErrFreed,
	"the tensor is nil or was not made by an Allocator; check the error of the call that returned it")

// valid reports whether t was made by an Allocator.
func (t *Tensor) valid() bool { return t != nil && t.ref != nil }

// isFreed reports whether t is freed, or never was a tensor.
func (t *Tensor) isFreed() bool {
	freed := !t.valid() || t.freed.Load()
	runtime.KeepAlive(t) // as in lock
	return freed
}

// lock takes st.mu, unless t cannot be used.
func (t *Tensor) lock() error {
	if !t.valid() {
		return errNilTensor
	}
	t.st.mu.Lock()
	var err error
	if t.freed.Load() {
		err = t.freedError()
	} else if t.st.revoked {
		err = t.revokedError()
	}
	if err != nil {
		t.st.mu.Unlock()
	}
	runtime.KeepAlive(t) // or the backstop could free it on the way here
	return err
}

// DType returns the type of the elements.
func (t *Tensor) DType() DType {
	if !t.valid() {
		return 0
	}
	return t.dtype
}

// Shape returns a copy of the dimensions. It is empty for a single number.
func (t *Tensor) Shape() []int {
	if !t.valid() {
		return nil
	}
	shape := make([]int, len(t.shape())) // unlike slices.Clone, this can stay on the caller's stack
	copy(shape, t.shape())
	return shape
}

// NumElements returns the product of the dimensions.
func (t *Tensor) NumElements() int {
	if !t.valid() {
		return 0
	}
	return int(Size(t.nbytes) / t.dtype.ItemSize())
}

// NBytes returns the size of the elements. A view's storage may be larger.
func (t *Tensor) NBytes() Size {
	if !t.valid() {
		return 0
	}
	return Size(t.nbytes)
}

// Device returns where the tensor lives, which [Manager.Send] and [Manager.Place] can
// change. Spilling does not change it.
func (t *Tensor) Device() Device {
	if !t.valid() {
		return Device{}
	}
	return t.st.home.Load().device
}

// Name returns what [Tensor.SetName] or [Scope.Track] last gave it, or "".
func (t *Tensor) Name() string {
	if !t.valid() {
		return ""
	}
	return t.label()
}

// SetName names the tensor in reports, errors and [Scope.Cleanup]'s exclusions.
func (t *Tensor) SetName(name string) {
	if t.valid() {
		t.name.Store(&name)
	}
}

// String describes the tensor without reading it, as in "float32[2,3] on cuda:0".
func (t *Tensor) String() string {
	if !t.valid() {
		return "no tensor"
	}
	return t.typeAndShape() + " on " + t.Device().String()
}

// Pin keeps the tensor and all its views on their device: they are not moved or
// spilled. Pins do not nest.
func (t *Tensor) Pin() { t.setPinned(true) }

// Unpin undoes [Tensor.Pin], whichever view it was called on.
func (t *Tensor) Unpin() { t.setPinned(false) }

func (t *Tensor) setPinned(pinned bool) {
	if t.lock() == nil {
		t.st.pinned = pinned
		t.st.mu.Unlock()
	}
}

// Pinned reports whether the tensor is pinned and not freed.
func (t *Tensor) Pinned() bool {
	if t.lock() != nil {
		return false
	}
	defer t.st.mu.Unlock()
	return t.st.pinned
}

// Free ends this reference, whoever owns it. The memory returns to the device's cache
// once no view or borrow needs it. A second Free gives [ErrFreed] and harms nothing.
func (t *Tensor) Free() error {
	if !t.valid() {
		return errNilTensor
	}
	freed, _, err := t.free()
	if !freed {
		return t.freedError()
	}
	return err
}

// free reports whether it was the one to end the reference, and whether that was the
// storage's last.
func (t *Tensor) free() (freed, last bool, err error) {
	st := t.st
	st.mu.Lock()
	freed = !t.freed.Load()
	if freed {
		t.dropLocked()
		tensorWatcher.stop(&t.guard)
		t.scope = nil
	}
	last = freed && st.refs == 0 && !st.revoked
	return freed, last, st.unlockAndRelease()
}

// Reshape returns a view with another shape of as many elements. One dimension may be
// -1, and is then worked out.
//
// A view shares t's memory and keeps it allocated. It has t's owner: t's scope frees
// it, or else the caller must. For a view with another owner, start from [Scope.View].
func (t *Tensor) Reshape(shape ...int) (*Tensor, error) {
	if t.isFreed() {
		return nil, t.freedOrNilError()
	}
	full := inferShape(shape, t.NumElements())
	if n, err := sizeOf(t.dtype, full); err != nil || n != t.nbytes {
		return nil, errorf(ErrShape,
			"cannot reshape %s to %s: the new shape must hold exactly %s, in at most %d dimensions with at most one -1",
			t.describe(), text.Truncate(text.Shape(shape), 80), text.Count(t.NumElements(), "element"), maxRank)
	}
	return t.view(t.dtype, full, 0, t.nbytes)
}

// Rows returns a view of t[from:to] along the first dimension. See [Tensor.Reshape] for
// who frees a view.
func (t *Tensor) Rows(from, to int) (*Tensor, error) {
	if t.isFreed() {
		return nil, t.freedOrNilError()
	}
	shape := t.Shape()
	if len(shape) == 0 || from < 0 || from > to || to > shape[0] {
		return nil, errorf(ErrShape, "%s has no rows %d to %d; they must lie within its first dimension",
			t.describe(), from, to)
	}
	row := t.nbytes / int64(max(shape[0], 1))
	shape[0] = to - from
	return t.view(t.dtype, shape, int64(from)*row, int64(to-from)*row)
}

// Bitcast returns a view of the same bytes as another type. If the sizes of the two
// types differ, the last dimension grows or shrinks to match, as with PyTorch's
// Tensor.view. See [Tensor.Reshape] for who frees a view.
func (t *Tensor) Bitcast(dt DType) (*Tensor, error) {
	if t.isFreed() {
		return nil, t.freedOrNilError()
	}
	if _, err := sizeOf(dt, nil); err != nil {
		return nil, err
	}
	shape := t.Shape()
	from := int(t.dtype.ItemSize())
	to := int(dt.ItemSize())
	if from != to {
		last := len(shape) - 1
		if last < 0 || shape[last]*from%to != 0 {
			return nil, errorf(ErrShape, "cannot view %s as %v: it needs a last dimension of a multiple of %d bytes; reshape it first",
				t.describe(), dt, to)
		}
		shape[last] = shape[last] * from / to
	}
	if t.offset%dt.alignment() != 0 {
		return nil, errorf(ErrShape, "cannot view %s as %v: it starts at byte %d of its storage, which is not aligned; clone it first",
			t.describe(), dt, t.offset)
	}
	return t.view(dt, shape, 0, t.nbytes)
}

func (t *Tensor) freedOrNilError() error {
	if !t.valid() {
		return errNilTensor
	}
	return t.freedError()
}

// view returns a new reference to a part of t, with t's owner.
func (t *Tensor) view(dt DType, shape []int, offset, nbytes int64) (*Tensor, error) {
	return t.viewOwnedBy(nil, dt, shape, offset, nbytes)
}

// manyViews is the number of references from which a storage counts as a long-lived one of
// which each request takes a view. Its scope would collect those views without end, so the
// ones that the program drops are freed after a garbage collection.
const manyViews = 64

// viewOwnedBy is view with another owner, unless that is nil.
func (t *Tensor) viewOwnedBy(owner *Scope, dt DType, shape []int, offset, nbytes int64) (*Tensor, error) {
	r := &ref{st: t.st, dtype: dt, offset: t.offset + offset, nbytes: nbytes}
	r.setShape(shape)
	if err := t.lock(); err != nil {
		return nil, err
	}
	t.st.refs++
	t.st.home.Load().views.Add(1)
	pilesUp := owner == nil && t.st.refs > manyViews
	owner = cmp.Or(owner, t.scope)
	t.st.mu.Unlock()
	if owner == nil {
		return ownedByCaller(r), nil
	}
	view, err := owner.own(r)
	if err == nil && pilesUp {
		runtime.AddCleanup(view, owner.held.freeDropped, entry{ref: r})
	}
	return view, err
}

// changeOwner gives t to a scope, whose held.mu must be held, or with nil to the caller.
// If only is not nil, a tensor that it does not own stays as it is.
func (t *Tensor) changeOwner(to, only *Scope) (entry, error) {
	if err := t.lock(); err != nil {
		return entry{}, err
	}
	defer t.st.mu.Unlock()
	if t.scope == to || (only != nil && t.scope != only) {
		return entry{t.ref, t.epoch.Load()}, nil
	}
	e := entry{t.ref, t.epoch.Add(1)}
	t.scope = to
	if to == nil {
		t.guard = tensorWatcher.watch(t.ref)
	} else {
		tensorWatcher.stop(&t.guard)
		to.held.addLocked(e)
	}
	return e, nil
}

// Borrow fixes the tensor's address. It first waits for work queued under earlier
// borrows, and brings a spilled tensor back, which can fail with [ErrOutOfMemory]. The
// caller must finish its own work on the memory before [Buffer.Release].
func (t *Tensor) Borrow() (*Buffer, error) { return t.borrow(&Buffer{}) }

// BorrowOn is [Tensor.Borrow] for work on stream s, which may outlast the borrow:
// [Buffer.Release] does not wait for it, but later copies, moves, borrows and reuse of
// the memory do. A copy made before the release waits for the work so far. The stream
// must exist until the release.
func (t *Tensor) BorrowOn(s Stream) (*Buffer, error) {
	return t.borrow(&Buffer{stream: s, onStream: true})
}

func (t *Tensor) borrow(b *Buffer) (*Buffer, error) {
	home, span, err := t.startBorrow(b.on())
	if err != nil {
		return nil, err
	}
	b.ref, b.home, b.span = t.ref, home, span
	b.guard = bufferWatcher.watch(t.ref)
	return b, nil
}

// startBorrow starts a borrow, for work on a stream if one is given. It ends with endBorrow.
func (t *Tensor) startBorrow(on *Stream) (*Handle, transfer.Span, error) {
	if err := t.lock(); err != nil {
		return nil, transfer.Span{}, err
	}
	st := t.st
	defer st.mu.Unlock()
	err := st.waitForFencesLocked(on)
	if err == nil {
		err = st.bringBackLocked()
	}
	if err != nil {
		return nil, transfer.Span{}, err
	}
	span := t.spanLocked()
	if st.isWrappedLocked() {
		if err := mapped.Check(uintptr(span.Addr), span.Len); err != nil {
			return nil, transfer.Span{}, t.failed("borrow", err)
		}
	}
	if on != nil {
		extra := st.extraLocked()
		extra.streams = append(extra.streams, *on)
	}
	st.borrows++
	return st.home.Load(), span, nil
}

// checkDType returns nil if t is a tensor of that type.
func (t *Tensor) checkDType(dt DType) error {
	if t.isFreed() {
		return t.freedOrNilError()
	}
	if t.dtype != dt {
		return errorf(ErrDType, "%s does not hold %v; use Convert for its values, or Bitcast for its bits", t.describe(), dt)
	}
	return nil
}
