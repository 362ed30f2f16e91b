package library

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

const mib = int(berth.MiB)

func limited(t *testing.T, limit berth.Size) (*rig, *berth.Handle) {
	r := newRig(t, 64*berth.MiB)
	h := r.handle(berth.CUDA(0))
	r.ok(h.SetLimit(limit))
	return r, h
}

type grant struct {
	scope *berth.Scope
	err   error
}

// queue returns once a reservation of n bytes is in line.
func queue(ctx context.Context, t *testing.T, h *berth.Handle, n berth.Size) <-chan grant {
	t.Helper()
	before := h.Stats().Waiting
	done := make(chan grant, 1)
	go func() {
		s, err := h.Reserve(ctx, n)
		done <- grant{s, err}
	}()
	testenv.Eventually(t, "the reservation to be in line", func() bool { return h.Stats().Waiting > before })
	return done
}

func wantSetAside(t *testing.T, h *berth.Handle, want berth.Size) {
	t.Helper()
	if got := h.Stats().SetAside; got != want {
		t.Fatalf("%s is set aside; want %s", got, want)
	}
}

func TestReservationIsKeptForItsScope(t *testing.T) {
	r, h := limited(t, 16*berth.MiB)
	s := testenv.Must(h.Reserve(t.Context(), 12*berth.MiB))
	wantRoom(t, h, 4*berth.MiB)
	r.fails(second(h.Empty(berth.Uint8, 5*mib)), berth.ErrOutOfMemory, "12.0 MiB set aside")
	r.fails(second(h.TryReserve(5*berth.MiB)), berth.ErrOutOfMemory, "limit")
	outside := r.bytes(h, 4*berth.MiB)

	for range 3 { // a loop draws on the same bytes each time
		step := berth.NewScope(s)
		r.bytes(step, 8*berth.MiB)
		if step.SetAside() != 4*berth.MiB {
			t.Fatalf("%s is left", step.SetAside())
		}
		is(t, second(step.Empty(berth.Uint8, 5*mib)), berth.ErrOutOfMemory)
		r.ok(step.Close())
		wantSetAside(t, h, 12*berth.MiB)
	}
	r.ok(outside.Free())
	kept := r.bytes(s, 14*berth.MiB) // beyond the reservation, where there is room
	wantSetAside(t, h, 0)
	r.ok(errors.Join(s.Keep(kept), s.Close(), kept.Free()))
	wantSetAside(t, h, 0)
	wantLive(t, h, 0)
}

func TestGapsDoNotRefuseAReservedTensor(t *testing.T) {
	r, h := limited(t, 8*berth.MiB)
	holder := r.scope(berth.CUDA(0))
	var alternate []*berth.Tensor
	for range 8 {
		r.bytes(holder, 512*berth.KiB)
		alternate = append(alternate, r.bytes(holder, 512*berth.KiB))
	}
	r.ok(berth.Free(alternate))
	is(t, second(h.Empty(berth.Uint8, 4*mib)), berth.ErrOutOfMemory)
	s := testenv.Must(h.Reserve(t.Context(), 4*berth.MiB))
	r.bytes(s, 4*berth.MiB)
	r.ok(s.Close())
}

func TestReservationsAreServedInOrderOfArrival(t *testing.T) {
	r, h := limited(t, 16*berth.MiB)
	first := testenv.Must(h.Reserve(t.Context(), 10*berth.MiB))
	ctx, cancel := context.WithCancel(t.Context())
	cancelled := queue(ctx, t, h, 16*berth.MiB)
	large := queue(t.Context(), t, h, 15*berth.MiB)
	small := queue(t.Context(), t, h, 2*berth.MiB) // it would fit now
	r.fails(second(h.Reserve(t.Context(), 17*berth.MiB)), berth.ErrOutOfMemory, "limit")
	r.ok(testenv.Must(h.TryReserve(berth.MiB)).Close())

	cancel()
	err := (<-cancelled).err
	r.fails(err, context.Canceled, "stopped waiting")
	if full, ok := errors.AsType[*berth.OutOfMemoryError](err); !ok || full.SetAside != 10*berth.MiB {
		t.Errorf("got %v", err)
	}
	r.ok(first.Close())
	granted := <-large
	wantSetAside(t, h, 15*berth.MiB)
	r.ok(errors.Join(granted.err, granted.scope.Close()))
	granted = <-small
	r.ok(errors.Join(granted.err, granted.scope.Close()))
}

