package policy

// The order of the line. A user's share is their recent use, from 0 to 1 for the heaviest of
// those who wait. A job's size is the GPUs' worth of memory that it asks for. Two numbers
// then describe a waiter:
//
//	cost    = share × (size × expected run time + leastWork)
//	urgency = (1 + size × (waited / patience)^2) / share
//
// When there is room, the lowest cost is served first: light users, and little jobs. Urgency
// says whose waiting matters most, and so for whom room is kept (reserve.go). In a long sweep,
// the time waited counts for less.
//
// So byCost is the order of starting. inTurns only numbers the places that users are shown.

import (
	"cmp"
	"slices"
	"time"
)

const (
	// heldUse is the use, in seconds, that a GPU counts for while it is held, so that turns alternate at once.
	heldUse = 2 * 3600
	// leastShare is added to every share. A user who has had nothing weighs 6 times the heaviest.
	leastShare = 0.2
	// leastWork, in GPU-seconds, is added to every job. Among jobs far smaller, only the user's turn counts.
	leastWork = 1800
	// patience is the wait that doubles a one-GPU job's urgency, as a part of the longest wait.
	patience = 0.05
	// longSweep is the number of like jobs beyond which their wait counts for less. So many
	// mostly wait for each other, which is no reason to hold other users up.
	longSweep = 32
)

// A candidate is a waiter with what the policy has worked out about it.
type candidate struct {
	*Waiter
	*Decision
	index    int     // into State.Waiters
	follows  bool    // an earlier job of its class is in line
	likeJobs int     // how many other jobs of its class wait
	guess    float64 // its expected run time, in seconds
	urgency  float64
	cost     float64
}

// isNext reports whether c has yet to start, and is first in its class.
func (c *candidate) isNext() bool {
	return !c.Starts() && !c.follows
}

func (c *candidate) inLongSweep() bool { return c.likeJobs >= longSweep }

// size returns how many devices' worth of memory w asks for.
func (s *State) size(w *Waiter) float64 {
	if w.Whole || len(w.Among) == 0 {
		return float64(w.Count)
	}
	return float64(w.Count) * fraction(w.Bytes, s.Devices[w.Among[0]].Total)
}

func fraction(part, total int64) float64 { return min(1, float64(part)/float64(max(total, 1))) }

// shares returns each waiting user's use as a fraction of the heaviest one's.
func (s *State) shares() map[int]float64 {
	use := map[int]float64{}
	for i := range s.Waiters {
		user := s.Waiters[i].User
		use[user] = s.Users[user].RecentUse.Seconds()
	}
	for _, h := range s.Holders {
		if _, waits := use[h.User]; !waits || h.Preemptible {
			continue
		}
		for _, c := range h.Claims {
			if !c.Indirect {
				use[h.User] += heldUse * fraction(c.Bytes, s.Devices[c.Device].Total)
			}
		}
	}
	most := 1e-9
	for _, seconds := range use {
		most = max(most, seconds)
	}
	for user := range use {
		use[user] /= most
	}
	return use
}

func (s *State) maxWait() time.Duration { return cmp.Or(s.Settings.MaxWait, DefaultMaxWait) }

// lineUp returns the waiters, first in line first.
func (s *State) lineUp(decisions []Decision) []*candidate {
	all := make([]candidate, len(s.Waiters))
	line := make([]*candidate, len(s.Waiters))
	classSize := map[uint64]int{}
	for i := range s.Waiters {
		w := &s.Waiters[i]
		decisions[i].Overdue = w.InOrder || w.Waited >= s.maxWait()
		all[i] = candidate{Waiter: w, Decision: &decisions[i], index: i, guess: w.Length.guess()}
		line[i] = &all[i]
		classSize[w.Class] += 1 + w.More
	}
	slices.SortFunc(line, byArrival)

	shares := s.shares()
	last := make(map[uint64]*candidate, len(classSize))
	for _, c := range line {
		c.likeJobs = classSize[c.Class] - 1
		s.weigh(c, shares[c.User]+leastShare)
		if before := last[c.Class]; before != nil && !c.InOrder {
			c.follows = true
			c.cost = max(c.cost, before.cost)
		}
		last[c.Class] = c
	}
	slices.SortStableFunc(line, byCost)
	applyPriorities(line)
	return line
}

// weigh sets c's cost and urgency.
func (s *State) weigh(c *candidate, share float64) {
	size := s.size(c.Waiter)
	c.cost = share * (size*c.guess + leastWork)

	waited := c.Waited.Seconds() / max(1, float64(1+c.likeJobs)/longSweep)
	age := waited / (patience * s.maxWait().Seconds())
	c.urgency = (1 + size*age*age) / share
}

func byArrival(a, b *candidate) int {
	if a.InOrder || b.InOrder {
		return cmp.Or(trueFirst(a.InOrder, b.InOrder), cmp.Compare(a.index, b.index))
	}
	return cmp.Or(cmp.Compare(b.Waited, a.Waited), cmp.Compare(a.index, b.index))
}

// byCost leaves overdue waiters, and those of equal cost, in the order that they have.
func byCost(a, b *candidate) int {
	if a.Overdue || b.Overdue {
		return trueFirst(a.Overdue, b.Overdue)
	}
	return cmp.Or(trueFirst(!a.Preemptible, !b.Preemptible), cmp.Compare(a.cost, b.cost))
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// applyPriorities hands each user's places in line to that user's jobs in order of
// priority. Nobody else's place changes.
func applyPriorities(line []*candidate) {
	if !slices.ContainsFunc(line, func(c *candidate) bool { return c.Priority != 0 }) {
		return
	}
	type owner struct {
		user        int
		preemptible bool
	}
	places := map[owner][]int{}
	for place, c := range line {
		if !c.Overdue {
			key := owner{c.User, c.Preemptible}
			places[key] = append(places[key], place)
		}
	}
	for _, own := range places {
		jobs := make([]*candidate, len(own))
		urgencies := make([]float64, len(own))
		for i, place := range own {
			jobs[i] = line[place]
			urgencies[i] = line[place].urgency
		}
		slices.SortStableFunc(jobs, func(a, b *candidate) int { return cmp.Compare(b.Priority, a.Priority) })
		for i, place := range own {
			line[place] = jobs[i]
			jobs[i].urgency = urgencies[i]
		}
	}
}

// inTurns returns the order in which the line should be served. Each start raises its
// user's share, so users take turns, after those that start now, are overdue or
// keep another from starting.
func inTurns(line []*candidate) []int {
	order := make([]int, len(line))
	round := make([]int, len(line)) // by index into State.Waiters
	served := map[int]int{}         // by user
	holdsBack := map[int]bool{}     // by index into State.Waiters
	for _, c := range line {
		if c.Verdict == Behind {
			holdsBack[c.KeptFor] = true
		}
	}
	for place, c := range line {
		order[place] = c.index
		served[c.User]++
		switch {
		case c.Starts():
			round[c.index] = -1
		case c.Overdue, holdsBack[c.index]:
			round[c.index] = 0
		case c.Preemptible:
			round[c.index] = len(line) + served[c.User]
		default:
			round[c.index] = served[c.User]
		}
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(round[a], round[b]) })
	return order
}
