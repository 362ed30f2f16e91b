//go:build !linux && !darwin && !windows

package allotment

import (
	"runtime"

	"github.com/berth/berth/internal/system/cgroup"
)

func affinity() int { return runtime.NumCPU() }

func machineMemory(*cgroup.Group) int64 { return 0 }
