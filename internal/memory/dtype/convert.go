package dtype

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
)

var le = binary.LittleEndian

// chunk is how many elements pass through float32 at a time: few enough to stay in
// the first-level cache.
const chunk = 2048

// CanConvert returns nil if [Convert] turns from into to, and else the reason.
func CanConvert(to, from DType) error {
	switch {
	case !from.Valid() || !to.Valid():
		return fmt.Errorf("cannot convert %v to %v: not an element type", from, to)
	case from.class() == to.class():
		return nil
	case from.isInteger() && (to.isInteger() || to.IsFloat()):
		return nil
	case unpacks(to, from):
		return nil
	}
	const rule = "floats convert to floats, complex numbers to complex numbers, and integers to integers or floats"
	return fmt.Errorf("cannot convert %v to %v: %s", from, to, rule)
}

// unpacks reports whether each element of from gives two of to. The type that is a
// bare exponent has no sign and no zero, so it is no wider than float4.
func unpacks(to, from DType) bool {
	return from.class() == packed && to.IsFloat() && to != Float8E8M0FNU
}

// ConvertedSize returns the size of n bytes of from once they are converted.
func ConvertedSize(to, from DType, n int64) int64 {
	if unpacks(to, from) {
		return 2 * n * to.Size()
	}
	return n / from.Size() * to.Size()
}

// ConvertedShape returns the shape of a tensor once it is converted. That is shape
// itself, except that unpacking float4 doubles the last dimension.
func ConvertedShape(to, from DType, shape []int) []int {
	if !unpacks(to, from) {
		return shape
	}
	if len(shape) == 0 {
		return []int{2}
	}
	doubled := slices.Clone(shape)
	doubled[len(shape)-1] *= 2
	return doubled
}

// Convert writes the elements of src to dst as another type. dst must have the
// [ConvertedSize] of src. The slices must not overlap, and need no alignment.
//
// Floats convert as in PyTorch. Widening is exact. Narrowing rounds to nearest, ties
// to even, and from float64 or an integer by way of float32; a value too large
// becomes infinity, or NaN in a type without one. NaN stays NaN, but its payload may
// change. An integer that the new integer type cannot hold is an error, which leaves
// dst partly written.
func Convert(dst []byte, to DType, src []byte, from DType) error {
	if err := CanConvert(to, from); err != nil {
		return err
	}
	n := int64(len(src)) / from.Size()
	if int64(len(src)) != n*from.Size() || int64(len(dst)) != ConvertedSize(to, from, int64(len(src))) {
		return fmt.Errorf("%d bytes of %v do not convert to %d bytes of %v", len(src), from, len(dst), to)
	}
	switch {
	case from == to:
		copy(dst, src)
	case from.class() == packed:
		unpackFloat4(dst, to, src)
	case from.class() == complexPair:
		convertFloats(dst, to.part(), src, from.part())
	case from.IsFloat():
		convertFloats(dst, to, src, from)
	case to == Float64:
		for i := range int(n) {
			le.PutUint64(dst[8*i:], math.Float64bits(integerAs[float64](src, from, i)))
		}
	case to.IsFloat():
		convertFloats(dst, to, src, from)
	default:
		return convertIntegers(dst, to, src, from)
	}
	return nil
}

// part returns the type of each half of a complex number.
func (d DType) part() DType {
	switch d {
	case Complex32:
		return Float16
	case Complex64:
		return Float32
	}
	return Float64
}

func convertFloats(dst []byte, to DType, src []byte, from DType) {
	switch {
	case to == Float32:
		toFloat32(dst, src, from)
	case from == Float32:
		fromFloat32(dst, to, src)
	default:
		var buf [4 * chunk]byte
		in := int(from.Size())
		out := int(to.Size())
		for len(src) > 0 {
			n := min(len(src)/in, chunk)
			toFloat32(buf[:4*n], src[:in*n], from)
			fromFloat32(dst[:out*n], to, buf[:4*n])
			src, dst = src[in*n:], dst[out*n:]
		}
	}
}

// unpackFloat4 writes two values for each byte, the low half first as in PyTorch.
func unpackFloat4(dst []byte, to DType, src []byte) {
	var wide [16 * 4]byte
	for code, magnitude := range [8]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6} {
		le.PutUint32(wide[4*code:], math.Float32bits(magnitude))
		le.PutUint32(wide[4*(code+8):], math.Float32bits(magnitude)|signBit)
	}
	size := int(to.Size())
	values := wide[:]
	if to != Float32 {
		values = make([]byte, 16*size)
		fromFloat32(values, to, wide[:])
	}
	for i, pair := range src {
		low, high := int(pair&15)*size, int(pair>>4)*size
		copy(dst[2*i*size:], values[low:low+size])
		copy(dst[(2*i+1)*size:], values[high:high+size])
	}
}

