package ledger

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/testenv"
)

// TestMain lets the test binary stand in for another process of the machine.
func TestMain(m *testing.M) {
	role := os.Getenv("LEDGER_TEST_ROLE")
	if role == "" {
		os.Exit(m.Run())
	}
	go func() {
		_, _ = os.Stdin.Read(make([]byte, 1))
		os.Exit(0) // the test has gone
	}()
	l, devices := New(os.Args[1], nil), gpus(24*GiB, 24*GiB)
	if role == "one" {
		lease, err := l.Acquire(context.Background(), Request{Devices: devices[:1], Bytes: 20 * GiB})
		if err == nil && len(os.Args) > 2 {
			child, _ := strconv.Atoi(os.Args[2])
			err = lease.SetChild(child)
		}
		fmt.Println(err)
		select {}
	}
	l.skipSecondScan = role == "reckless"
	seed, _ := strconv.ParseUint(os.Args[2], 10, 64)
	race(l, devices, rand.New(rand.NewPCG(seed, 0)))
}

// race takes leases for ever, stalling at random. It prints what it holds after
// each grant and before each release.
func race(l *Ledger, devices []Device, rng *rand.Rand) {
	l.stall = func() { time.Sleep(time.Duration(rng.IntN(2) * rng.IntN(2_000_000))) }
	for {
		r := Request{Devices: devices, Count: 1 + rng.IntN(2), Bytes: int64(6+rng.IntN(15)) * GiB, Whole: rng.IntN(8) == 0}
		lease, err := l.acquire(context.Background(), r, rng.IntN(3) == 0)
		if errors.Is(err, ErrBusy) {
			continue
		} else if err != nil {
			fmt.Println("failed:", err)
			os.Exit(1)
		}
		var held [2]int64
		for _, d := range lease.Devices() {
			if i := d.Name[len("cuda:")] - '0'; r.Whole {
				held[i] = 24 * GiB
			} else {
				held[i] = r.Bytes
			}
		}
		fmt.Println(os.Getpid(), held[0], held[1])
		l.stall()
		fmt.Println(os.Getpid(), 0, 0)
		lease.Release()
	}
}

func spawn(t *testing.T, out *os.File, role string, args ...string) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	check(t, err)
	cmd := exec.Command(self, args...)
	cmd.Env = append(os.Environ(), "LEDGER_TEST_ROLE="+role, "GORACE=halt_on_error=1")
	if cmd.Stderr = os.Stderr; out != nil {
		cmd.Stdout = out
	}
	_, err = cmd.StdinPipe()
	check(t, err)
	check(t, cmd.Start())
	t.Cleanup(func() { kill(cmd) })
	return cmd
}

