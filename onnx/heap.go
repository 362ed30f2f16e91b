package onnx

// The runtime's allocations come in through a heap, and are of two kinds.
//
// A chunk lies in a workspace: one block that a run got from the pool when it was
// admitted. A run whose shapes were seen before needs nothing else, so its callbacks
// never reach the pool. While it follows its plan's script they do not even reach Go,
// and the heap catches up later.
//
// A block is a tensor of its own from the pool. Weights are blocks. So are outputs, which
// outlive their run, and whatever does not fit the workspace, which for a first run is
// everything.
//
// On a GPU the runtime frees memory as soon as the kernels that use it are queued,
// counting on the order of its stream. So a block that a run has freed stays with that
// run, which may use it again. It returns to the pool when the run has finished, or
// earlier, after a wait for the device, if the run is short of room.

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/ort"
)

// small is the size up to which getting memory takes a noticeable part of a run.
const small = 16 << 10

// A heap serves one model's allocations on one device.
type heap struct {
	handle *berth.Handle
	onGPU  bool

	workspaceName, intermediate string // the names of those blocks

	// standby is a small workspace that stays with the model, while no run has it.
	standby atomic.Pointer[block]

	mu        sync.Mutex
	allocator berth.Allocator // for blocks outside any run; it never waits
	name      string          // of those blocks
	blocks    map[uintptr]*block
	runs      []*usage
	orphans   []workspace // of ended runs, in which an operator keeps a chunk
	deferred  []*block    // on a GPU, freed outside any run
	err       error       // why the pool gave no block outside any run
}

// newHeap returns a heap that takes the model's weights from an overdraft allocator.
func newHeap(h *berth.Handle, model string, weights berth.Allocator) *heap {
	return &heap{
		handle:        h,
		onGPU:         h.Device().Kind() != berth.KindCPU,
		workspaceName: model + ": workspace",
		intermediate:  model + ": intermediate",
		allocator:     weights,
		name:          model + ": weights",
		blocks:        map[uintptr]*block{},
	}
}

// endLoad tells the heap that later blocks are not weights.
func (h *heap) endLoad() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.allocator = h.handle.Overdraft()
	h.name = h.intermediate
}

// addStandby gives the heap its standby workspace, while the model loads.
func (h *heap) addStandby() error {
	b, err := h.newWorkspace(h.allocator, small)
	if err != nil {
		return err
	}
	b.isStandby = true
	h.standby.Store(b)
	return nil
}

// newWorkspace returns a block of at least n bytes.
func (h *heap) newWorkspace(a berth.Allocator, n int64) (*block, error) {
	if n <= small {
		if b := h.standby.Swap(nil); b != nil {
			return b, nil
		}
	}
	return newBlock(a, h.workspaceName, berth.Uint8, int(n))
}

// currentRunLocked returns the run that is allocating, caught up. A run works on its
// caller's thread, and the runtime's helper threads can be told apart only while one run
// is going.
func (h *heap) currentRunLocked() *usage {
	if len(h.runs) == 1 && !h.runs[0].scripted {
		return h.runs[0]
	}
	thread := ort.Thread()
	for _, u := range h.runs {
		if u.thread == thread {
			u.catchUp()
			return u
		}
	}
	return nil
}

// Alloc implements [ort.Allocator].
func (h *heap) Alloc(n int64) uintptr {
	n = roundUp(n)
	h.mu.Lock()
	defer h.mu.Unlock()
	u := h.currentRunLocked()
	if u == nil {
		b, err := newBlock(h.allocator, h.name, berth.Uint8, int(n))
		if err != nil {
			h.err = err
			return 0
		}
		h.blocks[b.addr] = b
		return b.addr
	}

	if u.held+n > u.run.ticket.allowance {
		u.stopOverBudget(u.held + n)
	}
	isOutput := slices.Contains(u.outputOrdinals, u.count)
	if u.space.block != nil && !isOutput {
		if addr := u.placeChunk(n); addr != 0 {
			return addr
		}
	}
	b := u.takeFreedBlock(n)
	if b == nil {
		var err error
		if b, err = h.newBlockUnlocking(u, n); err != nil {
			u.err = err
			return 0
		}
	}
	h.blocks[b.addr] = b
	u.addBlock(b)
	u.overflowed = u.overflowed || !isOutput
	return b.addr
}

// newBlockUnlocking lets go of h.mu meanwhile, since the run may wait for the model's
// other runs to free their memory.
func (h *heap) newBlockUnlocking(u *usage, n int64) (*block, error) {
	hoards := u.freedBytes > max(u.peak, maxFreedBytes)
	h.mu.Unlock()
	defer h.mu.Lock()
	if hoards {
		if err := h.returnFreedBlocks(u); err != nil {
			return nil, err
		}
	}
	return u.run.newBlock(n)
}

