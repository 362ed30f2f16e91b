package library

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
)

// A rig is a Manager on virtual GPUs, with shorthands that fail the test on an error.
type rig struct {
	*berthtest.Machine
	t *testing.T
	m *berth.Manager
}

func newRig(t *testing.T, gpus ...berth.Size) *rig {
	t.Helper()
	machine := berthtest.New(t, gpus...)
	return &rig{machine, t, machine.Manager()}
}

func (r *rig) ok(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) handle(d berth.Device) *berth.Handle {
	r.t.Helper()
	h, err := r.m.Handle(d)
	r.ok(err)
	return h
}

// scope returns a scope on d that closes when the test ends.
func (r *rig) scope(d berth.Device) *berth.Scope {
	r.t.Helper()
	s := berth.NewScope(r.handle(d))
	r.t.Cleanup(func() { r.ok(s.Close()) })
	return s
}

func (r *rig) configure(change func(*berth.Config)) {
	r.t.Helper()
	c := r.m.Config()
	change(&c)
	r.ok(r.m.SetConfig(c))
}

func (r *rig) floats(a berth.Allocator, values ...float32) *berth.Tensor {
	r.t.Helper()
	x, err := berth.FromSlice(a, values, len(values))
	r.ok(err)
	return x
}

func (r *rig) holds(x *berth.Tensor, on berth.Device, want ...float32) {
	r.t.Helper()
	got, err := berth.Values[float32](x)
	if err != nil || x.Device() != on || !slices.Equal(got, want) {
		r.t.Errorf("got %v on %v (%v), want %v on %v", got, x.Device(), err, want, on)
	}
}

func (r *rig) fails(err, kind error, words string) {
	r.t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), words) ||
		!strings.HasPrefix(err.Error(), "berth: ") || strings.Count(err.Error(), "berth: ") != 1 {
		r.t.Errorf("got the error %v, want %v with %q", err, kind, words)
	}
}

func TestWalkStaysOutOfOwnTypes(t *testing.T) {
	r := newRig(t, 64*berth.MiB)
	s := r.scope(berth.CUDA(0))
	r.floats(s, 1)
	buffer, err := r.floats(s, 2).Borrow()
	r.ok(err)
	model := struct {
		Scope  *berth.Scope
		scope  *berth.Scope
		Others []any
		w      *berth.Tensor
	}{s, s, []any{r.m, r.m.Config(), r.handle(berth.CUDA(0)), buffer, r.Machine}, r.floats(s, 3)}
	var paths []string
	for path := range berth.Tensors(model) {
		paths = append(paths, path)
	}
	if !slices.Equal(paths, []string{"w"}) {
		t.Errorf("found %q", paths)
	}
	r.ok(buffer.Release())
}

func TestSizeOfAndDeviceOf(t *testing.T) {
	r := newRig(t, 64*berth.MiB)
	onHost, onGPU := r.floats(r.scope(berth.CPU()), 1, 2), r.floats(r.scope(berth.CUDA(0)), 1, 2, 3, 4)
	view, err := onGPU.Rows(0, 1)
	r.ok(err)
	model := map[string]any{"b": []*berth.Tensor{onGPU, view, nil, onGPU}, "a": onHost}
	for _, step := range []struct {
		free *berth.Tensor
		size berth.Size
		on   berth.Device
	}{{nil, 24, berth.CPU()}, {onHost, 16, berth.CUDA(0)}, {onGPU, 16, berth.CUDA(0)}, {view, 0, berth.Device{}}} {
		r.ok(berth.Free(step.free))
		if d, _ := berth.DeviceOf(model); d != step.on || berth.SizeOf(model) != step.size {
			t.Errorf("got %v on %v, want %v on %v", berth.SizeOf(model), d, step.size, step.on)
		}
	}
	_, err = berth.DeviceOf(model)
	r.fails(err, berth.ErrFreed, "every tensor")
	_, err = berth.DeviceOf([]any{1, "two", nil})
	r.fails(err, berth.ErrNoTensors, "its type is")
}

func TestTrackTakesAGraphWithSkipConnections(t *testing.T) {
	type node struct {
		Inputs []*node
		Value  *berth.Tensor
	}
	r := newRig(t)
	h, s := r.handle(berth.CPU()), r.scope(berth.CPU())
	last := &node{}
	for range 40 {
		branch := &node{[]*node{last}, r.floats(h, 1)}
		last = &node{[]*node{last, branch}, r.floats(h, 2)}
	}
	r.ok(s.Track("graph", last))
	if report, err := s.Cleanup("graph.Value"); len(report.Freed) != 79 {
		t.Errorf("freed %d tensors (%v), want all but the last", len(report.Freed), err)
	}
}

