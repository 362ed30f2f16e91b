// Package modelcache keeps as many models loaded on one device as its limit allows, and
// loads the others on demand.
//
// A model is whatever a [Loader] makes from a path: an ONNX model, a struct of tensors, or
// a handle of another runtime. It is loaded once however many callers want it. When room is
// short, the cache evicts the idle models that were used longest ago. It does so for its own
// loads, and also when a reservation, a tensor or a run on the device would not fit.
//
// The budget is the device's limit, [berth.Handle.SetLimit], or else its free memory.
// Package berthprom exports the cache's [Stats].
package modelcache

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

// Options adjust a [Cache]. The zero value suits most programs.
type Options struct {
	// IdleTimeout drops a model that nobody has used for that long. Zero keeps it until its
	// room is needed.
	IdleTimeout time.Duration
}

// A Cache holds models of type T on one device. It is safe for concurrent use.
type Cache[T any] struct {
	handle      *berth.Handle
	loader      Loader[T]
	options     Options
	deviceTotal berth.Size

	stopEvicting func()
	turn         chan struct{}  // full while someone makes room; the others wait in order
	loads        sync.WaitGroup // added to under mu, while not closed

	mu       sync.Mutex
	closed   bool
	entries  map[string]*entry[T] // by cleaned path
	changed  chan struct{}        // if not nil, closed when a model is loaded, idle or gone
	requests map[berth.Size]int   // how many calls of Use want each amount of room
	measured map[string]measurement

	loading, unloading int
	clock              uint64 // counts uses, to order them
	stats              Stats
	closeErr           error // the first from closing a model
}

// Stats describes a cache.
type Stats struct {
	Device  berth.Device
	Models  int        // loaded now
	InUse   int        // of those
	Bytes   berth.Size // held by those, or reserved for loads
	Waiting int        // callers that wait for a model

	Hits        int64 // callers whose model was loaded already
	Misses      int64 // callers that had to wait for a load
	Loads       int64 // that succeeded
	LoadErrors  int64
	LoadTime    time.Duration // in the loader, in all
	Evictions   int64         // models dropped to make room
	Expirations int64         // models dropped after Options.IdleTimeout
}

// New returns a cache on h's device, for the caller to close.
func New[T any](h *berth.Handle, loader Loader[T], o Options) (*Cache[T], error) {
	if h.Device().IsZero() {
		return nil, errors.New("modelcache: New needs a Handle, from Manager.Handle")
	}
	if loader == nil {
		return nil, errors.New("modelcache: New needs a Loader, such as an onnx.Loader or a LoadFunc")
	}
	if o.IdleTimeout < 0 {
		return nil, fmt.Errorf("modelcache: IdleTimeout is %v; it cannot be negative, and zero means none", o.IdleTimeout)
	}
	memory, err := h.Memory()
	if err != nil {
		return nil, err
	}
	c := &Cache[T]{
		handle:      h,
		deviceTotal: memory.Total,
		loader:      loader,
		options:     o,
		turn:        make(chan struct{}, 1),
		entries:     map[string]*entry[T]{},
		requests:    map[berth.Size]int{},
		measured:    map[string]measurement{},
		stats:       Stats{Device: h.Device()},
	}
	c.stopEvicting = h.OnPressure(c.relievePressure)
	return c, nil
}

var errClosed = errtext.Newf(berth.ErrClosed, "modelcache: the Cache is closed or was not made by New")

func (c *Cache[T]) checkCall(ctx context.Context) error {
	if c == nil || c.handle == nil {
		return errClosed
	}
	if ctx == nil {
		return errors.New("modelcache: the context is nil; pass one")
	}
	return ctx.Err()
}

// Get returns the model at path, and loads it if it must, or if its file has changed. The
// model stays loaded until release is called, and must not be used or closed afterwards.
// Calling release again does nothing.
//
// Loads wait for room in order of arrival, until ctx ends; the error then matches both
// ctx's and [berth.ErrOutOfMemory]. A model larger than the limit is refused at once. Hold
// one model at a time, unless all that are held together fit: two callers that each hold
// the room that the other waits for will wait until their contexts end.
func (c *Cache[T]) Get(ctx context.Context, path string) (model T, release func(), err error) {
	if err := c.checkCall(ctx); err != nil {
		return model, func() {}, err
	}
	e, err := c.hold(ctx, path)
	if err != nil {
		return model, func() {}, err
	}
	once := new(sync.Once)
	watch := runtime.AddCleanup(once, c.reportNeverReleased, e)
	return e.model, func() {
		once.Do(func() {
			watch.Stop()
			c.release(e)
		})
	}, nil
}

// reportNeverReleased leaves the model loaded, since the caller may still be using it.
func (c *Cache[T]) reportNeverReleased(e *entry[T]) {
	c.handle.ReportLeak("the cached model "+text.Safe(e.path)+" was never released, so it cannot be evicted", e.size)
}

