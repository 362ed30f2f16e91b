package ledger

// Why a request waits or can never fit, in words for its user.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/queue/settings"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
	"github.com/berth/berth/internal/text/size"
)

// A Cause is the kind of reason for which a request waits.
type Cause int

const (
	// NoRoom means that it will fit when enough leases have ended.
	NoRoom Cause = iota
	// Behind means that there is room, but it is kept for another request.
	Behind
	// Outsiders means that it would not fit even if every lease ended. Other
	// requests pass it meanwhile.
	Outsiders
	// Drained means that it would fit only on devices that take no new job.
	Drained
	// Limited means that it would pass one of the administrator's limits.
	Limited
	// Yielding means that it starts as soon as preemptible jobs have stopped.
	Yielding
)

// A Status says why a request has not been granted.
type Status struct {
	Place  int // in line, from 1
	Cause  Cause
	Reason string    // such as "need 20.0 GiB, best is 11.0 GiB on cuda:1"
	Start  time.Time // about when it should start; zero if there is no telling
	Guess  bool      // Start rests on a job whose length nobody knows
}

// String gives "1st in line: need 20.0 GiB, best is 11.0 GiB on cuda:1; should start in about 40m".
func (s Status) String() string {
	line := Ordinal(s.Place) + " in line: " + s.Reason
	if s.Start.IsZero() {
		return line
	}
	return line + "; " + Prediction(time.Until(s.Start), s.Guess)
}

// Prediction words the time until a start, as in "should start in about 40m".
func Prediction(d time.Duration, guess bool) string {
	if guess {
		return "at a guess, starts in " + about(d)
	}
	return "should start in " + about(d)
}

// about rounds a time to what a prediction is worth.
func about(d time.Duration) string {
	switch {
	case d < time.Minute:
		return "under a minute"
	case d < 10*time.Minute:
		return fmt.Sprintf("about %.0fm", d.Minutes())
	case d < 55*time.Minute:
		return fmt.Sprintf("about %.0fm", d.Round(5*time.Minute).Minutes())
	case d < 48*time.Hour:
		return fmt.Sprintf("about %.0fh", d.Hours())
	}
	return fmt.Sprintf("about %.0fd", d.Hours()/24)
}

// Ordinal returns "1st", "2nd" and so on.
func Ordinal(n int) string {
	suffix := "th"
	if last := n % 10; last >= 1 && last <= 3 && n%100/10 != 1 {
		suffix = [...]string{"st", "nd", "rd"}[last-1]
	}
	return fmt.Sprint(n, suffix)
}

// A BusyError is a refusal for lack of room now. It matches [ErrBusy].
type BusyError struct{ Status }

func (e *BusyError) Error() string { return e.Reason }

// Is reports whether target is [ErrBusy].
func (e *BusyError) Is(target error) bool { return target == ErrBusy }

func (w *want) need() string {
	var need string
	switch {
	case w.Whole && w.Count == 1:
		need = "need an idle GPU"
	case w.Whole:
		need = fmt.Sprintf("need %d idle GPUs", w.Count)
	case w.Count == 1:
		need = "need " + size.Format(w.Bytes)
	default:
		need = fmt.Sprintf("need %s on each of %d devices", size.Format(w.Bytes), w.Count)
	}
	if w.HostBytes > 0 {
		need += " and " + size.Format(w.HostBytes) + " of host memory"
	}
	return need
}

// status words the decision on waiter number index, who has the given place in line.
func (p *plan) status(index, place int) Status {
	cause, why := p.explain(index)
	s := Status{Place: place, Cause: cause, Reason: p.like[index].Want.need() + why}
	if p.predictions == nil {
		p.predictions = policy.Forecast(&p.state, p.Plan)
	}
	if prediction := p.predictions[index]; prediction.In >= 0 && cause != Outsiders && cause != Drained {
		s.Start = p.now.Add(prediction.In)
		s.Guess = prediction.Guess
	}
	return s
}

// explain returns why a waiter does not start, in words that follow its need.
func (p *plan) explain(index int) (Cause, string) {
	w, decision := &p.state.Waiters[index], p.Decisions[index]
	switch decision.Verdict {
	case policy.Evict:
		return Yielding, fmt.Sprintf(", and starts once %s has stopped to make way", p.running[decision.Evict[0]].title())
	case policy.Behind:
		return Behind, ", but the room is kept for " + p.like[decision.KeptFor].title()
	case policy.UserLimit:
		return Limited, fmt.Sprintf(", but a user may hold only %s here", text.Count(p.settings.GPUsPerUser, "GPU"))
	case policy.NoHostRoom:
		return NoRoom, p.hostShortage(w)
	case policy.Hopeless:
		return p.explainHopeless(w)
	}
	return p.explainRoom(w)
}

func (p *plan) hostShortage(w *policy.Waiter) string {
	host := slices.IndexFunc(p.tallies, func(t *tally) bool { return t.Host })
	if host < 0 {
		return ", but the host has too little"
	}
	return ", but the host has only " + size.FormatBelow(p.roomAfterStarts(host, 0), w.HostBytes)
}

// largeEnough returns those of w's devices on which it would fit if they were empty.
func (p *plan) largeEnough(w *policy.Waiter) []int {
	return slices.DeleteFunc(slices.Clone(w.Among), func(i int) bool {
		return p.tallies[i].err == nil && p.tallies[i].capacity(w.Headroom) < w.Bytes
	})
}

