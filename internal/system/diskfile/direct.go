package diskfile

import (
	"errors"
	"fmt"
	"io"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// Alignment suits the direct I/O of every disk with sectors of up to 4 KiB.
	Alignment = 4096

	// minDirect is the size below which a file is always read through the page cache.
	// There is little to gain, and the next reader finds it cached.
	minDirect = 16 << 20
)

// IsCold reports whether ReadDirect is the faster way to read n bytes at an offset:
// they are known not to be all in the page cache, and direct I/O works on the file.
func (f *File) IsCold(offset, n int64) bool {
	f.prepare.Do(func() {
		if f.Info.Size() >= minDirect {
			f.direct = newDirectReader(f)
		}
	})
	f.mu.RLock()
	defer f.mu.RUnlock()
	return f.direct != nil && f.direct.isCold(offset, n)
}

// ReadDirect reads n bytes at an offset into the start of buf, past the page cache if
// it can. That needs the offset and buf's address to be multiples of Alignment, and
// room in buf for n rounded up to one. If the file ends early the error is [io.EOF].
func (f *File) ReadDirect(buf []byte, offset, n int64) error {
	whole := min(int64(len(buf)), (n+Alignment-1)/Alignment*Alignment)
	done := f.tryDirect(buf[:whole], offset)
	if done >= n {
		return f.CheckUnchanged()
	}
	got, err := f.ReadAt(buf[done:n], offset+done)
	if errors.Is(err, io.EOF) && done+int64(got) == n {
		return nil
	}
	return err
}

// tryDirect returns how many bytes direct I/O gave.
func (f *File) tryDirect(buf []byte, offset int64) int64 {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if f.direct == nil {
		return 0
	}
	return f.direct.read(buf, offset)
}

// A Buffer is memory that suits ReadDirect. It is not on Go's heap, and must be freed.
type Buffer struct {
	Bytes   []byte
	mapping []byte
}

// NewBuffer returns a Buffer of n bytes.
func NewBuffer(n int) (*Buffer, error) {
	// A disk takes a read into one huge page as one request, and else as several.
	const hugePage = 2 << 20
	mapping, err := unix.Mmap(-1, 0, n+hugePage, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("no memory for a buffer of %d bytes: %w", n, err)
	}
	skip := int(-uintptr(unsafe.Pointer(&mapping[0])) % hugePage)
	b := &Buffer{Bytes: mapping[skip : skip+n], mapping: mapping}
	if n >= hugePage {
		preferHugePages(b.Bytes)
	}
	return b, nil
}

// Free gives the memory back.
func (b *Buffer) Free() { _ = unix.Munmap(b.mapping) } // fails only for what Mmap did not return
