//go:build !berth_static

// Command kernel runs a CUDA kernel of your own on a berth tensor, on a stream of
// your own. It needs an NVIDIA GPU and its driver, but no toolkit and no cgo.
//
//	go run ./examples/kernel
package main

import (
	_ "embed"
	"fmt"
	"log"
	"runtime"
	"unsafe"

	"github.com/berth/berth"
)

//go:embed scale.ptx
var ptx string

func main() {
	log.SetFlags(0)
	result, err := scale(berth.Default(), "libcuda.so.1", []float32{1, 2, 3, 4}, 2.5)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result)
}

// scale multiplies values by factor on a GPU.
func scale(m *berth.Manager, driver string, values []float32, factor float32) ([]float32, error) {
	device, err := m.Ensure("cuda")
	if err != nil {
		return nil, err
	}
	h, err := m.Handle(device)
	if err != nil {
		return nil, err
	}

	// CUDA's current context belongs to the thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cu, err := openCUDA(driver, device.Index())
	if err != nil {
		return nil, err
	}
	defer cu.close()
	kernel, err := cu.load(ptx, "scale")
	if err != nil {
		return nil, err
	}

	s := berth.NewScope(h)
	defer s.Close()
	x, err := berth.FromSlice(s, values, len(values))
	if err != nil {
		return nil, err
	}

	// The borrow fixes the address. Because it names the stream, it can be released
	// while the kernel is still queued: berth then waits for the stream before it
	// reads, moves or reuses the memory.
	buffer, err := x.BorrowOn(berth.Stream(cu.stream))
	if err != nil {
		return nil, err
	}
	addr := buffer.Addr()
	n := uint32(len(values))
	launchErr := cu.launch(kernel, n, unsafe.Pointer(&addr), unsafe.Pointer(&factor), unsafe.Pointer(&n))
	if err := buffer.Release(); err != nil {
		return nil, err
	}
	if launchErr != nil {
		return nil, launchErr
	}
	return berth.Values[float32](x)
}
