package modelcache

// The models may fill the device's limit except for some spare room, which is for requests:
// the largest that is in Use, and the largest recent ONNX run. One model may always be
// loaded, if it fits at all.
//
// Loads make room one at a time, in order of arrival. A load evicts idle models, least
// recently used first. If none is idle, it drains a busy one: new callers for that wait, so
// that it soon becomes idle. Without this, a few popular models would keep all others out for
// ever. Draining ends when the load has its room, whichever model gave it.
//
// A load does not wait in the line of Handle.Reserve. The callers that hold the models it
// waits for may be in that line themselves.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/berth/berth"
)

const (
	// poll is how often a load looks for room that is freed outside the cache.
	poll = 5 * time.Millisecond

	// grace is how long a load that fits the budget waits for requests to free its room,
	// before it drains a model all the same.
	grace = 50 * time.Millisecond

	// stall is how long a load waits without progress before it drains one more model.
	stall = time.Second

	// The spare room is at least this fraction of the limit.
	minSpareDivisor = 16

	unbounded = berth.Size(math.MaxInt64)
)

// A wish is the room that someone wants to be made.
type wish struct {
	size      berth.Size // for a new model
	maxOthers berth.Size // the most that the other models may hold
	keep      string     // the key of a model that is not to go
}

// checkFits refuses n bytes that the device could not give even if it were empty.
func (c *Cache[T]) checkFits(n berth.Size, what string) error {
	if c.capacity() >= n {
		return nil
	}
	s, err := c.handle.TryReserve(n) // for its error, which has all the figures
	if err != nil {
		return fmt.Errorf("modelcache: %s can never fit: %w", what, err)
	}
	return s.Close()
}

func (c *Cache[T]) capacity() berth.Size {
	if limit := c.handle.Stats().Limit; limit > 0 {
		return min(limit, c.deviceTotal)
	}
	return c.deviceTotal
}

// budgetLocked is the most that the models may hold together.
func (c *Cache[T]) budgetLocked() berth.Size {
	device := c.handle.Stats()
	if device.Limit == 0 {
		return unbounded
	}
	var largestRequest berth.Size
	for room := range c.requests {
		largestRequest = max(largestRequest, room)
	}
	return device.Limit - max(device.Limit/minSpareDivisor, largestRequest+device.KeptFree)
}

// excessLocked is how many bytes of models must go before w can be granted.
func (c *Cache[T]) excessLocked(w wish) berth.Size {
	others := c.stats.Bytes
	if e := c.entries[w.keep]; e != nil {
		others -= e.size
	}
	overBudget := c.stats.Bytes + w.size - c.budgetLocked()
	return min(max(overBudget, others-w.maxOthers), others)
}

// reserve makes room for e's model, and sets it loading.
func (c *Cache[T]) reserve(ctx context.Context, e *entry[T], w wish) error {
	return c.makeRoom(ctx, w, func() (bool, error) {
		s, err := c.handle.TryReserve(w.size)
		if errors.Is(err, berth.ErrOutOfMemory) {
			return false, nil
		}
		if err != nil {
			return false, err
		}
		e.scope, e.size, e.state = s, w.size, loading
		c.stats.Bytes += w.size
		c.loading++
		return true, nil
	})
}

// makeRoomForRequests evicts models other than key's until the spare room is free.
func (c *Cache[T]) makeRoomForRequests(ctx context.Context, key string) error {
	w := wish{maxOthers: unbounded, keep: key}
	c.mu.Lock()
	excess := c.excessLocked(w)
	c.mu.Unlock()
	if excess <= 0 {
		return nil
	}
	if err := c.makeRoom(ctx, w, func() (bool, error) { return true, nil }); err != nil {
		return noRoom(key, err)
	}
	return nil
}

// makeRoom waits its turn, and evicts models until the budget allows w and takeLocked, which
// is called with c.mu held, finds the room really there.
func (c *Cache[T]) makeRoom(ctx context.Context, w wish, takeLocked func() (bool, error)) error {
	select {
	case c.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-c.turn }()
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.endDrainingLocked()

	lastStep := time.Now()
	for ctx.Err() == nil {
		excess := c.excessLocked(w)
		if excess <= 0 {
			if taken, err := takeLocked(); taken || err != nil {
				return err
			}
		}
		if c.stepTowardsLocked(w, excess, time.Since(lastStep)) {
			lastStep = time.Now()
		} else {
			c.pauseLocked(ctx)
		}
	}
	return ctx.Err()
}

