package alloc

import (
	"fmt"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc/extent"
)

const (
	// segmentStep is what drivers round plain allocations to.
	segmentStep = 2 << 20

	// sharedSegment is the largest segment made for several blocks to share.
	sharedSegment = 32 << 20
)

// extendSegments adds a segment for the request and returns it as a free extent.
func (p *Pool) extendSegments(r *request) (extent.Ref, error) {
	least := roundUp(r.size, segmentStep)
	if r.frugal {
		if least > r.bound-p.stats.Reserved {
			least = r.size
		}
		return p.addSegment(r, least)
	}
	a := &p.arenas[fixed|r.class]
	// Free segments are all too small for this request. Under growing sizes they
	// would pile up, so they go once the pool holds half as much again as it needs.
	peak := p.peak(r)
	if err := p.releaseSegments(a, peak+max(peak/2, slackFloor)-least); err != nil {
		return 0, err
	}
	n := least
	if shared := min(a.held/8, sharedSegment); shared >= 2*r.size {
		n = roundUp(shared/r.size*r.size, segmentStep)
	}
	return p.addSegment(r, n)
}

func (p *Pool) addSegment(r *request, n int64) (extent.Ref, error) {
	if err := p.admit(r, n); err != nil {
		return 0, err
	}
	defer func() { p.report(p.stats.Reserved) }()
	p.stats.DriverCalls++
	addr, err := p.cfg.Context.Alloc(n)
	if err != nil {
		return 0, driverError("allocating a segment", err)
	}
	a := &p.arenas[fixed|r.class]
	if a.segments == nil {
		a.segments = map[driver.Addr]int64{}
	}
	a.segments[addr] = n
	a.held += n
	p.addReserved(n)
	return a.index.AddRegion(int64(addr), n, n), nil
}

// releaseSegments gives back free segments, small ones first, until at most
// target bytes are reserved.
func (p *Pool) releaseSegments(a *arena, target int64) error {
	excess := p.stats.Reserved - target
	var idle []span
	for ref := range a.index.Ascending(extent.Step) {
		if excess <= 0 {
			break
		}
		if e := a.index.At(ref); e.Prev == 0 && e.Next == 0 {
			idle = append(idle, span{ref, e.Addr, e.Size})
			excess -= e.Size
		}
	}
	for _, s := range idle {
		if err := p.freeSegment(a, driver.Addr(s.addr)); err != nil {
			return err
		}
		a.index.RemoveRegion(s.ref)
	}
	return nil
}

func (p *Pool) freeSegment(a *arena, addr driver.Addr) error {
	n := a.segments[addr]
	p.report(p.stats.Reserved - n)
	p.stats.DriverCalls++
	if err := p.cfg.Context.Free(addr); err != nil {
		p.report(p.stats.Reserved)
		return fmt.Errorf("alloc: freeing a segment: %w", err)
	}
	delete(a.segments, addr)
	a.held -= n
	p.stats.Reserved -= n
	return nil
}

// closeSegments gives back all of an arena's segments.
func (p *Pool) closeSegments(a *arena) (err error) {
	for addr := range a.segments {
		if failure := p.freeSegment(a, addr); failure != nil {
			err = failure
		}
	}
	return err
}
