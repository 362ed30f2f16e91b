package stored

import (
	"context"
	"fmt"
	"io"
	"runtime"

	"golang.org/x/sys/unix"
)

// Reader returns the tensor's bytes as a stream. It gives the last of them only once
// their checksums have matched. ctx ends the reading of other bytes for that check.
func (t *Tensor) Reader(ctx context.Context) io.Reader {
	source := t.Source()
	r := &finishingReader{ctx: ctx, left: source.Bytes()}
	r.from = source.Stream(&r.checker)
	if t.cast != nil {
		return newCastReader(t, r)
	}
	return r
}

// Stream is Reader for a tensor that is not cast, and a caller that finishes c itself.
func (t *Tensor) Stream(c *Checker) io.Reader {
	if t.parts == nil && t.strides == nil {
		return newViewReader(Extent{Record: t.record, Offset: t.offset, Size: t.Bytes(), Fix: t.Fix}, t, c)
	}
	extents, err := t.Extents()
	if err != nil || extents == nil {
		return &heldReader{t: t, checker: c, left: t.Bytes()} // it meets the error again
	}
	readers := make([]io.Reader, len(extents))
	for i, e := range extents {
		readers[i] = newViewReader(e, t, c)
	}
	return io.MultiReader(readers...)
}

// IsHeldWhole reports whether a stream of t keeps all of t in memory from its first
// Read to its last, as it must if the file has the elements in another order.
func (t *Tensor) IsHeldWhole() bool {
	source := t.Source()
	if source.parts == nil {
		return source.strides != nil
	}
	extents, _ := source.Extents()
	return extents == nil
}

// A finishingReader finishes its Checker before it gives the last bytes.
type finishingReader struct {
	ctx     context.Context
	from    io.Reader
	checker Checker
	left    int64
	err     error // the first, which every later Read gives too
}

func (r *finishingReader) Read(p []byte) (int, error) {
	if r.err != nil {
		return 0, r.err
	}
	var n int
	n, r.err = r.from.Read(p)
	r.left -= int64(n)
	if n > 0 && r.left == 0 {
		if _, err := r.checker.Finish(r.ctx); err != nil {
			r.err = err
			return 0, err // with n, io.ReadFull would drop the error
		}
	}
	return n, r.err
}

// A viewReader reads a run of elements that are stored in C order.
type viewReader struct {
	t       *Tensor
	rest    Extent // what is not yet fetched from the file
	from    cursor
	checker *Checker
	element [16]byte
	partial []byte // the unread end of element
}

func newViewReader(e Extent, t *Tensor, c *Checker) *viewReader {
	return &viewReader{t: t, rest: e, from: cursor{record: e.Record}, checker: c}
}

func (r *viewReader) Read(p []byte) (int, error) {
	if len(r.partial) == 0 {
		if r.rest.Size == 0 {
			return 0, io.EOF
		}
		// Fix-ups work on whole elements.
		size := int(r.t.DType.Size())
		if len(p) >= size {
			return r.fetch(p[:min(int64(len(p)-len(p)%size), r.rest.Size)])
		}
		if _, err := r.fetch(r.element[:size]); err != nil {
			return 0, err
		}
		r.partial = r.element[:size]
	}
	n := copy(p, r.partial)
	r.partial = r.partial[n:]
	return n, nil
}

func (r *viewReader) fetch(p []byte) (int, error) {
	if err := r.from.readAt(p, r.rest.Offset); err != nil {
		return 0, err
	}
	r.rest.Fix.Apply(p, r.t.DType)
	r.rest.Offset += int64(len(p))
	r.rest.Size -= int64(len(p))
	if r.rest.Size == 0 {
		if err := r.from.report(r.checker); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// maxOnHeap is the size above which a heldReader maps its own memory. The
// collector would let several large tensors pile up before it freed the first.
const maxOnHeap = 4 << 20

// A heldReader reads a tensor that it holds whole.
type heldReader struct {
	t       *Tensor
	checker *Checker
	left    int64
	data    []byte
	cleanup runtime.Cleanup // unmaps data if the reader is dropped half way
}

func (r *heldReader) Read(p []byte) (int, error) {
	if r.left == 0 {
		return 0, io.EOF
	}
	if r.data == nil {
		if err := r.hold(); err != nil {
			return 0, err
		}
	}
	n := copy(p, r.data[int64(len(r.data))-r.left:])
	r.left -= int64(n)
	if r.left == 0 {
		r.release()
	}
	runtime.KeepAlive(r)
	return n, nil
}

func (r *heldReader) hold() (err error) {
	if r.left <= maxOnHeap {
		r.data = make([]byte, r.left)
	} else {
		r.data, err = unix.Mmap(-1, 0, int(r.left), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			return fmt.Errorf("no memory to reorder its %d bytes: %w", r.left, err)
		}
		r.cleanup = runtime.AddCleanup(r, unmap, r.data)
	}
	if err = r.t.Fill(r.data, r.checker); err != nil {
		r.release()
	}
	return err
}

func (r *heldReader) release() {
	if len(r.data) > maxOnHeap {
		r.cleanup.Stop()
		unmap(r.data)
	}
	r.data = nil
}

func unmap(b []byte) { _ = unix.Munmap(b) } // fails only for what Mmap did not return
