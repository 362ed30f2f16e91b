package run

// The dispatcher's jobs that are in line.

import (
	"errors"
	"math"
	"os"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/policy"
)

const (
	// troublePause is how long a lane stays out of the line after an error that may pass.
	troublePause = 2 * time.Second
	// leastUnclaimed is the fewest jobs that claim nothing which a sweep runs at once. The line
	// would start them all, so they are held to the number of cores unless --max-running is given.
	leastUnclaimed = 8
)

// A waiter is a job in line.
type waiter struct {
	job      *jobs.Job
	revision int
	lane     *lane
	claim    claim
	sizedBy  int64 // the size of the history from which its claim follows
	request  ledger.Request
	progress progress
	visits   bool // as in pick; it then says nothing, or its log would fill
}

// roomInGroup returns how many more jobs of a lane's group may start.
func (d *dispatcher) roomInGroup(l *lane) int {
	limit := d.limits[l.key.group].running
	if limit == 0 && l.key.isSweep && l.asked.OnHost && l.key.claim == 0 {
		limit = max(runtime.NumCPU(), leastUnclaimed)
	}
	if limit == 0 {
		return math.MaxInt
	}
	for _, group := range d.running {
		if group == l.key.group {
			limit--
		}
	}
	return limit
}

// setLine makes the picks, and no others, this dispatcher's part of the line.
func (d *dispatcher) setLine(picks []pick) {
	histories := map[string][]jobs.Run{}
	inLine := map[string]*waiter{}
	var kept, all []ledger.Request
	replaced := false
	for _, p := range picks {
		old := d.inLine[p.job.ID]
		w, err := d.waiterFor(p, old, histories)
		if err != nil {
			d.noteTrouble(p.lane, p.job, err)
			d.restartForDevices(p.job)
			continue
		}
		w.request.More = p.more
		w.visits = p.visits
		inLine[p.job.ID] = w
		all = append(all, w.request)
		if w == old {
			kept = append(kept, w.request)
		}
		replaced = replaced || (old != nil && w != old)
	}
	if replaced {
		d.queue.Set(kept) // the ledger would take a changed request for the old one
	}
	d.queue.Set(all)
	d.inLine = inLine
}

// waiterFor returns old if that still asks for the right thing, and otherwise a new waiter.
func (d *dispatcher) waiterFor(p pick, old *waiter, histories map[string][]jobs.Run) (w *waiter, err error) {
	j, asked := p.job, p.lane.asked
	isCurrent := old != nil && old.revision == j.Number
	if isCurrent {
		old.job = j // the view may have been loaded again
		old.lane = p.lane
	}
	if isCurrent && (!asked.MemAuto || old.sizedBy == d.store.HistorySize(j.CommandKey())) {
		return old, nil
	}
	if p.lane.devices == nil {
		p.lane.devices, err = asked.devices(d.machine)
		if err != nil {
			return nil, err
		}
	}
	key := j.CommandKey()
	w = &waiter{job: j, revision: j.Number, lane: p.lane, sizedBy: d.store.HistorySize(key)}
	w.claim = asked.claimOf(j, p.lane.devices, func() []jobs.Run {
		if histories[key] == nil {
			histories[key] = d.store.History(key)
		}
		return histories[key]
	})
	if isCurrent && old.claim.bytes == w.claim.bytes && old.claim.largest == w.claim.largest {
		old.claim = w.claim
		old.sizedBy = w.sizedBy
		return old, nil
	}
	w.request = asked.forLedger(p.lane.devices, w.claim)
	identify(&w.request, j, d.store.LatestRuns(key, policy.History))
	w.progress.hint = w.request.Whole && !asked.MemAuto && j.Sweep == ""
	w.progress.say = func(message string) {
		if !asked.Quiet && !w.visits {
			d.log(j, message)
		}
	}
	w.request.Waiting = w.progress.tell
	return w, nil
}

// answered deals with a request that has left the line.
func (d *dispatcher) answered(id string, lease *ledger.Lease, err error) {
	w := d.inLine[id]
	delete(d.inLine, id)
	switch {
	case err == nil && (d.stopping.Load() || detach.HasEnded(w.lane.asked.SlurmStep)):
		lease.Release() // the room may be free only because the allocation's running jobs have been ended
	case err == nil:
		d.start(w, lease)
	case errors.Is(err, ledger.ErrTooLarge) || errors.Is(err, ledger.ErrCancelled):
		d.noteTrouble(w.lane, nil, nil) // in case the store cannot take the job's end
		d.fail([]*jobs.Job{w.job}, err)
		if w.job.State.Over() {
			w.lane.notBefore = time.Time{}
		}
	default:
		d.noteTrouble(w.lane, w.job, err)
	}
}

// noteTrouble takes a lane out of the line for a while. If err is new, it tells j's log.
func (d *dispatcher) noteTrouble(l *lane, j *jobs.Job, err error) {
	l.notBefore = time.Now().Add(troublePause)
	if err != nil && err.Error() != l.trouble {
		l.trouble = err.Error()
		d.log(j, "cannot start yet: "+l.trouble)
	}
}

// envRestarted is set for a dispatcher that has replaced itself.
const envRestarted = "BERTH_DISPATCHER_RESTARTED"

// restartForDevices replaces this process when it cannot find a job's GPUs. A process looks
// for drivers only once, and this one may have had a driver that was broken then, or an
// environment in which it is not found. If that does not help, it is tried again now and then.
func (d *dispatcher) restartForDevices(j *jobs.Job) {
	const pause = 30 * time.Second
	if len(d.starting) > 0 || (os.Getenv(envRestarted) != "" && time.Since(d.began) < pause) {
		return
	}
	env, envErr := d.store.Environment(j.Environment)
	self, selfErr := os.Executable()
	if envErr == nil && selfErr == nil {
		d.queue.Set(nil)
		_ = syscall.Exec(self, os.Args, slices.Concat(detach.Marked(env.Variables), []string{envRestarted + "=1"}))
	}
}
