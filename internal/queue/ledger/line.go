package ledger

// The queue is a row of folders with about folderSize waiters in each. Its order
// is by folder and then by ticket. Readers open a folder only when they get that
// far, so the cost of handing over does not grow with the length of the line.
//
// Each waiter has a bell: a FIFO that it reads and anyone may write. A waiter
// that leaves a ring unanswered for staleAfter is passed over until it answers,
// as is one that is seen to be stopped. So only those who are asked have to show
// that they live, and the rest sleep.

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

const (
	folderSize = 48
	staleAfter = 10 * time.Second
)

// A place is a waiter's own part of the queue.
type place struct {
	folder dir
	name   string // the folder's
	entry  string // the record's name in it
	bell   int    // negative if none could be made; the waiter then polls
}

// join links the record at the end of the queue.
func (f *file) join() error {
	f.State, f.Claims, f.Heartbeat = stateWaiting, nil, f.l.now().UnixNano()
	return f.publish(func(from dir, name string) error {
		for try := 0; ; try++ {
			// The last folder may be junk, or may go at any moment: then start another.
			folder, folderName, err := f.lastFolder(try > 0)
			if err == nil {
				if err = unix.Linkat(from.fd, name, folder.fd, f.name(kindWaiting), 0); err == nil {
					f.queue = &place{folder, folderName, f.name(kindWaiting), makeBell(folder, folderName, f.name(kindBell))}
					return nil
				}
				folder.close()
			}
			if try == 2 && !errors.Is(err, unix.ENOENT) || try == 16 {
				return err
			}
		}
	})
}

// lastFolder opens the folder at the end of the queue, making a new one if that
// is full or fresh is set.
func (f *file) lastFolder(fresh bool) (dir, string, error) {
	top, err := f.top.folder(".")
	if err != nil {
		return dir{}, "", err
	}
	defer top.close()
	entries, err := top.list()
	if err != nil {
		return dir{}, "", err
	}
	ticket := f.l.now().UnixNano()
	for _, e := range slices.Backward(entries) {
		// A folder from the far future is junk; one from the near future means that the clock was set back.
		if e.kind != kindFolder || e.ticket-ticket > int64(365*24*time.Hour) {
			continue
		}
		if ticket = max(ticket, e.ticket+1); fresh {
			break
		}
		if folder, err := top.folder(e.name); err == nil {
			if inside, err := folder.list(); err == nil && len(inside) < 2*folderSize {
				return folder, e.name, nil
			}
			folder.close()
		}
		break
	}
	name := entryName(kindFolder, ticket, f.ID)
	if err := unix.Mkdirat(top.fd, name, 0o700); err != nil {
		return dir{}, "", err
	}
	folder, err := top.folder(name)
	if err == nil {
		if err = unix.Fchmod(folder.fd, sharedMode); err != nil {
			folder.close()
		}
	}
	return folder, name, err
}

func makeBell(folder dir, folderName, name string) int {
	if makeFIFO(folder, folderName, name) != nil {
		return -1
	}
	// Holding the writing end too keeps it from ever reading as closed.
	fd, err := openAt(folder.fd, name, unix.O_RDWR, 0)
	if err != nil || unix.Fchmod(fd, 0o622) != nil {
		closeFD(fd)
		folder.remove(name)
		return -1
	}
	return fd
}

// leave undoes join. Closing the bell wakes the waiter behind.
func (f *file) leave() {
	if p := f.queue; p != nil {
		p.folder.remove(f.name(kindBell))
		p.folder.remove(p.entry)
		_ = unix.Unlinkat(f.top.fd, p.name, unix.AT_REMOVEDIR) // if it is empty, and ours
		p.folder.close()
		closeFD(p.bell)
		f.queue = nil
	}
}

// A waiter is an entry of the queue, opened on demand.
type waiter struct {
	entry
	folder string

	loaded  bool
	*job         // nil if it is dead or junk
	stalled bool // stopped, or not answering
	rung    bool // and it has yet to answer
}

// A line is one reading of the queue. It keeps at most one folder open.
type line struct {
	top     dir
	unread  []entry // folders
	waiters []*waiter
	err     error

	open     dir
	openName string
}

