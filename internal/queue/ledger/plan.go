package ledger

// The policy. Every process that looks plays the queue forward from its head, by
// the same rules:
//
//   - A waiter that fits on devices which nobody ahead has earmarked is about to
//     start, so its claim is counted as made.
//   - Otherwise it earmarks the devices that it is closest to fitting, and keeps
//     them. Later tickets may take only other devices, so those drain and nobody
//     starves.
//   - It is passed over while it is stalled, or would not fit even if every lease
//     ended.
//
// Only a waiter sees all of its own devices for sure, so it writes its earmarks
// down, and others go by those where it has.

import (
	"cmp"
	"slices"
	"time"
)

const (
	// nearby is how many waiters a reader opens before it goes by their names.
	nearby = 12
	// maxRings bounds the waiters that one look wakes. Each of them wakes more.
	maxRings = 4
)

// A plan is a scan with the queue played forward to some point.
type plan struct {
	*scan
	starting  map[*book]int64 // claims of waiters that fit
	earmarked map[*book]bool
}

func newPlan(s *scan) *plan { return &plan{s, map[*book]int64{}, map[*book]bool{}} }

// A verdict is what a request can do at its point of the plan.
type verdict struct {
	take     []*book // if it fits
	earmarks []*book // if not
	aside    bool
}

// room is what w could claim on b, earmarks aside.
func (p *plan) room(w *want, b *book) int64 {
	return max(0, b.available(w.Headroom)-p.starting[b])
}

func (p *plan) fits(w *want, b *book) bool {
	if w.Whole {
		return b.err == nil && !b.occupied && !b.taken && !b.foreign && p.starting[b] == 0
	}
	return p.room(w, b) >= w.Bytes
}

// viable reports whether w would fit on b if every lease ended.
func viable(w *want, b *book) bool {
	if w.Whole {
		return b.err == nil && !b.foreign
	}
	return b.potential(w.Headroom) >= w.Bytes
}

// candidates returns the books that r asks among, in its order, and how many of
// its devices are out of sight.
func (p *plan) candidates(w *want) (books []*book, unseen int) {
	for _, uuid := range w.Among {
		i := slices.IndexFunc(p.books, func(b *book) bool { return b.UUID == uuid })
		if i < 0 && w.Host && !w.Whole {
			i = slices.IndexFunc(p.books, func(b *book) bool { return b.inHostMemory() })
		}
		if i < 0 {
			unseen++
		} else if !slices.Contains(books, p.books[i]) {
			books = append(books, p.books[i])
		}
	}
	return books, unseen
}

// choose returns the devices that w takes of those that it fits, or nil.
func choose(w *want, fitting []*book, room func(*book) int64) []*book {
	if len(fitting) < w.Count || w.Count == 0 {
		return nil
	}
	if sign := 1; w.Order != Listed && !w.Whole {
		if w.Order == Disperse {
			sign = -1
		}
		slices.SortStableFunc(fitting, func(a, b *book) int { return sign * cmp.Compare(room(a), room(b)) })
	}
	return fitting[:w.Count]
}

func (p *plan) judge(r *record) verdict {
	w := &r.Want
	books, unseen := p.candidates(w)
	var fitting, open []*book
	hopes := 0
	for _, b := range books {
		// An earmark outlasts a moment's doubt, as when a job that has ended is still freeing memory.
		if !viable(w, b) && !slices.Contains(r.Earmarks, b.UUID) {
			continue
		}
		if hopes++; p.earmarked[b] {
			continue
		}
		if open = append(open, b); p.fits(w, b) {
			fitting = append(fitting, b)
		}
	}
	if take := choose(w, fitting, func(b *book) int64 { return p.room(w, b) }); take != nil {
		return verdict{take: take}
	}
	if hopes+unseen < w.Count || unseen > 0 && r.Aside {
		return verdict{aside: true}
	}
	count := w.Count
	for _, uuid := range r.Earmarks {
		if !slices.ContainsFunc(books, func(b *book) bool { return b.UUID == uuid }) && unseen > 0 {
			count--
		}
	}
	closeness := func(b *book) int64 {
		switch {
		case slices.Contains(r.Earmarks, b.UUID):
			return 2 * maxBytes
		case w.Whole:
			return -b.claimed - p.starting[b]
		}
		return p.room(w, b)
	}
	slices.SortStableFunc(open, func(a, b *book) int { return cmp.Compare(closeness(b), closeness(a)) })
	return verdict{earmarks: open[:max(0, min(count, len(open)))]}
}

func (p *plan) apply(w *want, v verdict) {
	for _, b := range p.books {
		same := func(other *book) bool {
			return other == b || !w.Whole && other.inHostMemory() && b.inHostMemory()
		}
		if slices.ContainsFunc(v.earmarks, same) {
			p.earmarked[b] = true
		}
		if slices.ContainsFunc(v.take, same) && w.Whole {
			p.starting[b] += b.total
		} else if slices.ContainsFunc(v.take, same) {
			p.starting[b] += w.Bytes
		}
	}
}

// matters reports whether, going by its name, w could take or earmark anything.
func (p *plan) matters(w *waiter, far bool) bool {
	return slices.ContainsFunc(p.books, func(b *book) bool {
		return w.mask.covers(b.mask) && !p.earmarked[b] && (!far || viable(&want{Bytes: w.bytes, Whole: w.bytes == 0}, b))
	})
}

// silent reports whether w should be asked to show that it lives.
func (p *plan) silent(w *waiter) bool {
	return p.now.Sub(time.Unix(0, w.Heartbeat)).Abs() > 2*heartbeat
}

// An outlook is what one process learns from playing the queue forward.
type outlook struct {
	verdict
	status Status
	ahead  []*waiter // all before it that may want its devices
}

// play serves the waiters in order, with me at its place or else at the end. It
// rings those that can start, and those that hold others up and have not been
// heard from lately. With a nil record it only serves the queue.
func (p *plan) play(me *record) (o outlook) {
	opened, rings, found := 0, 0, false
	ahead := make([]int, len(p.books))
	arrive := func() {
		found, o.verdict = true, p.judge(me)
		if o.take == nil {
			o.status = p.explain(&me.Want, o.verdict, slices.Min(ahead)+1)
		}
		p.apply(&me.Want, o.verdict)
	}
	for w := range p.line.all {
		if me != nil && w.id == me.ID {
			// Those first in line look out for the rest, who poll seldom.
			if arrive(); o.take != nil || slices.Min(ahead) > 0 {
				break
			}
			continue
		}
		if (found || me == nil) && (len(p.earmarked) == len(p.books) || rings >= maxRings && found) {
			break
		}
		if !slices.ContainsFunc(p.books, func(b *book) bool { return w.mask.covers(b.mask) }) || p.books[0].shares[w.id] != nil {
			continue
		}
		matters := p.matters(w, opened >= nearby)
		if matters || opened < nearby && !found {
			if !p.line.load(w) || w.stalled || w.Parent != "" {
				continue
			}
			opened++
		}
		if !found {
			o.ahead = append(o.ahead, w)
			for i, b := range p.books {
				if w.job == nil && w.mask.covers(b.mask) || w.job != nil && w.Want.includes(b.Device) {
					ahead[i]++
				}
			}
		}
		if !matters {
			continue
		}
		v := p.judge(&w.record)
		p.apply(&w.Want, v)
		if v.take != nil && rings < maxRings || !v.aside && p.silent(w) {
			p.line.ring(w)
			rings++
		}
	}
	if me != nil && !found {
		arrive()
	}
	return o
}
