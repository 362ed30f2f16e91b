package onnx

import (
	"slices"
	"sync/atomic"

	"github.com/berth/berth/internal/ort"
)

// maxTrace bounds the events kept of a run. Only a model with a loop has more.
const maxTrace = 1 << 16

// A workspace is a block cut into chunks. The zero value has no room.
type workspace struct {
	*block
	chunks layout
}

func (w *workspace) holds(addr uintptr) bool {
	return w.block != nil && addr-w.addr < uintptr(w.size)
}

// A usage is the memory of one run. While the run is going, its heap's lock guards it.
type usage struct {
	// Set before the run.
	run            *run
	thread         uintptr
	space          workspace
	outputOrdinals []int // the allocations that are expected to be outputs

	scripted       bool      // the fields below lag behind, and only the run's own thread may catch up
	freedElsewhere []uintptr // by other threads meanwhile

	count      int // of allocations
	held, peak int64
	trace      []event
	blocks     int      // live ones that it owns
	overflowed bool     // a block was needed that is not an output
	freed      []*block // on a GPU, the blocks that its kernels may still use
	freedBytes int64
	err        error // why the pool gave no block

	stopped atomic.Bool  // the runtime was told to stop, for lack of memory
	wanted  atomic.Int64 // what the run would have held, once that exceeded its allowance
}

// stop ends the run at its next operator.
func (u *usage) stop() {
	u.stopped.Store(true)
	u.run.call.Stop()
}

// stopOverBudget stops a run that wants more than can ever fit.
func (u *usage) stopOverBudget(wanted int64) {
	u.wanted.Store(max(u.wanted.Load(), wanted))
	u.stop()
}

func (u *usage) recordAlloc(size int64) {
	u.held += size
	u.peak = max(u.peak, u.held)
	u.record(event{u.count, size})
	u.count++
}

func (u *usage) recordFree(ordinal int, size int64) {
	u.held -= size
	u.record(event{ordinal: ordinal})
}

func (u *usage) record(e event) {
	if len(u.trace) < maxTrace {
		u.trace = append(u.trace, e)
	}
}

// placeChunk returns 0 if the workspace has no room.
func (u *usage) placeChunk(n int64) (addr uintptr) {
	offset, ok := u.space.chunks.place(u.count, n, u.space.size)
	if !ok {
		return 0
	}
	u.recordAlloc(n)
	return u.space.addr + uintptr(offset)
}

func (u *usage) freeChunk(addr uintptr) {
	c := u.space.chunks.remove(int64(addr - u.space.addr))
	u.recordFree(c.ordinal, c.size)
}

func (u *usage) addBlock(b *block) {
	b.owner, b.ordinal = u, u.count
	u.blocks++
	u.recordAlloc(b.size)
}

func (u *usage) removeBlock(b *block) {
	u.blocks--
	u.recordFree(b.ordinal, b.size)
}

// takeFreedBlock returns a block of exactly n bytes that the run has freed, or nil.
func (u *usage) takeFreedBlock(n int64) *block {
	i := slices.IndexFunc(u.freed, func(b *block) bool { return b.size == n && !b.isOutput })
	if i < 0 {
		return nil
	}
	b := u.freed[i]
	u.freed = slices.Delete(u.freed, i, i+1)
	u.freedBytes -= n
	return b
}

// catchUp ends the script, if there is one, and repeats its steps. It must be called on
// u's thread.
func (u *usage) catchUp() {
	if u.scripted {
		u.repeat(u.endScript())
	}
}

// catchUpAtEnd is catchUp for a run that has ended. If that went as planned, there is
// nothing to learn or to free.
func (u *usage) catchUpAtEnd() {
	if !u.scripted {
		return
	}
	if steps := u.endScript(); !leavesNothing(steps) {
		u.repeat(steps)
	}
}

func (u *usage) endScript() []ort.Step {
	u.scripted = false
	return u.run.call.EndScript()
}

// repeat takes a script's steps again, which places each chunk where the script did.
func (u *usage) repeat(steps []ort.Step) {
	for _, step := range steps {
		if step.Size > 0 {
			u.placeChunk(step.Size)
		} else {
			u.freeChunk(u.space.addr + uintptr(step.Offset))
		}
	}
	for _, addr := range u.freedElsewhere {
		u.freeChunk(addr)
	}
}

func leavesNothing(steps []ort.Step) bool {
	releases := 0
	for _, step := range steps {
		if step.Size == 0 {
			releases++
		}
	}
	return 2*releases == len(steps)
}
