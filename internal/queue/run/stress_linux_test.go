package run

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/testenv"
)

func scaled(short, long int) int {
	if testenv.Long() {
		return long
	}
	return short
}

// training notes its start, and then runs a hog on each of its GPUs.
const training = `name=$1; shift; echo $name >>starts
for gpu in $(echo $CUDA_VISIBLE_DEVICES | tr , ' '); do CUDA_VISIBLE_DEVICES=$gpu hog "$@" & hogs="$hogs $!"; done
for hog in $hogs; do wait $hog || exit 1; done`

// A trainer is a job that loads for a while before it allocates.
type trainer struct {
	name        string
	gib, gpus   int
	work, delay float64
}

// command leaves room in the claim for the context.
func (j trainer) command() string {
	return fmt.Sprintf("sh training %s %dMiB %.3f %.3f", j.name, j.gib<<10-400, j.work, j.delay)
}

// trainers returns a machine of three users and its jobs, with a large one in the middle.
func trainers(t *testing.T) (*machine, []trainer) {
	m := newMachine(t, "24GiB,24GiB,24GiB", true)
	for name, text := range map[string]string{"training": training, "starts": ""} {
		check(t, os.WriteFile(m.path(name), []byte(text), 0o666))
		check(t, os.Chmod(m.path(name), 0o666))
	}
	rng := rand.New(rand.NewPCG(1, 2))
	jobs := make([]trainer, scaled(24, 200))
	for i := range jobs {
		jobs[i] = trainer{fmt.Sprint(i), 2 + rng.IntN(14), []int{1, 1, 1, 2, 2, 3}[rng.IntN(6)], 0.02 + 0.1*rng.Float64(), 0.1 * rng.Float64()}
	}
	jobs[len(jobs)/2] = trainer{"large", 22, 3, 0.05, 0.05}
	return m, jobs
}

func TestASweepByThreeUsers(t *testing.T) {
	t.Parallel()
	m, jobs := trainers(t)
	var shells []*shell
	for i, j := range jobs {
		shells = append(shells, m.as(&labUsers[i%3], "berth run --mem %dGiB --gpus %d -- %s", j.gib, j.gpus, j.command()))
	}
	for _, s := range shells {
		if s.exits(0); strings.Contains(s.stderr(), "warning") {
			t.Error(s.stderr())
		}
	}
	starts, err := os.ReadFile(m.path("starts"))
	check(t, err)
	if n := len(strings.Fields(string(starts))); n != len(jobs) {
		t.Errorf("%d of %d jobs ran", n, len(jobs))
	}
}

func TestTheSameSweepFailsOnTheFreestGPU(t *testing.T) {
	t.Parallel()
	m, jobs := trainers(t)
	var shells []*shell
	for i, j := range jobs {
		gpus := m.gpus()
		slices.SortStableFunc(gpus, func(a, b gpu) int { return cmp.Compare(a.Used, b.Used) })
		var uuids []string
		for _, d := range gpus[:j.gpus] {
			uuids = append(uuids, d.UUID)
		}
		if !testenv.Long() {
			j.work = 1e6 // so that they overlap however slowly they start
		}
		shells = append(shells, m.as(&labUsers[i%3], "CUDA_VISIBLE_DEVICES=%s %s", strings.Join(uuids, ","), j.command()))
	}
	failures := func() (n int) {
		for _, s := range shells {
			if strings.Contains(s.stderr(), "out of memory") {
				n++
			}
		}
		return n
	}
	testenv.Eventually(t, "a job to run out of memory", func() bool { return failures() > 0 })
	if testenv.Long() {
		for _, s := range shells {
			s.status()
		}
		t.Logf("%d of %d jobs ran out of memory", failures(), len(jobs))
	}
}

func TestASweepInHostMemory(t *testing.T) {
	t.Parallel()
	m, n := newMachine(t, "", true), scaled(18, 200)
	// The wrappers live in the cgroup too, and the headroom is for their growth.
	limit, headroom := 256+8*n, 32+3*n
	kills := m.limit(limit)
	gate := m.hold("gate", fmt.Sprintf("--mem %dMiB", limit-48)).says("started")
	rng := rand.New(rand.NewPCG(3, 4))
	var shells []*shell
	total := 0
	for i := range n {
		mib := 24 + rng.IntN(72)
		if i == n/2 {
			mib = 160
		}
		total += mib
		// dd holds its buffer until the pipe is read.
		shells = append(shells, m.as(&labUsers[i%3], `berth run --mem %dMiB --headroom %f -- sh -c 'sleep %.3f; dd if=/dev/zero bs=%dM count=1 2>/dev/null | (sleep 0.1; wc -c)'`,
			mib, float64(headroom)/float64(limit), 0.05*rng.Float64(), mib-8))
	}
	for _, s := range shells {
		s.says("waiting")
	}
	gate.send().exits(0)
	for _, s := range shells {
		s.exits(0)
	}
	t.Logf("%d jobs claimed %d MiB in a cgroup of %d", n, total, limit)
	if kills() > 0 {
		t.Errorf("the kernel killed %d processes", kills())
	}
}

