package ledger

// Is a job's GPU working for it? Some drivers say which processes have computed lately.
// With the others a card's load is all there is, and every job with memory on a loaded card
// counts as working. A holder writes down when its work stopped, so that anyone can see it at once.

import (
	"slices"
	"time"
)

// activityEvery is how often a holder looks, and how far back.
const activityEvery = time.Second

// WorksFor reports whether the device has lately computed for a process that matches, and
// whether that is known.
func (d Device) WorksFor(match func(pid int) bool) (works, known bool) {
	if d.ActivePIDs != nil {
		if pids, err := d.ActivePIDs(2 * activityEvery); err == nil {
			return slices.ContainsFunc(pids, match), true
		}
	}
	if d.Load == nil {
		return false, false
	}
	load := d.Load()
	return load > idleLoad, load >= 0
}

// noteActivity records when the lease, whose record is r, turns idle or busy.
func (l *Lease) noteActivity(r *record, samples []Sample) {
	now := l.l.instant()
	l.mu.Lock()
	due := now.Sub(l.activityRead) >= activityEvery
	if due {
		l.activityRead = now
	}
	l.mu.Unlock()
	if !due {
		return
	}
	who := newOwners([]*peer{{record: *r}})
	busy := slices.ContainsFunc(samples[:len(l.Devices())], func(s Sample) bool {
		if s.Used == 0 && !s.Host {
			return false // it has no process there, so the load is another job's
		}
		works, known := s.WorksFor(func(pid int) bool { return who.of(pid) != nil })
		return works || !known
	})
	switch {
	case busy && r.Idle != 0:
		_ = l.update(func(r *record) { r.Idle = 0 }) // it is only for show
	case !busy && r.Idle == 0:
		_ = l.update(func(r *record) { r.Idle = now })
	}
}
