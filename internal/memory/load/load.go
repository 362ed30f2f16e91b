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
	Device   berth.Device // zero spreads the model as needed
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
	Tensors int
	Bytes   berth.Size
	Shares  []Share // in the Manager's order of devices
	Plan    shard.Map
	Elapsed time.Duration // allocating and reading; zero in a dry run
}

// Run loads the model at path, and frees it again.
func Run(ctx context.Context, m *berth.Manager, path string, o Options) (*Result, error) {
	f, err := tensorfile.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if bad := f.Unsupported(); len(bad) > 0 {
		return nil, fmt.Errorf("%s: %q is %s, which berth cannot load; 'berth inspect' lists the rest, and 'berth convert --skip-unsupported' extracts it", path, bad[0].Name, bad[0].What)
	}
	entries := f.Entries()
	r, tensors, err := place(ctx, m, f, entries, o)
	if err != nil {
		return nil, err
	}
	if o.Verify && !o.DryRun {
		err = verify(ctx, f, entries, tensors)
	}
	return r, errors.Join(err, berth.Free(tensors))
}

// place plans and loads. A GPU may take less than was planned: fixed segments waste
// room, and other processes take it. Unless the device was named, place then plans
// again with no more for that GPU than it held.
func place(ctx context.Context, m *berth.Manager, f *tensorfile.File, entries []tensorfile.Entry, o Options) (*Result, map[string]*berth.Tensor, error) {
	limits := map[berth.Device]berth.Size{}
	for retries := 3 * len(m.Devices()); ; retries-- {
		plan, err := makePlan(m, entries, o, limits)
		if err != nil {
			return nil, nil, err
		}
		r := summarize(m, entries, plan)
		if o.DryRun {
			return r, nil, nil
		}
		start := time.Now()
		tensors, err := read(withProgress(ctx, o.Progress, r.Bytes), m, f, plan, o.Map)
		r.Elapsed = time.Since(start)
		full, ok := errors.AsType[*berth.OutOfMemoryError](err)
		if !ok || !o.Device.IsZero() || full.Device == berth.CPU() || retries == 0 {
			return r, tensors, err
		}
		limits[full.Device] = max(full.Live, 1) // zero is no limit
		if err := emptyCaches(m, r.Shares); err != nil {
			return nil, nil, err
		}
	}
}

func withProgress(ctx context.Context, report func(done, total berth.Size), total berth.Size) context.Context {
	if report == nil {
		return ctx
	}
	var done berth.Size
	return tensorfile.WithProgress(ctx, func(n berth.Size) { done += n; report(done, total) })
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

func read(ctx context.Context, m *berth.Manager, f *tensorfile.File, plan shard.Map, mapped bool) (map[string]*berth.Tensor, error) {
	if !mapped {
		return shard.Load(ctx, m, f, plan)
	}
	h, err := m.Handle(berth.CPU())
	if err != nil {
		return nil, err
	}
	return f.Map(ctx, h)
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

var errDiffers = errors.New("it differs from the file; unless the file has just changed, check the device with 'berth doctor --test'")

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
