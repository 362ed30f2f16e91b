package library

import (
	"bytes"
	"errors"
	"io"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/testenv"
)

func TestBadShapesAndTypes(t *testing.T) {
	h := newFixture(t).cpu
	is(t, second(h.Empty(berth.Float32, -1)), berth.ErrShape)
	is(t, second(h.Empty(berth.Float32, math.MaxInt/2, 3)), berth.ErrShape)
	is(t, second(h.Empty(berth.Float32, make([]int, 65)...)), berth.ErrShape)
	is(t, second(h.Empty(0, 1)), berth.ErrDType)
	is(t, second(h.Empty(berth.Uint8, math.MaxInt)), berth.ErrOutOfMemory)
	is(t, second(berth.FromSlice(h, []int32{1, 2, 3}, 2, 2)), berth.ErrShape)
	is(t, second(berth.Zeros(nil, berth.Float32)), berth.ErrClosed)
	is(t, second(berth.NewScope(nil).Empty(berth.Float32)), berth.ErrClosed)
	x := testenv.Must(berth.Zeros(h, berth.Float32, 2))
	is(t, second(berth.Values[int32](x)), berth.ErrDType)
	is(t, berth.Access(x, func([]float64) error { return nil }), berth.ErrDType)
	is(t, x.CopyFrom(testenv.Must(berth.Zeros(h, berth.Int32, 2))), berth.ErrDType)
	is(t, x.CopyFrom(testenv.Must(berth.Zeros(h, berth.Float32, 1, 2))), berth.ErrShape)
}

func TestUseAfterFree(t *testing.T) {
	f := newFixture(t)
	other := testenv.Must(f.cpu.Empty(berth.Int32, 4))
	freed := testenv.Must(f.cpu.Empty(berth.Int32, 4))
	is(t, freed.Free(), nil)
	for _, x := range []*berth.Tensor{freed, nil, {}} {
		for _, err := range []error{
			x.Free(), second(x.Reshape(4)), second(x.Rows(0, 1)), second(x.Bitcast(berth.Uint8)), second(x.Borrow()),
			second(x.Clone(f.cpu)), x.CopyFrom(other), other.CopyFrom(x), second(x.ToArray()), second(berth.Values[int32](x)),
			second(x.WriteTo(io.Discard)), second(x.ReadFrom(bytes.NewReader(nil))), berth.Access(x, func([]int32) error { return nil }),
		} {
			is(t, err, berth.ErrFreed)
		}
		if x.Pin(); x.Pinned() || x.String() == "" {
			t.Errorf("%v can be pinned", x)
		}
		is(t, berth.Free(x), nil)
	}
	is(t, other.Free(), nil)
	wantLive(t, f.cpu, 0)
}

func TestViewsHoldTheStorage(t *testing.T) {
	for _, h := range newFixture(t).handles() {
		x := testenv.Must(berth.FromSlice(h, counting(12), 4, 3))
		rows := testenv.Must(x.Rows(1, 3))
		flat := testenv.Must(rows.Reshape(-1))
		raw := testenv.Must(flat.Bitcast(berth.Uint8))
		is(t, berth.Free(x, rows), nil)
		if got := testenv.Must(berth.Values[int32](flat)); !slices.Equal(got, []int32{3, 4, 5, 6, 7, 8}) {
			t.Errorf("on %s the rows are %v", h.Device(), got)
		}
		if got := testenv.Must(berth.Values[uint8](raw)); len(got) != 24 || got[4] != 4 {
			t.Errorf("on %s the bytes are %v", h.Device(), got)
		}
		odd := testenv.Must(raw.Rows(1, 5))
		for _, err := range []error{
			second(odd.Bitcast(berth.Int32)), second(odd.Bitcast(berth.Int64)), second(flat.Reshape(4)), second(flat.Reshape(-1, 4)),
			second(flat.Reshape(-1, -1)), second(flat.Reshape(0, -1)), second(flat.Rows(2, 7)), second(flat.Rows(-1, 1)),
		} {
			is(t, err, berth.ErrShape)
		}
		wantLive(t, h, 48)
		is(t, berth.Free(flat, raw, odd), nil)
		is(t, flat.Free(), berth.ErrFreed)
		wantLive(t, h, 0)
	}
}

