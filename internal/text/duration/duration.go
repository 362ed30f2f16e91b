// Package duration reads lengths of time as people type them: as Go, timeout(1), systemd and
// SLURM each write them, and in words.
package duration

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	day       = 24 * time.Hour
	longest   = 100 * 365 * day
	maxLength = 64 // of a typed duration
	forms     = `90s, 30min, "2 hours", 2:30:00 or 1-00:00:00`
)

// units gives each unit's spellings.
var units = map[time.Duration]string{
	time.Nanosecond:  "ns",
	time.Microsecond: "us µs μs",
	time.Millisecond: "ms msec msecs millisecond milliseconds",
	time.Second:      "s sec secs second seconds",
	time.Minute:      "m min mins minute minutes",
	time.Hour:        "h hr hrs hour hours",
	day:              "d day days",
	7 * day:          "w wk wks week weeks",
}

// The patterns are compiled when they are used, so that a command with no such flag starts sooner.
const (
	number     = `(\d+\.?\d*|\.\d+)`
	bareNumber = `^` + number + `$`
	firstTerm  = `^` + number + `\s*(\pL+)(?:,?\s+and\s+|,\s+|\s*)`
	twoFields  = `^(\d+):(\d\d)$`
	// The groups of both are days, hours, minutes and seconds.
	clock         = `^()(\d+):([0-5]?\d):([0-5]?\d(?:\.\d+)?)$`
	clockWithDays = `^(\d+)-(\d\d?)(?::([0-5]?\d)(?::([0-5]?\d))?)?$`
)

// Parse reads a duration such as "90s", "1h30m", "2 hours", "2:30:00" or "1-00:00:00". A bare
// number is seconds. The result is never negative.
func Parse(s string) (time.Duration, error) {
	if len(s) > maxLength {
		return 0, fmt.Errorf("a time has at most %d characters; write it as %s", maxLength, forms)
	}
	typed := strings.ToLower(strings.Join(strings.Fields(s), " "))
	if strings.HasPrefix(typed, "-") {
		return 0, fmt.Errorf("a time cannot be negative; write it as %s", forms)
	}
	if m := match(twoFields, typed); m != nil {
		// SLURM reads minutes and seconds, and LSF and most people hours and minutes.
		return 0, fmt.Errorf("%q could be hours and minutes, or minutes and seconds; write %[2]sh%[3]sm or %[2]sm%[3]ss", s, m[1], m[2])
	}
	nanoseconds, ok := read(strings.TrimPrefix(typed, "+"))
	if !ok {
		return 0, fmt.Errorf("want a time such as %s", forms)
	}
	if nanoseconds > float64(longest) {
		return 0, fmt.Errorf("%q is too long; the most is 100 years", s)
	}
	return time.Duration(math.Round(nanoseconds)), nil
}

func match(pattern, s string) []string { return regexp.MustCompile(pattern).FindStringSubmatch(s) }

func read(typed string) (nanoseconds float64, ok bool) {
	if match(bareNumber, typed) != nil {
		return times(typed, time.Second), true
	}
	for _, form := range []string{clock, clockWithDays} {
		if m := match(form, typed); m != nil {
			return times(m[1], day) + times(m[2], time.Hour) + times(m[3], time.Minute) + times(m[4], time.Second), true
		}
	}
	return sumOfTerms(typed)
}

// sumOfTerms reads one or more numbers that each have a unit.
func sumOfTerms(typed string) (nanoseconds float64, ok bool) {
	for {
		m := match(firstTerm, typed)
		if m == nil {
			return 0, false
		}
		unit, known := unitNamed(m[2])
		if !known {
			return 0, false
		}
		nanoseconds += times(m[1], unit)
		typed = typed[len(m[0]):]
		if typed == "" {
			return nanoseconds, true
		}
	}
}

func unitNamed(name string) (time.Duration, bool) {
	for unit, spellings := range units {
		for spelling := range strings.FieldsSeq(spellings) {
			if spelling == name {
				return unit, true
			}
		}
	}
	return 0, false
}

// times multiplies a unit by digits that a pattern above has matched. No digits count as zero.
func times(digits string, unit time.Duration) float64 {
	n, _ := strconv.ParseFloat(digits, 64)
	return n * float64(unit)
}
