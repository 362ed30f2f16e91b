package main

// Workloads that need no data. They are made up throughout, and are not the ones on which
// the policy's constants were chosen.

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/berth/berth/internal/queue/policy/simulate"
)

var kinds = []struct {
	name     string
	generate func(seed uint64) []simulate.Job
}{
	{"group", group},
	{"flood", flood},
}

const (
	users   = 8
	scripts = 4 // for each user
	week    = 7 * 24 * time.Hour
)

// group is a research group that keeps the machine half busy. One script in ten needs several GPUs.
func group(seed uint64) []simulate.Job {
	return submissions(rand.New(rand.NewPCG(seed, 0)), 2000, 0.1, 0.5)
}

// flood is a quiet group, and one more user who submits 400 jobs at once every week.
func flood(seed uint64) []simulate.Job {
	random := rand.New(rand.NewPCG(seed, 1))
	jobs := submissions(random, 500, 0, 0.2)
	end := jobs[len(jobs)-1].Submit
	for at := time.Duration(0); at < end; at += week {
		for range 400 {
			jobs = append(jobs, simulate.Job{
				ID: strconv.Itoa(len(jobs)), Submit: at, User: "flood", Command: at.String(),
				GPUs: 1, Bytes: machine.Bytes / 2, Run: vary(random, time.Hour, 0.3),
			})
		}
	}
	return jobs
}

// submissions returns about count jobs, spaced so that they claim the fraction load of the machine.
func submissions(random *rand.Rand, count int, wide, load float64) []simulate.Job {
	var current [users][scripts]simulate.Job
	var jobs []simulate.Job
	var arrivals []float64
	var now, work float64
	for len(jobs) < count {
		user := random.IntN(users)
		script := &current[user][random.IntN(scripts)]
		if script.GPUs == 0 || random.IntN(4) == 0 {
			*script = newScript(random, wide)
			script.User = fmt.Sprint("user", user)
			script.Command = fmt.Sprint("script", len(jobs))
		}
		now += random.ExpFloat64()
		runs := 1
		if script.GPUs == 1 && random.IntN(10) == 0 {
			runs = 4 + random.IntN(20) // a sweep
		}
		for range runs {
			job := *script
			job.ID = strconv.Itoa(len(jobs))
			job.Run = vary(random, script.Run, 0.5)
			jobs = append(jobs, job)
			arrivals = append(arrivals, now)
			work += job.Run.Seconds() * float64(job.GPUs) * float64(job.Bytes) / float64(machine.Bytes)
		}
	}
	span := work / (load * float64(machine.GPUs))
	for i := range jobs {
		jobs[i].Submit = time.Duration(arrivals[i]/now*span) * time.Second
	}
	return jobs
}

// newScript returns a script's size and typical length. The fraction wide need several GPUs.
func newScript(random *rand.Rand, wide float64) simulate.Job {
	script := simulate.Job{GPUs: 1, Bytes: machine.Bytes / 8 * (1 + random.Int64N(8)), Run: vary(random, 20*time.Minute, 2)}
	if random.Float64() < wide {
		script.GPUs = []int{2, 2, 4, 4, 8}[random.IntN(5)]
		script.Bytes = machine.Bytes
	}
	return script
}

// vary returns a log-normal time around median, from a second to two days.
func vary(random *rand.Rand, median time.Duration, sigma float64) time.Duration {
	seconds := median.Seconds() * math.Exp(sigma*random.NormFloat64())
	return time.Duration(min(max(seconds, 1), 48*3600)) * time.Second
}
