package alloc

// Two choices decide what a pool wastes and how often it calls the driver.
//
// Page size. A page cannot be split, so every gap between live blocks strands up
// to a page at each end; but each page costs two calls to make and one to move.
// The gaps that matter at a peak are laid down long before it, while the device
// still looks roomy, so pages cannot wait to shrink until memory is short. They
// follow the bound, the most that the pool can expect to hold, and are smaller in a
// program that needs little. They are larger until the first block is freed: what a
// program loads first is usually its weights, which stay and so leave no gaps.
//
// Moving or growing. No placement rule keeps the cache close to the live peak, so
// once growth would pass that peak by the slack, idle pages move instead.
//
// Both depend only on the past and on what a real device shows. bench/alloc
// measures a change to any of these numbers.
const (
	// A page is 1/pagesInBound of the bound, within these two sizes. Once the live
	// peak passes half the bound, it is the smaller.
	pagesInBound = 1792
	tightPage    = 10 << 20
	largestPage  = 64 << 20

	// Until the first block is freed, a page is so many times larger.
	loadingFactor = 3

	// It is at most 1/pagesInPeak of the live peak or, if the request alone fills
	// it, 1/filledInPeak. For small blocks it is at most 1/pagesInArena of theirs.
	pagesInPeak  = 100
	filledInPeak = 24
	pagesInArena = 10

	// maxPages keeps the count in check on a device of terabytes.
	maxPages = 8192

	// The slack is 1/slackInPeak of the live peak. Its floor keeps small programs
	// from shuffling pages for ever.
	slackInPeak = 25
	slackFloor  = 16 << 20

	// idleSearch is how many gaps without an idle page end an ordinary search.
	idleSearch = 256
)

// A plan says how to come by the bytes that a hole needs.
type plan struct {
	need int64 // the least to map
	most int64 // the most to map
	grow int64 // bytes to create, where none are to be moved
	move int64 // idle bytes to look for first
	page int64 // the largest page to create
}

// keeps reports whether an idle page is moved as it is. One made under a much
// wider bound is traded for smaller ones.
func (pl plan) keeps(size int64) bool { return size <= 4*pl.page }

// peak returns the most live bytes since the last Trim, the request included.
func (p *Pool) peak(r *request) int64 {
	return max(p.demand, p.stats.Live+r.size)
}

func (p *Pool) pageSize(a *arena, r *request) int64 {
	peak := p.peak(r)
	page := int64(tightPage)
	if peak <= r.bound/2 {
		page = max(page, r.bound/pagesInBound)
	}
	if !p.hasFreed {
		page *= loadingFactor
	}
	page = min(page, largestPage)
	page = min(page, max(peak/pagesInPeak, min(r.size, peak/filledInPeak)))
	page = max(page, peak/maxPages)
	if r.class != large {
		page = min(page, a.held/pagesInArena)
	}
	return max((page+p.granule/2)/p.granule, 1) * p.granule
}

func (p *Pool) plan(a *arena, r *request, need, hole int64) plan {
	pl := plan{need: need, most: need, grow: need, page: p.pageSize(a, r)}
	if r.frugal {
		return pl
	}
	pl.most = min(hole, need+pl.page)
	peak := p.peak(r)
	target := min(peak+max(peak/slackInPeak, slackFloor), r.bound)
	spare := max(target-p.stats.Reserved, 0) / p.granule * p.granule
	switch {
	case spare < need:
		pl.move = need - spare
	case need < pl.page || r.class != large:
		pl.grow = min(roundUp(need, pl.page), spare, hole)
	}
	// Otherwise the pages end where the block does, which is where a later gap is likely to.
	return pl
}

// rangeSize returns how many addresses to reserve for a request. Gaps cost no
// memory, so a range is larger than the device; when one fills, another is added.
func rangeSize(r *request) int64 {
	most := int64(256 << 30)
	if r.class != large {
		most = 4 << 30
	}
	return max(r.size, min(4*r.total, most))
}