func toFloat32(dst, src []byte, from DType) {
	switch {
	case from == BFloat16:
		widenBFloat16s(dst, src)
	case from == Float16:
		widenHalves(dst, src)
	case from == Float64:
		for i := range len(src) / 8 {
			f := math.Float64frombits(le.Uint64(src[8*i : 8*i+8]))
			le.PutUint32(dst[4*i:4*i+4], math.Float32bits(float32(f)))
		}
	case from.IsFloat():
		wide := &float8Of(from).wide
		for i, code := range src {
			le.PutUint32(dst[4*i:4*i+4], wide[code])
		}
	default:
		for i := range len(dst) / 4 {
			le.PutUint32(dst[4*i:], math.Float32bits(integerAs[float32](src, from, i)))
		}
	}
}

func fromFloat32(dst []byte, to DType, src []byte) {
	switch to {
	case BFloat16:
		narrowBFloat16s(dst, src)
	case Float16:
		narrowHalves(dst, src)
	case Float64:
		for i := range len(src) / 4 {
			f := math.Float32frombits(le.Uint32(src[4*i : 4*i+4]))
			le.PutUint64(dst[8*i:8*i+8], math.Float64bits(float64(f)))
		}
	default:
		narrow := &float8Of(to).narrow
		for i := range dst {
			f := le.Uint32(src[4*i : 4*i+4])
			dst[i] = narrow[(f|(f&0xffff+0xffff))>>16]
		}
	}
}

// The 16-bit types are what model files hold, so their loops take four elements a
// step, with one bounds check for each side.

func widenBFloat16s(dst, src []byte) {
	for ; len(src) >= 8 && len(dst) >= 16; src, dst = src[8:], dst[16:] {
		x := le.Uint64(src)
		le.PutUint64(dst, x&0xffff<<16|x>>16<<48)
		le.PutUint64(dst[8:], x>>16&0xffff0000|x>>48<<48)
	}
	for ; len(src) >= 2; src, dst = src[2:], dst[4:] {
		le.PutUint32(dst, uint32(le.Uint16(src))<<16)
	}
}

func widenHalves(dst, src []byte) {
	wide := wideHalves()
	for ; len(src) >= 8 && len(dst) >= 16; src, dst = src[8:], dst[16:] {
		le.PutUint32(dst, wide[le.Uint16(src)])
		le.PutUint32(dst[4:], wide[le.Uint16(src[2:])])
		le.PutUint32(dst[8:], wide[le.Uint16(src[4:])])
		le.PutUint32(dst[12:], wide[le.Uint16(src[6:])])
	}
	for ; len(src) >= 2; src, dst = src[2:], dst[4:] {
		le.PutUint32(dst, wide[le.Uint16(src)])
	}
}

func narrowBFloat16s(dst, src []byte) {
	for ; len(src) >= 16 && len(dst) >= 8; src, dst = src[16:], dst[8:] {
		le.PutUint16(dst, narrowBFloat16(le.Uint32(src)))
		le.PutUint16(dst[2:], narrowBFloat16(le.Uint32(src[4:])))
		le.PutUint16(dst[4:], narrowBFloat16(le.Uint32(src[8:])))
		le.PutUint16(dst[6:], narrowBFloat16(le.Uint32(src[12:])))
	}
	for ; len(src) >= 4; src, dst = src[4:], dst[2:] {
		le.PutUint16(dst, narrowBFloat16(le.Uint32(src)))
	}
}

func narrowHalves(dst, src []byte) {
	const smallestNormal, overflows = 113 << 23, 143 << 23
	for i := range len(src) / 4 {
		f := le.Uint32(src[4*i : 4*i+4])
		var code uint32
		if mag := f &^ signBit; mag-smallestNormal < overflows-smallestNormal {
			code = f&signBit>>16 | roundShift(mag-112<<23, 13)
		} else {
			code = half.narrow(f)
		}
		le.PutUint16(dst[2*i:2*i+2], uint16(code))
	}
}

// integerAt returns element i of src, sign-extended if it is negative.
func integerAt(src []byte, d DType, i int) (x uint64, negative bool) {
	switch d.Size() {
	case 1:
		x = uint64(src[i])
	case 2:
		x = uint64(le.Uint16(src[2*i:]))
	case 4:
		x = uint64(le.Uint32(src[4*i:]))
	default:
		x = le.Uint64(src[8*i:])
	}
	if d == Bool {
		return min(x, 1), false
	}
	if spare := 64 - 8*d.Size(); d.class() == signed && int64(x<<spare) < 0 {
		return uint64(int64(x<<spare) >> spare), true
	}
	return x, false
}

func integerAs[F float32 | float64](src []byte, d DType, i int) F {
	x, negative := integerAt(src, d, i)
	if negative {
		return F(int64(x))
	}
	return F(x)
}

func convertIntegers(dst []byte, to DType, src []byte, from DType) error {
	size := int(to.Size())
	var buf [8]byte
	for i := range len(dst) / size {
		x, negative := integerAt(src, from, i)
		le.PutUint64(buf[:], x)
		if y, isNegative := integerAt(buf[:], to, 0); y != x || isNegative != negative {
			if negative {
				return fmt.Errorf("element %d is %d, which %v cannot hold", i, int64(x), to)
			}
			return fmt.Errorf("element %d is %d, which %v cannot hold", i, x, to)
		}
		copy(dst[size*i:], buf[:size])
	}
	return nil
}
