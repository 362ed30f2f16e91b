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
	tensorWatcher = watcher[ref]{dropped: func(r *ref) {
		entry{r, r.epoch.Load()}.reclaim("a tensor was dropped without Free")
	}}
	scopeWatcher  = watcher[holdings]{dropped: reclaimScope}
	bufferWatcher = watcher[ref]{dropped: func(r *ref) {
		// Its address may be in use anywhere, so the memory is never reused.
		r.st.home.Load().reportLeak("a Buffer was dropped without Release, so its memory is lost", r.info())
	}}
)

// reclaimScope frees what a dropped scope held. The scopes inside it were dropped too, since
// each keeps its parent reachable, and have their own backstops.
func reclaimScope(h *holdings) {
	entries, _ := h.closeAndTake()
	if unused := h.reservation.end(); unused > 0 {
		h.reservation.h.ReportLeak("a Scope from Reserve was dropped without Close", Size(unused))
	}
	for _, e := range entries {
		e.reclaim("a Scope was dropped without Close")
	}
}

// reclaim frees a reference that its owner dropped.
func (e entry) reclaim(what string) {
	st := e.ref.st
	st.mu.Lock()
	home := st.home.Load()
	if !e.isStale() {
		if !st.revoked {
			home.reportLeak(what, e.ref.info())
		}
		e.ref.dropLocked()
	}
	if err := st.unlockAndRelease(); err != nil {
		home.m.Logger().Warn("berth: cannot reclaim a leaked tensor", "error", err)
	}
}

// A collection of a large heap takes far longer than the refusal that asks for it, and finds
// nothing in a program that frees its tensors. So fruitless collections get a share of the
// time: one part in fruitlessShare, after a first fruitlessBurst. Any leak clears the count.
const (
	fruitlessShare = 100
	fruitlessBurst = 25 * time.Millisecond
)

// A collector paces the collections that one device's refusals force.
type collector struct {
	mu        sync.Mutex // held during a collection, so that refusals at one time share it
	paidUntil time.Time  // when the fruitless collections so far will be within their share
	leaks     int64      // the device's count when the last collection began
}

func (c *collector) collectIfWorthwhile(leaks *atomic.Int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	start := time.Now()
	if leaks.Load() != c.leaks || c.paidUntil.Before(start) {
		c.paidUntil = start
	}
	if c.paidUntil.Sub(start) > fruitlessShare*fruitlessBurst {
		return
	}
	c.leaks = leaks.Load()
	collectGarbage()
	c.paidUntil = c.paidUntil.Add(fruitlessShare * time.Since(start))
}

// cleanupWait bounds the wait for cleanups, which may be anyone's and may block.
const cleanupWait = 250 * time.Millisecond

// collectGarbage runs a collection and gives its cleanups a moment to free what was
// dropped.
func collectGarbage() {
	runtime.GC()
	start := time.Now()
	counts := []metrics.Sample{{Name: "/gc/cleanups/queued:cleanups"}, {Name: "/gc/cleanups/executed:cleanups"}}
	metrics.Read(counts)
	queued := counts[0].Value.Uint64()
	for counts[1].Value.Uint64() < queued && time.Since(start) < cleanupWait {
		time.Sleep(50 * time.Microsecond)
		metrics.Read(counts[1:])
	}
}
