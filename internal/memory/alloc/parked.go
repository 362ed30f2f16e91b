package alloc

import (
	"fmt"
	"slices"

	"github.com/berth/berth/internal/driver"
)

// A parkedBlock has been freed, but work queued on a stream may still use it. It
// is not live, and stays a used extent until its events are done.
type parkedBlock struct {
	block  Block
	events []driver.Event // those not yet seen to be done
}

// Park frees a block once the events are done. They must come from the pool's
// Context, and the pool frees them.
func (p *Pool) Park(b Block, events []driver.Event) {
	if len(events) == 0 {
		p.Free(b)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		p.freeEvents(events)
		return
	}
	// Looking at the oldest keeps the list short in a program that never misses.
	for len(p.parked) > 0 && p.poll(&p.parked[0]) {
		p.parked = p.parked[1:]
	}
	p.stats.Live -= b.size
	p.hasFreed = true
	p.parked = append(p.parked, parkedBlock{b, slices.Clone(events)})
}

func (p *Pool) fencer() driver.Fencer { return p.cfg.Context.(driver.Fencer) }

// poll frees the block if its events are done. An event that cannot be queried
// counts as pending; waiting for it reports the error.
func (p *Pool) poll(b *parkedBlock) bool {
	for ; len(b.events) > 0; b.events = b.events[1:] {
		if done, err := p.fencer().Done(b.events[0]); err != nil || !done {
			return false
		}
		if p.fencer().FreeEvent(b.events[0]) != nil {
			return false
		}
	}
	p.unpark(b.block)
	return true
}

func (p *Pool) unpark(b Block) { p.arenas[b.arena].index.Release(b.ref) }

// reap frees every parked block whose events are done.
func (p *Pool) reap() {
	pending := p.parked[:0]
	for _, b := range p.parked {
		if !p.poll(&b) {
			pending = append(pending, b)
		}
	}
	p.parked = pending
}

// waitForOne returns when the oldest parked block is free, or, if other calls are
// waiting for them all, when one of those is. It unlocks p.mu meanwhile.
func (p *Pool) waitForOne() error {
	if len(p.parked) == 0 {
		p.waited.Wait()
		return nil
	}
	b := p.parked[0]
	p.parked = p.parked[1:]
	p.waiters++
	p.mu.Unlock()
	var err error
	for ; len(b.events) > 0; b.events = b.events[1:] {
		if err = p.fencer().Wait(b.events[0]); err != nil {
			break
		}
		if err = p.fencer().FreeEvent(b.events[0]); err != nil {
			break
		}
	}
	p.mu.Lock()
	p.waiters--
	p.waited.Broadcast()
	if err != nil {
		p.parked = append(p.parked, b)
		return fmt.Errorf("alloc: waiting for a stream to finish with a freed block: %w", err)
	}
	p.unpark(b.block)
	return nil
}

// drain waits for as many blocks as are parked now. It unlocks p.mu meanwhile.
func (p *Pool) drain() (err error) {
	for n := len(p.parked) + p.waiters; n > 0 && len(p.parked)+p.waiters > 0; n-- {
		if failure := p.waitForOne(); failure != nil {
			err = failure
		}
	}
	return err
}

// freeEvents drops the events of a closed pool. One that the driver will not
// free goes with the Context.
func (p *Pool) freeEvents(events []driver.Event) {
	for _, e := range events {
		_ = p.fencer().FreeEvent(e)
	}
}
