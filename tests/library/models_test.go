package library

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/tensorfile"
)

type module interface{ forward() }

type linear struct{ w *berth.Tensor }

type sequential struct{ layers []module }

func (linear) forward()      {}
func (*sequential) forward() {}

// A privateModel keeps a tensor in each of the places that need more than plain reflection.
type privateModel struct {
	embed   *berth.Tensor
	blocks  []module
	extra   any
	current atomic.Pointer[linear]
	direct  atomic.Pointer[berth.Tensor]
	value   atomic.Value
	experts sync.Map

	ctx    context.Context
	logger *slog.Logger
}

const privatePaths = "embed blocks.0.w blocks.1.layers.0.w extra current.w direct value.w experts.a"

func newPrivateModel(tensor func() *berth.Tensor) *privateModel {
	m := &privateModel{embed: tensor(), blocks: []module{&linear{tensor()}, &sequential{[]module{linear{tensor()}}}}, extra: tensor()}
	m.current.Store(&linear{tensor()})
	m.direct.Store(tensor())
	m.value.Store(linear{tensor()})
	m.experts.Store("a", tensor())
	return m
}

func (r *rig) numbered(a berth.Allocator) func() *berth.Tensor {
	var n float32
	return func() *berth.Tensor { n++; return r.floats(a, n) }
}

// holdsNumbered checks that a privateModel has all its tensors, in order, on a device.
func (r *rig) holdsNumbered(m *privateModel, on berth.Device) {
	r.t.Helper()
	var paths []string
	for path, x := range berth.Tensors(m) {
		paths = append(paths, path)
		r.holds(x, on, float32(len(paths)))
	}
	if got := strings.Join(paths, " "); got != privatePaths {
		r.t.Errorf("found %s; want %s", got, privatePaths)
	}
}

func TestNoCallDoesPartOfAModel(t *testing.T) {
	r := newRig(t, 64*berth.MiB)
	cpu := r.handle(berth.CPU())
	model := newPrivateModel(r.numbered(cpu))
	type key struct{}
	foreign := r.floats(r.scope(berth.CPU()), 9)
	model.ctx, model.logger = context.WithValue(t.Context(), key{}, foreign), slog.Default().With("x", foreign)

	testenv.Must(r.m.Place(t.Context(), model, berth.Request{}))
	r.holdsNumbered(model, berth.CUDA(0))
	if n := berth.SizeOf(model); n != 8*4 {
		t.Errorf("the size is %d", n)
	}
	twin := testenv.Must(berth.FromArrays[*privateModel](cpu, model))
	r.holdsNumbered(twin, berth.CPU())
	r.holdsNumbered(model, berth.CUDA(0))

	path := filepath.Join(t.TempDir(), "model.safetensors")
	r.ok(tensorfile.Save(path, model, nil))
	f := testenv.Must(tensorfile.Open(path))
	defer f.Close()
	loaded := newPrivateModel(func() *berth.Tensor { return nil })
	r.ok(f.LoadInto(t.Context(), cpu, loaded))
	r.holdsNumbered(loaded, berth.CPU())

	r.ok(berth.Free(model, twin, loaded))
	r.holds(foreign, berth.CPU(), 9)
	if live := r.m.Live(); len(live) != 1 {
		t.Errorf("still live: %v", live)
	}
}

func TestTensorsInAChannelAreAnErrorThatNamesIt(t *testing.T) {
	r := newRig(t, 64*berth.MiB)
	s := r.scope(berth.CPU())
	model := struct {
		W        *berth.Tensor
		replicas chan *linear
	}{r.floats(s, 1), make(chan *linear, 1)}
	model.replicas <- &linear{r.floats(s, 2)}
	for _, err := range []error{second(r.m.Place(t.Context(), model, berth.Request{})), second(r.m.Send(t.Context(), model, berth.Request{})), s.Keep(model), s.Track("m", model), second(berth.ToArrays[any](model))} {
		r.fails(err, nil, `channel "replicas"`)
	}
	r.holds(model.W, berth.CPU(), 1)
	if err := tensorfile.Save(filepath.Join(t.TempDir(), "a.npz"), model, nil); err == nil || !strings.Contains(err.Error(), `"replicas"`) {
		t.Errorf("Save gave %v", err)
	}
	r.fails(berth.Free(model), nil, `channel "replicas"`)
	<-model.replicas
	r.ok(berth.Free(model))
}

// A session is a model of another runtime.
type session struct{ bytes berth.Size }

func (s *session) MemoryHeld() berth.Size { return s.bytes }
func (s *session) Close() error           { s.bytes = 0; return nil }

