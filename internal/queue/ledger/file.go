package ledger

import (
	"errors"
	"io"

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

	held  bool   // linked into top
	queue *place // linked into a folder, or nil
}

func (l *Ledger) newFile(r record) *file {
	r.Version, r.Owner, r.Ticket = version, proc.Self(), l.now().UnixNano()
	return &file{record: r, l: l, top: dir{fd: -1}, fd: -1}
}

func (f *file) write() error {
	data, err := f.encode(f.size)
	if err != nil {
		return err
	}
	n, err := unix.Pwrite(f.fd, data, 0)
	if f.size = max(f.size, n); err == nil && n < len(data) {
		return io.ErrShortWrite
	}
	return err
}

// create makes the record under a temporary name, locked and filled, and has
// link give it a name that others read.
func (f *file) create(link func(from dir, name string) error) (err error) {
	if f.top, err = f.l.open(true); err != nil {
		return err
	}
	_ = unix.Flock(f.top.fd, unix.LOCK_SH|unix.LOCK_NB) // a courtesy; never worth waiting for
	name := entryName(kindNew, f.l.now().UnixNano(), f.ID)
	if f.fd, err = openAt(f.top.fd, name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, 0o600); err == nil {
		defer f.top.remove(name)
		if err = unix.Fchmod(f.fd, 0o644); err == nil {
			err = lock(f.fd)
		}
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

// publish writes the record and gives it one more name, by link.
func (f *file) publish(link func(from dir, name string) error) error {
	if f.fd >= 0 {
		from, name := f.top, f.name(kindHeld)
		if f.queue != nil {
			from, name = f.queue.folder, f.queue.entry
		}
		err := f.write()
		if err == nil {
			err = link(from, name)
		}
		if err == nil {
			return nil
		}
		if !errors.Is(err, unix.ENOENT) {
			return f.l.fail(err)
		}
		f.close() // someone has deleted it: start again, with the same ticket
	}
	err := f.create(link)
	if err != nil {
		f.close()
	}
	return err
}

// hold makes the record's claims count.
func (f *file) hold() error {
	f.State = stateHeld
	if f.held && !f.deleted() {
		if err := f.write(); err != nil {
			return f.l.fail(err)
		}
		return nil
	}
	err := f.publish(func(from dir, name string) error {
		return unix.Linkat(from.fd, name, f.top.fd, f.name(kindHeld), 0)
	})
	f.held = err == nil
	return err
}

// withdraw undoes hold.
func (f *file) withdraw() {
	if f.held {
		f.top.remove(f.name(kindHeld))
	}
	f.held, f.State, f.Claims = false, stateWaiting, nil
}

// deleted reports whether someone, such as a cleaner of /tmp, has removed the file.
func (f *file) deleted() bool {
	var st unix.Stat_t
	return unix.Fstat(f.fd, &st) == nil && st.Nlink == 0
}

// close removes the file. It unlocks explicitly, so that a stray process with a
// copy of the descriptor cannot keep the lease.
func (f *file) close() {
	if f.held {
		f.top.remove(f.name(kindHeld))
	}
	f.leave()
	if f.fd >= 0 {
		_ = unlock(f.fd)
	}
	closeFD(f.fd)
	f.top.close()
	f.held, f.fd, f.top.fd, f.size = false, -1, -1, 0
}
