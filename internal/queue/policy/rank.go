package policy

// The order of the line. Two numbers describe a waiter:
//
//   - Its urgency says how much its waiting matters. It grows with the time waited,
//     and is lower for a user who has had more of the machine.
//   - Its rank says how early it is served when there is room. It is higher for a
//     user who has had less of the machine, and for a job that needs less of it.

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// sweepSize is the number of like jobs at which their wait counts half. The jobs of
// a long sweep mostly wait for each other, which is no reason to hold other users up.
const sweepSize = 32

const (
	heldTime     = 3600  // seconds of use that a device counts for while it is held
	basePatience = 20000 // seconds of waiting that double a job's urgency
	agePower     = 2.5   // how steeply urgency grows from there
	sharePower   = 0.6   // how much a user's share counts in a rank, beside a job's length
	sizePower    = 0.7   // and how much the job's size does

	// Below these, a smaller figure gains a job little.
	leastShare  = 0.02
	leastLength = 600 // seconds
	leastSize   = 0.01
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
	rank     float64
}

// isNext reports whether c has yet to start, and is first in its class.
func (c *candidate) isNext() bool {
	return !c.Starts() && !c.follows
}

// size returns how many devices' worth of memory w asks for.
func (s *State) size(w *Waiter) float64 {
	if w.Whole || len(w.Among) == 0 {
		return float64(w.Count)
	}
	return float64(w.Count) * fraction(w.Bytes, s.Devices[w.Among[0]].Total)
}

func fraction(part, total int64) float64 { return min(1, float64(part)/float64(max(total, 1))) }

// shares returns each waiting user's part of the use of all waiting users, from 0 to 1.
// What a user holds now counts as some more use, so that turns alternate at once.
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
				use[h.User] += heldTime * fraction(c.Bytes, s.Devices[c.Device].Total)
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
	classSize := make(map[uint64]int, len(line))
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
		share := shares[c.User] + leastShare
		size := s.size(c.Waiter)
		c.likeJobs = classSize[c.Class] - 1
		waited := c.Waited.Seconds() / (1 + float64(c.likeJobs)/sweepSize)
		patience := basePatience * float64(s.maxWait()) / float64(DefaultMaxWait)
		c.urgency = (1 + math.Pow(waited/patience, agePower)*math.Sqrt(float64(c.Count))) / math.Pow(share, sharePower/2)
		c.rank = 1 / (math.Pow(share, sharePower) * (c.guess + leastLength) * math.Pow(size+leastSize, sizePower))
		if before := last[c.Class]; before != nil && !c.InOrder {
			c.follows = true
			c.rank = min(c.rank, before.rank)
		}
		last[c.Class] = c
	}
	slices.SortStableFunc(line, byRank)
	applyPriorities(line)
	return line
}

func byArrival(a, b *candidate) int {
	if a.InOrder || b.InOrder {
		return cmp.Or(trueFirst(a.InOrder, b.InOrder), cmp.Compare(a.index, b.index))
	}
	return cmp.Or(cmp.Compare(b.Waited, a.Waited), cmp.Compare(a.index, b.index))
}

// byRank leaves overdue waiters, and those of equal rank, in the order that they have.
func byRank(a, b *candidate) int {
	if a.Overdue || b.Overdue {
		return trueFirst(a.Overdue, b.Overdue)
	}
	return cmp.Or(trueFirst(!a.Preemptible, !b.Preemptible), cmp.Compare(b.rank, a.rank))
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

// inTurns returns the order in which the line should be served. Each start lowers its
// user's rank, so after those that start now or are overdue, users take turns.
func inTurns(line []*candidate) []int {
	order := make([]int, len(line))
	round := make([]int, len(line)) // by index into State.Waiters
	served := map[int]int{}         // by user
	for place, c := range line {
		order[place] = c.index
		served[c.User]++
		switch {
		case c.Starts():
			round[c.index] = -1
		case c.Overdue:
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
