package policy

// One decision. Reservations are made, the first waiter that may start is placed, and that
// is repeated until nobody else can start.

import (
	"cmp"
	"slices"
)

// Decide returns what every waiter does now. It does not change s.
func Decide(s *State) Plan {
	plan := Plan{Decisions: make([]Decision, len(s.Waiters))}
	p := &planner{
		machine:      newMachine(s, func(h Holder) float64 { return h.Length.remaining(h.Ran) }),
		holders:      s.Holders,
		line:         s.lineUp(plan.Decisions),
		reservations: make([]reservation, len(s.Devices)),
	}
	for _, c := range p.line {
		if c.inLongSweep() && !c.follows {
			p.sweeps = append(p.sweeps, c)
		}
	}
	p.byUrgency = slices.Clone(p.line)
	slices.SortStableFunc(p.byUrgency, func(a, b *candidate) int { return cmp.Compare(b.urgency, a.urgency) })

	// Each start changes what is best reserved, so the reservations are made anew.
	for p.startNext() {
	}

	plan.Order = inTurns(p.line)
	for i, r := range p.reservations {
		plan.Room = append(plan.Room, p.devices[i].now.room)
		plan.Reserved = append(plan.Reserved, r.owner != nil)
		if r.owner != nil {
			r.owner.Devices = append(r.owner.Devices, i)
		}
	}
	return plan
}

// maxLikeJobs bounds the work of one decision. More jobs than this seldom fit at once.
const maxLikeJobs = 64

// A planner is one call of Decide under way.
type planner struct {
	*machine
	holders   []Holder
	line      []*candidate // first in line first
	byUrgency []*candidate // the same, most urgent first
	sweeps    []*candidate // the first of each long sweep

	reservations  []reservation // for each device
	hostIsAwaited bool          // a reservation's owner lacks host memory
	limitedUsers  []int         // those with an overdue job that waits for their own to end
}

// startNext starts the first waiter that may start, and reports whether there was one.
// If not, every waiter has its verdict.
func (p *planner) startNext() bool {
	clear(p.reservations)
	p.hostIsAwaited = false
	p.limitedUsers = nil

	overdue := 0
	for _, c := range p.line {
		if !c.Overdue {
			break
		}
		overdue++
		if p.tryStart(c) {
			return true
		}
		if c.Verdict == UserLimit {
			p.limitedUsers = append(p.limitedUsers, c.User)
		} else if p.canReserve(c) {
			p.reserveAll(c)
			p.noteHostWait(c)
		}
	}
	for _, c := range p.byUrgency {
		if !slices.ContainsFunc(p.reservations, func(r reservation) bool { return r.owner == nil }) {
			break
		}
		if !c.Overdue && !c.Preemptible && p.canReserve(c) {
			p.reserveSoonest(c)
			p.noteHostWait(c)
		}
	}
	return slices.ContainsFunc(p.line[overdue:], p.tryStart)
}

// canReserve reports whether only other holders stand between c and its start.
func (p *planner) canReserve(c *candidate) bool {
	return c.isNext() && !p.hopeless(c.Waiter) && !p.atUserLimit(c)
}

func (p *planner) noteHostWait(c *candidate) {
	p.hostIsAwaited = p.hostIsAwaited || p.hostShort(c.Waiter)
}

// atUserLimit reports whether c could not start even if all other users' jobs ended.
func (p *planner) atUserLimit(c *candidate) bool {
	if p.settings.GPUsPerUser == 0 || len(c.Among) == 0 || p.devices[c.Among[0]].Host {
		return false
	}
	if slices.Contains(p.limitedUsers, c.User) && !c.InsideHostJob {
		return true
	}
	reachable := max(0, p.gpusLeft(c.Waiter))
	for _, i := range c.Among {
		d := &p.devices[i]
		if d.heldBy(c.Waiter) && p.fits(c.Waiter, d, d.spaceFor(c.Waiter)) {
			reachable++
		}
	}
	return reachable < c.Count
}

// tryStart starts c if it may start, and otherwise records why not.
func (p *planner) tryStart(c *candidate) bool {
	if c.Starts() {
		return false
	}
	devices, verdict := p.choose(c)
	c.Verdict = verdict
	if verdict != Start {
		return false
	}
	c.Devices = devices
	for _, i := range devices {
		c.Evict = append(c.Evict, p.makeRoom(c.Waiter, i, p.holders)...)
	}
	if c.HostBytes > 0 && p.host >= 0 {
		c.Evict = append(c.Evict, p.makeRoom(hostPart(c.Waiter), p.host, p.holders)...)
	}
	if len(c.Evict) > 0 {
		c.Verdict = Evict
	}
	p.place(c.Waiter, devices, c.guess)
	if c.Verdict == Start {
		p.keepRoomForLikeJobs(c)
	}
	return true
}

// keepRoomForLikeJobs sets room aside for the next jobs of c's class. Each is first in
// its class a moment later, and a job behind it must not take its room meanwhile.
func (p *planner) keepRoomForLikeJobs(c *candidate) {
	for range min(c.likeJobs, maxLikeJobs) {
		next := *c
		next.Decision = &Decision{Overdue: c.Overdue}
		devices, verdict := p.choose(&next)
		if verdict != Start {
			return
		}
		p.place(c.Waiter, devices, c.guess)
	}
}

// choose returns the devices on which c starts now, or why it does not.
func (p *planner) choose(c *candidate) ([]int, Verdict) {
	switch {
	case !c.isNext():
		return nil, InTurn
	case p.hopeless(c.Waiter):
		return nil, Hopeless
	case p.atUserLimit(c):
		return nil, UserLimit
	}
	var allowed []int
	fitting := 0
	for _, i := range c.Among {
		d := &p.devices[i]
		if !p.fits(c.Waiter, d, d.spaceFor(c.Waiter)) {
			continue
		}
		fitting++
		if p.mayUse(c, c.Waiter, i) {
			allowed = append(allowed, i)
		} else {
			c.KeptFor = p.reservations[i].owner.index
		}
	}
	switch {
	case fitting < c.Count:
		return nil, NoRoom
	case p.hostShort(c.Waiter):
		return nil, NoHostRoom
	case len(allowed) < c.Count:
		return nil, Behind
	case c.HostBytes > 0 && p.host >= 0 && !p.mayUse(c, hostPart(c.Waiter), p.host):
		c.KeptFor = p.reservations[p.host].owner.index
		return nil, Behind
	}
	p.sortByPreference(c.Waiter, allowed)
	devices := p.withinUserLimit(c.Waiter, allowed)
	if devices == nil {
		return nil, UserLimit
	}
	return devices, Start
}
