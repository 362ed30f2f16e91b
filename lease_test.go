package berth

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

	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/testenv"
)

// A sharedMachine is two virtual GPUs of 64 MiB and one ledger. Each of its Managers
// stands for a process.
type sharedMachine struct {
	t      *testing.T
	config Config
}

func newSharedMachine(t *testing.T) *sharedMachine {
	t.Setenv(ledger.EnvLease, "")
	return &sharedMachine{t, Config{
		Logger:    slog.New(slog.DiscardHandler),
		LedgerDir: filepath.Join(t.TempDir(), "ledger"),
		Platform:  backends.Of(virtual.New(0, 64<<20), virtual.New(1, 64<<20)),
	}}
}

func (s *sharedMachine) process() (*Manager, *Handle) {
	m := must(New(s.config))
	s.t.Cleanup(func() { is(s.t, m.Close(), nil) })
	return m, must(m.Handle(CUDA(0)))
}

// wait returns once m is in line; the result follows on the channel.
func (s *sharedMachine) wait(ctx context.Context, m *Manager, r LeaseRequest) <-chan error {
	waiting := func() (n int) {
		for _, j := range must(ledger.New(s.config.LedgerDir, nil).Jobs()) {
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

func onFirstGPU(n Size) LeaseRequest { return LeaseRequest{Bytes: n, Among: []Device{CUDA(0)}} }

func wantRoom(t *testing.T, h *Handle, want Size) {
	t.Helper()
	if got := must(h.Memory()).Available; got != want {
		t.Fatalf("%s is available on %s; want %s", got, h.device, want)
	}
}

func TestLeaseIsRespectedAndCountedOnce(t *testing.T) {
	s := newSharedMachine(t)
	server, mine := s.process()
	other, theirs := s.process()
	lease := must(server.Acquire(t.Context(), onFirstGPU(40*MiB)))
	if !slices.Equal(lease.Devices(), []Device{CUDA(0)}) || lease.PerDevice() != 40*MiB {
		t.Fatalf("the lease is %s on %v", lease.PerDevice(), lease.Devices())
	}
	wantRoom(t, mine, 64*MiB)
	wantRoom(t, theirs, 24*MiB)

	x := must(mine.Empty(Uint8, 30<<20))
	wantRoom(t, theirs, 24*MiB)
	is(t, second(theirs.Empty(Uint8, 26<<20)), ErrOutOfMemory)
	is(t, second(other.TryAcquire(onFirstGPU(26*MiB))), ErrBusy)
	y := must(theirs.Empty(Uint8, 24<<20))
	z := must(mine.Empty(Uint8, 10<<20)) // the rest of the lease is still there

	is(t, Free(x, y, z), nil)
	is(t, mine.EmptyCache(), nil)
	is(t, theirs.EmptyCache(), nil)
	wantRoom(t, theirs, 24*MiB)
	is(t, lease.Release(), nil)
	is(t, lease.Release(), nil)
	wantRoom(t, theirs, 64*MiB)
}

func TestLeaseIsBeyondWhatIsHeld(t *testing.T) {
	s := newSharedMachine(t)
	m, mine := s.process()
	_, theirs := s.process()
	must(mine.Empty(Uint8, 20<<20))
	is(t, mine.EmptyCache(), nil)
	lease := must(m.TryAcquire(onFirstGPU(30 * MiB)))
	wantRoom(t, theirs, 14*MiB)
	must(mine.Empty(Uint8, 34<<20)) // a lease is no limit
	is(t, mine.EmptyCache(), nil)
	wantRoom(t, theirs, 10*MiB)
	is(t, lease.Release(), nil)
	wantRoom(t, theirs, 10*MiB)
}

func TestAcquireEmptiesItsOwnCache(t *testing.T) {
	m, h := newSharedMachine(t).process()
	is(t, must(h.Empty(Uint8, 60<<20)).Free(), nil)
	must(m.TryAcquire(onFirstGPU(60 * MiB)))
}

func TestAcquireWaits(t *testing.T) {
	s := newSharedMachine(t)
	first, _ := s.process()
	next, _ := s.process()
	closing, _ := s.process()
	lease := must(first.TryAcquire(onFirstGPU(40 * MiB)))
	is(t, second(first.Acquire(t.Context(), onFirstGPU(40*MiB))), ErrBusy) // it holds, so it must not wait

	ctx, cancel := context.WithCancel(t.Context())
	cancelled := s.wait(ctx, next, onFirstGPU(40*MiB))
	cancel()
	err := <-cancelled
	is(t, err, context.Canceled)
	is(t, err, ErrBusy)

	closed := s.wait(t.Context(), closing, onFirstGPU(40*MiB))
	granted := s.wait(t.Context(), next, onFirstGPU(40*MiB))
	is(t, closing.Close(), nil)
	is(t, <-closed, ErrClosed)
	is(t, lease.Release(), nil)
	is(t, <-granted, nil)
}

func TestPlacementAvoidsEarmarks(t *testing.T) {
	s := newSharedMachine(t)
	holder, _ := s.process()
	waiter, _ := s.process()
	m, h := s.process()
	must(holder.TryAcquire(onFirstGPU(30 * MiB)))
	s.wait(t.Context(), waiter, onFirstGPU(50*MiB))
	for range 20 {
		x := must(must(m.host()).Empty(Uint8, 1<<20))
		if d := must(m.Place(t.Context(), x, Request{})); d != CUDA(1) {
			t.Fatalf("a tensor was placed on %s, which a waiter has earmarked", d)
		}
	}
	must(h.Empty(Uint8, 1<<20)) // a program may still grow where it chooses to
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
				if x, err := h.Empty(Uint8, 20<<20); err == nil {
					_, _ = x.Free(), h.EmptyCache()
				}
			}
		})
	}
	m, h := s.process()
	for granted := 0; granted < 20; {
		lease, err := m.TryAcquire(onFirstGPU(40 * MiB))
		if err != nil {
			is(t, err, ErrBusy) // until the growers are done, at the latest
			continue
		}
		granted++
		x, err := h.Empty(Uint8, 40<<20)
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
	is(t, second(m.Acquire(t.Context(), LeaseRequest{Bytes: 49 * MiB})), ErrOutOfMemory)
	is(t, second(m.Acquire(t.Context(), LeaseRequest{Bytes: 1 << 62})), ErrOutOfMemory)
	is(t, second(m.Acquire(t.Context(), LeaseRequest{Bytes: MiB, Count: 3})), ErrOutOfMemory)
	is(t, second(m.TryAcquire(LeaseRequest{Bytes: MiB, Among: []Device{CUDA(2)}})), ErrUnavailable)
	for want, r := range map[string]LeaseRequest{
		"Bytes is 0":  {},
		"Count is -1": {Bytes: MiB, Count: -1},
		"CPU alone":   {Bytes: MiB, Among: []Device{CUDA(0), CPU()}},
		"twice":       {Bytes: MiB, Among: []Device{CUDA(0), CUDA(0)}},
	} {
		if err := second(m.TryAcquire(r)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gave %v; want %q", r, err, want)
		}
	}
	if err := second(newFixture(t).TryAcquire(onFirstGPU(MiB))); err == nil || !strings.Contains(err.Error(), "LedgerDir") {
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
	cpu := must(m.host())
	x := must(cpu.Empty(Uint8, 8<<20))
	must(cpu.Memory())
	must(m.Send(t.Context(), x, Request{Device: CPU(), Bytes: 9 * MiB}))
	is(t, cpu.EmptyCache(), nil)
	if log.Len() > 0 {
		t.Fatalf("work on the CPU logged %s", &log)
	}

	must(m.Place(t.Context(), x, Request{RequireGPU: true}))
	must(gpu.Empty(Uint8, 40<<20))
	if n := strings.Count(log.String(), "cannot use the ledger"); n != 1 {
		t.Errorf("%d warnings in %s; want one", n, &log)
	}
	if err := second(m.TryAcquire(onFirstGPU(MiB))); err == nil || !strings.Contains(err.Error(), ledger.EnvDir) {
		t.Errorf("Acquire gave %v; want the remedy", err)
	}
}

func TestLeaseOfHostMemory(t *testing.T) {
	s := newSharedMachine(t)
	s.config.Platform = backends.Of()
	m := must(New(s.config))
	if got := must(m.TryAcquire(LeaseRequest{Bytes: MiB, Label: "indexer"})).Devices(); !slices.Equal(got, []Device{CPU()}) {
		t.Errorf("with no GPU the lease is on %v", got)
	}
	l := ledger.New(s.config.LedgerDir, nil)
	if jobs := must(l.Jobs()); len(jobs) != 1 || jobs[0].Name != "indexer" || jobs[0].Claim != 1<<20 {
		t.Errorf("the ledger holds %+v", jobs)
	}
	is(t, m.Close(), nil)
	if jobs := must(l.Jobs()); len(jobs) != 0 {
		t.Errorf("after Close the ledger holds %+v", jobs)
	}
}

func TestLeaseInsideAJob(t *testing.T) {
	s := newSharedMachine(t)
	_, theirs := s.process()
	job := must(ledger.New(s.config.LedgerDir, nil).TryAcquire(ledger.Request{Devices: []ledger.Device{theirs.shared}, Bytes: 50 << 20}))
	defer job.Release()
	waiter, _ := s.process()
	s.wait(t.Context(), waiter, onFirstGPU(60*MiB))

	t.Setenv(ledger.EnvLease, job.ID())
	m, mine := s.process()
	must(mine.Empty(Uint8, 20<<20))
	is(t, mine.EmptyCache(), nil)
	must(m.Acquire(t.Context(), onFirstGPU(30*MiB))) // not behind the waiter
	must(mine.Empty(Uint8, 30<<20))
	is(t, mine.EmptyCache(), nil)
	wantRoom(t, theirs, 14*MiB)
}

// A Go server and an unedited job respect each other, through the real NVIDIA back end.
func TestServerAndJobShareASimulatedGPU(t *testing.T) {
	sim, command := testenv.CUDASim(t), testenv.Berth(t)
	if !testenv.InChild(t, "LD_LIBRARY_PATH="+sim, "CUDASIM_DEVICES=24GiB", "CUDASIM_CONTEXT=512MiB", "CUDASIM_STATE="+t.TempDir(),
		"CUDA_VISIBLE_DEVICES=0", ledger.EnvDir+"="+t.TempDir(), ledger.EnvLease+"=") {
		return
	}
	c := DefaultConfig()
	c.Headroom = 0
	m := must(New(c))
	defer m.Close()
	h := must(m.Handle(CUDA(0)))
	empty := must(h.Memory()).Available

	// The job claims 16 GiB, and takes 10 and its context only when told to.
	job := exec.Command(command, "run", "--mem", "16GiB", "--", "sh", "-c", `echo started; read go; "$0" 10GiB 86400 & read stop; kill $!; wait`, filepath.Join(sim, "hog"))
	tell, said := must(job.StdinPipe()), bufio.NewReader(must(job.StdoutPipe()))
	is(t, job.Start(), nil)
	finish := sync.OnceFunc(func() { _, _ = tell.Close(), job.Wait() })
	defer finish()
	must(said.ReadString('\n'))
	wantRoom(t, h, empty-16*GiB)
	is(t, second(h.Empty(Uint8, 9<<30)), ErrOutOfMemory) // it is free, but promised
	left := empty - 16*GiB - 512*MiB                     // the server now has a context
	wantRoom(t, h, left)

	must(io.WriteString(tell, "\n"))
	must(said.ReadString('\n'))
	testenv.Eventually(t, "the job's use to count once", func() bool {
		mem := must(h.Memory())
		return mem.Free == empty-11*GiB && mem.Available == left
	})

	granted := make(chan error, 1)
	go func() { granted <- second(m.Acquire(t.Context(), LeaseRequest{Bytes: 20 * GiB})) }()
	finish()
	is(t, <-granted, nil)
	late := exec.Command(command, "run", "--no-wait", "--mem", "4GiB", "--", "true")
	if out, _ := late.CombinedOutput(); late.ProcessState.ExitCode() != 124 {
		t.Errorf("a job that needs the server's lease exited with %d: %s", late.ProcessState.ExitCode(), out)
	}
}

func TestPlacementStaysWithinTheLeaseFirst(t *testing.T) {
	m, _ := newSharedMachine(t).process()
	must(m.TryAcquire(LeaseRequest{Bytes: 8 * MiB, Among: []Device{CUDA(1)}}))
	for range 30 { // the draw alone would give each GPU half
		if d := must(m.FindDevice(t.Context(), Request{Bytes: 4 * MiB})); d != CUDA(1) {
			t.Fatalf("found %s, beside an unused lease on cuda:1", d)
		}
	}
}
