package library

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/testenv"
)

// A sharedMachine is two virtual GPUs of 64 MiB and one ledger. Each of its Managers
// stands for a process.
type sharedMachine struct {
	t      *testing.T
	gpu0   *virtual.Device
	config berth.Config
}

func newSharedMachine(t *testing.T) *sharedMachine {
	t.Setenv(ledger.EnvLease, "")
	gpu0 := virtual.New(0, 64<<20)
	return &sharedMachine{t, gpu0, bareConfig(filepath.Join(t.TempDir(), "ledger"), gpu0, virtual.New(1, 64<<20))}
}

func (s *sharedMachine) process() (*berth.Manager, *berth.Handle) {
	m := testenv.Must(berth.New(s.config))
	s.t.Cleanup(func() { is(s.t, m.Close(), nil) })
	return m, testenv.Must(m.Handle(berth.CUDA(0)))
}

// wait returns once m is in line; the result follows on the channel.
func (s *sharedMachine) wait(ctx context.Context, m *berth.Manager, r berth.LeaseRequest) <-chan error {
	waiting := func() (n int) {
		for _, j := range testenv.Must(ledger.New(s.config.LedgerDir, nil).Jobs()) {
			if j.State == ledger.Waiting {
				n++
			}
		}
		return n
	}
	before, done := waiting(), make(chan error, 1)
	var running sync.WaitGroup
	s.t.Cleanup(running.Wait)
	running.Go(func() { done <- second(m.Acquire(ctx, r)) })
	testenv.Eventually(s.t, "the request to be in line", func() bool { return waiting() > before })
	return done
}

func onFirstGPU(n berth.Size) berth.LeaseRequest {
	return berth.LeaseRequest{Bytes: n, Among: []berth.Device{berth.CUDA(0)}}
}

func wantRoom(t *testing.T, h *berth.Handle, want berth.Size) {
	t.Helper()
	if got := testenv.Must(h.Memory()).Available; got != want {
		t.Fatalf("%s is available on %s; want %s", got, h.Device(), want)
	}
}

func TestLeaseIsRespectedAndCountedOnce(t *testing.T) {
	s := newSharedMachine(t)
	server, mine := s.process()
	other, theirs := s.process()
	lease := testenv.Must(server.Acquire(t.Context(), onFirstGPU(40*berth.MiB)))
	if !slices.Equal(lease.Devices(), []berth.Device{berth.CUDA(0)}) || lease.PerDevice() != 40*berth.MiB {
		t.Fatalf("the lease is %s on %v", lease.PerDevice(), lease.Devices())
	}
	wantRoom(t, mine, 64*berth.MiB)
	wantRoom(t, theirs, 24*berth.MiB)

	x := testenv.Must(mine.Empty(berth.Uint8, 30<<20))
	wantRoom(t, theirs, 24*berth.MiB)
	is(t, second(theirs.Empty(berth.Uint8, 26<<20)), berth.ErrOutOfMemory)
	is(t, second(other.TryAcquire(onFirstGPU(26*berth.MiB))), berth.ErrBusy)
	y := testenv.Must(theirs.Empty(berth.Uint8, 24<<20))
	z := testenv.Must(mine.Empty(berth.Uint8, 10<<20)) // the rest of the lease is still there

	is(t, berth.Free(x, y, z), nil)
	is(t, mine.EmptyCache(), nil)
	is(t, theirs.EmptyCache(), nil)
	wantRoom(t, theirs, 24*berth.MiB)
	is(t, lease.Release(), nil)
	is(t, lease.Release(), nil)
	wantRoom(t, theirs, 64*berth.MiB)
}