func newLine(top dir, entries []entry) *line {
	q := &line{top: top, open: dir{fd: -1}}
	for _, e := range entries {
		if e.kind == kindFolder {
			q.unread = append(q.unread, e)
		}
	}
	return q
}

func (q *line) close() { q.open.close() }

func (q *line) note(err error) {
	if scarce(err) {
		q.err = err
	}
}

func (q *line) folder(name string) dir {
	if name != q.openName {
		var err error
		q.open.close()
		q.open, err = q.top.folder(name)
		q.openName = name
		q.note(err)
	}
	return q.open
}

// all yields the waiters in order, listing folders as it comes to them.
func (q *line) all(yield func(*waiter) bool) {
	for i := 0; ; i++ {
		for i == len(q.waiters) {
			if len(q.unread) == 0 {
				return
			}
			q.list(q.unread[0])
			q.unread = q.unread[1:]
		}
		if !yield(q.waiters[i]) {
			return
		}
	}
}

func (q *line) list(folder entry) {
	entries, err := q.folder(folder.name).list()
	q.note(err)
	// A young folder may be about to get its first waiter.
	if err == nil && len(entries) == 0 && q.top.l.now().Sub(time.Unix(0, folder.ticket)).Abs() > time.Second {
		_ = unix.Unlinkat(q.top.fd, folder.name, unix.AT_REMOVEDIR) // if it is ours
	}
	for _, e := range entries {
		if e.kind == kindWaiting {
			q.waiters = append(q.waiters, &waiter{entry: e, folder: folder.name})
		}
	}
}

// load reads w's record and reports whether it lives.
func (q *line) load(w *waiter) bool {
	if w.loaded {
		return w.job != nil
	}
	w.loaded = true
	folder := q.folder(w.folder)
	if folder.fd < 0 {
		return false
	}
	var err error
	if w.job, err = folder.load(w.entry); w.job == nil {
		q.note(err)
		return false
	}
	silentSince := time.Unix(0, w.Heartbeat)
	bell, rang := q.openBell(w)
	if bell >= 0 {
		n, _ := unix.IoctlGetInt(bell, ioctlUnread)
		w.rung, silentSince = n > 0, rang
		closeFD(bell)
	}
	w.stalled = (w.rung || bell < 0) && q.top.l.now().Sub(silentSince) > staleAfter
	if !w.stalled && w.Owner != proc.Self() {
		info, ok := proc.Find(w.Owner)
		w.stalled = ok && info.Stopped
	}
	return true
}

// openBell returns the writing end of w's bell, or -1 if nobody reads it, and when
// it last rang.
func (q *line) openBell(w *waiter) (fd int, rang time.Time) {
	fd, err := openAt(q.folder(w.folder).fd, entryName(kindBell, w.ticket, w.id), unix.O_WRONLY, 0)
	var st unix.Stat_t
	if err != nil || unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFIFO || st.Nlink != 1 {
		closeFD(fd)
		q.note(err)
		return -1, rang
	}
	return fd, time.Unix(st.Mtim.Unix())
}

// ring wakes a loaded waiter. A second ring would restart the clock of one that
// does not answer, and tell it nothing: it looks after it has emptied its bell.
func (q *line) ring(w *waiter) {
	if w.rung {
		return
	}
	w.rung = true
	if fd, _ := q.openBell(w); fd >= 0 {
		_, _ = unix.Write(fd, []byte{0}) // if it is full or gone, there is no one to wake
		closeFD(fd)
	}
}

// wake rings the first waiter for each device, and for the lease that f draws on.
// That one looks for the others.
func (f *file) wake(devices []Device) {
	top, err := f.l.open(false)
	if err != nil {
		return // the first waiters also poll
	}
	defer top.close()
	entries, _ := top.list()
	q := newLine(top, entries)
	defer q.close()
	devices = slices.Clone(devices)
	if f.Parent != "" {
		devices = append(devices, Device{UUID: f.Parent})
	}
	for w := range q.all {
		if !slices.ContainsFunc(devices, func(d Device) bool { return w.mask.covers(d.mask()) }) || !q.load(w) || w.stalled {
			continue
		}
		q.ring(w)
		served := func(d Device) bool { return w.Parent == d.UUID || w.Parent == "" && w.Want.includes(d) }
		if devices = slices.DeleteFunc(devices, served); len(devices) == 0 {
			return
		}
	}
}
