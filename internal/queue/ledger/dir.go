package ledger

// The directory is open to every user, so anything may be in it. All access goes
// through its descriptor, follows no link and cannot block, and a file is believed
// only if it is regular and locked. Descriptors are raw, since a collected
// os.File would drop its lock.

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

const (
	openFlags  = unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_CLOEXEC | unix.O_NOCTTY
	sharedMode = 0o1777
)

// A dir is an open directory: the ledger's own, or a folder of the queue.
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
	return fmt.Errorf("cannot use the ledger in %s: %w; %s", l.path, err, remedy)
}

// open opens the directory. If it is missing and create is false, the error
// matches fs.ErrNotExist.
func (l *Ledger) open(create bool) (dir, error) {
	path := filepath.Clean(l.path) // a trailing slash would follow a link
	if strings.HasPrefix(l.path, "~") {
		return dir{fd: -1}, l.fail(errors.New("no shell has expanded its ~, so write the path in full"))
	}
	if create && !filepath.IsAbs(path) {
		l.warnOnce(".", fmt.Sprintf("the ledger's path %q is relative, so jobs started in other directories are not counted; set %s to a full path", l.path, EnvDir))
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
// It may be called once for each time that d is opened.
func (d dir) list() ([]entry, error) {
	buf := buffers.Get().(*[maxRecord]byte)
	defer buffers.Put(buf)
	var names []string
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
	slices.Sort(names)
	entries := make([]entry, 0, len(names))
	for _, name := range names {
		if e, ok := parseEntry(name); ok {
			entries = append(entries, e)
		}
	}
	return entries, nil
}

// remove deletes a name if it can. What stays is dead, and is ignored.
func (d dir) remove(name string) { _ = unix.Unlinkat(d.fd, name, 0) }

// scarce reports whether err is the reader's own lack of resources. That must
// fail a scan: skipping the file would hand out the memory that it claims.
func scarce(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.ENOLCK)
}

func (l *Ledger) skip(name string, why error) {
	l.warnOnce(name, fmt.Sprintf("skipped %q in the ledger %s: %v", name, l.path, why))
}

func (l *Ledger) warnOnce(key, message string) {
	if _, again := l.warned.LoadOrStore(key, true); !again && l.warn != nil {
		l.warn(message)
	}
}

// A job is a live record, as read from its file.
type job struct {
	record
	uid int
}

// load returns the lease in e, or nil if there is none. It deletes a dead file
// of the caller's own.
func (d dir) load(e entry) (*job, error) {
	j, err := d.read(e)
	switch {
	case scarce(err):
		return nil, err
	case err != nil && !errors.Is(err, unix.ENOENT):
		d.l.skip(e.name, err)
	}
	return j, nil
}

func (d dir) read(e entry) (*job, error) {
	fd, err := openAt(d.fd, e.name, unix.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	defer closeFD(fd)
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return nil, err
	}
	if st.Mode&unix.S_IFMT != unix.S_IFREG || st.Size > maxRecord {
		return nil, errors.New("it is not a lease")
	}
	live, err := locked(fd)
	if err != nil {
		return nil, err
	}
	var r record
	if live || e.kind == kindHeld {
		if r, err = readRecord(fd, live); err == nil && r.ID != e.id {
			err = errors.New("its name is not its own")
		}
	}
	if !live && err == nil {
		_, live = proc.Find(r.Child) // it has closed the descriptor, and its wrapper is dead
	}
	if live {
		if err != nil {
			return nil, err
		}
		return &job{r, int(st.Uid)}, nil
	}
	// A child that cannot be seen from here may still keep the lease alive for others.
	unseen := r.Child.PID != 0 && !proc.Visible(r.Child) && d.l.now().Sub(time.Unix(0, r.Since)) < 30*24*time.Hour
	if me := os.Geteuid(); !unseen && (me == 0 || me == int(st.Uid)) {
		if e.kind == kindWaiting {
			d.remove(entryName(kindBell, e.ticket, e.id))
		}
		d.remove(e.name)
	}
	return nil, err
}

// readRecord reads until it has a whole record. Skipping a torn one would hand
// out its memory, and a writer can lose its core halfway through a write, so a bad
// checksum means junk only in a file that has no writer or has long been quiet.
func readRecord(fd int, locked bool) (record, error) {
	buf := buffers.Get().(*[maxRecord]byte)
	defer buffers.Put(buf)
	for start, pause := time.Now(), time.Duration(0); ; pause = min(2*pause+time.Microsecond, time.Millisecond) {
		n, err := unix.Pread(fd, buf[:], 0)
		if err != nil {
			return record{}, err
		}
		r, err := decode(buf[:n])
		var st unix.Stat_t
		if !errors.Is(err, errChecksum) || !locked || unix.Fstat(fd, &st) != nil {
			return r, err
		}
		quiet, tried := time.Since(time.Unix(st.Mtim.Unix())).Abs(), time.Since(start)
		if pause == time.Millisecond && max(quiet, tried) > staleAfter {
			return r, err
		}
		time.Sleep(pause)
	}
}

// sweep deletes what a process left when it died while making its record.
func (d dir) sweep(e entry) {
	if d.l.now().Sub(time.Unix(0, e.ticket)) > time.Hour {
		_, _ = d.read(e) // which deletes it unless it is locked
	}
}
