package ledger

// The line is a row of folders, each with up to folderSize waiters. A reader lists them
// all, but opens only the first live waiter of each class: the others are just like it,
// and cannot start before it. So a thousand jobs of one sweep cost one file to read.

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

const folderSize = 48

// farFuture is how far ahead of the clock a ticket is junk. One that is less far ahead
// means that the clock has been set back.
const farFuture = 20 * 365 * 24 * time.Hour

// A place is a waiter's own part of the line.
type place struct {
	folder     dir
	folderName string
	filename   string
	bell       int // negative if none could be made; the waiter then polls
}

// joinLine links the record at the end of the line.
func (f *file) joinLine() error {
	f.State, f.Claims = stateWaiting, nil
	f.Heartbeat = f.l.now().UnixNano()
	filename := f.waitingName(f.l.uid)
	return f.publish(func(from dir, name string) error {
		for try := 0; ; try++ {
			// The last folder may be junk, or may go at any moment: then start another.
			folder, folderName, err := f.lastFolder(try > 0)
			if err == nil {
				err = unix.Linkat(from.fd, name, folder.fd, filename, 0)
				if err == nil {
					f.place = &place{folder, folderName, filename, makeBell(folder, folderName, f.key().name(kindBell))}
					return nil
				}
				folder.close()
			}
			if try == 16 || (try >= 2 && !errors.Is(err, unix.ENOENT)) {
				return err
			}
		}
	})
}

// lastFolder opens the folder at the end of the line, making a new one if that
// is full or fresh is set.
func (f *file) lastFolder(fresh bool) (dir, string, error) {
	entries, err := f.top.list()
	if err != nil {
		return dir{}, "", err
	}
	now := f.l.now().UnixNano()
	folders := slices.DeleteFunc(entries, func(e entry) bool { return e.kind != kindFolder || e.ticket-now > int64(farFuture) })
	if len(folders) == 0 {
		return f.newFolder(now)
	}
	last := folders[len(folders)-1]
	if folder, err := f.top.folder(last.filename); err == nil {
		// Each waiter has two entries, its record and its bell.
		if inside, err := folder.names(); err == nil && len(inside) < 2*folderSize && !fresh {
			return folder, last.filename, nil
		}
		folder.close()
	}
	return f.newFolder(max(now, last.ticket+1))
}

func (f *file) newFolder(ticket int64) (dir, string, error) {
	name := key{ticket, f.ID}.name(kindFolder)
	if err := unix.Mkdirat(f.top.fd, name, 0o700); err != nil {
		return dir{}, "", err
	}
	folder, err := f.top.folder(name)
	if err != nil {
		return dir{}, "", err
	}
	if err := unix.Fchmod(folder.fd, sharedMode); err != nil {
		folder.close()
		return dir{}, "", err
	}
	return folder, name, nil
}

// leaveLine undoes joinLine. Closing the bell wakes the waiter behind.
func (f *file) leaveLine() {
	f.withdrawNotices()
	p := f.place
	if p == nil {
		return
	}
	p.folder.remove(f.key().name(kindBell))
	p.folder.remove(p.filename)
	_ = unix.Unlinkat(f.top.fd, p.folderName, unix.AT_REMOVEDIR) // if it is empty, and ours
	p.folder.close()
	closeFD(p.bell)
	f.place = nil
}

// A waiter is an entry of the line, opened on demand.
type waiter struct {
	entry
	folder string // empty for a request of the reader's own that is not in line yet

	opened  bool
	peer    *peer // nil if it is unopened, dead or junk
	own     bool  // it is the reader's own, and peer is from memory
	stalled bool  // it is stopped, or does not answer
	rung    bool  // and has yet to answer
}

// A line is one reading of the waiters. It keeps at most one folder open.
type line struct {
	top     dir
	waiters []*waiter // in the order of their folders and tickets
	err     error     // the reader ran out of resources, so a waiter may be missing

	unlisted []entry      // the folders that have yet to be listed
	held     map[key]bool // the leases, of which one may not have left the line yet

	open     dir
	openName string
}

// readLine lists the folders among entries, which are those of top.
func readLine(top dir, entries []entry) *line {
	q := newLine(top, entries)
	for q.listNext() {
	}
	return q
}

// newLine is readLine with no folder listed yet.
func newLine(top dir, entries []entry) *line {
	q := &line{top: top, open: dir{fd: -1}, held: map[key]bool{}}
	for _, e := range entries {
		switch e.kind {
		case kindHeld:
			q.held[e.key] = true
		case kindFolder:
			q.unlisted = append(q.unlisted, e)
		}
	}
	return q
}

func (q *line) close() { q.open.close() }

func (q *line) noteError(err error) {
	if outOfResources(err) {
		q.err = err
	}
}

func (q *line) folder(name string) dir {
	if name != q.openName {
		var err error
		q.open.close()
		q.open, err = q.top.folder(name)
		q.openName = name
		q.noteError(err)
	}
	return q.open
}

// listNext adds the next folder's waiters, and reports whether there was a folder.
func (q *line) listNext() bool {
	if len(q.unlisted) == 0 {
		return false
	}
	folder := q.unlisted[0]
	q.unlisted = q.unlisted[1:]
	names, err := q.folder(folder.filename).names()
	q.noteError(err)
	// A young folder may be about to get its first waiter.
	if err == nil && len(names) == 0 && q.top.l.now().Sub(time.Unix(0, folder.ticket)).Abs() > time.Second {
		_ = unix.Unlinkat(q.top.fd, folder.filename, unix.AT_REMOVEDIR) // if it is ours
	}
	entries := parseEntries(slices.DeleteFunc(names, func(name string) bool { return name[0] != kindWaiting }))
	waiters := make([]waiter, len(entries))
	for i, e := range entries {
		if !q.held[e.key] {
			waiters[i] = waiter{entry: e, folder: folder.filename}
			q.waiters = append(q.waiters, &waiters[i])
		}
	}
	return true
}

// matching returns the waiters whose masks cover any of masks.
func (q *line) matching(masks []mask) []*waiter {
	return slices.DeleteFunc(slices.Clone(q.waiters), func(w *waiter) bool {
		return !w.own && !slices.ContainsFunc(masks, w.mask.covers)
	})
}

// openFirsts opens the first waiter of each class that lives and answers, and returns
// those by class. It stops at limit. Waiters without a class are all opened.
func (q *line) openFirsts(waiters []*waiter, limit int) map[uint64]*waiter {
	waiters = slices.Clone(waiters)
	slices.SortStableFunc(waiters, func(a, b *waiter) int { return cmp.Compare(a.instant, b.instant) })
	firsts := map[uint64]*waiter{}
	for _, w := range waiters {
		if len(firsts) == limit {
			break
		}
		if firsts[w.class] == nil && q.load(w) && !w.stalled && w.class != 0 {
			firsts[w.class] = w
		}
	}
	return firsts
}

// load reads w's record and reports whether it lives.
func (q *line) load(w *waiter) bool {
	if w.opened {
		return w.peer != nil
	}
	w.opened = true
	folder := q.folder(w.folder)
	if folder.fd < 0 {
		return false
	}
	var err error
	w.peer, err = folder.load(w.entry)
	if w.peer == nil {
		q.noteError(err)
		return false
	}
	w.stalled = q.unanswered(w) || isStopped(w.peer.Owner)
	return true
}

func isStopped(id proc.ID) bool {
	if id == proc.Self() {
		return false
	}
	info, runs := proc.Find(id)
	return runs && info.Stopped
}
