package ledger

// Messages between jobs. No process signals another user's, so each message is a file
// that the one concerned looks for:
//
//   - A waiter asks a preemptible lease to yield by linking its own record under that
//     lease's name. The request thus ends with the waiter.
//   - A lease that took room promised to others leaves a note, so that its victims can
//     name it after it has been ended.
//   - A job is cancelled by a bit in the mode of its record, which only its user and root can set.

import (
	"errors"
	"fmt"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// yieldWithin is how long a lease has to yield. After that, nobody counts on it.
	yieldWithin   = time.Minute
	noteLasts     = 5 * time.Minute
	cancelledMode = fileMode | unix.S_IXUSR
)

// askToYield asks a lease to yield, for as long as f is in line.
func (f *file) askToYield(lease key) {
	if f.place == nil || f.notices[lease] != "" {
		return
	}
	name := fmt.Sprintf("%s.%s.%x", lease.name(kindYield), f.ID, int64(f.l.instant()))
	if unix.Linkat(f.place.folder.fd, f.place.filename, f.top.fd, name, 0) != nil {
		return // the next look tries again
	}
	if f.notices == nil {
		f.notices = map[key]string{}
	}
	f.notices[lease] = name
}

func (f *file) withdrawNotices() {
	for _, name := range f.notices {
		f.top.remove(name)
	}
	f.notices = nil
}

// yieldNotices returns when each lease was first asked to yield by a waiter that still lives.
func (d dir) yieldNotices(entries []entry) map[key]Instant {
	asked := map[key]Instant{}
	for _, e := range entries {
		if e.kind != kindYield {
			continue
		}
		fd, st, err := d.openRegular(e.filename, unix.O_RDONLY)
		if err != nil {
			continue
		}
		live, err := locked(fd)
		closeFD(fd)
		first, again := asked[e.key]
		switch {
		case err != nil:
		case !live:
			d.reap(e, int(st.Uid))
		case !again || e.instant < first:
			asked[e.key] = e.instant
		}
	}
	return asked
}

// leaveNote records that r holds used bytes of a device, some of them promised to others.
func (d dir) leaveNote(r record, uuid string, used int64) {
	r.Claims = []claim{{UUID: uuid, Bytes: r.Want.Bytes, Used: used}}
	if data, err := r.encode(0); err == nil {
		_ = d.createFile(key{d.l.now().UnixNano(), r.ID}.name(kindOverrun), data) // only advice rests on it
	}
}

// readNote returns the record in a note, or nil. It deletes a note that has expired.
func (d dir) readNote(e entry) *peer {
	fd, st, err := d.openRegular(e.filename, unix.O_RDONLY)
	if err != nil {
		return nil
	}
	defer closeFD(fd)
	if d.noteExpired(e) {
		d.reap(e, int(st.Uid))
		return nil
	}
	r, err := readRecord(fd, false)
	if err != nil || len(r.Claims) != 1 {
		return nil
	}
	return &peer{r, int(st.Uid)}
}

func (d dir) noteExpired(e entry) bool {
	return d.l.now().Sub(time.Unix(0, e.ticket)).Abs() > noteLasts
}

// Cancel marks every waiting or running job with this id that the caller may cancel:
// its own, or for root anyone's. A waiter then fails with [ErrCancelled], and a holder
// sees [Lease.Cancelled]. If there is no such job the error matches fs.ErrNotExist, and
// if it is another user's, fs.ErrPermission.
func (l *Ledger) Cancel(id string) error {
	top, entries, err := l.openList()
	if err != nil {
		return err
	}
	defer top.close()
	q := readLine(top, entries)
	defer q.close()
	result := fs.ErrNotExist
	mark := func(d dir, e entry) {
		err := d.markCancelled(e)
		if result != nil && !errors.Is(err, fs.ErrNotExist) {
			result = err
		}
	}
	for _, w := range q.waiters {
		if w.id == id && q.load(w) {
			mark(q.folder(w.folder), w.entry)
			q.ring(w)
		}
	}
	// A waiter may have become a lease meanwhile.
	entries, _ = top.list()
	for _, e := range entries {
		if e.kind != kindHeld || e.id != id {
			continue
		}
		if holder, _ := top.load(e); holder != nil {
			mark(top, e)
		}
	}
	if result != nil {
		return fmt.Errorf("cannot cancel job %s: %w", id, result)
	}
	return nil
}

func (d dir) markCancelled(e entry) error {
	fd, _, err := d.openRegular(e.filename, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	return unix.Fchmod(fd, cancelledMode)
}

func (f *file) cancelled() bool {
	var st unix.Stat_t
	return f.exists() && unix.Fstat(f.fd, &st) == nil && st.Mode&unix.S_IXUSR != 0
}