func TestLeaseIsBeyondWhatIsHeld(t *testing.T) {
	s := newSharedMachine(t)
	m, mine := s.process()
	_, theirs := s.process()
	testenv.Must(mine.Empty(berth.Uint8, 20<<20))
	is(t, mine.EmptyCache(), nil)
	lease := testenv.Must(m.TryAcquire(onFirstGPU(30 * berth.MiB)))
	wantRoom(t, theirs, 14*berth.MiB)
	testenv.Must(mine.Empty(berth.Uint8, 34<<20)) // a lease is no limit
	is(t, mine.EmptyCache(), nil)
	wantRoom(t, theirs, 10*berth.MiB)
	is(t, lease.Release(), nil)
	wantRoom(t, theirs, 10*berth.MiB)
}

func TestAcquireEmptiesItsOwnCache(t *testing.T) {
	m, h := newSharedMachine(t).process()
	is(t, testenv.Must(h.Empty(berth.Uint8, 60<<20)).Free(), nil)
	testenv.Must(m.TryAcquire(onFirstGPU(60 * berth.MiB)))
}

func TestAcquireWaits(t *testing.T) {
	s := newSharedMachine(t)
	first, _ := s.process()
	next, _ := s.process()
	closing, _ := s.process()
	lease := testenv.Must(first.TryAcquire(onFirstGPU(40 * berth.MiB)))
	is(t, second(first.Acquire(t.Context(), onFirstGPU(40*berth.MiB))), berth.ErrBusy) // it holds, so it must not wait

	ctx, cancel := context.WithCancel(t.Context())
	cancelled := s.wait(ctx, next, onFirstGPU(40*berth.MiB))
	cancel()
	err := <-cancelled
	is(t, err, context.Canceled)
	is(t, err, berth.ErrBusy)

	closed := s.wait(t.Context(), closing, onFirstGPU(40*berth.MiB))
	granted := s.wait(t.Context(), next, onFirstGPU(40*berth.MiB))
	is(t, closing.Close(), nil)
	is(t, <-closed, berth.ErrClosed)
	is(t, lease.Release(), nil)
	is(t, <-granted, nil)
}

func TestPlacementAvoidsEarmarks(t *testing.T) {
	s := newSharedMachine(t)
	holder, _ := s.process()
	waiter, _ := s.process()
	m, h := s.process()
	testenv.Must(holder.TryAcquire(onFirstGPU(30 * berth.MiB)))
	s.wait(t.Context(), waiter, onFirstGPU(50*berth.MiB))
	for range 20 {
		x := testenv.Must(testenv.Must(m.Handle(berth.CPU())).Empty(berth.Uint8, 1<<20))
		if d := testenv.Must(m.Place(t.Context(), x, berth.Request{})); d != berth.CUDA(1) {
			t.Fatalf("a tensor was placed on %s, which a waiter has earmarked", d)
		}
	}
	testenv.Must(h.Empty(berth.Uint8, 1<<20)) // a program may still grow where it chooses to
}

// However they interleave, growth never takes what a lease was promised.
func TestGrowthRacesWithLeases(t *testing.T) {
	s := newSharedMachine(t)
	var growers sync.WaitGroup
	defer growers.Wait()
	for range 2 {
		_, h := s.process()
		growers.Go(func() {
			for range 200 {
				if x, err := h.Empty(berth.Uint8, 20<<20); err == nil {
					_, _ = x.Free(), h.EmptyCache()
				}
			}
		})
	}
	m, h := s.process()
	for granted := 0; granted < 20; {
		lease, err := m.TryAcquire(onFirstGPU(40 * berth.MiB))
		if err != nil {
			is(t, err, berth.ErrBusy) // until the growers are done, at the latest
			continue
		}
		granted++
		x, err := h.Empty(berth.Uint8, 40<<20)
		is(t, err, nil)
		is(t, x.Free(), nil)
		is(t, h.EmptyCache(), nil)
		is(t, lease.Release(), nil)
	}
}

