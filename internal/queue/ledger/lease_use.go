package ledger

// What a holder can learn about its lease. A job may use more than it claimed as long as
// every other running job's claim can still be met, and its claim then grows with it.
// Beyond that it has taken another's room. Its own wrapper may end it for that, so wherever
// there is doubt the answer here is that nobody has been harmed.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/internal/text/size"
)

// A Sample is a lease's memory on one device.
type Sample struct {
	Device
	Used  int64 // -1 where it cannot be known, as when the driver's pids are hidden
	Claim int64
	Whole bool
}

// IsOverClaim reports whether the lease has a claim of some size on the device, and uses more.
func (s Sample) IsOverClaim() bool { return !s.Whole && s.Claim != 0 && s.Used > s.Claim }

// Sample measures the memory that the command and its descendants hold on each of
// [Lease.Devices], and then on the host if the request had HostBytes.
func (l *Lease) Sample() []Sample {
	r := l.snapshot()
	used := l.measureAlone(&r)
	if r.ForPID {
		used = l.measureAmongOthers(used)
	}
	samples := make([]Sample, len(l.devices))
	for i, d := range l.devices {
		samples[i] = Sample{Device: d, Used: used[i], Claim: r.Claims[i].Bytes, Whole: r.Claims[i].Whole}
	}
	l.noteActivity(&r, samples)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.meterLocked(func(i int) int64 { return used[i] })
	return samples
}

// measureAlone reads no other record, so that it is cheap enough to call many times a second.
func (l *Lease) measureAlone(r *record) []int64 {
	me := &peer{record: *r}
	who := newOwners([]*peer{me})
	used := make([]int64, len(l.devices))
	for i, d := range l.devices {
		t := &tally{Device: d}
		if !d.Host {
			t.total, t.free, _ = d.Memory() // only to tell an idle device from hidden pids
		}
		t.addShares([]*peer{me}, nil)
		t.measure(who, true)
		used[i] = -1
		if t.shareOf[me].known {
			used[i] = t.shareOf[me].used
		}
	}
	return used
}

// measureAmongOthers serves a process that may have several leases, between which its use is
// divided. If the ledger cannot be read, it returns alone.
func (l *Lease) measureAmongOthers(alone []int64) []int64 {
	s, me, err := l.scan(l.devices)
	if err != nil {
		return alone
	}
	defer s.close()
	used := make([]int64, len(l.devices))
	for i, d := range l.devices {
		used[i] = s.useOf(me, d.UUID)
	}
	return used
}

// scan reads the ledger and finds the lease in it.
func (l *Lease) scan(devices []Device) (*scan, *peer, error) {
	l.snapshot()
	s, err := l.l.scan(devices, scanOptions{outsiders: true})
	if err != nil {
		return nil, nil, err
	}
	me := s.holder(l.key)
	if me == nil {
		s.close()
		return nil, nil, ErrReleased
	}
	return s, me, nil
}

// An OverClaimError says that a lease holds room that is promised to other running jobs.
type OverClaimError struct {
	Device      Device
	Used, Claim int64
	Short       int64 // by how much the victims' claims can no longer be met
	Victims     []Job
}

func (e *OverClaimError) Error() string {
	ids := make([]string, len(e.Victims))
	for i, victim := range e.Victims {
		ids[i] = victim.ID
	}
	return fmt.Sprintf("the job uses %s on %s with a claim of %s, which leaves job %s short of %s",
		size.Format(e.Used), e.Device.Name, size.Format(e.Claim), strings.Join(ids, " and job "), size.Format(e.Short))
}

// Grow raises the claim on a device to the use that a [Sample] showed. If that use includes room
// which is promised to another running job, it returns an [*OverClaimError] instead. Where that
// cannot be told yet, it returns nil and leaves the claim as it is.
func (l *Lease) Grow(uuid string, used int64) error {
	i := slices.IndexFunc(l.devices, func(d Device) bool { return d.UUID == uuid })
	if i < 0 {
		return fmt.Errorf("job %s has no claim on %s", l.ID(), uuid)
	}
	s, me, err := l.scan(l.devices[i : i+1])
	if err != nil {
		return err
	}
	defer s.close()
	t := s.tallies[0]
	mine := t.shareOf[me]
	if t.err != nil {
		return t.err
	}
	used = min(used, mine.used) // it may have given some back since
	if mine.whole || used <= me.Claims[i].Bytes {
		return nil
	}
	victims, certain, possible := t.promisesBeside(mine)
	switch {
	case used <= mine.claimed(), possible <= t.mostFree:
		return l.update(func(r *record) {
			l.chargeLocked(false)
			r.Claims[i].Bytes = max(r.Claims[i].Bytes, used)
		})
	case certain <= t.mostFree:
		return nil
	}
	s.top.leaveNote(me.record, uuid, used)
	overClaim := &OverClaimError{Device: t.Device, Used: used, Claim: me.Claims[i].Bytes, Short: certain - t.mostFree}
	for _, victim := range victims {
		overClaim.Victims = append(overClaim.Victims, s.describeHolder(victim.peer))
	}
	return overClaim
}

