// Package trace reads histories of allocations: text traces, and PyTorch's memory
// snapshots. Either may be compressed with gzip. Content decides the format.
package trace

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/berth/berth/internal/text/size"
)

// Limits on what is read.
const (
	MaxEvents  = 1 << 26
	MaxRequest = 1 << 44 // bytes in one allocation
	maxLive    = 1 << 50
)

// An Event allocates a block into a slot, or frees the block in one. Slots are
// reused, so a replay needs only a small table.
type Event struct {
	Size int64 // as requested, possibly 0; or Free
	Slot int32
}

// Free is the Size of an event that frees.
const Free = -1

// A Trace is a valid sequence of events: only live blocks are freed. Some may
// still be live at the end.
type Trace struct {
	Events   []Event
	Slots    int
	PeakLive int64
	Snapshot *Snapshot // nil for a text trace
}

// AnyGPU makes Read pick the GPU of a snapshot that held the most.
const AnyGPU = -1

// Read reads a text trace, or one GPU's part of a snapshot.
func Read(r io.Reader, gpu int) (*Trace, error) {
	in, err := newInput(r)
	if err != nil {
		return nil, err
	}
	head, err := in.Peek(64)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, readError(err)
	}
	for _, f := range foreign {
		if bytes.HasPrefix(head, []byte(f.prefix)) {
			return nil, errors.New(f.problem)
		}
	}
	if isPickle(head) {
		return readSnapshot(in, gpu)
	}
	if gpu != AnyGPU {
		return nil, errors.New("a text trace has no GPUs to choose from; only a snapshot does")
	}
	return readText(in)
}

// isPickle knows protocols 0 and 1, which have no header, by the dictionary or list
// that starts a snapshot.
func isPickle(head []byte) bool {
	if len(head) >= 2 && head[0] == 0x80 && head[1] <= 5 {
		return true
	}
	starts := []string{"(dp", "(lp", "}q", "]q"}
	return slices.ContainsFunc(starts, func(start string) bool { return bytes.HasPrefix(head, []byte(start)) })
}

var foreign = []struct{ prefix, problem string }{
	{"PK\x03\x04", "this is a zip archive, such as torch.save writes; write a snapshot with torch.cuda.memory._dump_snapshot"},
	{"version https://git-lfs", "this is a Git LFS pointer; fetch the file itself with 'git lfs pull'"},
	{"{", "this is JSON, not a trace or a snapshot; write a snapshot with torch.cuda.memory._dump_snapshot"},
	{"<", "this is an HTML or XML page, not a trace or a snapshot; download the raw file"},
}

// A builder turns allocations and frees by ID into a Trace.
type builder struct {
	trace Trace
	live  map[uint64]Event
	spare []int32
	bytes int64 // live now
	peak  int   // events up to and including the one that reached the peak
}

func newBuilder() *builder { return &builder{live: map[uint64]Event{}} }

var errTooLong = fmt.Errorf("there are more than %d events; record a shorter run", MaxEvents)

func (b *builder) alloc(id uint64, n int64) error {
	switch _, live := b.live[id]; {
	case live:
		return fmt.Errorf("ID %d is already live; free it before using it again", id)
	case n < 0 || n > MaxRequest:
		return fmt.Errorf("the size %d is outside 0 to %s", n, size.Format(MaxRequest))
	case b.bytes+n > maxLive:
		return fmt.Errorf("more than %s is live at once", size.Format(maxLive))
	case len(b.trace.Events) >= MaxEvents:
		return errTooLong
	}
	e := Event{Size: n, Slot: int32(b.trace.Slots)}
	if last := len(b.spare) - 1; last >= 0 {
		e.Slot, b.spare = b.spare[last], b.spare[:last]
	} else {
		b.trace.Slots++
	}
	b.live[id] = e
	b.trace.Events = append(b.trace.Events, e)
	b.bytes += n
	if b.bytes > b.trace.PeakLive {
		b.trace.PeakLive = b.bytes
		b.peak = len(b.trace.Events)
	}
	return nil
}

func (b *builder) free(id uint64) error {
	e, live := b.live[id]
	switch {
	case !live:
		return fmt.Errorf("ID %d is not live: it was never allocated, or is freed twice", id)
	case len(b.trace.Events) >= MaxEvents:
		return errTooLong
	}
	delete(b.live, id)
	b.spare = append(b.spare, e.Slot)
	b.bytes -= e.Size
	b.trace.Events = append(b.trace.Events, Event{Size: Free, Slot: e.Slot})
	return nil
}