func TestFreeAndSizeOfSeeAHolder(t *testing.T) {
	r := newRig(t)
	shared := &session{100}
	server := &struct {
		*session
		byName map[string]io.Closer
		inline session
		none   *session
		w      *berth.Tensor
	}{shared, map[string]io.Closer{"a": shared, "b": &session{20}}, session{3}, nil, r.bytes(r.handle(berth.CPU()), 1000)}
	if n := berth.SizeOf(server); n != 1123 {
		t.Errorf("the size is %d; want 1123", n)
	}
	r.ok(berth.Free(server))
	if n := berth.SizeOf(server); n != 0 {
		t.Errorf("%d bytes are left", n)
	}
	if report := testenv.Must(berth.Cleanup(&session{5})); report.Bytes != 5 {
		t.Errorf("got %s", report)
	}

	h := newFixture(t).cpu
	h.ReportLeak("a session was dropped without Close", 5)
	if n := h.Stats().Leaks; n != 1 {
		t.Errorf("%d leaks", n)
	}
}

type trainingState struct {
	W      *berth.Tensor
	Step   int
	Mean   []float32
	Rows   [][]int16
	Betas  [2]float64
	Done   bool
	Best   *float32
	Losses map[string]float64
	Mask   berth.Array
	Skip   int `berth:"-"`
	epoch  uint8
	seen   atomic.Int64
	mu     sync.Mutex
}

func saveAndOpen(t *testing.T, name string, v any) *tensorfile.File {
	path := filepath.Join(t.TempDir(), name)
	is(t, tensorfile.Save(path, v, nil), nil)
	f := testenv.Must(tensorfile.Open(path))
	t.Cleanup(func() { is(t, f.Close(), nil) })
	return f
}

func TestNumbersComeBack(t *testing.T) {
	r := newRig(t)
	s := r.scope(berth.CPU())
	want := &trainingState{
		W: r.floats(s, 1), Step: -7, Mean: []float32{0.1, 2}, Rows: [][]int16{{1}, nil}, Betas: [2]float64{0.9, 0.999}, Done: true,
		Best: new(float32(0.5)), Losses: map[string]float64{"val.loss": 0.25}, Mask: testenv.Must(berth.ArrayOf([]bool{true})), epoch: 3,
	}
	want.seen.Store(1 << 60)
	for _, name := range []string{"a.safetensors", "a.npz"} {
		want.Skip = 1
		want.mu.Lock()
		f := saveAndOpen(t, name, want)
		want.mu.Unlock()
		got := &trainingState{}
		r.ok(f.LoadInto(t.Context(), s, got))
		r.holds(got.W, berth.CPU(), 1)
		got.W, want.Skip = want.W, 0
		if !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v\nwant %+v", got, want)
		}

		is(t, f.LoadInto(t.Context(), s, &struct{ Step uint8 }{}), berth.ErrDType)
		is(t, f.LoadInto(t.Context(), s, &struct{ Betas []float32 }{}), berth.ErrDType)
		is(t, f.LoadInto(t.Context(), s, &struct{ Best int }{}), berth.ErrDType)
		is(t, f.LoadInto(t.Context(), s, &struct{ Mean float32 }{}), berth.ErrShape)
		var wider struct{ Mean []float64 }
		if r.ok(f.LoadInto(t.Context(), s, &wider)); len(wider.Mean) != 2 || wider.Mean[1] != 2 {
			t.Errorf("got %v", wider)
		}
	}
}

func TestAMisspeltSliceOrMapIsAnError(t *testing.T) {
	r := newRig(t)
	s := r.scope(berth.CPU())
	x := r.floats(s, 1)
	f := saveAndOpen(t, "a.safetensors", map[string]*berth.Tensor{"embed": x, "layers.0.w": x, "mean": x})
	for want, dst := range map[string]any{
		"Layres": &struct {
			Embed  *berth.Tensor
			Layres []linear
		}{},
		"Heads": &struct {
			Embed *berth.Tensor
			Heads map[string]*berth.Tensor
		}{},
		"Maen": &struct {
			Embed *berth.Tensor
			Maen  []float32
		}{},
		"blocks": &struct {
			Embed  *berth.Tensor
			blocks []module
		}{blocks: []module{&linear{x}}},
		"Layers.0": &struct {
			Embed  *berth.Tensor
			Layers []module
		}{},
	} {
		if err := f.LoadInto(t.Context(), s, dst); !errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), strconv.Quote(want)) {
			t.Errorf("%s: got %v", want, err)
		}
	}
	var part struct {
		Embed  *berth.Tensor
		Layres []linear `berth:",optional"`
		Heads  int
	}
	r.ok(f.LoadInto(t.Context(), s, &part))
	if unused := testenv.Must(f.Unused(&part)); !slices.Equal(unused, []string{"layers.0.w", "mean"}) {
		t.Errorf("unused: %q", unused)
	}
}
