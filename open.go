package berth

import (
	"errors"
	"fmt"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/memory/transfer"
)

// A Handle opens its device when it first needs memory, and closes it when its last
// user leaves. The users are the Manager until Close, each storage, and each call that
// is about to reach the driver. So a borrow that outlasts Close keeps the device open,
// and nothing reaches a closed context.

// An openDevice is what a Handle has once its device is open.
type openDevice struct {
	ctx    driver.Context
	fencer driver.Fencer // may be nil
	pool   *alloc.Pool
	port   *transfer.Port
}

// open returns the open device. Unless the caller is a user, only its pool may be
// called, which refuses once it is closed.
func (h *Handle) open() (*openDevice, error) {
	if o := h.opened.Load(); o != nil {
		return o, nil
	}
	if err := h.enter(); err != nil {
		return nil, err
	}
	o, err := h.openOnce()
	return o, errors.Join(err, h.leave())
}

func (h *Handle) openOnce() (*openDevice, error) {
	h.opening.Lock()
	defer h.opening.Unlock()
	if o := h.opened.Load(); o != nil {
		return o, nil
	}
	ctx, err := h.dev.Open()
	if errors.Is(err, driver.ErrOutOfMemory) {
		return nil, errorf(ErrOutOfMemory, "%s is too full to be opened (%w); choose another device, or wait for room with Manager.Acquire", h.device, err)
	}
	if err != nil {
		return nil, errorf(ErrUnavailable, "cannot open %s: %w", h.device, err)
	}
	o := &openDevice{ctx: ctx, port: transfer.New(ctx)}
	o.fencer, _ = ctx.(driver.Fencer)
	memory := h.dev.Memory
	if h.isHost() {
		memory = alloc.Seldom(memory, time.Now) // it reads several files
	}
	o.pool = alloc.New(alloc.Config{Context: ctx, Memory: memory, Gate: h.gate()})
	err = o.pool.SetLimit(h.limit.Load())
	if err == nil && h.fixedSegments {
		err = o.pool.SetExpandable(false)
	}
	if err != nil {
		return nil, h.failed("set up", errors.Join(err, ctx.Close()))
	}
	h.opened.Store(o)
	return o, nil
}

// ifOpen calls fn as a user of the device, unless it has never been opened.
func (h *Handle) ifOpen(verb string, fn func(*openDevice) error) (err error) {
	if !h.valid() {
		return errNoAllocator
	}
	if err := h.enter(); err != nil {
		return err
	}
	if o := h.opened.Load(); o != nil {
		err = h.failed(verb, fn(o))
	}
	return errors.Join(err, h.leave())
}

// failed words a driver's error, if there is one.
func (h *Handle) failed(verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("berth: cannot %s %s: %w", verb, h.device, err)
}

// enter adds a user, unless the Manager is closed.
func (h *Handle) enter() error {
	h.mu.Enter()
	defer h.mu.Leave()
	if h.closed {
		return errManagerClosed
	}
	h.users++
	return nil
}

// leave removes a user, and closes the device after the last.
func (h *Handle) leave() error {
	h.mu.Enter()
	return h.dropUsers(1)
}

// dropUsers is leave for n users. h.mu must have been entered, and is left.
func (h *Handle) dropUsers(n int) error {
	h.users -= n
	last := h.users == 0
	h.mu.Leave()
	if last {
		return h.closeDevice()
	}
	return nil
}

func (h *Handle) closeDevice() error {
	o := h.opened.Load()
	if o == nil {
		return nil
	}
	return h.failed("close", errors.Join(o.pool.Close(), o.ctx.Close()))
}

func (h *Handle) refuseNewWork() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed = true
}

func (h *Handle) isClosed() bool {
	h.mu.Enter()
	defer h.mu.Leave()
	return h.closed
}
