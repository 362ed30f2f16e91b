package run

// How the dispatcher starts wrappers. Starting a Go program takes longer than all the rest of a
// hand-over, so while jobs follow one another quickly, the next one's wrapper is started ahead.

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"time"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
)

const (
	// spareFor is how long after a start a spare wrapper is kept.
	spareFor = 5 * time.Second
	// maxWrapperFailures in a row, all before the start was recorded, end a job.
	maxWrapperFailures = 8
)

// A starter is the dispatcher's knowledge of its wrappers.
type starter struct {
	starting map[string]*pendingStart // by job: it has its lease, and has not recorded the start
	failures map[string]int           // by job

	spare     *wrapperProcess // may be nil
	lastStart time.Time
	lastLane  *lane
	maySpare  bool // one spare is tried for each start
}

type pendingStart struct {
	pid      int
	revision int
}

func newStarter() starter {
	return starter{starting: map[string]*pendingStart{}, failures: map[string]int{}}
}

// start hands a lease to the job's wrapper. It waits for the command, so that jobs start in the order of their leases.
func (d *dispatcher) start(w *waiter, lease *ledger.Lease) {
	j := w.job
	wrapper, err := d.wrapperFor(j)
	if err != nil {
		lease.Release()
		d.couldNotStart(w, err)
		return
	}
	d.starting[j.ID] = &pendingStart{wrapper.pid, wrapper.revision}
	d.file(j)
	h := handover{Claim: w.claim.bytes, Why: w.claim.why, Trim: w.claim.trim}
	if waited := time.Since(w.lane.waitingSince(j)); w.progress.hasSpoken() || waited > time.Second {
		h.Waited = waited
	}
	d.startFailed.Store(!wrapper.handOver(lease, h)) // reap then learns why
	d.lastStart = time.Now()
	d.lastLane = w.lane
	d.maySpare = true
}

func (d *dispatcher) wrapperFor(j *jobs.Job) (*wrapperProcess, error) {
	if spare := d.spare; spare != nil && spare.jobID == j.ID && spare.revision == j.Number {
		d.spare = nil
		return spare, nil
	}
	return startWrapper(d.view, j)
}

func (d *dispatcher) couldNotStart(w *waiter, err error) {
	switch {
	case errors.Is(err, errNoEnvironment) && errors.Is(err, fs.ErrNotExist):
		d.noteTrouble(w.lane, nil, nil)
		d.fail([]*jobs.Job{w.job}, fmt.Errorf("%w; 'berth retry %s' runs it in yours", errNoEnvironment, w.job.ID))
	case errors.Is(err, fs.ErrNotExist):
		d.stopping.Store(true) // berth itself is gone, on a system without /proc; the user's next command starts the new one
	default:
		d.noteTrouble(w.lane, w.job, err)
	}
}

// reap collects the children that have ended, and deals with wrappers that never recorded a start.
func (d *dispatcher) reap() {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if err != nil || pid <= 0 {
			return
		}
		if d.spare != nil && d.spare.pid == pid {
			d.dismissSpare()
		}
		for id, start := range d.starting {
			if start.pid == pid {
				d.wrapperEnded(id, status)
			}
		}
	}
}

func (d *dispatcher) wrapperEnded(id string, status syscall.WaitStatus) {
	if d.update() != nil || d.starting[id] == nil {
		return // it did record something
	}
	delete(d.starting, id)
	j := d.view.Job(id)
	if j == nil {
		return
	}
	d.file(j)
	at, waits := d.lanes.byJob[id]
	switch {
	case !waits:
	case status.ExitStatus() == StatusFailed:
		d.noteTrouble(at.lane, j, errors.New("its start cannot be recorded; is the disk full?"))
	case d.failures[id] < maxWrapperFailures:
		at.lane.notBefore = time.Now().Add(20 * time.Millisecond << d.failures[id])
		d.failures[id]++
	default:
		d.noteTrouble(at.lane, nil, nil)
		d.fail([]*jobs.Job{j}, errors.New("berth cannot start in this job's environment; look at its limits and LD_PRELOAD"))
	}
}

// tendSpare starts the wrapper of the job that is likely to be next, or lets an unused one go.
func (d *dispatcher) tendSpare(ready []*lane) {
	if d.spare != nil {
		_, stillWaits := d.lanes.byJob[d.spare.jobID]
		if stillWaits && !d.maySpare && time.Since(d.lastStart) < spareFor {
			return
		}
	}
	var next *jobs.Job
	if d.maySpare && len(ready) > 0 {
		next = ready[0].waiting[0].job
		if len(d.lastLane.waiting) > 0 && d.lastLane.asked.Priority >= ready[0].asked.Priority && len(ready) > 1 {
			next = d.lastLane.waiting[0].job // the older lanes did not fit a moment ago
		}
	}
	d.maySpare = false
	if next != nil && d.spare != nil && d.spare.jobID == next.ID {
		return
	}
	d.dismissSpare()
	if next != nil {
		d.spare, _ = startWrapper(d.view, next) // a failure is met again when the job is granted
	}
}

func (d *dispatcher) dismissSpare() {
	if d.spare != nil {
		d.spare.dismiss()
		d.spare = nil
	}
}
