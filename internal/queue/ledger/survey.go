package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/internal/system/proc"
)

// A Survey is the state of some devices and of every job in the ledger.
type Survey struct {
	Devices []Usage // in the order asked for
	Jobs    []Job   // running, then outside, then waiting in order
}

// Usage is the account of one device.
type Usage struct {
	Device
	Total, Free int64
	Claimed     int64 // by leases, used or not
	Promised    int64 // claimed and not yet used
	Outside     int64 // in use by processes, and not known to be any lease's
	Available   int64 // to a new claim
	Err         error // why the figures are unknown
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

	Owner, Child proc.ID // the process that took the lease, and its command

	Among []string // the UUIDs that it chose or chooses from
	Count int      // devices asked for
	Claim int64    // on each; 0 for a waiter that wants them whole
	Whole bool
	Uses  []Use // on each device that it was given or uses

	Stopped bool   // suspended, or a waiter that does not answer
	Status  Status // a waiter's; its Reason is empty if it is about to start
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
	s, err := l.read(devices, "", true)
	if err != nil {
		return Survey{}, err
	}
	defer s.close()
	var out Survey
	for _, b := range s.books {
		u := Usage{Device: b.Device, Total: b.total, Free: b.free, Claimed: b.claimed, Promised: b.promised, Outside: max(0, b.total-b.free-b.Reserved), Available: b.available(headroom), Err: b.err}
		for _, sh := range b.shares {
			if sh.parent == nil && sh.Source != Loose {
				u.Outside = max(0, u.Outside-sh.used)
			}
		}
		out.Devices = append(out.Devices, u)
	}
	out.Jobs = slices.Concat(s.running(), s.outside(), s.waiting())
	if s.line.err != nil {
		return Survey{}, l.fail(s.line.err)
	}
	return out, nil
}

func (j *job) describe(state State, since int64) Job {
	return Job{
		State: state, ID: j.ID, Parent: j.Parent, Name: j.Label, UID: j.uid, Since: time.Unix(0, since),
		Owner: j.Owner, Child: j.Child, Among: j.Want.Among, Count: j.Want.Count, Claim: j.Want.Bytes, Whole: j.Want.Whole,
	}
}

func (s *scan) running() (jobs []Job) {
	for _, j := range s.holders {
		if j.Source == Loose {
			continue
		}
		out := j.describe(Running, cmp.Or(j.Since, j.Ticket))
		command := j.Child
		if j.Source != Measured {
			command = j.Owner
		}
		if info, ok := proc.Find(command); ok {
			out.PID, out.Stopped = info.PID, info.Stopped
		}
		for i, c := range j.Claims {
			if i == 0 || c.Bytes < out.Claim {
				out.Claim = c.Bytes
			}
			use := Use{UUID: c.UUID, Bytes: -1}
			if i := slices.IndexFunc(s.books, func(b *book) bool { return b.UUID == c.UUID }); i >= 0 && s.books[i].shares[j.ID].known {
				use.Bytes = s.books[i].shares[j.ID].used
			}
			out.Uses = append(out.Uses, use)
		}
		for _, b := range s.books {
			if sh := b.shares[j.ID]; !sh.here && !b.Host && sh.listed && j.Source == Measured {
				out.Uses = append(out.Uses, Use{UUID: b.UUID, Bytes: sh.used, Stray: true})
			}
		}
		jobs = append(jobs, out)
	}
	return jobs
}

// outside lists the drivers' processes that no lease answers for, and programs
// whose own report is all that is known of them.
func (s *scan) outside() (jobs []Job) {
	index := map[int]int{}
	row := func(pid int) *Job {
		if i, ok := index[pid]; ok && pid != 0 {
			return &jobs[i]
		}
		j := Job{State: Outside, UID: -1}
		if info, ok := proc.Stat(pid); ok {
			j.PID, j.Name, j.Stopped = pid, info.Name, info.Stopped
			if uid, ok := proc.Owner(pid); ok {
				j.UID = uid
			}
		}
		index[pid], jobs = len(jobs), append(jobs, j)
		return &jobs[len(jobs)-1]
	}
	add := func(j *Job, uuid string, n int64) {
		if !slices.ContainsFunc(j.Uses, func(u Use) bool { return u.UUID == uuid }) {
			j.Uses = append(j.Uses, Use{UUID: uuid, Bytes: max(n, -1)})
		}
	}
	for _, b := range s.books {
		for _, p := range b.outsiders {
			add(row(p.PID), b.UUID, p.Bytes)
		}
	}
	for _, j := range s.holders {
		if j.Source != Loose || j.Parent != "" {
			continue
		}
		owner, _ := proc.Find(j.Owner)
		var out *Job
		for _, c := range j.Claims {
			if c.Used > 0 && out == nil {
				out = row(owner.PID)
				out.Name, out.UID = j.Label, j.uid
			}
			if c.Used > 0 {
				add(out, c.UUID, c.Used)
			}
		}
	}
	return jobs
}

func (s *scan) waiting() (jobs []Job) {
	p := newPlan(s)
	held := map[string]bool{}
	for _, j := range s.holders {
		held[j.ID] = true
	}
	ahead := map[string]int{} // by device or parent
	for w := range s.line.all {
		if held[w.id] || !s.line.load(w) {
			continue
		}
		lines := w.Want.Among
		if w.Parent != "" {
			lines = []string{w.Parent}
		}
		place := 0
		for i, key := range lines {
			if i == 0 || ahead[key] < place {
				place = ahead[key]
			}
			if !w.stalled {
				ahead[key]++
			}
		}
		j := w.describe(Waiting, w.Ticket)
		j.Stopped, j.Status.Place = w.stalled, place+1
		switch v := p.judge(&w.record); {
		case w.stalled:
			j.Status.Reason = "stopped, so passed over"
		case w.Parent != "":
			j.Status.Reason = nestedReason(&w.record)
		default:
			if v.take == nil {
				j.Status = p.explain(&w.Want, v, place+1)
			}
			p.apply(&w.Want, v)
		}
		jobs = append(jobs, j)
	}
	return jobs
}