func TestBadLeaseRequests(t *testing.T) {
	s := newSharedMachine(t)
	s.config.Headroom = 0.25
	m, _ := s.process()
	is(t, second(m.Acquire(t.Context(), berth.LeaseRequest{Bytes: 49 * berth.MiB})), berth.ErrOutOfMemory)
	is(t, second(m.Acquire(t.Context(), berth.LeaseRequest{Bytes: 1 << 62})), berth.ErrOutOfMemory)
	is(t, second(m.Acquire(t.Context(), berth.LeaseRequest{Bytes: berth.MiB, Count: 3})), berth.ErrOutOfMemory)
	is(t, second(m.TryAcquire(berth.LeaseRequest{Bytes: berth.MiB, Among: []berth.Device{berth.CUDA(2)}})), berth.ErrUnavailable)
	for want, r := range map[string]berth.LeaseRequest{
		"Bytes is 0":  {},
		"Count is -1": {Bytes: berth.MiB, Count: -1},
		"CPU alone":   {Bytes: berth.MiB, Among: []berth.Device{berth.CUDA(0), berth.CPU()}},
		"twice":       {Bytes: berth.MiB, Among: []berth.Device{berth.CUDA(0), berth.CUDA(0)}},
	} {
		if err := second(m.TryAcquire(r)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gave %v; want %q", r, err, want)
		}
	}
	if err := second(newFixture(t).TryAcquire(onFirstGPU(berth.MiB))); err == nil || !strings.Contains(err.Error(), "LedgerDir") {
		t.Errorf("without a ledger, got %v", err)
	}
}

// The ledger here is unusable, so any touch of it would be logged.
func TestOnlyGPUsAndLeasesTouchTheLedger(t *testing.T) {
	s := newSharedMachine(t)
	var log bytes.Buffer
	s.config.Logger = slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))
	is(t, os.WriteFile(s.config.LedgerDir, nil, 0o644), nil)
	m, gpu := s.process()
	cpu := testenv.Must(m.Handle(berth.CPU()))
	x := testenv.Must(cpu.Empty(berth.Uint8, 8<<20))
	testenv.Must(cpu.Memory())
	testenv.Must(m.Send(t.Context(), x, berth.Request{Device: berth.CPU(), Bytes: 9 * berth.MiB}))
	is(t, cpu.EmptyCache(), nil)
	if log.Len() > 0 {
		t.Fatalf("work on the CPU logged %s", &log)
	}

	testenv.Must(m.Place(t.Context(), x, berth.Request{RequireGPU: true}))
	testenv.Must(gpu.Empty(berth.Uint8, 40<<20))
	if n := strings.Count(log.String(), "cannot use the ledger"); n != 1 {
		t.Errorf("%d warnings in %s; want one", n, &log)
	}
	if err := second(m.TryAcquire(onFirstGPU(berth.MiB))); err == nil || !strings.Contains(err.Error(), ledger.EnvDir) {
		t.Errorf("Acquire gave %v; want the remedy", err)
	}
}

func TestLeaseOfHostMemory(t *testing.T) {
	s := newSharedMachine(t)
	s.config.Platform = platform.Of()
	m := testenv.Must(berth.New(s.config))
	if got := testenv.Must(m.TryAcquire(berth.LeaseRequest{Bytes: berth.MiB, Label: "indexer"})).Devices(); !slices.Equal(got, []berth.Device{berth.CPU()}) {
		t.Errorf("with no GPU the lease is on %v", got)
	}
	l := ledger.New(s.config.LedgerDir, nil)
	if jobs := testenv.Must(l.Jobs()); len(jobs) != 1 || jobs[0].Name != "indexer" || jobs[0].Claim != 1<<20 {
		t.Errorf("the ledger holds %+v", jobs)
	}
	is(t, m.Close(), nil)
	if jobs := testenv.Must(l.Jobs()); len(jobs) != 0 {
		t.Errorf("after Close the ledger holds %+v", jobs)
	}
}

