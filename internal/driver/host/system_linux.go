package host

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/cgroup"
)

// freeIsBinding says that touching more than the free memory can get a process killed.
const freeIsBinding = true

var group = sync.OnceValue(cgroup.Self)

func memory() (total, free int64, err error) { return group().Memory() }

// discard gives the RAM behind s to the system at once.
func discard(s span) error {
	// EINVAL means locked pages, as after mlockall; they stay, as the process asked.
	if err := unix.Madvise(bytesAt(s.addr, s.size), unix.MADV_DONTNEED); err != nil && err != unix.EINVAL {
		return fmt.Errorf("host: giving back %d bytes: %w", s.size, err)
	}
	return nil
}

// absentBytes returns how much of each huge page in s is not resident. If the kernel will
// not say, all count as resident.
func absentBytes(s span) []int64 {
	pageSize := int64(os.Getpagesize())
	absent := make([]int64, s.size/hugePage)
	resident := make([]byte, s.size/pageSize)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(s.addr), uintptr(s.size), uintptr(unsafe.Pointer(&resident[0])))
	if errno != 0 {
		return absent
	}
	perHugePage := hugePage / pageSize
	for i := range absent {
		absent[i] = pageSize * int64(bytes.Count(resident[int64(i)*perHugePage:][:perHugePage], []byte{0}))
	}
	return absent
}

// preferHugePages makes first touches several times cheaper. A kernel without
// transparent huge pages refuses, which costs only that speed.
func preferHugePages(s span) {
	_ = unix.Madvise(bytesAt(s.addr, s.size), unix.MADV_HUGEPAGE)
}

func processorName() string {
	f, err := os.Open("/proc/cpuinfo")
	if err == nil {
		defer f.Close()
		// The first processor is enough, and the kernel is slow to describe hundreds.
		for lines := bufio.NewScanner(f); lines.Scan() && lines.Text() != ""; {
			if key, value, _ := strings.Cut(lines.Text(), ":"); strings.TrimSpace(key) == "model name" {
				return strings.Join(strings.Fields(value), " ")
			}
		}
	}
	return runtime.GOARCH + " processor"
}
