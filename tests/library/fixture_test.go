package library

import (
	"errors"
	"log/slog"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/testenv"
)

// A fixture is a Manager on two virtual GPUs of 64 MiB, for tests that look at the driver.
type fixture struct {
	*berth.Manager
	gpu        [2]*virtual.Device
	cpu        *berth.Handle
	gpu0, gpu1 *berth.Handle
}

func newFixture(tb testing.TB) *fixture {
	tb.Helper()
	f := &fixture{gpu: [2]*virtual.Device{virtual.New(0, 64<<20), virtual.New(1, 64<<20)}}
	f.Manager = testenv.Must(berth.New(bareConfig("", f.gpu[0], f.gpu[1])))
	f.cpu, f.gpu0, f.gpu1 = testenv.Must(f.Handle(berth.CPU())), testenv.Must(f.Handle(berth.CUDA(0))), testenv.Must(f.Handle(berth.CUDA(1)))
	tb.Cleanup(func() {
		if err := f.Close(); err != nil && !errors.Is(err, berth.ErrBorrowed) {
			tb.Error(err)
		}
	})
	return f
}

// bareConfig has no headroom, retries or log, so that tests can count every byte.
func bareConfig(ledgerDir string, gpus ...driver.Device) berth.Config {
	c := berth.DefaultConfig()
	c.Headroom, c.Retries, c.LedgerDir = 0, 0, ledgerDir
	c.Logger, c.Platform = slog.New(slog.DiscardHandler), platform.Of(gpus...)
	return c
}

func (f *fixture) handles() []*berth.Handle { return []*berth.Handle{f.cpu, f.gpu0, f.gpu1} }

func second[T any](_ T, err error) error { return err }

// is fails the test unless err matches want, which may be nil.
func is(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v; want %v", err, want)
	}
}

func wantLive(t *testing.T, h *berth.Handle, want berth.Size) {
	t.Helper()
	if got := h.Stats().Live; got != want {
		t.Fatalf("%d bytes are live on %s; want %d", got, h.Device(), want)
	}
}

func counting(n int) []int32 {
	values := make([]int32, n)
	for i := range values {
		values[i] = int32(i)
	}
	return values
}
