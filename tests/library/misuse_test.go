package library

import (
	"context"
	"errors"
	"io"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

// An error left unchecked, or a deferred call, meets the nil that a failed call returns.

func TestManagerThatNewDidNotMake(t *testing.T) {
	f := newFixture(t)
	x := testenv.Must(f.cpu.Empty(berth.Uint8))
	for _, m := range []*berth.Manager{nil, {}} {
		ctx, lease := t.Context(), berth.LeaseRequest{Bytes: 1}
		for _, err := range []error{
			second(m.Handle(berth.CPU())), second(m.Ensure("cpu")), m.Probe(berth.KindCPU), m.SetCurrent(berth.CPU()), m.SetCurrent(berth.Device{}),
			m.SetConfig(m.Config()), second(m.Send(ctx, x, berth.Request{})), second(m.Place(ctx, x, berth.Request{})),
			second(m.FindDevice(ctx, berth.Request{})), second(m.Acquire(ctx, lease)), second(m.TryAcquire(lease)),
		} {
			is(t, err, berth.ErrClosed)
		}
		is(t, second(m.CollectiveBackend()), berth.ErrUnavailable)
		is(t, m.Close(), nil)
		m.Log("nothing")
		m.LogMemory("nothing")
		if m.Current() != berth.CPU() || m.Select() != berth.CPU() || len(m.Devices()) != 1 || m.Available(berth.KindCPU) || m.Live() != nil {
			t.Errorf("it has the devices %v and the tensors %v", m.Devices(), m.Live())
		}
	}
}

func TestPlatformThatBerthtestDidNotMake(t *testing.T) {
	if _, err := berth.New(berth.Config{Platform: &berth.Platform{}}); err == nil {
		t.Error("it was accepted")
	}
}

func TestHandleThatNoManagerMade(t *testing.T) {
	for _, h := range []*berth.Handle{nil, {}} {
		for _, err := range []error{
			second(h.Empty(berth.Uint8)), second(h.Overdraft().Empty(berth.Uint8)), second(berth.NewScope(h).Empty(berth.Uint8)), second(h.UnsafeWrap(8, nil, berth.Uint8)),
			second(h.Memory()), h.Synchronize(), h.EmptyCache(), h.SetLimit(berth.MiB), h.SetExpandableSegments(true),
			h.WithEmptyCache(func(*berth.Scope) error { return nil }),
		} {
			is(t, err, berth.ErrClosed)
		}
		if h.ResetPeaks(); !h.Device().IsZero() || h.Info() != (berth.DeviceInfo{}) || h.Stats() != (berth.Stats{}) {
			t.Errorf("it is %q, %+v", h.Device(), h.Info())
		}
	}
}

func TestBufferAndLeaseThatWereNotGranted(t *testing.T) {
	for _, b := range []*berth.Buffer{nil, {}} {
		is(t, b.Release(), berth.ErrClosed)
		is(t, second(b.HostArray()), berth.ErrClosed)
		if b.Addr() != 0 || b.NBytes() != 0 || !b.Device().IsZero() {
			t.Errorf("it has %v on %q", b.NBytes(), b.Device())
		}
	}
	for _, l := range []*berth.Lease{nil, {}} {
		if is(t, l.Release(), nil); l.PerDevice() != 0 || len(l.Devices()) > 0 {
			t.Errorf("it has %v on %v", l.PerDevice(), l.Devices())
		}
	}
}

func TestNilArguments(t *testing.T) {
	f := newFixture(t)
	x := testenv.Must(f.cpu.Empty(berth.Uint8))
	var none context.Context
	for i, err := range []error{
		berth.Access[uint8](x, nil), f.cpu.WithEmptyCache(nil), second(x.ReadFrom(nil)), second(x.WriteTo(nil)),
		second(berth.RetryBatch(t.Context(), f.cpu, 1, nil)), second(berth.RetryBatch(none, f.cpu, 1, func(*berth.Scope, int) error { return nil })),
		second(f.Send(none, x, berth.Request{})), second(f.Place(none, x, berth.Request{})), second(f.FindDevice(none, berth.Request{})),
		second(f.Acquire(none, berth.LeaseRequest{Bytes: 1})),
	} {
		if err == nil || !strings.Contains(err.Error(), "is nil") {
			t.Errorf("call %d gave %v", i, err)
		}
	}
}

func TestEndedContextIsAnErrorWhetherOrNotAnythingWouldMove(t *testing.T) {
	f := newFixture(t)
	x := testenv.Must(f.gpu0.Empty(berth.Uint8))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for _, r := range []berth.Request{{}, {Device: berth.CUDA(0)}, {Device: berth.CUDA(1)}} {
		is(t, second(f.Send(ctx, x, r)), context.Canceled)
		is(t, second(f.Place(ctx, x, r)), context.Canceled)
		is(t, second(f.FindDevice(ctx, r)), context.Canceled)
	}
	wantLive(t, f.gpu0, 1)
}

// A stingy allocator gives one element, whatever is asked.
type stingy struct{ *berth.Handle }

func (s stingy) Empty(dt berth.DType, _ ...int) (*berth.Tensor, error) { return s.Handle.Empty(dt, 1) }

func TestAllocatorThatGivesTheWrongTensorOverrunsNothing(t *testing.T) {
	h := newFixture(t).cpu
	is(t, second(berth.FromSlice(stingy{h}, counting(1000))), berth.ErrShape)
	is(t, second(berth.FromArrays[*berth.Tensor](stingy{h}, counting(1000))), berth.ErrShape)
	is(t, second(berth.NewScope(stingy{h}).Empty(berth.Int32, 1000)), berth.ErrShape)
	wantLive(t, h, 0)
}

// Go ends the process when make cannot get its memory.
func TestCopyLargerThanTheHostIsAnError(t *testing.T) {
	f := newFixture(t)
	x := testenv.Must(f.gpu0.UnsafeWrap(4096, nil, berth.Uint8, 1<<46))
	is(t, second(berth.Values[uint8](x)), berth.ErrOutOfMemory)
	is(t, second(berth.ToArrays[berth.Array](x)), berth.ErrOutOfMemory)
	is(t, f.Close(), nil)
	is(t, second(x.ToArray()), berth.ErrFreed)
}

func TestTensorOfAClosedManagerCountsAsFreed(t *testing.T) {
	f := newFixture(t)
	x, held := testenv.Must(f.gpu0.Empty(berth.Uint8, 8)), testenv.Must(f.cpu.Empty(berth.Uint8, 8))
	held.SetName("held")
	b := testenv.Must(held.Borrow())
	if err := f.Close(); !errors.Is(err, berth.ErrBorrowed) || !strings.Contains(err.Error(), `"held"`) {
		t.Errorf("Close gave %v", err)
	}
	is(t, b.Release(), nil)
	is(t, second(berth.DeviceOf(x)), berth.ErrFreed)
	is(t, second(x.WriteTo(io.Discard)), berth.ErrFreed)
	if n := berth.SizeOf([]*berth.Tensor{x, held}); n != 0 {
		t.Errorf("they keep %v allocated", n)
	}
}

func TestConcurrentReleasesEndOneBorrow(t *testing.T) {
	f := newFixture(t)
	x := testenv.Must(f.gpu0.Empty(berth.Uint8, 8))
	kept := testenv.Must(x.Borrow())
	for range 100 {
		b := testenv.Must(x.BorrowOn(7))
		var wg sync.WaitGroup
		var ended atomic.Int32
		for range 4 {
			wg.Go(func() {
				if b.Release() == nil {
					ended.Add(1)
				}
			})
		}
		if wg.Wait(); ended.Load() != 1 {
			t.Fatalf("%d releases succeeded", ended.Load())
		}
	}
	is(t, x.Free(), nil)
	wantLive(t, f.gpu0, 8)
	is(t, kept.Release(), nil)
	wantLive(t, f.gpu0, 0)
}

func TestCloseAmidWorkLeavesNothing(t *testing.T) {
	for round := range 20 {
		f := newFixture(t)
		s := berth.NewScope(f.gpu0)
		var wg sync.WaitGroup
		for _, to := range f.handles() {
			wg.Go(func() {
				for step := range 40 { // any of these may find the scope or the Manager closed
					x, _ := s.Empty(berth.Uint8, 4096)
					_, _ = f.Send(t.Context(), x, berth.Request{Device: to.Device()})
					b, _ := x.BorrowOn(7)
					if step == round && to == f.gpu0 {
						wg.Go(func() { _ = s.Close() })
					} else if step == round {
						wg.Go(func() { _ = f.Close() })
					}
					runtime.Gosched()
					_ = b.Release()
				}
			})
		}
		wg.Wait()
		for _, h := range f.handles() {
			if stats := h.Stats(); stats.Reserved != 0 || stats.Tensors != 0 {
				t.Fatalf("%v is left with %+v", h.Device(), stats)
			}
		}
	}
}

func TestPanicInAccessEndsItsBorrow(t *testing.T) {
	h := newFixture(t).cpu
	x := testenv.Must(h.Empty(berth.Uint8, 8))
	func() {
		defer func() { _ = recover() }()
		_ = berth.Access(x, func([]uint8) error {
			is(t, x.Free(), nil)
			wantLive(t, h, 8)
			panic("interrupted")
		})
	}()
	wantLive(t, h, 0)
}

func TestPlacementErrorClaimsNoGap(t *testing.T) {
	f := newFixture(t)
	is(t, testenv.Must(f.gpu0.Empty(berth.Uint8, 8)).Free(), nil)
	_, err := f.FindDevice(t.Context(), berth.Request{Device: berth.CUDA(0), Bytes: berth.GiB})
	if is(t, err, berth.ErrOutOfMemory); !strings.Contains(err.Error(), "MiB cached, ") {
		t.Errorf("got %v", err)
	}
}
