package cuda

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text/errtext"
)

// A mapper is a context on a device that has virtual memory.
type mapper struct{ *gpuContext }

func (c *gpuContext) pageProp() allocationProp {
	return allocationProp{kind: allocationPinned, location: c.location()}
}

// findGranularity returns 0 where the device has no virtual memory.
func (c *gpuContext) findGranularity() (n int64, err error) {
	supported, err := c.lib.attribute(c.card.Handle, attributeVirtualMemory)
	if errors.Is(err, invalidValue) { // the driver predates the attribute
		return 0, nil
	}
	if err == nil && supported != 0 {
		prop := c.pageProp()
		err = c.lib.call("cuMemGetAllocationGranularity", uintptr(unsafe.Pointer(&n)),
			uintptr(unsafe.Pointer(&prop)), granularityMinimum)
	}
	if errors.Is(err, errors.ErrUnsupported) {
		return 0, nil
	}
	return n, err
}

func (m mapper) Granularity() int64 { return m.granularity }

func (m mapper) Reserve(n int64) (a driver.Addr, err error) {
	err = m.change(func() error {
		err := m.lib.call("cuMemAddressReserve", uintptr(unsafe.Pointer(&a)), uintptr(n), uintptr(m.granularity), 0, 0)
		if err == nil {
			m.reserved[a] = n
		}
		return err
	})
	return a, err
}

func (m mapper) Unreserve(a driver.Addr) error {
	return m.change(func() error { return m.unreserveLocked(a) })
}

func (c *gpuContext) unreserveLocked(a driver.Addr) error {
	n, ok := c.reserved[a]
	if !ok {
		return fmt.Errorf("%#x is not a reservation of this context", a)
	}
	err := c.lib.call("cuMemAddressFree", uintptr(a), uintptr(n))
	if err == nil {
		delete(c.reserved, a)
	}
	return err
}

func (m mapper) NewPage(n int64) (p driver.Page, err error) {
	err = m.change(func() error {
		var handle uint64
		prop := m.pageProp()
		create := func() error {
			return m.lib.call("cuMemCreate", uintptr(unsafe.Pointer(&handle)), uintptr(n), uintptr(unsafe.Pointer(&prop)), 0)
		}
		err := m.dev.grow(n, func() error { return untilReady(create) })
		if err == nil {
			p = driver.Page{Handle: handle, Size: n}
			m.pages[handle] = n
		}
		return err
	})
	return p, err
}

func (m mapper) FreePage(p driver.Page) error {
	return m.change(func() error { return m.freePageLocked(p.Handle) })
}

func (c *gpuContext) freePageLocked(handle uint64) error {
	if _, ok := c.pages[handle]; !ok {
		return fmt.Errorf("%#x is not a page of this context", handle)
	}
	err := c.lib.call("cuMemRelease", uintptr(handle))
	if err == nil {
		c.dev.shrunk(c.pages[handle])
		delete(c.pages, handle)
	}
	return err
}

// Map makes one call for each page and one for access to them all.
func (m mapper) Map(a driver.Addr, pages []driver.Page) error {
	return m.change(func() (err error) {
		var done int64
		for _, p := range pages {
			at := a + driver.Addr(done)
			err = untilReady(func() error { return m.lib.call("cuMemMap", uintptr(at), uintptr(p.Size), 0, uintptr(p.Handle), 0) })
			if err != nil {
				break
			}
			m.mapped[at] = p.Size
			done += p.Size
		}
		if done == 0 {
			return err
		}
		if err == nil {
			err = m.setAccess(a, done, m.access)
			if err != nil && len(m.access) > 1 {
				// A peer may be too full for the page tables. Copies work without it.
				err = m.setAccess(a, done, m.access[:1])
			}
		}
		if err != nil {
			// Exactly what was mapped, since unmapping a hole is an error.
			if undo := m.unmapLocked(a, done); undo != nil {
				return errors.Join(err, undo)
			}
		}
		return err
	})
}

func (c *gpuContext) setAccess(a driver.Addr, n int64, to []accessDesc) error {
	return untilReady(func() error {
		return c.lib.call("cuMemSetAccess", uintptr(a), uintptr(n), uintptr(unsafe.Pointer(&to[0])), uintptr(len(to)))
	})
}

// untilReady repeats a call while it says NOT_READY, which WSL does while Windows makes
// room on the card. After a second of that, there is no room.
func untilReady(call func() error) error {
	const firstPause, longestPause = time.Millisecond, 512 * time.Millisecond
	err := call()
	for pause := firstPause; pause <= longestPause && errors.Is(err, notReady); pause *= 2 {
		time.Sleep(pause)
		err = call()
	}
	if errors.Is(err, notReady) {
		return errtext.Newf(driver.ErrOutOfMemory, "%w for a whole second, as happens when the card is full", err)
	}
	return err
}

func (m mapper) Unmap(a driver.Addr, n int64) error {
	return m.change(func() error { return m.unmapLocked(a, n) })
}

func (c *gpuContext) unmapLocked(a driver.Addr, n int64) error {
	end := a
	for end < a+driver.Addr(n) && c.mapped[end] > 0 {
		end += driver.Addr(c.mapped[end])
	}
	if n <= 0 || end != a+driver.Addr(n) {
		return fmt.Errorf("%d bytes at %#x are not whole mapped pages", n, a)
	}
	if err := c.lib.call("cuMemUnmap", uintptr(a), uintptr(n)); err != nil {
		return err
	}
	for a < end {
		size := c.mapped[a]
		delete(c.mapped, a)
		a += driver.Addr(size)
	}
	return nil
}
