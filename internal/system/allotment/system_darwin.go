package allotment

import (
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/cgroup"
)

func affinity() int { return runtime.NumCPU() }

func machineMemory(*cgroup.Group) int64 {
	total, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return 0
	}
	return int64(total)
}
