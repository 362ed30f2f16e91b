package dtype

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

var narrowFloats = []DType{Float16, BFloat16, Float8E4M3FN, Float8E4M3FNUZ, Float8E5M2, Float8E5M2FNUZ, Float8E8M0FNU}

func encode(tb testing.TB, values any) []byte {
	tb.Helper()
	data, err := binary.Append(nil, le, values)
	if err != nil {
		tb.Fatal(err)
	}
	return data
}

func convert(tb testing.TB, src []byte, from, to DType) []byte {
	tb.Helper()
	dst := make([]byte, int64(len(src))/from.Size()*to.Size())
	if err := Convert(dst, to, src, from); err != nil {
		tb.Fatal(err)
	}
	return dst
}

func asFloat64s(tb testing.TB, src []byte, from DType) []float64 {
	tb.Helper()
	wide := convert(tb, src, from, Float64)
	values := make([]float64, len(wide)/8)
	for i := range values {
		values[i] = math.Float64frombits(le.Uint64(wide[8*i:]))
	}
	return values
}

// everyCode returns all bit patterns of an 8- or 16-bit type.
func everyCode(d DType) []byte {
	var codes []byte
	for code := range 1 << (8 * d.Size()) {
		codes = append(codes, []byte{byte(code), byte(code >> 8)}[:d.Size()]...)
	}
	return codes
}

func same(a, b float64) bool {
	return math.Float64bits(a) == math.Float64bits(b) || math.IsNaN(a) && math.IsNaN(b)
}

func TestKnownValues(t *testing.T) {
	inf, nan, minusZero := math.Inf(1), math.NaN(), math.Copysign(0, -1)
	for _, c := range []struct {
		d        DType
		in, want float64
	}{
		{BFloat16, 0x1p100, 0x1p100}, {BFloat16, minusZero, minusZero}, {BFloat16, nan, nan},
		{BFloat16, math.MaxFloat32, inf}, {BFloat16, 257, 256}, {BFloat16, 259, 260},
		{Float16, 65519, 65504}, {Float16, 65520, inf}, {Float16, -1e9, -inf},
		{Float16, 0x1p-24, 0x1p-24}, {Float16, 0x1p-25, 0}, {Float16, 0x1.01p-25, 0x1p-24},
		{Float8E4M3FN, 464, 448}, {Float8E4M3FN, 465, nan}, {Float8E4M3FN, inf, nan}, {Float8E4M3FN, 0x1p-9, 0x1p-9},
		{Float8E4M3FNUZ, 240, 240}, {Float8E4M3FNUZ, 248, nan}, {Float8E4M3FNUZ, -1e-9, 0},
		{Float8E5M2, 57344, 57344}, {Float8E5M2, 61440, inf}, {Float8E5M2, -1e-9, minusZero},
		{Float8E5M2FNUZ, 61440, nan}, {Float8E5M2FNUZ, 0x1p-17, 0x1p-17},
		{Float8E8M0FNU, 0, 0x1p-127}, {Float8E8M0FNU, -3, 4}, {Float8E8M0FNU, 2.9, 2}, {Float8E8M0FNU, inf, nan},
	} {
		if got := asFloat64s(t, convert(t, encode(t, c.in), Float64, c.d), c.d)[0]; !same(got, c.want) {
			t.Errorf("%v as %v is %v, want %v", c.in, c.d, got, c.want)
		}
	}
}

func TestEveryValueSurvivesWidening(t *testing.T) {
	for _, d := range narrowFloats {
		codes := everyCode(d)
		want := asFloat64s(t, codes, d)
		for _, wide := range []DType{Float32, Float64} {
			back := convert(t, convert(t, codes, d, wide), wide, d)
			if got := asFloat64s(t, back, d); !slices.EqualFunc(got, want, same) {
				t.Errorf("%v changes on the way to %v and back", d, wide)
			}
		}
	}
}

// Between each two neighbours, a number goes to the nearer, and the midpoint to the
// even code. This needs no peer.
func TestRoundsToNearestEven(t *testing.T) {
	for _, d := range narrowFloats[:len(narrowFloats)-1] { // a bare exponent has no even
		values := asFloat64s(t, everyCode(d), d)
		var in []float32
		var want []float64
		for code := 0; values[code+1] <= math.MaxFloat32; code++ {
			lo, hi := values[code], values[code+1]
			mid := float32((lo + hi) / 2)
			in = append(in, math.Nextafter32(mid, -1), mid, math.Nextafter32(mid, math.MaxFloat32))
			want = append(want, lo, values[code+code%2], hi)
		}
		for i, got := range asFloat64s(t, convert(t, encode(t, in), Float32, d), d) {
			if got != want[i] {
				t.Fatalf("%x as %v is %x, want %x", in[i], d, got, want[i])
			}
		}
	}
}

