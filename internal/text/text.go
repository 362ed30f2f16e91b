// Package text words and lays out values for people.
package text

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Safe escapes whatever in s a terminal would act on instead of showing: control
// and direction characters, and bytes that are not UTF-8.
func Safe(s string) string {
	if plainPrefix(s) == len(s) {
		return s
	}
	var b strings.Builder
	for i := 0; i < len(s); {
		r, n := utf8.DecodeRuneInString(s[i:])
		if unicode.IsGraphic(r) && (r != utf8.RuneError || n > 1) {
			b.WriteString(s[i : i+n])
		} else {
			quoted := strconv.Quote(s[i : i+n])
			b.WriteString(quoted[1 : len(quoted)-1])
		}
		i += n
	}
	return b.String()
}

// plainPrefix returns how many bytes at the start of s are printable ASCII.
func plainPrefix(s string) int {
	n := 0
	for n < len(s) && ' ' <= s[n] && s[n] <= '~' {
		n++
	}
	return n
}

// SafeJSON is [Safe] for encoded JSON, whose value it keeps. An encoder has already
// escaped the controls below U+007F.
func SafeJSON(encoded []byte) []byte {
	if len(encoded) == 0 || slices.Max(encoded) < 0x7f {
		return encoded
	}
	var safe []byte
	for {
		i := bytes.IndexFunc(encoded, func(r rune) bool { return r >= 0x7f && !unicode.IsGraphic(r) })
		if i < 0 {
			break
		}
		r, n := utf8.DecodeRune(encoded[i:])
		safe = append(safe, encoded[:i]...)
		encoded = encoded[i+n:]
		for _, unit := range utf16.AppendRune(nil, r) {
			safe = fmt.Appendf(safe, `\u%04x`, unit)
		}
	}
	if safe == nil {
		return encoded
	}
	return append(safe, encoded...)
}

// Count joins n to a regular noun: "1 tensor", "2 tensors", "3 processes".
func Count[N ~int | ~int64](n N, noun string) string {
	switch {
	case n == 1:
	case strings.HasSuffix(noun, "s"):
		noun += "es"
	default:
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// Shape writes dimensions as "[2,3]".
func Shape(dims []int) string {
	parts := make([]string, len(dims))
	for i, d := range dims {
		parts[i] = strconv.Itoa(d)
	}
	return "[" + strings.Join(parts, ",") + "]"
}

// Duration writes d to about three digits: "6.7ms", "1.25s", "4m12s", "2h5m".
func Duration(d time.Duration) string {
	if d >= time.Minute {
		if d >= time.Hour {
			d = d.Round(time.Minute)
		}
		s := d.Round(time.Second).String()
		if strings.HasSuffix(s, "m0s") {
			s = strings.TrimSuffix(s, "0s")
		}
		return s
	}
	step := time.Nanosecond
	for d >= 1000*step {
		step *= 10
	}
	return d.Round(step).String()
}

// Width returns the number of terminal columns that s takes.
func Width(s string) int {
	n := plainPrefix(s)
	for _, r := range s[n:] {
		n += runeWidth(r)
	}
	return n
}

// runeWidth covers combining marks and the large blocks of wide characters. The
// root package uses it, and so cannot take a library's full tables.
func runeWidth(r rune) int {
	switch {
	case r < 0x300:
		return 1
	case unicode.In(r, unicode.Mn, unicode.Me):
		return 0
	case 0x2E80 <= r && r <= 0xA4CF, 0xAC00 <= r && r <= 0xD7A3, 0xF900 <= r && r <= 0xFAFF,
		0xFF01 <= r && r <= 0xFF60, 0x1F300 <= r && r <= 0x1FAFF, 0x20000 <= r && r <= 0x3FFFD:
		return 2
	}
	return 1
}

// Truncate cuts s to at most width columns, ending in an ellipsis if it was longer.
func Truncate(s string, width int) string {
	if Width(s) <= width {
		return s
	}
	if width < 1 {
		return ""
	}
	used := 0
	for i, r := range s {
		used += runeWidth(r)
		if used >= width {
			return s[:i] + "…"
		}
	}
	return s
}
