package transfer

import (
	"errors"

	"github.com/berth/berth/internal/driver"
)

// maxLanes bounds a device's page-locked memory, which the whole machine pays for.
const maxLanes = 4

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

// lane returns a lane for a stream of n bytes. It never waits for one, since the
// holder of another may be waiting for this stream, through a pipe.
func (p *Port) lane(n int64) *lane {
	if p.stager != nil {
		if l := p.stagedLane(); l != nil {
			return l
		}
	}
	buf := make([]byte, min(n, chunk))
	return &lane{port: p, buffers: [2][]byte{buf, buf}}
}

func (p *Port) stagedLane() *lane {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		l := p.idle[last]
		p.idle = p.idle[:last]
		return l
	}
	if p.lanes == maxLanes {
		return nil
	}
	both, err := p.stager.Staging(2 * chunk)
	if err != nil {
		return nil // page-locked memory only makes the copy faster
	}
	p.lanes++
	return &lane{port: p, staged: true, buffers: [2][]byte{both[:chunk:chunk], both[chunk:]}}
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

// close waits for both buffers and hands the lane on.
func (l *lane) close() error {
	err := errors.Join(l.wait(0), l.wait(1))
	if l.staged {
		l.port.mu.Lock()
		l.port.idle = append(l.port.idle, l)
		l.port.mu.Unlock()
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
