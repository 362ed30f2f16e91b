package doctor

import (
	"errors"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/text/size"
)

// Speed is what was measured on a device. A figure is 0 if it was not.
type Speed struct {
	// Bytes a second: from and to ordinary host memory, the same through
	// page-locked memory, and within the device.
	Write, Read, StagedWrite, StagedRead, Copy float64

	// Nanoseconds to allocate and free one block, from a warm pool and from the driver.
	PoolAlloc, DriverAlloc float64
}

const (
	copySize  = 32 * size.MiB
	allocSize = 4 * size.MiB
	timings   = 5
)

// A stopwatch times steps until one fails.
type stopwatch struct {
	r   reporter
	err error
}

// best returns the least time in seconds that one call of fn took, over several
// batches. The first also warms up.
func (s *stopwatch) best(what string, batch int, fn func() error) float64 {
	s.r.step("measuring " + what)
	least := time.Duration(1 << 62)
	for range timings {
		start := time.Now()
		for range batch {
			if s.err == nil {
				s.err = fn()
			}
		}
		least = min(least, max(time.Since(start), 1))
	}
	return least.Seconds() / float64(batch)
}

func (s *stopwatch) bandwidth(what string, fn func() error) float64 {
	return copySize / s.best(what, 1, fn)
}

// measure leaves its blocks for the closing of ctx to free.
func measure(r reporter, d driver.Device, ctx driver.Context) (Speed, error) {
	a, err := ctx.Alloc(2 * copySize)
	if err != nil {
		return Speed{}, err
	}
	var v Speed
	s := &stopwatch{r: r}
	buf := make([]byte, copySize)
	for i := range buf {
		buf[i] = byte(i)
	}
	v.Write = s.bandwidth("writes", func() error { return ctx.Write(a, buf) })
	v.Read = s.bandwidth("reads", func() error { return ctx.Read(buf, a) })
	if c, ok := ctx.(driver.Copier); ok {
		v.Copy = s.bandwidth("copies", func() error { return c.Copy(a+copySize, ctx, a, copySize) })
	}
	if st, ok := ctx.(driver.Stager); ok {
		locked, err := st.Staging(copySize)
		if err != nil {
			return Speed{}, err
		}
		finish := func(e driver.Event, err error) error {
			if err != nil {
				return err
			}
			return errors.Join(st.Wait(e), st.FreeEvent(e))
		}
		v.StagedRead = s.bandwidth("page-locked reads", func() error { return finish(st.StartRead(locked, a)) })
		v.StagedWrite = s.bandwidth("page-locked writes", func() error { return finish(st.StartWrite(a, locked)) })
	}

	v.DriverAlloc = 1e9 * s.best("the driver's allocator", 20, func() error {
		a, err := ctx.Alloc(allocSize)
		if err != nil {
			return err
		}
		return ctx.Free(a)
	})
	pool := alloc.New(alloc.Config{Context: ctx, Memory: d.Memory})
	v.PoolAlloc = 1e9 * s.best("berth's allocator", 10000, func() error {
		b, err := pool.Alloc(allocSize)
		if err == nil {
			pool.Free(b)
		}
		return err
	})
	if err := errors.Join(s.err, pool.Close()); err != nil {
		return Speed{}, err
	}
	return v, nil
}
