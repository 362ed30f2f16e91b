package berth

import (
	"fmt"
	"io"
	"runtime/debug"
	"slices"

	"github.com/berth/berth/internal/memory/transfer"
	"github.com/berth/berth/internal/text"
)

// use calls fn with t's memory, which stays where it is meanwhile. It first waits for
// all work that streams have been given on it.
func (t *Tensor) use(fn func(transfer.Span) error) (err error) {
	if err := t.lock(); err != nil {
		return err
	}
	st := t.st
	if err = st.settleAll(); err == nil {
		err = st.bringBack()
	}
	if err != nil {
		st.mu.Unlock()
		return err
	}
	st.copies++
	span := t.span()
	st.mu.Unlock()
	defer func() {
		st.mu.Lock()
		st.copies--
		err = also(err, st.unlock())
	}()
	return fn(span)
}

// failed words the error of a copy, if there is one.
func (t *Tensor) failed(verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("berth: cannot %s %s on %s: %w", verb, t.describe(), t.Device(), err)
}

// emptyFrom is a.Empty for any a. It keeps shape off the heap, and does not take the word
// of someone else's Allocator, since a fill would overrun a short tensor.
func emptyFrom(a Allocator, dt DType, shape []int) (*Tensor, error) {
	switch own := a.(type) {
	case nil:
		return nil, errNoAllocator
	case *Scope:
		return own.Empty(dt, shape...)
	case *Handle:
		return own.Empty(dt, shape...)
	}
	t, err := a.Empty(dt, slices.Clone(shape)...)
	if err == nil && (!t.valid() || t.dtype != dt || !slices.Equal(t.shape(), shape)) {
		err = errorf(ErrShape, "the allocator, a %T, was asked for %v%s and gave %v; it must give what is asked", a, dt, text.Shape(shape), t)
		return nil, also(err, Free(t))
	}
	return t, err
}

// filled returns a new tensor after fill has written it, or frees it.
func filled(a Allocator, dt DType, shape []int, fill func(*Tensor) error) (*Tensor, error) {
	t, err := emptyFrom(a, dt, shape)
	if err != nil {
		return nil, err
	}
	if err := fill(t); err != nil {
		return nil, also(err, Free(t))
	}
	return t, nil
}

// Zeros returns a tensor whose bytes are all zero.
func Zeros(a Allocator, dt DType, shape ...int) (*Tensor, error) {
	return filled(a, dt, shape, func(t *Tensor) error {
		return t.use(func(s transfer.Span) error { return t.failed("clear", s.Zero()) })
	})
}

// FromSlice returns a tensor with a copy of data. With no shape it has one dimension; a
// shape that does not have len(data) elements gives [ErrShape].
func FromSlice[T Element](a Allocator, data []T, shape ...int) (*Tensor, error) {
	if len(shape) == 0 {
		shape = []int{len(data)}
	}
	return fromBytes(a, dtypeOf[T](), shape, bytesOf(data))
}

func fromBytes(a Allocator, dt DType, shape []int, data []byte) (*Tensor, error) {
	if err := checkData(dt, shape, len(data)); err != nil {
		return nil, err
	}
	return filled(a, dt, shape, func(t *Tensor) error {
		return t.use(func(s transfer.Span) error { return t.failed("write", s.Write(data)) })
	})
}

// Values returns a copy of the elements, from any device. A tensor of another type
// gives [ErrDType], and one that the host has no room for [ErrOutOfMemory].
func Values[T Element](t *Tensor) ([]T, error) {
	if err := t.holds(dtypeOf[T]()); err != nil {
		return nil, err
	}
	if err := t.fitsOnHeap(); err != nil {
		return nil, err
	}
	values := make([]T, t.NumElements())
	if err := t.readInto(bytesOf(values)); err != nil {
		return nil, err
	}
	return values, nil
}

// ToArray returns a copy of the tensor on Go's heap, from any device, or
// [ErrOutOfMemory] if the host has no room for one.
func (t *Tensor) ToArray() (Array, error) {
	if t.gone() {
		return Array{}, t.goneError()
	}
	if err := t.fitsOnHeap(); err != nil {
		return Array{}, err
	}
	// The capacity keeps a small array clear of Go's unaligned allocator for tiny objects.
	data := make([]byte, t.nbytes, max(t.nbytes, 16))[:t.nbytes:t.nbytes]
	if err := t.readInto(data); err != nil {
		return Array{}, err
	}
	return Array{DType: t.dtype, Shape: t.Shape(), Data: data}, nil
}

// fitsOnHeap refuses a copy that the host cannot hold, since Go would end the process.
func (t *Tensor) fitsOnHeap() error {
	if Size(t.nbytes) < 64*MiB { // asking would take a noticeable part of the copy's time
		return nil
	}
	host, err := t.st.home.Load().m.host()
	if err != nil {
		return t.revokedError()
	}
	_, free, err := host.dev.Memory()
	if err == nil && t.nbytes > free {
		debug.FreeOSMemory()
		_, free, err = host.dev.Memory()
	}
	if err == nil && t.nbytes > free {
		return errorf(ErrOutOfMemory, "a copy of %s takes %s, and the host has %s free; use WriteTo, or copy some Rows at a time", t.describe(), t.NBytes(), Size(free))
	}
	return nil
}

func (t *Tensor) readInto(dst []byte) error {
	return t.use(func(s transfer.Span) error { return t.failed("read", s.Read(dst)) })
}

// Clone returns a copy of the tensor from a, which may be on any device.
func (t *Tensor) Clone(a Allocator) (*Tensor, error) {
	if t.gone() {
		return nil, t.goneError()
	}
	return filled(a, t.dtype, t.shape(), func(clone *Tensor) error { return clone.CopyFrom(t) })
}

// CopyFrom copies the elements of src, which must have t's type and shape. The two may
// be on any devices, and may overlap. Like every copy, it is complete when it returns.
func (t *Tensor) CopyFrom(src *Tensor) error {
	switch {
	case t.gone():
		return t.goneError()
	case src.gone():
		return src.goneError()
	case t.dtype != src.dtype:
		return errorf(ErrDType, "cannot copy %s into %s; convert it with Array.Convert, or use Bitcast", src.describe(), t.describe())
	case !slices.Equal(t.shape(), src.shape()):
		return errorf(ErrShape, "cannot copy %s into %s; Reshape one of them", src.describe(), t.describe())
	}
	return src.use(func(from transfer.Span) error {
		return t.use(func(to transfer.Span) error {
			return t.failed("copy from "+src.Device().String()+" into", transfer.Copy(to, from))
		})
	})
}

// ReadFrom fills the tensor with its bytes from r, row-major and little-endian. It reads
// exactly [Tensor.NBytes] and leaves the rest of r; fewer give [io.ErrUnexpectedEOF]. On
// a GPU, reading overlaps the copy to the device.
func (t *Tensor) ReadFrom(r io.Reader) (n int64, err error) {
	if r == nil {
		return 0, nilArgument("reader")
	}
	err = t.use(func(s transfer.Span) error {
		if n, err = s.ReadFrom(r); err != nil {
			err = fmt.Errorf("after %d of %s: %w", n, text.Count(s.Len, "byte"), err)
		}
		return t.failed("fill", err)
	})
	return n, err
}

// WriteTo writes the tensor's bytes to w, as [Tensor.ReadFrom] reads them.
func (t *Tensor) WriteTo(w io.Writer) (n int64, err error) {
	if w == nil {
		return 0, nilArgument("writer")
	}
	err = t.use(func(s transfer.Span) error {
		n, err = s.WriteTo(w)
		return t.failed("write out", err)
	})
	return n, err
}
