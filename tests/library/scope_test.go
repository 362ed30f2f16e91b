package library

import (
	"slices"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

func TestScopesNest(t *testing.T) {
	h := newFixture(t).gpu0
	outer := berth.NewScope(h)
	inner, open := berth.NewScope(outer), berth.NewScope(outer)
	a, b := testenv.Must(inner.Empty(berth.Uint8, 1)), testenv.Must(inner.Empty(berth.Uint8, 2))
	testenv.Must(testenv.Must(inner.Empty(berth.Uint8, 4)).Reshape(2, 2))
	testenv.Must(open.Empty(berth.Uint8, 8))
	is(t, inner.Keep([]*berth.Tensor{a, b}), nil)
	is(t, inner.Keep(a), nil) // it is no longer inner's, so it stays with outer
	is(t, inner.Close(), nil)
	wantLive(t, h, 11)
	is(t, outer.Keep(b), nil)
	is(t, outer.Close(), nil)
	wantLive(t, h, 2)
	is(t, second(open.Empty(berth.Uint8)), berth.ErrClosed)
	is(t, second(berth.NewScope(outer).Empty(berth.Uint8)), berth.ErrClosed)
	is(t, outer.Track("b", b), berth.ErrClosed)
	is(t, outer.Close(), nil)
	is(t, a.Free(), berth.ErrFreed)
	is(t, b.Free(), nil)
}

func TestScopeOnAnotherAllocator(t *testing.T) {
	h := newFixture(t).gpu0
	s := berth.NewScope(h.Overdraft())
	testenv.Must(s.Empty(berth.Uint8, 8))
	is(t, s.Close(), nil)
	wantLive(t, h, 0)
}

func TestCleanupSparesEveryNameOfATiedTensor(t *testing.T) {
	h := newFixture(t).gpu0
	s := berth.NewScope(h)
	defer s.Close()
	tied, base := testenv.Must(h.Empty(berth.Uint8, 1)), testenv.Must(h.Empty(berth.Uint8, 2))
	is(t, s.Track("m", map[string]*berth.Tensor{"embed": tied, "head": tied, "header": base, "view": testenv.Must(base.Reshape(1, 2))}), nil)
	is(t, s.Track("rate", 0.1), nil)
	if _, err := s.Cleanup("m.hea"); err == nil {
		t.Fatal("an unknown exclusion was accepted")
	}
	wantLive(t, h, 3)
	r := testenv.Must(s.Cleanup("m.head", "rate"))
	if len(r.Freed) != 1 || r.Freed[0].Name != "m.header" || r.Bytes != 2 || !slices.Equal(r.Excluded, []string{"m.head", "rate"}) {
		t.Errorf("got\n%s", r)
	}
	wantLive(t, h, 1)
}

func BenchmarkScopedTensor(b *testing.B) {
	s := berth.NewScope(newFixture(b).cpu)
	defer s.Close()
	for b.Loop() {
		if err := testenv.Must(s.Empty(berth.Float32, 64, 64)).Free(); err != nil {
			b.Fatal(err)
		}
	}
}

func TestCloseFreesEveryKindOfTensor(t *testing.T) {
	f := newFixture(t)
	s := berth.NewScope(f.gpu0)
	var buffers []*berth.Buffer
	for i := range 200 {
		x := testenv.Must(s.Empty(berth.Uint8, i%7)) // some hold no bytes
		switch i % 5 {
		case 0:
			is(t, s.Track("", testenv.Must(f.gpu1.Empty(berth.Uint8, 1))), nil)
		case 1:
			testenv.Must(x.Reshape(i%7, 1, 1, 1, 1))
		case 2:
			buffers = append(buffers, testenv.Must(x.Borrow()))
		case 3:
			is(t, x.Free(), nil)
		}
	}
	is(t, s.Close(), nil)
	if got := len(f.Live()); got != len(buffers) {
		t.Fatalf("%d storages outlive the scope; want the %d that are borrowed", got, len(buffers))
	}
	for _, b := range buffers {
		is(t, b.Release(), nil)
	}
	wantLive(t, f.gpu0, 0)
	wantLive(t, f.gpu1, 0)
}

func TestLiveIsOldestFirstAcrossDevices(t *testing.T) {
	f := newFixture(t)
	s := berth.NewScope(f.cpu)
	defer s.Close()
	const n = 3000
	for i := range n {
		h := f.cpu
		if i < 9 || i > n-9 {
			h = f.handles()[i%3]
		}
		is(t, s.Track("", testenv.Must(h.Empty(berth.Uint8, i))), nil)
	}
	for i, info := range f.Live() {
		if info.Bytes != berth.Size(i) {
			t.Fatalf("entry %d is the tensor made as number %d", i, info.Bytes)
		}
	}
}

func TestATensorOfAClosedManagerStopsTrackAndKeep(t *testing.T) {
	h, closed := newFixture(t).gpu0, newFixture(t)
	dead := testenv.Must(closed.cpu.Empty(berth.Uint8))
	is(t, closed.Close(), nil)
	s := berth.NewScope(h)
	mine, scoped := testenv.Must(h.Empty(berth.Uint8, 1)), testenv.Must(s.Empty(berth.Uint8, 2))
	is(t, s.Track("x", []*berth.Tensor{mine, dead}), berth.ErrFreed)
	is(t, s.Keep([]*berth.Tensor{scoped, dead}), berth.ErrFreed)
	is(t, s.Close(), nil)
	wantLive(t, h, 1)
	is(t, mine.Free(), nil)
}

func TestAScopedTensorIsTwoGoObjects(t *testing.T) {
	s := berth.NewScope(newFixture(t).gpu0)
	defer s.Close()
	if n := testing.AllocsPerRun(1000, func() { is(t, testenv.Must(s.Empty(berth.Float32, 2, 3)).Free(), nil) }); n > 2 {
		t.Errorf("making and freeing takes %v allocations; want the Tensor and its storage", n)
	}
}
