package policy

// The estimated starts that waiters and berth top show.

import (
	"cmp"
	"slices"
	"time"
)

// A Prediction says about when a waiter will start.
type Prediction struct {
	In    time.Duration // negative if there is no telling
	Guess bool          // it rests on a job whose length nobody knows
}

// Forecast returns a prediction for each of s.Waiters, given the plan for s. It serves
// the line in order, and has each job take as long as it most likely will. It is only
// for people to read: no decision rests on it.
func Forecast(s *State, plan Plan) []Prediction {
	m := newMachine(s, func(h Holder) float64 { return h.Length.likelyRemaining(h.Ran) })
	from := make([]float64, len(s.Devices)) // when each device was last given away
	guessed := make([]bool, len(s.Devices))
	for _, h := range s.Holders {
		for _, c := range h.Claims {
			guessed[c.Device] = guessed[c.Device] || !h.Length.Known()
		}
	}
	predictions := make([]Prediction, len(s.Waiters))
	when := make([]float64, len(s.Devices))
	for _, index := range plan.Order {
		w, decision := &s.Waiters[index], plan.Decisions[index]
		prediction := &predictions[index]
		for _, i := range w.Among {
			seconds, _ := m.whenFits(w, i)
			when[i] = max(seconds, from[i])
		}
		devices := slices.Clone(w.Among)
		slices.SortStableFunc(devices, func(a, b int) int { return cmp.Compare(when[a], when[b]) })
		if decision.Starts() {
			devices = decision.Devices
		}
		if w.Count == 0 || len(devices) < w.Count || when[devices[w.Count-1]] == never || decision.Verdict == Hopeless {
			prediction.In = -1
			continue
		}
		devices = devices[:w.Count]
		starts := max(when[devices[w.Count-1]], m.otherWait(w, decision, s, plan))
		for _, i := range devices {
			m.devices[i].dismiss(func(t tenant) bool { return t.leaves <= starts })
			from[i] = starts
			prediction.Guess = prediction.Guess || guessed[i]
			guessed[i] = guessed[i] || !w.Length.Known()
		}
		m.place(w, devices, starts+w.Length.likelyRemaining(0))
		prediction.In = time.Duration(min(starts, 1e9) * float64(time.Second))
	}
	return predictions
}

// otherWait returns for how many seconds something other than room on its devices
// should keep w waiting.
func (m *machine) otherWait(w *Waiter, decision Decision, s *State, plan Plan) float64 {
	switch decision.Verdict {
	case NoHostRoom:
		if m.host >= 0 {
			seconds, _ := m.whenFits(hostPart(w), m.host)
			return seconds
		}
	case Behind:
		owner := &s.Waiters[decision.KeptFor]
		starts := 0.0
		for _, i := range plan.Decisions[decision.KeptFor].Devices {
			if seconds, _ := m.whenFits(owner, i); seconds != never {
				starts = max(starts, seconds)
			}
		}
		return starts
	case UserLimit:
		first := never
		for _, h := range s.Holders {
			if h.User == w.User {
				first = min(first, h.Length.likelyRemaining(h.Ran))
			}
		}
		if first != never {
			return first
		}
	}
	return 0
}
