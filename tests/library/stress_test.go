package library

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

// A marked tensor has bytes of its own at each end. Filling all of it would make the
// test one of memcpy; the ends are where a wrong offset or an overlap shows.
type marked struct {
	*berth.Tensor
	mark []byte
}

func newMarked(a berth.Allocator, size int, random *rand.Rand) (marked, error) {
	x, err := a.Empty(berth.Uint8, size)
	if err != nil {
		return marked{}, err
	}
	m := marked{x, fmt.Appendf(nil, "%064x", random.Uint64())}
	return m, m.atEnds(func(end *berth.Tensor) error {
		_, err := end.ReadFrom(bytes.NewReader(m.mark))
		return err
	})
}

func (m marked) atEnds(fn func(end *berth.Tensor) error) error {
	for _, from := range []int{0, m.NumElements() - len(m.mark)} {
		end, err := m.Rows(from, from+len(m.mark))
		if err == nil {
			err = errors.Join(fn(end), end.Free())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var errWrongBytes = errors.New("wrong bytes")

func (m marked) verify() error {
	return m.atEnds(func(end *berth.Tensor) error {
		got, err := berth.Values[uint8](end)
		if err == nil && !bytes.Equal(got, m.mark) {
			return fmt.Errorf("%w on %v: %q, not %q", errWrongBytes, end.Device(), got, m.mark)
		}
		return err
	})
}

// 64 goroutines allocate, borrow, send, spill and free on four devices too small for
// them, while driver calls fail at random. Some tensors are shared by all.
func TestStress(t *testing.T) {
	const workers, gpus = 64, 4
	steps := 30
	if testenv.Long() {
		steps = 1500
	}
	r := newRig(t, 8*berth.MiB, 8*berth.MiB, 8*berth.MiB, 8*berth.MiB)
	r.configure(func(c *berth.Config) {
		c.Spill, c.Retries, c.Logger = true, 2, slog.New(slog.DiscardHandler)
		c.Sleep = func(ctx context.Context, _ time.Duration) error { runtime.Gosched(); return ctx.Err() }
	})
	s := &stress{rig: r, handles: []*berth.Handle{r.handle(berth.CPU())}}
	for i := range gpus {
		s.handles = append(s.handles, r.handle(berth.CUDA(i)))
	}
	for i := range 8 {
		x, err := newMarked(s.handles[i%len(s.handles)], 100<<10, rand.New(rand.NewPCG(uint64(i), 1)))
		r.ok(err)
		s.shared = append(s.shared, x)
	}

	owned := make([][]marked, workers)
	var wg sync.WaitGroup
	for i := range owned {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(uint64(i), 2))
			for range steps {
				if err := s.step(random, &owned[i]); !s.expected(err) {
					t.Errorf("worker %d: %v", i, err)
					return
				}
			}
		})
	}
	wg.Wait()

	for i := range gpus {
		r.FailAfter(berth.CUDA(i), 0, nil)
	}
	for _, tensors := range append(owned, s.shared) {
		for _, x := range tensors {
			r.ok(errors.Join(x.verify(), x.Free()))
		}
	}
	for _, h := range s.handles {
		r.ok(h.EmptyCache())
		if stats := h.Stats(); stats.Live != 0 || stats.Reserved != 0 || stats.Spilled != 0 || stats.Tensors != 0 || stats.Leaks != 0 {
			t.Errorf("%v ends with %+v", h.Device(), stats)
		}
	}
	t.Logf("%d moves, %d injected failures seen, spilled bytes seen %d times", s.moves.Load(), s.failures.Load(), s.spills.Load())
}

type stress struct {
	*rig
	handles                 []*berth.Handle
	shared                  []marked
	moves, failures, spills atomic.Int64
}

func (s *stress) expected(err error) bool {
	if errors.Is(err, errInjected) {
		s.failures.Add(1)
	}
	for _, kind := range []error{errInjected, berth.ErrOutOfMemory, berth.ErrBorrowed, berth.ErrPinned} {
		if errors.Is(err, kind) {
			return !errors.Is(err, errWrongBytes)
		}
	}
	return err == nil
}

// staysPut looks at a borrowed tensor's address again, after putting its device under
// pressure if that is h's.
func staysPut(x marked, b *berth.Buffer, h *berth.Handle) error {
	if b.Device() == h.Device() {
		big, _ := h.Empty(berth.Uint8, int(3*berth.MiB)) // it need not fit
		if err := berth.Free(big); err != nil {
			return err
		}
	}
	again, err := x.Borrow()
	if err != nil {
		return err
	}
	if again.Device() != b.Device() || again.Addr() != b.Addr() {
		err = fmt.Errorf("%w: a borrowed tensor moved", errWrongBytes)
	}
	return errors.Join(err, again.Release(), x.verify())
}

func (s *stress) step(random *rand.Rand, own *[]marked) error {
	h := s.handles[random.IntN(len(s.handles))]
	size := 128 + random.IntN([]int{4 << 10, 512 << 10, 1536 << 10}[random.IntN(3)])
	if len(*own) < 3 {
		x, err := newMarked(h, size, random)
		if err != nil {
			return errors.Join(err, berth.Free(x))
		}
		*own = append(*own, x)
		return nil
	}
	pick := func() marked {
		if random.IntN(3) == 0 {
			return s.shared[random.IntN(len(s.shared))]
		}
		return (*own)[random.IntN(len(*own))]
	}
	x := pick()
	switch random.IntN(10) {
	case 0:
		x, *own = (*own)[0], (*own)[1:]
		return errors.Join(x.verify(), x.Free())
	case 1, 2, 3:
		request := []berth.Request{{}, {Device: h.Device()}, {Bytes: 3 * berth.MiB, Disperse: true}}[random.IntN(3)]
		move := []func(context.Context, any, berth.Request) (berth.Device, error){s.m.Send, s.m.Place}[random.IntN(2)]
		if _, err := move(s.t.Context(), []marked{x, pick()}, request); err != nil {
			return err
		}
		s.moves.Add(1)
	case 4, 5:
		b, err := x.BorrowOn(berth.Stream(random.IntN(3)))
		if err != nil {
			return err
		}
		return errors.Join(staysPut(x, b, h), b.Release())
	case 6:
		scope := berth.NewScope(h)
		clone, err := x.Clone(scope)
		if err == nil {
			err = marked{clone, x.mark}.verify()
		}
		return errors.Join(err, scope.Close())
	case 7:
		s.FailAfter(berth.CUDA(random.IntN(len(s.handles)-1)), random.IntN(20), errInjected)
	case 8:
		if h.Stats().Spilled > 0 {
			s.spills.Add(1)
		}
		return h.EmptyCache()
	case 9:
		x = (*own)[0]
		x.Pin()
		defer x.Unpin()
	}
	return x.verify()
}