// An actor is a wrapper and its job, of which either may be stopped or dead.
type actor struct {
	*shell
	name   string
	job    int // 0 until it is seen
	killed map[int]bool
}

func (a *actor) lives(pid int) bool { return pid != 0 && !a.killed[pid] && alive(pid) }

// torment kills and stops wrappers, jobs and waiters, of which two fit at once.
// A job ends only when it is killed, so any over-commit stays to be seen.
func torment(t *testing.T, m *machine, line string, signals []syscall.Signal) {
	const fit, crowd = 2, 5
	rng := rand.New(rand.NewPCG(5, 6))
	var actors []*actor
	look := func() (running int) {
		members := sessions()
		for _, a := range actors {
			for _, pid := range members[a.pid] {
				if pid != a.pid && a.job == 0 {
					a.job = pid
				}
			}
			if a.lives(a.job) {
				running++
			}
			if strings.Contains(a.stderr(), "hog: ") || strings.Contains(a.stderr(), "exit 1 ") {
				t.Fatalf("a job failed: %s", a.stderr())
			}
		}
		if running > fit {
			t.Fatalf("%d jobs run where %d fit", running, fit)
		}
		return running
	}
	// settled: every claim has a process, and nobody who is awake waits for room that is there.
	settled := func() bool {
		look()
		held := 0
		for _, j := range m.jobs() {
			if j.State != ledger.Running {
				continue
			}
			if held++; !slices.ContainsFunc(actors, func(a *actor) bool { return a.name == j.Name && (a.lives(a.pid) || a.lives(a.job)) }) {
				return false
			}
			// A wrapper that was killed at the fork never named its job, whose
			// memory then counts on top of its claim. That wastes the other place.
			if j.Child.PID == 0 && !alive(j.Owner.PID) {
				held++
			}
		}
		return held >= fit || !slices.ContainsFunc(actors, func(a *actor) bool {
			info, _ := proc.Stat(a.pid)
			return a.job == 0 && a.lives(a.pid) && !info.Stopped
		})
	}
	defer func() {
		if t.Failed() {
			t.Logf("the ledger has %+v", m.jobs())
			for _, a := range actors {
				t.Logf("%s: wrapper %d (alive: %v), job %d (alive: %v)\n%s", a.name, a.pid, alive(a.pid), a.job, alive(a.job), a.stderr())
			}
		}
	}()
	for round := range scaled(30, 1000) {
		actors = slices.DeleteFunc(actors, func(a *actor) bool { return !alive(a.pid) && !slices.ContainsFunc(sessions()[a.pid], alive) })
		for len(actors) < crowd {
			name := fmt.Sprint("job", m.made)
			actors = append(actors, &actor{shell: m.sh("exec berth run --name %s %s", name, line), name: name, killed: map[int]bool{}})
		}
		for range 1 + rng.IntN(3) {
			time.Sleep(time.Duration(rng.IntN(8000)) * time.Microsecond) // the random moment
			look()
			a, sig := actors[rng.IntN(len(actors))], signals[rng.IntN(len(signals))]
			victim := a.pid
			if a.lives(a.job) && (rng.IntN(2) == 0 || !a.lives(a.pid)) {
				victim = a.job
			}
			if a.lives(victim) {
				check(t, syscall.Kill(victim, sig))
				a.killed[victim] = sig == syscall.SIGKILL
			}
		}
		testenv.Eventually(t, fmt.Sprint("the queue to settle in round ", round), settled)
	}
}

func TestKillsAndStopsInHostMemory(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	m.limit(1024)
	torment(t, m, "--mem 360MiB -- cat", []syscall.Signal{syscall.SIGKILL, syscall.SIGKILL, syscall.SIGSTOP, syscall.SIGCONT})
}

// A process that is stopped inside cudasim would stall all others, so here they are only killed.
func TestKillsOnAGPU(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.sh("berth run --mem 1GiB -- true").exits(0) // so that no wrapper has a child that asks CUDA
	torment(t, m, "--mem 10GiB -- hog 9GiB "+forever+" 0.01", []syscall.Signal{syscall.SIGKILL})
}
