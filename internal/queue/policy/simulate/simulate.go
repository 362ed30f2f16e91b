// Package simulate plays a workload through the queue's policy in simulated time.
//
// The policy sees what it would see on a real machine: the first jobs of each class in
// line, the holders, each user's recent use, and estimates from runs that have ended.
// It never sees how long a job will take.
package simulate

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"math"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/policy"
)

// lookEvery is how often the policy is asked while nothing arrives or ends. Real waiters
// look more often, but its answer changes only slowly with time alone.
const lookEvery = 10 * time.Minute

// A Machine has GPUs of one size.
type Machine struct {
	GPUs     int
	Bytes    int64 // to claim on each
	Settings policy.Settings
}

// A Job is one row of a workload.
type Job struct {
	ID      string
	Submit  time.Duration // since the workload began
	User    string
	Command string
	GPUs    int
	Bytes   int64         // its claim on each
	Run     time.Duration // how long it would take
	Limit   time.Duration // declared, or 0
}

// A Start says when and where a job ran.
type Start struct {
	At   time.Duration
	GPUs []int
}

// maxYears bounds the sum of a workload's run times, so that the clock cannot overflow.
const maxYears = 100

// Play returns a start for each of jobs.
func Play(m Machine, jobs []Job) ([]Start, error) {
	var years float64
	for _, j := range jobs {
		if j.GPUs < 1 || j.GPUs > m.GPUs || j.Bytes < 0 || j.Bytes > m.Bytes {
			return nil, fmt.Errorf("job %s can never fit: the machine has %d GPUs of %d MiB", j.ID, m.GPUs, m.Bytes>>20)
		}
		years += j.Run.Hours() / (365 * 24)
	}
	if years > maxYears {
		return nil, fmt.Errorf("the jobs together run for longer than %d years; split the workload", maxYears)
	}
	return newSimulation(m, jobs).play(), nil
}

// bySubmission returns the indices of jobs, earliest first.
func bySubmission(jobs []Job) []int {
	arrivals := make([]int, len(jobs))
	for i := range arrivals {
		arrivals[i] = i
	}
	slices.SortStableFunc(arrivals, func(a, b int) int { return cmp.Compare(jobs[a].Submit, jobs[b].Submit) })
	return arrivals
}

func (s *simulation) play() []Start {
	jobs := s.jobs
	arrivals := bySubmission(jobs)
	for len(arrivals) > 0 || len(s.waiting) > 0 {
		next := time.Duration(math.MaxInt64)
		if len(arrivals) > 0 {
			next = jobs[arrivals[0]].Submit
		}
		for _, r := range s.running {
			next = min(next, r.ends)
		}
		if s.anyFits() {
			next = min(next, s.now+lookEvery)
		}
		s.advance(next)
		for len(arrivals) > 0 && jobs[arrivals[0]].Submit <= s.now {
			s.submit(arrivals[0])
			arrivals = arrivals[1:]
		}
		for s.anyFits() && s.decide() {
		}
	}
	return s.starts
}

type command struct {
	user int
	name string
}

type shape struct {
	command
	gpus  int
	bytes int64
}

// A class holds the waiting jobs of one shape, oldest first.
type class struct {
	shape
	id        uint64
	commandID uint64
	jobs      []int
	reserved  []int // the GPUs last kept for the first of them
}

type running struct {
	job    int
	class  *class
	ends   time.Duration
	holder policy.Holder
}

type simulation struct {
	Machine
	jobs   []Job
	starts []Start
	now    time.Duration

	seed      maphash.Seed
	uids      map[string]int
	use       []float64 // by uid, in GPU-seconds
	history   map[command][]policy.Run
	estimates []policy.Estimate // by job, as of its submission
	classes   map[shape]*class
	waiting   []*class
	running   []running
	all       []int // every GPU's index
	state     policy.State
}

func newSimulation(m Machine, jobs []Job) *simulation {
	s := &simulation{
		Machine:   m,
		jobs:      jobs,
		starts:    make([]Start, len(jobs)),
		estimates: make([]policy.Estimate, len(jobs)),
		seed:      maphash.MakeSeed(),
		uids:      map[string]int{},
		history:   map[command][]policy.Run{},
		classes:   map[shape]*class{},
		state:     policy.State{Settings: m.Settings, Users: map[int]policy.User{}},
	}
	for i := range m.GPUs {
		s.all = append(s.all, i)
		s.state.Devices = append(s.state.Devices, policy.Device{Total: m.Bytes, Room: m.Bytes, Potential: m.Bytes})
	}
	return s
}

