package berth

import (
	"fmt"
	"slices"

	"github.com/berth/berth/internal/memory/dtype"
)

// A DType is the type of a tensor's elements, which are stored little-endian. The
// zero value is not a valid type.
type DType uint8

// The element types are PyTorch's, without its quantized and placeholder ones. Those
// that Go has no type for are reached through [Values], [Tensor.Convert] or [Tensor.Bitcast].
const (
	Bool           = DType(dtype.Bool)
	Uint8          = DType(dtype.Uint8)
	Uint16         = DType(dtype.Uint16)
	Uint32         = DType(dtype.Uint32)
	Uint64         = DType(dtype.Uint64)
	Int8           = DType(dtype.Int8)
	Int16          = DType(dtype.Int16)
	Int32          = DType(dtype.Int32)
	Int64          = DType(dtype.Int64)
	Float16        = DType(dtype.Float16)
	BFloat16       = DType(dtype.BFloat16)
	Float32        = DType(dtype.Float32)
	Float64        = DType(dtype.Float64)
	Complex32      = DType(dtype.Complex32) // two float16
	Complex64      = DType(dtype.Complex64)
	Complex128     = DType(dtype.Complex128)
	Float8E4M3FN   = DType(dtype.Float8E4M3FN)
	Float8E4M3FNUZ = DType(dtype.Float8E4M3FNUZ)
	Float8E5M2     = DType(dtype.Float8E5M2)
	Float8E5M2FNUZ = DType(dtype.Float8E5M2FNUZ)
	Float8E8M0FNU  = DType(dtype.Float8E8M0FNU)
	Float4E2M1FNX2 = DType(dtype.Float4E2M1FNX2) // one element is a byte that packs two values
)

// ItemSize returns the size of one element, or 0 if d is not valid.
func (d DType) ItemSize() Size { return Size(dtype.DType(d).Size()) }

// String returns PyTorch's name for d without "torch.", such as "bfloat16".
func (d DType) String() string { return dtype.DType(d).String() }

// MarshalText returns d's name, and nothing for the zero value.
func (d DType) MarshalText() ([]byte, error) {
	switch {
	case d == 0:
		return []byte{}, nil
	case !dtype.DType(d).Valid():
		return nil, fmt.Errorf("%w: %v is not an element type", ErrDType, d)
	}
	return []byte(d.String()), nil
}

// UnmarshalText accepts what MarshalText returns, in any letter case and with or
// without "torch.", and the usual short forms such as "half" and "bf16". Any other
// text gives [ErrDType].
func (d *DType) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		*d = 0
		return nil
	}
	parsed, err := dtype.Parse(string(text))
	if err != nil {
		return fmt.Errorf("%w: %w", ErrDType, err)
	}
	*d = DType(parsed)
	return nil
}

// Element is the set of Go types that are laid out like a [DType].
type Element interface {
	bool | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 |
		float32 | float64 | complex64 | complex128
}

func dtypeOf[T Element]() DType {
	var zero T
	return dtypeOfValue(zero)
}

// dtypeOfValue returns 0 unless v is an Element.
func dtypeOfValue(v any) DType {
	switch v.(type) {
	case bool:
		return Bool
	case uint8:
		return Uint8
	case uint16:
		return Uint16
	case uint32:
		return Uint32
	case uint64:
		return Uint64
	case int8:
		return Int8
	case int16:
		return Int16
	case int32:
		return Int32
	case int64:
		return Int64
	case float32:
		return Float32
	case float64:
		return Float64
	case complex64:
		return Complex64
	case complex128:
		return Complex128
	}
	return 0
}

// alignment is that of one real number of the type.
func (d DType) alignment() int64 {
	if d == Complex32 || d == Complex64 || d == Complex128 {
		return int64(d.ItemSize()) / 2
	}
	return int64(d.ItemSize())
}

const maxRank = 64 // dimensions, as in numpy

// sizeOf returns the bytes of a tensor, if there can be one of that type and shape.
func sizeOf(dt DType, shape []int) (int64, error) {
	if !dtype.DType(dt).Valid() {
		return 0, errorf(ErrDType, "%v is not an element type; use a constant such as Float32", dt)
	}
	if len(shape) > maxRank {
		return 0, errorf(ErrShape, "a shape has at most %d dimensions, not %d", maxRank, len(shape))
	}
	n, err := dtype.Bytes(dtype.DType(dt), shape)
	if err != nil {
		return 0, errorf(ErrShape, "%w", err)
	}
	return n, nil
}

// inferShape returns shape with its -1, if it has one, replaced by what makes count
// elements. If nothing does, the -1 stays, for the caller's check to refuse.
func inferShape(shape []int, count int) []int {
	i := slices.Index(shape, -1)
	if i < 0 {
		return shape
	}
	full := slices.Clone(shape)
	full[i] = 1
	rest, err := sizeOf(Uint8, full)
	if err != nil || rest == 0 || int64(count)%rest != 0 {
		return shape
	}
	full[i] = int(int64(count) / rest)
	return full
}

// widensTo reports whether d is a float whose every value the float type to has too.
func (d DType) widensTo(to DType) bool {
	return (to == Float32 || to == Float64) && dtype.DType(d).IsFloat() && d.ItemSize() < to.ItemSize()
}
