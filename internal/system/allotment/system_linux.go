package allotment

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/cgroup"
)

// affinity asks anew, since runtime.NumCPU misses a mask set after the start.
func affinity() int {
	var mask unix.CPUSet
	if unix.SchedGetaffinity(os.Getpid(), &mask) != nil {
		return runtime.NumCPU() // more CPUs than a CPUSet holds
	}
	return mask.Count()
}

func machineMemory(g *cgroup.Group) int64 {
	if total, _, err := g.MachineMemory(); err == nil {
		return total
	}
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return 0
	}
	return int64(info.Totalram) * int64(info.Unit)
}
