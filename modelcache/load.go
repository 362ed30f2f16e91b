package modelcache

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text"
)

// A Loader makes models from paths. Its methods may be called concurrently.
//
// The cache closes a model with its Close method if it is an [io.Closer], and otherwise
// with [berth.Free]. It then closes the scope that the model was loaded into.
type Loader[T any] interface {
	// Size estimates the memory that the model will hold. If the model turns out larger,
	// the cache goes by what it measured the next time.
	Size(path string) (berth.Size, error)

	// Load loads the model. The scope has a reservation of that size, and lasts as long as
	// the model: make its tensors there, and use [berth.Scope.Charge] for memory that another
	// library holds. A model that takes nothing from the scope, and in which [berth.SizeOf]
	// finds nothing, is charged the whole estimate.
	//
	// The context has the values of the first caller's, and ends when the cache is closed.
	Load(ctx context.Context, s *berth.Scope, path string) (T, error)
}

// A LoadFunc is a [Loader] of models that are about as large as their files.
type LoadFunc[T any] func(ctx context.Context, s *berth.Scope, path string) (T, error)

// Load calls f.
func (f LoadFunc[T]) Load(ctx context.Context, s *berth.Scope, path string) (T, error) {
	return f(ctx, s, path)
}

// Size returns the size of the file, or of the files in the folder and below it. It follows
// links to files, which is what a Hugging Face snapshot consists of.
func (f LoadFunc[T]) Size(path string) (berth.Size, error) {
	root, err := filepath.EvalSymlinks(path)
	if err != nil {
		return 0, err
	}
	var total berth.Size
	err = filepath.WalkDir(root, func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && entry.Name() == ".git" { // a clone has a second copy of the weights there
			return fs.SkipDir
		}
		if info, err := os.Stat(name); err == nil && info.Mode().IsRegular() {
			total += berth.Size(info.Size())
		}
		return nil
	})
	return total, err
}

// guard turns a panic of the loader's into an error. The cache calls it on a goroutine of its
// own, where a panic would end a server that could otherwise have recovered.
func guard(fn func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return fn()
}

// startLoadLocked adds a queued entry, and loads it in the background.
func (c *Cache[T]) startLoadLocked(ctx context.Context, key, path string, file os.FileInfo) *entry[T] {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	e := &entry[T]{key: key, path: path, file: file, cancel: cancel, done: make(chan struct{}), unloaded: make(chan struct{})}
	c.entries[key] = e
	c.loads.Go(func() {
		defer cancel()
		c.finishLoad(e, c.load(ctx, e))
	})
	return e
}

// load waits for room and calls the loader. Where that runs out of memory, the estimate was
// too low, so it tries again with fewer other models for as long as there are any.
func (c *Cache[T]) load(ctx context.Context, e *entry[T]) error {
	estimate, err := c.estimate(e.path)
	if err != nil {
		return err
	}
	want := wish{size: c.correctedSize(e.key, estimate), maxOthers: unbounded}
	for {
		if err := c.checkFits(want.size, text.Safe(e.path)); err != nil {
			return err
		}
		if err := c.reserve(ctx, e, want); err != nil {
			return err
		}
		err := c.callLoader(ctx, e, want.size)
		if err == nil {
			c.rememberSize(e, estimate)
			return nil
		}
		others := c.undoReservation(e)
		if !errors.Is(err, berth.ErrOutOfMemory) || others == 0 {
			return err
		}
		want.maxOthers = others - 1
		if full, ok := errors.AsType[*berth.OutOfMemoryError](err); ok {
			want.size = max(want.size, full.Requested)
		}
	}
}

func (c *Cache[T]) estimate(path string) (size berth.Size, err error) {
	err = guard(func() error {
		size, err = c.loader.Size(path)
		return err
	})
	if err == nil && size < 0 {
		err = fmt.Errorf("modelcache: the Loader says that %s has %d bytes", text.Safe(path), size)
	}
	return size, err
}

// correctedSize returns what the model held the last time that it had this estimate, if that was more.
func (c *Cache[T]) correctedSize(key string, estimate berth.Size) berth.Size {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last, ok := c.measured[key]; ok && last.estimate == estimate {
		return last.held
	}
	return estimate
}

// A measurement is what a model held, for which the loader had given a lower estimate.
type measurement struct{ estimate, held berth.Size }

// rememberSize notes that the loaded model is larger than estimated, if it is.
func (c *Cache[T]) rememberSize(e *entry[T], estimate berth.Size) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.size > estimate {
		c.measured[e.key] = measurement{estimate, e.size}
	}
}

// callLoader loads the model into e.scope, which has that many bytes reserved, and measures it.
func (c *Cache[T]) callLoader(ctx context.Context, e *entry[T], reserved berth.Size) error {
	var held berth.Size
	start := time.Now()
	err := guard(func() (err error) {
		if e.model, err = c.loader.Load(ctx, e.scope, e.path); err != nil {
			return err
		}
		held = max(berth.SizeOf(e.model), reserved-e.scope.SetAside())
		if held > 0 {
			return nil
		}
		held = reserved
		if _, err := e.scope.Charge(filepath.Base(e.path), held); err != nil {
			return errors.Join(err, closeModel(e.model))
		}
		return nil
	})
	e.scope.Unreserve()

	c.mu.Lock()
	defer c.mu.Unlock()
	c.stats.LoadTime += time.Since(start)
	c.stats.Bytes += held - e.size
	e.size = held
	return err
}

// undoReservation frees what a failed load has left, and returns the bytes of the other models.
func (c *Cache[T]) undoReservation(e *entry[T]) (others berth.Size) {
	_ = e.scope.Close() // the load's error says more
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stats.Bytes -= e.size
	e.size = 0
	e.state = queued
	c.loading--
	c.announceLocked()
	return c.stats.Bytes
}

// finishLoad wakes the callers that wait for e.
func (c *Cache[T]) finishLoad(e *entry[T], err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer close(e.done)
	if err != nil {
		if c.closed {
			err = errClosed
		} else if !e.retired || e.users > 0 { // or else it was only given up
			c.stats.LoadErrors++
		}
		e.err, e.state = err, gone
		c.retireLocked(e)
		return
	}
	e.state = loaded
	c.loading--
	c.stats.Loads++
	c.stats.Models++
	c.announceLocked()
	if e.isIdle() {
		c.becomeIdleLocked(e)
	}
}
