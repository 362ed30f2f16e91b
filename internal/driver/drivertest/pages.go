package drivertest

import "github.com/berth/berth/internal/driver"

// newPages returns pages of the given numbers of granules.
func newPages(m driver.Mapper, granules ...int64) []driver.Page {
	pages := make([]driver.Page, len(granules))
	for i, n := range granules {
		pages[i] = must(m.NewPage(n * m.Granularity()))
		require(pages[i].Size == n*m.Granularity(), "a page of %d granules has %d bytes", n, pages[i].Size)
	}
	return pages
}

func freePages(m driver.Mapper, pages []driver.Page) {
	for _, p := range pages {
		do(m.FreePage(p))
	}
}

// checkMap treats pages of different sizes, mapped by different calls, as one range.
func checkMap(s *session) {
	m := capability[driver.Mapper](s.ctx, "virtual memory")
	g := m.Granularity()
	require(g > 0 && g&(g-1) == 0, "the granularity %d is not a power of two", g)
	base := must(m.Reserve(8 * g))
	require(int64(base)%g == 0, "the range at %#x is not aligned to %d", base, g)
	a := base + driver.Addr(g)
	pages := newPages(m, 1, 2, 1)
	do(m.Map(a, pages[:2]))
	do(m.Map(a+driver.Addr(3*g), pages[2:]))

	want := pattern(1, 4*g)
	do(s.ctx.Write(a, want))
	expect(s.ctx, a, want, "a write across pages")
	if z, ok := s.ctx.(driver.Zeroer); ok {
		do(z.Zero(a+driver.Addr(3*g-5), 10))
		clear(want[3*g-5:][:10])
	}
	if c, ok := s.ctx.(driver.Copier); ok {
		do(c.Copy(a+driver.Addr(g-100), s.ctx, a+driver.Addr(3*g-50), 200))
		copy(want[g-100:][:200], want[3*g-50:])
	}
	expect(s.ctx, a, want, "a fill and a copy across pages")

	do(m.Unmap(a, 4*g))
	freePages(m, pages)
	require(m.FreePage(pages[0]) != nil, "freeing a page twice succeeded")
	do(m.Unreserve(base))
}

// checkMove does what a pool does to an idle page: it takes it from between two
// live ones to another range, and later fills the hole.
func checkMove(s *session) {
	m := capability[driver.Mapper](s.ctx, "virtual memory")
	g := m.Granularity()
	from := must(m.Reserve(3 * g))
	to := must(m.Reserve(2 * g))
	hole := from + driver.Addr(g)
	pages := newPages(m, 1, 1, 1, 1)
	old := pattern(1, 3*g)
	moved := pattern(2, 2*g)
	do(m.Map(from, pages[:3]))
	do(s.ctx.Write(from, old))

	do(m.Unmap(hole, g))
	do(m.Map(to, []driver.Page{pages[3], pages[1]}))
	do(s.ctx.Write(to, moved))
	expect(s.ctx, to, moved, "a write to a moved page")
	expect(s.ctx, from, old[:g], "moving the next page")
	expect(s.ctx, hole+driver.Addr(g), old[2*g:], "moving the page before")

	do(m.Unmap(to, g))
	do(m.Map(hole, pages[3:]))
	do(s.ctx.Write(hole, old[g:2*g]))
	expect(s.ctx, from, old, "filling a hole")
	expect(s.ctx, to+driver.Addr(g), moved[g:], "moving a page back")

	do(m.Unmap(from, 3*g))
	do(m.Unmap(to+driver.Addr(g), g))
	freePages(m, pages)
	do(m.Unreserve(from))
	do(m.Unreserve(to))
}
