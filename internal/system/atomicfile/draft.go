package atomicfile

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	draftPrefix = ".berth-"
	draftSuffix = ".tmp"

	// staleAfter is how long a draft must lie unchanged before it is swept.
	// The lock alone would do, but some cluster file systems keep locks within
	// one node, and a writer takes its lock only after creating the draft.
	staleAfter = time.Hour

	// sweepEntries bounds the work that a sweep adds to a write.
	sweepEntries = 4096
)

// A draft is a file being written.
type draft struct {
	file *os.File
	dir  string // ends in a separator
	name string // the draft's own path; "" while it has none
}

// IsDraft reports whether a file name is that of an unfinished write.
func IsDraft(name string) bool {
	return strings.HasPrefix(name, draftPrefix) && strings.HasSuffix(name, draftSuffix)
}

func draftName(dir string) string { return dir + draftPrefix + rand.Text() + draftSuffix }

// newDraft creates a draft in dir, without a name if it can. Errors from
// writing to it mention path.
func newDraft(dir, path string) (*draft, error) {
	if f := createUnnamed(dir, path); f != nil {
		return lock(&draft{file: f, dir: dir}), nil
	}
	return newNamedDraft(dir, path)
}

func newNamedDraft(dir, path string) (*draft, error) {
	name := draftName(dir)
	for {
		fd, err := unix.Open(name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o666)
		if err == nil {
			return lock(&draft{file: os.NewFile(uintptr(fd), path), dir: dir, name: name}), nil
		}
		if !errors.Is(err, unix.EINTR) {
			return nil, err
		}
	}
}

func lock(d *draft) *draft {
	// Where locks do not work, sweep cannot take one either and removes nothing.
	_ = unix.Flock(int(d.file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	return d
}

// publish gives the draft its final name.
func (d *draft) publish(path string, replace bool) error {
	if d.name == "" {
		err := linkUnnamed(d.file, path)
		if !replace || !errors.Is(err, fs.ErrExist) {
			return err
		}
		// Only a rename replaces, and it needs a name to start from.
		name := draftName(d.dir)
		if err := linkUnnamed(d.file, name); err != nil {
			return err
		}
		d.name = name
	}
	if !replace {
		err := os.Link(d.name, path)
		if err == nil || errors.Is(err, fs.ErrExist) {
			return err
		}
		// No hard links here (FAT, object stores): look, then rename.
		if _, err := os.Lstat(path); err == nil {
			return fs.ErrExist
		}
	}
	if err := os.Rename(d.name, path); err != nil {
		return err
	}
	d.name = ""
	return nil
}

// discard drops the draft's own name and closes it. The content is by now
// either synced or unwanted, so errors do not matter.
func (d *draft) discard() {
	if d.name != "" {
		_ = os.Remove(d.name)
	}
	_ = d.file.Close()
}

// sweep removes the drafts that dead writers left in dir, as far as it can.
func sweep(dir string) {
	d, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return
	}
	names, _ := d.Readdirnames(sweepEntries)
	_ = d.Close()
	for _, name := range names {
		if IsDraft(name) {
			removeIfAbandoned(dir + name)
		}
	}
}

func removeIfAbandoned(path string) {
	info, err := os.Lstat(path)
	if err != nil || !info.Mode().IsRegular() || time.Since(info.ModTime()) < staleAfter {
		return
	}
	f, err := os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return
	}
	if unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
		_ = os.Remove(path)
	}
	_ = f.Close()
}