func TestAnyLengthAndAlignment(t *testing.T) {
	src := make([]byte, 1+8*(chunk+5))
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	floats := append([]DType{Float32, Float64}, narrowFloats...)
	for _, from := range floats {
		for _, to := range floats {
			whole := convert(t, src[1:1+(chunk+5)*from.Size()], from, to)
			for _, n := range []int64{0, 1, 3, 4, 7, chunk, chunk + 1} {
				dst := make([]byte, 1+n*to.Size())[1:]
				if err := Convert(dst, to, src[1:1+n*from.Size()], from); err != nil || !bytes.Equal(dst, whole[:len(dst)]) {
					t.Fatalf("%d elements of %v to %v differ from the start of more (%v)", n, from, to, err)
				}
			}
		}
	}
}

func TestIntegersAndComplexNumbers(t *testing.T) {
	for _, c := range []struct {
		from, to DType
		in, want any // want is a string for an error
	}{
		{Int64, Int8, []int64{-128, 127}, []int8{-128, 127}},
		{Int8, Int64, []int8{-1, 5}, []int64{-1, 5}},
		{Uint8, Float32, []uint8{0, 255}, []float32{0, 255}},
		{Int16, BFloat16, []int16{-2}, []uint16{0xc000}},
		{Int64, Float64, []int64{-1<<53 + 1}, []float64{-1<<53 + 1}},
		{Uint64, Float32, []uint64{math.MaxUint64}, []float32{0x1p64}},
		{Bool, Int32, []uint8{0, 1, 7}, []int32{0, 1, 1}},
		{Int32, Bool, []int32{0, 1}, []bool{false, true}},
		{Complex128, Complex64, []complex128{1 - 2i}, []complex64{1 - 2i}},
		{Complex32, Complex64, []uint16{0x3c00, 0xc000}, []complex64{1 - 2i}},
		{Float4E2M1FNX2, Float4E2M1FNX2, []uint8{0x12}, []uint8{0x12}},
		{Int64, Int8, []int64{0, 128}, "element 1 is 128, which int8 cannot hold"},
		{Int8, Uint64, []int8{-1}, "element 0 is -1, which uint64 cannot hold"},
		{Uint64, Int64, []uint64{1 << 63}, "9223372036854775808, which int64 cannot hold"},
		{Int32, Bool, []int32{2}, "which bool cannot hold"},
		{Float32, Int32, []float32{1}, "cannot convert float32 to int32"},
		{Complex64, Float32, []complex64{1}, "cannot convert complex64 to float32"},
		{Float4E2M1FNX2, Int32, []uint8{1}, "cannot convert float4_e2m1fn_x2"},
		{Uint8, 0, []uint8{1}, "not an element type"},
	} {
		src := encode(t, c.in)
		dst := make([]byte, int64(len(src))/c.from.Size()*c.to.Size())
		err := Convert(dst, c.to, src, c.from)
		if message, fails := c.want.(string); fails {
			if err == nil || !strings.Contains(err.Error(), message) {
				t.Errorf("%v %v to %v: %v; want %q", c.from, c.in, c.to, err, message)
			}
		} else if err != nil || !bytes.Equal(dst, encode(t, c.want)) {
			t.Errorf("%v %v to %v = %x, %v; want %v", c.from, c.in, c.to, dst, err, c.want)
		}
	}
}

func TestLengthsMustAgree(t *testing.T) {
	for _, n := range [][2]int{{4, 3}, {3, 2}, {8, 2}} {
		if Convert(make([]byte, n[0]), Float32, make([]byte, n[1]), Float16) == nil {
			t.Errorf("%d bytes of float16 converted to %d of float32", n[1], n[0])
		}
	}
}

func BenchmarkConvert(b *testing.B) {
	weights := make([]float32, 1<<20)
	random := rand.New(rand.NewPCG(1, 2))
	for i := range weights {
		weights[i] = float32(random.NormFloat64() * 0.02)
	}
	for _, pair := range [][2]DType{
		{BFloat16, Float32}, {Float16, Float32}, {Float8E4M3FN, Float32},
		{Float32, BFloat16}, {Float32, Float16}, {Float32, Float8E4M3FN}, {BFloat16, Float16},
	} {
		from, to := pair[0], pair[1]
		b.Run(fmt.Sprintf("%v-%v", from, to), func(b *testing.B) {
			src := convert(b, encode(b, weights), Float32, from)
			dst := convert(b, src, from, to)
			b.SetBytes(int64(max(len(src), len(dst))))
			for b.Loop() {
				_ = Convert(dst, to, src, from)
			}
		})
	}
}