func TestCopiesBetweenAnyDevices(t *testing.T) {
	f := newFixture(t)
	for _, n := range []int{0, 1, 9<<20/4 + 1} {
		want := testenv.Must(berth.ArrayOf(counting(n))).Data
		for _, from := range f.handles() {
			for _, to := range f.handles() {
				src := testenv.Must(from.Empty(berth.Int32, n))
				is(t, second(src.ReadFrom(bytes.NewReader(want))), nil)
				dst := testenv.Must(src.Clone(to))
				var got bytes.Buffer
				is(t, second(dst.WriteTo(&got)), nil)
				if !bytes.Equal(got.Bytes(), want) {
					t.Errorf("%d elements changed from %s to %s", n, from.Device(), to.Device())
				}
				is(t, berth.Free(src, dst), nil)
			}
		}
	}
}

func TestOverlappingCopy(t *testing.T) {
	const n = 5 << 20 / 4
	for _, h := range newFixture(t).handles()[:2] {
		for _, shift := range [][2]int{{0, 1}, {1, 0}} {
			s := berth.NewScope(h)
			want := counting(n + 1)
			x := testenv.Must(berth.FromSlice(s, want))
			is(t, testenv.Must(x.Rows(shift[0], shift[0]+n)).CopyFrom(testenv.Must(x.Rows(shift[1], shift[1]+n))), nil)
			copy(want[shift[0]:], want[shift[1]:shift[1]+n])
			if !slices.Equal(testenv.Must(berth.Values[int32](x)), want) {
				t.Errorf("wrong elements on %s after a shift of %v", h.Device(), shift)
			}
			is(t, s.Close(), nil)
		}
	}
}

func TestShortRead(t *testing.T) {
	for _, h := range newFixture(t).handles() {
		for _, have := range []int{0, 5} {
			n, err := testenv.Must(h.Empty(berth.Int32, 4)).ReadFrom(bytes.NewReader(make([]byte, have)))
			if is(t, err, io.ErrUnexpectedEOF); n != int64(have) {
				t.Errorf("read %d bytes; want %d", n, have)
			}
		}
	}
}

func TestBorrowOutlivesFreeAndClose(t *testing.T) {
	f := newFixture(t)
	x, y := testenv.Must(berth.FromSlice(f.cpu, counting(4))), testenv.Must(f.gpu0.Empty(berth.Int32, 4))
	is(t, berth.Access(y, func([]int32) error { return nil }), berth.ErrNotHost)
	b := testenv.Must(x.Borrow())
	is(t, x.Free(), nil)
	wantLive(t, f.cpu, 16)
	is(t, f.Close(), berth.ErrBorrowed)
	if got := testenv.Must(berth.Elements[int32](testenv.Must(b.HostArray()))); !slices.Equal(got, counting(4)) || cap(got) != 4 {
		t.Errorf("the borrowed elements are %v with capacity %d", got, cap(got))
	}
	is(t, b.Release(), nil)
	is(t, b.Release(), berth.ErrClosed)
	is(t, second(b.HostArray()), berth.ErrClosed)
	is(t, second(y.Borrow()), berth.ErrFreed)
	is(t, second(y.Borrow()), berth.ErrClosed)
	is(t, y.Free(), nil)
	is(t, second(f.cpu.Empty(berth.Int32)), berth.ErrClosed)
	is(t, second(f.gpu1.Empty(berth.Int32)), berth.ErrClosed)
	if reserved, usage := f.cpu.Stats().Reserved, f.gpu[0].Usage(); reserved != 0 || usage != (virtual.Usage{}) {
		t.Errorf("after Close the host has %s and the GPU %+v", reserved, usage)
	}
}

