package ledger

// A granted request: naming its processes, keeping its record in place, charging its user, and ending it.

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// tendEvery is how often a lease checks that its record is still there.
const tendEvery = 250 * time.Millisecond

// A Lease is a granted request, safe for concurrent use. It lasts until Release, or until
// its process and the child given to SetChild have both ended. If its record is deleted,
// it puts that back by itself.
type Lease struct {
	l       *Ledger
	key     key
	devices []Device // one for each claim: those asked among, then the host for HostBytes
	count   int      // how many of those were asked among

	mu           sync.Mutex
	file         *file
	shadow       shadow
	timer        *time.Timer
	released     bool
	activityRead Instant
	meter        meter
	wasCancelled bool // as of its end
}

// A meter adds up the GPU memory that a lease uses over time.
type meter struct {
	gpus    float64 // in use at the last reading, in whole devices
	read    Instant // when that was
	seconds float64 // GPU-seconds until then, since the lease was last charged
}

func (m *meter) update(now Instant, gpus float64) {
	m.seconds += m.gpus * now.Sub(m.read).Seconds()
	m.gpus, m.read = gpus, now
}

func newLease(f *file, devices []Device, s shadow) *Lease {
	l := &Lease{l: f.l, key: f.key(), devices: devices, count: f.Want.Count, file: f, shadow: s}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.timer = time.AfterFunc(max(tendEvery, f.l.minSleep), l.tend)
	return l
}

// tend puts the record back if it has been deleted, and charges the lease now and then.
func (l *Lease) tend() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.released {
		return
	}
	l.timer.Reset(tendEvery)
	due := l.file.Charged != 0 && l.l.instant().Sub(l.file.Charged) > chargeEvery
	if due {
		l.chargeLocked(false)
	}
	if (due || l.lostLocked()) && l.l.parentExists() {
		_ = l.writeLocked() // the next time tries again
	}
}

func (l *Lease) lostLocked() bool { return !l.file.held || l.file.deleted() }

// writeLocked publishes the record and its shadow. l.mu must be held.
func (l *Lease) writeLocked() error {
	lost := l.lostLocked()
	cancelled := lost && l.file.cancelled()
	err := l.file.hold()
	if cancelled && err == nil {
		_ = unix.Fchmod(l.file.fd, cancelledMode) // it is the caller's own file
	}
	if lost {
		// The parent directory may be a new one too.
		defer l.shadow.close()
		l.shadow = l.l.openShadows()
	}
	l.shadow.cast(l.l, &l.file.record)
	return err
}

// chargeLocked adds the time since the last charge to the user's usage. l.mu must be held.
func (l *Lease) chargeLocked(ended bool) {
	f := l.file
	if f.Charged == 0 || !f.exists() {
		return
	}
	now := l.l.instant()
	l.meter.update(now, l.meter.gpus)
	line := f.uncharged(now)
	line.time = l.l.now()
	line.used = l.meter.seconds
	if ended && slices.ContainsFunc(f.Claims, claim.onGPU) {
		line.jobs = 1
	}
	f.top.addUsage(line)
	f.Charged, l.meter.seconds = now, 0
}

// ID returns the lease's id, which is what $BERTH_LEASE holds for its command.
func (l *Lease) ID() string { return l.key.id }

// Devices returns the devices granted, best first, without the host of [Request.HostBytes].
func (l *Lease) Devices() []Device { return slices.Clone(l.devices[:l.count]) }

// File returns a new descriptor that keeps the lease alive, for a child to inherit
// or to give to [Ledger.Adopt]. The caller closes it once the child has started.
func (l *Lease) File() (*os.File, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.released {
		return nil, ErrReleased
	}
	fd, err := unix.FcntlInt(uintptr(l.file.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, l.l.fail(err)
	}
	return os.NewFile(uintptr(fd), "lease "+l.ID()), nil
}

// Adopt makes the caller the holder of a lease that another process took and then gave to
// [Lease.Forget]. It closes f, which is from [Lease.File]. Devices must include those granted.
func (l *Ledger) Adopt(f *os.File, devices []Device) (*Lease, error) {
	defer f.Close()
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, l.fail(err)
	}
	own := &file{l: l, top: dir{fd: -1}, fd: fd, held: true}
	granted, err := own.takeOver(devices)
	if err != nil {
		own.forget()
		return nil, fmt.Errorf("cannot take the lease over: %w", err)
	}
	lease := newLease(own, granted, l.openShadows())
	takeOver := func(r *record) {
		r.Owner = proc.Self()
		r.Dispatched = false
	}
	if err := lease.update(takeOver); err != nil {
		lease.Release()
		return nil, err
	}
	return lease, nil
}

// Rehearse makes a later [Ledger.Adopt] quick: package json studies a type when it first meets it.
func Rehearse() { _, _ = new(record).encode(0) }

// takeOver reads the record from f's descriptor, and returns the device of each claim.
func (f *file) takeOver(devices []Device) (granted []Device, err error) {
	f.record, err = readRecord(f.fd, true)
	if err != nil {
		return nil, err
	}
	if f.State != stateHeld || len(f.Claims) < f.Want.Count {
		return nil, errNoRecord
	}
	for _, c := range f.Claims {
		i := slices.IndexFunc(devices, func(d Device) bool { return d.UUID == c.UUID })
		if i < 0 {
			return nil, fmt.Errorf("its device %s cannot be seen from here", c.UUID)
		}
		granted = append(granted, devices[i])
	}
	var st unix.Stat_t
	if err := unix.Fstat(f.fd, &st); err != nil {
		return nil, err
	}
	f.size = int(st.Size)
	return granted, f.openTop(true)
}

