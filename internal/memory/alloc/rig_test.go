package alloc

import (
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/virtual"
)

const (
	kib = int64(1) << 10
	mib = int64(1) << 20
	gib = int64(1) << 30
)

// A rig is a pool on a virtual device, with a Gate that checks how it is used.
type rig struct {
	*Pool
	device *virtual.Device
	ctx    driver.Context
	gate   *testGate
}

// plainContext hides the Mapper.
type plainContext struct {
	driver.Context
	driver.Fencer
}

// noRangesContext has virtual memory but no addresses to spare.
type noRangesContext struct {
	plainContext
	driver.Mapper
}

func (noRangesContext) Reserve(int64) (driver.Addr, error) { return 0, driver.ErrOutOfMemory }

// newRig takes as kind "mapper", "plain", "noranges", or "blind" for a device that
// does not tell its memory.
func newRig(capacity int64, kind string) *rig {
	device := virtual.New(0, capacity)
	ctx, err := device.Open()
	if err != nil {
		panic(err)
	}
	r := &rig{device: device, ctx: ctx, gate: &testGate{bound: unbounded, device: device}}
	cfg := Config{Context: ctx, Memory: device.Memory, Gate: r.gate}
	switch plain := (plainContext{ctx, ctx.(driver.Fencer)}); kind {
	case "plain":
		cfg.Context = plain
	case "noranges":
		cfg.Context = noRangesContext{plain, ctx.(driver.Mapper)}
	case "blind":
		cfg.Memory = nil
	}
	r.Pool = New(cfg)
	return r
}

var errLeased = errors.New("leased to others")

type testGate struct {
	device      *virtual.Device
	bound, held int64
	open        bool // between Admit and Holding
	err         error
}

func (g *testGate) Admit(n int64) error {
	if g.open {
		g.err = errors.New("no Holding between two admissions")
	}
	if g.held+n > g.bound {
		return errLeased
	}
	g.open = true
	return nil
}

func (g *testGate) Holding(reserved int64) {
	if used := g.device.Usage().Bytes; reserved > used {
		g.err = fmt.Errorf("told of %d bytes while the device gave %d", reserved, used)
	}
	g.held, g.open = reserved, false
}

// check holds the pool against itself, the device, the Gate and the live blocks.
func (r *rig) check(live []Block) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	held, bytes := r.looseBytes(), int64(0)
	for i := range r.arenas {
		if err := r.arenas[i].check(i&fixed != 0); err != nil {
			return fmt.Errorf("arena %d: %w", i, err)
		}
		held += r.arenas[i].held
	}
	blocks := slices.Clone(live)
	for _, b := range live {
		bytes += b.size
	}
	for _, p := range r.parked {
		blocks = append(blocks, p.block)
	}
	slices.SortFunc(blocks, func(a, b Block) int { return int(a.Addr) - int(b.Addr) })
	for i, b := range blocks {
		if i > 0 && blocks[i-1].Addr+driver.Addr(blocks[i-1].size) > b.Addr {
			return fmt.Errorf("%+v overlaps %+v", blocks[i-1], b)
		}
		if b.Addr%256 != 0 || b.arena&fixed == 0 && r.arenas[b.arena].mappedFrom(int64(b.Addr)) < b.size {
			return fmt.Errorf("%+v is misaligned or not mapped", b)
		}
	}
	switch s := r.stats; {
	case s.Live != bytes || s.Reserved != held || s.Live > s.Reserved || s.PeakLive < s.Live || s.PeakReserved < s.Reserved:
		return fmt.Errorf("%+v, with %d bytes in blocks and %d in arenas", s, bytes, held)
	case r.device.Usage().Bytes != held:
		return fmt.Errorf("the device gave %d bytes; the pool knows of %d", r.device.Usage().Bytes, held)
	case r.gate.held != held || r.gate.open:
		return fmt.Errorf("the Gate knows of %d bytes, not %d, or still waits to be told", r.gate.held, held)
	}
	return r.gate.err
}

func (a *arena) check(isFixed bool) error {
	var held int64
	for i, m := range a.pages {
		if i > 0 && a.pages[i-1].end() > m.addr {
			return fmt.Errorf("pages %d and %d overlap", i-1, i)
		}
		held += m.page.Size
	}
	for _, n := range a.segments {
		held += n
	}
	if held != a.held {
		return fmt.Errorf("holds %d bytes and counts %d", held, a.held)
	}
	for ref := range a.index.Descending() {
		e := a.index.At(ref)
		want := e.Size
		if !isFixed {
			want = min(want, a.mappedFrom(e.Addr))
		}
		if e.Ready != want {
			return fmt.Errorf("%+v should have %d bytes ready", e, want)
		}
	}
	return nil
}

// mappedFrom returns how many bytes are mapped from addr on, without a hole.
func (a *arena) mappedFrom(addr int64) int64 {
	end := addr
	for _, m := range a.pages {
		if m.addr <= end && end < m.end() {
			end = m.end()
		}
	}
	return end - addr
}

// finish closes the pool and reports what the device still holds for it.
func (r *rig) finish() error {
	if err := r.Close(); err != nil {
		return err
	}
	if u := r.device.Usage(); u != (virtual.Usage{Contexts: 1}) {
		return fmt.Errorf("left on the device: %+v", u)
	}
	return r.check(nil)
}
