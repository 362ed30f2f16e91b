package dtype

import (
	"math"
	"sync"
)

// This file holds the scalar definitions of the float types narrower than float32.
// Every one of their values is a float32, so widening is exact, and narrowing rounds
// once: to the nearest value, ties to the even one. What happens beyond the largest
// value follows PyTorch: infinity where the type has one, else NaN.

const (
	signBit = 1 << 31
	inf32   = 0x7f800000
	nan32   = 0x7fc00000
)

// A minifloat is a sign, an exponent and a fraction, with subnormals.
type minifloat struct {
	width, fraction uint32 // bits in all, and in the fraction
	bias            uint32
	largest         uint32 // code of the largest finite value
	nan             uint32 // code of NaN; the bare sign bit where there is no negative zero
	hasInf          bool   // the code after largest is infinity
}

var (
	half     = minifloat{width: 16, fraction: 10, bias: 15, largest: 0x7bff, nan: 0x7e00, hasInf: true}
	e5m2     = minifloat{width: 8, fraction: 2, bias: 15, largest: 0x7b, nan: 0x7f, hasInf: true}
	e4m3fn   = minifloat{width: 8, fraction: 3, bias: 7, largest: 0x7e, nan: 0x7f}
	e5m2fnuz = minifloat{width: 8, fraction: 2, bias: 16, largest: 0x7f, nan: 0x80}
	e4m3fnuz = minifloat{width: 8, fraction: 3, bias: 8, largest: 0x7f, nan: 0x80}
)

// minifloatOf returns the definition of d, or nil if it is no minifloat.
func minifloatOf(d DType) *minifloat {
	switch d {
	case Float16:
		return &half
	case Float8E5M2:
		return &e5m2
	case Float8E4M3FN:
		return &e4m3fn
	case Float8E5M2FNUZ:
		return &e5m2fnuz
	case Float8E4M3FNUZ:
		return &e4m3fnuz
	}
	return nil
}

// widen returns the float32 bits of a code.
func (m *minifloat) widen(code uint32) uint32 {
	signMask := uint32(1) << (m.width - 1)
	sign, mag := code&signMask<<(32-m.width), code&^signMask
	switch {
	case code == m.nan:
		return nan32
	case m.hasInf && mag == m.largest+1:
		return sign | inf32
	case mag > m.largest:
		return sign | nan32
	case mag < 1<<m.fraction:
		return sign | math.Float32bits(float32(math.Ldexp(float64(mag), 1-int(m.bias+m.fraction))))
	}
	return sign | (mag<<(23-m.fraction) + (127-m.bias)<<23)
}

// narrow returns the code nearest to the float32 with bits f.
func (m *minifloat) narrow(f uint32) uint32 {
	signMask := uint32(1) << (m.width - 1)
	sign, mag := f&signBit>>(32-m.width), f&^signBit
	if mag > inf32 {
		return sign | m.nan
	}
	var code uint32
	if smallestNormal := (128 - m.bias) << 23; mag >= smallestNormal {
		code = roundShift(mag-(127-m.bias)<<23, 23-m.fraction)
	} else {
		// Adding a number whose last place is worth one subnormal step makes the
		// processor round, and leaves the count of steps in the low bits.
		magic := smallestNormal + (23-m.fraction)<<23
		code = math.Float32bits(math.Float32frombits(mag)+math.Float32frombits(magic)) - magic
	}
	switch {
	case code > m.largest && m.hasInf:
		return sign | (m.largest + 1)
	case code > m.largest:
		return sign | m.nan
	case code == 0 && m.nan == signMask:
		return 0
	}
	return sign | code
}

// roundShift divides x by 2^n, to nearest, ties to even.
func roundShift(x, n uint32) uint32 { return (x + 1<<(n-1) - 1 + x>>n&1) >> n }

func narrowBFloat16(f uint32) uint16 {
	if f&^signBit > inf32 {
		return uint16((f | nan32) >> 16)
	}
	return uint16(roundShift(f, 16))
}

// float8_e8m0fnu is a bare exponent: no sign, no zero, and 0xff for NaN.
func widenE8M0(code uint32) uint32 {
	switch code {
	case 0:
		return 1 << 22 // 2^-127 is a subnormal float32
	case 0xff:
		return nan32
	}
	return code << 23
}

// narrowE8M0 follows PyTorch: the sign is dropped, ties go up, and all that lies
// between the two smallest values goes up too.
func narrowE8M0(f uint32) uint32 {
	mag := f &^ signBit
	switch {
	case mag >= inf32:
		return 0xff
	case mag <= 1<<22:
		return 0
	}
	return (mag + 1<<22) >> 23
}

// A float8 holds the tables of one 8-bit type.
type float8 struct {
	wide [1 << 8]uint32
	// narrow is indexed by a float32's top 16 bits, with the lowest of them also
	// set if any bit below is. That keeps all that rounding to 3 bits can depend on.
	narrow [1 << 16]uint8
}

// Tables are built on first use, so a program that converts nothing pays nothing.
var (
	float8Tables [end]struct {
		once sync.Once
		*float8
	}
	halfOnce  sync.Once
	halfTable *[1 << 16]uint32
)

func float8Of(d DType) *float8 {
	t := &float8Tables[d]
	t.once.Do(func() {
		widen, narrow := widenE8M0, narrowE8M0
		if m := minifloatOf(d); m != nil {
			widen, narrow = m.widen, m.narrow
		}
		t.float8 = new(float8)
		for code := range t.wide {
			t.wide[code] = widen(uint32(code))
		}
		for top := range t.narrow {
			t.narrow[top] = uint8(narrow(uint32(top) << 16))
		}
	})
	return t.float8
}

func wideHalves() *[1 << 16]uint32 {
	halfOnce.Do(func() {
		halfTable = new([1 << 16]uint32)
		for code := range halfTable {
			halfTable[code] = half.widen(uint32(code))
		}
	})
	return halfTable
}
