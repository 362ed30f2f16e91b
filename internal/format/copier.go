package format

import (
	"context"
	"io"
	"sync"

	"github.com/berth/berth/internal/format/stored"
)

// copyBuffer fits the processor's cache and makes system calls rare.
const copyBuffer = 256 << 10

// A copier streams tensors through one buffer until its context ends.
type copier struct {
	ctx     context.Context
	file    *File
	buf     []byte
	readErr error // the last, which is no fault of the writer's
}

func (f *File) newCopier(ctx context.Context) *copier {
	return &copier{ctx: ctx, file: f, buf: make([]byte, copyBuffer)}
}

func (c *copier) copy(w io.Writer, t *stored.Tensor) error {
	r := t.Reader(c.ctx)
	for left := t.Bytes(); left > 0; left -= copyBuffer {
		if err := c.ctx.Err(); err != nil {
			return err
		}
		part := c.buf[:min(left, copyBuffer)]
		if _, err := io.ReadFull(r, part); err != nil {
			c.readErr = c.file.Blame(t, err)
			return c.readErr
		}
		if _, err := w.Write(part); err != nil {
			return err
		}
	}
	return nil
}

// eachTensor calls fn with the index of each of tensors, on several goroutines, and
// with a copier for its use. At most one tensor is held whole at a time.
func (f *File) eachTensor(ctx context.Context, tensors []*stored.Tensor, fn func(i int, from *copier) error) error {
	if err := f.Prepare(ctx, tensors...); err != nil {
		return err
	}
	var holding sync.Mutex
	return Parallel(ctx, len(tensors), CPUWorkers(), func() func(int) error {
		from := f.newCopier(ctx)
		return func(i int) error {
			if tensors[i].IsHeldWhole() {
				holding.Lock()
				defer holding.Unlock()
			}
			return fn(i, from)
		}
	})
}
