package allotment

import (
	"runtime"
	"unsafe"

	"golang.org/x/sys/windows"

	"github.com/berth/berth/internal/system/cgroup"
)

func affinity() int { return runtime.NumCPU() }

func machineMemory(*cgroup.Group) int64 {
	var status struct { // MEMORYSTATUSEX
		length, load uint32
		totalPhys    uint64
		_            [6]uint64
	}
	status.length = uint32(unsafe.Sizeof(status))
	query := windows.NewLazySystemDLL("kernel32.dll").NewProc("GlobalMemoryStatusEx")
	if ok, _, _ := query.Call(uintptr(unsafe.Pointer(&status))); ok == 0 {
		return 0
	}
	return int64(status.totalPhys)
}
