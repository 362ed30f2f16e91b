package transfer

import (
	"errors"

	"github.com/berth/berth/internal/driver"
)

// A lane is two buffers that take turns: the device copies one while the host fills
// or drains the other. Without page-locked memory it has one ordinary buffer, and its
// copies are done when they start.
type lane struct {
	port    *Port
	staged  bool
	buffers [2][]byte
	events  [2]driver.Event
	pending [2]bool
}

// lane returns a lane for a stream of n bytes.
func (p *Port) lane(n int64) *lane {
	if first := p.TakeBuffer(); first != nil {
		if second := p.TakeBuffer(); second != nil {
			return &lane{port: p, staged: true, buffers: [2][]byte{first, second}}
		}
		p.ReturnBuffer(first)
	}
	buf := make([]byte, min(n, chunk))
	return &lane{port: p, buffers: [2][]byte{buf, buf}}
}

// startWrite begins to copy n bytes of buffer i to the device.
func (l *lane) startWrite(i int, dst driver.Addr, n int64) (err error) {
	if !l.staged {
		return l.port.ctx.Write(dst, l.buffers[i][:n])
	}
	l.events[i], err = l.port.stager.StartWrite(dst, l.buffers[i][:n])
	l.pending[i] = err == nil
	return err
}

// startRead begins to copy n bytes from the device to buffer i.
func (l *lane) startRead(i int, src driver.Addr, n int64) (err error) {
	if !l.staged {
		return l.port.ctx.Read(l.buffers[i][:n], src)
	}
	l.events[i], err = l.port.stager.StartRead(l.buffers[i][:n], src)
	l.pending[i] = err == nil
	return err
}

// wait returns when the device has finished with buffer i.
func (l *lane) wait(i int) error {
	if !l.pending[i] {
		return nil
	}
	l.pending[i] = false
	return Finish(l.port.ctx, l.events[i])
}

// close waits for both buffers and returns them to the port.
func (l *lane) close() error {
	err := errors.Join(l.wait(0), l.wait(1))
	if l.staged {
		l.port.ReturnBuffer(l.buffers[1])
		l.port.ReturnBuffer(l.buffers[0])
	}
	return err
}

// Finish waits for an event of ctx, which is a [driver.Fencer], and frees it. If the
// wait fails it waits for the whole device, so that no work outlasts the call.
func Finish(ctx driver.Context, e driver.Event) error {
	fencer := ctx.(driver.Fencer)
	err := fencer.Wait(e)
	if err != nil {
		err = errors.Join(err, ctx.Sync())
	}
	return errors.Join(err, fencer.FreeEvent(e))
}
