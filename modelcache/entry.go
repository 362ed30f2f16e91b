package modelcache

// An entry is queued until there is room for its model, then loading, then loaded, and at
// last gone. Its users are the callers that hold the model or wait for it, so a model that
// has just loaded cannot be evicted before those who asked for it have had it. A loaded entry
// with no user is idle, and only an idle one is ever closed.
//
// An entry is retired when it leaves the cache's map: it is evicted or has expired, its file
// has changed, or the cache is closed. It gets no new users, and is closed as soon as it is idle.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/system/diskfile"
	"github.com/berth/berth/internal/text"
)

type state int

const (
	queued state = iota
	loading
	loaded
	gone
)

type entry[T any] struct {
	key, path string
	file      os.FileInfo        // before the load, or nil
	cancel    context.CancelFunc // ends the load
	done      chan struct{}      // closed when the load has ended
	unloaded  chan struct{}      // closed when the model is

	// Set before done is closed.
	model T
	scope *berth.Scope
	size  berth.Size
	err   error

	// The cache's lock guards the rest.
	state    state
	users    int
	lastUse  uint64 // by the cache's clock
	expiry   *time.Timer
	retired  bool
	draining bool // it gets no new users while a load waits for its room
	drains   int  // how often it was drained
}

func (e *entry[T]) isIdle() bool { return e.state == loaded && e.users == 0 }

// isOutdatedBy reports whether the path now names another file, or one that was written to.
func (e *entry[T]) isOutdatedBy(file os.FileInfo) bool {
	if e.file == nil || file == nil {
		return false
	}
	return !diskfile.SameVersion(e.file, file)
}

func (c *Cache[T]) touchLocked(e *entry[T]) {
	c.clock++
	e.lastUse = c.clock
}

// release ends one use of e.
func (c *Cache[T]) release(e *entry[T]) {
	c.mu.Lock()
	c.releaseLocked(e)
	isLastOfClosed := c.closed && e.state == gone && e.err == nil
	c.mu.Unlock()
	if isLastOfClosed { // Close could not wait for it, and the Manager may be closed next
		<-e.unloaded
		c.emptyDeviceCache()
	}
}

func (c *Cache[T]) releaseLocked(e *entry[T]) {
	e.users--
	c.touchLocked(e)
	switch {
	case e.users > 0:
	case e.state == queued: // nobody wants it any more; a load that has begun goes on
		e.cancel()
		c.retireLocked(e)
	case e.state == loaded:
		c.becomeIdleLocked(e)
	}
}

func (c *Cache[T]) becomeIdleLocked(e *entry[T]) {
	c.announceLocked()
	if e.retired {
		c.startUnloadLocked(e)
		return
	}
	if c.options.IdleTimeout > 0 {
		c.setExpiryLocked(e)
	}
	c.shrinkLocked()
}

func (c *Cache[T]) setExpiryLocked(e *entry[T]) {
	if e.expiry != nil {
		e.expiry.Stop()
	}
	use := e.lastUse
	e.expiry = time.AfterFunc(c.options.IdleTimeout, func() {
		c.mu.Lock()
		isExpired := e.isIdle() && e.lastUse == use
		if isExpired {
			c.stats.Expirations++
			c.retireLocked(e)
		}
		c.mu.Unlock()
		if isExpired {
			<-e.unloaded
			c.emptyDeviceCache()
		}
	})
}

// emptyDeviceCache gives back the pages of models that no other model is about to replace.
func (c *Cache[T]) emptyDeviceCache() {
	_ = c.handle.EmptyCache() // it fails only if the device does, which its users will hear of
}

// retireLocked takes e out of the map, and has its model closed if it is idle.
func (c *Cache[T]) retireLocked(e *entry[T]) {
	if e.retired {
		return
	}
	e.retired, e.draining = true, false
	delete(c.entries, e.key)
	c.announceLocked()
	if e.isIdle() {
		c.startUnloadLocked(e)
	}
}

// startUnloadLocked closes a retired, idle model in the background, and then e.unloaded.
func (c *Cache[T]) startUnloadLocked(e *entry[T]) {
	e.state = gone
	if e.expiry != nil {
		e.expiry.Stop()
	}
	c.stats.Models--
	c.stats.Bytes -= e.size
	c.unloading++
	go c.unload(e)
}

func (c *Cache[T]) unload(e *entry[T]) {
	err := errors.Join(guard(func() error { return closeModel(e.model) }), e.scope.Close())
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil && c.closeErr == nil {
		c.closeErr = fmt.Errorf("modelcache: closing %s: %w", text.Safe(e.path), err)
	}
	c.unloading--
	c.announceLocked()
	close(e.unloaded)
}

func closeModel(model any) error {
	if closer, ok := model.(io.Closer); ok {
		return closer.Close()
	}
	return berth.Free(model)
}
