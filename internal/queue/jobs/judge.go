package jobs

// A process that is killed, or whose machine loses power, records nothing. So the journal
// holds only what processes did, and a reader works out the rest:
//
//	stored    and                                                is shown as
//	running   its wrapper and its command are gone               lost
//	waiting   it is attached, and its wrapper is gone            lost, or held after a restart
//	waiting   it is in another site, which has no dispatcher    held
//	waiting   a job that it comes after has not ended            blocked

import (
	"os"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
)

// Refresh reads what is new, and then works out the present state of every unfinished job.
func (v *View) Refresh() error {
	if err := v.Read(); err != nil {
		return err
	}
	if err := v.FindLost(); err != nil {
		return err
	}
	served := map[Site]bool{}
	blocked := map[*Submission]bool{}
	for _, j := range v.unfinished {
		if j.stored != Waiting || j.IsVersion1() || (j.Attached && !j.State.Queued()) {
			continue
		}
		if _, known := served[j.Site]; !known {
			served[j.Site] = j.Site.IsHere() || v.store.Dispatcher(j.Site).IsAlive()
		}
		if _, known := blocked[j.Submission]; !known {
			pending, failed := v.Dependencies(j.Submission)
			blocked[j.Submission] = pending != "" || failed != ""
		}
		switch {
		case !j.Attached && !served[j.Site]:
			j.State = Held
			j.Cause = j.causeOfLoss()
		case blocked[j.Submission]:
			j.State = Blocked
		default:
			j.State = Waiting
		}
	}
	return nil
}

// FindLost marks the jobs whose processes have all gone.
func (v *View) FindLost() error {
	var gone []proposal
	leases := leaseFinder{}
	for _, j := range v.unfinished {
		switch {
		case j.IsVersion1():
			v.rereadVersion1(j)
		case j.hasWrapper() && !v.isAlive(j, leases):
			gone = append(gone, proposal{j, j.Number})
		}
	}
	if gone == nil {
		return nil
	}
	v.readRemote = time.Time{}
	if err := v.Read(); err != nil { // a wrapper may have recorded the end just before it went
		return err
	}
	for _, suspect := range gone {
		if suspect.job.Number == suspect.number {
			v.markLost(suspect.job)
		}
	}
	return nil
}

func (j *Job) hasWrapper() bool { return j.State == Running || (j.Attached && j.State.Queued()) }

func (v *View) markLost(j *Job) {
	j.Cause = j.causeOfLoss()
	switch {
	case j.Cancelling:
		j.State = Cancelled
	case j.State != Running && j.Cause == CauseReboot:
		j.State = Held
	default:
		j.State = Lost
	}
	if j.stored == Running {
		j.Last.Cause = j.Cause
	}
	if seen := v.store.wrapperPresence(j).seen; seen.After(j.At) {
		j.At = seen // it expires by when it was last alive
	}
	v.lean.noteChange(j)
}

func (j *Job) causeOfLoss() Cause {
	if j.Site.wasRestarted() {
		return CauseReboot
	}
	return ""
}

// isAlive reports whether a job's wrapper, or else its command, still runs.
func (v *View) isAlive(j *Job, leases leaseFinder) bool {
	switch {
	case j.Site.wasRestarted():
		return false
	case !j.Site.OnThisKernel():
		return time.Since(j.At) < staleAfter || v.store.wrapperPresence(j).IsAlive()
	}
	if _, found := proc.Find(j.Wrapper); found {
		return true
	}
	presence := v.store.wrapperPresence(j)
	if _, found := proc.Find(presence.Child); found || presence.IsAlive() {
		return true
	}
	// A wrapper that was killed at the fork never named its command, which holds the lease.
	return j.State == Running && presence.Child == proc.ID{} && leases.holds(j)
}

// Command returns the process of a running job's command, or zero if that is not known.
func (v *View) Command(j *Job) proc.ID {
	if j.IsVersion1() {
		record, _, _ := v.store.readVersion1(j.ID)
		return record.Child
	}
	return v.store.wrapperPresence(j).Child
}

// A leaseFinder reads each ledger at most once.
type leaseFinder map[string][]ledger.Job

func (f leaseFinder) holds(j *Job) bool {
	if _, read := f[j.Site.Ledger]; !read {
		f[j.Site.Ledger], _ = ledger.New(j.Site.Ledger, nil).Jobs() // one that cannot be read holds nothing
	}
	return slices.ContainsFunc(f[j.Site.Ledger], func(lease ledger.Job) bool {
		return lease.ID == j.ID && lease.State == ledger.Running && lease.UID == os.Geteuid()
	})
}

// Dependencies returns the id of a job that the submission still waits for, or else of one
// that it needed and that did not succeed. With neither, its jobs may start.
//
// It goes on from where it last stopped, so waiting for a large group takes linear time in all.
func (v *View) Dependencies(s *Submission) (pending, failed string) {
	resumed := s.endedAfter > 0
	for ; s.endedAfter < len(s.After)+len(s.AfterAny); s.endedAfter++ {
		needed := s.endedAfter < len(s.After)
		var id string
		if needed {
			id = s.After[s.endedAfter]
		} else {
			id = s.AfterAny[s.endedAfter-len(s.After)]
		}
		switch state := v.stateOf(id); {
		case state == "" || state == Done:
		case !state.Over():
			return id, ""
		case needed:
			return "", id
		}
	}
	s.endedAfter = 0
	if resumed { // one that had ended may have been retried since
		return v.Dependencies(s)
	}
	return "", ""
}
