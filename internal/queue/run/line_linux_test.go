package run

// The line with real processes: against its simulator, in its accounts, and beside the last release.

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/monitor"
	"github.com/berth/berth/internal/queue/policy/simulate"
	"github.com/berth/berth/internal/testenv"
)

// shortWorkload has a sweep, a wide job, and short jobs that pass both. No decision in it
// is close, so the order holds however slowly the real jobs start.
const shortWorkload = `id,submit_s,user,command,gpus,mem_mib,run_s,time_s
a1,0,0,sweep,1,20000,10.1,
a2,1,0,sweep,1,20000,23.2,
a3,2,0,sweep,1,20000,40.3,
a4,3,0,sweep,1,20000,20.4,
a5,4,0,sweep,1,20000,6.5,
b1,5,1,wide,2,20000,4.6,
c1,6,2,long,1,20000,11.7,360000
c2,7,2,quick,1,10000,5.8,600
c3,8,2,tiny,1,2000,3.9,600
b2,9,1,eval,1,10000,4.05,600
`

// The test submits each job, and ends it, in the order of the simulated times. After every
// such event, the jobs that have started must be the simulator's.
func TestRealJobsStartInTheSimulatorsOrder(t *testing.T) {
	m := newMachine(t, "24GiB,24GiB,24GiB", true)
	jobs, err := simulate.ReadWorkload(strings.NewReader(shortWorkload))
	check(t, err)
	starts, err := simulate.Play(simulate.Machine{GPUs: 3, Bytes: 24192 << 20}, jobs)
	check(t, err)
	if slices.IsSortedFunc(starts, func(a, b simulate.Start) int { return cmp.Compare(a.At, b.At) }) {
		t.Fatal("the workload starts in order of arrival, so it shows nothing")
	}

	shells := make([]*shell, len(jobs))
	events := map[time.Duration]func(){}
	for i, j := range jobs {
		check(t, os.WriteFile(m.path(j.Command), []byte("hog 1GiB "+forever+" & read line; kill $!; wait"), 0o644))
		flags := fmt.Sprintf("--name %s --gpus %d --mem %d", j.ID, j.GPUs, j.Bytes)
		if j.Limit > 0 {
			flags += fmt.Sprint(" --time ", j.Limit)
		}
		events[j.Submit] = func() {
			shells[i] = m.as(&labUsers[j.User[0]-'0'], "exec berth run %s -- sh %s", flags, j.Command).says("berth: ")
		}
		events[starts[i].At+j.Run] = func() { shells[i].send().exits(0) }
	}
	if len(events) != 2*len(jobs) {
		t.Fatalf("two events coincide; change the workload's times. It starts at %v", starts)
	}
	for _, now := range slices.Sorted(maps.Keys(events)) {
		events[now]()
		var want []string
		for i, j := range jobs {
			if starts[i].At <= now && now < starts[i].At+j.Run {
				want = append(want, j.ID)
			}
		}
		m.awaitRunning(want)
	}
}

// awaitRunning waits until just the named jobs run, and fails if any other does.
func (m *machine) awaitRunning(names []string) {
	m.t.Helper()
	testenv.Eventually(m.t, fmt.Sprint(names, " to run"), func() bool {
		running := 0
		for _, j := range m.jobs() {
			if j.State != ledger.Running || j.PID == 0 {
				continue
			}
			if !slices.Contains(names, j.Name) {
				m.t.Fatalf("%s runs; want only %v", j.Name, names)
			}
			running++
		}
		return running == len(names)
	})
}

func TestUsageIsByUserAndClaimedBesideUsed(t *testing.T) {
	m := newMachine(t, "24GiB", true)
	m.as(&labUsers[0], "berth run --mem 16GiB -- hog 7792MiB 1").exits(0)
	m.as(&labUsers[1], "berth run --mem 1GiB -- true").exits(0)
	var usage monitor.Usage
	check(t, json.Unmarshal([]byte(m.as(&labUsers[2], "berth usage --json").exits(0).stdout()), &usage))
	if len(usage.Users) != 2 {
		t.Fatalf("the usage is %+v", usage)
	}
	const leastClaimed = 16.0 / 24 / 3600
	u := usage.Users[0]
	if u.User != fmt.Sprint(labUsers[0].uid) || u.Jobs != 1 || u.Claimed < leastClaimed || u.Used <= 0 || u.Used > 0.51*u.Claimed {
		t.Errorf("a job that filled half of its claim for a second gives %+v", u)
	}
}

// mixVersions installs the commands "released" and "current". It makes "berth run --name N"
// the release's where N ends in an odd digit.
func (m *machine) mixVersions() {
	const choose = `#!/bin/sh
case $3 in *[13579]) exec released "$@" ;; esac
exec current "$@"`
	check(m.t, copyProgram(testenv.Released(m.t), m.path("bin/released")))
	check(m.t, os.Rename(m.path("bin/berth"), m.path("bin/current")))
	check(m.t, os.WriteFile(m.path("choose"), []byte(choose), 0o644))
	check(m.t, copyProgram(m.path("choose"), m.path("bin/berth")))
}

func TestVersionsHonourEachOthersClaims(t *testing.T) {
	for _, versions := range [][2]string{{"released", "current"}, {"current", "released"}} {
		m := newMachine(t, "24GiB")
		m.mixVersions()
		hold := func(version, name string) *shell {
			return m.sh("exec %s run --name %s --mem 20GiB -- sh -c 'read line'", version, name)
		}
		holder := hold(versions[0], "holder").says("started")
		m.sh("%s run --no-wait --mem 20GiB -- true", versions[1]).exits(124)
		m.sh("%s run --no-wait -- true", versions[1]).exits(124)
		first := hold(versions[1], "first").says("waiting")
		second := hold(versions[0], "second").says("waiting")
		holder.send().exits(0)
		m.awaitRunning([]string{"first"})
		first.send().exits(0)
		second.says("started").send().exits(0)
	}
}

func TestASweepByTwoVersions(t *testing.T) {
	m, jobs := trainers(t)
	m.mixVersions()
	var shells []*shell
	for i, j := range jobs {
		shells = append(shells, m.as(&labUsers[i%3], "berth run --name %s --mem %dGiB --gpus %d -- %s", j.name, j.gib, j.gpus, j.command()))
	}
	for _, s := range shells {
		s.exits(0) // a hog that finds its room taken fails
	}
}

func TestKillsOnAGPUWithTwoVersions(t *testing.T) {
	m := newMachine(t, "24GiB")
	m.mixVersions()
	for _, version := range []string{"released", "current"} {
		m.sh("%s run --mem 1GiB -- true", version).exits(0) // so that no wrapper has a child that asks CUDA
	}
	torment(t, m, "--mem 10GiB -- hog 9GiB "+forever+" 0.01", []syscall.Signal{syscall.SIGKILL})
}

func TestKillsAndStopsWithTwoVersions(t *testing.T) {
	m := newMachine(t, "")
	m.mixVersions()
	m.limit(1024)
	torment(t, m, "--mem 360MiB -- cat", []syscall.Signal{syscall.SIGKILL, syscall.SIGKILL, syscall.SIGSTOP, syscall.SIGCONT})
}
