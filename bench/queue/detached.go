package main

// Detached jobs: a command submits them and returns.

import (
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"syscall"
	"time"
)

func (b *bench) compareDetached() error {
	r := newReport("DETACHED JOBS")
	for _, s := range b.spoolers() {
		log.Printf("timing the detached jobs of %s", s.name)
		r.columns = append(r.columns, s.name)
		if err := s.start(); err != nil {
			return err
		}
		if err := errors.Join(b.measure(s, r), s.close()); err != nil {
			return err
		}
	}
	r.print()
	return nil
}

func (b *bench) measure(s *spooler, r *report) error {
	gap, err := timeHandover(func(job []string) error {
		_, _, err := b.play(s, b.handovers, job...)
		return err
	})
	if err != nil {
		return err
	}
	r.add("from one job's end to the next one's start", "%.1f ms", gap)

	drained := b.drained
	switch {
	case s.server != nil:
		drained = min(b.oneByOne, 16) // pueue looks for the next job only a few times a second
	case s.addMany == nil:
		drained = b.oneByOne
	}
	for i, n := range []int{max(1, drained/4), drained} {
		submitting, took, err := b.play(s, n, "true")
		if err != nil {
			return err
		}
		measure := []string{"draining some jobs, for each", "draining four times as many"}[i]
		r.add(measure, "%.1f ms of %d", milliseconds(took)/float64(n), n)
		if i == 1 { // the release starts each job's berth when it is submitted, and today's when its turn comes
			r.add("  with submitting them", "%.1f ms", milliseconds(submitting+took)/float64(n))
		}
	}
	return b.measureCrowd(s, r)
}

// A gate is a job that keeps the slot until it is opened.
type gate struct{ writer *os.File }

// newFIFO makes a pipe through which a job tells that it has started, or is told to end.
func (b *bench) newFIFO() (string, error) {
	dir, err := os.MkdirTemp(b.work, "fifo")
	if err != nil {
		return "", err
	}
	return dir + "/f", syscall.Mkfifo(dir+"/f", 0o600)
}

func (b *bench) closeGate(s *spooler) (g gate, err error) {
	fifo, err := b.newFIFO()
	if err != nil {
		return g, err
	}
	if err := s.submit("cat", fifo); err != nil {
		return g, err
	}
	g.writer, err = os.OpenFile(fifo, os.O_WRONLY, 0) // which returns once the job has started
	return g, err
}

func (g gate) open() { _ = g.writer.Close() }

// play queues n copies of a job behind a gate. It returns how long that took, and how long they then take to run.
func (b *bench) play(s *spooler, n int, job ...string) (submitting, running time.Duration, err error) {
	g, err := b.closeGate(s)
	if err != nil {
		return 0, 0, err
	}
	defer g.open()
	submitting, err = timed(func() error { return s.submitMany(n, job...) })
	if err != nil {
		return 0, 0, err
	}
	running, err = timed(func() error {
		g.open()
		return b.awaitEnd(s)
	})
	return submitting, running, err
}

// awaitEnd returns when the queue has come to a job that is submitted after all others.
func (b *bench) awaitEnd(s *spooler) error {
	if s.addMany != nil { // its line may let a short job go first
		return s.do([]string{s.add[0], "wait", "--all"}, "")
	}
	last, err := b.closeGate(s)
	if err == nil {
		last.open()
	}
	return err
}

func (b *bench) measureCrowd(s *spooler, r *report) error {
	g, err := b.closeGate(s)
	if err != nil {
		return err
	}
	defer g.open()
	home := s.env[1]
	running := slices.DeleteFunc(processesWith(home), isServer) // the gate's
	n := b.oneByOne
	if s.addMany != nil {
		n = b.sweep
	}
	took, err := timed(func() error { return s.submitMany(n, "true") })
	if err != nil {
		return err
	}
	r.add("jobs submitted", "%d", n)
	r.add("  in", "%.2f s", took.Seconds())
	r.add("  for each", "%.3f ms", milliseconds(took)/float64(n))

	time.Sleep(b.idle / 5)
	waiting := slices.DeleteFunc(processesWith(home), func(pid int) bool { return slices.Contains(running, pid) })
	before := cpuTime(waiting)
	idle, _ := timed(func() error {
		time.Sleep(b.idle)
		return nil
	})
	var memory float64
	measure := "Rss:"
	if len(waiting) > 1 {
		measure = "Pss:" // so that the pages which they share count once
	}
	for _, pid := range waiting {
		memory += memoryMiB(pid, measure)
	}
	r.add("  waiting in processes", "%d", len(waiting))
	r.add("  with memory", "%.1f MiB", memory)
	r.add("  and of one core", "%.2f %%", 100*float64(cpuTime(waiting)-before)/float64(idle))

	for _, step := range []struct {
		measure string
		args    []string
	}{{"listing them", s.list}, {"submitting one more", slices.Concat(s.add, []string{"true"})}} {
		took, err := timed(func() error { return s.do(step.args, "") })
		if err != nil {
			return err
		}
		r.add(step.measure, "%.0f ms", milliseconds(took))
	}
	if s.addMany != nil {
		return s.do(s.stop, "")
	}
	if s.server != nil {
		return s.do([]string{"pueue", "reset", "--force"}, "")
	}
	g.open()
	return b.awaitEnd(s)
}

// isServer reports whether a process is one of pueue's or task-spooler's own.
func isServer(pid int) bool {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
	return string(name) == "pueued\n" || string(name) == "tsp\n"
}
