package ort

import (
	"runtime"
	"sync"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
)

// An Allocator supplies a session's memory on one device. The runtime calls it on
// any thread.
type Allocator interface {
	// Alloc returns n > 0 bytes aligned to at least 256. Returning 0 makes the
	// load or run that asked fail with an error; the runtime never sees a null.
	Alloc(n int64) uintptr
	Free(addr uintptr)
}

// An allocator is an OrtAllocator followed by what its functions need.
//
// The runtime uses a null result without checking it, and expects a failed
// allocation to throw, which Go cannot do. So c.alloc is a few instructions of
// assembly: unless a script has the answer they call goAlloc, and on null jump to the
// runtime's own allocator with an impossible size. That throws std::bad_alloc with no
// Go frame in the way.
type allocator struct {
	c            cAllocator
	goAlloc      uintptr
	goFree       uintptr
	builtin      uintptr
	builtinAlloc uintptr
	slots        [1 << slotBits]slot

	memoryInfo uintptr
	impl       Allocator
	pinner     runtime.Pinner
}

// The addresses of the assembly functions, or 0 on an architecture that has none.
var allocEntry, freeEntry uintptr

var callbacks = sync.OnceValue(func() cAllocator {
	return cAllocator{
		version: apiVersion,
		alloc: uintptr(dl.Callback(func(a *allocator, n uintptr) uintptr {
			return a.impl.Alloc(int64(min(max(n, 1), 1<<62)))
		})),
		free: uintptr(dl.Callback(func(a *allocator, addr uintptr) {
			if addr != 0 {
				a.impl.Free(addr)
			}
		})),
		info: uintptr(dl.Callback(func(a *allocator) uintptr { return a.memoryInfo })),
	}
})

// wrapAllocator returns a pinned allocator.
func wrapAllocator(impl Allocator, builtin, builtinAlloc uintptr) *allocator {
	a := &allocator{c: callbacks(), impl: impl, builtin: builtin, builtinAlloc: builtinAlloc}
	a.goAlloc, a.goFree = a.c.alloc, a.c.free
	a.c.alloc, a.c.free = allocEntry, freeEntry
	a.pinner.Pin(a)
	return a
}

// newAllocator wraps impl for the device that the runtime calls name ("Cpu" or "Cuda").
// The result must be closed, even after an error.
func (r *Runtime) newAllocator(impl Allocator, name string, index int) (*allocator, error) {
	a := wrapAllocator(impl, r.builtin, (*cAllocator)(dl.Pointer(r.builtin)).alloc)
	err := r.try(fnCreateMemoryInfo, uintptr(unsafe.Pointer(dl.CString(name))), deviceAllocator, uintptr(index),
		memTypeDefault, uintptr(unsafe.Pointer(&a.memoryInfo)))
	return a, err
}

func (r *Runtime) closeAllocator(a *allocator) {
	if a != nil {
		r.release(fnReleaseMemoryInfo, a.memoryInfo)
		a.pinner.Unpin()
	}
}
