package metal

import (
	"errors"
	"fmt"
	"sync"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text/size"
)

// pageSize is that of Apple silicon, and a multiple of Intel's. A buffer wraps whole pages.
const pageSize = 16 << 10

// hostContext is what a Metal context takes over unchanged from the host's.
// That includes Sync, since berth queues no work of its own on the GPU.
type hostContext interface {
	driver.Context
	driver.HostVisible
	driver.Zeroer
}

type context struct {
	hostContext
	dev *device

	mu      sync.Mutex
	buffers map[driver.Addr]buffer
	held    int64
}

type buffer struct {
	id   object // an MTLBuffer
	size int64
}

func (d *device) Open() (driver.Context, error) {
	c, err := d.open()
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (d *device) open() (*context, error) {
	pages, err := d.host.Open()
	if err != nil {
		return nil, err
	}
	return &context{hostContext: pages.(hostContext), dev: d, buffers: map[driver.Addr]buffer{}}, nil
}

// Alloc stays within the advised working set. Metal would grant more, and fail
// later inside someone's command buffer.
func (c *context) Alloc(n int64) (driver.Addr, error) {
	if n > c.dev.maxBuffer {
		return 0, fmt.Errorf("metal: %s is more than the largest buffer, %s: %w",
			size.Format(n), size.Format(c.dev.maxBuffer), driver.ErrOutOfMemory)
	}
	if n > 0 {
		n = (n + pageSize - 1) &^ (pageSize - 1)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	total, left := c.dev.workingSet()
	// Metal does not promise to count wrapped memory as allocated.
	left = max(0, min(left, total-c.held))
	if n > left {
		return 0, fmt.Errorf("metal: %s is more than the %s left of the working set of %s: %w",
			size.Format(n), size.Format(left), size.Format(total), driver.ErrOutOfMemory)
	}
	a, err := c.hostContext.Alloc(n)
	if err != nil {
		return 0, err
	}
	b, o := buffer{size: n}, c.dev.objc
	o.pooled(func() {
		b.id = o.get(c.dev.id, "newBufferWithBytesNoCopy:length:options:deallocator:", uintptr(a), uintptr(n), storageModeShared, 0)
	})
	if b.id == 0 {
		err := fmt.Errorf("metal: the device refused a buffer of %s: %w", size.Format(n), driver.ErrOutOfMemory)
		return 0, errors.Join(err, c.hostContext.Free(a))
	}
	c.buffers[a] = b
	c.held += n
	return a, nil
}

// Free releases the buffer before the pages under it.
func (c *context) Free(a driver.Addr) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unwrap(a)
	return c.hostContext.Free(a)
}

// c.mu must be held.
func (c *context) unwrap(a driver.Addr) {
	if b, ok := c.buffers[a]; ok {
		c.dev.objc.pooled(func() { c.dev.objc.release(b.id) })
		c.held -= b.size
		delete(c.buffers, a)
	}
}

func (c *context) Copy(dst driver.Addr, from driver.Context, src driver.Addr, n int64) error {
	source, ok := from.(driver.HostVisible)
	if !ok {
		return errors.ErrUnsupported
	}
	return c.Write(dst, source.Bytes(src, n))
}

func (c *context) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for a := range c.buffers {
		c.unwrap(a)
	}
	return c.hostContext.Close()
}
