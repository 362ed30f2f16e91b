package cuda

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/dl"
)

// record returns a new event that marks the stream's work so far. The context
// must be current, and c.mu not held.
func (c *gpuContext) record(stream uintptr) (e driver.Event, err error) {
	if err := c.lib.call("cuEventCreate", uintptr(unsafe.Pointer(&e)), eventDisableTiming); err != nil {
		return 0, err
	}
	err = c.lib.call("cuEventRecord", uintptr(e), stream)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events[e] = struct{}{}
	if err != nil {
		_ = c.freeEventLocked(e) // or Close will
		return 0, err
	}
	return e, nil
}

func (c *gpuContext) Record(s driver.Stream) (e driver.Event, err error) {
	err = c.do(func() error {
		e, err = c.record(uintptr(s))
		return err
	})
	return e, err
}

func (c *gpuContext) Done(e driver.Event) (done bool, err error) {
	err = c.do(func() error {
		err := c.lib.call("cuEventQuery", uintptr(e))
		done = err == nil
		if errors.Is(err, notReady) {
			return nil
		}
		return err
	})
	return done, err
}

func (c *gpuContext) Wait(e driver.Event) error {
	return c.do(func() error { return c.drainOnError(c.lib.call("cuEventSynchronize", uintptr(e))) })
}

func (c *gpuContext) FreeEvent(e driver.Event) error {
	return c.change(func() error { return c.freeEventLocked(e) })
}

func (c *gpuContext) freeEventLocked(e driver.Event) error {
	if _, ok := c.events[e]; !ok {
		return fmt.Errorf("%#x is not an event of this context", e)
	}
	err := c.lib.call("cuEventDestroy_v2", uintptr(e))
	if err == nil {
		delete(c.events, e)
	}
	return err
}

func (c *gpuContext) Staging(n int64) (buf []byte, err error) {
	if n <= 0 {
		return nil, c.dev.wrap(fmt.Errorf("cannot page-lock %d bytes", n))
	}
	err = c.change(func() error {
		var p uintptr
		err := c.lib.call("cuMemHostAlloc", uintptr(unsafe.Pointer(&p)), uintptr(n), hostAllocPortable)
		if err == nil {
			buf = dl.Bytes(p, n)
			c.staging = append(c.staging, p)
		}
		return err
	})
	return buf, err
}

func (c *gpuContext) StartWrite(dst driver.Addr, src []byte) (driver.Event, error) {
	return c.background(len(src), func(stream uintptr) error {
		return c.lib.call("cuMemcpyHtoDAsync_v2", uintptr(dst), uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)), stream)
	})
}

func (c *gpuContext) StartRead(dst []byte, src driver.Addr) (driver.Event, error) {
	return c.background(len(dst), func(stream uintptr) error {
		return c.lib.call("cuMemcpyDtoHAsync_v2", uintptr(unsafe.Pointer(&dst[0])), uintptr(src), uintptr(len(dst)), stream)
	})
}

// background starts a copy of n bytes on a stream that waits for no other, so
// that loading overlaps the caller's kernels.
func (c *gpuContext) background(n int, start func(stream uintptr) error) (e driver.Event, err error) {
	err = c.do(func() error {
		stream, err := c.copyStream()
		if err == nil && n > 0 {
			err = start(stream)
		}
		if err != nil {
			return err
		}
		e, err = c.record(stream)
		return c.drainOnError(err)
	})
	return e, err
}

func (c *gpuContext) copyStream() (uintptr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stream == 0 {
		var stream uintptr
		if err := c.lib.call("cuStreamCreate", uintptr(unsafe.Pointer(&stream)), streamNonBlocking); err != nil {
			return 0, err
		}
		c.stream = stream
	}
	return c.stream, nil
}