func TestMovingABatchKeepsItsTypeAndCopiesOnce(t *testing.T) {
	type batch struct {
		IDs            []string
		Mask           *berth.Tensor
		Input, Labels  *berth.Tensor
		Extra          map[string]any
		numberOfTokens int
	}
	r := newRig(t, 64*berth.MiB)
	x := r.floats(r.scope(berth.CPU()), 1, 2)
	weights, err := berth.ArrayOf([]float32{3})
	r.ok(err)
	in := batch{[]string{"a"}, nil, x, x, map[string]any{"weights": weights, "list": []float32{4}}, 2}
	out, err := berth.FromArrays[batch](r.scope(berth.CUDA(0)), in)
	r.ok(err)
	r.holds(out.Input, berth.CUDA(0), 1, 2)
	r.holds(out.Extra["weights"].(*berth.Tensor), berth.CUDA(0), 3)
	r.holds(x, berth.CPU(), 1, 2)
	if out.Labels != out.Input || out.Mask != nil || out.IDs[0] != "a" || out.numberOfTokens != 2 || out.Extra["list"].([]float32)[0] != 4 {
		t.Errorf("got %+v", out)
	}
	if n := r.handle(berth.CUDA(0)).Stats().Tensors; n != 2 {
		t.Errorf("%d tensors on the GPU, want 2", n)
	}
}

func TestArraysRoundTrip(t *testing.T) {
	type host struct {
		Half  berth.Array
		IDs   []int64
		Loss  float32
		Empty []uint8
		Flags [2][]bool
		Step  int
	}
	type device struct {
		Half, IDs, Loss, Empty *berth.Tensor
		Flags                  []*berth.Tensor
		Step                   int
	}
	r := newRig(t, 64*berth.MiB)
	in := host{
		berth.Array{DType: berth.BFloat16, Shape: []int{2, 1}, Data: []byte{0x80, 0x3f, 0, 0xc0}},
		[]int64{-1, 1 << 40}, 0.5, []uint8{}, [2][]bool{{true, false}, nil}, 7,
	}
	on, err := berth.FromArrays[*device](r.scope(berth.CUDA(0)), in)
	r.ok(err)
	if len(on.Loss.Shape()) != 0 || on.IDs.DType() != berth.Int64 || on.Flags[1] != nil {
		t.Errorf("got %+v", on)
	}
	back, err := berth.ToArrays[host](on)
	if err != nil || !reflect.DeepEqual(back, in) {
		t.Errorf("got %+v, %v\nwant %+v", back, err, in)
	}
	back.IDs[0] = 9
	if again, _ := berth.Values[int64](on.IDs); again[0] != -1 {
		t.Error("the array shares the tensor's memory")
	}
}

func TestBFloat16WidensExactly(t *testing.T) {
	r := newRig(t)
	bits, err := berth.FromSlice(r.scope(berth.CPU()), []uint16{0x3f80, 0x8000, 0x7180, 0x7fc0}, 4)
	r.ok(err)
	x, err := bits.Bitcast(berth.BFloat16)
	r.ok(err)
	got, err := berth.ToArrays[[]float32](x)
	r.ok(err)
	if got[0] != 1 || math.Float32bits(got[1]) != 1<<31 || got[2] != 0x1p100 || !math.IsNaN(float64(got[3])) {
		t.Errorf("got %v, want [1 -0 2^100 NaN]", got)
	}
}

func TestMirrorErrorsNameThePathAndLeaveNothing(t *testing.T) {
	r := newRig(t, 16*berth.MiB)
	h := r.handle(berth.CUDA(0))
	s := r.scope(berth.CPU())
	x, freed := r.floats(s, 1, 2), r.floats(s, 3)
	r.ok(freed.Free())
	type tensors = map[string]*berth.Tensor

	_, err := berth.ToArrays[map[string][]int32](tensors{"x": x})
	r.fails(err, berth.ErrDType, `at "x"`)
	_, err = berth.ToArrays[tensors](tensors{"x": x})
	r.fails(err, berth.ErrDType, "use berth.Array")
	_, err = berth.ToArrays[float32](x)
	r.fails(err, berth.ErrShape, "opposite 2 elements")
	_, err = berth.ToArrays[any]([]any{x, freed})
	r.fails(err, berth.ErrFreed, `at "1"`)
	_, err = berth.ToArrays[struct{ Y berth.Array }](tensors{"x": x, "y": x})
	r.fails(err, nil, `no field for "x"`)

	for bad, c := range map[error]struct {
		v     any
		words string
	}{
		berth.ErrOutOfMemory: {make([]byte, 17*berth.MiB), "out of memory"},
		berth.ErrShape:       {berth.Array{DType: berth.Int16, Shape: []int{2}, Data: make([]byte, 3)}, "has 2 elements, but the data has 1.5"},
		berth.ErrDType:       {[]int{1}, "sized type"},
		berth.ErrFreed:       {freed, `at "z"`},
	} {
		got, err := berth.FromArrays[tensors](h, map[string]any{"a": x, "b": []float32{1}, "z": c.v})
		r.fails(err, bad, c.words)
		if live := h.Stats().Live; got != nil || live != 0 {
			t.Errorf("after %v: %v, and %v live", bad, got, live)
		}
	}
	_, err = berth.FromArrays[any](nil, x)
	r.fails(err, berth.ErrClosed, "the allocator is nil")
}

