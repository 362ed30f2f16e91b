package alloc

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc/extent"
)

// A page is mapped or loose. A mapped page is idle when it lies wholly inside one
// free extent, and only idle pages may be unmapped. A parked block is not in a
// free extent, so no kernel can still be using an idle page. Idleness is worked
// out on a miss, which spares a hit from keeping counts.
//
//	        NewPage          Map
//	driver ─────────▶ loose ──────▶ mapped
//	       ◀─────────       ◀──────
//	        FreePage         Unmap

// A mapping is a mapped page.
type mapping struct {
	addr int64
	page driver.Page
}

func (m mapping) end() int64 { return m.addr + m.page.Size }

// A span is a stretch of addresses in one free extent.
type span struct {
	ref        extent.Ref
	addr, size int64
}

var errNoRanges = errors.New("alloc: no addresses to reserve")

// extendPages picks a free extent for the request, and maps pages into the holes
// at its start until it is ready.
func (p *Pool) extendPages(r *request) (extent.Ref, error) {
	a := &p.arenas[r.class]
	ref := a.index.Fit(r.size)
	if ref == 0 {
		var err error
		if ref, err = p.reserve(a, r); err != nil {
			return 0, err
		}
	}
	for {
		e := a.index.At(ref)
		if e.Ready >= r.size {
			return ref, nil
		}
		hole := span{ref, e.Addr + e.Ready, e.Size - e.Ready}
		if next := a.pageAt(hole.addr); next < len(a.pages) {
			hole.size = min(hole.size, a.pages[next].addr-hole.addr)
		}
		if err := p.fill(a, r, hole, min(hole.size, roundUp(r.size-e.Ready, p.granule))); err != nil {
			return 0, p.undo(err)
		}
	}
}

// reserve adds a range of addresses that holds the request.
func (p *Pool) reserve(a *arena, r *request) (extent.Ref, error) {
	n := roundUp(rangeSize(r), p.granule)
	p.stats.DriverCalls++
	addr, err := p.mapper.Reserve(n)
	switch {
	case errors.Is(err, driver.ErrOutOfMemory) || errors.Is(err, errors.ErrUnsupported):
		return 0, errNoRanges
	case err != nil:
		return 0, fmt.Errorf("alloc: reserving addresses: %w", err)
	}
	a.ranges = append(a.ranges, addr)
	return a.index.AddRegion(int64(addr), n, 0), nil
}

// fill maps at least need bytes at the start of a hole.
func (p *Pool) fill(a *arena, r *request, hole span, need int64) error {
	e := a.index.At(hole.ref)
	moved, err := p.supply(r, p.plan(a, r, need, hole.size), span{hole.ref, e.Addr, r.size})
	if err != nil {
		return err
	}
	p.stats.DriverCalls += int64(len(p.loose)) + 1 // one more sets access
	if err := p.mapper.Map(driver.Addr(hole.addr), p.loose); err != nil {
		return driverError("mapping pages", err)
	}
	at := a.pageAt(hole.addr)
	a.pages = slices.Grow(a.pages, len(p.loose))[:len(a.pages)+len(p.loose)]
	copy(a.pages[at+len(p.loose):], a.pages[at:])
	end := hole.addr
	for _, page := range p.loose {
		a.pages[at] = mapping{end, page}
		at++
		end += page.Size
	}
	p.loose = p.loose[:0]
	a.held += end - hole.addr
	p.stats.PageMoves += int64(moved)
	for ; at < len(a.pages) && a.pages[at].addr == end && end < e.End(); at++ {
		end = a.pages[at].end()
	}
	a.index.SetReady(hole.ref, min(end, e.End())-e.Addr)
	return nil
}

// undo gives back the pages gathered for a step that failed with err.
func (p *Pool) undo(err error) error {
	if failure := p.releaseLoose(); failure != nil && refused(err) {
		return failure
	}
	return err
}

// supply leaves p.loose holding between plan.need and plan.most bytes, and
// returns how many of those pages were moved. It takes none from the block's span.
func (p *Pool) supply(r *request, plan plan, block span) (moved int, err error) {
	if err := p.releaseLoose(); err != nil {
		return 0, err
	}
	if plan.move == 0 {
		err := p.create(r, plan.grow, plan.page)
		if refused(err) && plan.grow > plan.need {
			err = p.create(r, plan.need-p.looseBytes(), plan.page)
		}
		if !refused(err) {
			return 0, err
		}
		plan.move = plan.need - p.looseBytes()
	}
	created := len(p.loose)
	got, err := p.unmapIdle(&p.arenas[r.class], plan.move, block, idleSearch)
	if err == nil {
		_, err = p.unmapIdle(&p.arenas[r.class^large], plan.move-got, span{}, idleSearch)
	}
	if err != nil {
		return 0, err
	}
	// Pages of the wrong size are traded for new ones. Those to keep go first.
	kept := 0
	var have int64
	for i, page := range p.loose {
		if have < plan.need && have+page.Size <= plan.most && (i < created || plan.keeps(page.Size)) {
			p.loose[i], p.loose[kept] = p.loose[kept], page
			kept++
			have += page.Size
		}
	}
	if err := p.releaseFrom(kept); err != nil {
		return 0, err
	}
	return max(kept-created, 0), p.create(r, plan.need-have, plan.page)
}

