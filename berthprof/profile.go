// Package berthprof writes a pprof profile of the tensors that are live, by the call
// stack that made them.
package berthprof

import (
	"cmp"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/google/pprof/profile"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/system/callsite"
	"github.com/berth/berth/internal/text"
)

// Write writes a profile of m's live tensors for "go tool pprof", which needs no
// binary to read it. Its sample types are inuse_space, the default, and inuse_objects.
// Samples are labelled with device, dtype and, if the tensor has one, name, for use
// with -tags and -tagfocus.
//
// Stacks are recorded only while [berth.Config.RecordStacks] is on. Tensors made at
// other times are counted under one frame that says so.
func Write(w io.Writer, m *berth.Manager) error {
	b := newBuilder()
	for _, t := range m.Live() {
		b.add(t)
	}
	// Profile.Write would drop an error from the last of its output.
	compressed := gzip.NewWriter(w)
	if err := cmp.Or(b.WriteUncompressed(compressed), compressed.Close()); err != nil {
		return fmt.Errorf("berthprof: %w", err)
	}
	return nil
}

const noStack = "[made while Config.RecordStacks was off]"

type builder struct {
	*profile.Profile
	samples   map[sampleKey]*profile.Sample
	locations map[site]*profile.Location
	functions map[site]*profile.Function
}

type sampleKey struct {
	stack, name string
	device      berth.Device
	dtype       berth.DType
}

type site struct {
	function, file string
	line           int
}

func newBuilder() *builder {
	program, _ := os.Executable() // only a title
	return &builder{
		Profile: &profile.Profile{
			SampleType:        []*profile.ValueType{{Type: "inuse_objects", Unit: "count"}, {Type: "inuse_space", Unit: "bytes"}},
			DefaultSampleType: "inuse_space",
			PeriodType:        &profile.ValueType{Type: "space", Unit: "bytes"},
			Period:            1,
			TimeNanos:         time.Now().UnixNano(),
			Mapping:           []*profile.Mapping{{ID: 1, File: program, HasFunctions: true, HasFilenames: true, HasLineNumbers: true}},
		},
		samples:   map[sampleKey]*profile.Sample{},
		locations: map[site]*profile.Location{},
		functions: map[site]*profile.Function{},
	}
}

func (b *builder) add(t berth.TensorInfo) {
	key := sampleKey{fmt.Sprint(t.Stack), t.Name, t.Device, t.DType}
	s := b.samples[key]
	if s == nil {
		s = &profile.Sample{
			Location: b.stack(t.Stack),
			Value:    make([]int64, 2),
			Label:    map[string][]string{"device": {t.Device.String()}, "dtype": {t.DType.String()}},
		}
		if t.Name != "" {
			s.Label["name"] = []string{text.Safe(t.Name)}
		}
		b.samples[key] = s
		b.Sample = append(b.Sample, s)
	}
	s.Value[0]++
	s.Value[1] += int64(t.Bytes)
}

// stack starts at the caller's own code, so that the flat column names it and not
// the allocator.
func (b *builder) stack(pcs []uintptr) (stack []*profile.Location) {
	for _, frame := range callsite.Frames(pcs) {
		stack = append(stack, b.location(site{cmp.Or(frame.Function, "?"), frame.File, frame.Line}))
	}
	if len(stack) == 0 {
		stack = append(stack, b.location(site{function: noStack}))
	}
	return stack
}

func (b *builder) location(at site) *profile.Location {
	if loc := b.locations[at]; loc != nil {
		return loc
	}
	in := site{function: at.function, file: at.file}
	if b.functions[in] == nil {
		fn := &profile.Function{ID: uint64(len(b.Function) + 1), Name: at.function, SystemName: at.function, Filename: at.file}
		b.functions[in] = fn
		b.Function = append(b.Function, fn)
	}
	loc := &profile.Location{
		ID:      uint64(len(b.Location) + 1),
		Mapping: b.Mapping[0],
		Line:    []profile.Line{{Function: b.functions[in], Line: int64(at.line)}},
	}
	b.locations[at] = loc
	b.Location = append(b.Location, loc)
	return loc
}
