// Package dtype names the element types of tensors and converts between them.
// Elements are always stored little-endian.
package dtype

import (
	"fmt"
	"math"
	"math/bits"
	"strings"
)

// A DType is an element type. The zero value is not one.
type DType uint8

// PyTorch's element types, without its quantized and placeholder ones. The root
// package exports these numbers, so new types go at the end.
const (
	Bool DType = iota + 1
	Uint8
	Uint16
	Uint32
	Uint64
	Int8
	Int16
	Int32
	Int64
	Float16
	BFloat16
	Float32
	Float64
	Complex32
	Complex64
	Complex128
	Float8E4M3FN
	Float8E4M3FNUZ
	Float8E5M2
	Float8E5M2FNUZ
	Float8E8M0FNU
	Float4E2M1FNX2 // one element is a byte that packs two values

	end
)

type class uint8

const (
	unsigned class = iota + 1
	signed
	float
	complexPair
	packed
)

var types = [end]struct {
	name  string
	size  int64
	class class
}{
	Bool:           {"bool", 1, unsigned},
	Uint8:          {"uint8", 1, unsigned},
	Uint16:         {"uint16", 2, unsigned},
	Uint32:         {"uint32", 4, unsigned},
	Uint64:         {"uint64", 8, unsigned},
	Int8:           {"int8", 1, signed},
	Int16:          {"int16", 2, signed},
	Int32:          {"int32", 4, signed},
	Int64:          {"int64", 8, signed},
	Float16:        {"float16", 2, float},
	BFloat16:       {"bfloat16", 2, float},
	Float32:        {"float32", 4, float},
	Float64:        {"float64", 8, float},
	Complex32:      {"complex32", 4, complexPair},
	Complex64:      {"complex64", 8, complexPair},
	Complex128:     {"complex128", 16, complexPair},
	Float8E4M3FN:   {"float8_e4m3fn", 1, float},
	Float8E4M3FNUZ: {"float8_e4m3fnuz", 1, float},
	Float8E5M2:     {"float8_e5m2", 1, float},
	Float8E5M2FNUZ: {"float8_e5m2fnuz", 1, float},
	Float8E8M0FNU:  {"float8_e8m0fnu", 1, float},
	Float4E2M1FNX2: {"float4_e2m1fn_x2", 1, packed},
}

// All returns every valid type, in order.
func All() []DType {
	all := make([]DType, 0, end-1)
	for d := Bool; d < end; d++ {
		all = append(all, d)
	}
	return all
}

// Valid reports whether d is one of the constants.
func (d DType) Valid() bool { return d > 0 && d < end }

// Size returns the bytes in one element, or 0 if d is not valid.
func (d DType) Size() int64 {
	if d >= end {
		return 0
	}
	return types[d].size
}

// IsFloat reports whether an element is one real floating-point number. [Convert]
// converts between any two such types. Complex and packed types are not among them.
func (d DType) IsFloat() bool { return d.class() == float }

func (d DType) isInteger() bool { return d.class() == signed || d.class() == unsigned }

func (d DType) class() class {
	if d >= end {
		return 0
	}
	return types[d].class
}

// String returns PyTorch's name for d, without "torch.".
func (d DType) String() string {
	if !d.Valid() {
		return fmt.Sprintf("DType(%d)", uint8(d))
	}
	return types[d].name
}

// aliases are PyTorch's second names and the short forms of model cards and
// safetensors headers.
var aliases = [...]struct {
	name string
	d    DType
}{
	{"half", Float16}, {"float", Float32}, {"double", Float64},
	{"short", Int16}, {"int", Int32}, {"long", Int64},
	{"chalf", Complex32}, {"cfloat", Complex64}, {"cdouble", Complex128},
	{"fp16", Float16}, {"f16", Float16}, {"bf16", BFloat16},
	{"fp32", Float32}, {"f32", Float32}, {"fp64", Float64}, {"f64", Float64},
}

// Parse returns the type that s names: a name from String, with or without
// "torch.", or a usual short form such as "half" or "bf16". Letter case and
// surrounding spaces do not matter.
func Parse(s string) (DType, error) {
	name := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s)), "torch.")
	for d := Bool; d < end; d++ {
		if types[d].name == name {
			return d, nil
		}
	}
	for _, a := range aliases {
		if a.name == name {
			return a.d, nil
		}
	}
	var names []string
	for _, d := range All() {
		names = append(names, d.String())
	}
	return 0, fmt.Errorf("unknown dtype %.40q; use one of %s", s, strings.Join(names, ", "))
}

// Bytes returns the size of a dense tensor. It refuses an invalid type, a negative
// dimension, and dimensions whose product overflows. A zero dimension does not
// excuse the others, so no stride or partial product of an accepted shape
// overflows. It does not retain shape.
func Bytes(d DType, shape []int) (int64, error) {
	if !d.Valid() {
		return 0, fmt.Errorf("%v is not an element type", d)
	}
	n := uint64(types[d].size)
	empty := false
	for _, dim := range shape {
		switch {
		case dim < 0:
			return 0, fmt.Errorf("shape %s has a negative dimension", describe(shape))
		case dim == 0:
			empty = true
		default:
			hi, lo := bits.Mul64(n, uint64(dim))
			if hi != 0 || lo > math.MaxInt {
				return 0, fmt.Errorf("the size of %v%s overflows", d, describe(shape))
			}
			n = lo
		}
	}
	if empty {
		return 0, nil
	}
	return int64(n), nil
}

// describe formats a shape without letting it escape to the heap, which would
// cost every caller of Bytes an allocation.
func describe(shape []int) string {
	const most = 16
	parts := make([]string, 0, most+1)
	for _, dim := range shape[:min(len(shape), most)] {
		parts = append(parts, fmt.Sprint(dim))
	}
	if len(shape) > most {
		parts = append(parts, "...")
	}
	return "[" + strings.Join(parts, ",") + "]"
}