// maxFreedBytes is how much a run on a GPU may keep in freed blocks, unless its peak is
// more, before it waits for the device although there is room.
const maxFreedBytes = 256 << 20

func (h *heap) heldBy(u *usage) int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return u.held
}

func (h *heap) hasFreedBlocks(u *usage) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(u.freed) > 0
}

// returnFreedBlocks waits for the kernels that u has queued, and gives the pool the blocks
// that it has freed.
func (h *heap) returnFreedBlocks(u *usage) error {
	h.mu.Lock()
	freed := u.freed
	u.freed, u.freedBytes = nil, 0
	h.mu.Unlock()
	err := h.handle.Synchronize() // if it fails, the device runs nothing any more
	for _, b := range freed {
		b.free()
	}
	return err
}

// Free implements [ort.Allocator].
func (h *heap) Free(addr uintptr) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, u := range h.runs {
		if !u.space.holds(addr) {
			continue
		}
		if u.scripted && h.currentRunLocked() != u {
			u.freedElsewhere = append(u.freedElsewhere, addr)
		} else {
			u.freeChunk(addr)
		}
		return
	}
	b := h.blocks[addr]
	if b == nil {
		h.freeOrphanLocked(addr)
		return
	}
	delete(h.blocks, addr)
	if b.owner != nil {
		b.owner.removeBlock(b)
	}
	h.retireLocked(b, b.owner)
}

func (h *heap) freeOrphanLocked(addr uintptr) {
	i := slices.IndexFunc(h.orphans, func(w workspace) bool { return w.holds(addr) })
	if i < 0 {
		return
	}
	w := &h.orphans[i]
	w.chunks.remove(int64(addr - w.addr))
	if len(w.chunks) == 0 {
		h.retireLocked(w.block, nil)
		h.orphans = slices.Delete(h.orphans, i, i+1)
	}
}

// retireLocked frees b, or has it freed once no kernel can be using it.
func (h *heap) retireLocked(b *block, owner *usage) {
	if !h.onGPU {
		b.free()
		return
	}
	if owner == nil {
		owner = h.currentRunLocked()
	}
	if owner == nil {
		h.deferred = append(h.deferred, b)
		return
	}
	owner.freed = append(owner.freed, b)
	owner.freedBytes += b.size
}

// begin sends the calling thread's allocations to u, and through script at first.
func (h *heap) begin(u *usage, script []ort.Step) {
	u.thread = ort.Thread()
	u.scripted = u.space.block != nil && u.run.call.StartScript(u.thread, u.space.addr, script)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.runs = append(h.runs, u)
}

// end frees u's memory. The device must have finished the run's work.
func (h *heap) end(u *usage) {
	h.mu.Lock()
	u.catchUpAtEnd()
	i := slices.Index(h.runs, u)
	h.runs = slices.Delete(h.runs, i, i+1)
	if u.blocks > 0 { // an operator keeps something for later runs
		for _, b := range h.blocks {
			if b.owner == u {
				b.owner = nil
			}
		}
	}
	if len(u.space.chunks) > 0 {
		h.orphans = append(h.orphans, u.space)
		u.space = workspace{}
	}
	h.mu.Unlock()

	if b := u.space.block; b != nil && b.isStandby {
		h.standby.Store(b)
	} else if b != nil {
		b.free()
	}
	u.space.block = nil
	for _, b := range u.freed {
		b.free()
	}
	u.freed = nil
}

// claimOutput returns the block at addr if u allocated it and no other output has it.
// Otherwise it says whether the address is in u's workspace.
func (h *heap) claimOutput(u *usage, addr uintptr) (b *block, inWorkspace bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	b = h.blocks[addr]
	if b == nil || b.owner != u || b.isOutput {
		return nil, u.space.holds(addr)
	}
	b.isOutput = true
	return b, false
}

// freeIdle frees the deferred blocks and the standby. No run may be in progress.
func (h *heap) freeIdle() (err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.deferred) > 0 {
		err = h.handle.Synchronize()
	}
	for _, b := range h.deferred {
		b.free()
	}
	h.deferred = nil
	if b := h.standby.Swap(nil); b != nil {
		b.free()
	}
	return err
}

func (h *heap) bytesInBlocks() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	var total int64
	for _, b := range h.blocks {
		total += b.size
	}
	return total
}

func (h *heap) failure() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.err
}
