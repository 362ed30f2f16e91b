package berth

import (
	"runtime"
	"slices"

	"github.com/berth/berth/internal/memory/transfer"
	"github.com/berth/berth/internal/text"
)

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

var errNilTensor = errorf(ErrFreed, "the tensor is nil or was not made by an Allocator; check the error of the call that returned it")

// valid reports whether t was made by an Allocator.
func (t *Tensor) valid() bool { return t != nil && t.ref != nil }

// gone reports whether t is freed, or never was a tensor.
func (t *Tensor) gone() bool {
	gone := !t.valid() || t.freed.Load()
	runtime.KeepAlive(t) // as in lock
	return gone
}

// lock takes st.mu, unless t cannot be used.
func (t *Tensor) lock() error {
	if !t.valid() {
		return errNilTensor
	}
	t.st.mu.Lock()
	err := t.usable()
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
	if freed = !t.freed.Load(); freed {
		t.drop()
		tensorWatcher.stop(&t.guard)
		t.scope = nil
	}
	last = freed && st.refs == 0 && !st.revoked
	return freed, last, st.unlock()
}

// Reshape returns a view with another shape of as many elements. One dimension may be
// -1, and is then worked out.
//
// A view shares t's memory and keeps it allocated. It has t's owner: t's scope frees
// it, or else the caller must.
func (t *Tensor) Reshape(shape ...int) (*Tensor, error) {
	if t.gone() {
		return nil, t.goneError()
	}
	full := slices.Clone(shape)
	if i := slices.Index(full, -1); i >= 0 {
		full[i] = 1
		if rest, err := sizeOf(t.dtype, full); err == nil && rest > 0 {
			full[i] = int(t.nbytes / rest)
		} else {
			full[i] = -1
		}
	}
	if n, err := sizeOf(t.dtype, full); err != nil || n != t.nbytes {
		return nil, errorf(ErrShape, "cannot reshape %s to %s: the new shape must hold exactly %s, in at most %d dimensions with at most one -1",
			t.describe(), text.Truncate(text.Shape(shape), 80), text.Count(t.NumElements(), "element"), maxRank)
	}
	return t.view(t.dtype, full, 0, t.nbytes)
}

// Rows returns a view of t[from:to] along the first dimension. See [Tensor.Reshape] for
// who frees a view.
func (t *Tensor) Rows(from, to int) (*Tensor, error) {
	if t.gone() {
		return nil, t.goneError()
	}
	shape := t.Shape()
	if len(shape) == 0 || from < 0 || from > to || to > shape[0] {
		return nil, errorf(ErrShape, "%s has no rows %d to %d; they must lie within its first dimension", t.describe(), from, to)
	}
	row := t.nbytes / int64(max(shape[0], 1))
	shape[0] = to - from
	return t.view(t.dtype, shape, int64(from)*row, int64(to-from)*row)
}

// Bitcast returns a view of the same bytes as another type. If the sizes of the two
// types differ, the last dimension grows or shrinks to match, as with PyTorch's
// Tensor.view. See [Tensor.Reshape] for who frees a view.
func (t *Tensor) Bitcast(dt DType) (*Tensor, error) {
	if t.gone() {
		return nil, t.goneError()
	}
	if _, err := sizeOf(dt, nil); err != nil {
		return nil, err
	}
	shape, from, to := t.Shape(), int(t.dtype.ItemSize()), int(dt.ItemSize())
	if last := len(shape) - 1; from != to {
		if last < 0 || shape[last]*from%to != 0 {
			return nil, errorf(ErrShape, "cannot view %s as %v: it needs a last dimension of a multiple of %d bytes; reshape it first", t.describe(), dt, to)
		}
		shape[last] = shape[last] * from / to
	}
	if t.offset%dt.alignment() != 0 {
		return nil, errorf(ErrShape, "cannot view %s as %v: it starts at byte %d of its storage, which is not aligned; clone it first", t.describe(), dt, t.offset)
	}
	return t.view(dt, shape, 0, t.nbytes)
}

func (t *Tensor) goneError() error {
	if !t.valid() {
		return errNilTensor
	}
	return t.freedError()
}

func (t *Tensor) view(dt DType, shape []int, offset, nbytes int64) (*Tensor, error) {
	r := &ref{st: t.st, dtype: dt, offset: t.offset + offset, nbytes: nbytes}
	r.setShape(shape)
	if err := t.lock(); err != nil {
		return nil, err
	}
	t.st.refs++
	scope := t.scope
	t.st.mu.Unlock()
	if scope == nil {
		return ownedByCaller(r), nil
	}
	return scope.own(r)
}

// changeOwner gives t to a scope, whose held.mu must be held, or with nil to the caller.
// If only is not nil, a tensor that it does not own stays as it is.
func (t *Tensor) changeOwner(to, only *Scope) (entry, error) {
	if err := t.lock(); err != nil {
		return entry{}, err
	}
	defer t.st.mu.Unlock()
	if t.scope == to || only != nil && t.scope != only {
		return entry{t.ref, t.epoch.Load()}, nil
	}
	e := entry{t.ref, t.epoch.Add(1)}
	t.scope = to
	if to == nil {
		t.guard = tensorWatcher.watch(t.ref)
	} else {
		tensorWatcher.stop(&t.guard)
		to.held.add(e)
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
	home, span, err := t.lend(b.on())
	if err != nil {
		return nil, err
	}
	b.ref, b.home, b.span, b.guard = t.ref, home, span, bufferWatcher.watch(t.ref)
	return b, nil
}

// lend starts a borrow, for work on a stream if one is given. It ends with takeBack.
func (t *Tensor) lend(on *Stream) (*Handle, transfer.Span, error) {
	if err := t.lock(); err != nil {
		return nil, transfer.Span{}, err
	}
	st := t.st
	defer st.mu.Unlock()
	err := st.settle(on)
	if err == nil {
		err = st.bringBack()
	}
	if err != nil {
		return nil, transfer.Span{}, err
	}
	if on != nil {
		st.extras().streams = append(st.extras().streams, *on)
	}
	st.borrows++
	return st.home.Load(), t.span(), nil
}

// holds returns nil if t is a tensor of that type.
func (t *Tensor) holds(dt DType) error {
	if t.gone() {
		return t.goneError()
	}
	if t.dtype != dt {
		return errorf(ErrDType, "%s does not hold %v; use Bitcast for its bits, or ToArray and Array.Convert for its values", t.describe(), dt)
	}
	return nil
}
