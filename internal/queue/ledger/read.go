package ledger

// Reading another process's record. A record lives while its file is locked, or while a
// process that it names still runs. Each user's readers delete that user's dead files.

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// A peer is a live record, as read from its file.
type peer struct {
	record
	uid int
}

// outOfResources reports whether err is the reader's own lack of resources. That must
// fail a scan: skipping the file would hand out the memory that it claims.
func outOfResources(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.ENOLCK)
}

// load returns the record in e, or nil if it is dead or junk. It warns of junk.
func (d dir) load(e entry) (*peer, error) {
	p, err := d.readOrReap(e)
	switch {
	case outOfResources(err):
		return nil, err
	case err != nil && !errors.Is(err, unix.ENOENT):
		d.l.warnOnce(e.filename, fmt.Sprintf("skipped %q in the ledger %s: %v", e.filename, d.l.typed, err))
	}
	return p, nil
}

// readOrReap returns the record in e if it lives. If not, it deletes the file if it may.
func (d dir) readOrReap(e entry) (*peer, error) {
	fd, st, err := d.openRegular(e.filename, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer closeFD(fd)
	if st.Size > maxRecord {
		return nil, errNoRecord
	}
	live, err := locked(fd)
	if err != nil {
		return nil, err
	}
	p := &peer{uid: int(st.Uid)}
	if live || e.kind == kindHeld {
		p.record, err = readRecord(fd, live)
		if err == nil && p.ID != e.id {
			err = errors.New("its name is not its own")
		}
	}
	if err == nil && e.kind == kindHeld {
		forked := p.findUnrecordedChild()
		// A claim for a process is not ended by ending that, so cancelling is enough once its holder is dead.
		dropped := p.ForPID && st.Mode&unix.S_IXUSR != 0
		live = live || forked || (!dropped && p.anyProcessRuns())
	}
	switch {
	case live && err == nil:
		p.Ticket = e.ticket
		return p, nil
	case !live && !p.mayRunUnseen(d.l.now()):
		d.reap(e, p.uid)
	}
	return nil, err
}

// reap deletes e, whose file belongs to uid, if the caller may.
func (d dir) reap(e entry, uid int) {
	if me := os.Geteuid(); me != 0 && me != uid {
		return
	}
	if e.kind == kindWaiting {
		d.remove(e.name(kindBell))
	}
	d.remove(e.filename)
}

// processes returns the tops of the process trees whose memory is the lease's.
func (r *record) processes() []proc.ID {
	if r.Child.PID == 0 || slices.Contains(r.Others, r.Child) {
		return r.Others
	}
	return append([]proc.ID{r.Child}, r.Others...)
}

func (r *record) anyProcessRuns() bool {
	return slices.ContainsFunc(r.processes(), func(id proc.ID) bool {
		_, runs := proc.Find(id)
		return runs
	})
}

// mayRunUnseen reports whether a child that cannot be seen from here may still keep the
// lease alive for others.
func (r *record) mayRunUnseen(now time.Time) bool {
	return r.Child.PID != 0 && !proc.Visible(r.Child) && now.Sub(time.Unix(0, r.Since)) < 30*24*time.Hour
}

// findUnrecordedChild looks for the command of an owner that died while starting it, and
// reports whether one may run. If there is no doubt, it also fills in p.Child.
func (p *peer) findUnrecordedChild() bool {
	if p.Forking == 0 || p.Child.PID != 0 || !proc.Visible(p.Owner) {
		return false
	}
	if _, ownerRuns := proc.Find(p.Owner); ownerRuns {
		return false
	}
	command, certain, found := proc.FindCommand(p.uid, p.Forking, EnvLease+"="+p.ID)
	if certain {
		p.Child = proc.Identify(command.PID)
	}
	return found
}

// readRecord reads until it has a whole record. Skipping a torn one would hand
// out its memory, and a writer can lose its core halfway through a write, so a bad
// checksum means junk only in a file that has no writer or has long been quiet.
func readRecord(fd int, hasWriter bool) (record, error) {
	buf := buffers.Get().(*[maxRecord]byte)
	defer buffers.Put(buf)
	began := time.Now()
	for pause := time.Duration(0); ; pause = min(2*pause+time.Microsecond, time.Millisecond) {
		n, err := unix.Pread(fd, buf[:], 0)
		if err != nil {
			return record{}, err
		}
		r, err := decode(buf[:n])
		var st unix.Stat_t
		if !errors.Is(err, errChecksum) || !hasWriter || unix.Fstat(fd, &st) != nil {
			return r, err
		}
		quiet := time.Since(time.Unix(st.Mtim.Unix())).Abs()
		if pause == time.Millisecond && max(quiet, time.Since(began)) > staleAfter {
			return r, err
		}
		time.Sleep(pause)
	}
}

// reapUnfinished deletes what a process left when it died while making its record.
func (d dir) reapUnfinished(e entry) {
	if d.l.now().Sub(time.Unix(0, e.ticket)) > time.Hour {
		_, _ = d.readOrReap(e)
	}
}
