package alloc

import (
	"errors"
	"fmt"
	"math"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc/extent"
)

// A miss tries, in order:
//
//  1. parked blocks whose events are done;
//  2. new pages, or idle ones where policy or a bound says so;
//  3. any other free extent that is ready;
//  4. giving back all that is idle, then the least growth that would do;
//  5. waiting for a parked block, and starting again.
//
// A step that fails leaves the pool whole: every page is mapped or loose.

// A request is a miss in progress.
type request struct {
	size     int64 // rounded to the index's step
	class    uint8
	overdraw bool  // the limit and the Gate do not count
	frugal   bool  // take the least that would do
	total    int64 // of the device
	free     int64 // on the device, plus what the pool holds
	bound    int64 // the most that the pool can expect to hold
}

// allocSlow finishes Alloc. It takes p.mu.
func (p *Pool) allocSlow(n int64) (Block, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		b, err := p.miss(n, false)
		if r, ok := asRefusal(err); !ok || r.final || len(p.parked)+p.waiters == 0 {
			return b, p.explain(n, err)
		}
		if err := p.waitForOne(); err != nil {
			return Block{}, err
		}
	}
}

// Overdraw is Alloc for a caller that cannot take no for an answer. It never
// waits, and where the limit or the Gate would refuse, it goes past them and
// reports so. Only a full device makes it fail.
func (p *Pool) Overdraw(n int64) (b Block, over bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if b, err = p.miss(n, false); !refused(err) {
		return b, false, err
	}
	b, err = p.miss(n, true)
	return b, err == nil, p.explain(n, err)
}

// miss takes every step that does not wait.
func (p *Pool) miss(n int64, overdraw bool) (Block, error) {
	switch {
	case p.closed:
		return Block{}, ErrClosed
	case n <= 0:
		return Block{}, fmt.Errorf("alloc: asked for %d bytes; the size must be positive", n)
	case n > unbounded:
		return Block{}, refusal{driver.ErrOutOfMemory, true}
	case !overdraw && n > p.limit()-p.stats.Live:
		return Block{}, refusal{final: true}
	}
	defer p.refresh()
	p.reap()
	if !overdraw {
		// An overdraft or a lowered limit may have left too much reserved.
		if err := p.shrink(p.limit()); err != nil {
			return Block{}, err
		}
	}
	r := request{size: roundUp(n, extent.Step), class: classOf(n), overdraw: overdraw}
	a := p.mode | r.class
	x := &p.arenas[a].index
	ref, addr := x.Take(x.Fit(r.size), r.size)
	if ref == 0 {
		var err error
		if a, ref, err = p.makeRoom(&r); err != nil {
			return Block{}, err
		}
		ref, addr = p.arenas[a].index.Take(ref, r.size)
	}
	p.count(n)
	return Block{driver.Addr(addr), n, ref, a}, nil
}

// makeRoom returns an arena and a free extent in it that holds the request.
func (p *Pool) makeRoom(r *request) (uint8, extent.Ref, error) {
	p.survey(r)
	if r.size > r.total {
		return 0, 0, refusal{driver.ErrOutOfMemory, true}
	}
	// The cache of the other mode is of no more use.
	for _, class := range [...]uint8{0, large} {
		if err := p.shrinkArena((p.mode^fixed)|class, 0); err != nil {
			return 0, 0, err
		}
	}
	ref, err := p.extend(r)
	if !refused(err) {
		return p.mode | r.class, ref, err
	}
	if a, ref := p.anyReady(r); ref != 0 {
		return a, ref, nil
	}
	if err := p.shrink(0); err != nil {
		return 0, 0, err
	}
	r.frugal = true
	ref, err = p.extend(r)
	if refused(err) && p.mode != fixed && r.size <= r.bound-p.stats.Reserved && r.size%p.granule != 0 {
		// There may be room for the block, though not for whole pages.
		ref, err = p.addSegment(r, r.size)
		return fixed | r.class, ref, err
	}
	return p.mode | r.class, ref, err
}

// anyReady returns any extent that could serve the request as it is, in any arena
// that the switch allows. The best fit may need pages when a worse one does not.
func (p *Pool) anyReady(r *request) (uint8, extent.Ref) {
	for other := range uint8(arenaCount) {
		a := (p.mode | r.class) ^ other // its own arena first
		if a&fixed == 0 && !p.expandable {
			continue
		}
		x := &p.arenas[a].index
		for ref := range x.Ascending(r.size) {
			if x.At(ref).Ready >= r.size {
				return a, ref
			}
		}
	}
	return 0, 0
}

// extend adds memory to the request's arena in the current mode.
func (p *Pool) extend(r *request) (extent.Ref, error) {
	if p.mode != fixed {
		ref, err := p.extendPages(r)
		if !errors.Is(err, errNoRanges) && !errors.Is(err, errors.ErrUnsupported) {
			return ref, err
		}
		p.noRanges = true
		p.refresh()
	}
	return p.extendSegments(r)
}

// survey fills in what the device, the limit and the Gate allow.
func (p *Pool) survey(r *request) {
	r.total, r.free = unbounded, unbounded
	if p.cfg.Memory != nil {
		if total, free, err := p.cfg.Memory(); err == nil && total > 0 {
			r.total = min(total, unbounded)
			r.free = min(free, unbounded) + p.stats.Reserved
		}
	}
	if p.stats.Reserved > p.refusedAt {
		p.refusedAt = unbounded // the Gate has relented
	}
	gate := p.refusedAt
	if g, ok := p.cfg.Gate.(BoundedGate); ok {
		if room := g.Room(); room >= 0 {
			gate = p.stats.Reserved + min(room, unbounded)
		}
	}
	r.bound = min(r.free, p.limit(), gate)
}

// admit asks the limit and the Gate for n more bytes. After a success the caller
// must call report.
func (p *Pool) admit(r *request, n int64) error {
	if r.overdraw {
		return nil
	}
	if n > p.limit()-p.stats.Reserved {
		return refusal{}
	}
	if p.cfg.Gate != nil {
		if err := p.cfg.Gate.Admit(n); err != nil {
			p.refusedAt = p.stats.Reserved + n
			return refusal{cause: err}
		}
	}
	return nil
}

// report tells the Gate what the pool holds, or is about to.
func (p *Pool) report(reserved int64) {
	if p.cfg.Gate != nil {
		p.cfg.Gate.Holding(reserved)
	}
}

func (p *Pool) addReserved(n int64) {
	p.stats.Reserved += n
	p.stats.PeakReserved = max(p.stats.PeakReserved, p.stats.Reserved)
}

// shrink gives idle memory back until at most target bytes are reserved, or none
// is idle.
func (p *Pool) shrink(target int64) error {
	if p.stats.Reserved <= target || p.closed {
		return nil
	}
	err := p.releaseLoose()
	for a := range uint8(arenaCount) {
		err = errors.Join(err, p.shrinkArena(arenaCount-1-a, target))
	}
	return err
}

func (p *Pool) shrinkArena(number uint8, target int64) error {
	a := &p.arenas[number]
	switch {
	case a.held == 0 || p.stats.Reserved <= target:
		return nil
	case number&fixed != 0:
		return p.releaseSegments(a, target)
	}
	_, err := p.unmapIdle(a, p.stats.Reserved-target, span{}, math.MaxInt)
	return errors.Join(err, p.releaseLoose())
}
