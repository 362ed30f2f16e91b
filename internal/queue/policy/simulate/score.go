package simulate

// The yardstick, and the figures by which two schedules are compared.

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// FirstFit returns the starts under task-spooler's rule, the yardstick: jobs take whole
// GPUs, and the oldest that fits starts. It does not say on which GPUs.
func FirstFit(m Machine, jobs []Job) []Start {
	starts := make([]Start, len(jobs))
	arrivals := bySubmission(jobs)
	end := func(job int) time.Duration { return starts[job].At + jobs[job].Run }

	var waiting, running []int
	free := m.GPUs
	for len(arrivals) > 0 || len(running) > 0 {
		now := time.Duration(math.MaxInt64)
		first := -1
		if len(running) > 0 {
			first = slices.MinFunc(running, func(a, b int) int { return cmp.Or(cmp.Compare(end(a), end(b)), a-b) })
			now = end(first)
		}
		if len(arrivals) > 0 && jobs[arrivals[0]].Submit < now {
			now = jobs[arrivals[0]].Submit
			waiting = append(waiting, arrivals[0])
			arrivals = arrivals[1:]
		} else {
			free += jobs[first].GPUs
			running = slices.DeleteFunc(running, func(job int) bool { return job == first })
		}
		waiting = slices.DeleteFunc(waiting, func(job int) bool {
			if jobs[job].GPUs > free {
				return false
			}
			free -= jobs[job].GPUs
			starts[job].At = now
			running = append(running, job)
			return true
		})
	}
	return starts
}

// Waits sums up a schedule, in minutes.
type Waits struct {
	Mean    float64
	Longest float64
	Wide    float64 // the mean of jobs with several GPUs
	Others  float64 // the mean without the user who has the most jobs
}

// Add adds other to w, for a ratio of sums over several workloads.
func (w *Waits) Add(other Waits) {
	w.Mean += other.Mean
	w.Longest += other.Longest
	w.Wide += other.Wide
	w.Others += other.Others
}

// Score returns the waits of jobs that began at starts.
func Score(jobs []Job, starts []Start) Waits {
	counts := map[string]int{}
	busiest := ""
	for _, j := range jobs {
		counts[j.User]++
		if counts[j.User] > counts[busiest] {
			busiest = j.User
		}
	}
	var w Waits
	wide := 0
	for i, j := range jobs {
		minutes := (starts[i].At - j.Submit).Minutes()
		w.Mean += minutes
		w.Longest = max(w.Longest, minutes)
		if j.GPUs > 1 {
			w.Wide += minutes
			wide++
		}
		if j.User != busiest {
			w.Others += minutes
		}
	}
	w.Mean /= float64(max(len(jobs), 1))
	w.Wide /= float64(max(wide, 1))
	w.Others /= float64(max(len(jobs)-counts[busiest], 1))
	return w
}
