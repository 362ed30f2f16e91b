package berth

import (
	"cmp"
	"fmt"
	"io"
	"runtime/debug"
	"slices"

	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/memory/mapped"
	"github.com/berth/berth/internal/memory/transfer"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

// use calls fn with t's memory, which stays where it is meanwhile. It first waits for
// all work that streams have been given on it.
func (t *Tensor) use(fn func(transfer.Span) error) (err error) {
	if err := t.lock(); err != nil {
		return err
	}
	st := t.st
	err = st.waitForStreamsLocked()
	if err == nil {
		err = st.bringBackLocked()
	}
	if err != nil {
		st.mu.Unlock()
		return err
	}
	st.copies++
	span := t.spanLocked()
	st.mu.Unlock()
	defer func() {
		st.mu.Lock()
		st.copies--
		err = appendError(err, st.unlockAndRelease())
	}()
	return t.guardMapping(span, func() error { return fn(span) })
}

// guardMapping calls touch, which uses span. If that lies in a mapped file which has been
// cut or rewritten, the result is an error, and neither a fault nor wrong numbers.
func (t *Tensor) guardMapping(span transfer.Span, touch func() error) error {
	if !mapped.Contains(uintptr(span.Addr)) {
		return touch()
	}
	var touchErr error
	err := mapped.Guard(uintptr(span.Addr), span.Len, func() error {
		touchErr = touch()
		return nil
	})
	return cmp.Or(t.failed("use", err), touchErr)
}

// useBoth calls fn with the memory of dst and src, and words its error.
func useBoth(dst, src *Tensor, fn func(to, from transfer.Span) error) error {
	return src.use(func(from transfer.Span) error {
		return dst.use(func(to transfer.Span) error {
			if err := fn(to, from); err != nil {
				return dst.failed("copy from "+src.Device().String()+" into", err)
			}
			return nil
		})
	})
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
		err = errorf(ErrShape, "the allocator, a %T, was asked for %v%s and gave %v; it must give what is asked",
			a, dt, text.Shape(shape), t)
		return nil, appendError(err, Free(t))
	}
	return t, err
}

// newFilled returns a new tensor after fill has written it, or frees it.
func newFilled(a Allocator, dt DType, shape []int, fill func(*Tensor) error) (*Tensor, error) {
	t, err := emptyFrom(a, dt, shape)
	if err != nil {
		return nil, err
	}
	if err := fill(t); err != nil {
		return nil, appendError(err, Free(t))
	}
	return t, nil
}

// Zeros returns a tensor whose bytes are all zero.
func Zeros(a Allocator, dt DType, shape ...int) (*Tensor, error) {
	return newFilled(a, dt, shape, func(t *Tensor) error {
		return t.use(func(s transfer.Span) error { return t.failed("clear", s.Zero()) })
	})
}

// FromSlice returns a tensor with a copy of data. With no shape it has one dimension. One
// dimension may be -1, and is then worked out. The empty shape that [Tensor.Shape] gives for
// a single number makes one, as [Scalar] does. A shape that does not have len(data) elements
// gives [ErrShape].
func FromSlice[T Element](a Allocator, data []T, shape ...int) (*Tensor, error) {
	return fromBytes(a, dtypeOf[T](), shapeOfSlice(shape, len(data)), bytesOf(data))
}

// shapeOfSlice returns the shape that FromSlice and ArrayOf mean for count elements.
func shapeOfSlice(shape []int, count int) []int {
	isScalar := shape != nil && count == 1
	if len(shape) == 0 && !isScalar {
		return []int{count}
	}
	return inferShape(shape, count)
}

// Scalar returns a tensor of no dimensions that holds value.
func Scalar[T Element](a Allocator, value T) (*Tensor, error) {
	return fromBytes(a, dtypeOf[T](), nil, bytesOf([]T{value}))
}

func fromBytes(a Allocator, dt DType, shape []int, data []byte) (*Tensor, error) {
	if err := checkData(dt, shape, len(data)); err != nil {
		return nil, err
	}
	return newFilled(a, dt, shape, func(t *Tensor) error {
		return t.use(func(s transfer.Span) error { return t.failed("write", s.Write(data)) })
	})
}

// Values returns a copy of the elements, from any device. Narrower floats, such as float16,
// are widened exactly to float32 or float64. A tensor of any other type than T gives
// [ErrDType], and one that the host has no room for [ErrOutOfMemory].
func Values[T Element](t *Tensor) ([]T, error) {
	to := dtypeOf[T]()
	if t.isFreed() || !t.dtype.widensTo(to) {
		if err := t.checkDType(to); err != nil {
			return nil, err
		}
	}
	n := dtype.ConvertedSize(dtype.DType(to), dtype.DType(t.dtype), t.nbytes)
	if err := t.checkHeapRoom(n); err != nil {
		return nil, err
	}
	values := make([]T, Size(n)/to.ItemSize())
	err := t.use(func(from transfer.Span) error {
		if to == t.dtype {
			return t.failed("read", from.Read(bytesOf(values)))
		}
		return t.failed("read", convertInPieces(from, t.dtype, to, func(piece []byte, offset int64) error {
			copy(bytesOf(values)[offset:], piece)
			return nil
		}))
	})
	if err != nil {
		return nil, err
	}
	return values, nil
}

