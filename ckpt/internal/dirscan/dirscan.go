// Package dirscan lists a directory and looks at its files with as few system
// calls and allocations as the system allows.
//
// Names come in batches, with the types that the directory itself records. A
// file is looked at relative to the open directory, so the kernel resolves one
// name and not a whole path, and other goroutines may do that for one batch
// while the next is being read.
package dirscan

import (
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Type is what a name in a directory stands for.
type Type uint8

// The types.
const (
	Other Type = iota // a device, pipe or socket
	File
	Folder
	Link
)

// An Entry is one name in a directory.
type Entry struct {
	name string // ends in a NUL, so that the kernel can read it in place
	Type Type
}

// Name returns the entry's name. It shares memory with the rest of its batch.
func (e Entry) Name() string { return e.name[:len(e.name)-1] }

// An ID tells one directory from all others, whatever path leads to it.
type ID struct{ device, inode uint64 }

// Info describes a file, not what it links to.
type Info struct {
	Size    int64
	ModTime int64 // in nanoseconds since 1970
}

// A Dir is an open directory.
type Dir struct {
	fd   int
	path string
	file *os.File // where the system has no faster way
}

// Open opens a directory, following links.
func Open(path string) (*Dir, ID, error) {
	var fd int
	var st unix.Stat_t
	err := retry(func() (err error) {
		fd, err = unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, ID{}, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	d := &Dir{fd: fd, path: path}
	if err := retry(func() error { return unix.Fstat(fd, &st) }); err != nil {
		d.Close()
		return nil, ID{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	return d, ID{uint64(st.Dev), st.Ino}, nil //nolint:unconvert // Dev is narrower on macOS
}

// Close closes the directory. Its entries stay valid.
func (d *Dir) Close() {
	// Nothing was written, so nothing can be lost.
	if d.file != nil {
		_ = d.file.Close()
	} else {
		_ = unix.Close(d.fd)
	}
}

// Stat looks at an entry without following it. It is safe for concurrent use.
func (d *Dir) Stat(e Entry) (Info, error) {
	var st unix.Stat_t
	if err := retry(func() error { return lstatAt(d.fd, e, &st) }); err != nil {
		return Info{}, &fs.PathError{Op: "stat", Path: d.path + "/" + e.Name(), Err: err}
	}
	return Info{st.Size, st.Mtim.Nano()}, nil
}

// TypeOf returns the Type of a file with the given mode.
func TypeOf(mode fs.FileMode) Type {
	switch mode.Type() {
	case 0:
		return File
	case fs.ModeDir:
		return Folder
	case fs.ModeSymlink:
		return Link
	}
	return Other
}

func retry(call func() error) error {
	for {
		if err := call(); err != unix.EINTR { //nolint:errorlint // a bare errno, on a hot path
			return err
		}
	}
}