func TestArraySharesOrRefuses(t *testing.T) {
	r := &rig{t: t}
	data := make([]float32, 6, 10)
	a, err := berth.ArrayOf(data, 2, 3)
	r.ok(err)
	again, err := berth.Elements[float32](a)
	if err != nil || &again[0] != &data[0] || cap(again) != 6 {
		t.Errorf("Elements copied or left spare capacity (%v)", err)
	}
	_, err = berth.ArrayOf(data, 4, 2)
	r.fails(err, berth.ErrShape, "float32[4,2] has 8 elements, but the data has 6")
	_, err = berth.ArrayOf(data, -2, -3)
	r.fails(err, berth.ErrShape, "negative")
	_, err = berth.Elements[int32](a)
	r.fails(err, berth.ErrDType, "float32, not int32")
	_, err = berth.Elements[int32](berth.Array{})
	r.fails(err, berth.ErrDType, "not an element type")
	_, err = a.Convert(berth.Int32)
	r.fails(err, berth.ErrDType, "cannot convert")

	odd := berth.Array{DType: berth.Float32, Data: a.Data[1:5]}
	_, err = berth.Elements[float32](odd)
	r.fails(err, berth.ErrDType, "not aligned")
	aligned, err := odd.Convert(berth.Float32)
	r.ok(err)
	_, err = berth.Elements[float32](aligned)
	r.ok(err)
}

func TestDTypeAsText(t *testing.T) {
	var got []berth.DType
	if err := json.Unmarshal([]byte(`["torch.bfloat16", " FP16", "float8_e4m3fn", ""]`), &got); err != nil {
		t.Fatal(err)
	}
	if out, err := json.Marshal(got); string(out) != `["bfloat16","float16","float8_e4m3fn",""]` {
		t.Errorf("got %s, %v", out, err)
	}
	if err := new(berth.DType).UnmarshalText([]byte("float7")); !errors.Is(err, berth.ErrDType) {
		t.Errorf("float7: %v", err)
	}
	if _, err := berth.DType(200).MarshalText(); !errors.Is(err, berth.ErrDType) {
		t.Errorf("DType(200): %v", err)
	}
}

func TestRetryBatch(t *testing.T) {
	r := newRig(t, 64*berth.MiB)
	h := r.handle(berth.CUDA(0))
	var tried []int
	step := func(perItem berth.Size) func(*berth.Scope, int) error {
		tried = nil
		return func(s *berth.Scope, n int) error {
			if live := h.Stats().Live; live != 0 {
				t.Errorf("a batch of %d starts with %v live", n, live)
			}
			tried = append(tried, n)
			for range 2 {
				if _, err := s.Empty(berth.Uint8, n, int(perItem/2)); err != nil {
					return err
				}
			}
			return nil
		}
	}
	if n, err := berth.RetryBatch(t.Context(), h, 50, step(4*berth.MiB)); n != 12 || err != nil || !slices.Equal(tried, []int{50, 25, 12}) {
		t.Errorf("got %d, %v after %v", n, err, tried)
	}
	_, err := berth.RetryBatch(t.Context(), h, 3, step(80*berth.MiB))
	r.fails(err, berth.ErrOutOfMemory, "from 3 down to 1")
	if _, typed := errors.AsType[*berth.OutOfMemoryError](err); !typed {
		t.Errorf("%v lost its figures", err)
	}
	_, err = berth.RetryBatch(t.Context(), h, 0, step(1))
	r.fails(err, nil, "at least 1")

	other := errors.New("out of memory, in words only")
	if n, err := berth.RetryBatch(t.Context(), h, 8, func(_ *berth.Scope, n int) error {
		if n != 8 {
			t.Error("retried another error")
		}
		return other
	}); n != 0 || !errors.Is(err, other) {
		t.Errorf("got %d, %v", n, err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	_, err = berth.RetryBatch(ctx, h, 8, func(*berth.Scope, int) error { cancel(); return berth.ErrOutOfMemory })
	r.fails(err, context.Canceled, "a batch of 4")
}
