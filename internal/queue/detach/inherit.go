package detach

import (
	"encoding/json"
	"syscall"

	"golang.org/x/sys/unix"
)

// inheritance is what a process passes to its children besides its environment and folder.
type inheritance struct {
	Umask  int                    `json:"umask"`
	Nice   int                    `json:"nice"`
	CPUs   []int                  `json:"cpus,omitempty"`
	Limits map[int]syscall.Rlimit `json:"limits"`
}

var limits = []int{
	unix.RLIMIT_AS, unix.RLIMIT_CORE, unix.RLIMIT_CPU, unix.RLIMIT_DATA, unix.RLIMIT_FSIZE,
	unix.RLIMIT_MEMLOCK, unix.RLIMIT_NOFILE, unix.RLIMIT_NPROC, unix.RLIMIT_STACK,
}

// Settings returns this process's umask, niceness, CPUs and limits, for [Inherit].
func Settings() string {
	in := inheritance{Umask: unix.Umask(0o077), Nice: niceness(), CPUs: affinity(), Limits: map[int]syscall.Rlimit{}}
	unix.Umask(in.Umask)
	for _, resource := range limits {
		var limit syscall.Rlimit
		if syscall.Getrlimit(resource, &limit) == nil {
			in.Limits[resource] = limit
		}
	}
	// Go's runtime raises its own limit on files to one under the most allowed.
	if files := in.Limits[unix.RLIMIT_NOFILE]; files.Cur+1 == files.Max {
		in.Limits[unix.RLIMIT_NOFILE] = syscall.Rlimit{Cur: files.Max, Max: files.Max}
	}
	settings, _ := json.Marshal(in)
	return string(settings)
}

// Inherit takes on settings, as far as the kernel lets a process that was not started with
// them. Some belong to a thread, so the caller must be locked to the one that will fork.
func Inherit(settings string) {
	var in inheritance
	if json.Unmarshal([]byte(settings), &in) != nil {
		return
	}
	unix.Umask(in.Umask)
	_ = unix.Setpriority(unix.PRIO_PROCESS, 0, in.Nice)
	setAffinity(in.CPUs)
	for resource, limit := range in.Limits {
		var now syscall.Rlimit
		if syscall.Setrlimit(resource, &limit) != nil && syscall.Getrlimit(resource, &now) == nil {
			_ = syscall.Setrlimit(resource, &syscall.Rlimit{Cur: min(limit.Cur, now.Max), Max: now.Max})
		}
	}
}
