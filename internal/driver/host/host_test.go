package host

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/testenv"
)

const mib = 1 << 20

func open(t *testing.T, d driver.Device) *context {
	c := testenv.Must(d.Open()).(*context)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func TestSliceOutlivesItsContext(t *testing.T) {
	c := open(t, New())
	stale := c.Bytes(testenv.Must(c.Alloc(mib)), mib)
	stale[mib-1] = 7
	if err := c.Close(); err != nil {
		t.Fatal(err)
	}
	if stale[mib-1] != 0 {
		t.Error("the memory was not given back")
	}
	stale[0] = 1 // must not fault
}

func TestRangesPassToLaterContexts(t *testing.T) {
	seen := map[driver.Addr]bool{}
	for range 50 {
		c := open(t, New())
		seen[testenv.Must(c.Reserve(64*mib))] = true
		if err := c.Close(); err != nil {
			t.Fatal(err)
		}
	}
	if len(seen) > 2 { // the first may merge with an idle neighbour
		t.Errorf("50 contexts in turn used %d ranges", len(seen))
	}
}

func TestSpansNeverOverlapAndMergeAgain(t *testing.T) {
	var s space
	whole := testenv.Must(s.take(1024 * hugePage))
	put := func(r span) {
		if err := s.put(r); err != nil {
			t.Fatal(err)
		}
	}
	put(whole)
	var held []span
	r := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		if len(held) > 20 {
			i := r.IntN(len(held))
			put(held[i])
			held = slices.Delete(held, i, i+1)
		}
		n := 1 + r.Int64N(8*hugePage)
		got := testenv.Must(s.take(n))
		if got.size < n || got.addr%hugePage != 0 || slices.ContainsFunc(held, func(h span) bool { return h.addr < got.end() && got.addr < h.end() }) {
			t.Fatalf("%v for %d bytes, with %v held", got, n, held)
		}
		held = append(held, got)
	}
	for _, h := range held {
		put(h)
	}
	if !slices.Equal(s.idle, []span{whole}) {
		t.Errorf("idle: %v; want %v", s.idle, whole)
	}
}

func TestRefusesWhatWouldBeKilled(t *testing.T) {
	free := int64(64 * mib)
	c := open(t, &device{newRoom(func() (int64, int64, error) { return 128 * mib, free, nil })})
	a := testenv.Must(c.Reserve(256 * mib))
	pages := []driver.Page{testenv.Must(c.NewPage(64 * mib)), testenv.Must(c.NewPage(62 * mib)), testenv.Must(c.NewPage(2 * mib))}
	if _, err := c.NewPage(2 * mib); !errors.Is(err, driver.ErrOutOfMemory) {
		t.Errorf("a page beyond the total: %v", err)
	}
	if err := c.Map(a, pages); errors.Is(err, driver.ErrOutOfMemory) != freeIsBinding {
		t.Errorf("mapping more than is free: %v", err)
	}
	free = 128 * mib
	if err := c.Map(a, pages[:2]); err != nil {
		t.Errorf("once memory has been freed: %v", err)
	}
	for _, n := range []int64{129 * mib, math.MaxInt64} {
		if _, err := c.Alloc(n); !errors.Is(err, driver.ErrOutOfMemory) {
			t.Errorf("a block of %d bytes: %v", n, err)
		}
	}
}

func TestWrongAddressDiscardsNothing(t *testing.T) {
	c := open(t, New())
	block := testenv.Must(c.Alloc(hugePage))
	c.Bytes(block, 1)[0] = 7
	if c.Unmap(block, hugePage) == nil || c.Unreserve(block) == nil || open(t, New()).Free(block) == nil || c.Bytes(block, 1)[0] != 7 {
		t.Error("a block was treated as something else")
	}
}

func TestOneMeasurementServesABurstOfSmallRequests(t *testing.T) {
	measured, clock := 0, time.Now()
	r := newRoom(func() (int64, int64, error) { measured++; return 1024 * mib, 800 * mib, nil })
	r.now = func() time.Time { return clock }
	c := open(t, &device{r})
	for range 10 {
		testenv.Must(c.Alloc(2 * mib))
		if _, _, err := c.EstimateMemory(); err != nil || measured != 1 {
			t.Fatalf("measured %d times: %v", measured, err)
		}
	}
	clock = clock.Add(readingLifetime)
	if _, _, err := c.EstimateMemory(); err != nil || measured != 2 {
		t.Errorf("after a while it has measured %d times: %v", measured, err)
	}
}
