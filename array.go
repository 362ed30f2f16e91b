package berth

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/text"
)

// An Array is a tensor's contents in host memory, as numpy's ndarray is to PyTorch.
// It is a plain value with nothing to free.
type Array struct {
	DType DType
	Shape []int  // empty for a single number
	Data  []byte // row-major and little-endian
}

// ArrayOf returns an Array that shares data's memory. The shape is as for [FromSlice].
func ArrayOf[T Element](data []T, shape ...int) (Array, error) {
	a := Array{DType: dtypeOf[T](), Shape: slices.Clone(shapeOfSlice(shape, len(data))), Data: bytesOf(data)}
	if err := a.check(); err != nil {
		return Array{}, err
	}
	return a, nil
}

// Elements returns a.Data as a slice of T, without copying it. It gives [ErrDType]
// if a holds another type or is not aligned for T, and [ErrShape] if a's shape and
// data disagree. The slice's capacity equals its length.
func Elements[T Element](a Array) ([]T, error) {
	if err := a.check(); err != nil {
		return nil, err
	}
	var zero T
	first := unsafe.Pointer(unsafe.SliceData(a.Data))
	switch want := dtypeOf[T](); {
	case a.DType != want:
		return nil, fmt.Errorf("%w: the elements are %v, not %v; see Array.Convert", ErrDType, a.DType, want)
	case len(a.Data) > 0 && uintptr(first)%unsafe.Alignof(zero) != 0:
		return nil, fmt.Errorf("%w: the data is not aligned for %v; Array.Convert makes a copy that is", ErrDType, want)
	}
	return elementsOf[T](a.Data), nil
}

func bytesOf[T Element](data []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(data))), len(data)*int(unsafe.Sizeof(*new(T))))
}

// elementsOf views data, which is aligned for T, as a slice that is never nil.
func elementsOf[T Element](data []byte) []T {
	if len(data) == 0 {
		return []T{}
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&data[0])), len(data)/int(unsafe.Sizeof(*new(T))))
}

// Convert returns a copy of a with another element type. Floats convert to floats,
// complex numbers to complex numbers, and integers and bool to integers and floats.
// Any other pair gives [ErrDType], as does an integer that the new type cannot hold.
//
// Floats come out as from PyTorch's Tensor.to. Widening is exact. Narrowing rounds to
// nearest with ties to even, from float64 by way of float32. A value too large becomes
// infinity, or NaN in a type that has none, where [Tensor.Convert] refuses it.
func (a Array) Convert(to DType) (Array, error) {
	if err := a.check(); err != nil {
		return Array{}, err
	}
	if err := dtype.CanConvert(dtype.DType(to), dtype.DType(a.DType)); err != nil {
		return Array{}, fmt.Errorf("%w: %w", ErrDType, err)
	}
	out := Array{
		DType: to,
		Shape: slices.Clone(dtype.ConvertedShape(dtype.DType(to), dtype.DType(a.DType), a.Shape)),
		Data:  make([]byte, dtype.ConvertedSize(dtype.DType(to), dtype.DType(a.DType), int64(len(a.Data)))),
	}
	if err := dtype.Convert(out.Data, dtype.DType(to), a.Data, dtype.DType(a.DType)); err != nil {
		return Array{}, fmt.Errorf("%w: %w", ErrDType, err)
	}
	return out, nil
}

// check returns an error unless a's fields agree.
func (a Array) check() error { return checkData(a.DType, a.Shape, len(a.Data)) }

// checkData returns an error unless n bytes are a tensor of that type and shape.
func checkData(dt DType, shape []int, n int) error {
	if !dtype.DType(dt).Valid() {
		return fmt.Errorf("%w: the array's %v is not an element type", ErrDType, dt)
	}
	if slices.Contains(shape, -1) {
		return fmt.Errorf("%w: no length in place of one -1 makes %s hold the data's %s", ErrShape,
			text.Truncate(text.Shape(shape), 80), text.Count(Size(n)/dt.ItemSize(), "element"))
	}
	need, err := dtype.Bytes(dtype.DType(dt), shape)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrShape, err)
	}
	if need != int64(n) {
		return fmt.Errorf("%w: %v%s has %s, but the data has %.15g", ErrShape, dt, text.Shape(shape),
			text.Count(Size(need)/dt.ItemSize(), "element"), float64(n)/float64(dt.ItemSize()))
	}
	return nil
}
