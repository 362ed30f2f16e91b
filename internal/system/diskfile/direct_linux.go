package diskfile

import (
	"errors"
	"math/rand/v2"
	"os"
	"strconv"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A directReader is a second opening of a file, with O_DIRECT, and a way to ask what
// the page cache holds of it.
//
// The way is mincore on a mapping that is never touched. Linux answers that truly only
// for a file that the caller owns or may write, and else calls every page cached. For
// another user's file the way is to read a byte with RWF_NOWAIT, which fails if it
// would need the disk. Where neither works, there is no directReader.
type directReader struct {
	fd      int
	refused atomic.Bool // the file system took O_DIRECT at the opening, but not a read

	mapping []byte // for mincore, or nil
	probeFD int    // for RWF_NOWAIT, or -1
}

// newDirectReader returns nil where direct I/O cannot be had or cannot be aimed.
func newDirectReader(f *File) *directReader {
	fd, err := reopen(f, unix.O_DIRECT)
	if err != nil {
		return nil
	}
	d := &directReader{fd: fd, probeFD: -1}
	if !d.useMincore(f) && !d.useProbe(f) {
		d.close()
		return nil
	}
	return d
}

// reopen opens the same file again, even if its name now belongs to another.
func reopen(f *File, flags int) (again int, err error) {
	err = control(f.File, func(fd int) error {
		again, err = unix.Open("/proc/self/fd/"+strconv.Itoa(fd), unix.O_RDONLY|unix.O_CLOEXEC|flags, 0)
		return err
	})
	return again, err
}

func (d *directReader) useMincore(f *File) bool {
	const beyond = 1 << 30 // further than any page that holds a part of the file
	length := int(f.Info.Size()) + beyond
	mapping, err := unix.Mmap(d.fd, 0, length, unix.PROT_NONE, unix.MAP_SHARED)
	if err != nil {
		return false
	}
	if isResident(mapping, int64(length-1)) {
		_ = unix.Munmap(mapping)
		return false
	}
	d.mapping = mapping
	return true
}

// isResident reports whether mincore calls the page at an offset cached, or fails.
func isResident(mapping []byte, offset int64) bool {
	page := &mapping[offset&^int64(os.Getpagesize()-1)]
	var state byte
	_, _, errno := unix.RawSyscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(page)), 1, uintptr(unsafe.Pointer(&state)))
	return errno != 0 || state&1 != 0
}

func (d *directReader) useProbe(f *File) bool {
	fd, err := reopen(f, 0)
	if err != nil {
		return false
	}
	d.probeFD = fd
	// A probe that fails starts a read, which must not be of more than its page.
	if unix.Fadvise(fd, 0, 0, unix.FADV_RANDOM) != nil {
		return false
	}
	err = d.probe(0)
	return err == nil || errors.Is(err, unix.EAGAIN)
}

func (d *directReader) probe(offset int64) error {
	_, err := unix.Preadv2(d.probeFD, [][]byte{make([]byte, 1)}, offset, unix.RWF_NOWAIT)
	return err
}

// isCold asks about one page in each quarter of the range. The pages are chosen at
// random, since a probe brings its own page into the cache.
func (d *directReader) isCold(offset, n int64) bool {
	if d.refused.Load() || n <= 0 {
		return false
	}
	const samples = 4
	for i := range int64(samples) {
		at := offset + (i*n+rand.Int64N(n))/samples
		if d.mapping != nil && !isResident(d.mapping, at) {
			return true
		}
		if d.mapping == nil && errors.Is(d.probe(at), unix.EAGAIN) {
			return true
		}
	}
	return false
}

// read returns how many bytes it read. It leaves the reporting of errors to the
// ordinary read that follows a short one.
func (d *directReader) read(buf []byte, offset int64) int64 {
	for {
		n, err := unix.Pread(d.fd, buf, offset)
		if err == nil {
			return int64(n)
		}
		if !errors.Is(err, unix.EINTR) {
			d.refused.Store(true)
			return 0
		}
	}
}

func (d *directReader) close() {
	_ = unix.Close(d.fd)
	if d.probeFD >= 0 {
		_ = unix.Close(d.probeFD)
	}
	if d.mapping != nil {
		_ = unix.Munmap(d.mapping)
	}
}

// The numbers of the network file systems that x/sys lacks, from their sources.
const (
	lustreMagic = 0x0bd00bd0
	gpfsMagic   = 0x47504653
	beegfsMagic = 0x19830326
)

// IsRemote reports whether the file lies on a network file system, where every read
// pays for a round trip. FUSE counts as one, since that is how object stores are mounted.
func (f *File) IsRemote() bool {
	var fs unix.Statfs_t
	if control(f.File, func(fd int) error { return unix.Fstatfs(fd, &fs) }) != nil {
		return false
	}
	switch uint32(fs.Type) {
	case unix.NFS_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC,
		unix.V9FS_MAGIC, unix.FUSE_SUPER_MAGIC, lustreMagic, gpfsMagic, beegfsMagic:
		return true
	}
	return false
}

func preferHugePages(b []byte) { _ = unix.Madvise(b, unix.MADV_HUGEPAGE) } // a kernel may have none

// readCached reads as much of the start of p as the page cache has, and returns how much.
//
// Go takes a long system call for a wait, and hands its processor to another thread, which
// slows a load that keeps every core busy. With RWF_NOWAIT the call only copies, so it is made
// without telling the scheduler. That holds up the collector, and so is done only for short reads.
func (f *File) readCached(p []byte, offset int64) (n int) {
	const shortest, longest = 64 << 10, 2 << 20
	if len(p) < shortest || len(p) > longest {
		return 0
	}
	_ = control(f.File, func(fd int) error { // the ordinary read that follows reports any error
		vector := unix.Iovec{Base: &p[0]}
		vector.SetLen(len(p))
		read, _, errno := unix.RawSyscall6(unix.SYS_PREADV2,
			uintptr(fd), uintptr(unsafe.Pointer(&vector)), 1, uintptr(offset), 0, unix.RWF_NOWAIT)
		if errno == 0 {
			n = int(read)
		}
		return nil
	})
	return n
}
