package tensorfile

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/transfer"
	"github.com/berth/berth/internal/system/diskfile"
)

// Each device has a queue of jobs and some workers, and each worker has one buffer.
//
// A window that is in the page cache is work for a processor, so a queue starts with a
// worker for each. On the host such a window is read straight into its tensors. A window
// that is not cached is read into the worker's buffer with direct I/O, and copied from
// there. The first of those brings in more workers, since a disk reaches its speed only
// with many reads in flight. For a GPU the buffer is page-locked, and the device copies
// from it while the other workers read.
//
// The devices of one load share a number of workers, which bounds its memory.

// A pace is the size of a read, and how many are in flight.
type pace struct {
	windowSize int64
	workers    int
}

var (
	localPace  = pace{transfer.BufferSize, format.DiskWorkers}
	remotePace = pace{8 << 20, 8} // each read pays for a round trip
)

// maxReadsInPlace is the number of tensors in a window beyond which one read and a copy
// cost less than a read for each.
const maxReadsInPlace = 64

// A queue is the jobs of one device.
type queue struct {
	*loader
	pace
	port  *transfer.Port
	runs  [][]job
	taken atomic.Int64 // runs

	addWorkers func() // starts the rest of the pace's workers, the first time
}

// fill reads all the targets, and checks them.
func (l *loader) fill(ctx context.Context) error {
	p := localPace
	if l.file.IsRemote() {
		p = remotePace
	}
	p.workers = max(1, p.workers/max(1, len(l.targets)))
	var queues []*queue
	for port, targets := range l.targets {
		runs, err := l.planRuns(targets, p.windowSize)
		if err != nil {
			return err
		}
		queues = append(queues, &queue{loader: l, pace: p, port: port, runs: runs})
	}

	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var workers sync.WaitGroup
	for _, q := range queues {
		start := func(n int) {
			for range n {
				workers.Go(func() {
					if err := q.work(ctx); err != nil {
						stop(err)
					}
				})
			}
		}
		all := min(q.workers, len(q.runs))
		first := min(all, format.CPUWorkers())
		if p.windowSize == remotePace.windowSize {
			first = all // there it cannot always be told what is cached
		}
		q.addWorkers = sync.OnceFunc(func() { start(all - first) })
		start(first)
	}
	workers.Wait()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if record, err := l.checker.Finish(ctx); err != nil {
		return l.file.BlameRecord(record, err)
	}
	return nil
}

// work runs jobs until there are none left or ctx ends.
func (q *queue) work(ctx context.Context) error {
	w := worker{queue: q}
	defer w.freeBuffer()
	for {
		run := int(q.taken.Add(1)) - 1
		if run >= len(q.runs) {
			return nil
		}
		for _, j := range q.runs[run] {
			var err error
			switch {
			case ctx.Err() != nil:
				return context.Cause(ctx)
			case j.whole != nil:
				err = w.fillWhole(ctx, j.whole)
			default:
				err = w.fillWindow(j)
			}
			if err != nil {
				return err
			}
		}
	}
}

// A worker is one goroutine of a queue.
type worker struct {
	*queue
	buf       []byte           // of a window's size; nil until it is needed
	own       *diskfile.Buffer // buf's memory, or nil if buf is the port's page-locked memory
	converted []byte           // elements of a new type on their way to a GPU
}

func (w *worker) needBuffer() (err error) {
	if w.buf == nil && w.windowSize == transfer.BufferSize {
		w.buf = w.port.TakeBuffer()
	}
	if w.buf != nil {
		return nil
	}
	if w.own, err = diskfile.NewBuffer(int(w.windowSize)); err == nil {
		w.buf = w.own.Bytes
	}
	return err
}

func (w *worker) freeBuffer() {
	if w.own != nil {
		w.own.Free()
	} else if w.buf != nil {
		w.port.ReturnBuffer(w.buf)
	}
}

// canReadInPlace reports whether a target's stored bytes can go straight to its memory.
func (w *worker) canReadInPlace(t *target) bool {
	return w.port.IsHostVisible() && t.src == t.src.Source()
}

