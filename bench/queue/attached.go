package main

// Attached jobs: each is a process that waits in line, runs its command and ends.

import (
	"errors"
	"fmt"
	"log"
	"time"
)

func (b *bench) compareAttached() (err error) {
	r := newReport("ATTACHED JOBS")
	var queues []*queue
	for _, berth := range b.berths {
		r.columns = append(r.columns, berth.name)
		queues = append(queues, &queue{prefix: []string{berth.path, "run", "--"}, env: b.environ("attached-" + berth.name)})
	}
	spooler := &queue{prefix: []string{"tsp", "-f", "-n"}, env: b.environ("attached-tsp"), hasServer: true}
	if err := spooler.control("-S", "1").Run(); err != nil {
		return fmt.Errorf("starting task-spooler: %w", err)
	}
	defer func() { err = errors.Join(err, spooler.control("-K").Run()) }()
	r.columns = append(r.columns, "task-spooler")
	queues = append(queues, spooler)

	added, err := overheads(b.runs, queues...)
	if err != nil {
		return err
	}
	log.Print("timing the lines of attached jobs")
	costs := make([][]lineCost, len(queues))
	for range b.rounds { // they take turns, so that a busy moment on the machine counts against none
		for i, q := range queues {
			cost, err := q.crowd(b.attached, b.idle)
			if err != nil {
				return err
			}
			cost.handoverMS, err = q.handover(b.handovers / b.rounds)
			if err != nil {
				return err
			}
			costs[i] = append(costs[i], cost)
		}
	}
	for i := range queues {
		cost := medianCost(costs[i])
		r.add("added to a job when there is room", "%.1f ms", added[i])
		r.add("from one job's end to the next one's start", "%.1f ms", cost.handoverMS)
		r.add(fmt.Sprintf("CPU of %d waiters, of one core", b.attached), "%.1f %%", cost.cpuPercent)
		r.add("private memory of the largest waiter", "%.1f MiB", cost.privateMiB)
		r.add("draining them, for each", "%.1f ms", cost.drainMS)
	}
	r.print()
	return nil
}

// overheads returns how many milliseconds each queue adds to true(1), as medians
// of runs that take turns.
func overheads(runs int, queues ...*queue) ([]float64, error) {
	queues = append(queues, &queue{})
	times := make([][]float64, len(queues))
	for range runs {
		for i, q := range queues {
			cmd := q.command("true")
			start := time.Now()
			if err := cmd.Run(); err != nil {
				return nil, fmt.Errorf("%s: %w", cmd, err)
			}
			times[i] = append(times[i], milliseconds(time.Since(start)))
		}
	}
	added := make([]float64, len(queues)-1)
	for i := range added {
		added[i] = median(times[i]) - median(times[len(added)])
	}
	return added, nil
}

// handover returns the median milliseconds from one attached job's end to the next one's start.
func (q *queue) handover(n int) (float64, error) {
	return timeHandover(func(job []string) error {
		l, err := q.fill(n, job...)
		if err != nil {
			return err
		}
		return l.drain()
	})
}

type lineCost struct{ handoverMS, cpuPercent, privateMiB, drainMS float64 }

func medianCost(costs []lineCost) lineCost {
	var handover, cpu, private, drain []float64
	for _, c := range costs {
		handover = append(handover, c.handoverMS)
		cpu = append(cpu, c.cpuPercent)
		private = append(private, c.privateMiB)
		drain = append(drain, c.drainMS)
	}
	return lineCost{median(handover), median(cpu), median(private), median(drain)}
}

// crowd puts n jobs in line, watches them for the idle time, and lets them run.
func (q *queue) crowd(n int, idle time.Duration) (c lineCost, err error) {
	l, err := q.fill(n, "true")
	if err != nil {
		return c, err
	}
	time.Sleep(idle / 10)
	before := cpuTime(l.waiters())
	start := time.Now()
	time.Sleep(idle)
	elapsed := time.Since(start)
	c.cpuPercent = 100 * float64(cpuTime(l.waiters())-before) / float64(elapsed)
	for _, pid := range l.waiters() {
		c.privateMiB = max(c.privateMiB, memoryMiB(pid, "Private_"))
	}

	start = time.Now()
	err = l.drain()
	c.drainMS = milliseconds(time.Since(start)) / float64(n)
	return c, err
}
