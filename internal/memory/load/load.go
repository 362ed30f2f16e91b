// Package load answers "does this model fit here, and how fast does it load?".
package load

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/shard"
	"github.com/berth/berth/tensorfile"
)

// Options say how to load.
type Options struct {
	Devices  []berth.Device // the only ones to use; with none the model is spread as needed
	File     tensorfile.Options
	DryRun   bool
	Map      bool
	Verify   bool
	Progress func(done, total berth.Size) // may be nil
}

// A Share is the part of a model on one device. Tied tensors count once in Bytes.
type Share struct {
	Device  berth.Device
	Tensors int
	Bytes   berth.Size
}

// A Result says where a model went, or would go.
type Result struct {
	Tensors   int
	Bytes     berth.Size
	Shares    []Share   // in the Manager's order of devices
	Plan      shard.Map // nil if the model does not fit
	Claim     Claim
	LeftAlone []tensorfile.Entry // what a change of dtype did not apply to
	Elapsed   time.Duration      // allocating and reading; zero in a dry run
}

// Run loads the model at path, and frees it again. The Result is nil after an error,
// except in a dry run of a model that does not fit.
func Run(ctx context.Context, m *berth.Manager, path string, o Options) (*Result, error) {
	f, err := tensorfile.OpenWith(path, o.File)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if bad := f.Unsupported(); len(bad) > 0 {
		return nil, fmt.Errorf("%s: %q is %s, which berth cannot load; 'berth inspect' lists the rest, "+
			"and 'berth convert --skip-unsupported' extracts it", path, bad[0].Name, bad[0].What)
	}
	l := &loading{m: m, file: f, entries: f.Entries(), Options: o, limits: map[berth.Device]berth.Size{}}
	if o.DryRun {
		plan, err := l.makePlan()
		if err != nil && !errors.Is(err, berth.ErrOutOfMemory) {
			return nil, err
		}
		return l.summarize(plan), err
	}
	r, tensors, err := l.planAndRead(ctx)
	if err == nil && o.Verify {
		err = verify(ctx, f, l.entries, tensors)
	}
	if err = errors.Join(err, berth.Free(tensors)); err != nil {
		return nil, err
	}
	return r, nil
}

// A loading is the state of one Run.
type loading struct {
	Options
	m       *berth.Manager
	file    *tensorfile.File
	entries []tensorfile.Entry
	limits  map[berth.Device]berth.Size // of the GPUs that took less than was planned
}

// planAndRead loads the model. A GPU may take less than was planned: fixed segments waste
// room, and other processes take it. Unless the devices were named, it then plans again
// with no more for that GPU than it held.
func (l *loading) planAndRead(ctx context.Context) (*Result, map[string]*berth.Tensor, error) {
	for retries := 3 * len(l.m.Devices()); ; retries-- {
		plan, err := l.makePlan()
		if err != nil {
			return nil, nil, err
		}
		r := l.summarize(plan)
		start := time.Now()
		tensors, err := l.read(withProgress(ctx, l.Progress, r.Bytes), plan)
		r.Elapsed = time.Since(start)
		full, ok := errors.AsType[*berth.OutOfMemoryError](err)
		if !ok || len(l.Devices) > 0 || full.Device == berth.CPU() || retries == 0 {
			return r, tensors, err
		}
		l.limits[full.Device] = max(full.Live, 1) // zero is no limit
		if err := emptyCaches(l.m, r.Shares); err != nil {
			return nil, nil, err
		}
	}
}

func withProgress(ctx context.Context, report func(done, total berth.Size), total berth.Size) context.Context {
	if report == nil {
		return ctx
	}
	var done berth.Size
	return tensorfile.WithProgress(ctx, func(n berth.Size) {
		done += n
		report(done, total)
	})
}

func emptyCaches(m *berth.Manager, shares []Share) error {
	for _, s := range shares {
		h, err := m.Handle(s.Device)
		if err == nil {
			err = h.EmptyCache()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *loading) read(ctx context.Context, plan shard.Map) (map[string]*berth.Tensor, error) {
	if !l.Map {
		return shard.Load(ctx, l.m, l.file, plan)
	}
	h, err := l.m.Handle(berth.CPU())
	if err != nil {
		return nil, err
	}
	return l.file.Map(ctx, h)
}

// verify reads every tensor back from its device and compares it with the file.
func verify(ctx context.Context, f *tensorfile.File, entries []tensorfile.Entry, tensors map[string]*berth.Tensor) error {
	c := &comparer{buf: make([]byte, 1<<20)}
	for _, e := range entries {
		err := ctx.Err()
		if err == nil {
			c.want, err = f.Reader(e.Name)
		}
		if err == nil {
			_, err = tensors[e.Name].WriteTo(c)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var errDiffers = errors.New("it differs from the file; check the device with 'berth doctor --test'")

// A comparer fails a write that is not what want yields next.
type comparer struct {
	want io.Reader
	buf  []byte
}

func (c *comparer) Write(p []byte) (done int, err error) {
	for done < len(p) {
		n, err := io.ReadFull(c.want, c.buf[:min(len(c.buf), len(p)-done)])
		if err != nil {
			return done, err
		}
		if !bytes.Equal(c.buf[:n], p[done:done+n]) {
			return done, errDiffers
		}
		done += n
	}
	return done, nil
}
