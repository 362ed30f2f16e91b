package ort

import (
	"sync/atomic"
	"unsafe"
)

// A call from C into Go costs about as much as a small operator does. So a run that
// is expected to repeat an earlier one brings a script, and the allocator's assembly
// answers from that for as long as the run follows it, step by step. The first
// request that differs goes to the Allocator, which must then call EndScript.
//
// The assembly finds a script by the calling thread, in a small table of slots. A
// run whose slot is taken goes without.

// A Step is an allocation of at most Size bytes at Offset, or with Size 0 the
// release of the one there.
type Step struct{ Size, Offset int64 }

const (
	slotBits = 6
	slotHash = 0x61c8864680b583eb // a thread's slot is the top bits of their product
)

// A slot is one cache line. Only its thread touches anything but thread.
type slot struct {
	thread    atomic.Uintptr // 0 while free
	next, end uintptr        // addresses of Steps
	base      uintptr        // what offsets are added to
	_         [4]uintptr
}

// StartScript has the calling thread's next requests on the session's device
// answered from steps, if it can. The goroutine must stay locked to the thread.
func (c *Call) StartScript(thread, base uintptr, steps []Step) bool {
	s := &c.device.slots[uint64(thread)*slotHash>>(64-slotBits)]
	if len(steps) == 0 || !s.thread.CompareAndSwap(0, thread) {
		return false
	}
	c.slot = s
	c.steps = steps // which also keeps them alive
	s.base = base
	s.next = uintptr(unsafe.Pointer(&steps[0]))
	s.end = s.next + uintptr(len(steps))*unsafe.Sizeof(Step{})
	return true
}

// EndScript returns the steps that were taken. It must be called once after a
// successful StartScript, on the same thread.
func (c *Call) EndScript() []Step {
	left := int((c.slot.end - c.slot.next) / unsafe.Sizeof(Step{}))
	taken := c.steps[:len(c.steps)-left]
	c.slot.thread.Store(0)
	c.slot, c.steps = nil, nil
	return taken
}
