package ledger

// The directory is open to every user, so anything may be in it. All access goes
// through its descriptor, follows no link and cannot block, and a file is believed
// only if it is regular and locked. Descriptors are raw, since a collected
// os.File would drop its lock.

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	openFlags  = unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_CLOEXEC | unix.O_NOCTTY
	sharedMode = 0o1777
	fileMode   = 0o644
)

// A dir is an open directory: the ledger's own, or a folder of the line.
type dir struct {
	l  *Ledger
	fd int
}

func (d dir) close() { closeFD(d.fd) }

// closeFD closes fd unless it is negative. Nothing is buffered, so nothing can fail.
func closeFD(fd int) {
	if fd >= 0 {
		_ = unix.Close(fd)
	}
}

func openAt(at int, name string, flags int, mode uint32) (int, error) {
	for {
		fd, err := unix.Openat(at, name, flags|openFlags, mode)
		if err != unix.EINTR {
			return fd, err
		}
	}
}

// fail words an error of the file system for whoever has to put it right.
func (l *Ledger) fail(err error) error {
	remedy := "set " + EnvDir + " to a local directory that every user can write"
	switch {
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
		remedy = "free some space there, or " + remedy
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
		remedy = "raise the limit on open files (ulimit -n)"
	}
	return fmt.Errorf("cannot use the ledger in %s: %w; %s", l.typed, err, remedy)
}

// open opens the directory. If it is missing and create is false, the error
// matches fs.ErrNotExist.
func (l *Ledger) open(create bool) (dir, error) {
	path := l.path
	if strings.HasPrefix(l.typed, "~") {
		return dir{fd: -1}, l.fail(errors.New("no shell has expanded its ~, so write the path in full"))
	}
	if create && !filepath.IsAbs(l.typed) {
		l.warnOnce(".", fmt.Sprintf("the ledger's path %q is relative, so jobs started in other directories are not counted; "+
			"set %s to a full path", l.typed, EnvDir))
	}
	fd, err := openAt(unix.AT_FDCWD, path, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if errors.Is(err, unix.ENOENT) && create {
		if err = makeShared(path); err == nil {
			fd, err = openAt(unix.AT_FDCWD, path, unix.O_RDONLY|unix.O_DIRECTORY, 0)
		}
	}
	if err != nil {
		if info, lerr := os.Lstat(path); lerr == nil && info.Mode()&fs.ModeSymlink != 0 {
			err = errors.New("it is a symbolic link, which its owner could point elsewhere")
		}
		return dir{fd: -1}, l.fail(err)
	}
	var st unix.Stat_t
	if err = unix.Fstat(fd, &st); err == nil && st.Mode&0o002 != 0 && st.Mode&unix.S_ISVTX == 0 {
		err = errors.New("anyone could delete anyone's lease, since it is open to all and not sticky (chmod +t fixes that)")
	}
	if err != nil {
		closeFD(fd)
		return dir{fd: -1}, l.fail(err)
	}
	return dir{l, fd}, nil
}

// makeShared makes a directory that is never seen with any mode but 1777.
func makeShared(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	tmp := path + "." + NewID()
	if err := unix.Mkdir(tmp, 0o700); err != nil {
		return err
	}
	err := unix.Chmod(tmp, sharedMode)
	if err == nil {
		err = renameNoReplace(tmp, path)
	}
	if err != nil {
		_ = unix.Rmdir(tmp)
		if _, lost := os.Lstat(path); lost == nil {
			return nil // another process made it first
		}
	}
	return err
}

func (d dir) folder(name string) (dir, error) {
	fd, err := openAt(d.fd, name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	return dir{d.l, fd}, err
}

var buffers = sync.Pool{New: func() any { return new([maxRecord]byte) }}

// list returns the entries with well-formed names, by kind and then by ticket.
func (d dir) list() ([]entry, error) {
	names, err := d.names()
	return parseEntries(names), err
}

// names returns every name in the directory, in no order.
func (d dir) names() ([]string, error) {
	if _, err := unix.Seek(d.fd, 0, io.SeekStart); err != nil {
		return nil, err
	}
	buf := buffers.Get().(*[maxRecord]byte)
	defer buffers.Put(buf)
	names := make([]string, 0, 2*folderSize)
	for {
		n, err := unix.ReadDirent(d.fd, buf[:])
		if err == unix.EINTR {
			continue
		}
		if err != nil && err != unix.ENOENT { // ENOENT: it has just been removed
			return nil, err
		}
		if n <= 0 {
			break
		}
		_, _, names = unix.ParseDirent(buf[:n], -1, names)
	}
	return names, nil
}

func parseEntries(names []string) []entry {
	slices.Sort(names)
	entries := make([]entry, 0, len(names))
	for _, name := range names {
		if e, ok := parseEntry(name); ok {
			entries = append(entries, e)
		}
	}
	return entries
}

// remove deletes a name if it can. What stays is dead, and is ignored.
func (d dir) remove(name string) { _ = unix.Unlinkat(d.fd, name, 0) }

// openList opens the directory and lists it. A missing directory has no entries.
func (l *Ledger) openList() (dir, []entry, error) {
	top, err := l.open(false)
	if errors.Is(err, fs.ErrNotExist) {
		return dir{l, -1}, nil, nil
	}
	if err != nil {
		return dir{l, -1}, nil, err
	}
	entries, err := top.list()
	if err != nil {
		top.close()
		return dir{l, -1}, nil, l.fail(err)
	}
	return top, entries, nil
}

// openRegular opens a regular file. Anything else is errNoRecord.
func (d dir) openRegular(name string, flags int) (int, unix.Stat_t, error) {
	var st unix.Stat_t
	fd, err := openAt(d.fd, name, flags, 0o600)
	if err != nil {
		return -1, st, err
	}
	err = unix.Fstat(fd, &st)
	if err == nil && st.Mode&unix.S_IFMT != unix.S_IFREG {
		err = errNoRecord
	}
	if err != nil {
		closeFD(fd)
		return -1, st, err
	}
	return fd, st, nil
}

// createFile makes a small file that every user can read.
func (d dir) createFile(name string, data []byte) error {
	fd, _, err := d.openRegular(name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	err = unix.Fchmod(fd, fileMode)
	if err == nil {
		_, err = unix.Write(fd, data)
	}
	if err != nil {
		d.remove(name)
	}
	return err
}

// parentExists reports whether the directory's parent does. Whoever deletes that too has done
// with the ledger, so nothing makes it again unasked.
func (l *Ledger) parentExists() bool {
	_, err := os.Stat(filepath.Dir(l.path))
	return err == nil
}
