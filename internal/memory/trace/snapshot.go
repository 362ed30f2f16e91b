package trace

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// A snapshot is the allocator's state at one moment, its segments, and perhaps
// the history that led there. The history may start mid-run, so the start is
// worked out from both ends: a block was there before the first record if it is
// freed without being allocated, or is in the segments and never in the history.
// Those blocks open the trace.
//
// A block counts until its free has completed, since only then can it be reused.

// A Snapshot is what PyTorch's allocator held on one GPU.
type Snapshot struct {
	GPU    int
	Others []int // the other GPUs in the file

	// At the moment of the snapshot. The last five add up to Reserved.
	Reserved   int64
	Live       int64 // as requested
	Rounding   int64 // in live blocks, beyond what was requested
	Awaiting   int64 // freed, but still in use by a stream
	Fragmented int64 // free, but held in place by a live neighbour
	Releasable int64 // what empty_cache would give back

	LargestGap int64
	Lines      []Line // who holds Live, largest first

	// Over the history. Without one, these describe the moment of the snapshot.
	History      int // allocations and frees recorded
	Before       int // events that open the trace, for blocks older than the history
	PeakReserved int64
	PeakLines    []Line  // who holds the trace's PeakLive, largest first
	Steps        []Step  // reserved bytes over the trace
	OOMs         []int64 // the sizes of refused requests
}

// A Step says that from one event of the trace on, so much was reserved.
type Step struct {
	Event    int
	Reserved int64
}

// A Site is a line of a program. It is zero where no stack was recorded.
type Site struct {
	File     string
	Line     int
	Function string
	Via      string // "file:line" in the library that the line called, if it called one
}

// A Line is the memory held by the allocations of one Site.
type Line struct {
	Site
	Bytes  int64
	Blocks int
}

// A gpuRecord is one GPU's part of a snapshot file.
type gpuRecord struct {
	snapshot Snapshot // the figures at the moment of the snapshot
	blocks   []entry  // not free at that moment
	live     []entry  // those of them that a tensor holds
	history  []entry
}

type action uint8

const (
	allocated action = iota
	freed
	reserved // size is negative for memory given back
)

type entry struct {
	action action
	addr   uint64
	size   int64
	site   *Site
}

// weight orders GPUs by how much they have to tell.
func (g *gpuRecord) weight() int64 {
	now, most := g.snapshot.Reserved, g.snapshot.Reserved
	for _, e := range slices.Backward(g.history) {
		if e.action == reserved {
			now -= e.size
		}
		most = max(most, now, e.size)
	}
	return most
}

// choose returns the trace of one GPU.
func choose(gpus map[int]*gpuRecord, gpu int) (*Trace, error) {
	all := slices.Sorted(maps.Keys(gpus))
	if len(all) == 0 {
		return nil, errors.New("the snapshot holds no GPU memory; dump it while the model is on the GPU")
	}
	if gpu == AnyGPU {
		weights := map[int]int64{}
		for i, g := range gpus {
			weights[i] = g.weight()
		}
		gpu = slices.MaxFunc(all, func(a, b int) int { return cmp.Compare(weights[a], weights[b]) })
	}
	g := gpus[gpu]
	if g == nil {
		return nil, fmt.Errorf("the snapshot has nothing on GPU %d; it covers %v", gpu, all)
	}
	g.snapshot.GPU = gpu
	g.snapshot.Others = slices.DeleteFunc(all, func(i int) bool { return i == gpu })
	t, err := g.trace()
	if err != nil {
		return nil, fmt.Errorf("the snapshot is damaged: %w", err)
	}
	return t, nil
}

// unrecorded returns the blocks that are older than the history, and those
// allocated after recording stopped.
func (g *gpuRecord) unrecorded() (before, after []entry) {
	last := map[uint64]entry{}
	for _, e := range g.history {
		if e.action == reserved {
			continue
		}
		if _, seen := last[e.addr]; !seen && e.action == freed {
			before = append(before, entry{addr: e.addr, size: e.size})
		}
		last[e.addr] = e
	}
	for _, b := range g.blocks {
		if e, seen := last[b.addr]; !seen {
			before = append(before, b)
		} else if e.action == freed {
			after = append(after, b)
		}
	}
	slices.SortStableFunc(before, func(a, b entry) int { return cmp.Compare(a.addr, b.addr) })
	return before, after
}

func (g *gpuRecord) trace() (*Trace, error) {
	s := &g.snapshot
	b := newBuilder()
	before, after := g.unrecorded()
	s.Before = len(before)
	held := s.Reserved
	for _, e := range g.history {
		if e.action == reserved {
			held -= e.size
		} else {
			s.History++
		}
		if held > maxLive || held < -maxLive {
			return nil, errors.New("its segment records add up to more memory than any device has")
		}
	}
	s.step(0, max(held, 0))
	var sites []*Site // for each event
	for _, e := range slices.Concat(before, g.history, after) {
		// Recording can be paused, so a free or an allocation may be missing.
		if _, live := b.live[e.addr]; live && e.action != reserved {
			if err := b.free(e.addr); err != nil {
				return nil, err
			}
			sites = append(sites, nil)
		}
		switch e.action {
		case allocated:
			if err := b.alloc(e.addr, e.size); err != nil {
				return nil, err
			}
			sites = append(sites, e.site)
		case reserved:
			held += e.size
		case freed:
		}
		s.step(len(b.trace.Events), max(held, b.bytes))
	}
	s.PeakReserved = max(s.PeakReserved, s.Reserved)
	s.Lines = group(g.live)
	s.PeakLines = linesAt(&b.trace, sites, b.peak)
	b.trace.Snapshot = s
	return &b.trace, nil
}

func (s *Snapshot) step(event int, held int64) {
	if n := len(s.Steps); n == 0 || s.Steps[n-1].Reserved != held {
		s.Steps = append(s.Steps, Step{event, held})
		s.PeakReserved = max(s.PeakReserved, held)
	}
}

// linesAt returns who holds memory after the first n events.
func linesAt(t *Trace, sites []*Site, n int) []Line {
	slots := make([]entry, t.Slots)
	for i, e := range t.Events[:n] {
		slots[e.Slot] = entry{size: e.Size, site: sites[i]}
	}
	return group(slots)
}

// group adds up blocks by site.
func group(blocks []entry) []Line {
	lines := map[Site]Line{}
	for _, b := range blocks {
		if b.size <= 0 {
			continue
		}
		var site Site
		if b.site != nil {
			site = *b.site
		}
		l := lines[site]
		lines[site] = Line{site, l.Bytes + b.size, l.Blocks + 1}
	}
	return slices.SortedFunc(maps.Values(lines), func(a, b Line) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.File, b.File),
			cmp.Compare(a.Line, b.Line), cmp.Compare(a.Function, b.Function), cmp.Compare(a.Via, b.Via))
	})
}