// advance moves the clock, charges the users, and ends the jobs whose time has come.
func (s *simulation) advance(to time.Duration) {
	passed := to - s.now
	s.now = to
	decay := policy.Decay(passed)
	for uid := range s.use {
		s.use[uid] *= decay
	}
	for _, r := range s.running {
		size := float64(r.class.gpus) * float64(r.class.bytes) / float64(s.Bytes)
		s.use[r.class.user] += size * policy.Accrued(passed).Seconds()
		if r.ends > s.now {
			continue
		}
		for _, c := range r.holder.Claims {
			s.state.Devices[c.Device].Room += c.Bytes
		}
		runs := append(s.history[r.class.command], policy.Run{Took: r.ends - s.starts[r.job].At, SameArgs: true})
		s.history[r.class.command] = runs[max(0, len(runs)-policy.History):]
	}
	s.running = slices.DeleteFunc(s.running, func(r running) bool { return r.ends <= s.now })
}

func (s *simulation) uidOf(user string) int {
	uid, known := s.uids[user]
	if !known {
		uid = len(s.use)
		s.uids[user] = uid
		s.use = append(s.use, 0)
	}
	return uid
}

func (s *simulation) submit(job int) {
	j := s.jobs[job]
	key := shape{command{s.uidOf(j.User), j.Command}, j.GPUs, j.Bytes}
	c := s.classes[key]
	if c == nil {
		c = &class{shape: key, id: uint64(len(s.classes)), commandID: maphash.String(s.seed, j.Command)}
		s.classes[key] = c
	}
	if len(c.jobs) == 0 {
		s.waiting = append(s.waiting, c)
	}
	c.jobs = append(c.jobs, job)
	s.estimates[job] = policy.Learn(s.history[key.command])
}

// anyFits reports whether some waiter has room. If none has, the policy need not be asked.
func (s *simulation) anyFits() bool {
	for _, c := range s.waiting {
		fitting := 0
		for _, d := range s.state.Devices {
			if d.Room >= c.bytes {
				fitting++
			}
		}
		if fitting >= c.gpus {
			return true
		}
	}
	return false
}

// decide asks the policy once, starts whom it says, and reports whether it said anyone.
func (s *simulation) decide() bool {
	slices.SortFunc(s.waiting, func(a, b *class) int { return cmp.Compare(a.jobs[0], b.jobs[0]) })
	s.state.Holders = s.state.Holders[:0]
	for _, r := range s.running {
		r.holder.Ran = s.now - s.starts[r.job].At
		s.state.Holders = append(s.state.Holders, r.holder)
	}
	s.state.Waiters = s.state.Waiters[:0]
	for _, c := range s.waiting {
		job := c.jobs[0]
		s.state.Users[c.user] = policy.User{RecentUse: time.Duration(s.use[c.user] * float64(time.Second))}
		s.state.Waiters = append(s.state.Waiters, policy.Waiter{
			User: c.user, Waited: s.now - s.jobs[job].Submit, Command: c.commandID, Class: c.id, More: len(c.jobs) - 1,
			Length: policy.Length{Limit: s.jobs[job].Limit, Estimate: s.estimates[job]},
			Among:  s.all, Count: c.gpus, Bytes: c.bytes, Reserved: c.reserved,
		})
	}
	started := false
	for i, d := range policy.Decide(&s.state).Decisions {
		s.waiting[i].reserved = d.Devices
		if d.Starts() {
			s.waiting[i].reserved = nil
			s.start(s.waiting[i], s.state.Waiters[i].Length, d.Devices)
			started = started || len(s.waiting[i].jobs) > 0
		}
	}
	s.waiting = slices.DeleteFunc(s.waiting, func(c *class) bool { return len(c.jobs) == 0 })
	return started
}

func (s *simulation) start(c *class, length policy.Length, gpus []int) {
	job := c.jobs[0]
	c.jobs = c.jobs[1:]
	s.starts[job] = Start{At: s.now, GPUs: gpus}
	r := running{job: job, class: c, ends: s.now + s.jobs[job].Run}
	r.holder = policy.Holder{User: c.user, Command: c.commandID, Length: length}
	for _, i := range gpus {
		s.state.Devices[i].Room -= c.bytes
		r.holder.Claims = append(r.holder.Claims, policy.Claim{Device: i, Bytes: c.bytes})
	}
	s.running = append(s.running, r)
}
