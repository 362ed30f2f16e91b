package berth

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"unsafe"

	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/memory/walk"
	"github.com/berth/berth/internal/text"
)

// An Array is a tensor's contents in host memory, as numpy's ndarray is to PyTorch.
// It is a plain value with nothing to free.
type Array struct {
	DType DType
	Shape []int  // empty for a single number
	Data  []byte // row-major and little-endian
}

// ArrayOf returns an Array that shares data's memory. With no shape it has one
// dimension; a shape that does not have len(data) elements gives [ErrShape].
func ArrayOf[T Element](data []T, shape ...int) (Array, error) {
	a := Array{DType: dtypeOf[T](), Shape: slices.Clone(shape), Data: bytesOf(data)}
	if len(shape) == 0 {
		a.Shape = []int{len(data)}
	}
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
// infinity, or NaN in a type that has none; clamp first to saturate.
func (a Array) Convert(to DType) (Array, error) {
	if err := a.check(); err != nil {
		return Array{}, err
	}
	if err := dtype.CanConvert(dtype.DType(to), dtype.DType(a.DType)); err != nil {
		return Array{}, fmt.Errorf("%w: %w", ErrDType, err)
	}
	count := Size(len(a.Data)) / a.DType.ItemSize()
	out := Array{DType: to, Shape: slices.Clone(a.Shape), Data: make([]byte, count*to.ItemSize())}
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

var (
	tensorType  = reflect.TypeFor[*Tensor]()
	arrayType   = reflect.TypeFor[Array]()
	arrayWalker = walk.New[Tensor](arrayType)
)

// ToArrays returns v as an R, with every tensor copied to host memory. It leaves v as
// it is. A tensor held twice is copied once, and what holds no tensor is passed
// through, not copied.
//
// R mirrors v by field name, map key or index; structs and maps may stand in for each
// other, and names match as in the paths of [Tensors] or else ignoring case and
// underscores. Opposite each tensor R has one of:
//
//   - an [Array] or an empty interface, which gets an Array;
//   - a slice of the tensor's [Element] type, which gets the elements in row-major
//     order, or a []float32 or []float64, to which narrower floats are widened exactly;
//   - one such number, if the tensor has one element.
//
// Where R has an empty interface opposite a struct that holds tensors, it gets a
// map[string]any, and likewise a map to any for a map and a []any for a slice.
//
// It is an error if a tensor has no place in R, or if an Array field of R has no
// counterpart and is not tagged optional. The error names the path.
func ToArrays[R any](v any) (R, error) {
	copies := map[*Tensor]Array{}
	return mirror[R](v, func(dst, src reflect.Value) error {
		if src.Type() != tensorType {
			a, err := arrayFrom(src)
			if err != nil {
				return err
			}
			return storeArray(dst, a)
		}
		t := src.Interface().(*Tensor)
		if _, ok := copies[t]; !ok {
			a, err := t.ToArray()
			if err != nil {
				return err
			}
			copies[t] = a
		}
		return storeArray(dst, copies[t])
	})
}

// FromArrays is the inverse of [ToArrays]: it returns v as an R, with a new tensor
// from a in place of every [Array]. Tensors already in v are copied to a too, each
// once however often it is held, and the originals stay as they are. A slice of an
// [Element] type becomes a tensor of one dimension, and a single number one of none,
// but only opposite a *Tensor; elsewhere they pass through like all other values.
//
// If it fails, it frees the tensors it made.
func FromArrays[R any](a Allocator, v any) (R, error) {
	var made []*Tensor
	clones := map[*Tensor]*Tensor{}
	upload := func(src reflect.Value) (t *Tensor, err error) {
		if original, ok := src.Interface().(*Tensor); ok {
			if t = clones[original]; t == nil {
				t, err = original.Clone(a)
				clones[original], made = t, append(made, t)
			}
			return t, err
		}
		array, err := arrayFrom(src)
		if err != nil {
			return nil, err
		}
		t, err = fromBytes(a, array.DType, array.Shape, array.Data)
		made = append(made, t)
		return t, err
	}
	if a == nil {
		return *new(R), errNoAllocator
	}
	result, err := mirror[R](v, func(dst, src reflect.Value) error {
		if !tensorType.AssignableTo(dst.Type()) {
			return fmt.Errorf("%w: the result has %v where a *berth.Tensor belongs", ErrDType, dst.Type())
		}
		t, err := upload(src)
		dst.Set(reflect.ValueOf(t))
		return err
	})
	if err != nil {
		err = errors.Join(err, Free(made))
	}
	return result, err
}

func mirror[R any](v any, convert walk.Convert) (R, error) {
	var result R
	if err := arrayWalker.Mirror(&result, v, convert); err != nil {
		return *new(R), &mirrorError{err}
	}
	return result, nil
}

// A mirrorError moves the package's prefix from a cause to the front of the path.
type mirrorError struct{ cause error }

func (e *mirrorError) Unwrap() error { return e.cause }

func (e *mirrorError) Error() string {
	return "berth: " + strings.Replace(e.cause.Error(), "berth: ", "", 1)
}

// elementType returns the DType of t or of the slice t, or 0 if there is none.
func elementType(t reflect.Type) DType {
	if t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	return dtypeOfValue(reflect.Zero(t).Interface())
}

// memoryOf returns the bytes of a slice of elements, or of one addressable element.
func memoryOf(v reflect.Value) []byte {
	if v.Kind() == reflect.Slice {
		return unsafe.Slice((*byte)(v.UnsafePointer()), v.Len()*int(v.Type().Elem().Size()))
	}
	return unsafe.Slice((*byte)(v.Addr().UnsafePointer()), v.Type().Size())
}

// arrayFrom views an Array, a slice of elements or one element as an Array.
func arrayFrom(src reflect.Value) (Array, error) {
	if a, ok := src.Interface().(Array); ok {
		return a, a.check()
	}
	a := Array{DType: elementType(src.Type())}
	if a.DType == 0 {
		return a, fmt.Errorf("%w: the type %v has no dtype; use an Array, or a slice of a sized type such as []int64 or []float32", ErrDType, src.Type())
	}
	if a.Data = memoryOf(src); src.Kind() == reflect.Slice {
		a.Shape = []int{src.Len()}
	}
	return a, nil
}

// storeArray sets dst, which is an Array, a slice of elements or one element, from a.
func storeArray(dst reflect.Value, a Array) error {
	t := dst.Type()
	if arrayType.AssignableTo(t) {
		dst.Set(reflect.ValueOf(a))
		return nil
	}
	to, from := dtype.DType(elementType(t)), dtype.DType(a.DType)
	count := len(a.Data) / int(from.Size())
	switch {
	case to == 0:
		return fmt.Errorf("%w: the result has %v opposite a tensor; use berth.Array, or a slice such as []float32", ErrDType, t)
	case to != from && (!to.IsFloat() || !from.IsFloat() || to.Size() < from.Size()):
		return fmt.Errorf("%w: the result has %v opposite %v elements; use berth.Array and Array.Convert", ErrDType, t, from)
	case t.Kind() != reflect.Slice && count != 1:
		return fmt.Errorf("%w: the result has one %v opposite %d elements; use a slice", ErrShape, t, count)
	case t.Kind() != reflect.Slice:
	case to == from && count > 0 && uintptr(unsafe.Pointer(&a.Data[0]))%uintptr(t.Elem().Align()) == 0:
		dst.Set(reflect.SliceAt(t.Elem(), unsafe.Pointer(&a.Data[0]), count))
		return nil
	default:
		dst.Set(reflect.MakeSlice(t, count, count))
	}
	return dtype.Convert(memoryOf(dst), to, a.Data, from)
}
