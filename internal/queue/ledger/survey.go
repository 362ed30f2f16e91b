package ledger

// A scan as a report, for berth top and the commands that look jobs up.

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/system/proc"
)

// A Survey is the state of some devices and of every job in the ledger.
type Survey struct {
	Devices []Usage // in the order asked for
	Jobs    []Job   // running, then outside, then waiting in order
}

// Usage is the count of one device.
type Usage struct {
	Device
	Total, Free int64
	Claimed     int64 // by leases, used or not
	Promised    int64 // claimed and not yet used
	Outside     int64 // in use by processes, and not known to be any lease's
	Available   int64 // to a new claim
	Err         error // why the figures are unknown

	Idle    bool   // a job could take it whole
	Blocker string // why not, in words
	Drained bool
}

// A State says how a job stands to the queue.
type State string

// The states of a job.
const (
	Running State = "running"
	Waiting State = "waiting"
	Outside State = "outside" // it uses a device and has no lease
)

// A Job is a lease, a request, or a process outside the queue.
type Job struct {
	State  State
	ID     string // empty outside the queue
	Parent string // the job that it draws on
	Name   string // any bytes, so escape it for display
	UID    int    // -1 if unknown
	PID    int    // the command's, in the caller's namespace; 0 if unknown or not started
	Since  time.Time

	Owner, Child proc.ID   // the process that took the lease, and its command
	Others       []proc.ID // more of its processes, such as those that the command left behind
	Dispatched   bool      // Owner is a dispatcher, which serves other jobs too
	ForPID       bool      // it was asked for with Request.PID
	Source       Source
	LeftBehind   bool // its command has ended, and Others keep the claim

	Among     []string // the UUIDs that it chose or chooses from
	Count     int      // devices asked for
	Asked     int64    // on each; 0 if it wants them whole
	Claim     int64    // on each, now; 0 for a waiter that wants them whole
	Whole     bool
	Exclusive bool  // it holds its devices whole, whatever it asked for
	HostBytes int64 // beside those
	Uses      []Use // on each device that it was given or uses

	Command     uint16 // equal for runs of the same command, and 0 if unknown
	Limit       time.Duration
	Priority    int
	Preemptible bool

	IdleSince time.Time // since when a holder has seen its GPUs do no work for it; zero if not so
	Stopped   bool      // suspended, or a waiter that does not answer
	Status    Status    // a waiter's; its Reason is empty if it is about to start
	More      int       // like jobs that wait behind it and are not in line
	Reserved  []string  // the UUIDs of the devices that are kept for it
	Overdue   bool      // it has waited so long that nothing may pass it
}

// A Use is a job's memory on one device.
type Use struct {
	UUID  string
	Bytes int64 // -1 if unknown; its claim then counts in full
	Stray bool  // the job was not given this device
}

// Jobs returns the running and waiting jobs without looking at any device.
func (l *Ledger) Jobs() ([]Job, error) {
	s, err := l.Survey(nil, 0)
	return slices.DeleteFunc(s.Jobs, func(j Job) bool { return j.State == Outside }), err
}

// Survey reads the whole ledger. It wakes nobody and makes no directory.
func (l *Ledger) Survey(devices []Device, headroom float64) (Survey, error) {
	s, err := l.scan(devices, scanOptions{outsiders: true})
	if err != nil {
		return Survey{}, err
	}
	defer s.close()
	var out Survey
	for _, t := range s.tallies {
		out.Devices = append(out.Devices, t.usage(headroom))
	}
	for _, h := range s.holders {
		if h.Source != Loose {
			out.Jobs = append(out.Jobs, s.describeHolder(h))
		}
	}
	out.Jobs = slices.Concat(out.Jobs, s.describeOutsiders(), s.describeWaiters())
	if err := s.line().err; err != nil {
		return Survey{}, l.fail(err)
	}
	return out, nil
}

func (t *tally) usage(headroom float64) Usage {
	u := Usage{
		Device: t.Device, Total: t.total, Free: t.free, Claimed: t.claimed, Promised: t.promised,
		Outside: max(0, t.total-t.free-t.Reserved), Available: t.available(headroom), Err: t.err,
		Idle: t.isIdle(), Blocker: t.whyNotIdle(), Drained: t.drained,
	}
	if t.drained {
		u.Available = 0
	}
	for _, s := range t.shares {
		if s.parent == nil && s.Source != Loose {
			u.Outside = max(0, u.Outside-s.used)
		}
	}
	return u
}

func (p *peer) describe(state State, since int64) Job {
	return Job{
		State: state, ID: p.ID, Parent: p.Parent, Name: p.Label, UID: p.uid, Since: time.Unix(0, since),
		Owner: p.Owner, Child: p.Child, Others: p.Others, Dispatched: p.Dispatched, ForPID: p.ForPID,
		Source: p.Source, LeftBehind: p.Left != 0,
		Among: p.Want.Among, Count: p.Want.Count, Asked: p.Want.Bytes, Claim: p.Want.Bytes, Whole: p.Want.Whole,
		HostBytes: p.Want.HostBytes, Command: p.Command, Limit: p.Limit, Priority: p.Priority, Preemptible: p.Preemptible,
	}
}

