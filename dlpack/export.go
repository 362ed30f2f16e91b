// Package dlpack shares tensors with C and C++ libraries in the same process,
// such as libtorch and TVM, without copying. It speaks DLPack 1.x: every pointer
// here is to a DLManagedTensorVersioned.
//
// Do not build a Go library to load into Python with it: a child that Python
// forks, such as a DataLoader worker, hangs in Go's runtime.
package dlpack

import (
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver/dl"
)

// An export pins its managed tensor, so that C may keep it, until the deleter runs.
type export struct {
	buffer *berth.Buffer
	pinner runtime.Pinner
}

// exports holds each export by the address of its managed tensor.
var exports sync.Map

// deleter is made once, because a process can have few callbacks.
var deleter = sync.OnceValue(func() dl.Func { return dl.Callback(deleteExport) })

func deleteExport(managed uintptr) {
	if v, ok := exports.LoadAndDelete(managed); ok {
		e := v.(*export)
		_ = e.buffer.Release() // a deleter has no way to report, and the memory is gone either way
		e.pinner.Unpin()
	}
}

// Export lends t's memory, on the CPU or a CUDA device, as a DLManagedTensorVersioned.
// The memory stays valid and in place, even after t is freed, until the consumer
// calls the deleter, which it may do on any thread. Work that berth knows of has
// finished when Export returns, and the consumer must finish its own before the deleter.
//
// To dispose of an export that no consumer took, [Import] it and free the result.
func Export(t *berth.Tensor) (unsafe.Pointer, error) {
	if deleter() == 0 {
		return nil, fmt.Errorf("dlpack: %w", dl.ErrStatic)
	}
	buffer, err := t.Borrow()
	if err != nil {
		return nil, fmt.Errorf("dlpack: %w", err)
	}
	shape := t.Shape()
	managed := &managedTensor{
		major:   majorVersion,
		minor:   minorVersion,
		deleter: uintptr(deleter()),
		ndim:    int32(len(shape)),
		dtype:   dataTypes[t.DType()],
	}
	switch d := buffer.Device(); d.Kind() {
	case berth.KindCPU:
		managed.deviceType = deviceCPU
	case berth.KindCUDA:
		managed.deviceType = deviceCUDA
		managed.deviceID = int32(d.Index())
	default:
		_ = buffer.Release() // it was just borrowed
		return nil, fmt.Errorf("dlpack: cannot export from %v; move the tensor to the CPU with Manager.Send", d)
	}
	if buffer.NBytes() > 0 {
		managed.data = buffer.Addr()
	}

	rank := len(shape)
	dims := make([]int64, 2*rank+1) // the shape, then the strides; never empty
	stride := int64(1)
	for i := rank - 1; i >= 0; i-- {
		dims[i] = int64(shape[i])
		dims[rank+i] = stride
		stride *= max(dims[i], 1)
	}
	managed.shape, managed.strides = &dims[0], &dims[rank]
	e := &export{buffer: buffer}
	e.pinner.Pin(managed)
	e.pinner.Pin(&dims[0])
	exports.Store(uintptr(unsafe.Pointer(managed)), e)
	return unsafe.Pointer(managed), nil
}
