package allotment

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Env is an environment in the form of [os.Environ].
type Env []string

// Lookup returns a variable's value and whether it is set at all. The last of
// several entries counts, as with os/exec.
func (e Env) Lookup(name string) (string, bool) {
	for _, entry := range slices.Backward(e) {
		if rest, ok := strings.CutPrefix(entry, name); ok && strings.HasPrefix(rest, "=") {
			return rest[1:], true
		}
	}
	return "", false
}

// Get returns a variable's value without surrounding space. An empty variable
// is as good as unset.
func (e Env) Get(name string) string {
	value, _ := e.Lookup(name)
	return strings.TrimSpace(value)
}

// With returns a copy of e in which each NAME=value replaces any earlier value. No name that it
// sets appears twice, so the result suits exec.
func (e Env) With(assignments ...string) Env {
	for _, assignment := range assignments {
		name, _, _ := strings.Cut(assignment, "=")
		e = append(e.without(name), assignment)
	}
	return e
}

// without returns a copy of e that lacks a variable.
func (e Env) without(name string) Env {
	prefix := name + "="
	return slices.DeleteFunc(slices.Clone(e), func(entry string) bool { return strings.HasPrefix(entry, prefix) })
}

// maxCount bounds counts of CPUs, tasks and the like, so that they fit any int.
const maxCount = math.MaxInt32

// A reader reads variables and collects warnings about them.
type reader struct {
	env      Env
	warnings []string
}

// ignore warns that a variable is not believed, and why.
func (r *reader) ignore(name, why string, args ...any) {
	w := "ignored " + name + ": "
	if value := r.env.Get(name); value == "" {
		w = name + " is not set: "
	} else if len(value) <= 60 {
		w = fmt.Sprintf("ignored %s=%q: ", name, value)
	}
	r.warnf("%s%s", w, fmt.Sprintf(why, args...))
}

// warnf adds a warning, once.
func (r *reader) warnf(format string, args ...any) {
	if w := fmt.Sprintf(format, args...); !slices.Contains(r.warnings, w) {
		r.warnings = append(r.warnings, w)
	}
}

// number returns a variable that is a whole number from least to most. Any
// other value draws a warning.
func (r *reader) number(name string, least, most int64) (int64, bool) {
	value := r.env.Get(name)
	if value == "" {
		return 0, false
	}
	n, err := strconv.ParseInt(value, 10, 64)
	if err != nil || n < least || n > most {
		if most >= maxCount && n <= most { // n is the largest int64 after an overflow
			r.ignore(name, "want a whole number, %d or more", least)
		} else {
			r.ignore(name, "want a whole number from %d to %d", least, most)
		}
		return 0, false
	}
	return n, true
}

// count returns a variable that is a positive number, or 0.
func (r *reader) count(name string) int {
	n, _ := r.number(name, 1, maxCount)
	return int(n)
}

// index returns a variable that is a number from 0 to below size.
func (r *reader) index(name string, size int) (int, bool) {
	n, ok := r.number(name, 0, int64(size)-1)
	return int(n), ok
}

// require warns about each of the variables that is not set.
func (r *reader) require(why string, names ...string) {
	for _, name := range names {
		if r.env.Get(name) == "" {
			r.ignore(name, "%s", why)
		}
	}
}
