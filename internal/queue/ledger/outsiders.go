package ledger

// When is a GPU idle? A job that takes one whole wants it to itself, but few cards are ever
// empty: a desktop draws on them, an MPS server waits, or the driver keeps pages of a process
// that has ended. And in a container or under WSL the driver does not list other people's
// jobs at all. So a card is busy outside the queue if
//
//   - the driver lists a process that computes and is no lease's, or
//   - more than a tenth of it is in use and no listed process explains that, or
//   - less than that is unexplained, but the card is under load.

import (
	"cmp"
	"fmt"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

const (
	// idleLoad is the percentage up to which load may be a desktop's.
	idleLoad = 10
	// leastJob is less memory than any process that computes holds.
	leastJob = 32 << 20
)

// outsideBlocker says what computes on the device outside the queue, or is empty.
func (t *tally) outsideBlocker() string {
	if !t.idleKnown {
		t.blocker = cmp.Or(t.listedBlocker(), t.unlistedBlocker())
		t.idleKnown = true
	}
	return t.blocker
}

func (t *tally) listedBlocker() string {
	for _, s := range t.shares {
		scanners := t.self != nil && s.Owner == t.self.Owner
		if s.Source == Loose && s.parent == nil && !scanners && s.direct && s.bytes > 0 {
			return fmt.Sprintf("%s holds %s of %s", text.Truncate(s.Label, 32), size.Format(s.bytes), t.Name)
		}
	}
	if t.hidden && t.claimed > 0 {
		return "" // any of the processes may be a lease's own
	}
	for _, p := range t.outsiders {
		switch {
		case !p.IsJob():
		case p.Bytes < 0:
			return fmt.Sprintf("%s computes on %s", describeProcess(p), t.Name)
		default:
			return fmt.Sprintf("%s holds %s of %s", describeProcess(p), size.Format(p.Bytes), t.Name)
		}
	}
	return ""
}

func (t *tally) unlistedBlocker() string {
	if t.inHostMemory() || t.err != nil {
		return ""
	}
	unexplained := t.total - t.Reserved - t.mostFree - t.returning
	tolerated := t.total / 10
	for _, p := range t.outsiders {
		switch {
		case p.IsJob():
		case p.Bytes < 0:
			tolerated = t.total / 3 // the desktop's part of it is unknown
		default:
			unexplained -= p.Bytes
		}
	}
	unlisted := fmt.Sprintf("%s of %s is held by something that its driver does not list", size.Format(max(unexplained, 0)), t.Name)
	if unexplained > tolerated {
		return unlisted
	}
	// While a lease is on the card, the load is taken to be that lease's.
	if unexplained < leastJob || t.occupied || t.ownUse() > 0 || t.Load == nil {
		return ""
	}
	if load := t.Load(); load > idleLoad {
		return fmt.Sprintf("%s, at %.0f%% load", unlisted, load)
	}
	return ""
}

func describeProcess(p driver.Process) string {
	info, visible := proc.Stat(p.PID)
	if !visible {
		return "a process that cannot be seen from here"
	}
	return fmt.Sprintf("%s (pid %d)", text.Safe(info.Name), p.PID)
}

// whyNotIdle says why a job could not take the device whole now, or is empty.
func (t *tally) whyNotIdle() string {
	switch {
	case t.err != nil:
		return t.err.Error()
	case t.drained:
		return t.Name + " is drained"
	}
	for _, s := range t.shares {
		if s != t.self && s.Source != Loose && s.occupies() {
			return fmt.Sprintf("%s is on %s", s.title(), t.Name)
		}
	}
	if len(t.unrecorded) > 0 {
		return "a job whose record was deleted is on " + t.Name
	}
	return t.outsideBlocker()
}

// title names a job in a sentence.
func (r *record) title() string {
	if r.Label == "" {
		return "job " + r.ID
	}
	return fmt.Sprintf("job %s (%s)", r.ID, text.Safe(text.Truncate(r.Label, 32)))
}
