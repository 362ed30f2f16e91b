package ledger

// A scan is put to the policy here, for waiters and for berth top alike.
//
// Every process that looks reaches the same plan, as far as it sees the same devices. Where
// it sees fewer than another waiter does, it goes by the conclusions that this waiter has
// written into its record.

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/system/proc"
)

// A plan is the policy's answer to a scan. Its devices are the scan's tallies, in order.
type plan struct {
	*scan
	policy.Plan
	state       policy.State
	waiting     []*waiter // one for each of state.Waiters
	like        []*peer   // each one's record or, if it is unopened, that of the first in its class
	running     []*peer   // one for each of state.Holders; nil for a claim whose record is missing
	predictions []policy.Prediction
}

// plan asks the policy about the waiters that compete for the scan's devices. Those for
// which passOver, if it is not nil, returns true are left out.
func (s *scan) plan(passOver func(*waiter) bool) *plan {
	p := &plan{scan: s}
	p.state.Settings = policy.Settings{
		GPUsPerUser: s.settings.GPUsPerUser, JobsPerGPU: s.settings.JobsPerGPU, MaxWait: s.settings.MaxWait,
	}
	p.addWaiters(passOver)
	p.addDevices()
	p.addHolders()
	p.addUsers()
	p.Plan = policy.Decide(&p.state)
	return p
}

func (p *plan) addDevices() {
	anyWhole := slices.ContainsFunc(p.state.Waiters, func(w policy.Waiter) bool { return w.Whole })
	for _, t := range p.tallies {
		d := policy.Device{
			Total:     t.total,
			Room:      t.free - t.promised + t.ownUse(),
			Potential: min(t.total-t.Reserved, t.mostFree+t.returning),
			Host:      t.Host,
			Unified:   t.Unified,
			Exclusive: t.Exclusive,
			Closed:    t.drained || t.err != nil,
		}
		// With nothing to choose between and nobody to keep out, the driver need not be asked for its load.
		if anyWhole || t.Exclusive || len(p.tallies) > 1 {
			d.Busy = t.outsideBlocker() != ""
		}
		p.state.Devices = append(p.state.Devices, d)
	}
}

// addHolders adds each lease together with those nested in it, since they end with it.
func (p *plan) addHolders() {
	askedToYield := p.top.yieldNotices(p.entries)
	for _, h := range p.holders {
		if h == p.self || h.Source == Loose {
			continue
		}
		holder := policy.Holder{
			User: h.uid, Command: uint64(h.Command), Ran: p.ran(h), Length: p.length(h),
			Preemptible: p.willYield(h, askedToYield),
		}
		for i, t := range p.tallies {
			s := t.shareOf[h]
			occupies := s.anyInTree(func(s *share) bool { return s != t.self && s.occupies() })
			if s.parent == nil && (occupies || s.claimed() > 0) {
				whole := s.anyInTree(func(s *share) bool { return s.whole })
				c := policy.Claim{Device: i, Bytes: s.promised + s.mostUsed, Whole: whole, Indirect: !occupies}
				holder.Claims = append(holder.Claims, c)
			}
		}
		p.state.Holders = append(p.state.Holders, holder)
		p.running = append(p.running, h)
	}
	for i, t := range p.tallies {
		for _, bytes := range t.unrecorded {
			p.state.Holders = append(p.state.Holders, policy.Holder{User: -1, Claims: []policy.Claim{{Device: i, Bytes: bytes}}})
			p.running = append(p.running, nil)
		}
	}
}

func (s *scan) ran(h *peer) time.Duration {
	if h.Started == 0 {
		return max(0, s.now.Sub(time.Unix(0, cmp.Or(h.Since, h.Ticket))))
	}
	return s.instant.Sub(h.Started)
}

func (s *scan) length(r *peer) policy.Length {
	byDefault, _ := s.settings.TimeLimit(0)
	return policy.Length{Limit: max(0, r.Limit), Imposed: r.Limit == byDefault, Estimate: r.Estimate}
}

func (s *scan) maxWait() time.Duration { return cmp.Or(s.settings.MaxWait, policy.DefaultMaxWait) }

// willYield reports whether h can be counted on to give its room back when asked. One that
// was overdue when it started keeps its room, or it might never finish.
func (p *plan) willYield(h *peer, asked map[key]Instant) bool {
	if !h.Preemptible || h.Left != 0 || h.Started.Sub(h.Arrived) >= p.maxWait() {
		return false
	}
	if since, was := asked[h.key()]; was && p.instant.Sub(since) > yieldWithin {
		return false
	}
	owner, runs := proc.Find(h.Owner)
	return (runs && !owner.Stopped) || !proc.Visible(h.Owner)
}

func (p *plan) addWaiters(passOver func(*waiter) bool) {
	devices := make([]Device, len(p.tallies))
	for i, t := range p.tallies {
		devices[i] = t.Device
	}
	waiters := p.line().matching(masksOf(devices))
	firsts := p.line().openFirsts(waiters, -1)
	p.state.Waiters = make([]policy.Waiter, 0, len(waiters))
	p.waiting = make([]*waiter, 0, len(waiters))
	p.like = make([]*peer, 0, len(waiters))
	inOrder := 0 // how many come no later than the last waiter of another version
	for _, w := range waiters {
		like := w.peer
		if !w.opened && firsts[w.class] != nil {
			like = firsts[w.class].peer
		}
		if like == nil || w.stalled || like.Parent != "" || (passOver != nil && passOver(cmp.Or(firsts[w.class], w))) {
			continue
		}
		described, competes := p.describeWaiter(w, like)
		if !competes {
			continue
		}
		p.state.Waiters = append(p.state.Waiters, described)
		p.waiting = append(p.waiting, w)
		p.like = append(p.like, like)
		if like.Version != version {
			inOrder = len(p.waiting)
		}
	}
	for i := range inOrder {
		p.state.Waiters[i].InOrder = true
	}
}

