package berth

import (
	"errors"
	"log/slog"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/driver/virtual"
)

// A fixture is a Manager on two virtual GPUs of 64 MiB, for tests that look at the driver.
type fixture struct {
	*Manager
	gpu        [2]*virtual.Device
	cpu        *Handle
	gpu0, gpu1 *Handle
}

func newFixture(tb testing.TB) *fixture {
	tb.Helper()
	f := &fixture{gpu: [2]*virtual.Device{virtual.New(0, 64<<20), virtual.New(1, 64<<20)}}
	f.Manager = must(New(Config{Logger: slog.New(slog.DiscardHandler), Platform: backends.Of([]driver.Device{f.gpu[0], f.gpu[1]}...)}))
	f.cpu, f.gpu0, f.gpu1 = must(f.Handle(CPU())), must(f.Handle(CUDA(0))), must(f.Handle(CUDA(1)))
	tb.Cleanup(func() {
		if err := f.Close(); err != nil && !errors.Is(err, ErrBorrowed) {
			tb.Error(err)
		}
	})
	return f
}

func (f *fixture) handles() []*Handle { return []*Handle{f.cpu, f.gpu0, f.gpu1} }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func second[T any](_ T, err error) error { return err }

// is fails the test unless err matches want, which may be nil.
func is(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v; want %v", err, want)
	}
}

func wantLive(t *testing.T, h *Handle, want Size) {
	t.Helper()
	if got := h.Stats().Live; got != want {
		t.Fatalf("%d bytes are live on %s; want %d", got, h.device, want)
	}
}

func counting(n int) []int32 {
	values := make([]int32, n)
	for i := range values {
		values[i] = int32(i)
	}
	return values
}
