package alloc

import (
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/testenv"
)

func start(t *testing.T, capacity int64) *rig {
	r := newRig(capacity, "mapper")
	t.Cleanup(func() {
		if err := r.finish(); err != nil {
			t.Error(err)
		}
	})
	return r
}

func (r *rig) must(t *testing.T, n int64) Block {
	t.Helper()
	b, err := r.Alloc(n)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestHitCallsNothingAndAllocatesNothing(t *testing.T) {
	r := start(t, gib)
	cycle := func() {
		a, b, c := r.must(t, 100), r.must(t, 5*mib), r.must(t, 7*kib)
		r.Free(a)
		r.Free(c)
		r.Free(b)
	}
	cycle()
	calls := r.device.Calls()
	if n := testing.AllocsPerRun(200, cycle); n != 0 || r.device.Calls() != calls {
		t.Errorf("%v Go allocations a cycle, and %d driver calls", n, r.device.Calls()-calls)
	}
}

func TestSmallBlocksDoNotPinALargeOnesMemory(t *testing.T) {
	r := start(t, 80*gib)
	if err := r.SetLimit(16 * gib); err != nil {
		t.Fatal(err)
	}
	r.Free(r.must(t, 11*gib))
	for range 30 {
		r.must(t, 16*mib)
	}
	r.must(t, 11*gib)
	if s := r.Stats(); s.PeakReserved > s.PeakLive/100*105 {
		t.Errorf("%+v", s)
	}
}

func TestOutOfMemoryShowsFragmentation(t *testing.T) {
	r := start(t, 48*mib)
	var blocks []Block
	for range 32 {
		blocks = append(blocks, r.must(t, 3*mib/2))
	}
	for i := 0; i < len(blocks); i += 2 {
		r.Free(blocks[i])
	}
	_, err := r.Alloc(20 * mib)
	var oom *OutOfMemory
	if !errors.As(err, &oom) || !errors.Is(err, driver.ErrOutOfMemory) {
		t.Fatal(err)
	}
	if oom.Requested != 20*mib || oom.Live != 24*mib || oom.Reserved != 48*mib || oom.LargestGap != 3*mib/2 {
		t.Errorf("%+v", *oom)
	}
}

func TestSwitchedOffUsesPlainAllocationsOnly(t *testing.T) {
	r := start(t, gib)
	if err := r.SetExpandable(false); err != nil {
		t.Fatal(err)
	}
	r.must(t, 100)
	r.must(t, 100*mib)
	if u := r.device.Usage(); u.Blocks != 2 || u.Pages != 0 || u.Ranges != 0 {
		t.Errorf("%+v", u)
	}
}

func TestLoadingAndClosingReturnsEverything(t *testing.T) {
	r := start(t, gib)
	for range 100 {
		a, b := r.must(t, 30*mib), r.must(t, 9*kib)
		r.Free(a)
		r.Free(b)
	}
	if err := r.Trim(); err != nil {
		t.Fatal(err)
	}
	if s := r.Stats(); s.Live != 0 || s.Reserved != 0 || s.PeakReserved != 32*mib {
		t.Errorf("%+v", s)
	}
	r.ResetPeaks()
	if s := r.Stats(); s.PeakLive != 0 || s.PeakReserved != 0 || s.Allocs != 200 {
		t.Errorf("after ResetPeaks: %+v", s)
	}
}

func TestBadRequests(t *testing.T) {
	r := start(t, gib)
	for _, n := range []int64{0, -1, math.MinInt64} {
		if _, err := r.Alloc(n); err == nil || errors.Is(err, driver.ErrOutOfMemory) {
			t.Errorf("Alloc(%d): %v", n, err)
		}
	}
	for _, n := range []int64{2 * gib, 1 << 58, math.MaxInt64} {
		if _, err := r.Alloc(n); !errors.Is(err, driver.ErrOutOfMemory) {
			t.Errorf("Alloc(%d): %v", n, err)
		}
	}
	if err := r.SetLimit(-1); err == nil {
		t.Error("a negative limit was accepted")
	}
	b := r.must(t, mib)
	if err := r.Close(); err != nil {
		t.Fatal(err)
	}
	r.Free(b)
	if _, err := r.Alloc(1); !errors.Is(err, ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
}

type boundedGate struct{ *testGate }

func (g boundedGate) Room() int64 { return g.bound - g.held }

func TestPagesShrinkUnderEveryKindOfBound(t *testing.T) {
	largest := func(capacity int64, bound func(*rig)) (n int64) {
		r := start(t, capacity)
		bound(r)
		r.Free(r.must(t, 2*mib))
		for range 20 {
			r.must(t, 100*mib)
		}
		for _, m := range r.arenas[large].pages {
			n = max(n, m.page.Size)
		}
		return n
	}
	roomy, tight := largest(80*gib, func(*rig) {}), largest(4*gib, func(*rig) {})
	limited := largest(80*gib, func(r *rig) { _ = r.SetLimit(4 * gib) })
	occupied := largest(80*gib, func(r *rig) { r.device.Occupy(76 * gib) })
	gated := largest(80*gib, func(r *rig) { r.gate.bound, r.cfg.Gate = 4*gib, boundedGate{r.gate} })
	if tight*2 > roomy || limited != tight || occupied != tight || gated != tight {
		t.Errorf("largest pages: roomy %d, tight %d, limited %d, occupied %d, gated %d", roomy, tight, limited, occupied, gated)
	}
}

func TestWaitingForAParkedBlockHoldsNoLock(t *testing.T) {
	r := start(t, 10*mib)
	r.Free(r.must(t, kib))
	keep := r.must(t, kib)
	resume := r.device.Stall(1)
	defer resume()
	e, err := r.fencer().Record(1)
	if err != nil {
		t.Fatal(err)
	}
	r.Park(r.must(t, 8*mib), []driver.Event{e})

	// One of the two waits for the event, and the other for the first.
	done := make(chan error, 2)
	for range 2 {
		go func() {
			_, err := r.Alloc(4 * mib)
			done <- err
		}()
	}
	testenv.Eventually(t, "a waiter", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.waiters == 1
	})
	r.Free(r.must(t, kib))
	r.Free(keep)
	if len(done) > 0 {
		t.Fatalf("Alloc returned %v while the stream was busy", <-done)
	}
	resume()
	if err := errors.Join(<-done, <-done); err != nil {
		t.Error(err)
	}
}

func TestManyGoroutines(t *testing.T) {
	r := start(t, 256*mib)
	var wg sync.WaitGroup
	for g := range byte(6) {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(uint64(g), 2))
			for i := range 200 {
				if err := r.useOnce(1+random.Int64N(16*mib>>(i%3*6)), g, i%4 == 0); err != nil {
					t.Error(err)
					return
				}
				if i%50 == 0 {
					if err := errors.Join(r.Trim(), r.SetExpandable(i%100 != 0)); err != nil {
						t.Error(err)
					}
				}
			}
		})
	}
	wg.Wait()
	if err := r.check(nil); err != nil {
		t.Error(err)
	}
}

func (r *rig) useOnce(n int64, mark byte, park bool) error {
	b, err := r.Alloc(n)
	if err != nil {
		return err
	}
	last, got := b.Addr+driver.Addr(n-1), []byte{0}
	if err := errors.Join(r.ctx.Write(last, []byte{mark}), r.ctx.Read(got, last)); err != nil {
		return err
	}
	if got[0] != mark {
		return errors.New("another goroutine wrote into this block")
	}
	if !park {
		r.Free(b)
		return nil
	}
	e, err := r.fencer().Record(driver.Stream(mark))
	r.Park(b, []driver.Event{e})
	return err
}

func BenchmarkHit(b *testing.B) {
	r := newRig(gib, "mapper")
	for b.Loop() {
		block, err := r.Alloc(4096)
		if err != nil {
			b.Fatal(err)
		}
		r.Free(block)
	}
}
