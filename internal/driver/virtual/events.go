package virtual

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"unsafe"

	"github.com/berth/berth/internal/driver"
)

// An event marks either a caller's stream or a background copy.
type event struct {
	stall *stall // what the stream was waiting for when the event was recorded

	addr driver.Addr // the device range of a copy
	size int64
	run  func() error // nil once the copy has run
	err  error
}

// A stall stands for a kernel that is still running.
type stall struct{ holders int }

func (s *stall) active() bool { return s != nil && s.holders > 0 }

// Stall makes the stream busy until resume is first called: events recorded on
// it meanwhile are not done, and Wait and Sync block.
func (d *Device) Stall(s driver.Stream) (resume func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	st := d.stalls[s]
	if st == nil {
		st = &stall{}
		d.stalls[s] = st
	}
	st.holders++
	return sync.OnceFunc(func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		st.holders--
		if st.holders == 0 {
			delete(d.stalls, s)
			d.resumed.Broadcast()
		}
	})
}

func (c *context) add(e *event) driver.Event {
	c.dev.nextID++
	id := driver.Event(c.dev.nextID)
	c.events[id] = e
	return id
}

// withEvent runs fn on an event as one driver call.
func (c *context) withEvent(op string, id driver.Event, fn func(*event) error) error {
	return c.call(op, func() error {
		e := c.events[id]
		if e == nil {
			return fmt.Errorf("event %d does not exist", id)
		}
		return fn(e)
	})
}

// finish runs the background copies up to and including e.
func (c *context) finish(e *event) error {
	for e.run != nil && len(c.queue) > 0 {
		first := c.queue[0]
		c.queue = slices.Delete(c.queue, 0, 1)
		first.err = first.run()
		first.run = nil
	}
	return e.err
}

// checkIdle refuses to take memory from under a background copy.
func (c *context) checkIdle(a driver.Addr, n int64) error {
	for _, e := range c.queue {
		if e.addr < a+driver.Addr(n) && a < e.addr+driver.Addr(e.size) {
			return fmt.Errorf("a background copy still uses %#x", e.addr)
		}
	}
	return nil
}

func (c *context) Record(s driver.Stream) (id driver.Event, err error) {
	err = c.call("Record", func() error {
		id = c.add(&event{stall: c.dev.stalls[s]})
		return nil
	})
	return id, err
}

func (c *context) Done(id driver.Event) (done bool, err error) {
	err = c.withEvent("Done", id, func(e *event) error {
		done = !e.stall.active()
		return c.finish(e)
	})
	return done, err
}

func (c *context) Wait(id driver.Event) error {
	return c.withEvent("Wait", id, func(e *event) error {
		for e.stall.active() {
			c.dev.resumed.Wait()
		}
		return c.finish(e)
	})
}

func (c *context) FreeEvent(id driver.Event) error {
	return c.withEvent("FreeEvent", id, func(*event) error {
		delete(c.events, id)
		return nil
	})
}

func (c *context) Sync() error {
	return c.call("Sync", func() error {
		for len(c.dev.stalls) > 0 {
			c.dev.resumed.Wait()
		}
		if len(c.queue) == 0 {
			return nil
		}
		return c.finish(c.queue[len(c.queue)-1])
	})
}

func (c *context) Staging(n int64) (buf []byte, err error) {
	err = c.call("Staging", func() error {
		if n <= 0 {
			return fmt.Errorf("invalid size %d", n)
		}
		buf = make([]byte, n)
		c.staging = append(c.staging, buf)
		return nil
	})
	return buf, err
}

func (c *context) StartWrite(dst driver.Addr, src []byte) (driver.Event, error) {
	return c.start("StartWrite", dst, src, func() error { return c.store(dst, src, int64(len(src))) })
}

func (c *context) StartRead(dst []byte, src driver.Addr) (driver.Event, error) {
	return c.start("StartRead", src, dst, func() error { return c.load(dst, src) })
}

func (c *context) start(op string, a driver.Addr, buf []byte, run func() error) (id driver.Event, err error) {
	err = c.call(op, func() error {
		if len(buf) > 0 && !slices.ContainsFunc(c.staging, func(s []byte) bool { return within(buf, s) }) {
			return errors.New("the buffer did not come from Staging")
		}
		if _, _, err := c.cover(a, int64(len(buf))); err != nil {
			return err
		}
		e := &event{addr: a, size: int64(len(buf)), run: run}
		c.queue = append(c.queue, e)
		id = c.add(e)
		return nil
	})
	return id, err
}

// within reports whether inner starts inside outer.
func within(inner, outer []byte) bool {
	return uintptr(unsafe.Pointer(&inner[0]))-uintptr(unsafe.Pointer(&outer[0])) < uintptr(len(outer))
}