func (w *worker) fillWindow(j job) error {
	first := j.segments[0]
	isCold := first.file().IsCold(j.from, j.size())
	if isCold {
		w.addWorkers()
	}
	needsBuffer := func(s segment) bool { return !w.canReadInPlace(s.target) }
	if !isCold && len(j.segments) <= maxReadsInPlace && !slices.ContainsFunc(j.segments, needsBuffer) {
		for _, s := range j.segments {
			if err := s.withSpan(func(span transfer.Span) error { return w.readInPlace(s, span) }); err != nil {
				return w.file.Blame(s.src, err)
			}
			w.report(s.Size)
		}
		return nil
	}
	if err := w.readWindow(j, isCold); err != nil {
		return w.file.Blame(first.src, err)
	}
	for _, s := range j.segments {
		data := w.buf[s.start()-j.from:][:s.Size]
		err := w.checkAndFix(s, data)
		if err == nil {
			err = w.deliver(s.target, s.At, data)
		}
		if err != nil {
			return w.file.Blame(s.src, err)
		}
	}
	return nil
}

func (w *worker) readInPlace(s segment, span transfer.Span) error {
	data, _ := span.Slice(s.At, s.Size).Bytes()
	if err := s.Record.ReadAt(data, s.Offset); err != nil {
		return err
	}
	return w.checkAndFix(s, data)
}

func (w *worker) readWindow(j job, isCold bool) error {
	err := w.needBuffer()
	switch file := j.segments[0].file(); {
	case err != nil:
	case isCold:
		err = file.ReadDirect(w.buf, j.from, j.size())
	default:
		_, err = file.ReadAt(w.buf[:j.size()], j.from)
	}
	if errors.Is(err, io.EOF) {
		return stored.Truncated("the file has shrunk since it was opened")
	}
	return err
}

// checkAndFix takes a segment's bytes as the file has them, and leaves its elements.
func (w *worker) checkAndFix(s segment, data []byte) error {
	err := w.checker.Add(s.Record, s.Offset, data)
	s.Fix.Apply(data, s.src.Source().DType)
	return err
}

func (w *worker) fillWhole(ctx context.Context, t *target) (err error) {
	if w.canReadInPlace(t) {
		err = t.withSpan(func(span transfer.Span) error {
			data, _ := span.Bytes()
			return t.src.Fill(data, &w.checker)
		})
		w.report(t.src.Bytes())
	} else {
		err = w.stream(ctx, t)
	}
	if err != nil {
		return w.file.Blame(t.src, err)
	}
	return nil
}

// stream fills a whole target through the worker's buffer.
func (w *worker) stream(ctx context.Context, t *target) error {
	source := t.src.Source()
	if source.IsHeldWhole() {
		w.holding.Lock()
		defer w.holding.Unlock()
	}
	if err := w.needBuffer(); err != nil {
		return err
	}
	from := source.Stream(&w.checker)
	for at := int64(0); at < source.Bytes(); at += w.windowSize {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		data := w.buf[:min(w.windowSize, source.Bytes()-at)]
		if _, err := io.ReadFull(from, data); err != nil {
			return err
		}
		if err := w.deliver(t, at, data); err != nil {
			return err
		}
	}
	return nil
}

// deliver puts elements from the worker's buffer into a target. They are the bytes from
// an offset on of the tensor as it is stored, before any change of type.
func (w *worker) deliver(t *target, at int64, data []byte) error {
	size := t.src.CastSize(int64(len(data)))
	err := t.withSpan(func(whole transfer.Span) error {
		span := whole.Slice(t.src.CastSize(at), size)
		host, isHost := span.Bytes()
		switch {
		case t.src != t.src.Source() && isHost:
			return t.src.CastInto(host, data)
		case t.src != t.src.Source():
			return w.castToDevice(t.src, span, data)
		case isHost:
			copy(host, data)
			return nil
		case w.own == nil && span.Port == w.port: // a tensor may have spilled to another port
			return span.WriteFromBuffer(data)
		}
		return span.Write(data)
	})
	if err == nil {
		w.report(size)
	}
	return err
}

func (w *worker) castToDevice(src *stored.Tensor, span transfer.Span, data []byte) error {
	const batch = 128 << 10 // elements
	step := batch * src.Source().DType.Size()
	for at := int64(0); at < int64(len(data)); at += step {
		in := data[at:min(at+step, int64(len(data)))]
		size := src.CastSize(int64(len(in)))
		w.converted = slices.Grow(w.converted[:0], int(size))[:size]
		if err := src.CastInto(w.converted, in); err != nil {
			return err
		}
		if err := span.Slice(src.CastSize(at), size).Write(w.converted); err != nil {
			return err
		}
	}
	return nil
}
