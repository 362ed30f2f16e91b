// Package cuda is the back end for NVIDIA cards: the driver API for memory, and
// NVML for all that can be known without a context.
//
// Finding the devices:
//
//	discover.go    joins NVML's cards with CUDA's answer
//	answer.go      starts CUDA and asks it
//	probe.go       does that in a child process
//	remember.go    keeps a good answer for later processes
//	diagnose.go    tells a machine without a GPU from a broken one
//	view.go        reads CUDA_VISIBLE_DEVICES
//
// Using one: device.go, primary.go and context.go, then one file for each capability.
//
// Symbols are spelled as the library exports them. The names in NVIDIA's manual
// are macros, and looking one up finds an obsolete function with 32-bit sizes.
package cuda

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/dl"
)

// A library is libcuda.
type library struct{ *dl.Library }

func openLibrary() (library, error) {
	// Never the bare .so: that is the toolkit's stub, and WSL lacks it.
	lib, err := dl.OpenFirst("libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1")
	return library{lib}, err
}

func (l library) simulated() bool { return l.Has("sim_boot") }

// call returns nil or a *callError.
//
//go:uintptrescapes
func (l library) call(symbol string, args ...uintptr) error {
	f, err := l.Lookup(symbol)
	if err != nil {
		return &callError{symbol, notFound, "not in this NVIDIA driver, which is too old"}
	}
	switch s := status(f.Call(args...)); s {
	case success:
		return nil
	case notReady:
		return &callError{symbol, s, "CUDA_ERROR_NOT_READY"} // a poll hears this often
	default:
		return &callError{symbol, s, l.name(s)}
	}
}

func (l library) name(s status) string {
	var name uintptr
	f, err := l.Lookup("cuGetErrorName")
	if err != nil || status(f.Call(uintptr(s), uintptr(unsafe.Pointer(&name)))) != success {
		return s.Error()
	}
	return dl.GoString(name)
}

// attribute returns one of the numbers that describe a CUdevice.
func (l library) attribute(handle, which uintptr) (int64, error) {
	var value int32
	err := l.call("cuDeviceGetAttribute", uintptr(unsafe.Pointer(&value)), which, handle)
	return int64(value), err
}

// A callError is a failed call. In errors.Is it matches its status.
type callError struct {
	symbol string
	status status
	name   string
}

func (e *callError) Error() string {
	text := e.symbol + ": " + e.name
	if advice := e.status.advice(); advice != "" {
		text += " (" + advice + ")"
	}
	return text
}

func (e *callError) Unwrap() error { return e.status }

func (s status) Error() string { return fmt.Sprintf("CUDA error %d", int32(s)) }

// Is matches the statuses on which the layers above the driver act.
func (s status) Is(target error) bool {
	switch s {
	case outOfMemory:
		return target == driver.ErrOutOfMemory
	case notSupported, notPermitted:
		return target == errors.ErrUnsupported
	}
	return false
}

// advice says what a user can do about s.
func (s status) advice() string {
	switch s {
	case stubLibrary:
		return "this libcuda.so.1 is the toolkit's stub; take its stubs folder out of LD_LIBRARY_PATH"
	case deviceUnavailable:
		return "the card is in exclusive or prohibited compute mode; wait for its user, or see nvidia-smi -q -d COMPUTE"
	case eccUncorrectable:
		return "the card's memory is faulty; restart the process and see nvidia-smi -q -d ECC"
	case illegalAddress, launchFailed:
		return "earlier work on the card crashed; CUDA stays unusable until the process restarts"
	case systemNotReady:
		return "a system service is not running; on NVSwitch machines start nvidia-fabricmanager"
	case systemDriverMismatch:
		return "libcuda and the kernel module have different versions; reboot after a driver upgrade"
	case compatNotSupported:
		return "this card cannot use the cuda-compat libraries; take them out of the library path or upgrade the driver"
	case unknownError:
		return "see dmesg; after a suspend, reloading the nvidia_uvm module usually helps"
	}
	return ""
}
