package host

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// freeIsBinding is false because macOS compresses and swaps to make room.
const freeIsBinding = false

// memory counts file-backed and purgeable pages as free, as Activity Monitor does.
func memory() (total, free int64, err error) {
	bytes, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return 0, 0, fmt.Errorf("host: sysctl hw.memsize: %w", err)
	}
	for _, name := range []string{"vm.page_free_count", "vm.page_pageable_external_count", "vm.page_purgeable_count"} {
		if pages, err := unix.SysctlUint32(name); err == nil {
			free += int64(pages) * int64(os.Getpagesize())
		}
	}
	return int64(bytes), min(free, int64(bytes)), nil
}

// discard maps fresh pages over s in one step. madvise on macOS is only a hint,
// and leaves the pages charged to the process.
func discard(s span) error {
	if _, err := unix.MmapPtr(-1, 0, pointer(s.addr), uintptr(s.size), readWrite, anonymous|unix.MAP_FIXED); err != nil {
		return fmt.Errorf("host: giving back %d bytes: %w", s.size, err)
	}
	return nil
}

// absentBytes has nothing to do, since nothing is counted where free memory does not bind.
func absentBytes(span) []int64 { return nil }

func preferHugePages(span) {}

func processorName() string {
	if name, err := unix.Sysctl("machdep.cpu.brand_string"); err == nil && name != "" {
		return name
	}
	return runtime.GOARCH + " processor"
}
