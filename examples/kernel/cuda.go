//go:build !berth_static

package main

import (
	"fmt"
	"runtime"
	"unsafe"

	"github.com/ebitengine/purego"
)

// cuda is as much of the driver API as one launch needs. berth allocates in each
// device's primary context, so that is the one to use.
type cuda struct {
	lib                     uintptr
	device                  int32
	context, stream, module uintptr
}

func openCUDA(driver string, index int) (*cuda, error) {
	lib, err := purego.Dlopen(driver, purego.RTLD_NOW)
	if err != nil {
		return nil, err
	}
	cu := &cuda{lib: lib}
	if err := cu.call("cuInit", 0); err != nil {
		return nil, err
	}
	if err := cu.call("cuDeviceGet", uintptr(unsafe.Pointer(&cu.device)), uintptr(index)); err != nil {
		return nil, err
	}
	if err := cu.call("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&cu.context)), uintptr(cu.device)); err != nil {
		return nil, err
	}
	const nonBlocking = 1
	if err = cu.call("cuCtxSetCurrent", cu.context); err == nil {
		err = cu.call("cuStreamCreate", uintptr(unsafe.Pointer(&cu.stream)), nonBlocking)
	}
	if err != nil {
		cu.close()
		return nil, err
	}
	return cu, nil
}

// load has the driver compile PTX for this GPU, and returns the named kernel.
func (cu *cuda) load(ptx, name string) (kernel uintptr, err error) {
	if err := cu.call("cuModuleLoadData", uintptr(unsafe.Pointer(&cu.module)), uintptr(cString(ptx))); err != nil {
		return 0, err
	}
	err = cu.call("cuModuleGetFunction", uintptr(unsafe.Pointer(&kernel)), cu.module, uintptr(cString(name)))
	return kernel, err
}

// launch queues the kernel with at least n threads. Each of args points to an argument.
func (cu *cuda) launch(kernel uintptr, n uint32, args ...unsafe.Pointer) error {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	for _, arg := range args {
		pinner.Pin(arg)
	}
	const width = 256
	blocks := (uintptr(n) + width - 1) / width

	var launch func(f uintptr, gridX, gridY, gridZ, blockX, blockY, blockZ, shared uint32,
		stream uintptr, args, extra *unsafe.Pointer) int32
	purego.RegisterLibFunc(&launch, cu.lib, "cuLaunchKernel")
	return check("cuLaunchKernel", launch(kernel, uint32(blocks), 1, 1, width, 1, 1, 0, cu.stream, &args[0], nil))
}

// close undoes openCUDA and load. Errors are of no use by now.
func (cu *cuda) close() {
	if cu.stream != 0 {
		_ = cu.call("cuStreamSynchronize", cu.stream)
		_ = cu.call("cuStreamDestroy_v2", cu.stream)
	}
	if cu.module != 0 {
		_ = cu.call("cuModuleUnload", cu.module)
	}
	_ = cu.call("cuCtxSetCurrent", 0)
	_ = cu.call("cuDevicePrimaryCtxRelease_v2", uintptr(cu.device))
}

// call calls a driver function. The directive keeps pointer arguments in place.
//
//go:uintptrescapes
func (cu *cuda) call(name string, args ...uintptr) error {
	f, err := purego.Dlsym(cu.lib, name)
	if err != nil {
		return err
	}
	result, _, _ := purego.SyscallN(f, args...)
	return check(name, int32(result))
}

func check(name string, result int32) error {
	if result != 0 {
		return fmt.Errorf("%s failed with CUDA error %d", name, result)
	}
	return nil
}

func cString(s string) unsafe.Pointer { return unsafe.Pointer(&append([]byte(s), 0)[0]) }
