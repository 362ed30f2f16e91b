package detach

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const bytesInPipe = unix.TIOCINQ

func niceness() int {
	priority, err := unix.Getpriority(unix.PRIO_PROCESS, 0)
	if err != nil {
		return 0
	}
	return 20 - priority // the system call counts from 40 down to 1
}

func affinity() (cpus []int) {
	var set unix.CPUSet
	if unix.SchedGetaffinity(0, &set) != nil {
		return nil
	}
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

func setAffinity(cpus []int) {
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	_ = unix.SchedSetaffinity(0, &set) // refused if none of them can be had
}

// spareTasks is how many threads and processes must be left before another job starts. Go's
// runtime cannot report that it was refused a thread: it crashes.
const spareTasks = 48

// CheckRoom returns an error that matches [ErrNoProcesses] if the user is near ulimit -u.
func CheckRoom() error {
	var limit unix.Rlimit
	if os.Getuid() == 0 || unix.Getrlimit(unix.RLIMIT_NPROC, &limit) != nil {
		return nil // the limit does not bind root
	}
	if tasksOfMachine()+spareTasks < limit.Cur {
		return nil
	}
	if n := tasksOfUser(); n+min(spareTasks, limit.Cur/2) > limit.Cur {
		return fmt.Errorf("%w: you have %d threads and processes, and ulimit -u allows %d; end some, or raise it",
			ErrNoProcesses, n, limit.Cur)
	}
	return nil
}

func tasksOfMachine() uint64 {
	load, _ := os.ReadFile("/proc/loadavg") // "0.20 0.18 0.12 1/80 11206"
	_, rest, _ := strings.Cut(string(load), "/")
	total, _, _ := strings.Cut(rest, " ")
	n, _ := strconv.ParseUint(total, 10, 64)
	return n
}

func tasksOfUser() (n uint64) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		var tasks unix.Stat_t
		_, err := strconv.Atoi(entry.Name())
		if err == nil && unix.Stat("/proc/"+entry.Name()+"/task", &tasks) == nil && int(tasks.Uid) == os.Getuid() {
			n += max(uint64(tasks.Nlink), 3) - 2 //nolint:unconvert // it has 32 bits on arm64
		}
	}
	return n
}
