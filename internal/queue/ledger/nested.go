package ledger

// A process inside a lease must not queue behind that lease, which cannot end
// before it does. It draws on the lease instead, in a line with the lease's other
// children, and takes more only where that can be had at once.

import (
	"fmt"
	"os"
	"slices"
)

// parent returns id if it names a live lease of this user that has something to
// draw on, and otherwise "". Behind a lease that claims nothing, it is safe to queue.
func (s *scan) parent(id string) string {
	next := id
	for _, j := range slices.Backward(s.holders) { // a parent is older than its child
		if j.ID != next || j.uid != os.Geteuid() {
			continue
		}
		if j.Want.Bytes > 0 || j.Want.Whole {
			return id
		}
		next = j.Parent
	}
	return ""
}

// siblings reports whether another lease inside r's parent has a claim on b.
func (b *book) siblings(r *record) bool {
	parent := b.shares[r.Parent]
	return parent != nil && slices.ContainsFunc(parent.children, func(c *share) bool {
		return c.Source != Loose && c.ID != r.ID && (c.bytes > 0 || c.here && c.Want.Whole)
	})
}

// covers reports whether r's parent alone can serve it on b. To take a device
// whole there is to take all of the parent's part, and keep its siblings out.
func (b *book) covers(r *record) bool {
	parent := b.shares[r.Parent]
	switch {
	case parent == nil || !parent.here:
		return false
	case r.Want.Whole:
		return !b.siblings(r)
	}
	return b.inside(r.Parent) >= r.Want.Bytes
}

// admits reports whether r fits on b, in its parent, if it has one, and in the
// room outside that.
func (p *plan) admits(r *record, b *book) bool {
	switch w := &r.Want; {
	case b.covers(r):
		return true
	case w.Whole:
		return !p.earmarked[b] && p.fits(w, b)
	default:
		return p.reach(r, b) >= w.Bytes
	}
}

// reach is the most that r could have of b at once.
func (p *plan) reach(r *record, b *book) int64 {
	if p.earmarked[b] {
		return b.inside(r.Parent)
	}
	return b.inside(r.Parent) + p.room(&r.Want, b)
}

// nested judges the request r, whose Parent is a live lease.
func (p *plan) nested(r *record) (o outlook) {
	p.play(nil)
	w := &r.Want
	var own, fitting []*book
	hopes := 0
	for _, b := range p.books {
		if b.covers(r) {
			own = append(own, b)
		}
		if p.admits(r, b) {
			fitting, hopes = append(fitting, b), hopes+1
		} else if parent := b.shares[r.Parent]; b.siblings(r) && parent.bytes >= w.Bytes && (parent.here || !w.Whole) {
			hopes++
		}
	}
	if o.aside = hopes < w.Count; !o.aside && (w.Bytes > 0 || w.Whole) {
		o.ahead = p.siblingsAhead(r)
	}
	if len(o.ahead) == 0 {
		room := func(b *book) int64 { return p.reach(r, b) }
		if o.take = choose(w, own, room); o.take == nil {
			o.take = choose(w, fitting, room)
		}
	}
	o.status = Status{Place: len(o.ahead) + 1, Reason: nestedReason(r)}
	return o
}

func nestedReason(r *record) string {
	return fmt.Sprintf("%s, more than is left of job %s, which this runs inside", r.Want.need(), r.Parent)
}

func (p *plan) siblingsAhead(r *record) (ahead []*waiter) {
	inside := maskOf(r.Parent)
	for w := range p.line.all {
		switch {
		case w.id == r.ID:
			return ahead
		case w.mask != inside || p.books[0].shares[w.id] != nil:
		case len(ahead) >= nearby:
			ahead = append(ahead, w)
		case p.line.load(w) && !w.stalled && w.Parent == r.Parent:
			if ahead = append(ahead, w); len(ahead) == 1 && p.silent(w) {
				p.line.ring(w)
			}
		}
	}
	return ahead
}
