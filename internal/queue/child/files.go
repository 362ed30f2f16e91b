package child

// The command inherits this process's descriptors under their own numbers, and its lease under a
// high one that shells leave alone. That number is given out after the fork. Here it would
// grow the table of descriptors, for which Linux makes a process with threads wait 10 ms or more.

import (
	"fmt"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

const (
	// leaseNumber is the lease's, unless the caller uses it. Under a low ulimit -n, lowLeaseNumber is.
	leaseNumber    = 200
	lowLeaseNumber = 10
	// closed marks a number that the command does not inherit.
	closed = ^uintptr(0)
)

// filesFor returns the descriptor that each of the command's numbers is a copy of. The lease may be nil.
func filesFor(lease *os.File) ([]uintptr, error) {
	if lease == nil {
		return []uintptr{0, 1, 2}, nil
	}
	inherited, err := inheritedNumbers()
	if err != nil {
		return nil, fmt.Errorf("cannot list the files that the command inherits: %w", err)
	}
	number := leaseNumber
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && limit.Cur < leaseNumber+lowLeaseNumber {
		number = lowLeaseNumber
	}
	for slices.Contains(inherited, number) {
		number++
	}
	files := slices.Repeat([]uintptr{closed}, slices.Max(append(inherited, number))+1)
	for _, fd := range inherited {
		files[fd] = uintptr(fd)
	}
	files[number] = lease.Fd()
	return files, nil
}

// inheritedNumbers returns the descriptors that are not closed on exec.
func inheritedNumbers() (numbers []int, err error) {
	entries, err := os.ReadDir("/dev/fd")
	if err != nil {
		entries, err = os.ReadDir("/proc/self/fd")
	}
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name()) // they are all numbers
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && flags&unix.FD_CLOEXEC == 0 {
			numbers = append(numbers, fd)
		}
	}
	return numbers, err
}