// describeWaiter returns w, whose record is r or like it, as the policy sees it, and whether
// it competes for any scanned device.
func (p *plan) describeWaiter(w *waiter, r *peer) (policy.Waiter, bool) {
	out := policy.Waiter{
		User: r.uid, Waited: p.instant.Sub(w.instant), Command: uint64(r.Command), Class: w.class,
		Priority: r.Priority, Length: p.length(r),
		Count: r.Want.Count, Bytes: r.Want.Bytes, Whole: r.Want.Whole, HostBytes: r.Want.HostBytes,
		Headroom: r.Want.Headroom, Order: r.Want.Order,
		Preemptible: r.Preemptible, InsideHostJob: r.InHostJob, HostShort: r.HostShort,
	}
	if r.InHostJob {
		out.HostBytes = 0 // it draws that from its parent, and never waits in line for it
	}
	if w.opened {
		out.More = r.More
	}
	if w.class == 0 {
		out.Class = hash(w.filename)
		out.Waited = max(0, p.now.Sub(time.Unix(0, w.ticket)))
	}
	for _, uuid := range r.Want.Among {
		i := p.indexOf(uuid, &r.Want)
		if i < 0 {
			out.Unseen++
		} else if !slices.Contains(out.Among, i) {
			out.Among = append(out.Among, i)
			out.Headroom = max(out.Headroom, p.tallies[i].minHeadroom)
		}
		if i >= 0 && slices.Contains(r.Reservations, uuid) {
			out.Reserved = append(out.Reserved, i)
		}
	}
	// Only the waiter itself can tell that it has no hope on devices that are out of sight,
	// or by the rules of another version.
	if r.Hopeless && !w.own && (out.Unseen > 0 || r.Version != version) {
		out.Unseen, out.Reserved = 0, nil
		out.Count = len(out.Among) + 1
	}
	competes := slices.ContainsFunc(p.tallies, func(t *tally) bool { return r.Want.competesFor(t.Device) })
	return out, competes && r.Want.Count > 0
}

// indexOf returns the scanned device that stands for uuid in w, or -1.
func (p *plan) indexOf(uuid string, w *want) int {
	i := slices.IndexFunc(p.tallies, func(t *tally) bool { return t.UUID == uuid })
	if i < 0 && w.Host && !w.Whole {
		return slices.IndexFunc(p.tallies, func(t *tally) bool { return t.inHostMemory() })
	}
	return i
}

func (p *plan) addUsers() {
	waiters := p.state.Waiters
	users := map[int]policy.User{}
	if slices.ContainsFunc(waiters, func(w policy.Waiter) bool { return w.User != waiters[0].User }) {
		for uid, use := range p.recentUse() {
			users[uid] = policy.User{RecentUse: use}
		}
	}
	for uid, gpus := range p.gpusByUser() {
		user := users[uid]
		user.UnseenGPUs = len(slices.DeleteFunc(gpus, func(uuid string) bool { return p.tallyOf(uuid) != nil }))
		users[uid] = user
	}
	p.state.Users = users
}

// gpusByUser returns the UUIDs of the GPUs on which each user's leases have claims, but
// for those that would yield.
func (s *scan) gpusByUser() map[int][]string {
	gpus := map[int][]string{}
	for _, h := range s.holders {
		for _, c := range h.Claims {
			counts := h.Source != Loose && !h.Preemptible && c.onGPU() && c.Bytes > 0
			if counts && !slices.Contains(gpus[h.uid], c.UUID) {
				gpus[h.uid] = append(gpus[h.uid], c.UUID)
			}
		}
	}
	return gpus
}

// roomAfterStarts returns what a request with this headroom could claim on device i once
// the waiters that may start have done so.
func (p *plan) roomAfterStarts(i int, headroom float64) int64 {
	t := p.tallies[i]
	return max(0, min(t.available(headroom)+t.ownUse(), p.Room[i]-t.headroom(headroom)))
}

// unreservedRoom is roomAfterStarts for one that does not stand in line.
func (p *plan) unreservedRoom(i int, headroom float64) int64 {
	if p.Reserved[i] || p.tallies[i].drained {
		return 0
	}
	return p.roomAfterStarts(i, headroom)
}

// places returns each waiter's place in line, from 1: the best that it has for any of its devices.
func (p *plan) places() []int {
	places := make([]int, len(p.waiting))
	ahead := make([]int, len(p.tallies))
	for _, index := range p.Order {
		among := p.state.Waiters[index].Among
		for n, i := range among {
			if n == 0 || ahead[i] < places[index] {
				places[index] = ahead[i]
			}
		}
		places[index]++
		for i, t := range p.tallies {
			if slices.Contains(among, i) || (t.inHostMemory() && p.like[index].Want.competesFor(t.Device)) {
				ahead[i]++
			}
		}
	}
	return places
}
