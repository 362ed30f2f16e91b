package dlpack

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver/dl"
	"github.com/berth/berth/internal/text"
)

// maxRank is numpy's and PyTorch's.
const maxRank = 64

// imports holds the addresses of the managed tensors that berth now owns.
var imports sync.Map

// Import takes over a DLManagedTensorVersioned as a tensor that the caller owns.
// The deleter runs exactly once, when the tensor and its views are freed and no
// borrow remains, on whichever goroutine does that. The memory is never moved, and
// the producer's queued work on it must have finished.
//
// The tensor must be writable, dense and row-major, on the CPU or a CUDA device of m.
// After an error the caller still owns managed, and the deleter has not run.
func Import(m *berth.Manager, managed unsafe.Pointer) (*berth.Tensor, error) {
	if m == nil || managed == nil {
		return nil, errors.New("dlpack: Import needs a Manager and a managed tensor, and one is nil")
	}
	if _, owned := imports.LoadOrStore(uintptr(managed), nil); owned {
		return nil, errors.New("dlpack: this managed tensor was already imported; use the tensor from that call")
	}
	t, err := (*managedTensor)(managed).wrap(m)
	if err != nil {
		imports.Delete(uintptr(managed))
		return nil, fmt.Errorf("dlpack: %w", err)
	}
	return t, nil
}

func (mt *managedTensor) wrap(m *berth.Manager) (*berth.Tensor, error) {
	if mt.major != majorVersion {
		return nil, fmt.Errorf("the version reads %d.%d, not 1.x; give a DLManagedTensorVersioned, not the older DLManagedTensor",
			mt.major, mt.minor)
	}
	if mt.flags&flagReadOnly != 0 {
		return nil, errors.New("the tensor is read-only, and berth's tensors are writable; export a copy")
	}
	i := slices.Index(dataTypes[:], mt.dtype)
	if i <= 0 {
		return nil, fmt.Errorf("%w: berth has no type of code %d with %d bits and %d lanes",
			berth.ErrDType, mt.dtype.code, mt.dtype.bits, mt.dtype.lanes)
	}
	dt := berth.DType(i)
	shape, err := mt.denseShape()
	if err != nil {
		return nil, err
	}
	h, err := mt.handle(m)
	if err != nil {
		return nil, err
	}
	addr := mt.data
	if addr != 0 {
		addr += uintptr(mt.byteOffset)
	}
	return h.UnsafeWrap(addr, mt.delete, dt, shape...)
}

func (mt *managedTensor) delete() {
	// The producer may use the address again as soon as its deleter has run.
	imports.Delete(uintptr(unsafe.Pointer(mt)))
	if mt.deleter != 0 {
		dl.Func(mt.deleter).Call(uintptr(unsafe.Pointer(mt)))
	}
}

func (mt *managedTensor) handle(m *berth.Manager) (*berth.Handle, error) {
	switch mt.deviceType {
	case deviceCPU, deviceCUDAHost:
		return m.Handle(berth.CPU())
	case deviceCUDA, deviceCUDAManaged:
		d, err := berth.ParseDevice(fmt.Sprintf("cuda:%d", mt.deviceID))
		if err != nil {
			return nil, err
		}
		return m.Handle(d)
	}
	return nil, fmt.Errorf("%w: device type %d is neither the CPU nor CUDA; move the tensor to one of those",
		berth.ErrUnavailable, mt.deviceType)
}

func (mt *managedTensor) denseShape() ([]int, error) {
	if mt.ndim < 0 || mt.ndim > maxRank || (mt.ndim > 0 && mt.shape == nil) {
		return nil, fmt.Errorf("%w: the rank is %d, which must be 0 to %d and come with a shape", berth.ErrShape, mt.ndim, maxRank)
	}
	shape := ints(mt.shape, mt.ndim)
	if mt.strides == nil || slices.Contains(shape, 0) {
		return shape, nil
	}
	strides := ints(mt.strides, mt.ndim)
	dense := 1
	for i := len(shape) - 1; i >= 0; i-- {
		if shape[i] > 1 && strides[i] != dense { // a dimension of one may have any stride
			return nil, fmt.Errorf("%w: shape %s with strides %s is not dense and row-major; make the tensor contiguous first",
				berth.ErrShape, text.Shape(shape), text.Shape(strides))
		}
		dense *= shape[i]
	}
	return shape, nil
}

func ints(p *int64, n int32) []int {
	list := make([]int, n)
	for i, v := range unsafe.Slice(p, n) {
		list[i] = int(v)
	}
	return list
}