// stepTowardsLocked evicts or drains one model, unless it is better to wait.
func (c *Cache[T]) stepTowardsLocked(w wish, excess berth.Size, waited time.Duration) (stepped bool) {
	isStalled := waited > stall
	// Room is on its way while a model is being closed. And while one is loading, the others
	// may as well serve: loads seldom run side by side any faster.
	isChanging := (excess <= 0 && c.unloading > 0) || c.loading > 0
	if isChanging && !isStalled {
		return false
	}
	if e := c.nextToEvictLocked(w.keep); e != nil {
		c.evictLocked(e)
		return true
	}
	leaving := c.leavingBytesLocked()
	mustDrain := excess > leaving || (leaving == 0 && waited > grace) || isStalled
	if !mustDrain {
		return false
	}
	if e := c.nextToDrainLocked(w.keep); e != nil {
		e.draining = true
		e.drains++
		return true
	}
	return false
}

// pauseLocked lets go of c.mu until something may have changed.
func (c *Cache[T]) pauseLocked(ctx context.Context) {
	changed := c.nextChangeLocked()
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-changed:
	case <-time.After(poll):
	case <-ctx.Done():
	}
}

// leavingBytesLocked is the size of the busy models that get no new users: the draining ones,
// and the retired ones, which are counted but not in the map.
func (c *Cache[T]) leavingBytesLocked() berth.Size {
	leaving := c.stats.Bytes
	for _, e := range c.entries {
		if !e.draining {
			leaving -= e.size
		}
	}
	return leaving
}

func (c *Cache[T]) endDrainingLocked() {
	for _, e := range c.entries {
		e.draining = false
	}
	c.announceLocked()
}

// nextToEvictLocked returns the least recently used idle model but keep, or nil.
func (c *Cache[T]) nextToEvictLocked(keep string) (next *entry[T]) {
	for key, e := range c.entries {
		isOlder := next == nil || e.lastUse < next.lastUse
		if key != keep && e.isIdle() && isOlder {
			next = e
		}
	}
	return next
}

// nextToDrainLocked returns the least recently used busy model but keep, or nil. One that was
// drained before and is still here may be held for good, and so comes later.
func (c *Cache[T]) nextToDrainLocked(keep string) (next *entry[T]) {
	for key, e := range c.entries {
		if key == keep || e.state != loaded || e.draining {
			continue
		}
		if next == nil || cmp.Or(cmp.Compare(e.drains, next.drains), cmp.Compare(e.lastUse, next.lastUse)) < 0 {
			next = e
		}
	}
	return next
}

func (c *Cache[T]) evictLocked(e *entry[T]) {
	c.stats.Evictions++
	c.retireLocked(e)
}

// isCrowdedLocked reports whether the models that are staying leave too little spare room,
// as they do when the limit has fallen or requests have grown.
func (c *Cache[T]) isCrowdedLocked() bool {
	var staying berth.Size
	models := 0
	for _, e := range c.entries {
		if e.state == loaded && !e.draining {
			staying += e.size
			models++
		}
	}
	return models > 1 && staying > c.budgetLocked()
}

// shrinkLocked evicts idle models while the cache is crowded.
func (c *Cache[T]) shrinkLocked() {
	for c.stats.Bytes > c.budgetLocked() && c.isCrowdedLocked() {
		e := c.nextToEvictLocked("")
		if e == nil {
			return
		}
		c.evictLocked(e)
	}
}

// relievePressure is called when something else on the device does not fit. It closes one
// idle model, and reports whether there was one.
func (c *Cache[T]) relievePressure() bool {
	c.mu.Lock()
	idle := c.nextToEvictLocked("")
	if idle != nil {
		c.evictLocked(idle)
	} else if c.isCrowdedLocked() {
		c.evictLocked(c.nextToDrainLocked("")) // it goes when its users have ended
	}
	c.mu.Unlock()
	if idle == nil {
		return false
	}
	<-idle.unloaded
	return true
}
