// Package atomicfile writes files that appear whole or not at all.
//
// The content goes to a draft in the target's directory, which is synced, given
// its final name in one step, and made durable by a sync of the directory.
//
// On Linux the draft has no name until it is complete, so a killed writer
// leaves nothing. Where the file system cannot do that (NFS, macOS), and for
// the instant before a rename, the draft is named .berth-RANDOM.tmp and its
// writer holds a lock on it. A later write in that directory removes the drafts
// that nobody holds.
package atomicfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// Write replaces the file at path with what write puts into f. If write fails
// or panics, or the process dies, path is as it was. write may seek, and must
// not close f; its error is returned as it is.
//
// A file that is replaced keeps its permissions; a new one gets 0666 less the
// umask. A symbolic link at path is replaced and its target is left alone.
func Write(path string, write func(f *os.File) error) error {
	return save(path, write, true, newDraft)
}

// WriteNew is like Write but never replaces anything, even a file that appears
// while it writes. The error then matches [fs.ErrExist].
func WriteNew(path string, write func(f *os.File) error) error {
	return save(path, write, false, newDraft)
}

func save(path string, write func(*os.File) error, replace bool, create func(dir, path string) (*draft, error)) error {
	// Dir would clean the path, which changes the meaning of link/../file.
	dir, base := filepath.Split(path)
	if dir == "" {
		dir = "./"
	}
	old, err := os.Lstat(path)
	switch {
	case path == "":
		return errors.New("cannot write a file with an empty name")
	case base == "", err == nil && old.IsDir():
		return failure(path, syscall.EISDIR)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return failure(path, err)
	case err == nil && !replace:
		return failure(path, fs.ErrExist)
	case err == nil && old.Mode().Type()&^fs.ModeSymlink != 0:
		return failure(path, errors.New("it is a device, pipe or socket, not a file"))
	}

	sweep(dir)
	d, err := create(dir, path)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; create %s first", failure(path, err), dir)
	} else if err != nil {
		return failure(path, err)
	}
	defer d.discard()
	if old != nil && old.Mode().IsRegular() {
		_ = d.file.Chmod(old.Mode().Perm()) // some file systems have no modes
	}
	if err := write(d.file); err != nil {
		return err
	}
	if err := d.file.Sync(); err != nil {
		return failure(path, err)
	}
	if err := d.publish(path, replace); err != nil {
		return failure(path, err)
	}
	if err := syncDir(dir); err != nil {
		return fmt.Errorf("%s is written, but may not survive a power cut: %w", path, err)
	}
	return nil
}

// failure reports err against the target, since a draft's name means nothing
// to the user.
func failure(path string, err error) error {
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		err = e.Err
	} else if e, ok := errors.AsType[*os.LinkError](err); ok {
		err = e.Err
	}
	return &fs.PathError{Op: "write", Path: path, Err: err}
}

// syncDir makes a directory's entries durable, where that can be asked for.
func syncDir(dir string) error {
	d, err := os.Open(dir)
	if err == nil {
		err = errors.Join(d.Sync(), d.Close())
	}
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}
