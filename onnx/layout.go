package onnx

import (
	"slices"

	"github.com/berth/berth/internal/ort"
)

// A layout places chunks in a range of offsets, each at the lowest that fits. The
// same requests in the same order get the same offsets, so replaying a run tells
// exactly how large a workspace its repetition needs.
//
// It is a sorted list of the live chunks, of which a run has few.
type layout []chunk

type chunk struct {
	offset, size int64
	ordinal      int // which of its run's allocations this is
}

// place adds a chunk if it can end at or before limit.
func (l *layout) place(ordinal int, size, limit int64) (offset int64, ok bool) {
	i := 0
	for _, c := range *l {
		if offset+size <= c.offset {
			break
		}
		offset = c.offset + c.size
		i++
	}
	if offset+size > limit {
		return 0, false
	}
	*l = slices.Insert(*l, i, chunk{offset, size, ordinal})
	return offset, true
}

// remove takes out the chunk at offset, which must exist.
func (l *layout) remove(offset int64) chunk {
	i := slices.IndexFunc(*l, func(c chunk) bool { return c.offset == offset })
	c := (*l)[i]
	*l = slices.Delete(*l, i, i+1)
	return c
}

// maxScript is enough steps for any model so small that callbacks would show in its time.
const maxScript = 512

// An event is an allocation, or with size 0 its release.
type event struct {
	ordinal int
	size    int64
}

// replay lays a trace out, leaving out the allocations in skip. It returns the size
// of the workspace that this takes, and the steps before the first one left out.
func replay(trace []event, skip []int) (end int64, script []ort.Step) {
	var l layout
	skipped := false
	offsets := map[int]int64{}
	for _, e := range trace {
		switch {
		case slices.Contains(skip, e.ordinal):
			skipped = true
			continue
		case e.size == 0:
			l.remove(offsets[e.ordinal])
		default:
			offsets[e.ordinal], _ = l.place(e.ordinal, e.size, tooLarge)
			end = max(end, offsets[e.ordinal]+e.size)
		}
		if !skipped && len(script) < maxScript {
			script = append(script, ort.Step{Size: e.size, Offset: offsets[e.ordinal]})
		}
	}
	return end, script
}
