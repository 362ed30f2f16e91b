package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/berth/berth/internal/driver"
)

// A gpuContext records all that it takes from the driver, because the primary
// context may outlive it and because pages belong to no context at all.
//
// Locks are taken in the order life, mu. A method whose name ends in Locked needs mu held.
type gpuContext struct {
	*primary
	dev         *device
	granularity int64 // 0 without virtual memory
	maxPitch    int64 // the longest stride of a strided copy

	life   sync.RWMutex // shared by every call, and taken whole by Close
	closed bool

	// mu guards the rest. It is held across the calls that change what is
	// recorded, and never across a copy or a wait for an event.
	mu       sync.Mutex
	stream   uintptr // for background copies; made on first use
	blocks   map[driver.Addr]int64
	events   map[driver.Event]struct{}
	staging  []uintptr
	reserved map[driver.Addr]int64
	pages    map[uint64]int64
	mapped   map[driver.Addr]int64   // the size of the page at each address
	access   []accessDesc            // this device, then the peers that new mappings open to
	peers    map[*device]*gpuContext // the last context of each device that enablePeer has seen
}

func (d *device) Open() (driver.Context, error) {
	if !d.isShown() {
		return nil, d.wrap(errors.New("this process cannot use the card; see CUDA_VISIBLE_DEVICES"))
	}
	p, err := findPrimary(d.info.UUID)
	if err == nil {
		err = p.retain()
	}
	if err != nil {
		return nil, d.wrap(err)
	}
	c := &gpuContext{
		primary:  p,
		dev:      d,
		blocks:   map[driver.Addr]int64{},
		events:   map[driver.Event]struct{}{},
		reserved: map[driver.Addr]int64{},
		pages:    map[uint64]int64{},
		mapped:   map[driver.Addr]int64{},
		access:   []accessDesc{{p.location(), accessReadWrite}},
		peers:    map[*device]*gpuContext{},
	}
	c.granularity, err = c.findGranularity()
	if err != nil {
		return nil, d.wrap(errors.Join(err, p.release()))
	}
	c.maxPitch, _ = c.lib.attribute(p.card.Handle, attributeMaxPitch) // with 0, callers copy run by run
	if c.granularity > 0 {
		return mapper{c}, nil
	}
	return c, nil
}

var errClosed = errors.New("the context is closed")

// do runs fn with the context current and open.
func (c *gpuContext) do(fn func() error) error {
	c.life.RLock()
	defer c.life.RUnlock()
	if c.closed {
		return c.dev.wrap(errClosed)
	}
	return c.dev.wrap(c.within(fn))
}

// change is do with c.mu held.
func (c *gpuContext) change(fn func() error) error {
	return c.do(func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		return fn()
	})
}

func (c *gpuContext) Alloc(n int64) (a driver.Addr, err error) {
	if n <= 0 {
		return 0, c.dev.wrap(fmt.Errorf("cannot allocate %d bytes", n))
	}
	err = c.change(func() error {
		err := c.dev.grow(n, func() error {
			return c.lib.call("cuMemAlloc_v2", uintptr(unsafe.Pointer(&a)), uintptr(n))
		})
		if err == nil {
			c.blocks[a] = n
		}
		return err
	})
	return a, err
}

func (c *gpuContext) Free(a driver.Addr) error {
	return c.change(func() error { return c.freeLocked(a) })
}

func (c *gpuContext) freeLocked(a driver.Addr) error {
	if _, ok := c.blocks[a]; !ok {
		return fmt.Errorf("%#x is not an allocation of this context", a)
	}
	err := c.lib.call("cuMemFree_v2", uintptr(a))
	if err == nil {
		c.dev.shrunk(c.blocks[a])
		delete(c.blocks, a)
	}
	return err
}

func (c *gpuContext) Sync() error { return c.do(c.synchronize) }

func (c *gpuContext) synchronize() error { return c.lib.call("cuCtxSynchronize") }

// Close gives back all that it can, and returns the first error.
func (c *gpuContext) Close() error {
	c.life.Lock()
	defer c.life.Unlock()
	if c.closed {
		return nil
	}
	c.closed = true
	c.mu.Lock()
	defer c.mu.Unlock()
	c.peers = nil
	freeing := c.within(c.freeAllLocked)
	releasing := c.release()
	return c.dev.wrap(cmp.Or(freeing, releasing))
}

func (c *gpuContext) freeAllLocked() error {
	// Neither freeing nor unmapping can be relied on to wait for queued work.
	errs := []error{c.synchronize()}
	if errs[0] != nil && c.synchronize() != nil {
		return errs[0] // work may be running, so only releasing the context is safe
	}
	for e := range c.events {
		errs = append(errs, c.freeEventLocked(e))
	}
	if c.stream != 0 {
		errs = append(errs, c.lib.call("cuStreamDestroy_v2", c.stream))
	}
	for _, p := range c.staging {
		errs = append(errs, c.lib.call("cuMemFreeHost", p))
	}
	for a := range c.blocks {
		errs = append(errs, c.freeLocked(a))
	}
	for a, n := range c.mapped {
		errs = append(errs, c.unmapLocked(a, n))
	}
	for handle := range c.pages {
		errs = append(errs, c.freePageLocked(handle))
	}
	for a := range c.reserved {
		errs = append(errs, c.unreserveLocked(a))
	}
	return cmp.Or(errs...)
}
