package virtual

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/berth/berth/internal/driver"
)

const granularity = 2 << 20

type context struct {
	dev      *Device
	regions  []*region // in address order
	blocks   int       // how many regions came from Alloc
	reserved map[driver.Addr]int64
	pages    map[uint64]*page
	events   map[driver.Event]*event
	queue    []*event // background copies that have not run, oldest first
	staging  [][]byte
}

// A region is accessible memory: a block from Alloc, or one mapped page.
type region struct {
	addr driver.Addr
	size int64
	page *page // nil for a block
	data sparse
}

func (r *region) end() driver.Addr { return r.addr + driver.Addr(r.size) }

// A page's memory returns once it is both unmapped and freed, in either order.
type page struct {
	size          int64
	mapped, freed bool
}

// find returns the index of the first region that ends after a.
func (c *context) find(a driver.Addr) int {
	return sort.Search(len(c.regions), func(i int) bool { return c.regions[i].end() > a })
}

// charge takes n bytes of the device's memory.
func (d *Device) charge(n int64) error {
	if n <= 0 {
		return fmt.Errorf("invalid size %d", n)
	}
	if n > d.free() {
		return driver.ErrOutOfMemory
	}
	d.used += n
	return nil
}

// addresses returns a range that was never used, with a gap after it.
func (d *Device) addresses(n int64) driver.Addr {
	a := d.nextAddr
	d.nextAddr += driver.Addr(n/granularity+2) * granularity
	return a
}

func (c *context) Alloc(n int64) (a driver.Addr, err error) {
	err = c.call("Alloc", func() error {
		if err := c.dev.charge(n); err != nil {
			return err
		}
		a = c.dev.addresses(n)
		c.regions = append(c.regions, &region{addr: a, size: n})
		c.blocks++
		return nil
	})
	return a, err
}

func (c *context) Free(a driver.Addr) error {
	return c.call("Free", func() error {
		i := c.find(a)
		if i == len(c.regions) || c.regions[i].addr != a || c.regions[i].page != nil {
			return fmt.Errorf("%#x is not an allocation", a)
		}
		if err := c.checkIdle(a, c.regions[i].size); err != nil {
			return err
		}
		c.dev.used -= c.regions[i].size
		c.regions = slices.Delete(c.regions, i, i+1)
		c.blocks--
		return nil
	})
}

func (c *context) Close() error {
	c.dev.mu.Lock()
	defer c.dev.mu.Unlock()
	for _, r := range c.regions {
		if r.page == nil || r.page.freed {
			c.dev.used -= r.size
		}
	}
	for _, p := range c.pages {
		c.dev.used -= p.size
	}
	c.regions, c.pages, c.queue, c.staging = nil, nil, nil, nil
	delete(c.dev.contexts, c)
	return nil
}

func (*context) Granularity() int64 { return granularity }

func checkGranular(n int64) error {
	if n <= 0 || n%granularity != 0 {
		return fmt.Errorf("%d is not a positive multiple of the granularity", n)
	}
	return nil
}

func (c *context) Reserve(n int64) (a driver.Addr, err error) {
	err = c.call("Reserve", func() error {
		if err := checkGranular(n); err != nil {
			return err
		}
		if n > 1<<48 {
			return driver.ErrOutOfMemory
		}
		a = c.dev.addresses(n)
		c.reserved[a] = n
		return nil
	})
	return a, err
}

func (c *context) Unreserve(a driver.Addr) error {
	return c.call("Unreserve", func() error {
		n, ok := c.reserved[a]
		if !ok {
			return fmt.Errorf("%#x is not a reservation", a)
		}
		if c.anyRegion(a, n) {
			return errors.New("pages are still mapped")
		}
		delete(c.reserved, a)
		return nil
	})
}

func (c *context) anyRegion(a driver.Addr, n int64) bool {
	i := c.find(a)
	return i < len(c.regions) && c.regions[i].addr < a+driver.Addr(n)
}

func (c *context) NewPage(n int64) (p driver.Page, err error) {
	err = c.call("NewPage", func() error {
		if err := checkGranular(n); err != nil {
			return err
		}
		if err := c.dev.charge(n); err != nil {
			return err
		}
		c.dev.nextID++
		p = driver.Page{Handle: c.dev.nextID, Size: n}
		c.pages[p.Handle] = &page{size: n}
		return nil
	})
	return p, err
}

func (c *context) FreePage(p driver.Page) error {
	return c.call("FreePage", func() error {
		held, ok := c.pages[p.Handle]
		if !ok {
			return fmt.Errorf("page %d is not held", p.Handle)
		}
		delete(c.pages, p.Handle)
		held.freed = true
		if !held.mapped {
			c.dev.used -= held.size
		}
		return nil
	})
}

func (c *context) Map(a driver.Addr, pages []driver.Page) error {
	return c.call("Map", func() error {
		var n int64
		added := make([]*region, len(pages))
		seen := make(map[*page]bool, len(pages))
		for i, p := range pages {
			held := c.pages[p.Handle]
			if held == nil || held.size != p.Size || held.mapped || seen[held] {
				return fmt.Errorf("page %d is not an unmapped page of %d bytes", p.Handle, p.Size)
			}
			seen[held] = true
			added[i] = &region{addr: a + driver.Addr(n), size: p.Size, page: held}
			n += p.Size
		}
		if a%granularity != 0 || !c.isReserved(a, n) || c.anyRegion(a, n) {
			return fmt.Errorf("%d bytes at %#x are not aligned, reserved and unmapped", n, a)
		}
		for _, r := range added {
			r.page.mapped = true
		}
		c.regions = slices.Insert(c.regions, c.find(a), added...)
		return nil
	})
}

func (c *context) isReserved(a driver.Addr, n int64) bool {
	for start, size := range c.reserved {
		if start <= a && a+driver.Addr(n) <= start+driver.Addr(size) {
			return true
		}
	}
	return false
}

func (c *context) Unmap(a driver.Addr, n int64) error {
	return c.call("Unmap", func() error {
		from, to, err := c.cover(a, n)
		if err != nil {
			return err
		}
		if !areWholePages(c.regions[from:to], a, n) {
			return fmt.Errorf("%d bytes at %#x are not whole pages", n, a)
		}
		if err := c.checkIdle(a, n); err != nil {
			return err
		}
		for _, r := range c.regions[from:to] {
			r.page.mapped = false
			if r.page.freed {
				c.dev.used -= r.size
			}
		}
		c.regions = slices.Delete(c.regions, from, to)
		return nil
	})
}

// areWholePages reports whether a run of regions is mapped pages that make up exactly n bytes at a.
func areWholePages(run []*region, a driver.Addr, n int64) bool {
	return len(run) > 0 && run[0].page != nil && run[0].addr == a && run[len(run)-1].end() == a+driver.Addr(n)
}

// cover returns the run of regions that holds n bytes at a without a gap.
func (c *context) cover(a driver.Addr, n int64) (from, to int, err error) {
	if n < 0 {
		return 0, 0, fmt.Errorf("invalid size %d", n)
	}
	from = c.find(a)
	to = from
	for at := a; at < a+driver.Addr(n); to++ {
		if to == len(c.regions) || c.regions[to].addr > at {
			return 0, 0, fmt.Errorf("illegal address %#x", at)
		}
		at = c.regions[to].end()
	}
	return from, to, nil
}