// Forget lets go of the lease without ending it. It lives on for as long as a descriptor from
// [Lease.File] is open, or a process that it names runs.
func (l *Lease) Forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.endLocked() {
		l.file.forget()
	}
}

// endLocked stops all that the lease does in this process, and reports whether it had not
// ended before. l.mu must be held.
func (l *Lease) endLocked() bool {
	if l.released {
		return false
	}
	l.released = true
	l.wasCancelled = l.file.cancelled()
	l.timer.Stop()
	l.shadow.close()
	return true
}

// Starting records that the command is about to be started, so that it can be found should
// this process be killed before SetChild. The command must have [EnvLease] in its environment.
func (l *Lease) Starting() error {
	return l.update(func(r *record) { r.Forking = proc.Now() })
}

// SetChild records the command, which must not have been waited for. From then on
// its descendants' memory is the lease's use, and the lease lives while it does.
func (l *Lease) SetChild(pid int) error {
	return l.update(func(r *record) { r.Child = proc.Identify(pid) })
}

// SetOthers records more processes like the child, such as orphans that init has adopted.
func (l *Lease) SetOthers(pids []int) error {
	return l.update(func(r *record) { r.Others = identifyTops(pids) })
}

// identifyTops returns those of pids whose parents are not among them, as many as a record holds.
func identifyTops(pids []int) (ids []proc.ID) {
	for _, pid := range pids {
		info, runs := proc.Stat(pid)
		if runs && !slices.Contains(pids, info.Parent) && len(ids) < maxOthers {
			ids = append(ids, proc.Identify(pid))
		}
	}
	return ids
}

// LeaveBehind is Release for a command that has ended and left processes running. They and
// their descendants keep the claim for a minute, and after that wherever they use a GPU.
func (l *Lease) LeaveBehind(pids []int) error {
	others := identifyTops(pids)
	if len(others) == 0 {
		l.Release()
		return nil
	}
	err := l.update(func(r *record) {
		l.chargeLocked(true)
		r.Owner, r.Child, r.Others, r.Charged = proc.ID{}, others[0], others, 0
		r.Left = l.l.instant()
	})
	l.Forget()
	return err
}

// report records how much of a [Reported] lease is in use on a device.
func (l *Lease) report(uuid string, used int64) error {
	// Only its Account changes the claims, so that may read them unlocked.
	i := slices.IndexFunc(l.file.Claims, func(c claim) bool { return c.UUID == uuid })
	if l.file.Claims[i].Used == used {
		return nil
	}
	return l.update(func(r *record) {
		r.Claims[i].Used = used
		l.meterLocked(func(i int) int64 { return r.Claims[i].Used })
	})
}

// meterLocked takes a reading of each claim's use, which is negative if unknown. l.mu must be held.
func (l *Lease) meterLocked(used func(i int) int64) {
	var gpus float64
	for i, c := range l.file.Claims {
		switch {
		case !c.onGPU():
		case used(i) < 0:
			gpus += c.fraction(c.Bytes)
		default:
			gpus += c.fraction(used(i))
		}
	}
	l.meter.update(l.l.instant(), gpus)
}

// update changes the record and publishes it. It calls change with l.mu held.
func (l *Lease) update(change func(*record)) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.released {
		return ErrReleased
	}
	change(&l.file.record)
	return l.writeLocked()
}

// snapshot returns a copy of the record. It first puts the record back if that has been deleted.
func (l *Lease) snapshot() record {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.released && l.lostLocked() {
		_ = l.writeLocked() // tend tries again
	}
	r := l.file.record
	r.Claims = slices.Clone(r.Claims)
	return r
}

// Resize makes the claim on each of [Lease.Devices] so many bytes, also where it was for the
// whole. It raises a claim only into room that is promised to nobody, and otherwise changes
// nothing and returns a [*BusyError].
func (l *Lease) Resize(bytes int64) error {
	if bytes <= 0 || bytes > maxBytes {
		return errors.New("a claim's size is out of range")
	}
	before := l.snapshot()
	after := before
	after.Claims = slices.Clone(before.Claims)
	after.Want.Whole, after.Want.Bytes = false, bytes
	raised := false
	for i, d := range l.Devices() {
		if !d.Exclusive {
			raised = raised || bytes > before.Claims[i].Bytes
			after.Claims[i].Bytes, after.Claims[i].Whole = bytes, false
		}
	}
	err := l.setClaims(&after)
	if err == nil && raised {
		var fits bool
		fits, err = l.l.confirm(&after, l.devices)
		if err == nil && !fits {
			err = &BusyError{Status{Reason: after.Want.need() + ", but that room is promised to other jobs"}}
		}
		if err != nil {
			_ = l.setClaims(&before) // it has just been written, so its blocks are there
		}
	}
	l.l.wake(l.devices, before.Parent)
	return err
}

// setClaims publishes the want and the claims of from.
func (l *Lease) setClaims(from *record) error {
	return l.update(func(r *record) {
		l.chargeLocked(false)
		r.Want = from.Want
		r.Claims = slices.Clone(from.Claims)
		if l.shadow >= 0 {
			_ = unlock(int(l.shadow)) // it may shrink, and is cast again at once
		}
	})
}

// Release ends the lease, whoever has inherited its descriptor, and wakes the
// next in line. A second call does nothing.
func (l *Lease) Release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.endLocked() {
		l.chargeLocked(true)
		l.file.close()
		l.l.wake(l.devices, l.file.Parent)
	}
}
