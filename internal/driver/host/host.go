// Package host is the back end for the machine's own memory, outside the Go heap.
//
// The kernel supplies RAM when an address is first touched, so a [driver.Page]
// is only a record and Map has nothing to lay out. Unmap and Free
// give the RAM back and leave the addresses valid: see [space].
package host

import (
	"errors"
	"fmt"
	"sync"

	"github.com/berth/berth/internal/driver"
)

// hugePage is the unit of address space, so that the kernel can back all of it
// with transparent huge pages.
const hugePage = 2 << 20

// New returns the host as a device.
func New() driver.Device { return &device{newRoom(memory)} }

// Shared returns the one host device that the back ends use, so that a GPU with unified
// memory counts the host's untouched tensors too.
func Shared() driver.Device { return shared() }

var shared = sync.OnceValue(New)

type device struct{ room *room }

var name = sync.OnceValue(processorName)

func (*device) Info() driver.Info {
	return driver.Info{Kind: driver.CPU, Name: name(), UUID: "host"}
}

func (d *device) Memory() (total, free int64, err error) { return d.room.measure() }

func (d *device) Open() (driver.Context, error) {
	return &context{
		room:     d.room,
		blocks:   map[driver.Addr]span{},
		reserved: map[driver.Addr]span{},
		pages:    map[uint64]int64{},
	}, nil
}

// An Estimator is a context whose device is slow to measure, as the host is.
type Estimator interface {
	// EstimateMemory is [driver.Device.Memory], but may be a moment old while much is free.
	// The context itself refuses what does not fit.
	EstimateMemory() (total, free int64, err error)
}

func (c *context) EstimateMemory() (total, free int64, err error) { return c.room.estimate() }

type context struct {
	room *room

	mu       sync.Mutex
	held     int64 // bytes in blocks and pages
	blocks   map[driver.Addr]span
	reserved map[driver.Addr]span
	pages    map[uint64]int64
	lastPage uint64
}

func (c *context) Alloc(n int64) (driver.Addr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.room.checkTotal(n, c.held); err != nil {
		return 0, err
	}
	s, err := addresses.take(n)
	if err != nil {
		return 0, err
	}
	if err := c.room.grant(s); err != nil {
		return 0, errors.Join(err, addresses.put(s))
	}
	c.blocks[s.addr] = s
	c.held += s.size
	return s.addr, nil
}

func (c *context) Free(a driver.Addr) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, err := c.giveBackLocked(c.blocks, a)
	c.held -= s.size
	return err
}

// giveBackLocked removes the span that starts at a from held and returns it to the process.
func (c *context) giveBackLocked(held map[driver.Addr]span, a driver.Addr) (span, error) {
	s, ok := held[a]
	if !ok {
		return span{}, fmt.Errorf("host: %#x is not the start of a range held by this context", a)
	}
	c.room.forget(s)
	if err := addresses.put(s); err != nil {
		return span{}, err
	}
	delete(held, a)
	return s, nil
}

func (c *context) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, held := range []map[driver.Addr]span{c.blocks, c.reserved} {
		for a := range held {
			if _, err := c.giveBackLocked(held, a); err != nil {
				return err
			}
		}
	}
	clear(c.pages)
	c.held = 0
	return nil
}

func (*context) Granularity() int64 { return hugePage }

// Reserve refuses more than a sixteenth of an address limit: the Go runtime
// dies when it cannot map memory, so the addresses must not be spent on a guess.
func (c *context) Reserve(n int64) (driver.Addr, error) {
	if limit := addressLimit(); n > limit/16 {
		return 0, fmt.Errorf("host: reserving %d bytes of addresses under a ulimit of %d: %w", n, limit, driver.ErrOutOfMemory)
	}
	s, err := addresses.take(n)
	if err != nil {
		return 0, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reserved[s.addr] = s
	return s.addr, nil
}

func (c *context) Unreserve(a driver.Addr) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := c.giveBackLocked(c.reserved, a)
	return err
}

func (c *context) NewPage(n int64) (driver.Page, error) {
	if n <= 0 || n%hugePage != 0 {
		return driver.Page{}, fmt.Errorf("host: a page of %d bytes is not a multiple of %d", n, hugePage)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.room.checkTotal(n, c.held); err != nil {
		return driver.Page{}, err
	}
	c.lastPage++
	c.pages[c.lastPage] = n
	c.held += n
	return driver.Page{Handle: c.lastPage, Size: n}, nil
}

func (c *context) FreePage(p driver.Page) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	n, ok := c.pages[p.Handle]
	if !ok {
		return fmt.Errorf("host: page %d is not held by this context", p.Handle)
	}
	delete(c.pages, p.Handle)
	c.held -= n
	return nil
}

// Map is where free memory is checked, because only here is the whole of a
// large request seen at once.
func (c *context) Map(a driver.Addr, pages []driver.Page) error {
	var n int64
	for _, p := range pages {
		n += p.Size
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkReservedLocked(span{a, n}); err != nil {
		return err
	}
	return c.room.grant(span{a, n})
}

func (c *context) Unmap(a driver.Addr, n int64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkReservedLocked(span{a, n}); err != nil {
		return err
	}
	c.room.forget(span{a, n})
	return discard(span{a, n})
}

// checkReservedLocked keeps a wrong address from discarding someone else's memory.
func (c *context) checkReservedLocked(s span) error {
	for _, r := range c.reserved {
		if s.size > 0 && r.addr <= s.addr && s.end() <= r.end() && (int64(s.addr)|s.size)%hugePage == 0 {
			return nil
		}
	}
	return fmt.Errorf("host: %d bytes at %#x are not whole pages of a reserved range", s.size, s.addr)
}