func kill(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

// runRace has six processes race while they are stopped and killed at random. One
// pipe puts their reports in order, so the sums are exact.
func runRace(t *testing.T, role string, rounds int) (grants, overcommits int64) {
	l := newLedger(t)
	r, w, err := os.Pipe()
	check(t, err)
	var granted, over atomic.Int64
	var reader sync.WaitGroup
	reader.Go(func() {
		defer r.Close()
		held, dead := map[int][2]int64{}, map[int]bool{}
		for lines := bufio.NewScanner(r); lines.Scan(); {
			var pid int
			var h, sum [2]int64
			if _, err := fmt.Sscan(lines.Text(), &pid, &h[0], &h[1]); err != nil {
				t.Errorf("a racer said %q", lines.Text())
			}
			if h[0] < 0 {
				dead[pid], h = h[1] < 0, [2]int64{}
				delete(held, pid)
			}
			if dead[pid] {
				continue
			}
			if held[pid] = h; h == [2]int64{} {
				continue
			}
			for _, h := range held {
				sum[0], sum[1] = sum[0]+h[0], sum[1]+h[1]
			}
			if granted.Add(1); max(sum[0], sum[1]) > 24*GiB {
				over.Add(1)
			}
		}
	})
	rng := rand.New(rand.NewPCG(1, 2))
	racers := make([]*exec.Cmd, 6)
	t.Cleanup(reader.Wait)
	defer w.Close()
	for i := range racers {
		racers[i] = spawn(t, w, role, l.path, strconv.Itoa(i))
	}
	for round := range rounds {
		target := granted.Load() + 1 + rng.Int64N(8)
		testenv.Eventually(t, "more grants", func() bool { return granted.Load() >= target })
		i := rng.IntN(len(racers))
		check(t, racers[i].Process.Signal(syscall.SIGSTOP))
		time.Sleep(time.Duration(rng.IntN(5_000_000))) // a stall like any other
		if pid := racers[i].Process.Pid; round%3 > 0 {
			check(t, racers[i].Process.Signal(syscall.SIGCONT))
		} else {
			_, _ = fmt.Fprintln(w, pid, -1, -1) // what it says from here on does not count
			kill(racers[i])
			_, _ = fmt.Fprintln(w, pid, -1, 0) // but its pid may be used again
			racers[i] = spawn(t, w, role, l.path, strconv.Itoa(round+len(racers)))
		}
	}
	grants, overcommits = granted.Load(), over.Load()
	for _, racer := range racers {
		_, _ = fmt.Fprintln(w, racer.Process.Pid, -1, -1)
		kill(racer)
	}
	t.Logf("%d rounds, %d grants, %d over-commits", rounds, grants, overcommits)
	return grants, overcommits
}

func TestRacersNeverOvercommit(t *testing.T) {
	rounds := 30
	if testenv.Long() {
		rounds = 1000
	}
	if grants, over := runRace(t, "careful", rounds); over > 0 {
		t.Errorf("%d of %d grants over-committed a device", over, grants)
	}
}

func TestRaceCatchesAMissingSecondScan(t *testing.T) {
	if !testenv.Long() {
		t.Skip("it rests on chance; TestSecondScan forces the same race")
	}
	if _, over := runRace(t, "reckless", 300); over == 0 {
		t.Error("the race passes without the second scan, so it proves nothing")
	}
}

// A rival takes the room at each step of a claim in turn.
func TestSecondScan(t *testing.T) {
	for _, skip := range []bool{false, true} {
		both := 0
		for step := range 8 {
			l, r := newLedger(t), Request{Devices: gpus(24 * GiB), Bytes: 20 * GiB}
			rival, calls := New(l.path, nil), 0
			var theirs *Lease
			l.skipSecondScan = skip
			l.stall = func() {
				if calls++; calls == step+1 {
					theirs, _ = rival.TryAcquire(r)
				}
			}
			mine, _ := l.TryAcquire(r)
			if mine == nil && theirs == nil {
				t.Errorf("step %d: neither got the room", step)
			}
			if mine != nil && theirs != nil {
				both++
			}
			for _, lease := range []*Lease{mine, theirs} {
				if lease != nil {
					lease.Release()
				}
			}
		}
		if (both > 0) != skip {
			t.Errorf("with skipSecondScan=%v, both got the room %d times", skip, both)
		}
	}
}

func TestSecondScanInsideAJob(t *testing.T) {
	for step := range 8 {
		l, r := newLedger(t), Request{Devices: gpus(24 * GiB), Whole: true}
		r.Parent = take(t, l, r).ID()
		rival, calls := New(l.path, nil), 0
		var theirs *Lease
		l.stall = func() {
			if calls++; calls == step+1 {
				theirs, _ = rival.TryAcquire(r)
			}
		}
		mine, _ := l.TryAcquire(r)
		if (mine == nil) == (theirs == nil) {
			t.Fatalf("step %d: the leases are %v and %v; want just one", step, mine, theirs)
		}
		cmp.Or(mine, theirs).Release()
	}
}

func TestSimultaneousStarts(t *testing.T) {
	l, devices := newLedger(t), gpus(24*GiB, 24*GiB)
	ctx, cancel := context.WithCancel(t.Context())
	var jobs sync.WaitGroup
	defer jobs.Wait()
	defer cancel()
	var running atomic.Int64
	for range 16 {
		jobs.Go(func() {
			if lease, err := l.Acquire(ctx, Request{Devices: devices, Bytes: 10 * GiB}); err == nil {
				if n := running.Add(1); n > 4 {
					t.Errorf("%d jobs of 10 GiB run on two cards of 24", n)
				}
				<-ctx.Done()
				running.Add(-1)
				lease.Release()
			}
		})
	}
	testenv.Eventually(t, "4 to run and 12 to wait", func() bool {
		return running.Load() == 4 && count(t, l, Running) == 4 && count(t, l, Waiting) == 12
	})
}

func count(t *testing.T, l *Ledger, state State) (n int) {
	jobs, err := l.Jobs()
	check(t, err)
	for _, j := range jobs {
		if j.State == state {
			n++
		}
	}
	return n
}

// With polling off, a lost ring would hang the line.
func TestRingsAloneDrainTheLineInOrder(t *testing.T) {
	l, r := newLedger(t), Request{Devices: gpus(24 * GiB), Bytes: 20 * GiB}
	l.minSleep = time.Hour
	l.staleAfter = time.Hour
	n := 2*folderSize + 5
	if testenv.Long() {
		n = 2000
	}
	first := take(t, l, r)
	var line []<-chan outcome
	var cancels []context.CancelFunc
	for range n {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		line, cancels = append(line, enqueue(ctx, t, l, r)), append(cancels, cancel)
	}
	if jobs := survey(t, l, r.Devices).Jobs; jobs[n].Status.Place != n {
		t.Errorf("the last of %d is %s", n, jobs[n].Status)
	}
	first.Release()
	for i, done := range line {
		if i%7 == 3 && i+1 < n {
			continue
		}
		o := await(t, done)
		check(t, o.err)
		if next := i + 1; next%7 == 3 && next+1 < n {
			cancels[next]()
			if err := await(t, line[next]).err; !errors.Is(err, context.Canceled) || !errors.Is(err, ErrBusy) {
				t.Fatalf("a cancelled wait gave %v", err)
			}
		}
		o.lease.Release()
	}
	if left := files(t, l); len(left) > 0 {
		t.Errorf("left behind: %q", left)
	}
}

// another starts a process that asks for 20 GiB of the first card and keeps it.
func another(t *testing.T, l *Ledger, state State, args ...string) *exec.Cmd {
	t.Helper()
	r, w, err := os.Pipe()
	check(t, err)
	t.Cleanup(func() { _ = r.Close() })
	before := count(t, l, Waiting)
	cmd := spawn(t, w, "one", append([]string{l.path}, args...)...)
	check(t, w.Close())
	if state == Waiting {
		testenv.Eventually(t, "it to wait", func() bool { return count(t, l, Waiting) > before })
	} else if line, _ := bufio.NewReader(r).ReadString('\n'); line != "<nil>\n" {
		t.Fatalf("the other process said %q", line)
	}
	return cmd
}

func suspend(t *testing.T, cmd *exec.Cmd) {
	t.Helper()
	check(t, cmd.Process.Signal(syscall.SIGSTOP))
	testenv.Eventually(t, "it to stop", func() bool {
		info, _ := proc.Stat(cmd.Process.Pid)
		return info.Stopped
	})
}

func TestStoppedHolderKeepsItsClaimAndDeadOneLosesIt(t *testing.T) {
	l, r := newLedger(t), Request{Devices: gpus(24 * GiB), Bytes: 20 * GiB}
	holder := another(t, l, Running)
	suspend(t, holder)
	l.now = func() time.Time { return time.Now().Add(24 * time.Hour) }
	wantAvailable(t, l, r.Devices, 4*GiB)
	done := enqueue(t.Context(), t, l, r)
	kill(holder)
	o := await(t, done)
	check(t, o.err)
	o.lease.Release()
	if left := files(t, l); len(left) > 0 {
		t.Errorf("left behind: %q", left)
	}
}

func TestStoppedAndDeadWaitersArePassed(t *testing.T) {
	l, r := newLedger(t), Request{Devices: gpus(24 * GiB), Bytes: 20 * GiB}
	first := take(t, l, r)
	stopped, dead := another(t, l, Waiting), another(t, l, Waiting)
	done := enqueue(t.Context(), t, l, r)
	suspend(t, stopped)
	kill(dead)
	first.Release()
	o := await(t, done)
	check(t, o.err)
	o.lease.Release()
	check(t, stopped.Process.Signal(syscall.SIGCONT))
	testenv.Eventually(t, "the resumed waiter to start", func() bool { return count(t, l, Running) == 1 })
}

func TestRecordedChildKeepsTheClaimOfADeadWrapper(t *testing.T) {
	l, devices := newLedger(t), gpus(24*GiB)
	child, stop := idle(t) // it has no descriptor
	kill(another(t, l, Running, strconv.Itoa(child)))
	wantAvailable(t, l, devices, 4*GiB)
	stop()
	wantAvailable(t, l, devices, 24*GiB)
}

func TestInheritedDescriptor(t *testing.T) {
	l, r := newLedger(t), Request{Devices: gpus(24 * GiB), Bytes: 20 * GiB}
	inherit := func(lease *Lease) (stop func()) {
		f, err := lease.File()
		check(t, err)
		defer f.Close()
		_, stop = idle(t, f)
		return stop
	}
	lease := take(t, l, r)
	inherit(lease)
	lease.Release()
	wantAvailable(t, l, r.Devices, 24*GiB) // a stray daemon cannot keep it
	if _, err := lease.File(); !errors.Is(err, ErrReleased) {
		t.Errorf("File after Release gave %v", err)
	}

	lease = take(t, l, r)
	stop := inherit(lease)
	lease.Forget() // as if the wrapper had died
	wantAvailable(t, l, r.Devices, 4*GiB)
	stop()
	wantAvailable(t, l, r.Devices, 24*GiB)
}
