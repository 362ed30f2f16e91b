package onnx

import "github.com/berth/berth"

// alignment is the pool's, so that chunks and blocks count alike.
const alignment = 512

func roundUp(n int64) int64 { return (n + alignment - 1) &^ (alignment - 1) }

// A block is a tensor that is borrowed for as long as it lives.
type block struct {
	tensor *berth.Tensor
	buffer *berth.Buffer
	addr   uintptr
	size   int64

	owner     *usage // the run in progress that asked for it, if any
	ordinal   int    // which of that run's allocations it is
	isOutput  bool   // an output is a view of it
	isStandby bool
}

func newBlock(a berth.Allocator, name string, dt berth.DType, shape ...int) (*block, error) {
	t, err := a.Empty(dt, shape...)
	if err != nil {
		return nil, err
	}
	t.SetName(name)
	buffer, err := t.Borrow()
	if err != nil {
		freeTensor(t)
		return nil, err
	}
	return &block{tensor: t, buffer: buffer, addr: buffer.Addr(), size: int64(t.NBytes())}, nil
}

// newBlockLeaving makes a block of n bytes, in such a way that one of proof bytes still fits.
func newBlockLeaving(a berth.Allocator, name string, n, proof int64) (*block, error) {
	if proof > 0 {
		t, err := a.Empty(berth.Uint8, int(proof))
		if err != nil {
			return nil, err
		}
		defer freeTensor(t)
	}
	return newBlock(a, name, berth.Uint8, int(n))
}

func (b *block) free() {
	_ = b.buffer.Release() // see freeTensor
	freeTensor(b.tensor)
}

// freeTensor frees a tensor of ours. That fails only if its Manager or its scope was
// closed, which leaves nothing to do.
func freeTensor(t *berth.Tensor) { _ = t.Free() }
