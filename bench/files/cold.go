//go:build linux

package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// direct reads a whole file with O_DIRECT, and parses nothing. The shape is
// THREADSxMIB, for so many reads of that size at once. With keep the bytes go to their
// own memory, as a model's must; without, each thread reuses one buffer.
func direct(path, shape string, keep bool) error {
	threadsText, mibText, _ := strings.Cut(shape, "x")
	threads, _ := strconv.Atoi(threadsText)
	mib, _ := strconv.Atoi(mibText)
	if threads < 1 || mib < 1 {
		return fmt.Errorf("%q is not THREADSxMIB", shape)
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return &os.PathError{Op: "open for direct I/O", Path: path, Err: err}
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	piece := mib << 20
	pieces := (int(stat.Size) + piece - 1) / piece
	slots := threads
	if keep {
		slots = pieces
	}
	memory, err := hugePages(slots * piece)
	if err != nil {
		return err
	}
	var taken atomic.Int64
	return parallel(threads, threads, func(slot int) error {
		for {
			i := int(taken.Add(1)) - 1
			if i >= pieces {
				return nil
			}
			if keep {
				slot = i
			}
			if _, err := unix.Pread(fd, memory[slot*piece:][:piece], int64(i*piece)); err != nil {
				return err
			}
		}
	})
}

// touch uses a little more memory than the file would fill. A virtual machine gives idle
// memory back to its host, and the next to use it pays many times the usual price.
func touch(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	memory, err := hugePages(int(info.Size() + info.Size()/8))
	for i := 0; i < len(memory); i += 4096 {
		memory[i] = 1
	}
	return err
}