func (s *scan) describeHolder(h *peer) Job {
	j := h.describe(Running, cmp.Or(h.Since, h.Ticket))
	if h.Idle != 0 {
		j.IdleSince = s.now.Add(-s.instant.Sub(h.Idle))
	}
	commands := h.processes()
	if h.Source != Measured {
		commands = []proc.ID{h.Owner}
	}
	for _, id := range slices.Backward(commands) {
		if info, runs := proc.Find(id); runs {
			j.PID, j.Stopped = info.PID, info.Stopped
		}
	}
	for i, c := range h.Claims {
		if h.Want.HostBytes > 0 && !c.onGPU() {
			j.HostBytes = c.Bytes
			continue
		}
		j.Exclusive = j.Exclusive || c.Whole
		if i == 0 || c.Bytes < j.Claim {
			j.Claim = c.Bytes
		}
		j.Uses = append(j.Uses, Use{UUID: c.UUID, Bytes: s.useOf(h, c.UUID)})
	}
	for _, t := range s.tallies {
		if part := t.shareOf[h]; part.listed && !part.direct {
			j.Uses = append(j.Uses, Use{UUID: t.UUID, Bytes: part.used, Stray: true})
		}
	}
	return j
}

func describeOutsider(pid int) Job {
	j := Job{State: Outside, UID: -1}
	if info, visible := proc.Stat(pid); visible {
		j.PID, j.Name, j.Stopped = pid, info.Name, info.Stopped
	}
	if uid, known := proc.Owner(pid); known {
		j.UID = uid
	}
	return j
}

// describeOutsiders lists the drivers' processes that no lease answers for, and programs
// whose own report is all that is known of them.
func (s *scan) describeOutsiders() (jobs []Job) {
	rowOf := func(pid int) *Job {
		i := slices.IndexFunc(jobs, func(j Job) bool { return pid != 0 && j.PID == pid })
		if i < 0 {
			i = len(jobs)
			jobs = append(jobs, describeOutsider(pid))
		}
		return &jobs[i]
	}
	for _, t := range s.tallies {
		for _, p := range t.outsiders {
			rowOf(p.PID).addUse(t.UUID, max(p.Bytes, -1))
		}
	}
	for _, h := range s.holders {
		inUse := slices.DeleteFunc(slices.Clone(h.Claims), func(c claim) bool { return c.Used == 0 })
		if h.Source != Loose || h.Parent != "" || len(inUse) == 0 {
			continue
		}
		owner, _ := proc.Find(h.Owner)
		j := rowOf(owner.PID)
		j.Name, j.UID = h.Label, h.uid
		for _, c := range inUse {
			j.addUse(c.UUID, c.Used)
		}
	}
	return jobs
}

func (j *Job) addUse(uuid string, bytes int64) {
	if !slices.ContainsFunc(j.Uses, func(u Use) bool { return u.UUID == uuid }) {
		j.Uses = append(j.Uses, Use{UUID: uuid, Bytes: bytes})
	}
}

// describeWaiters lists those that the policy knows of in its order, and then the others:
// the stalled, the nested, and those that wait for devices which were not scanned.
func (s *scan) describeWaiters() (jobs []Job) {
	q := s.line()
	for _, w := range q.waiters {
		q.load(w)
	}
	p := s.plan(nil)
	places := p.places()
	planned := map[*waiter]bool{}
	for _, index := range p.Order {
		w, decision := p.waiting[index], p.Decisions[index]
		planned[w] = true
		j := s.describeWaiter(w)
		j.Status.Place = places[index]
		j.Overdue = p.state.Waiters[index].Waited >= s.maxWait()
		if decision.Verdict != policy.Start {
			j.Status = p.status(index, places[index])
			for _, i := range decision.Devices {
				j.Reserved = append(j.Reserved, s.tallies[i].UUID)
			}
		}
		jobs = append(jobs, j)
	}
	ahead := map[mask]int{}
	for _, w := range q.waiters {
		if w.peer == nil || planned[w] {
			continue
		}
		j := s.describeWaiter(w)
		j.Status = Status{Place: ahead[w.mask] + 1, Reason: w.peer.Want.need() + ", on devices not visible here"}
		switch {
		case w.stalled:
			j.Status.Reason = "stopped, so passed over"
			ahead[w.mask]--
		case w.peer.Parent != "":
			j.Status.Reason = nestedReason(&w.peer.Want, w.peer.Parent)
		}
		ahead[w.mask]++
		jobs = append(jobs, j)
	}
	return jobs
}

func (s *scan) describeWaiter(w *waiter) Job {
	j := w.peer.describe(Waiting, w.ticket)
	if w.instant != 0 {
		j.Since = s.now.Add(-s.instant.Sub(w.instant))
	}
	j.Stopped, j.More = w.stalled, w.peer.More
	return j
}
