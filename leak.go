package berth

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"
)

// The collector sees no device memory, so freeing never waits for it. It is only the
// backstop for what a program drops: a Tensor that the caller owns, a Scope or a Buffer.

// A backstop is held by one such value alone, and so becomes unreachable with it.
// Attaching a cleanup costs several pool hits, so backstops are reused with their
// cleanups attached.
type backstop[T any] struct {
	target *atomic.Pointer[T] // what the cleanup is to act on; must not lead back here
}

// A watcher hands out backstops that call dropped.
type watcher[T any] struct {
	idle    sync.Pool
	dropped func(*T)
}

func (w *watcher[T]) watch(v *T) *backstop[T] {
	b, _ := w.idle.Get().(*backstop[T])
	if b == nil {
		b = &backstop[T]{new(atomic.Pointer[T])}
		runtime.AddCleanup(b, func(target *atomic.Pointer[T]) {
			if v := target.Load(); v != nil {
				w.dropped(v)
			}
		}, b.target)
	}
	b.target.Store(v)
	return b
}

// stop ends the watch through *b, if there is one, and clears *b.
func (w *watcher[T]) stop(b **backstop[T]) {
	if *b != nil {
		(*b).target.Store(nil)
		w.idle.Put(*b)
		*b = nil
	}
}

var (
	tensorWatcher = watcher[ref]{dropped: func(r *ref) { entry{r, r.epoch.Load()}.reclaim("a tensor was dropped without Free") }}
	scopeWatcher  = watcher[holdings]{dropped: (*holdings).reclaim}
	bufferWatcher = watcher[ref]{dropped: func(r *ref) {
		// Its address may be in use anywhere, so the memory is never reused.
		r.reportLeak("a Buffer was dropped without Release, so its memory is lost")
	}}
)

// cleanupWait bounds the wait for cleanups, which may be anyone's and may block.
const cleanupWait = 250 * time.Millisecond

// collectGarbage runs a collection and gives its cleanups a moment to free what was
// dropped.
func collectGarbage() {
	runtime.GC()
	now := time.Now()
	lastCollection.Store(&now)
	counts := []metrics.Sample{{Name: "/gc/cleanups/queued:cleanups"}, {Name: "/gc/cleanups/executed:cleanups"}}
	metrics.Read(counts)
	queued := counts[0].Value.Uint64()
	for counts[1].Value.Uint64() < queued && time.Since(now) < cleanupWait {
		time.Sleep(50 * time.Microsecond)
		metrics.Read(counts[1:])
	}
}
