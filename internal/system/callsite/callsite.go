// Package callsite reads the stack recorded for a tensor, to say which of the
// caller's lines made it.
package callsite

import (
	"fmt"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
)

// Frames resolves the result of [runtime.Callers], innermost first. It starts at the
// first frame outside this module's libraries, if there is one.
func Frames(pcs []uintptr) []runtime.Frame {
	var all []runtime.Frame
	frames := runtime.CallersFrames(pcs)
	for more := len(pcs) > 0; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		all = append(all, frame)
	}
	first := slices.IndexFunc(all, func(f runtime.Frame) bool {
		return strings.HasSuffix(f.File, "_test.go") || !isLibrary(f.Function)
	})
	return all[max(first, 0):]
}

// Line returns the first of [Frames] as "train.go:14", or "" for an empty stack.
func Line(pcs []uintptr) string {
	frames := Frames(pcs)
	if len(frames) == 0 {
		return ""
	}
	return fmt.Sprintf("%s:%d", filepath.Base(frames[0].File), frames[0].Line)
}

type marker struct{}

// isLibrary reports whether a function is this module's, or is one through which the
// standard library starts a goroutine or calls back.
func isLibrary(function string) bool {
	module := strings.TrimSuffix(reflect.TypeFor[marker]().PkgPath(), "/internal/system/callsite")
	return slices.ContainsFunc([]string{module + ".", module + "/", "runtime.", "sync."}, func(prefix string) bool {
		return strings.HasPrefix(function, prefix)
	})
}
