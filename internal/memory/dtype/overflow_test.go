package dtype

import (
	"errors"
	"math"
	"slices"
	"testing"
)

func encoded(t *testing.T, d DType, values ...float64) []byte {
	var wide []byte
	for _, v := range values {
		wide = le.AppendUint64(wide, math.Float64bits(v))
	}
	out := make([]byte, len(values)*int(d.Size()))
	if err := Convert(out, d, wide, Float64); err != nil {
		t.Fatal(err)
	}
	return out
}

func TestOverflow(t *testing.T) {
	inf, nan := math.Inf(1), math.NaN()
	for _, c := range []struct {
		to, from         DType
		value, saturated float64
		overflows        bool
	}{
		{Float16, Float32, 70000, 65504, true},
		{Float16, Float32, -65520, -65504, true},
		{Float16, Float32, 65519, 65504, false},
		{Float16, BFloat16, 1e30, 65504, true},
		{Float16, Float32, -inf, -inf, false},
		{Float16, Float32, nan, nan, false},
		{BFloat16, Float32, -math.MaxFloat32, -0x1.fep127, true},
		{BFloat16, Float64, 1e300, 0x1.fep127, true},
		{Float32, Float64, 1e300, math.MaxFloat32, true},
		{Float8E4M3FN, Float32, 500, 448, true},
		{Float8E4M3FN, Float16, -inf, -448, true},
		{Float8E4M3FN, Float32, nan, nan, false},
		{Float8E4M3FNUZ, Float8E4M3FN, 448, 240, true},
		{Float8E5M2, Float32, 62000, 57344, true},
		{Float8E5M2FNUZ, Float8E5M2, inf, 57344, true},
		{Float8E8M0FNU, Float16, -2, 0x1p-127, true},
		{Float16, Float8E8M0FNU, 0x1p20, 65504, true},
	} {
		for at := range 11 { // in every lane of a word, and in the tail
			values := slices.Repeat([]float64{1}, 11)
			values[(at+1)%11] = nan
			values[at] = c.value
			src, dst := encoded(t, c.from, values...), make([]byte, 11*c.to.Size())
			if err := ConvertWithin(dst, c.to, src, c.from, Refuse); errors.Is(err, ErrOverflow) != c.overflows {
				t.Fatalf("%+v at %d: got %v", c, at, err)
			}
			err := ConvertWithin(dst, c.to, src, c.from, Saturate)
			got := valueAt(dst, c.to, at)
			if err != nil || (got != c.saturated && !(math.IsNaN(got) && math.IsNaN(c.saturated))) || !math.IsNaN(valueAt(dst, c.to, (at+1)%11)) {
				t.Fatalf("%+v at %d: saturated to %v (%v)", c, at, got, err)
			}
		}
	}
	if err := ConvertWithin(make([]byte, 2), Float16, le.AppendUint32(nil, 70000), Int32, Refuse); !errors.Is(err, ErrOverflow) {
		t.Errorf("a large integer gives %v", err)
	}
}

func TestFloat4Widens(t *testing.T) {
	packed := []byte{0x10, 0x32, 0x54, 0x76, 0xf9}
	for _, to := range []DType{Float32, Float64, BFloat16, Float16, Float8E4M3FN} {
		got := make([]byte, ConvertedSize(to, Float4E2M1FNX2, 5))
		err := ConvertWithin(got, to, packed, Float4E2M1FNX2, Refuse)
		if err != nil || !slices.Equal(got, encoded(t, to, 0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6)) {
			t.Errorf("%v: got %x, %v", to, got, err)
		}
	}
	if got := ConvertedShape(Float32, Float4E2M1FNX2, []int{3, 4}); !slices.Equal(got, []int{3, 8}) {
		t.Errorf("got shape %v", got)
	}
}
