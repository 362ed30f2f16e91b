package ledger

// A process inside a lease must not queue behind that lease, which cannot end before it
// does. It draws on the lease instead, in a line with the lease's other children, and
// takes more only where that can be had at once.
//
// There is one exception. A job that holds only host memory has no GPU to draw on, so a
// request for one stands in the ordinary line. No job that holds a GPU ever waits for host
// memory, so this cannot close a circle.

import (
	"cmp"
	"fmt"
	"slices"
)

// An ancestry is the lease that a request runs inside, and those that this one does.
type ancestry []*peer

// ancestry returns the live leases of this user from id upward. It is empty if none of them
// claims anything: behind such a lease it is safe to queue.
func (s *scan) ancestry(id string) ancestry {
	var leases ancestry
	find := func(id string) *peer { return findHolder(s.holders, id, s.l.uid) }
	for h := find(id); h != nil && !slices.Contains(leases, h); h = find(h.Parent) {
		leases = append(leases, h)
	}
	if !slices.ContainsFunc(leases, func(h *peer) bool { return !h.Want.claimsNothing() }) {
		return nil
	}
	return leases
}

// parent returns the nearest lease, or nil.
func (a ancestry) parent() *peer {
	if len(a) == 0 {
		return nil
	}
	return a[0]
}

// holdsGPU reports whether any of the leases does.
func (a ancestry) holdsGPU() bool {
	return slices.ContainsFunc(a, func(h *peer) bool { return slices.ContainsFunc(h.Claims, claim.onGPU) })
}

// hasSiblings reports whether another lease inside parent has a claim on the device.
func (t *tally) hasSiblings(parent *peer) bool {
	return parent != nil && slices.ContainsFunc(t.shareOf[parent].children, func(c *share) bool {
		return c.Source != Loose && c != t.self && (c.bytes > 0 || (c.direct && c.Want.Whole))
	})
}

// parentCovers reports whether parent alone can serve w on the device. To take a device
// whole there is to take all of the parent's part, and keep its siblings out.
func (t *tally) parentCovers(parent *peer, w *want) bool {
	switch {
	case parent == nil || !t.shareOf[parent].direct:
		return false
	case w.Whole || t.Exclusive:
		return !t.hasSiblings(parent)
	}
	return t.leftIn(parent)+t.ownUse() >= w.Bytes
}

// isIdle reports whether a job could take the device whole, the line aside.
func (t *tally) isIdle() bool {
	return t.err == nil && !t.drained && !t.occupied && !t.takenWhole && t.outsideBlocker() == ""
}

// reach returns the most that w could have of device i at once, from inside parent.
func (p *plan) reach(parent *peer, w *want, i int) int64 {
	t := p.tallies[i]
	return t.leftIn(parent) + max(p.unreservedRoom(i, w.Headroom), t.ownUse())
}

// fitsAtOnce reports whether w fits on device i, in parent and in the room that nobody waits for.
func (p *plan) fitsAtOnce(parent *peer, w *want, i int) bool {
	t := p.tallies[i]
	switch {
	case t.parentCovers(parent, w):
		return true
	case w.Whole || t.Exclusive:
		aboutToBeTaken := p.Room[i] < p.state.Devices[i].Room
		return t.isIdle() && !p.Reserved[i] && !aboutToBeTaken
	}
	return p.reach(parent, w, i) >= w.Bytes
}

// hostFitsAtOnce is fitsAtOnce for the host memory that w needs beside its devices.
func (p *plan) hostFitsAtOnce(parent *peer, w *want) bool {
	host := slices.IndexFunc(p.tallies, func(t *tally) bool { return t.Host })
	return w.HostBytes == 0 || p.reach(parent, &want{}, host) >= w.HostBytes
}

// hostMayFit reports whether that host memory fits at once, or will when siblings have ended.
func (p *plan) hostMayFit(parent *peer, w *want) bool {
	return p.hostFitsAtOnce(parent, w) || slices.ContainsFunc(p.tallies, func(t *tally) bool {
		return t.Host && t.hasSiblings(parent) && t.shareOf[parent].bytes >= w.HostBytes
	})
}

// candidates returns the indices of w's devices for which fits holds, in w's order of
// preference, or nil if there are too few.
func (p *plan) candidates(parent *peer, w *want, fits func(i int) bool) []int {
	var devices []int
	for _, uuid := range w.Among {
		if i := p.indexOf(uuid, w); fits(i) {
			devices = append(devices, i)
		}
	}
	if len(devices) < w.Count {
		return nil
	}
	slices.SortStableFunc(devices, func(i, j int) int {
		fuller := cmp.Compare(p.reach(parent, w, i), p.reach(parent, w, j))
		switch {
		case w.Whole, w.Order == Listed:
			return 0
		case w.Order == Disperse:
			return -fuller
		case w.Order == Spread && p.tallies[i].hasSiblings(parent) != p.tallies[j].hasSiblings(parent):
			if p.tallies[i].hasSiblings(parent) {
				return 1
			}
			return -1
		}
		return fuller
	})
	return devices[:w.Count]
}

// insideParent returns the devices on which parent alone can serve w, or nil.
func (p *plan) insideParent(parent *peer, w *want) []int {
	if !p.hostFitsAtOnce(parent, w) {
		return nil
	}
	return p.candidates(parent, w, func(i int) bool { return p.tallies[i].parentCovers(parent, w) })
}

// judgeNested decides what r, which draws on parent, can do now.
func (p *plan) judgeNested(r *record, parent *peer) (o outlook) {
	w := &r.Want
	fitsAtOnce := func(i int) bool { return p.fitsAtOnce(parent, w, i) }
	fitsAfterSiblings := func(i int) bool {
		t := p.tallies[i]
		part := t.shareOf[parent]
		return fitsAtOnce(i) || (t.hasSiblings(parent) && part.bytes >= w.Bytes && (part.direct || !w.Whole))
	}
	hostFits := p.hostFitsAtOnce(parent, w)
	o.refused = !p.hostMayFit(parent, w) || p.candidates(parent, w, fitsAfterSiblings) == nil

	var ahead []*waiter
	if !o.refused && !w.claimsNothing() {
		ahead = p.siblingsAhead(r)
	}
	o.status = Status{Place: len(ahead) + 1, Reason: nestedReason(w, r.Parent)}
	if len(ahead) > 0 {
		o.before = ahead[len(ahead)-1]
		return o
	}
	o.take = p.insideParent(parent, w)
	if o.take == nil && hostFits {
		o.take = p.candidates(parent, w, fitsAtOnce)
	}
	return o
}

func nestedReason(w *want, parent string) string {
	return fmt.Sprintf("%s, more than is left of job %s, which this runs inside", w.need(), parent)
}

// siblingsAhead returns the waiters before r in its parent's line. It opens them only until
// one lives, and rings that one if it has long been silent.
func (p *plan) siblingsAhead(r *record) (ahead []*waiter) {
	q := p.line()
	for _, w := range q.waiters {
		switch {
		case w.key == r.key():
			return ahead
		case w.mask != maskOf(r.Parent):
		case len(ahead) > 0:
			ahead = append(ahead, w)
		case q.load(w) && !w.stalled && w.peer.Parent == r.Parent:
			ahead = append(ahead, w)
			if p.isSilent(w) {
				q.ring(w)
			}
		}
	}
	return ahead
}
