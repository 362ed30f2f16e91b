package size

import (
	"math"
	"strconv"
	"strings"
	"testing"
)

func TestParse(t *testing.T) {
	for in, want := range map[string]int64{
		"8GiB": 8 * GiB, "8G": 8 * GiB, "8Gi": 8 * GiB, "1.5 gb": 3 * GiB / 2, "512m": 512 * MiB,
		" 4096\n": 4096, "0": 0, "7 B": 7, ".5k": 512, "2.K": 2048, "1\u00a0TB": 1 << 40,
		"0.1G": 107374182, "10.0": 10, "7.999999999999999999999E": math.MaxInt64,
	} {
		if got, err := Parse(in); got != want || err != nil {
			t.Errorf("Parse(%q) = %d, %v; want %d", in, got, err, want)
		}
	}
	for in, cause := range map[string]string{
		"": "not a size", "G": "not a size", "1.2.3G": "not a size", "NaN": "not a size",
		"-1G": "negative", "--": "not a size", "1,5G": "comma", "8X": "unknown unit", "1e9": "unknown unit", "8 G B": "unknown unit",
		"1.5": "whole number", "8E": "too large", "99999999999999999999": "too large",
		strings.Repeat("1", 100): "at most",
	} {
		if _, err := Parse(in); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("Parse(%q) = %v; want %q", in, err, cause)
		}
	}
}

func TestFormat(t *testing.T) {
	for n, want := range map[int64]string{
		0: "0 B", 1023: "1023 B", 1024: "1.0 KiB", MiB - 1: "1.0 MiB", 3 * GiB / 2: "1.5 GiB",
		-2 * MiB: "-2.0 MiB", math.MaxInt64: "8.0 EiB", math.MinInt64: "-8.0 EiB",
	} {
		if got := Format(n); got != want {
			t.Errorf("Format(%d) = %q; want %q", n, got, want)
		}
	}
}

func TestFormatBelow(t *testing.T) {
	for need, want := range map[int64]string{GiB: "1.0 GiB", GiB + MiB: "1.0 GiB (1.0 MiB short)", 2 * GiB: "1.0 GiB"} {
		if got := FormatBelow(GiB, need); got != want {
			t.Errorf("FormatBelow(1 GiB, %d) = %q; want %q", need, got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("1.5 gb")
	f.Fuzz(func(t *testing.T, s string) {
		n, err := Parse(s)
		if err != nil {
			return
		}
		if again, err := Parse(strconv.FormatInt(n, 10)); n < 0 || again != n || err != nil {
			t.Fatalf("Parse(%q) = %d, which reads back as %d, %v", s, n, again, err)
		}
	})
}
