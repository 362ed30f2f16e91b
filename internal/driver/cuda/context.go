package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/berth/berth/internal/driver"
)

// A primary is one reference to a device's primary context, which every library
// in the process shares.
type primary struct {
	lib    library
	dev    *device
	handle uintptr
}

func (d *device) retain() (primary, error) {
	p := primary{lib: d.machine.lib, dev: d}
	var handle uintptr
	err := p.lib.call("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&handle)), d.handle)
	p.handle = handle
	return p, err
}

func (p primary) release() error { return p.lib.call("cuDevicePrimaryCtxRelease_v2", p.dev.handle) }

// within runs fn with the context current. That is a property of the OS thread,
// so the goroutine stays on it, and the thread is left as it was found.
func (p primary) within(fn func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := p.lib.call("cuCtxPushCurrent_v2", p.handle); err != nil {
		return err
	}
	err := fn()
	// What fn did stands whatever this says, and the next push covers a stale context.
	var popped uintptr
	_ = p.lib.call("cuCtxPopCurrent_v2", uintptr(unsafe.Pointer(&popped)))
	return err
}

// A context records all that it takes from the driver, because the primary
// context may outlive it and because pages belong to no context at all.
//
// Lock order: life, then mu.
type context struct {
	primary
	granularity int64 // 0 without virtual memory
	maxPitch    int64 // the longest stride of a strided copy

	life   sync.RWMutex // shared by every call, and taken whole by Close
	closed bool

	// mu guards the rest. It is held across the calls that change what is
	// recorded, and never across a copy or a wait for an event.
	mu       sync.Mutex
	stream   uintptr // for background copies; made on first use
	blocks   map[driver.Addr]struct{}
	events   map[driver.Event]struct{}
	staging  []uintptr
	reserved map[driver.Addr]int64
	pages    map[uint64]struct{}
	mapped   map[driver.Addr]int64 // the size of the page at each address
	access   []accessDesc          // this device, then the peers that new mappings open to
	peers    map[*device]*context  // the last context of each device that Copy introduced
}

func (d *device) Open() (driver.Context, error) {
	if d.info.Index < 0 {
		return nil, d.wrap(errors.New("this process cannot use the card; see CUDA_VISIBLE_DEVICES"))
	}
	p, err := d.retain()
	if err != nil {
		return nil, d.wrap(err)
	}
	c := &context{
		primary:  p,
		blocks:   map[driver.Addr]struct{}{},
		events:   map[driver.Event]struct{}{},
		reserved: map[driver.Addr]int64{},
		pages:    map[uint64]struct{}{},
		mapped:   map[driver.Addr]int64{},
		access:   []accessDesc{{d.location(), accessReadWrite}},
		peers:    map[*device]*context{},
	}
	if c.granularity, err = c.findGranularity(); err != nil {
		return nil, d.wrap(errors.Join(err, p.release()))
	}
	c.maxPitch, _ = c.lib.attribute(d.handle, attributeMaxPitch) // with 0, callers copy run by run
	if c.granularity > 0 {
		return mapper{c}, nil
	}
	return c, nil
}

var errClosed = errors.New("the context is closed")

// do runs fn with the context current and open.
func (c *context) do(fn func() error) error {
	c.life.RLock()
	defer c.life.RUnlock()
	if c.closed {
		return c.dev.wrap(errClosed)
	}
	return c.dev.wrap(c.within(fn))
}

// change is do with c.mu held.
func (c *context) change(fn func() error) error {
	return c.do(func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		return fn()
	})
}

func (c *context) Alloc(n int64) (a driver.Addr, err error) {
	if n <= 0 {
		return 0, c.dev.wrap(fmt.Errorf("cannot allocate %d bytes", n))
	}
	err = c.change(func() error {
		err := c.lib.call("cuMemAlloc_v2", uintptr(unsafe.Pointer(&a)), uintptr(n))
		if err == nil {
			c.blocks[a] = struct{}{}
		}
		return err
	})
	return a, err
}

func (c *context) Free(a driver.Addr) error { return c.change(func() error { return c.free(a) }) }

// c.mu must be held.
func (c *context) free(a driver.Addr) error {
	if _, ok := c.blocks[a]; !ok {
		return fmt.Errorf("%#x is not an allocation of this context", a)
	}
	err := c.lib.call("cuMemFree_v2", uintptr(a))
	if err == nil {
		delete(c.blocks, a)
	}
	return err
}

func (c *context) Sync() error { return c.do(c.synchronize) }

func (c *context) synchronize() error { return c.lib.call("cuCtxSynchronize") }

// Close gives back all that it can, and returns the first error.
func (c *context) Close() error {
	c.life.Lock()
	defer c.life.Unlock()
	if c.closed {
		return nil
	}
	c.closed = true
	c.mu.Lock()
	defer c.mu.Unlock()
	var first error
	note := func(err error) {
		if first == nil {
			first = err
		}
	}
	note(c.within(func() error {
		// Neither freeing nor unmapping can be relied on to wait for queued work.
		if err := c.synchronize(); err != nil {
			note(err)
			if c.synchronize() != nil {
				return nil // work may be running, so only releasing the context is safe
			}
		}
		for e := range c.events {
			note(c.freeEvent(e))
		}
		if c.stream != 0 {
			note(c.lib.call("cuStreamDestroy_v2", c.stream))
		}
		for _, p := range c.staging {
			note(c.lib.call("cuMemFreeHost", p))
		}
		for a := range c.blocks {
			note(c.free(a))
		}
		for a, n := range c.mapped {
			note(c.unmap(a, n))
		}
		for handle := range c.pages {
			note(c.freePage(handle))
		}
		for a := range c.reserved {
			note(c.unreserve(a))
		}
		return nil
	}))
	c.peers = nil
	note(c.release())
	return c.dev.wrap(first)
}
