// Package size reads and writes byte counts. Every unit is binary, as in SLURM
// and Docker.
package size

import (
	"fmt"
	"math"
	"math/bits"
	"strconv"
	"strings"
)

// Units, in bytes.
const (
	KiB = 1 << 10
	MiB = 1 << 20
	GiB = 1 << 30
)

const (
	digits    = "0123456789."
	prefixes  = "KMGTPE"
	maxLength = 64 // of a typed size
)

// Parse reads a size such as "8GiB", "8G", "1.5 gb", "512m" or "4096". A fraction
// of a byte is dropped.
func Parse(s string) (int64, error) {
	if len(s) > maxLength {
		return 0, fmt.Errorf("a size has at most %d characters; write it as 8GiB", maxLength)
	}
	typed := strings.TrimSpace(s)
	unit := strings.TrimLeft(typed, digits)
	whole, fraction, _ := strings.Cut(typed[:len(typed)-len(unit)], ".")
	shift, known := unitShift(strings.TrimSpace(unit))
	switch {
	case len(typed) > 1 && typed[0] == '-' && strings.Contains(digits, typed[1:2]):
		return 0, fmt.Errorf("size %q is negative; write it as 8GiB", s)
	case strings.Contains(typed, ","):
		return 0, fmt.Errorf("size %q has a comma; write it as 1.5GiB or 1500MiB", s)
	case whole+fraction == "" || strings.Contains(fraction, "."):
		return 0, fmt.Errorf("%q is not a size; write it as 8GiB, 1.5G, 512M or plain bytes", s)
	case !known:
		return 0, fmt.Errorf("size %q has an unknown unit; use K, M, G or T, with or without B or iB", s)
	case shift == 0 && strings.Trim(fraction, "0") != "":
		return 0, fmt.Errorf("size %q is not a whole number of bytes; add a unit, as in 1.5GiB", s)
	}
	n, err := strconv.ParseInt("0"+whole, 10, 64)
	if err != nil || n > math.MaxInt64>>shift {
		return 0, fmt.Errorf("size %q is too large; the most is 7EiB", s)
	}
	return n<<shift + scale(fraction, shift), nil
}

// unitShift returns the power of two that a unit stands for.
func unitShift(unit string) (shift int, known bool) {
	unit = strings.ToUpper(unit)
	switch unit {
	case "", "B", "BYTE", "BYTES":
		return 0, true
	}
	i := strings.IndexByte(prefixes, unit[0])
	rest := unit[1:]
	return 10 * (i + 1), i >= 0 && (rest == "" || rest == "B" || rest == "I" || rest == "IB")
}

// scale returns 0.fraction << shift, rounded down.
func scale(fraction string, shift int) int64 {
	var n uint64
	for i := len(fraction) - 1; i >= 0; i-- {
		hi, lo := bits.Mul64(uint64(fraction[i]-'0'), 1<<shift)
		lo, carry := bits.Add64(lo, n, 0)
		n, _ = bits.Div64(hi+carry, lo, 10)
	}
	return int64(n)
}

// Format writes n for people, to one decimal in the largest unit that fits:
// "512 B", "1.5 GiB".
func Format(n int64) string {
	if -KiB < n && n < KiB {
		return strconv.FormatInt(n, 10) + " B"
	}
	v, i := float64(n)/KiB, 0
	for math.Abs(v) >= KiB-0.05 {
		v /= KiB
		i++
	}
	return strconv.FormatFloat(v, 'f', 1, 64) + " " + prefixes[i:i+1] + "iB"
}

// FormatBelow is [Format] for an amount that falls short of need. Where rounding
// would hide that, it says by how much: "11.6 GiB (2.0 MiB short)".
func FormatBelow(n, need int64) string {
	s := Format(n)
	if n < need && s == Format(need) {
		s += " (" + Format(need-n) + " short)"
	}
	return s
}
