package ledger

// Is a job's GPU working for it? That goes by the card's load, so every job with memory on a
// loaded card counts as working. A holder writes down when its work stopped, so that anyone
// can see it at once.

import (
	"slices"
	"time"
)

// activityEvery is how often a holder looks.
const activityEvery = time.Second

// MayBeWorking reports whether the device has more load than a desktop's, or its load is unknown.
func (d Device) MayBeWorking() bool {
	if d.Load == nil {
		return true
	}
	load := d.Load()
	return load < 0 || load > idleLoad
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
	busy := slices.ContainsFunc(samples[:len(l.Devices())], func(s Sample) bool {
		if s.Used == 0 && !s.Host {
			return false // it has no process there, so the load is another job's
		}
		return s.MayBeWorking()
	})
	switch {
	case busy && r.Idle != 0:
		_ = l.update(func(r *record) { r.Idle = 0 }) // it is only for show
	case !busy && r.Idle == 0:
		_ = l.update(func(r *record) { r.Idle = now })
	}
}
