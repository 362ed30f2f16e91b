package ckpt

import (
	"cmp"
	"strings"
)

// A progress is how far training had got, going by a name: a unit in the top
// byte and a count below it, so that values compare as numbers.
type progress int64

type unit uint8

const (
	unknown  unit = iota
	numbered      // the name has numbers and does not say what they count
	epochs
	steps
)

const (
	countBits   = 56
	countDigits = 16 // that always fit
)

func newProgress(u unit, count int64) progress { return progress(u)<<countBits | progress(count) }

func (p progress) unit() unit   { return unit(p >> countBits) }
func (p progress) count() int64 { return int64(p & (1<<countBits - 1)) }

// parseProgress reads names such as epoch=3-step=528.ckpt, global_step20,
// checkpoint-900 and model_7.pt. Metrics (loss=0.25) and Lightning's versions
// (last-v1.ckpt) are not progress.
func parseProgress(name string) progress {
	var best progress
	for start, end := nextNumber(name, 0); start < end; start, end = nextNumber(name, end) {
		if !isCounter(name, start, end) {
			continue
		}
		p := newProgress(numbered, 0)
		if u := unitBefore(name, start, end); u != numbered && end-start <= countDigits {
			p = newProgress(u, value(name[start:end]))
		}
		if p.unit() > best.unit() {
			best = p
		}
	}
	return best
}

// unitBefore returns what the number name[start:end] counts.
func unitBefore(name string, start, end int) unit {
	before := name[:start]
	if before == trainerPrefix && end == len(name) {
		return steps
	}
	switch wordBefore(before) {
	case "step", "steps", "globalstep", "iter", "iters", "iteration":
		return steps
	case "epoch", "epochs", "ep":
		return epochs
	}
	return numbered
}

// wordBefore returns, in lower case, the word that ends text, apart from one separator.
func wordBefore(text string) string {
	if n := len(text); n > 0 && strings.IndexByte("=_-:. ", text[n-1]) >= 0 {
		text = text[:n-1]
	}
	start := len(text)
	for start > 0 && isLetter(text[start-1]) {
		start--
	}
	return strings.ToLower(text[start:])
}

// isCounter reports whether the digits name[start:end] are neither part of a
// decimal fraction nor a version.
func isCounter(name string, start, end int) bool {
	return !inFraction(name, start, end) && !strings.HasSuffix(name[:start], "-v")
}

func inFraction(name string, start, end int) bool {
	afterPoint := start >= 2 && name[start-1] == '.' && isDigit(name[start-2])
	beforePoint := end+1 < len(name) && name[end] == '.' && isDigit(name[end+1])
	return afterPoint || beforePoint
}

// value is the number that digits spell. It runs for every file, and takes a
// fraction of strconv's time.
func value(digits string) (n int64) {
	for i := range len(digits) {
		n = n*10 + int64(digits[i]-'0')
	}
	return n
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

func isLetter(c byte) bool { return ('a' <= c && c <= 'z') || ('A' <= c && c <= 'Z') }

func isNumber(s string) bool { return s != "" && strings.Trim(s, "0123456789") == "" }

// nextNumber returns the bounds of the first run of digits at or after from.
// They are equal if there is none.
func nextNumber(s string, from int) (start, end int) {
	start = from
	for start < len(s) && !isDigit(s[start]) {
		start++
	}
	end = start
	for end < len(s) && isDigit(s[end]) {
		end++
	}
	return start, end
}

// compareNumbers orders two names by the numbers in them, first to last, of any
// length. With countersOnly it passes over those that isCounter refuses.
func compareNumbers(a, b string, countersOnly bool) int {
	next := func(s string, from int) (digits string, end int, ok bool) {
		start, end := nextNumber(s, from)
		for countersOnly && start < end && !isCounter(s, start, end) {
			start, end = nextNumber(s, end)
		}
		return strings.TrimLeft(s[start:end], "0"), end, start < end
	}
	for i, j := 0, 0; ; {
		x, afterX, okX := next(a, i)
		y, afterY, okY := next(b, j)
		switch {
		case !okX && !okY:
			return 0
		case !okX:
			return -1
		case !okY:
			return 1
		}
		if c := cmp.Or(cmp.Compare(len(x), len(y)), strings.Compare(x, y)); c != 0 {
			return c
		}
		i, j = afterX, afterY
	}
}

// replaceNumbers returns name with text in place of each number name[start:end]
// that chosen accepts.
func replaceNumbers(name, text string, chosen func(start, end int) bool) string {
	var out strings.Builder
	copied := 0
	for start, end := nextNumber(name, 0); start < end; start, end = nextNumber(name, end) {
		if chosen(start, end) {
			out.WriteString(name[copied:start])
			out.WriteString(text)
			copied = end
		}
	}
	out.WriteString(name[copied:])
	return out.String()
}

// shape returns what names that differ only in their numbers have in common.
func shape(name string) string {
	return replaceNumbers(name, "#", func(int, int) bool { return true })
}
