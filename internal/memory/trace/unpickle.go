package trace

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/berth/berth/internal/format/pickle"
	"github.com/berth/berth/internal/text/size"
)

// This file knows the layout of torch.cuda.memory._snapshot():
//
//	{"segments": [{device, address, total_size, blocks: [{size, requested_size, state, address, frames}]}],
//	 "device_traces": [[{action, addr, size, frames}]]}
//
// Older releases give blocks no address and keep their frames and requested size
// under "history". torch.cuda.memory_snapshot() is the list of segments alone.

const (
	maxFields = 64   // in one record
	maxName   = 1024 // bytes of a file's or function's name that are kept
	maxGPUs   = 1024
)

var errNotSnapshot = errors.New("this pickle is not a PyTorch memory snapshot; write one with torch.cuda.memory._dump_snapshot")

// An unpickler turns decoded values into gpuRecords. Its first error sticks.
type unpickler struct {
	gpus  map[int]*gpuRecord
	sites map[*pickle.List]*Site // stacks are shared between records
	seen  map[*pickle.List]bool
	err   error
}

func readSnapshot(in *input, gpu int) (*Trace, error) {
	v, err := pickle.Decode(in, pickle.Options{MaxMemory: in.floor, Raise: in.memory})
	switch {
	case errors.Is(err, pickle.ErrTooLarge):
		return nil, in.tooLarge()
	case errors.Is(err, io.ErrUnexpectedEOF):
		return nil, readError(err)
	case err != nil:
		return nil, fmt.Errorf("not a readable PyTorch memory snapshot: %w", err)
	}
	segments := v
	var traces any
	if top, ok := v.(*pickle.Dict); ok {
		segments = top.Get("segments")
		traces = top.Get("device_traces")
	}
	if _, ok := segments.(*pickle.List); !ok {
		return nil, errNotSnapshot
	}
	u := unpickler{gpus: map[int]*gpuRecord{}, sites: map[*pickle.List]*Site{}, seen: map[*pickle.List]bool{}}
	for _, s := range u.list(segments, "segments") {
		u.segment(u.record(s, "a segment"))
	}
	for i, history := range u.list(traces, "device_traces") {
		for _, e := range u.list(history, "a device's trace") {
			u.event(i, u.record(e, "a trace entry"))
		}
	}
	if u.err != nil {
		return nil, fmt.Errorf("not a whole PyTorch memory snapshot: %w", u.err)
	}
	return choose(u.gpus, gpu)
}

func (u *unpickler) fail(format string, args ...any) {
	if u.err == nil {
		u.err = fmt.Errorf(format, args...)
	}
}

// list returns the items of a list that may be absent. Each is read once only,
// so that shared references cannot multiply the work.
func (u *unpickler) list(v any, what string) []any {
	l, ok := v.(*pickle.List)
	switch {
	case v == nil || u.err != nil:
		return nil
	case !ok:
		u.fail("%s is not a list", what)
		return nil
	case u.seen[l] && len(l.Items) > 0:
		u.fail("one list stands twice for %s", what)
		return nil
	}
	u.seen[l] = true
	return l.Items
}

// asRecord returns v if it is a dictionary that is small enough to be a record.
func asRecord(v any) *pickle.Dict {
	if d, ok := v.(*pickle.Dict); ok && len(d.Pairs) <= maxFields {
		return d
	}
	return nil
}

func (u *unpickler) record(v any, what string) *pickle.Dict {
	d := asRecord(v)
	if d == nil {
		u.fail("%s is not a dictionary of a few fields", what)
	}
	return d
}

// number returns a field that must lie in 0 to most.
func (u *unpickler) number(d *pickle.Dict, key string, most int64) int64 {
	n, ok := d.Get(key).(int64)
	if !ok || n < 0 || n > most {
		u.fail("the field %q is missing or out of range", key)
		return 0
	}
	return n
}

// numberOr is number for a field that some releases lack.
func (u *unpickler) numberOr(d *pickle.Dict, key string, most, absent int64) int64 {
	if d.Get(key) == nil {
		return absent
	}
	return u.number(d, key, most)
}

func (u *unpickler) gpu(i int) *gpuRecord {
	if u.gpus[i] == nil {
		u.gpus[i] = &gpuRecord{}
	}
	return u.gpus[i]
}

const maxAddr = 1 << 62

