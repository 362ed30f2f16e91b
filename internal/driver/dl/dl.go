// Package dl opens C libraries and calls them, without cgo. It is the only
// package that imports purego, so the berth_static tag can leave that out.
//
// Arguments and results are integers and pointers only. Convert a Go pointer in
// the argument list of [Func.Call] itself, as in
// f.Call(uintptr(unsafe.Pointer(&x))): only then does x stay alive and in place
// during the call. C must not keep the pointer afterwards.
package dl

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"sync"
	"unsafe"
)

// ErrStatic is why nothing opens in a binary built with the berth_static tag.
var ErrStatic = errors.New("this is the static, CPU-only build of berth, which cannot load libraries; " +
	"use a build without the berth_static tag")

// A Library is an open C library. It is never closed, since drivers start
// threads that outlive every call.
type Library struct {
	name   string
	handle uintptr
	found  sync.Map // symbol name to Func
}

// A Func is the address of a C function.
type Func uintptr

// An OpenError holds the loader's message.
type OpenError struct {
	Name    string
	Message string
}

func (e *OpenError) Error() string { return e.Message }

// Missing reports whether the library itself was not found, as opposed to being
// unloadable or lacking a library that it needs.
func (e *OpenError) Missing() bool {
	glibc := strings.HasPrefix(e.Message, e.Name+": cannot open shared object file: No such file")
	musl := strings.HasPrefix(e.Message, "Error loading shared library "+e.Name+": No such file")
	dyld := strings.Contains(e.Message, "no such file") && !strings.Contains(e.Message, "Library not loaded") &&
		!strings.Contains(e.Message, "mach-o")
	return glibc || musl || dyld
}

// IsMissing reports whether err says that a library is not installed.
func IsMissing(err error) bool {
	var e *OpenError
	return errors.As(err, &e) && e.Missing()
}

// OpenFirst loads the first of the named libraries that is installed. If none
// is, the error is about the first name.
func OpenFirst(name string, others ...string) (*Library, error) {
	lib, err := Open(name)
	if IsMissing(err) {
		for _, other := range others {
			if lib, err := Open(other); !IsMissing(err) {
				return lib, err
			}
		}
	}
	return lib, err
}

// Has reports whether the library, or one that it needs, has the symbol.
func (l *Library) Has(symbol string) bool {
	_, err := l.Lookup(symbol)
	return err == nil
}

// Name returns the name or path that the library was opened by.
func (l *Library) Name() string { return l.name }

// Lookup returns the function with the given symbol name. Repeating it is cheap.
func (l *Library) Lookup(symbol string) (Func, error) {
	if f, ok := l.found.Load(symbol); ok {
		return f.(Func), nil
	}
	if addr := lookup(l.handle, symbol); addr != 0 {
		l.found.Store(symbol, Func(addr))
		return Func(addr), nil
	}
	return 0, fmt.Errorf("%s has no symbol %s", l.name, symbol)
}

// Pointer turns an address outside the Go heap into a pointer.
func Pointer(addr uintptr) unsafe.Pointer {
	return *(*unsafe.Pointer)(unsafe.Pointer(&addr))
}

// Bytes returns n bytes of memory outside the Go heap, without copying them.
func Bytes(addr uintptr, n int64) []byte {
	if n == 0 {
		return nil
	}
	return unsafe.Slice((*byte)(Pointer(addr)), n)
}

// GoString copies the C string at addr. A null address gives "".
func GoString(addr uintptr) string {
	if addr == 0 {
		return ""
	}
	var n uintptr
	for *(*byte)(Pointer(addr + n)) != 0 {
		n++
	}
	return string(Bytes(addr, int64(n)))
}

// CString returns a NUL-terminated copy of s on the Go heap.
func CString(s string) *byte {
	return &append([]byte(s), 0)[0]
}

// Text returns what C wrote into buf, up to the first NUL.
func Text(buf []byte) string {
	text, _, _ := bytes.Cut(buf, []byte{0})
	return string(text)
}
