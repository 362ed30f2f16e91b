package proc

import (
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Process states, from sys/proc.h.
const (
	stateStopped = 4
	stateZombie  = 5
)

func namespace() uint64 { return 1 }

func translate(ID) int { return 0 }

func childLister() func(pid int) []int { return childrenByScan() }

// OnHost is true: macOS has one set of pids.
func OnHost() bool { return true }

func lookup(pid int) (*unix.KinfoProc, bool) {
	k, err := unix.SysctlKinfoProc("kern.proc.pid", pid)
	return k, pid > 0 && err == nil && int(k.Proc.P_pid) == pid
}

// Stat returns the state of a process.
func Stat(pid int) (Info, bool) {
	k, ok := lookup(pid)
	if !ok {
		return Info{}, false
	}
	return Info{
		PID:     pid,
		Parent:  int(k.Eproc.Ppid),
		Start:   uint64(k.Proc.P_starttime.Nano()),
		Name:    unix.ByteSliceToString(k.Proc.P_comm[:]),
		Stopped: k.Proc.P_stat == stateStopped,
		Zombie:  k.Proc.P_stat == stateZombie,
	}, true
}

// startUnit is the unit of a start time.
const startUnit = time.Nanosecond

// Now returns the [Info.Start] of a process that starts now.
func Now() uint64 { return uint64(time.Now().Truncate(time.Microsecond).UnixNano()) }

// environment returns the arguments and the environment's entries with which a process started,
// or nil if they are private.
func environment(pid int) []string {
	entries, err := unix.SysctlRaw("kern.procargs2", pid)
	if err != nil {
		return nil
	}
	return strings.Split(string(entries), "\x00")
}

// Owner returns the real user id of a process.
func Owner(pid int) (uid int, ok bool) {
	k, ok := lookup(pid)
	if !ok {
		return 0, false
	}
	return int(k.Eproc.Pcred.P_ruid), true
}

func all() []int {
	list, _ := unix.SysctlKinfoProcSlice("kern.proc.all") // unreadable is empty
	pids := make([]int, len(list))
	for i := range list {
		pids[i] = int(list[i].Proc.P_pid)
	}
	return pids
}

// Memory is unknown on macOS, so claims on host memory count in full there.
func Memory([]int) (least, most int64, ok bool) { return 0, 0, false }

// Maps is unknown on macOS.
func Maps(int, string) (mapped, known bool) { return false, false }