func (u *unpickler) segment(d *pickle.Dict) {
	g := u.gpu(int(u.numberOr(d, "device", maxGPUs, 0)))
	s := &g.snapshot
	start := u.number(d, "address", maxAddr)
	total := u.number(d, "total_size", MaxRequest)
	// A fixed segment goes back whole, an expandable one a page at a time.
	unit := max(total, 1)
	if d.Get("is_expandable") == true {
		unit = 20 * size.MiB
		if d.Get("segment_type") == "small" {
			unit = 2 * size.MiB
		}
	}
	offset := int64(0)
	for _, v := range u.list(d.Get("blocks"), "a segment's blocks") {
		b := u.record(v, "a block")
		n := u.number(b, "size", total-offset)
		if b.Get("state") == "inactive" {
			whole := max((offset+n)/unit-(offset+unit-1)/unit, 0) * unit
			s.Releasable += whole
			s.Fragmented += n - whole
			s.LargestGap = max(s.LargestGap, n)
		} else {
			u.block(g, b, start+offset, n)
		}
		offset += n
	}
	s.Reserved += total
	if s.Reserved > maxLive {
		u.fail("its segments add up to more than %s", size.Format(maxLive))
	}
	if offset != total {
		u.fail("the blocks of the segment at %#x add up to %d bytes, not %d", start, offset, total)
	}
}

// block takes in a block of n bytes that is not free.
func (u *unpickler) block(g *gpuRecord, b *pickle.Dict, addr, n int64) {
	frames := b.Get("frames")
	requested := n
	if history, ok := b.Get("history").(*pickle.List); ok && len(history.Items) > 0 {
		h := u.record(history.Items[0], "a block's history")
		frames = h.Get("frames")
		requested = u.numberOr(h, "real_size", n, n)
	}
	requested = u.numberOr(b, "requested_size", n, requested)
	e := entry{addr: uint64(u.numberOr(b, "address", maxAddr, addr)), size: requested, site: u.site(frames)}
	g.blocks = append(g.blocks, e)
	if b.Get("state") != "active_allocated" {
		g.snapshot.Awaiting += n
		return
	}
	g.live = append(g.live, e)
	g.snapshot.Live += requested
	g.snapshot.Rounding += n - requested
}

func (u *unpickler) event(gpu int, d *pickle.Dict) {
	var e entry
	sign := int64(1)
	switch name, _ := d.Get("action").(string); name {
	case "alloc":
		e.site = u.site(d.Get("frames"))
	case "free_completed", "free":
		e.action = freed
	case "segment_alloc", "segment_map":
		e.action = reserved
	case "segment_free", "segment_unmap":
		e.action, sign = reserved, -1
	case "oom":
		s := &u.gpu(gpu).snapshot
		s.OOMs = append(s.OOMs, u.number(d, "size", 1<<63-1))
		return
	default:
		return
	}
	e.addr = uint64(u.number(d, "addr", maxAddr))
	e.size = sign * u.number(d, "size", MaxRequest)
	g := u.gpu(gpu)
	g.history = append(g.history, e)
}

// site returns the line that a stack is charged to.
func (u *unpickler) site(frames any) *Site {
	stack, ok := frames.(*pickle.List)
	if !ok {
		return nil
	}
	site, known := u.sites[stack]
	if !known {
		site = charge(stack.Items)
		u.sites[stack] = site
	}
	return site
}

// charge picks the innermost frame of the user's own code, with the library line
// it led to; or else the innermost library frame; or else PyTorch's.
func charge(stack []any) *Site {
	var library, torch *Site
	for _, v := range stack {
		frame := asRecord(v)
		file := name(frame, "filename")
		owner := ownerOf(file)
		haveInner := (owner == inTorch && torch != nil) || (owner == inLibrary && library != nil)
		if owner == notPython || haveInner {
			continue
		}
		line, _ := frame.Get("line").(int64)
		site := &Site{File: file, Line: int(line), Function: name(frame, "name")}
		switch owner {
		case inTorch:
			torch = site
		case inLibrary:
			library = site
		default:
			if library != nil {
				site.Via = fmt.Sprintf("%s:%d", library.File, library.Line)
			}
			return site
		}
	}
	return cmp.Or(library, torch)
}

func name(frame *pickle.Dict, key string) string {
	s, _ := frame.Get(key).(string)
	return s[max(len(s)-maxName, 0):]
}

type owner int

const (
	notPython owner = iota // C++, or generated code
	inTorch
	inLibrary
	inProgram
)

func ownerOf(file string) owner {
	file = strings.ReplaceAll(file, `\`, "/")
	has := func(part string) bool { return strings.Contains(file, part) }
	switch {
	case file == "<stdin>" || strings.HasPrefix(file, "<ipython-input") || strings.HasPrefix(file, "<python-input"):
		return inProgram
	case !strings.HasSuffix(file, ".py"):
		return notPython
	case has("-packages/torch/") || has("pytorch/torch/") || strings.HasPrefix(file, "torch/"):
		return inTorch
	case has("-packages/") || has("/lib/python3") || has("/Lib/"):
		return inLibrary
	}
	return inProgram
}
