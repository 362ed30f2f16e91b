// Package watch follows a running job: its own memory (watch.go), and what goes on around it
// (surroundings.go).
//
// A job that passes its claim has the claim raised, if that room is promised to nobody; otherwise
// it must end. The ledger decides which, from figures that are certain. The same samples give the
// job's peak, and say when that has settled, so that --mem auto can give back what it does not need.
package watch

import (
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/sizing"
	"github.com/berth/berth/internal/text/size"
)

// Sampling starts fast, for short jobs, and slows down. A job that may have to be ended, or whose
// peak others wait for, is sampled ten times as often as any other.
const (
	firstPause   = 10 * time.Millisecond
	closePause   = 50 * time.Millisecond
	relaxedPause = 500 * time.Millisecond
)

// A Watch follows a job's memory on each of its devices.
type Watch struct {
	Lease   *ledger.Lease
	Devices int  // how many of the lease's samples are of its devices; one more is that of --ram
	Enforce bool // the claim grows with the job, or the job is ended
	Auto    bool // berth chose the claim
	Trim    sizing.Trim

	Busy      func() bool // whether the job is known to be computing
	Say, Warn func(string)
	OnSettled func(peak int64)

	// What it has seen, to be read once Run has returned.
	Settler    sizing.Settler
	PeakDevice string
	Claim      int64 // as it stands now; 0 for whole GPUs or no claim
	Sampled    bool
	Unknown    bool // the last sample could not tell the job's memory from that of others

	passed map[string]bool // the devices on which the job has passed its claim
}

// Run samples until stop is closed, or until the job must end, and then says why.
func (w *Watch) Run(stop <-chan struct{}) *ledger.OverClaimError {
	w.passed = map[string]bool{}
	started := time.Now()
	timer := time.NewTimer(firstPause)
	defer timer.Stop()
	for pause := firstPause; ; {
		select {
		case <-stop:
			return nil
		case <-timer.C:
		}
		began := time.Now()
		samples := w.Lease.Sample()
		if over := w.add(began.Sub(started), samples); over != nil {
			return over
		}
		closely := w.Enforce || (w.Auto && !w.Settler.Settled())
		pause = min(pause*3/2, relaxedPause)
		if closely {
			pause = min(pause, closePause)
		}
		timer.Reset(max(pause, RestAfter(time.Since(began), closely)))
	}
}

// RestAfter bounds the share of a core that sampling takes, which grows with a job's pages in
// host memory. A sample that was only slowed by a busy machine must not put the next one off.
func RestAfter(cost time.Duration, closely bool) time.Duration {
	switch {
	case !closely:
		return min(100*cost, 10*time.Second)
	case cost < 2*closePause:
		return cost
	}
	return min(5*cost, 10*time.Second)
}

// add takes the samples of one moment, so long after the start.
func (w *Watch) add(at time.Duration, samples []ledger.Sample) *ledger.OverClaimError {
	w.Sampled = true
	w.Unknown = false
	var most int64
	for _, s := range samples[:w.Devices] {
		w.Unknown = w.Unknown || s.Used < 0
		if s.Used > max(most, w.Settler.Peak) {
			w.PeakDevice = s.Name
		}
		most = max(most, s.Used)
		if w.Claim > 0 && !s.Whole {
			w.Claim = max(w.Claim, s.Claim)
		}
	}
	settled := w.Settler.Add(at, most, !w.Settler.Settled() && w.Busy())
	for i, s := range samples {
		if !s.IsOverClaim() {
			continue
		}
		if over := w.passClaim(s, i < w.Devices); over != nil {
			return over
		}
	}
	if settled {
		w.OnSettled(w.Settler.Peak)
		w.trimClaim()
	}
	return nil
}

// passClaim deals with a use beyond the claim, which is that of --mem or else of --ram.
func (w *Watch) passClaim(s ledger.Sample, ofMem bool) *ledger.OverClaimError {
	outcome := "it or another job may run short of memory"
	if w.Enforce {
		err := w.Lease.Grow(s.UUID, s.Used)
		if over, must := errors.AsType[*ledger.OverClaimError](err); must {
			return over
		}
		if err != nil { // the next sample tries again
			return nil
		}
		outcome = "the claim grows while there is room that is promised to nobody"
	}
	if w.passed[s.UUID] {
		return nil
	}
	w.passed[s.UUID] = true
	message := fmt.Sprintf("the job uses %s on %s, %s more than its claim of %s; %s",
		size.Format(s.Used), s.Name, size.Format(s.Used-s.Claim), size.Format(s.Claim), outcome)
	if w.Auto && w.Enforce && ofMem {
		w.Say(message)
	} else {
		w.Warn("warning: " + message)
	}
	return nil
}

// trimClaim fits the claim to a peak that has settled. After the job has grown, that may be a
// rise, which the ledger grants only if there is room.
func (w *Watch) trimClaim() {
	fitted := sizing.WithMargin(max(w.Settler.Peak, w.Trim.Floor))
	closeEnough := w.Claim >= fitted && w.Claim <= fitted+fitted/20
	if !w.Trim.Allowed || closeEnough || w.Lease.Resize(fitted) != nil {
		return
	}
	w.Say(fmt.Sprintf("the peak has settled at %s, so the claim is now %s", size.Format(w.Settler.Peak), size.Format(fitted)))
	w.Claim = fitted
}
