package format

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
)

// DiskWorkers is how many reads at once keep a disk busy.
const DiskWorkers = 16

// CPUWorkers returns how many goroutines to use for work on cached files. Eight fill
// the memory bus, and keep the buffers of all together small.
func CPUWorkers() int { return min(runtime.GOMAXPROCS(0), 8) }

// Parallel runs jobs 0 to n-1, in about that order, on up to so many goroutines. Each
// goroutine gets its function from newWorker. The first error, or the end of ctx,
// stops new jobs; Parallel returns it once no job is running.
func Parallel(ctx context.Context, n, workers int, newWorker func() func(job int) error) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var taken atomic.Int64
	var wg sync.WaitGroup
	for range min(n, workers) {
		run := newWorker()
		wg.Go(func() {
			for ctx.Err() == nil {
				job := int(taken.Add(1)) - 1
				if job >= n {
					return
				}
				if err := run(job); err != nil {
					stop(err)
				}
			}
		})
	}
	wg.Wait()
	return context.Cause(ctx)
}
