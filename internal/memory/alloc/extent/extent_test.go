package extent

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

// check walks the bins and returns the bytes free.
func (x *Index) check() (free int64, err error) {
	for b, r := range x.heads {
		if (r != 0) != (x.words[b/64]>>(b%64)&1 == 1) || (x.words[b/64] != 0) != (x.top>>(b/64)&1 == 1) {
			return 0, fmt.Errorf("the bitmaps are wrong about bin %d", b)
		}
		for up := Ref(0); r != 0; up, r = r, x.nodes[r].down {
			n := x.nodes[r]
			prev, next := x.nodes[n.prev], x.nodes[n.next]
			switch {
			case !n.free || n.up != up || int(n.bin) != b || binOf(n.size) != n.bin || n.ready < 0 || n.ready > n.size:
				return 0, fmt.Errorf("%+v is in bin %d", n, b)
			case n.prev != 0 && (prev.free || prev.next != r || prev.addr+prev.size != n.addr),
				n.next != 0 && (next.free || next.prev != r || n.addr+n.size != next.addr):
				return 0, fmt.Errorf("%+v lies between %+v and %+v", n, prev, next)
			}
			free += n.size
		}
	}
	return free, nil
}

func (x *Index) take(size int64) (Ref, int64) { return x.Take(x.Fit(size), size) }

func TestBinsRiseWithSize(t *testing.T) {
	last := uint16(0)
	for size := int64(Step); size < math.MaxInt64/2; size += max(Step, size/40/Step*Step) {
		b := binOf(size)
		if b != last && b != last+1 || b >= binCount {
			t.Fatalf("size %d is in bin %d, after bin %d", size, b, last)
		}
		last = b
	}
}

func TestFreedSizeIsFoundAgain(t *testing.T) {
	var x Index
	x.AddRegion(0, 1<<30, 1<<30)
	const size = 1001 * Step // not the least size of its bin
	r, addr := x.take(size)
	x.take(Step)
	x.Release(r)
	if _, again := x.take(size); again != addr {
		t.Errorf("taken at %d, not at %d", again, addr)
	}
}

func TestReadinessFollowsSplitsAndMerges(t *testing.T) {
	var x Index
	x.AddRegion(0, 100*Step, 30*Step)
	a, _ := x.take(10 * Step)
	b, _ := x.take(10 * Step)
	if r, _ := x.take(11 * Step); r != 0 {
		t.Fatal("took space that is not ready")
	}
	x.Release(a)
	x.SetReady(a, 4*Step)
	x.Release(b)
	if e := x.At(x.Fit(Step)); e.Size != 100*Step || e.Ready != 4*Step {
		t.Errorf("%+v", e)
	}
}

func TestRandomUseMergesBackIntoWholeRegions(t *testing.T) {
	const region = 1 << 24
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 0))
		var x Index
		x.AddRegion(0, region, region)
		x.AddRegion(region, region, region)
		var used []Ref
		free := int64(2 * region)
		for step := 0; step < 1000 || len(used) > 0; step++ {
			if step < 1000 && random.IntN(5) < 3 {
				size := Step * (1 + random.Int64N(1<<random.IntN(13)))
				if r, _ := x.take(size); r != 0 {
					used, free = append(used, r), free-size
				}
			} else if len(used) > 0 {
				i := random.IntN(len(used))
				free += x.At(used[i]).Size
				x.Release(used[i])
				used = slices.Delete(used, i, i+1)
			}
			if got, err := x.check(); err != nil || got != free {
				t.Fatalf("seed %d, step %d: %d bytes free, want %d: %v", seed, step, got, free, err)
			}
		}
		for _, refs := range [][]Ref{slices.Collect(x.Ascending(region)), slices.Collect(x.Descending())} {
			if len(refs) != 2 || x.At(refs[0]).Ready != region || x.At(refs[1]).Ready != region {
				t.Fatalf("seed %d: %d free extents are left", seed, len(refs))
			}
		}
	}
}
