package ledger

// Each waiter has a bell: a FIFO that it reads and anyone may write. A waiter that
// leaves a ring unanswered for staleAfter is passed over until it answers, as is one
// that is seen to be stopped. So only those who are asked have to show that they live,
// and the rest sleep.

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	staleAfter = 10 * time.Second
	// maxRings bounds the waiters that one process wakes at a time. Each of them wakes more.
	maxRings = 4
)

// makeBell returns the reading end of a new bell, or -1.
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

// emptyBell answers a bell, and reports whether it had rung.
func emptyBell(fd int) bool {
	var rings [512]byte
	n, _ := unix.Read(fd, rings[:])
	return n > 0
}

// openBell returns the writing end of w's bell, or -1 if nobody reads it, and when
// it last rang.
func (q *line) openBell(w *waiter) (fd int, rang time.Time) {
	fd, err := openAt(q.folder(w.folder).fd, w.name(kindBell), unix.O_WRONLY, 0)
	var st unix.Stat_t
	if err != nil || unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFIFO || st.Nlink != 1 {
		closeFD(fd)
		q.noteError(err)
		return -1, rang
	}
	return fd, time.Unix(st.Mtim.Unix())
}

// unanswered reports whether the opened waiter w has been silent for too long: since its
// bell rang or, if it has none, since its heartbeat. It sets w.rung.
func (q *line) unanswered(w *waiter) bool {
	now := q.top.l.now()
	bell, rang := q.openBell(w)
	if bell < 0 {
		return now.Sub(time.Unix(0, w.peer.Heartbeat)).Abs() > q.top.l.staleAfter
	}
	defer closeFD(bell)
	unread, _ := unix.IoctlGetInt(bell, ioctlUnread)
	w.rung = unread > 0
	return w.rung && now.Sub(rang).Abs() > q.top.l.staleAfter
}

// ring wakes an opened waiter. A second ring would restart the clock of one that
// does not answer, and tell it nothing: it looks after it has emptied its bell.
func (q *line) ring(w *waiter) {
	if w.rung || w.own {
		return
	}
	w.rung = true
	if fd, _ := q.openBell(w); fd >= 0 {
		_, _ = unix.Write(fd, []byte{0}) // if it is full or gone, there is no one to wake
		closeFD(fd)
	}
}

// wake rings the first waiters for each device, and for the lease parent, if there is one.
// They ask the policy who is next, and ring that one.
func (l *Ledger) wake(devices []Device, parent string) {
	top, entries, err := l.openList()
	if err != nil {
		return // the first waiters also poll
	}
	defer top.close()
	q := newLine(top, entries)
	defer q.close()
	masks := masksOf(devices)
	if parent != "" {
		masks = append(masks, maskOf(parent))
	}
	for _, m := range masks {
		first := q.firstAwake(m)
		if first == nil {
			continue
		}
		q.ring(first) // which a waiter of another version expects
		for _, w := range q.openFirsts(q.matching([]mask{m}), maxRings) {
			q.ring(w)
		}
	}
}

// firstAwake returns the first waiter for m that lives and answers, or nil. It lists no
// more folders than that takes.
func (q *line) firstAwake(m mask) *waiter {
	for i := 0; ; i++ {
		for i == len(q.waiters) {
			if !q.listNext() {
				return nil
			}
		}
		if w := q.waiters[i]; w.mask.covers(m) && q.load(w) && !w.stalled {
			return w
		}
	}
}

func masksOf(devices []Device) []mask {
	masks := make([]mask, len(devices))
	for i, d := range devices {
		masks[i] = maskOf(d.memoryName())
	}
	return masks
}
