package library

import (
	"errors"
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/testenv"
)

// These are failures that users have reported of other tools.

func (r *rig) bytes(a berth.Allocator, size berth.Size) *berth.Tensor {
	r.t.Helper()
	x, err := a.Empty(berth.Uint8, int(size))
	r.ok(err)
	return x
}

func TestFreeingNeverWaitsForTheCollector(t *testing.T) {
	if !testenv.InChild(t) { // the collector is the whole process's
		return
	}
	r := newRig(t, berth.GiB)
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	for _, d := range []berth.Device{berth.CPU(), berth.CUDA(0)} {
		h := r.handle(d)
		r.ok(h.SetLimit(256 * berth.MiB))
		var first berth.Stats
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for step := range 2200 {
			s := berth.NewScope(h)
			r.bytes(s, 16*berth.MiB)
			if r.ok(s.Close()); step == 0 {
				first = h.Stats()
			}
		}
		runtime.ReadMemStats(&after)
		last := h.Stats()
		if last.PeakLive != 16*berth.MiB || last.PeakReserved != first.PeakReserved || last.DriverCalls != first.DriverCalls {
			t.Errorf("%v went from %+v to %+v", d, first, last)
		}
		if after.NumForcedGC != before.NumForcedGC {
			t.Errorf("%v forced %d collections", d, after.NumForcedGC-before.NumForcedGC)
		}
	}
}

func TestPanicInAScopeReleasesItsTensors(t *testing.T) {
	r := newRig(t, 64*berth.MiB)
	h := r.handle(berth.CUDA(0))
	r.bytes(r.scope(berth.CUDA(0)), berth.MiB)
	func() {
		defer func() { _ = recover() }()
		outer := berth.NewScope(h)
		defer outer.Close()
		r.bytes(outer, 2*berth.MiB)
		_, _ = berth.RetryBatch(t.Context(), outer, 1, func(inner *berth.Scope, _ int) error {
			r.bytes(inner, 4*berth.MiB)
			panic("interrupted")
		})
	}()
	if stats := h.Stats(); stats.Live != berth.MiB || stats.PeakLive != 7*berth.MiB {
		t.Errorf("got %+v", stats)
	}
}

func TestViewOutlivesItsParentAndSecondFreeHarmsNothing(t *testing.T) {
	r := newRig(t, 64*berth.MiB)
	h := r.handle(berth.CUDA(0))
	parent := r.floats(h, 1, 2, 3)
	view, err := parent.Rows(1, 3)
	r.ok(errors.Join(err, parent.Free()))
	r.holds(view, berth.CUDA(0), 2, 3)
	r.ok(view.Free())
	successor := r.floats(r.scope(berth.CUDA(0)), 7, 8, 9)
	r.fails(view.Free(), berth.ErrFreed, "freed")
	r.floats(r.scope(berth.CUDA(0)), 0, 0, 0)
	r.holds(successor, berth.CUDA(0), 7, 8, 9)
}

func TestSmallBlocksDoNotPinAHugeSegment(t *testing.T) {
	r := newRig(t, 24*berth.GiB)
	h, s := r.handle(berth.CUDA(0)), r.scope(berth.CUDA(0))
	r.ok(h.SetLimit(16 * berth.GiB))
	r.ok(r.bytes(s, 11*berth.GiB).Free())
	for range 30 {
		r.bytes(s, 16*berth.MiB)
	}
	r.bytes(s, 11*berth.GiB)
	if stats := h.Stats(); stats.PeakReserved > 16*berth.GiB || stats.Live != 11*berth.GiB+480*berth.MiB {
		t.Errorf("got %+v", stats)
	}
}

func TestOutOfMemoryShowsFragmentation(t *testing.T) {
	r := newRig(t, 20*berth.MiB)
	r.Occupy(berth.CUDA(0), 4*berth.MiB)
	s := r.scope(berth.CUDA(0))
	var alternate []*berth.Tensor
	for range 16 {
		r.bytes(s, 512*berth.KiB)
		alternate = append(alternate, r.bytes(s, 512*berth.KiB))
	}
	r.ok(berth.Free(alternate))
	_, err := s.Empty(berth.Uint8, int(berth.MiB))
	oom, ok := errors.AsType[*berth.OutOfMemoryError](err)
	if !ok || oom.Requested != berth.MiB || oom.Live != 8*berth.MiB || oom.Cached != 8*berth.MiB ||
		oom.LargestGap != 512*berth.KiB || oom.Others != 4*berth.MiB {
		t.Errorf("got %v", err)
	}
}

func TestWithoutExpandableSegmentsAllocationsArePlain(t *testing.T) {
	gpu := virtual.New(0, int64(berth.GiB))
	c := berth.DefaultConfig()
	c.Platform, c.LedgerDir = platform.Of(gpu), t.TempDir()
	m, err := berth.New(c)
	r := &rig{t: t, m: m}
	r.ok(err)
	h := r.handle(berth.CUDA(0))
	r.ok(h.SetExpandableSegments(false))
	tensors := []*berth.Tensor{r.bytes(h, berth.KiB), r.bytes(h, 30*berth.MiB)}
	if used := gpu.Usage(); used.Pages != 0 || used.Blocks == 0 {
		t.Errorf("the driver holds %+v", used)
	}
	r.ok(errors.Join(berth.Free(tensors), m.Close()))
}

func TestLoadingAndClosingReturnsEverything(t *testing.T) {
	r := newRig(t, 64*berth.MiB)
	weights := map[string][]float32{"embed": make([]float32, 300_000), "norm": make([]float32, 64)}
	for _, d := range []berth.Device{berth.CPU(), berth.CUDA(0)} {
		h := r.handle(d)
		for range 100 {
			model, err := berth.FromArrays[map[string]*berth.Tensor](h, weights)
			r.ok(errors.Join(err, berth.Free(model)))
		}
		r.ok(h.EmptyCache())
		if stats := h.Stats(); stats.Live != 0 || stats.Reserved != 0 || stats.Allocs != 200 || len(r.m.Live()) != 0 {
			t.Errorf("%v: %+v", d, stats)
		}
	}
}