// promisesBeside returns the running jobs that mine could harm, and the least and the most that
// they have been promised and not yet used.
func (t *tally) promisesBeside(mine *share) (victims []*share, least, most int64) {
	for _, s := range t.shares {
		if !s.canBeHarmedBy(mine) || !t.sameBudget(s) {
			continue
		}
		most += s.promised
		// One whose command has not started may yet lose its race for the room.
		started := s.Source != Measured || s.Child.PID != 0
		if certain := s.claimed() - s.mostUsed; s.known && started && certain > 0 {
			least += certain
			victims = append(victims, s)
		}
	}
	for _, bytes := range t.unrecorded {
		most += bytes
	}
	return victims, least, most
}

// canBeHarmedBy reports whether s stands beside mine, or beside an ancestor of mine that has
// outgrown its claim too.
func (s *share) canBeHarmedBy(mine *share) bool {
	if s.Source == Loose || s.whole || mine.inside(s) {
		return false
	}
	for rival := mine; rival != nil && rival.used > rival.bytes; rival = rival.parent {
		if s.parent == rival.parent {
			return true
		}
	}
	return false
}

// sameBudget reports whether s's claim is on the memory that t counts. Jobs in different
// cgroups see hosts of different sizes, and cannot take each other's room.
func (t *tally) sameBudget(s *share) bool {
	return !t.inHostMemory() || slices.ContainsFunc(s.Claims, func(c claim) bool {
		return c.takesFrom(t.Device) && (c.Total == 0 || c.Total == t.total)
	})
}

// An Intruder holds room that is promised to another job.
type Intruder struct {
	Job
	Device Device
	Excess int64 // beyond the claim that it asked for; all of its use if it is outside the queue
}

// Intruders returns who has taken this lease's room: jobs that were found to have done so in the
// last minutes and, while the lease's claim cannot be met, whoever uses more than it asked for.
func (l *Lease) Intruders() []Intruder {
	s, me, err := l.scan(l.devices)
	if err != nil {
		return nil
	}
	defer s.close()
	var intruders []Intruder
	for _, t := range s.tallies {
		mine := t.shareOf[me]
		if mine.promised > 0 && t.err == nil && (mine.whole || t.promised > t.mostFree) {
			intruders = append(intruders, s.presentIntruders(t, mine)...)
		}
		for _, e := range s.entries {
			named := slices.ContainsFunc(intruders, func(i Intruder) bool { return i.ID == e.id })
			if e.kind != kindOverrun || e.id == me.ID || e.ticket < me.Since || named {
				continue
			}
			if note := s.top.readNote(e); note != nil && note.Claims[0].UUID == t.UUID {
				intruders = append(intruders, Intruder{note.describe(Running, note.Since), t.Device, note.Claims[0].Used - note.Want.Bytes})
			}
		}
	}
	slices.SortStableFunc(intruders, func(a, b Intruder) int { return cmp.Compare(b.Excess, a.Excess) })
	return intruders
}

func (s *scan) presentIntruders(t *tally, mine *share) (intruders []Intruder) {
	for _, other := range t.shares {
		unrelated := !mine.inside(other) && !other.inside(mine)
		if excess := other.used - other.bytes; unrelated && other.Source == Measured && excess > 0 {
			intruders = append(intruders, Intruder{s.describeHolder(other.peer), t.Device, excess})
		}
	}
	for _, p := range t.outsiders {
		// While pids are hidden, the process may be the lease's own.
		if p.IsJob() && p.Bytes > 0 && !t.hidden {
			intruders = append(intruders, Intruder{describeOutsider(p.PID), t.Device, p.Bytes})
		}
	}
	return intruders
}

// Strays returns the lease's use of those among gpus that it was not given.
func (l *Lease) Strays(gpus []Device) (strays []Sample) {
	gpus = slices.DeleteFunc(slices.Clone(gpus), func(d Device) bool {
		return d.Host || slices.ContainsFunc(l.devices, func(own Device) bool { return own.UUID == d.UUID })
	})
	if len(gpus) == 0 {
		return nil
	}
	s, me, err := l.scan(gpus)
	if err != nil {
		return nil
	}
	defer s.close()
	for _, t := range s.tallies {
		if mine := t.shareOf[me]; mine.listed {
			strays = append(strays, Sample{Device: t.Device, Used: mine.used})
		}
	}
	return strays
}

// MustYield reports whether a waiter needs the room of this preemptible lease. The caller
// then stops its job and releases the lease.
func (l *Lease) MustYield() bool {
	if !l.snapshot().Preemptible {
		return false
	}
	top, entries, err := l.l.openList()
	if err != nil {
		return false
	}
	defer top.close()
	_, asked := top.yieldNotices(entries)[l.key]
	return asked
}

// Cancelled reports whether the lease has been given to [Ledger.Cancel], also after its end.
func (l *Lease) Cancelled() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.wasCancelled || l.file.cancelled()
}