func TestLeaseInsideAJob(t *testing.T) {
	s := newSharedMachine(t)
	_, theirs := s.process()
	job := testenv.Must(ledger.New(s.config.LedgerDir, nil).TryAcquire(ledger.Request{Devices: []ledger.Device{ledger.Devices(s.gpu0)[0]}, Bytes: 50 << 20}))
	defer job.Release()
	waiter, _ := s.process()
	s.wait(t.Context(), waiter, onFirstGPU(60*berth.MiB))

	t.Setenv(ledger.EnvLease, job.ID())
	m, mine := s.process()
	testenv.Must(mine.Empty(berth.Uint8, 20<<20))
	is(t, mine.EmptyCache(), nil)
	testenv.Must(m.Acquire(t.Context(), onFirstGPU(30*berth.MiB))) // not behind the waiter
	testenv.Must(mine.Empty(berth.Uint8, 30<<20))
	is(t, mine.EmptyCache(), nil)
	wantRoom(t, theirs, 14*berth.MiB)
}

// A Go server and an unedited job respect each other, through the real NVIDIA back end.
func TestServerAndJobShareASimulatedGPU(t *testing.T) {
	sim, command := testenv.CUDASim(t), testenv.Berth(t)
	if !testenv.InChild(t, "LD_LIBRARY_PATH="+sim, "CUDASIM_DEVICES=24GiB", "CUDASIM_CONTEXT=512MiB", "CUDASIM_STATE="+t.TempDir(),
		"CUDA_VISIBLE_DEVICES=0", ledger.EnvDir+"="+t.TempDir(), ledger.EnvLease+"=") {
		return
	}
	c := berth.DefaultConfig()
	c.Headroom = 0
	m := testenv.Must(berth.New(c))
	defer m.Close()
	h := testenv.Must(m.Handle(berth.CUDA(0)))
	empty := testenv.Must(h.Memory()).Available

	// The job claims 16 GiB, and takes 10 and its context only when told to.
	job := exec.Command(command, "run", "--mem", "16GiB", "--", "sh", "-c", `echo started; read go; "$0" 10GiB 86400 & read stop; kill $!; wait`, filepath.Join(sim, "hog"))
	tell, said := testenv.Must(job.StdinPipe()), bufio.NewReader(testenv.Must(job.StdoutPipe()))
	is(t, job.Start(), nil)
	finish := sync.OnceFunc(func() { _, _ = tell.Close(), job.Wait() })
	defer finish()
	testenv.Must(said.ReadString('\n'))
	wantRoom(t, h, empty-16*berth.GiB)
	is(t, second(h.Empty(berth.Uint8, 9<<30)), berth.ErrOutOfMemory) // it is free, but promised
	left := empty - 16*berth.GiB - 512*berth.MiB                     // the server now has a context
	wantRoom(t, h, left)

	testenv.Must(io.WriteString(tell, "\n"))
	testenv.Must(said.ReadString('\n'))
	testenv.Eventually(t, "the job's use to count once", func() bool {
		mem := testenv.Must(h.Memory())
		return mem.Free == empty-11*berth.GiB && mem.Available == left
	})

	granted := make(chan error, 1)
	go func() { granted <- second(m.Acquire(t.Context(), berth.LeaseRequest{Bytes: 20 * berth.GiB})) }()
	finish()
	is(t, <-granted, nil)
	late := exec.Command(command, "run", "--no-wait", "--mem", "4GiB", "--", "true")
	if out, _ := late.CombinedOutput(); late.ProcessState.ExitCode() != 124 {
		t.Errorf("a job that needs the server's lease exited with %d: %s", late.ProcessState.ExitCode(), out)
	}
}

func TestPlacementStaysWithinTheLeaseFirst(t *testing.T) {
	m, _ := newSharedMachine(t).process()
	testenv.Must(m.TryAcquire(berth.LeaseRequest{Bytes: 8 * berth.MiB, Among: []berth.Device{berth.CUDA(1)}}))
	for range 30 { // the draw alone would give each GPU half
		if d := testenv.Must(m.FindDevice(t.Context(), berth.Request{Bytes: 4 * berth.MiB})); d != berth.CUDA(1) {
			t.Fatalf("found %s, beside an unused lease on cuda:1", d)
		}
	}
}
