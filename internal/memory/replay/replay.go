// Package replay drives the allocator with a trace, and measures it as
// bench/torch-peer measures PyTorch's.
package replay

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/memory/trace"
)

// warmPasses is how many passes are timed; the best counts.
const warmPasses = 15

// Options describes a replay. The zero value is one thread on a device without
// bounds, with the allocator's default settings.
type Options struct {
	Capacity int64 // 0 is unlimited
	Fixed    bool  // turn expandable segments off
	Threads  int   // copies of the trace that run at once
}

// A Pass is the outcome of a first pass, which starts from an empty cache.
type Pass struct {
	PeakReserved int64
	DriverCalls  int64
	PageMoves    int64
	Full         *Full // nil if the trace completed
}

// Full says where a pass ran out of memory.
type Full struct {
	Event           int // counted from 1
	Requested, Live int64
}

// A Replay is a pool on an accounting-only device.
type Replay struct {
	trace   *trace.Trace
	threads int
	device  *accountant
	pool    *alloc.Pool
}

// New prepares a replay.
func New(t *trace.Trace, o Options) *Replay {
	device := newAccountant(o.Capacity)
	pool := alloc.New(alloc.Config{Context: device, Memory: device.memory})
	if o.Fixed {
		_ = pool.SetExpandable(false) // fails only on a closed pool
	}
	return &Replay{t, max(o.Threads, 1), device, pool}
}

// First makes the first pass.
func (r *Replay) First() (Pass, error) {
	full, err := together(r.threads, r.play)
	s := r.pool.Stats()
	return Pass{s.PeakReserved, s.DriverCalls, s.PageMoves, full}, err
}

// Time makes warm passes and returns the nanoseconds an event took in the best,
// or 0 if none completed.
func (r *Replay) Time() (best float64, err error) {
	events := len(r.trace.Events) * r.threads
	for i := 0; i < warmPasses && events > 0; i++ {
		start := time.Now()
		full, err := together(r.threads, r.play)
		ns := float64(time.Since(start)) / float64(events)
		if err != nil {
			return 0, err
		}
		if full == nil && (best == 0 || ns < best) {
			best = ns
		}
	}
	return best, nil
}

// play runs the trace once and leaves nothing allocated.
func (r *Replay) play() (*Full, error) { return r.playWatched(nil) }

// playWatched is play that calls watch, if it is not nil, after every event.
func (r *Replay) playWatched(watch func(event int)) (*Full, error) {
	pool := r.pool
	blocks := make([]alloc.Block, r.trace.Slots)
	defer func() {
		for _, b := range blocks {
			pool.Free(b)
		}
	}()
	for i, e := range r.trace.Events {
		b := &blocks[e.Slot]
		if e.Size > 0 {
			var err error
			if *b, err = pool.Alloc(e.Size); err != nil {
				return stopped(i, e, pool.Stats().Live, err, driver.ErrOutOfMemory)
			}
		} else {
			pool.Free(*b)
			*b = alloc.Block{}
		}
		if watch != nil {
			watch(i)
		}
	}
	return nil, nil
}

// stopped sorts the failure of event i: running out of memory is a result.
func stopped(i int, e trace.Event, live int64, err, outOfMemory error) (*Full, error) {
	if errors.Is(err, outOfMemory) {
		return &Full{i + 1, e.Size, live}, nil
	}
	return nil, err
}

// together runs n copies of play at once.
func together(n int, play func() (*Full, error)) (*Full, error) {
	fulls := make([]*Full, n)
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := 1; i < n; i++ {
		wg.Go(func() { fulls[i], errs[i] = play() })
	}
	fulls[0], errs[0] = play()
	wg.Wait()
	return cmp.Or(fulls...), cmp.Or(errs...)
}

// MinCapacity returns the least multiple of 2 MiB at which a first pass on one
// thread completes, and that pass. A larger capacity can still fail, so it scans
// upward and does not bisect.
func MinCapacity(t *trace.Trace, fixed bool) (int64, Pass, error) {
	for capacity := max(roundUp(t.PeakLive), granularity); ; {
		r := New(t, Options{Capacity: capacity, Fixed: fixed})
		pass, err := r.First()
		if err != nil || pass.Full == nil {
			return capacity, pass, err
		}
		// Page sizes follow the capacity. Segments do not, so with them nothing
		// changes until a refused call would pass.
		capacity += granularity
		if fixed {
			capacity = r.device.leastRefused
		}
	}
}