// Use calls fn with the model at path, and with a scope that has reserved room bytes for the
// request's inputs and outputs, as [berth.Handle.Reserve] does. It then closes the scope and
// releases the model.
//
// It is how a server should get both. The cache keeps that room free of models, whereas
// callers that reserve by themselves after [Cache.Get] can end up waiting for the room of
// the very models that they hold.
func (c *Cache[T]) Use(ctx context.Context, path string, room berth.Size, fn func(T, *berth.Scope) error) (err error) {
	if err := c.checkCall(ctx); err != nil {
		return err
	}
	if room < 0 || fn == nil {
		return errors.New("modelcache: Use needs a function, and room that is not negative")
	}
	if err := c.checkFits(room, "the request"); err != nil {
		return err
	}
	c.countRequest(room, +1)
	defer c.countRequest(room, -1)
	if err := c.makeRoomForRequests(ctx, filepath.Clean(path)); err != nil {
		return err
	}
	e, err := c.hold(ctx, path)
	if err != nil {
		return err
	}
	defer c.release(e)
	if err := c.checkFits(e.size+room, "the request with "+text.Safe(path)); err != nil {
		return err
	}
	s, err := c.handle.Reserve(ctx, room)
	if err != nil {
		return err
	}
	defer func() {
		if closeErr := s.Close(); closeErr != nil {
			err = errors.Join(err, closeErr)
		}
	}()
	return fn(e.model, s)
}

func (c *Cache[T]) countRequest(room berth.Size, change int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.requests[room] += change
	if c.requests[room] == 0 {
		delete(c.requests, room)
	}
}

// hold returns the loaded entry for path, which must be released.
func (c *Cache[T]) hold(ctx context.Context, path string) (*entry[T], error) {
	file, _ := os.Stat(path) // a path need not name a file, and one that is gone has not changed
	c.mu.Lock()
	e, err := c.joinLocked(ctx, path, file)
	if err != nil {
		c.mu.Unlock()
		return nil, err
	}
	err = c.awaitLoadLocked(ctx, e)
	c.mu.Unlock()
	if err != nil {
		c.release(e)
		return nil, err
	}
	return e, nil
}

// awaitLoadLocked lets go of c.mu until e's load has ended, if it has not.
func (c *Cache[T]) awaitLoadLocked(ctx context.Context, e *entry[T]) error {
	if e.state == loaded {
		c.stats.Hits++
		return nil
	}
	c.stats.Misses++
	err := c.awaitLocked(ctx, e.done)
	switch {
	case err == nil:
		return e.err
	case e.state == queued:
		return noRoom(e.path, err)
	}
	return fmt.Errorf("modelcache: %s was still loading: %w", text.Safe(e.path), err)
}

// joinLocked makes the caller a user of path's entry, and starts its load if it is new.
// It lets go of c.mu while the entry is draining.
func (c *Cache[T]) joinLocked(ctx context.Context, path string, file os.FileInfo) (*entry[T], error) {
	key := filepath.Clean(path)
	for c.entries[key] != nil && c.entries[key].draining {
		if err := c.awaitLocked(ctx, c.nextChangeLocked()); err != nil {
			return nil, noRoom(path, err)
		}
	}
	if c.closed {
		return nil, errClosed
	}
	e := c.entries[key]
	if e != nil && e.isOutdatedBy(file) {
		c.retireLocked(e)
		e = nil
	}
	if e == nil {
		e = c.startLoadLocked(ctx, key, path, file)
	}
	e.users++
	c.touchLocked(e)
	return e, nil
}

// awaitLocked lets go of c.mu until the channel is closed or ctx ends.
func (c *Cache[T]) awaitLocked(ctx context.Context, event <-chan struct{}) (err error) {
	c.stats.Waiting++
	c.mu.Unlock()
	select {
	case <-event:
	case <-ctx.Done():
		err = ctx.Err()
	}
	c.mu.Lock()
	c.stats.Waiting--
	return err
}

func noRoom(path string, cause error) error {
	return errtext.Newf(berth.ErrOutOfMemory, "modelcache: stopped waiting for room for %s: %w; "+
		"release models sooner or raise the limit", text.Safe(path), cause)
}

// nextChangeLocked returns a channel that the next announceLocked closes.
func (c *Cache[T]) nextChangeLocked() <-chan struct{} {
	if c.changed == nil {
		c.changed = make(chan struct{})
	}
	return c.changed
}

func (c *Cache[T]) announceLocked() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

// Stats returns the current figures.
func (c *Cache[T]) Stats() Stats {
	if c == nil {
		return Stats{}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	stats := c.stats
	stats.InUse = stats.Models
	for _, e := range c.entries {
		if e.isIdle() {
			stats.InUse--
		}
	}
	return stats
}

// Close ends the loads and closes the idle models, and gives their memory back to the
// system. A model in use is closed when it is released. The error is the first that closing
// any model has given. Later calls of Get and Use give [berth.ErrClosed].
func (c *Cache[T]) Close() error {
	if c == nil || c.handle == nil {
		return nil
	}
	c.mu.Lock()
	wasClosed := c.closed
	c.closed = true
	for _, e := range c.entries {
		e.cancel()
		c.retireLocked(e)
	}
	c.mu.Unlock()
	if wasClosed {
		return nil
	}
	c.stopEvicting()
	c.loads.Wait()
	c.awaitUnloads()
	c.emptyDeviceCache()

	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closeErr
}

func (c *Cache[T]) awaitUnloads() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.unloading > 0 {
		changed := c.nextChangeLocked()
		c.mu.Unlock()
		<-changed
		c.mu.Lock()
	}
}
