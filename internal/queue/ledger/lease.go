package ledger

import (
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// A Lease is a granted request, safe for concurrent use. It lasts until Release,
// or until its process and the child given to SetChild have both ended.
type Lease struct {
	devices []Device

	mu       sync.Mutex
	file     *file
	released bool
}

// ID returns the lease's id, which is what $BERTH_LEASE holds for its command.
func (l *Lease) ID() string { return l.file.ID }

// Devices returns the devices granted, best first.
func (l *Lease) Devices() []Device { return slices.Clone(l.devices) }

// Nested reports whether the lease draws on [Request.Parent].
func (l *Lease) Nested() bool { return l.file.Parent != "" }

// File returns a new descriptor that keeps the lease alive, for a child to
// inherit as [ChildFD]. The caller closes it once the child has started.
func (l *Lease) File() (*os.File, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.released {
		return nil, ErrReleased
	}
	fd, err := unix.FcntlInt(uintptr(l.file.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, l.file.l.fail(err)
	}
	return os.NewFile(uintptr(fd), "lease "+l.ID()), nil
}

// SetChild records the command, which must not have been waited for. From then on
// its descendants' memory is the lease's use, and the lease lives while it does.
func (l *Lease) SetChild(pid int) error {
	return l.update(func(r *record) { r.Child = proc.Identify(pid) })
}

// report records how much of a [Reported] lease is in use on a device.
func (l *Lease) report(uuid string, used int64) error {
	// Only its Account changes the claims, so that may read them unlocked.
	i := slices.IndexFunc(l.file.Claims, func(c claim) bool { return c.UUID == uuid })
	if l.file.Claims[i].Used == used {
		return nil
	}
	return l.update(func(r *record) { r.Claims[i].Used = used })
}

func (l *Lease) update(change func(*record)) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.released {
		return ErrReleased
	}
	change(&l.file.record)
	return l.file.hold()
}

// Used samples the memory that the command and its descendants hold on each of
// [Lease.Devices]. A figure is -1 where it cannot be known, as when the driver's
// pids are hidden. It also puts the record back if someone has deleted it.
func (l *Lease) Used() []int64 {
	l.mu.Lock()
	if !l.released && (!l.file.held || l.file.deleted()) {
		_ = l.file.hold() // the next sample tries again
	}
	me := &job{record: l.file.record}
	me.Claims = slices.Clone(me.Claims)
	l.mu.Unlock()

	who := newOwners([]*job{me})
	used := make([]int64, len(l.devices))
	for i, d := range l.devices {
		b := &book{Device: d}
		if !d.Host {
			b.total, b.free, _ = d.Memory() // only to tell an idle device from hidden pids
		}
		b.count([]*job{me}, who, true)
		if used[i] = b.shares[me.ID].used; !b.shares[me.ID].known {
			used[i] = -1
		}
	}
	return used
}

// Release ends the lease, whoever has inherited its descriptor, and wakes the
// next in line. A second call does nothing.
func (l *Lease) Release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.released {
		l.released = true
		l.file.close()
		l.file.wake(l.devices)
	}
}
