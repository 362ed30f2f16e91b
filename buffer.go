package berth

import (
	"slices"
	"sync/atomic"

	"github.com/berth/berth/internal/memory/transfer"
)

// A Stream is the caller's own queue of work on a device: a CUstream of the device's
// primary context. Zero is the default stream.
type Stream uintptr

// A Buffer is a borrow of a tensor's memory. Until it is released, the memory is not
// moved, spilled or reused, even if the tensor is freed. One that is dropped is reported
// as a leak, and its memory is never reclaimed.
type Buffer struct {
	ref      *ref
	home     *Handle
	span     transfer.Span
	stream   Stream
	onStream bool
	released atomic.Bool
	guard    *backstop[ref] // cleared by whoever sets released
}

// on returns the borrow's stream, or nil.
func (b *Buffer) on() *Stream {
	if b.onStream {
		return &b.stream
	}
	return nil
}

var errReleased = errorf(ErrClosed, "the Buffer is already released; borrow the tensor again")

// isOut reports whether b is a borrow that has not been released.
func (b *Buffer) isOut() bool { return b != nil && b.ref != nil && !b.released.Load() }

// Device returns the device that the address belongs to.
func (b *Buffer) Device() Device {
	if b == nil {
		return Device{}
	}
	return b.home.Device()
}

// NBytes returns the size of the borrowed tensor.
func (b *Buffer) NBytes() Size {
	if b == nil {
		return 0
	}
	return Size(b.span.Len)
}

// Addr returns the address of the first element, valid until the release and zero after
// it. On CUDA it is a device pointer, which the host must not follow. It may be zero for
// a tensor without elements.
func (b *Buffer) Addr() uintptr {
	if !b.isOut() {
		return 0
	}
	return uintptr(b.span.Addr)
}

// HostArray returns the memory itself, or [ErrNotHost] on a device that the CPU cannot
// address. Its Data is the tensor's until the release. Afterwards it must not be used:
// it may be another tensor's, though only wrapped memory can fault.
func (b *Buffer) HostArray() (Array, error) {
	if !b.isOut() {
		return Array{}, errReleased
	}
	data, ok := b.span.Bytes()
	if !ok {
		return Array{}, b.ref.notOnHostError(b.home)
	}
	return Array{DType: b.ref.dtype, Shape: slices.Clone(b.ref.shape()), Data: data}, nil
}

// Release ends the borrow, even if it returns an error. A second Release gives
// [ErrClosed] and harms nothing.
func (b *Buffer) Release() error {
	if !b.isOut() || b.released.Swap(true) {
		return errReleased
	}
	bufferWatcher.stop(&b.guard)
	return b.ref.st.endBorrow(b.on())
}

// Access calls fn with the tensor's own memory, under a borrow, and returns fn's error.
// The slice must not be used after fn returns; its capacity equals its length. A tensor
// of another type gives [ErrDType], and one that the CPU cannot address [ErrNotHost].
func Access[T Element](t *Tensor, fn func([]T) error) error {
	if err := t.checkDType(dtypeOf[T]()); err != nil {
		return err
	}
	if fn == nil {
		return nilArgument("function")
	}
	home, span, err := t.startBorrow(nil)
	if err != nil {
		return err
	}
	return finally(func() error {
		data, ok := span.Bytes()
		if !ok {
			return t.notOnHostError(home)
		}
		return t.guardMapping(span, func() error { return fn(elementsOf[T](data)) })
	}, func() error { return t.st.endBorrow(nil) })
}
