package berth

import (
	"errors"
	"fmt"
	"reflect"
	"strings"
	"unsafe"

	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/memory/walk"
)

var (
	tensorType  = reflect.TypeFor[*Tensor]()
	arrayType   = reflect.TypeFor[Array]()
	arrayWalker = walk.New[Tensor](walk.Options{Other: arrayType})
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
			if clones[original] == nil {
				clones[original], err = original.Clone(a)
				made = append(made, clones[original])
			}
			return clones[original], err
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
	if err := eachTensor(v, func(*Tensor) bool { return true }); err != nil {
		return result, err // some cannot be reached
	}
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
		return a, fmt.Errorf("%w: the type %v has no dtype; use an Array, or a slice of a sized type such as []int64 or []float32",
			ErrDType, src.Type())
	}
	a.Data = memoryOf(src)
	if src.Kind() == reflect.Slice {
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
	to := elementType(t)
	if to == 0 {
		return fmt.Errorf("%w: the result has %v opposite a tensor; use berth.Array, or a slice such as []float32", ErrDType, t)
	}
	if to != a.DType && !a.DType.widensTo(to) {
		return fmt.Errorf("%w: the result has %v opposite %v elements; use berth.Array and Array.Convert", ErrDType, t, a.DType)
	}
	nbytes := dtype.ConvertedSize(dtype.DType(to), dtype.DType(a.DType), int64(len(a.Data)))
	count := int(Size(nbytes) / to.ItemSize())
	if t.Kind() == reflect.Slice {
		first := unsafe.Pointer(unsafe.SliceData(a.Data))
		if to == a.DType && count > 0 && uintptr(first)%uintptr(t.Elem().Align()) == 0 {
			dst.Set(reflect.SliceAt(t.Elem(), first, count))
			return nil
		}
		dst.Set(reflect.MakeSlice(t, count, count))
	} else if count != 1 {
		return fmt.Errorf("%w: the result has one %v opposite %d elements; use a slice", ErrShape, t, count)
	}
	return dtype.Convert(memoryOf(dst), dtype.DType(to), a.Data, dtype.DType(a.DType))
}
