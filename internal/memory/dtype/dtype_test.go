package dtype

import (
	"math"
	"strings"
	"testing"
)

func TestNamesRoundTrip(t *testing.T) {
	for _, d := range All() {
		for _, typed := range []string{d.String(), "torch." + d.String(), " " + strings.ToUpper(d.String()) + "\r\n"} {
			if got, err := Parse(typed); got != d || err != nil {
				t.Errorf("Parse(%q) = %v, %v; want %v", typed, got, err, d)
			}
		}
	}
	for typed, want := range map[string]DType{"half": Float16, "BF16": BFloat16, "torch.long": Int64, "float": Float32} {
		if got, err := Parse(typed); got != want || err != nil {
			t.Errorf("Parse(%q) = %v, %v; want %v", typed, got, err, want)
		}
	}
	for _, typed := range []string{"", "float8", "qint8", "DType(0)", "torch."} {
		if _, err := Parse(typed); err == nil || !strings.Contains(err.Error(), "bfloat16") {
			t.Errorf("Parse(%q): %v; want an error that lists the names", typed, err)
		}
	}
}

func TestInvalidTypes(t *testing.T) {
	for _, d := range []DType{0, end, 255} {
		if d.Valid() || d.IsFloat() || d.Size() != 0 || !strings.HasPrefix(d.String(), "DType(") {
			t.Errorf("%d passes for a type", d)
		}
	}
}

func TestBytes(t *testing.T) {
	for _, c := range []struct {
		d     DType
		shape []int
		want  int64
		err   string
	}{
		{Float32, nil, 4, ""},
		{BFloat16, []int{3, 5}, 30, ""},
		{Complex128, []int{7, 0, 2}, 0, ""},
		{Uint8, []int{math.MaxInt}, math.MaxInt, ""},
		{Uint16, []int{math.MaxInt}, 0, "overflows"},
		{Uint8, []int{1 << 32, 1 << 32}, 0, "overflows"},
		{Uint8, []int{0, 1 << 32, 1 << 32}, 0, "overflows"},
		{Uint8, []int{-2, -2}, 0, "shape [-2,-2] has a negative dimension"},
		{0, []int{1}, 0, "not an element type"},
	} {
		got, err := Bytes(c.d, c.shape)
		if got != c.want || (err == nil) != (c.err == "") || err != nil && !strings.Contains(err.Error(), c.err) {
			t.Errorf("Bytes(%v, %v) = %d, %v; want %d, %q", c.d, c.shape, got, err, c.want, c.err)
		}
	}
	if n := testing.AllocsPerRun(10, func() { _, _ = Bytes(Float32, []int{2, 3}) }); n != 0 {
		t.Errorf("Bytes makes %v allocations", n)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("torch.float8_e4m3fn")
	f.Add(" Half ")
	f.Fuzz(func(t *testing.T, s string) {
		if d, err := Parse(s); d.Valid() == (err != nil) {
			t.Fatalf("Parse(%q) = %v, %v", s, d, err)
		}
	})
}
