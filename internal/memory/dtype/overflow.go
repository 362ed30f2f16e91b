package dtype

import (
	"errors"
	"math"

	"github.com/berth/berth/internal/text/errtext"
)

// An Overflow says what becomes of a float that its new type cannot hold: a finite
// value that would turn into infinity or NaN, or an infinity that would turn into NaN.
type Overflow uint8

// The choices.
const (
	Refuse   Overflow = iota // it is an error that matches ErrOverflow
	Saturate                 // it becomes the largest finite value, with its sign
	Allow                    // it becomes infinity or NaN, as in PyTorch
)

// ErrOverflow is matched by the error for a value that its new type cannot hold.
var ErrOverflow = errors.New("a value is too large for its new type")

// ConvertWithin is [Convert] with a choice of what becomes of values too large for to.
func ConvertWithin(dst []byte, to DType, src []byte, from DType, overflow Overflow) error {
	if err := Convert(dst, to, src, from); err != nil {
		return err
	}
	if overflow == Allow || !CanOverflow(to, from) {
		return nil
	}
	if to == Float8E8M0FNU {
		if err := checkSigns(dst, src, from, overflow); err != nil {
			return err
		}
	}
	if to.class() == complexPair {
		to = to.part()
		from = from.part()
	}
	size := int(to.Size())
	for i := nextNonFinite(dst, to, 0); i >= 0; i = nextNonFinite(dst, to, i+1) {
		value := valueAt(src, from, i)
		if math.IsNaN(value) || value == valueAt(dst, to, i) {
			continue
		}
		if overflow == Refuse {
			return errtext.Newf(ErrOverflow, "it holds %.6g, and %v ends at %.6g", value, to, to.largest())
		}
		var limit [8]byte
		le.PutUint64(limit[:], math.Float64bits(math.Copysign(to.largest(), value)))
		convertFloats(dst[i*size:(i+1)*size], to, limit[:], Float64)
	}
	return nil
}

// checkSigns handles the negative values that have gone into float8_e8m0fnu, which has no
// sign. Saturated, they become its smallest value.
func checkSigns(dst, src []byte, from DType, overflow Overflow) error {
	for i := range dst {
		value := valueAt(src, from, i)
		switch {
		case value < 0 && overflow == Refuse:
			return errtext.Newf(ErrOverflow, "it holds %.6g, and %v has no sign", value, Float8E8M0FNU)
		case value < 0:
			dst[i] = 0
		}
	}
	return nil
}

// CanOverflow reports whether some value of from overflows to.
func CanOverflow(to, from DType) bool {
	switch {
	case to == from:
		return false
	case to.class() == complexPair:
		return to.Size() < from.Size()
	case !to.IsFloat():
		return false
	case to == Float8E8M0FNU:
		return true
	}
	return from.largest() > to.largest() || (from.hasInfinity() && !to.hasInfinity())
}

// largest returns the largest finite value of a real type.
func (d DType) largest() float64 {
	switch d {
	case Float64:
		return math.MaxFloat64
	case Float32:
		return math.MaxFloat32
	case BFloat16:
		return 0x1.fep127
	case Float8E8M0FNU:
		return 0x1p127
	case Float4E2M1FNX2:
		return 6
	}
	if m := minifloatOf(d); m != nil {
		return float64(math.Float32frombits(m.widen(m.largest)))
	}
	return math.Ldexp(1, int(8*d.Size())) // no integer reaches it
}

func (d DType) hasInfinity() bool { return d == Float8E5M2 || (d.IsFloat() && d.Size() > 1) }

// valueAt returns element i of src, which holds floats or integers.
func valueAt(src []byte, d DType, i int) float64 {
	if !d.IsFloat() {
		return integerAs[float64](src, d, i)
	}
	size := int(d.Size())
	if d == Float64 {
		return math.Float64frombits(le.Uint64(src[i*size:]))
	}
	var wide [4]byte
	if d == Float32 {
		copy(wide[:], src[i*size:])
	} else {
		toFloat32(wide[:], src[i*size:(i+1)*size], d)
	}
	return float64(math.Float32frombits(le.Uint32(wide[:])))
}

// nextNonFinite returns the index of the first infinity or NaN in data from element
// i on, or -1. The type has at most 32 bits.
func nextNonFinite(data []byte, d DType, i int) int {
	if d.Size() == 1 {
		wide := &float8Of(d).wide
		for ; i < len(data); i++ {
			if wide[data[i]]&inf32 == inf32 {
				return i
			}
		}
		return -1
	}
	// Such a value has all the bits of its exponent set, so adding one to the
	// exponent carries into the sign. That tests every element of a word at once.
	var exponents, signs uint64
	switch d {
	case Float16:
		exponents, signs = 0x7c007c007c007c00, 0x8000800080008000
	case BFloat16:
		exponents, signs = 0x7f807f807f807f80, 0x8000800080008000
	default:
		exponents, signs = 0x7f8000007f800000, 0x8000000080000000
	}
	ones := exponents &^ (exponents << 1)
	size := int(d.Size())
	rest := data[i*size:]
	for len(rest) >= 8 && (le.Uint64(rest)&exponents+ones)&signs == 0 {
		rest = rest[8:]
	}
	for i = (len(data) - len(rest)) / size; i < len(data)/size; i++ {
		var word [8]byte
		copy(word[:], data[i*size:(i+1)*size])
		if (le.Uint64(word[:])&exponents+ones)&signs != 0 {
			return i
		}
	}
	return -1
}
