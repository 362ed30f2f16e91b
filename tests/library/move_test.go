package library

import (
	"context"
	"testing"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

// The call is the caller's last use of the tensor, and a collection runs in the middle of it.
func TestATensorOutlivesItsOwnMove(t *testing.T) {
	for name, move := range map[string]func(*berth.Manager, context.Context, any, berth.Request) (berth.Device, error){"Send": (*berth.Manager).Send, "Place": (*berth.Manager).Place} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			blocker := testenv.Must(f.gpu0.Empty(berth.Uint8, 60<<20))
			c := f.Config()
			c.Retries, c.Sleep = 2, func(context.Context, time.Duration) error {
				is(t, second(berth.Cleanup()), nil) // collects garbage and waits for the cleanups
				return blocker.Free()
			}
			is(t, f.SetConfig(c), nil)
			is(t, second(move(f.Manager, t.Context(), testenv.Must(f.cpu.Empty(berth.Uint8, 8<<20)), berth.Request{Device: berth.CUDA(0)})), nil)
		})
	}
}
