package policy

// Reservations. A large job never finds room by chance while small ones keep coming,
// so room has to be kept for it. But room that is kept stands idle, so it is lent
// whenever that does more good than harm:
//
//	harm = the time by which the borrower should outlast the owner's wait × the owner's urgency
//	good = the time that the borrower would otherwise wait × its own urgency
//
// The borrower would wait until the owner has started, and has run. Jobs that need room kept
// for them are few and vary most, so that run counts as one of unknown length.
//
// A long sweep would win that comparison with each of its jobs in turn, and the owner would
// wait for them all. So it borrows only while the owner is waiting for some other job anyway.
//
// A job whose limit ends in time does no harm. At first nearly any job may borrow. As
// the owner's urgency grows only ever shorter ones may, so its devices drain while
// short jobs still run. Once it is overdue nothing is lent.

import (
	"cmp"
	"slices"
)

// A reservation keeps one device for a waiter.
type reservation struct {
	owner  *candidate // nil if the device is not reserved
	starts float64    // in how many seconds the owner should start
	anyway float64    // for how many it would wait even if long sweeps had nothing running
	spare  space      // what the device will have left beside the owner then
}

// reserveAll keeps every device that the overdue waiter c could use, since there is no
// telling which will have room first.
func (p *planner) reserveAll(c *candidate) {
	for _, i := range c.Among {
		if p.usable(c.Waiter, i) {
			p.keepMemoryOf(i, reservation{owner: c})
		}
	}
	if c.HostBytes > 0 && p.host >= 0 {
		p.keepMemoryOf(p.host, reservation{owner: c})
	}
}

// keepMemoryOf reserves device i, and those that share its memory, unless they are reserved.
func (p *planner) keepMemoryOf(i int, r reservation) {
	wholeGPU := r.owner.Whole && p.devices[i].Unified
	shared := p.devices[i].inHostMemory() && !wholeGPU
	for j := range p.devices {
		same := j == i || (shared && p.devices[j].inHostMemory())
		if same && p.reservations[j].owner == nil {
			p.reservations[j] = r
		}
	}
}

// reserveSoonest keeps the devices, of those not yet reserved, on which c should fit first.
func (p *planner) reserveSoonest(c *candidate) {
	type option struct {
		device  int
		seconds float64
		trouble float64
		space   space
	}
	var options []option
	for _, i := range c.Among {
		if p.reservations[i].owner != nil {
			continue
		}
		if seconds, space := p.whenFits(c.Waiter, i); seconds != never {
			options = append(options, option{i, seconds, p.troubleOf(c, i, seconds, space), space})
		}
	}
	count := c.Count
	if c.Unseen > 0 {
		// Only the waiter itself can compare all its devices.
		options = slices.DeleteFunc(options, func(o option) bool { return !slices.Contains(c.Reserved, o.device) })
		count = len(options)
	}
	if len(options) < count {
		return
	}
	slices.SortStableFunc(options, func(a, b option) int { return cmp.Compare(a.trouble, b.trouble) })
	options = options[:count]

	// Any of the holders may run on and on, so several devices take far longer than the slowest is expected to.
	r := reservation{owner: c}
	for _, o := range options {
		r.starts += o.seconds
		r.anyway = max(r.anyway, p.lastToLeaveButSweeps(o.device, o.seconds))
	}
	if c.HostBytes > 0 && p.host >= 0 {
		seconds, spare := p.whenFits(hostPart(c.Waiter), p.host)
		r.starts = max(r.starts, seconds)
		r.anyway = max(r.anyway, p.lastToLeaveButSweeps(p.host, seconds))
		r.spare = spare
		r.spare.room -= c.HostBytes
		p.keepMemoryOf(p.host, r)
	}
	for _, o := range options {
		d := &p.devices[o.device]
		r.spare = o.space
		r.spare.add(tenant{Claim: Claim{Bytes: d.need(c.Waiter), Whole: d.takenWholeBy(c.Waiter)}})
		p.keepMemoryOf(o.device, r)
	}
}

// troubleOf compares devices for c, which should have the space then on device i after so
// many seconds. Every tenant that has to leave may outlast its guess. And a reservation
// that moves gives away what has drained, so it moves only for a clear gain.
func (p *planner) troubleOf(c *candidate, i int, seconds float64, then space) float64 {
	toLeave := p.devices[i].spaceFor(c.Waiter).jobs - then.jobs
	trouble := seconds * float64(max(toLeave, 1))
	if slices.Contains(c.Reserved, i) {
		return trouble * 2 / 3
	}
	return trouble
}

// lastToLeaveButSweeps returns when the last tenant of device i leaves, of those that do so
// within seconds and are not of a long sweep.
func (p *planner) lastToLeaveButSweeps(i int, seconds float64) (last float64) {
	for _, t := range p.devices[i].tenants {
		inSweep := slices.ContainsFunc(p.sweeps, func(c *candidate) bool { return c.User == t.user && c.Command == t.command })
		if t.leaves <= seconds && !inSweep && !t.preemptible {
			last = t.leaves
		}
	}
	return last
}

// mayUse reports whether c may take need from device i, as far as reservations go.
func (p *planner) mayUse(c *candidate, need *Waiter, i int) bool {
	r := p.reservations[i]
	switch {
	case r.owner == nil, r.owner == c:
		return true
	case c.InsideHostJob && p.hostIsAwaited:
		return true // or it could wait for a job that waits for its parent
	case r.owner.Overdue:
		return false
	case c.Overdue, c.Preemptible, p.fits(need, &p.devices[i], r.spare):
		return true
	case c.User == r.owner.User && c.Priority != r.owner.Priority:
		return c.Priority > r.owner.Priority || (c.Length.Known() && c.guess <= r.starts)
	case c.inLongSweep() && !r.owner.inLongSweep() && c.guess > r.anyway:
		return false
	}
	harm := c.Length.overrun(r.starts) * r.owner.urgency
	good := (r.starts + unknownLength) * c.urgency
	return harm <= good
}