// ToArray returns a copy of the tensor on Go's heap, from any device, or
// [ErrOutOfMemory] if the host has no room for one.
func (t *Tensor) ToArray() (Array, error) {
	if t.isFreed() {
		return Array{}, t.freedOrNilError()
	}
	if err := t.checkHeapRoom(t.nbytes); err != nil {
		return Array{}, err
	}
	// The capacity keeps a small array clear of Go's unaligned allocator for tiny objects.
	data := make([]byte, t.nbytes, max(t.nbytes, 16))[:t.nbytes:t.nbytes]
	err := t.use(func(s transfer.Span) error { return t.failed("read", s.Read(data)) })
	if err != nil {
		return Array{}, err
	}
	return Array{DType: t.dtype, Shape: t.Shape(), Data: data}, nil
}

// checkHeapRoom refuses a copy of n bytes that the host cannot hold, since Go would end the process.
func (t *Tensor) checkHeapRoom(n int64) error {
	if Size(n) < 64*MiB { // asking would take a noticeable part of the copy's time
		return nil
	}
	host, err := t.st.home.Load().m.host()
	if err != nil {
		return t.revokedError()
	}
	_, free, err := host.dev.Memory()
	if err == nil && n > free {
		debug.FreeOSMemory()
		_, free, err = host.dev.Memory()
	}
	if err == nil && n > free {
		return errorf(ErrOutOfMemory, "a copy of %s takes %s, and the host has %s free; use WriteTo, or copy some Rows at a time",
			t.describe(), Size(n), Size(free))
	}
	return nil
}

// Clone returns a copy of the tensor from a, which may be on any device.
func (t *Tensor) Clone(a Allocator) (*Tensor, error) {
	if t.isFreed() {
		return nil, t.freedOrNilError()
	}
	return newFilled(a, t.dtype, t.shape(), func(clone *Tensor) error { return clone.CopyFrom(t) })
}

// CopyFrom copies the elements of src, which must have t's type and shape. The two may
// be on any devices, and may overlap. Like every copy, it is complete when it returns.
func (t *Tensor) CopyFrom(src *Tensor) error {
	if err := t.checkSource(src); err != nil {
		return err
	}
	if !slices.Equal(t.shape(), src.shape()) {
		return errorf(ErrShape, "cannot copy %s into %s; Reshape one of them", src.describe(), t.describe())
	}
	return useBoth(t, src, transfer.Copy)
}

// checkSource returns an error unless both tensors can be used and have one type.
func (t *Tensor) checkSource(src *Tensor) error {
	switch {
	case t.isFreed():
		return t.freedOrNilError()
	case src.isFreed():
		return src.freedOrNilError()
	case t.dtype != src.dtype:
		return errorf(ErrDType, "%s and %s differ in dtype; Convert one of them, or use Bitcast", src.describe(), t.describe())
	}
	return nil
}

// Convert returns a copy of the tensor from a, with another element type. The pairs of
// types and the rounding are those of [Array.Convert], but a finite value that the new type
// cannot hold gives [ErrDType]. The work is done on the host, a piece at a time.
func (t *Tensor) Convert(a Allocator, to DType) (*Tensor, error) {
	if t.isFreed() {
		return nil, t.freedOrNilError()
	}
	if to == t.dtype {
		return t.Clone(a)
	}
	if err := dtype.CanConvert(dtype.DType(to), dtype.DType(t.dtype)); err != nil {
		return nil, errorf(ErrDType, "%w", err)
	}
	shape := dtype.ConvertedShape(dtype.DType(to), dtype.DType(t.dtype), t.shape())
	return newFilled(a, to, shape, func(result *Tensor) error {
		return t.use(func(src transfer.Span) error {
			return result.use(func(dst transfer.Span) error {
				return t.failed("convert", convertInPieces(src, t.dtype, to, func(piece []byte, offset int64) error {
					return dst.Slice(offset, int64(len(piece))).Write(piece)
				}))
			})
		})
	})
}

// convertInPieces calls write with each converted piece of src, and its offset in the result.
func convertInPieces(src transfer.Span, from, to DType, write func(piece []byte, offset int64) error) error {
	const piece = 1 << 20
	converted := func(n int64) int64 { return dtype.ConvertedSize(dtype.DType(to), dtype.DType(from), n) }
	in := make([]byte, min(src.Len, piece))
	out := make([]byte, converted(int64(len(in))))
	for done := int64(0); done < src.Len; done += piece {
		n := min(piece, src.Len-done)
		if err := src.Slice(done, n).Read(in[:n]); err != nil {
			return err
		}
		if err := dtype.ConvertWithin(out[:converted(n)], dtype.DType(to), in[:n], dtype.DType(from), dtype.Refuse); err != nil {
			return errtext.Newf(ErrDType, "%w; clamp the values first, or choose a wider type", err)
		}
		if err := write(out[:converted(n)], converted(done)); err != nil {
			return err
		}
	}
	return nil
}

// ReadFrom fills the tensor with its bytes from r, row-major and little-endian. It reads
// exactly [Tensor.NBytes] and leaves the rest of r; fewer give [io.ErrUnexpectedEOF]. On
// a GPU, reading overlaps the copy to the device.
func (t *Tensor) ReadFrom(r io.Reader) (n int64, err error) {
	if r == nil {
		return 0, nilArgument("reader")
	}
	err = t.use(func(s transfer.Span) error {
		n, err = s.ReadFrom(r)
		if err != nil {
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