func (p *plan) explainHopeless(w *policy.Waiter) (Cause, string) {
	devices := p.largeEnough(w)
	drained := slices.DeleteFunc(slices.Clone(devices), func(i int) bool { return !p.tallies[i].drained })
	if len(drained) > 0 && len(devices)-len(drained) < w.Count {
		return Drained, fmt.Sprintf(", but %s is drained", p.tallies[drained[0]].Name)
	}
	cause, why := p.explainRoom(w)
	if cause == Behind && w.HostBytes > 0 {
		why = p.hostShortage(w)
	}
	why += "; held up by use outside the queue"
	for _, i := range devices {
		if blocker := p.tallies[i].outsideBlocker(); blocker != "" {
			return Outsiders, why + ": " + blocker
		}
	}
	return Outsiders, why
}

// explainRoom compares w's need with the room that there is.
func (p *plan) explainRoom(w *policy.Waiter) (Cause, string) {
	devices := slices.DeleteFunc(p.largeEnough(w), func(i int) bool { return p.tallies[i].drained })
	if len(devices) == 0 {
		return NoRoom, ", on devices that cannot be used from here"
	}
	room := func(i int) int64 { return p.roomAfterStarts(i, w.Headroom) }
	takenWhole := func(i int) bool { return w.Whole || p.tallies[i].Exclusive }
	fitting := slices.DeleteFunc(slices.Clone(devices), func(i int) bool {
		if takenWhole(i) {
			return !p.tallies[i].isIdle() || p.Room[i] < p.state.Devices[i].Room
		}
		return room(i) < w.Bytes
	})
	best := slices.MaxFunc(devices, func(i, j int) int { return cmp.Compare(room(i), room(j)) })
	switch {
	case len(fitting) >= w.Count && p.atJobLimit(fitting):
		return Limited, fmt.Sprintf(", but a GPU may have only %s here", text.Count(p.settings.JobsPerGPU, "job"))
	case len(fitting) >= w.Count:
		return Behind, ", but the room is kept for an earlier job"
	case len(fitting) > 0:
		return NoRoom, fmt.Sprintf(", only %d can be had", len(fitting))
	case w.Whole:
		return NoRoom, ", none is idle"
	case takenWhole(best):
		return NoRoom, fmt.Sprintf(", but %s takes one job at a time (exclusive compute mode)", p.tallies[best].Name)
	}
	return NoRoom, fmt.Sprintf(", best is %s on %s", size.FormatBelow(room(best), w.Bytes), p.tallies[best].Name)
}

func (p *plan) atJobLimit(devices []int) bool {
	return slices.ContainsFunc(devices, func(i int) bool { return p.tallies[i].atJobLimit(p.settings.JobsPerGPU) })
}

// atJobLimit reports whether the device is a GPU with as many jobs as limit, which is 0 for none.
func (t *tally) atJobLimit(limit int) bool {
	jobs := len(t.unrecorded)
	for _, s := range t.shares {
		if s.parent == nil && s != t.self && s.Source != Loose && s.anyInTree((*share).occupies) {
			jobs++
		}
	}
	return limit > 0 && jobs >= limit && !t.Host
}

// checkPossible returns an error if the devices could not serve w even when empty.
func (s *scan) checkPossible(w *want) error {
	var large int
	var largest *tally
	var broken error
	for _, uuid := range w.Among {
		t := s.tallyOf(uuid)
		if t.err != nil {
			broken = t.err
		} else if w.Whole || t.capacity(w.Headroom) >= w.Bytes {
			large++
		}
		if largest == nil || t.total > largest.total {
			largest = t
		}
	}
	switch {
	case large >= w.Count:
		return s.checkLimits(w, largest)
	case broken != nil:
		return broken
	case large > 0:
		return neverFits(w, "only %d of the %d are that large; ask for less or for fewer", large, len(w.Among))
	}
	name := largest.Name
	if len(w.Among) > 1 {
		name = "the largest, " + name + ","
	}
	var after string
	switch {
	case largest.headroom(w.Headroom) > 0:
		after = " after headroom"
	case largest.Reserved > 0:
		after = " after what its driver keeps"
	}
	return neverFits(w, "%s has %s%s; ask for less", name, size.FormatBelow(largest.capacity(w.Headroom), w.Bytes), after)
}

// checkLimits is checkPossible for the host's size and the administrator's limits.
func (s *scan) checkLimits(w *want, one *tally) error {
	if limit := s.settings.GPUsPerUser; limit > 0 && w.Count > limit && !one.Host {
		return neverFits(w, "a user may hold only %s here (gpus_per_user in %s); ask for fewer",
			text.Count(limit, "GPU"), settings.Path())
	}
	for _, t := range s.tallies {
		switch {
		case !t.Host || w.HostBytes == 0:
		case t.err != nil:
			return t.err
		case t.capacity(0) < w.HostBytes:
			return neverFits(w, "the host has %s; ask for less", size.FormatBelow(t.capacity(0), w.HostBytes))
		}
	}
	return nil
}

func neverFits(w *want, format string, args ...any) error {
	return errtext.Newf(ErrTooLarge, "%s, which can never fit: %s", w.need(), fmt.Sprintf(format, args...))
}
