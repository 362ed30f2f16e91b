// Package diskfile reads large files: it notices when one has changed since it was
// opened, and reads the parts that are not in the page cache with direct I/O.
//
// Direct I/O moves data from the disk to the caller's buffer, without the work of
// filling the page cache. With many reads in flight it reaches the disk's own speed.
// It is only ever a faster way: where the system refuses it, reads go through the cache.
package diskfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

var (
	// ErrChanged is matched by the error for a file that was written to after it was opened.
	ErrChanged = errors.New("the file has changed since it was opened")

	// ErrShrunk is the kind of ErrChanged that leaves the file shorter.
	ErrShrunk = fmt.Errorf("%w: it has shrunk", ErrChanged)
)

// A File is a file that is open for reading. It is safe for concurrent use.
type File struct {
	*os.File
	Info fs.FileInfo // as it was at the opening

	prepare sync.Once
	mu      sync.RWMutex // held for writing while direct is closed
	direct  *directReader
}

// Open opens a file or a folder.
func Open(path string) (*File, error) {
	// Without O_NONBLOCK, opening a named pipe would wait for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &File{File: file, Info: info}, nil
}

// Duplicate returns the same file, to be closed on its own.
func (f *File) Duplicate() (*File, error) {
	var duplicate int
	err := control(f.File, func(fd int) (err error) {
		duplicate, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	return &File{File: os.NewFile(uintptr(duplicate), f.Name()), Info: f.Info}, nil
}

// CheckUnchanged returns ErrChanged or ErrShrunk if the file's size or time of
// modification is not as it was. Renaming, replacing or deleting it changes neither.
func (f *File) CheckUnchanged() error {
	now, err := f.Stat()
	switch {
	case err != nil:
		return err
	case now.Size() < f.Info.Size():
		return ErrShrunk
	case now.Size() > f.Info.Size() || !now.ModTime().Equal(f.Info.ModTime()):
		return ErrChanged
	}
	return nil
}

// SameVersion reports whether two looks at a path found one file, not written to in between.
func SameVersion(a, b fs.FileInfo) bool {
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

// ReadAt is [os.File.ReadAt], except that it fails if the file has changed. So all
// the bytes that it ever gives are from one version of the file.
func (f *File) ReadAt(p []byte, offset int64) (int, error) {
	cached := f.readCached(p, offset)
	n, err := f.File.ReadAt(p[cached:], offset+int64(cached))
	n += cached
	if errors.Is(err, fs.ErrClosed) {
		return n, err
	}
	if err := f.CheckUnchanged(); err != nil {
		return 0, err
	}
	return n, err
}

// Close closes the file.
func (f *File) Close() error {
	f.prepare.Do(func() {})
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.direct != nil {
		f.direct.close()
		f.direct = nil
	}
	return f.File.Close()
}

// control calls fn with the file's descriptor, which stays open meanwhile.
func control(file *os.File, fn func(fd int) error) error {
	conn, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var fnErr error
	err = conn.Control(func(fd uintptr) { fnErr = fn(int(fd)) })
	return errors.Join(err, fnErr)
}