// create adds n bytes of new loose pages, none larger than page.
func (p *Pool) create(r *request, n, page int64) error {
	if n <= 0 {
		return nil
	}
	if err := p.admit(r, n); err != nil {
		return err
	}
	defer func() { p.report(p.stats.Reserved) }()
	if n > r.free-p.stats.Reserved {
		page = n // expect a refusal, and get it in one call
	}
	for count := (n + page - 1) / page; count > 0; count-- {
		p.stats.DriverCalls++
		made, err := p.mapper.NewPage(roundUp(n/count, p.granule))
		if err != nil {
			return driverError("creating a page", err)
		}
		p.loose = append(p.loose, made)
		p.addReserved(made.Size)
		n -= made.Size
	}
	return nil
}

// unmapIdle makes idle pages loose until it has want bytes, or has met so many
// gaps without any that its patience ends, and returns the bytes it got. It spares
// the pages under block. The ends of the largest gaps go first, since the index
// turns to those last.
func (p *Pool) unmapIdle(a *arena, want int64, block span, patience int) (got int64, err error) {
	for ref := range a.index.Descending() {
		e := a.index.At(ref)
		if got >= want || patience == 0 || e.Size < p.granule/2 {
			break
		}
		gap := span{ref, e.Addr, e.Size}
		if ref == block.ref {
			gap.addr, gap.size = gap.addr+block.size, gap.size-block.size
		}
		first, to := a.pagesIn(gap)
		if to == first {
			patience--
		}
		for to > first && got < want {
			from := to - 1
			end := a.pages[from].end()
			for from > first && a.pages[from-1].end() == a.pages[from].addr && end-a.pages[from].addr < want-got {
				from--
			}
			addr := a.pages[from].addr
			if err := p.unmap(a, from, to); err != nil {
				return got, err
			}
			a.index.SetReady(ref, min(e.Ready, addr-e.Addr))
			to = from
			got += end - addr
		}
	}
	return got, nil
}

// pagesIn returns the bounds in a.pages of those that lie wholly inside s.
func (a *arena) pagesIn(s span) (from, to int) {
	from = a.pageAt(s.addr)
	to = a.pageAt(s.addr + s.size)
	if to > from && a.pages[to-1].end() > s.addr+s.size {
		to--
	}
	return from, to
}

// unmap makes a.pages[from:to], which lie end to end, loose.
func (p *Pool) unmap(a *arena, from, to int) error {
	addr := a.pages[from].addr
	n := a.pages[to-1].end() - addr
	p.stats.DriverCalls++
	if err := p.mapper.Unmap(driver.Addr(addr), n); err != nil {
		return fmt.Errorf("alloc: unmapping pages: %w", err)
	}
	for _, m := range a.pages[from:to] {
		p.loose = append(p.loose, m.page)
	}
	a.pages = slices.Delete(a.pages, from, to)
	a.held -= n
	return nil
}

// pageAt returns the position of the first page at or past addr.
func (a *arena) pageAt(addr int64) int {
	return sort.Search(len(a.pages), func(i int) bool { return a.pages[i].addr >= addr })
}

func (p *Pool) looseBytes() int64 { return pageBytes(p.loose) }

func pageBytes(pages []driver.Page) (n int64) {
	for _, page := range pages {
		n += page.Size
	}
	return n
}

func (p *Pool) releaseLoose() error { return p.releaseFrom(0) }

// releaseFrom gives p.loose[first:] to the driver. What it refuses stays loose.
func (p *Pool) releaseFrom(first int) (err error) {
	pages := p.loose[first:]
	if len(pages) == 0 {
		return nil
	}
	p.report(p.stats.Reserved - pageBytes(pages))
	p.loose = p.loose[:first]
	for _, page := range pages {
		p.stats.DriverCalls++
		if failure := p.mapper.FreePage(page); failure != nil {
			p.loose = append(p.loose, page)
			err = fmt.Errorf("alloc: releasing a page: %w", failure)
			continue
		}
		p.stats.Reserved -= page.Size
	}
	if err != nil {
		p.report(p.stats.Reserved)
	}
	return err
}

// closePages unmaps all of an arena's pages and gives back its addresses.
func (p *Pool) closePages(a *arena) error {
	for to := len(a.pages); to > 0; to = len(a.pages) {
		from := to - 1
		// Two ranges may touch, and one call must not span both.
		for from > 0 && a.pages[from-1].end() == a.pages[from].addr && !slices.Contains(a.ranges, driver.Addr(a.pages[from].addr)) {
			from--
		}
		if err := p.unmap(a, from, to); err != nil {
			return err
		}
	}
	for ; len(a.ranges) > 0; a.ranges = a.ranges[1:] {
		p.stats.DriverCalls++
		if err := p.mapper.Unreserve(a.ranges[0]); err != nil {
			return fmt.Errorf("alloc: giving back addresses: %w", err)
		}
	}
	return nil
}
