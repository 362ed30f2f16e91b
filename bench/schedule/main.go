// Command schedule plays workloads through the queue's policy in simulated time, on one
// machine of 8 GPUs. The scripts play and run, beside this file, start it.
//
// A workload is CSV with the columns id, submit_s, user, command, gpus, mem_mib, run_s and
// time_s. Of those, mem_mib is the claim on each GPU, and time_s is the declared limit or
// empty. A schedule has id, start_s and gpus, which are numbers from 0 with spaces between.
package main

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/berth/berth/internal/queue/policy/simulate"
)

var machine = simulate.Machine{GPUs: 8, Bytes: 80_000 << 20}

var errUsage = errors.New("usage: play WORKLOAD.csv, or run [--small] [WORKLOAD.csv...]")

func main() {
	if err := dispatch(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "schedule:", err)
		os.Exit(1)
	}
}

func dispatch(args []string) error {
	switch {
	case len(args) == 2 && args[0] == "play":
		return play(args[1])
	case len(args) == 1 && args[0] == "compare":
		return compareSynthetic(10)
	case len(args) == 2 && args[0] == "compare" && args[1] == "--small":
		return compareSynthetic(1)
	case len(args) > 1 && args[0] == "compare":
		return compareFiles(args[1:])
	}
	return errUsage
}

func read(path string) ([]simulate.Job, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	jobs, err := simulate.ReadWorkload(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return jobs, nil
}

func play(path string) error {
	jobs, err := read(path)
	if err != nil {
		return err
	}
	starts, err := simulate.Play(machine, jobs)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return simulate.WriteSchedule(os.Stdout, jobs, starts)
}

func compareFiles(paths []string) error {
	var workloads [][]simulate.Job
	for _, path := range paths {
		if path == "--small" {
			continue
		}
		jobs, err := read(path)
		if err != nil {
			return err
		}
		workloads = append(workloads, jobs)
	}
	return compare(fmt.Sprintf("%d files", len(workloads)), workloads)
}

func compareSynthetic(seeds int) error {
	for _, kind := range kinds {
		var workloads [][]simulate.Job
		for seed := range seeds {
			workloads = append(workloads, kind.generate(uint64(seed)))
		}
		if err := compare("synthetic "+kind.name, workloads); err != nil {
			return err
		}
	}
	return nil
}

// compare prints the waits of workloads. They differ a lot, so a ratio is one of sums.
func compare(name string, workloads [][]simulate.Job) error {
	var ours, theirs simulate.Waits
	var slowest time.Duration
	for _, jobs := range workloads {
		began := time.Now()
		starts, err := simulate.Play(machine, jobs)
		if err != nil {
			return err
		}
		slowest = max(slowest, time.Since(began))
		ours.Add(simulate.Score(jobs, starts))
		theirs.Add(simulate.Score(jobs, simulate.FirstFit(machine, jobs)))
	}
	fmt.Printf("%s (the slowest to play took %.2f s)\n", name, slowest.Seconds())
	fmt.Printf("  %-18s %9s %13s %6s\n", "wait in minutes", "berth", "task-spooler", "ratio")
	row := func(label string, ours, theirs float64) {
		if theirs > 0 {
			n := float64(len(workloads))
			fmt.Printf("  %-18s %9.1f %13.1f %6.3f\n", label, ours/n, theirs/n, ours/theirs)
		}
	}
	row("mean", ours.Mean, theirs.Mean)
	row("longest", ours.Longest, theirs.Longest)
	row("wide jobs' mean", ours.Wide, theirs.Wide)
	row("other users' mean", ours.Others, theirs.Others)
	return nil
}
