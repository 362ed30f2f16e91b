package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func median(xs []float64) float64 {
	slices.Sort(xs)
	return xs[len(xs)/2]
}

// timed returns how long work took.
func timed(work func() error) (time.Duration, error) {
	start := time.Now()
	err := work()
	return time.Since(start), err
}

// timeHandover has run play copies of a job one after another. It returns the median milliseconds
// from the last act of one to the first of the next, which includes starting sh and date.
func timeHandover(run func(job []string) error) (float64, error) {
	stamps, err := os.CreateTemp("", "berth-stamps-")
	if err != nil {
		return 0, err
	}
	defer os.Remove(stamps.Name())
	defer stamps.Close()
	if err := run([]string{"sh", "-c", "exec >>" + stamps.Name() + "; date +%s%N; sleep 0.13; exec date +%s%N"}); err != nil {
		return 0, err
	}
	data, err := os.ReadFile(stamps.Name())
	if err != nil {
		return 0, err
	}
	var gaps []float64
	for f := strings.Fields(string(data))[1:]; len(f) >= 2; f = f[2:] {
		end, err1 := strconv.ParseInt(f[0], 10, 64)
		start, err2 := strconv.ParseInt(f[1], 10, 64)
		if err := errors.Join(err1, err2); err != nil {
			return 0, err
		}
		gaps = append(gaps, milliseconds(time.Duration(start-end)))
	}
	return median(gaps), nil
}

// cpuTime is what some processes have used so far.
func cpuTime(pids []int) (total time.Duration) {
	for _, pid := range pids {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
		for _, path := range threads {
			var ns int64
			data, _ := os.ReadFile(path)
			_, _ = fmt.Sscan(string(data), &ns) // a thread that has ended counts as 0
			total += time.Duration(ns)
		}
	}
	return total
}

// memoryMiB adds up the lines of a process's smaps_rollup that begin with prefix.
func memoryMiB(pid int, prefix string) (total float64) {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	for row := range strings.Lines(string(data)) {
		var name string
		var kib float64
		if _, err := fmt.Sscan(row, &name, &kib); err == nil && strings.HasPrefix(name, prefix) {
			total += kib / 1024
		}
	}
	return total
}

// processesWith returns the processes that have an entry in their environment.
func processesWith(entry string) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/environ")
	for _, path := range paths {
		env, _ := os.ReadFile(path)
		if slices.Contains(strings.Split(string(env), "\x00"), entry) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}