func TestReserveWithoutALimitWaitsForTheDevice(t *testing.T) {
	r, h := limited(t, 0)
	r.fails(second(h.Reserve(t.Context(), 65*berth.MiB)), berth.ErrOutOfMemory, "whole device")
	vacate := r.Occupy(berth.CUDA(0), 60*berth.MiB)
	time.Sleep(60 * time.Millisecond) // at least, so that the reading from above is too old
	waiting := queue(t.Context(), t, h, 30*berth.MiB)
	vacate()
	granted := <-waiting
	r.ok(granted.err)
	is(t, second(h.Empty(berth.Uint8, 40*mib)), berth.ErrOutOfMemory)

	closed := queue(t.Context(), t, h, 40*berth.MiB)
	r.ok(r.m.Close())
	is(t, (<-closed).err, berth.ErrClosed)
	r.ok(granted.scope.Close())
}

func TestManyRequestsUnderATightLimitAllFinish(t *testing.T) {
	_, h := limited(t, 12*berth.MiB)
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() {
			for range 50 {
				s, err := h.Reserve(t.Context(), 4*berth.MiB)
				err = errors.Join(err, second(s.Empty(berth.Uint8, 2*mib)), second(s.Empty(berth.Uint8, 2*mib)))
				runtime.Gosched()
				if err := errors.Join(err, s.Close()); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	if stats := h.Stats(); stats.PeakLive > 12*berth.MiB || stats.SetAside != 0 || stats.Waiting != 0 || stats.OOMs != 0 {
		t.Errorf("got %+v", stats)
	}
}

func TestKeepFreeLeavesRoomBesideOtherReservations(t *testing.T) {
	r, h := limited(t, 16*berth.MiB)
	h.KeepFree(8 * berth.MiB)
	r.ok(testenv.Must(h.Reserve(t.Context(), 16*berth.MiB)).Close()) // alone, it may take all
	first := testenv.Must(h.Reserve(t.Context(), 6*berth.MiB))
	waiting := queue(t.Context(), t, h, 4*berth.MiB)
	r.ok(testenv.Must(h.TryReserve(10 * berth.MiB)).Close())
	first.Unreserve()
	granted := <-waiting
	r.ok(errors.Join(granted.err, granted.scope.Close(), first.Close()))
}

func TestPressureEvictsOnlyWhatItMust(t *testing.T) {
	r, h := limited(t, 16*berth.MiB)
	var idle []*berth.Tensor
	for range 4 {
		idle = append(idle, r.bytes(h, 4*berth.MiB))
	}
	remove := h.OnPressure(func() bool {
		oldest := idle[0]
		idle = idle[1:]
		return oldest.Free() == nil
	})
	s := testenv.Must(h.Reserve(t.Context(), 4*berth.MiB))
	x := r.bytes(h, 4*berth.MiB)
	is(t, second(h.Empty(berth.Uint8, 17*mib)), berth.ErrOutOfMemory) // it could never fit
	remove()
	is(t, second(h.Empty(berth.Uint8, 4*mib)), berth.ErrOutOfMemory)
	if len(idle) != 2 {
		t.Errorf("%d of 4 are left; want 2", len(idle))
	}
	r.ok(errors.Join(s.Close(), berth.Free(x, idle)))
}

func TestChargeCountsAnotherLibrarysMemory(t *testing.T) {
	r, h := limited(t, 16*berth.MiB)
	r.ok(r.bytes(h, 16*berth.MiB).Free()) // this fills the cache
	s := testenv.Must(h.Reserve(t.Context(), 14*berth.MiB))
	release := testenv.Must(s.Charge("llama.gguf", 12*berth.MiB))
	wantSetAside(t, h, 2*berth.MiB)
	s.Unreserve()
	stats, live := h.Stats(), r.m.Live()
	if stats.Live != 12*berth.MiB || stats.Charged != stats.Live || stats.PeakReserved > 16*berth.MiB || stats.Overdrafts != 0 ||
		len(live) != 1 || live[0].Name != "llama.gguf" {
		t.Errorf("got %+v and %v", stats, live)
	}
	is(t, second(h.Empty(berth.Uint8, 6*mib)), berth.ErrOutOfMemory)
	waiting := queue(t.Context(), t, h, 8*berth.MiB)
	release()
	release()
	granted := <-waiting
	r.ok(errors.Join(granted.err, granted.scope.Close()))

	testenv.Must(s.Charge("too much", 20*berth.MiB))
	r.fails(second(s.Charge("wrong", -1)), nil, "negative")
	r.ok(errors.Join(s.Close(), h.EmptyCache()))
	if stats := h.Stats(); stats.Live != 0 || stats.Reserved != 0 || stats.Charged != 0 || stats.Overdrafts != 1 {
		t.Errorf("got %+v", stats)
	}
}

func TestOverdraftDrawsOnAReservation(t *testing.T) {
	r, h := limited(t, 16*berth.MiB)
	s := testenv.Must(h.Reserve(t.Context(), 8*berth.MiB))
	x := r.bytes(s.Overdraft(), 6*berth.MiB)
	wantSetAside(t, h, 2*berth.MiB)
	r.ok(s.Close())
	wantLive(t, h, 6*berth.MiB)
	r.ok(x.Free())
	wantSetAside(t, h, 0)
}

func TestDroppedReservationIsALeak(t *testing.T) {
	h := newFixture(t).gpu0
	testenv.Must(h.Reserve(t.Context(), berth.MiB))
	testenv.Eventually(t, "the leak", func() bool {
		runtime.GC()
		return h.Stats().Leaks == 1
	})
	wantSetAside(t, h, 0)
}

func forcedCollections() uint32 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.NumForcedGC
}

func TestRefusalsDoNotEachCollectGarbage(t *testing.T) {
	r, h := limited(t, 4*berth.MiB)
	r.bytes(r.scope(berth.CUDA(0)), 4*berth.MiB)
	heap := make([]*int, 1<<20)
	for i := range heap {
		heap[i] = new(int)
	}
	before := forcedCollections()
	for range 500 {
		is(t, second(h.Empty(berth.Uint8, mib)), berth.ErrOutOfMemory)
	}
	if n := forcedCollections() - before; n > 100 {
		t.Errorf("500 refusals forced %d collections", n)
	}
	runtime.KeepAlive(heap)
}

func TestAProgramThatDropsItsTensorsIsNeverRefused(t *testing.T) {
	h := newFixture(t).gpu0
	for range 100 {
		is(t, second(h.Empty(berth.Uint8, 40*mib)), nil)
	}
}

func TestARequestsScopeOwnsItsViews(t *testing.T) {
	r, h := limited(t, 0)
	table := r.floats(r.scope(berth.CUDA(0)), 1, 2, 3)
	request := berth.NewScope(h)
	row := testenv.Must(testenv.Must(request.View(table)).Rows(1, 2))
	testenv.Must(r.m.Send(t.Context(), row, berth.Request{Device: berth.CPU()}))
	r.holds(row, berth.CPU(), 2)
	host := r.handle(berth.CPU())
	if host.Stats().Views != 2 || h.Stats().Views != 0 {
		t.Errorf("there are %d views on the host and %d on the GPU", host.Stats().Views, h.Stats().Views)
	}
	r.ok(request.Close())
	is(t, row.Free(), berth.ErrFreed)
	r.holds(table, berth.CPU(), 1, 2, 3)
	if n := host.Stats().Views; n != 0 {
		t.Errorf("%d views are left", n)
	}
}

func TestDroppedViewsOfALongLivedTensorDoNotPileUp(t *testing.T) {
	r, h := limited(t, 0)
	table := r.floats(r.scope(berth.CUDA(0)), 1, 2, 3)
	var kept *berth.Tensor
	for range 10_000 {
		kept = testenv.Must(table.Rows(1, 2))
	}
	testenv.Eventually(t, "the dropped views to be freed", func() bool {
		runtime.GC()
		return h.Stats().Views < 100
	})
	r.holds(kept, berth.CUDA(0), 2)
}
