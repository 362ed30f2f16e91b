package ledger

// Writing one's own record. The file is made under a temporary name, locked and filled,
// and only then linked under a name that others read. It keeps that one inode, and so its
// lock, from waiting to held. If someone deletes it, it is made again with the same key.

import (
	"errors"
	"io"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// A file is the writer's side of one record. It is not safe for concurrent use.
type file struct {
	record
	l    *Ledger
	top  dir // held open, and share-locked so that systemd-tmpfiles leaves it alone
	fd   int // negative until the record is first written
	size int

	held    bool           // it is linked into top
	place   *place         // where it is linked into the line, or nil
	notices map[key]string // the names under which it asks other leases to yield
}

func (l *Ledger) newFile(r record) *file {
	r.Version = version
	r.Owner = proc.Self()
	r.Ticket = l.now().UnixNano()
	return &file{record: r, l: l, top: dir{fd: -1}, fd: -1}
}

func (f *file) exists() bool { return f.fd >= 0 }

func (f *file) write() error {
	data, err := f.encode(f.size)
	if err != nil {
		return err
	}
	n, err := unix.Pwrite(f.fd, data, 0)
	f.size = max(f.size, n)
	if err == nil && n < len(data) {
		return io.ErrShortWrite
	}
	return err
}

func (f *file) openTop(create bool) (err error) {
	f.top, err = f.l.open(create)
	if err == nil {
		_ = unix.Flock(f.top.fd, unix.LOCK_SH|unix.LOCK_NB) // a courtesy; never worth waiting for
	}
	return err
}

// A linker gives the file that is called name in from one more name.
type linker func(from dir, name string) error

func (f *file) create(link linker) (err error) {
	if err := f.openTop(true); err != nil {
		return err
	}
	name := key{f.l.now().UnixNano(), f.ID}.name(kindNew)
	f.fd, err = openAt(f.top.fd, name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, 0o600)
	if err != nil {
		return f.l.fail(err)
	}
	defer f.top.remove(name)
	err = unix.Fchmod(f.fd, fileMode)
	if err == nil {
		err = lock(f.fd)
	}
	if err == nil {
		err = f.write()
	}
	if err == nil {
		err = link(f.top, name)
	}
	if err != nil {
		return f.l.fail(err)
	}
	return nil
}

// publish writes the record and gives it one more name.
func (f *file) publish(link linker) (err error) {
	if f.exists() && !f.deleted() {
		err = f.linkAgain(link)
		if !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	// The directory may be deleted at any step, and is then made again.
	for range 3 {
		f.close()
		err = f.create(link)
		if !errors.Is(err, unix.ENOENT) {
			break
		}
	}
	if err != nil {
		f.close()
	}
	return err
}

func (f *file) linkAgain(link linker) error {
	from := f.top
	name := f.key().name(kindHeld)
	if f.place != nil {
		from, name = f.place.folder, f.place.filename
	}
	err := f.write()
	if err == nil {
		err = link(from, name)
	}
	if err != nil {
		return f.l.fail(err)
	}
	return nil
}

// hold makes the record's claims count, or writes a change to them.
func (f *file) hold() error {
	f.State = stateHeld
	if f.held && !f.deleted() {
		if err := f.write(); err != nil {
			return f.l.fail(err)
		}
		return nil
	}
	err := f.publish(func(from dir, name string) error {
		return unix.Linkat(from.fd, name, f.top.fd, f.key().name(kindHeld), 0)
	})
	f.held = err == nil
	return err
}

// withdraw undoes hold.
func (f *file) withdraw() {
	if f.held {
		f.top.remove(f.key().name(kindHeld))
	}
	f.held, f.State, f.Claims = false, stateWaiting, nil
}

// deleted reports whether readers can no longer find the file, as when a cleaner of /tmp
// has removed it or the whole directory.
func (f *file) deleted() bool {
	name := f.key().name(kindHeld)
	if !f.held && f.place != nil {
		name = filepath.Join(f.place.folderName, f.place.filename)
	}
	var st unix.Stat_t
	err := unix.Lstat(filepath.Join(f.l.path, name), &st)
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)
}

// close removes the file. It unlocks explicitly, so that a stray process with a
// copy of the descriptor cannot keep the lease.
func (f *file) close() {
	if f.held {
		f.top.remove(f.key().name(kindHeld))
	}
	f.leaveLine()
	if f.exists() {
		_ = unlock(f.fd)
	}
	f.forget()
}

// forget closes the descriptors of a file that is not in line, and leaves the file as it is.
func (f *file) forget() {
	closeFD(f.fd)
	f.top.close()
	f.held, f.fd, f.top.fd, f.size = false, -1, -1, 0
}
