package child

// The command inherits this process's descriptors under their own numbers, and its lease under a
// high one that shells leave alone. That number is given out after the fork. Here it would
// grow the table of descriptors, for which Linux makes a process with threads wait 10 ms or more.

import (
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

const (
	// leaseNumber is the lease's, unless the caller uses it. Under a low ulimit -n, lowLeaseNumber is.
	leaseNumber    = 200
	lowLeaseNumber = 10
	// scratchNumbers is how many numbers after the list's end [syscall.ForkExec] may overwrite.
	scratchNumbers = 6
	// closed marks a number that the command does not inherit.
	closed = ^uintptr(0)
)

// Files are what a command is given besides the descriptors that it inherits. Each may be nil.
type Files struct {
	Stdout, Stderr *os.File // in place of this process's
	Lease          *os.File
}

// numbered returns the descriptor that each of the command's numbers is a copy of.
func (f Files) numbered() ([]uintptr, error) {
	inherited, err := proc.InheritedFiles()
	if err != nil {
		return nil, fmt.Errorf("cannot list the files that the command inherits: %w", err)
	}
	lease := leaseNumber
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && limit.Cur < leaseNumber+2*scratchNumbers {
		lease = lowLeaseNumber
	}
	for slices.Contains(inherited, lease) {
		lease++
	}
	sources := map[int]uintptr{}
	last := lease
	for number, file := range map[int]*os.File{unix.Stdout: f.Stdout, unix.Stderr: f.Stderr, lease: f.Lease} {
		if file != nil {
			sources[number] = file.Fd()
			last = max(last, int(file.Fd()))
		}
	}
	// A descriptor that is far past the list's end is inherited without being named, and may be past ulimit -n.
	for _, fd := range inherited {
		if _, replaced := sources[fd]; !replaced && fd <= last+scratchNumbers {
			sources[fd] = uintptr(fd)
			last = max(last, fd)
		}
	}
	files := slices.Repeat([]uintptr{closed}, last+1)
	for number, source := range sources {
		files[number] = source
	}
	return files, nil
}
