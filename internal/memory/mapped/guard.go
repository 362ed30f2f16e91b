package mapped

import (
	"errors"
	"runtime/debug"
)

// errUnreadable is for a fault that the Checker cannot explain.
var errUnreadable = errors.New("a page of a mapped file cannot be read: the file was cut, or its disk failed; load it again")

// Contains reports whether addr lies in a mapped file.
func Contains(addr uintptr) bool { return find(addr) != nil }

// Check reports whether the n bytes at addr can be touched now. It returns nil for
// memory that is not a mapped file.
func Check(addr uintptr, n int64) error {
	return Guard(addr, n, func() error { return nil })
}

// Guard calls touch, which uses the n bytes at addr. If they are a mapped file that
// is damaged or has changed, before or during the call, Guard returns an error that
// says so. A fault on touch's own goroutine ends it as a panic would, so touch must
// release what it holds with defer.
func Guard(addr uintptr, n int64, touch func() error) (err error) {
	m := find(addr)
	if m == nil {
		return touch()
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if reason := recover(); reason != nil {
			err = explainFault(reason)
		}
	}()
	if err := m.check(addr, n); err != nil {
		return err
	}
	touchErr := touch()
	if err := m.check(addr, 0); err != nil {
		return err
	}
	return touchErr
}

// explainFault returns the error for a fault in a mapped file. Any other panic goes on.
func explainFault(reason any) error {
	fault, ok := reason.(interface{ Addr() uintptr })
	if !ok {
		panic(reason)
	}
	m := find(fault.Addr())
	if m == nil {
		panic(reason)
	}
	if err := m.check(fault.Addr(), 0); err != nil {
		return err
	}
	return errUnreadable
}
