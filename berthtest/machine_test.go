package berthtest_test

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/testenv"
)

// A recorder stands in for a test that is expected to fail.
type recorder struct {
	testing.TB
	failures []string
	cleanups []func()
}

func (r *recorder) Cleanup(fn func()) { r.cleanups = append(r.cleanups, fn) }

func (r *recorder) Errorf(format string, args ...any) {
	r.failures = append(r.failures, fmt.Sprintf(format, args...))
}

func (r *recorder) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}

// failuresOf runs a test on a machine with one GPU. What the test returns stays
// reachable until the machine has been checked.
func failuresOf(t *testing.T, test func(*berthtest.Machine, *berth.Handle) any) string {
	r, done := &recorder{TB: t}, make(chan any, 1)
	machine := berthtest.New(r, berth.GiB)
	go func() {
		defer close(done)
		done <- test(machine, testenv.Must(machine.Manager().Handle(berth.CUDA(0))))
	}()
	kept := <-done
	for _, cleanup := range slices.Backward(r.cleanups) {
		cleanup()
	}
	runtime.KeepAlive(kept)
	return strings.Join(r.failures, "\n")
}

// nextLine names the line after its caller's.
func nextLine() string {
	_, _, line, _ := runtime.Caller(1)
	return fmt.Sprintf("machine_test.go:%d", line+1)
}

func collect(t *testing.T, h *berth.Handle, leaks int64) {
	testenv.Eventually(t, "the collector", func() bool {
		runtime.GC()
		return h.Stats().Leaks == leaks && h.Stats().Tensors == 0
	})
}

func TestTidyTestPasses(t *testing.T) {
	if got := failuresOf(t, func(m *berthtest.Machine, h *berth.Handle) any {
		s := berth.NewScope(h)
		testenv.Must(berth.Zeros(s, berth.Float32, 100))
		m.Occupy(berth.CUDA(0), berth.MiB)
		m.FailAfter(berth.CUDA(0), 0, errors.New("never reached"))
		return s.Close()
	}); got != "" {
		t.Error(got)
	}
}

func TestLeakNamesItsLineWhetherOrNotItWasCollected(t *testing.T) {
	for _, collected := range []bool{false, true} {
		var at string
		got := failuresOf(t, func(_ *berthtest.Machine, h *berth.Handle) any {
			at = nextLine()
			x := testenv.Must(berth.Zeros(h, berth.Float64, 4096, 768))
			if !collected {
				return x
			}
			collect(t, h, 1)
			return nil
		})
		if want := "berth: 1 tensor leaked: float64[4096,768], 24.0 MiB, made at " + at; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestOmittedCloseInALoopIsOneLine(t *testing.T) {
	var at string
	got := failuresOf(t, func(_ *berthtest.Machine, h *berth.Handle) any {
		for range 2200 {
			at = nextLine()
			testenv.Must(berth.NewScope(h).Empty(berth.Uint8, 1024))
		}
		collect(t, h, 2200)
		return nil
	})
	if want := "berth: 2200 tensors leaked: uint8[1024] and 2199 more, 2.1 MiB, made at " + at; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestOtherFailures(t *testing.T) {
	for want, test := range map[string]func(*berthtest.Machine, *berth.Handle) any{
		"still borrowed": func(_ *berthtest.Machine, h *berth.Handle) any {
			x := testenv.Must(h.Empty(berth.Uint8, 1))
			return []any{testenv.Must(x.Borrow()), x.Free()}
		},
		"close each Manager": func(m *berthtest.Machine, _ *berth.Handle) any {
			other := testenv.Must(berth.New(m.Config()))
			t.Cleanup(func() { _ = other.Close() })
			return testenv.Must(testenv.Must(other.Handle(berth.CUDA(0))).Empty(berth.Uint8, 1))
		},
		"1 tensor leaked and reclaimed": func(m *berthtest.Machine, h *berth.Handle) any {
			c := m.Config()
			c.Logger = slog.New(slog.DiscardHandler)
			err := m.Manager().SetConfig(c)
			testenv.Must(h.Empty(berth.Uint8, 1))
			collect(t, h, 1)
			return err
		},
		`"cpu" is not a virtual GPU`: func(m *berthtest.Machine, _ *berth.Handle) any { return m.Occupy(berth.CPU(), 1) },
		`"cuda:1" is not a virtual GPU; New was given 1 size`: func(m *berthtest.Machine, _ *berth.Handle) any {
			m.FailAfter(berth.CUDA(1), 0, nil)
			return nil
		},
		"cannot occupy -1 bytes": func(m *berthtest.Machine, _ *berth.Handle) any { return m.Occupy(berth.CUDA(0), -1) },
	} {
		if got := failuresOf(t, test); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestOccupyAndFailAfter(t *testing.T) {
	machine := berthtest.New(t, 8*berth.GiB, 80*berth.GiB)
	h := testenv.Must(machine.Manager().Handle(berth.CUDA(1)))
	release := machine.Occupy(berth.CUDA(1), 79*berth.GiB)
	if _, err := h.Empty(berth.Uint8, int(2*berth.GiB)); !errors.Is(err, berth.ErrOutOfMemory) || !h.Info().Simulated {
		t.Errorf("on a full device: %v", err)
	}
	release()

	broken := errors.New("fell off the bus")
	machine.FailAfter(berth.CUDA(1), 0, broken)
	if _, err := h.Empty(berth.Uint8, int(2*berth.GiB)); !errors.Is(err, broken) {
		t.Errorf("on a broken device: %v", err)
	}
	if err := testenv.Must(h.Empty(berth.Uint8, int(2*berth.GiB))).Free(); err != nil {
		t.Error(err)
	}
}

func TestManagersShareOneMachineAndNoOther(t *testing.T) {
	machine, elsewhere := berthtest.New(t, 64*berth.MiB), berthtest.New(t, 64*berth.MiB)
	neighbour := testenv.Must(berth.New(machine.Config()))
	defer neighbour.Close()
	s := berth.NewScope(testenv.Must(neighbour.Handle(berth.CUDA(0))))
	defer s.Close()
	testenv.Must(s.Empty(berth.Uint8, int(32*berth.MiB)))
	free := func(m *berthtest.Machine) berth.Size {
		return testenv.Must(testenv.Must(m.Manager().Handle(berth.CUDA(0))).Memory()).Free
	}
	if free(machine) > 32*berth.MiB || free(elsewhere) != 64*berth.MiB || machine.Config().LedgerDir == elsewhere.Config().LedgerDir {
		t.Errorf("%v free here and %v elsewhere", free(machine), free(elsewhere))
	}
}