func TestBlockIsNotReusedUnderAStream(t *testing.T) {
	f := newFixture(t)
	x := testenv.Must(f.gpu0.Empty(berth.Uint8, 4096))
	resume := f.gpu[0].Stall(7)
	var addr uintptr
	for range 2 { // a second borrow on the same stream does not wait for the first
		b := testenv.Must(x.BorrowOn(7))
		addr = b.Addr()
		is(t, b.Release(), nil)
	}
	is(t, x.Free(), nil)
	next := testenv.Must(testenv.Must(f.gpu0.Empty(berth.Uint8, 4096)).Borrow())
	if next.Addr() == addr {
		t.Error("the block was reused while the stream was still at work")
	}
	resume()
	is(t, next.Release(), nil)
	is(t, f.Close(), nil)
	if usage := f.gpu[0].Usage(); usage != (virtual.Usage{}) {
		t.Errorf("left on the device: %+v", usage)
	}
}

func TestWrappedMemoryIsReleasedOnce(t *testing.T) {
	f := newFixture(t)
	b := testenv.Must(testenv.Must(berth.FromSlice(f.cpu, counting(4))).Borrow())
	released := 0
	is(t, second(f.cpu.UnsafeWrap(b.Addr()+1, func() { released++ }, berth.Int32, 2)), berth.ErrDType)
	x := testenv.Must(f.cpu.UnsafeWrap(b.Addr(), func() { released++ }, berth.Int32, 4))
	view := testenv.Must(x.Rows(2, 4))
	is(t, second(f.Send(t.Context(), x, berth.Request{Device: berth.CUDA(0)})), berth.ErrPinned)
	is(t, x.Free(), nil)
	if got := testenv.Must(berth.Values[int32](view)); !slices.Equal(got, []int32{2, 3}) || released != 0 {
		t.Errorf("got %v after %d releases", got, released)
	}
	is(t, errors.Join(view.Free(), b.Release(), f.Close()), nil)
	if released != 1 {
		t.Errorf("released %d times", released)
	}
}

func TestDroppedValuesAreLeaks(t *testing.T) {
	f := newFixture(t)
	kept := func() *berth.Tensor {
		testenv.Must(f.gpu0.Empty(berth.Uint8, 100))
		testenv.Must(berth.NewScope(f.gpu0).Empty(berth.Uint8, 200))
		s := berth.NewScope(f.gpu0)
		testenv.Must(testenv.Must(s.Empty(berth.Uint8, 400)).Borrow())
		is(t, s.Close(), nil)
		return testenv.Must(berth.NewScope(f.gpu1).Empty(berth.Uint8, 800))
	}()
	testenv.Eventually(t, "three leaks", func() bool {
		runtime.GC()
		s := f.gpu0.Stats()
		return s.Leaks == 3 && s.Live == 400
	})
	wantLive(t, f.gpu1, 800) // a tensor keeps its dropped scope from being reclaimed
	is(t, kept.Free(), nil)
}

func TestOutOfMemoryGivesTheFigures(t *testing.T) {
	f := newFixture(t)
	defer f.gpu[0].Occupy(16 << 20)()
	s := berth.NewScope(f.gpu0)
	defer s.Close()
	var blocks []*berth.Tensor
	for range 96 {
		blocks = append(blocks, testenv.Must(s.Empty(berth.Uint8, 512<<10)))
	}
	for i := 0; i < len(blocks); i += 2 {
		is(t, blocks[i].Free(), nil)
	}
	var got *berth.OutOfMemoryError
	if _, err := s.Empty(berth.Uint8, 8<<20); !errors.As(err, &got) {
		t.Fatalf("got %v", err)
	}
	want := berth.OutOfMemoryError{Device: berth.CUDA(0), Requested: 8 * berth.MiB, Total: 64 * berth.MiB, Live: 24 * berth.MiB, Cached: 24 * berth.MiB, LargestGap: 512 * berth.KiB, Others: 16 * berth.MiB}
	if *got != want || f.gpu0.Stats().OOMs != 1 {
		t.Errorf("got %v\nwant %v", got, &want)
	}
}

func TestOverdraftPassesTheLimit(t *testing.T) {
	h := newFixture(t).gpu0
	is(t, h.SetLimit(4*berth.MiB), nil)
	is(t, second(h.Empty(berth.Uint8, 8<<20)), berth.ErrOutOfMemory)
	is(t, testenv.Must(h.Overdraft().Empty(berth.Uint8, 8<<20)).Free(), nil)
	if n := h.Stats().Overdrafts; n != 1 {
		t.Errorf("%d overdrafts; want 1", n)
	}
}
