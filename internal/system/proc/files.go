package proc

import (
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// InheritedFiles returns this process's descriptors that are not closed on exec, in order.
func InheritedFiles() (numbers []int, err error) {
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
	slices.Sort(numbers)
	return numbers, err
}
