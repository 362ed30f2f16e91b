//go:build !berth_static

package onnx

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/testenv"
)

func TestLoadErrors(t *testing.T) {
	r := newRig(t, berth.GiB)
	dir := t.TempDir()
	write := func(name string, data []byte) string {
		r.ok(os.WriteFile(filepath.Join(dir, name), data, 0o644))
		return filepath.Join(dir, name)
	}
	r.ok(os.Mkdir(filepath.Join(dir, "cut"), 0o755))
	write("cut/external.data", []byte("abc"))
	mlp := modelPath(t, "mlp")
	for _, c := range []struct {
		path string
		o    Options
		is   error
		want string
	}{
		{filepath.Join(dir, "none.onnx"), Options{}, fs.ErrNotExist, "none.onnx: no such file"},
		{dir, Options{}, nil, "not a file"},
		{write("empty.onnx", nil), Options{}, nil, "is empty"},
		{write("lfs.onnx", []byte("version https://git-lfs.github.com/spec/v1\n")), Options{}, nil, "git lfs pull"},
		{write("cut.onnx", testenv.Must(os.ReadFile(mlp))[:9000]), Options{}, nil, "truncated"},
		{write("alone.onnx", testenv.Must(os.ReadFile(modelPath(t, "external")))), Options{}, fs.ErrNotExist, `"external.data", which is missing`},
		{write("cut/short.onnx", testenv.Must(os.ReadFile(modelPath(t, "external")))), Options{}, nil, "3 bytes of at least 4194304"},
		{"", Options{}, nil, "path is empty"},
		{modelPath(t, "strings"), Options{}, berth.ErrDType, `input "words"`},
		{mlp, Options{Threads: -1}, nil, "Threads is -1"},
		{mlp, Options{Optimization: 9}, nil, "Optimization is 9"},
		{mlp, Options{Settings: map[string]string{"session.use_env_allocators": "0"}}, nil, "leave it out"},
		{mlp, Options{Providers: []Provider{{Name: "Abacus"}}}, berth.ErrUnavailable, `no provider "Abacus", only`},
		{mlp, Options{CustomOps: []string{filepath.Join(dir, "none.so")}}, nil, "none.so do not load"},
		{modelPath(t, "custom"), Options{}, nil, "Twice"},
		{mlp, Options{Device: berth.CUDA(0)}, berth.ErrUnavailable, "CPU build"},
		{mlp, Options{Device: berth.CUDA(5)}, berth.ErrUnavailable, "cuda:5"},
	} {
		_, err := Load(r.manager, c.path, c.o)
		if err == nil || !strings.Contains(err.Error(), c.want) || c.is != nil && !errors.Is(err, c.is) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
	if live := r.cpu.Stats().Live; live != 0 {
		t.Errorf("failed loads left %v", live)
	}
	log := r.captureLog()
	if d := r.load("mlp").Device(); d != berth.CPU() || !strings.Contains(log.String(), "CPU build") {
		t.Errorf("a CPU build of the runtime chose %v and logged %q", d, log)
	}
}

// A deferred Close, or an error left unchecked, meets the nil that a failed Load returns.
func TestModelThatWasNotLoaded(t *testing.T) {
	for _, model := range []*Model{nil, {}} {
		if _, err := model.Run(t.Context(), nil, nil); !errors.Is(err, berth.ErrClosed) {
			t.Errorf("Run gave %v", err)
		}
		if err := model.Close(); err != nil || !model.Device().IsZero() || len(model.Inputs())+len(model.Outputs()) > 0 {
			t.Errorf("Close gave %v on %q", err, model.Device())
		}
	}
}

func TestWeightsAreInThePool(t *testing.T) {
	for name, size := range map[string]berth.Size{"table": 4 * berth.MiB, "external": 4 * berth.MiB, "conv": 2304 * berth.KiB, "mlp": 37 * berth.KiB} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			model := r.load(name)
			if live := r.cpu.Stats().Live; live < size || live > size+size/4+small {
				t.Errorf("%v live for %v of weights", live, size)
			}
			for _, info := range r.manager.Live() {
				if !strings.HasPrefix(info.Name, name+".onnx: ") {
					t.Errorf("a leak report would show %q", info.Name)
				}
			}
			r.ok(model.Close())
			r.ok(r.cpu.SetLimit(size / 2))
			_, err := Load(r.manager, modelPath(t, name), Options{})
			if full, ok := errors.AsType[*berth.OutOfMemoryError](err); !ok || full.Requested < size || full.Limit != size/2 {
				t.Errorf("with a limit of half the weights: %v", err)
			}
		})
	}
}

// The runtime reads a table from the pool, not from a copy of its own.
func TestTableIsLent(t *testing.T) {
	r := newRig(t)
	for _, name := range []string{"table", "external"} {
		model := r.load(name)
		r.ok(berth.Access(model.session.tables[0].tensor, func(v []float32) error {
			v[1024] = -1
			return nil
		}))
		rows := testenv.Must(berth.Values[float32](r.run(model, tensors{"ids": vector[int64](r, 1, 1023)})["rows"]))
		if got := []float32{rows[0], rows[1], rows[2047]}; !slices.Equal(got, []float32{-1, 1025, 1<<20 - 1}) {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestLoadAndClose100Times(t *testing.T) {
	r := newRig(t)
	for range 100 {
		model := r.load("mlp")
		s := berth.NewScope(r.cpu)
		testenv.Must(model.Run(t.Context(), s, tensors{"x": testenv.Must(berth.Zeros(s, berth.Float32, 2, 64))}))
		r.ok(errors.Join(s.Close(), model.Close()))
	}
	r.ok(r.cpu.EmptyCache())
	if s := r.cpu.Stats(); s.Live != 0 || s.Reserved != 0 || s.PeakLive == 0 || len(gates.byHandle) != 0 {
		t.Errorf("%+v, and %d gates", s, len(gates.byHandle))
	}
}

func TestManagerClosedUnderAModel(t *testing.T) {
	r := newRig(t)
	m := testenv.Must(berth.New(r.machine.Config()))
	model := testenv.Must(Load(m, modelPath(t, "mlp"), Options{}))
	_ = m.Close() // it may report the model's borrows
	if _, err := model.Run(t.Context(), r.scope, tensors{"x": testenv.Must(berth.Zeros(r.scope, berth.Float32, 1, 64))}); !errors.Is(err, berth.ErrClosed) {
		t.Errorf("got %v", err)
	}
	r.ok(model.Close())
}

func TestMissingRuntime(t *testing.T) {
	if !testenv.InChild(t, ort.Variable+"="+t.TempDir()) {
		return
	}
	_, err := Load(berthtest.New(t).Manager(), "model.onnx", Options{})
	if !errors.Is(err, berth.ErrUnavailable) || !strings.Contains(err.Error(), ort.Variable) {
		t.Errorf("got %v", err)
	}
}

func TestLoadsAtOnceStayWithinTheLimit(t *testing.T) {
	const limit = 14 * berth.MiB
	r := newRig(t)
	r.ok(r.cpu.SetLimit(limit))
	r.onSleep(20, func() {})
	path := modelPath(t, "table")
	models := make([]*Model, 10)
	var wg sync.WaitGroup
	for i := range models {
		wg.Go(func() {
			var err error
			models[i], err = Load(r.manager, path, Options{})
			if _, isFull := errors.AsType[*berth.OutOfMemoryError](err); err != nil && (!isFull || errors.Is(err, context.DeadlineExceeded)) {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	models = slices.DeleteFunc(models, func(m *Model) bool { return m == nil })
	if s := r.cpu.Stats(); len(models) != 3 || s.PeakReserved > limit || s.Overdrafts > 0 || berth.SizeOf(models) != s.Live {
		t.Errorf("%d models of %v: %+v", len(models), berth.SizeOf(models), s)
	}
	r.ok(berth.Free(models))
	if s := r.cpu.Stats(); s.Live != 0 || s.SetAside != 0 || berth.SizeOf(models) != 0 {
		t.Errorf("after Free: %+v", s)
	}
}

func TestDroppedModelIsALeak(t *testing.T) {
	r := newRig(t)
	config := r.machine.Config()
	config.Logger = slog.New(slog.DiscardHandler)
	m := testenv.Must(berth.New(config))
	defer m.Close()
	cpu := testenv.Must(m.Handle(berth.CPU()))
	r.ok(testenv.Must(Load(m, modelPath(t, "mlp"), Options{})).Close())
	testenv.Must(Load(m, modelPath(t, "conv"), Options{}))
	testenv.Eventually(t, "the model to be reclaimed", func() bool {
		runtime.GC()
		return cpu.Stats().Live == 0
	})
	if leaks := cpu.Stats().Leaks; leaks != 1 {
		t.Errorf("%d leaks", leaks)
	}
}

func TestLoadFromMemory(t *testing.T) {
	r := newRig(t)
	temporary := t.TempDir()
	read := func(name string) []byte { return testenv.Must(os.ReadFile(modelPath(t, name))) }
	fsys := fstest.MapFS{
		"in/table.onnx":    {Data: read("table")},
		"in/external.onnx": {Data: read("external")},
		"in/external.data": {Data: testenv.Must(os.ReadFile(strings.TrimSuffix(modelPath(t, "external"), "onnx") + "data"))},
		"alone.onnx":       {Data: read("external")},
	}
	t.Setenv("TMPDIR", temporary)
	data := read("table")
	models := []*Model{
		testenv.Must(LoadBytes(t.Context(), r.manager, data, Options{})),
		testenv.Must(LoadFS(t.Context(), r.manager, fsys, "in/table.onnx", Options{})),
		testenv.Must(LoadFS(t.Context(), r.manager, fsys, "in/external.onnx", Options{})),
	}
	clear(data) // it was not kept
	for i, model := range models {
		if rows := testenv.Must(berth.Values[float32](r.run(model, tensors{"ids": vector[int64](r, 3)})["rows"])); rows[1] != 3073 {
			t.Errorf("model %d gave %v", i, rows[1])
		}
		r.ok(model.Close())
	}

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	failure := func(_ *Model, err error) error { return err }
	r.wantError(failure(LoadContext(cancelled, r.manager, modelPath(t, "mlp"), Options{})), context.Canceled, "mlp.onnx")
	r.wantError(failure(LoadBytes(t.Context(), r.manager, nil, Options{})), nil, "empty")
	r.wantError(failure(LoadBytes(t.Context(), r.manager, []byte("<html>"), Options{})), nil, "not an ONNX model")
	r.wantError(failure(LoadBytes(t.Context(), r.manager, read("external"), Options{})), nil, "LoadFS")
	r.wantError(failure(LoadFS(t.Context(), r.manager, fsys, "alone.onnx", Options{})), fs.ErrNotExist, `"external.data", which is missing`)
	r.wantError(failure(LoadFS(t.Context(), r.manager, fsys, "none.onnx", Options{})), fs.ErrNotExist, "none.onnx")
	r.wantError(failure(LoadFS(t.Context(), r.manager, fsys, "in", Options{})), nil, "not a file")
	r.wantError(failure(LoadFS(t.Context(), r.manager, nil, "a.onnx", Options{})), nil, "nil")
	if left := testenv.Must(os.ReadDir(temporary)); len(left) > 0 {
		t.Errorf("left in the temporary folder: %v", left)
	}
}

func TestFileCutShortWhileItIsScanned(t *testing.T) {
	path := filepath.Join(t.TempDir(), "model.onnx")
	file := testenv.Must(os.Create(path))
	defer file.Close()
	src := source{path: path, file: file, size: 1 << 20}
	if err := src.scanFile(); err == nil || !strings.Contains(err.Error(), "cut short") {
		t.Errorf("got %v", err)
	}
}

func TestMetadata(t *testing.T) {
	want := Metadata{"models.py", "defaults", "org.example", "Scales a vector.", 7, map[string]string{"unit": "größe", "empty": ""}}
	r := newRig(t)
	if got := r.load("defaults").Metadata(); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
	if got := r.load("mlp").Metadata().Version; got != 0 {
		t.Errorf("a model without a version has %d", got)
	}
}

// Both show in how the runtime holds the weights.
func TestOptimizationAndSettings(t *testing.T) {
	r := newRig(t)
	held := func(name string, o Options) (inPool, all berth.Size) {
		model := testenv.Must(Load(r.manager, modelPath(t, name), o))
		defer model.Close()
		return berth.Size(model.session.heap.bytesInBlocks()), model.MemoryHeld()
	}
	_, folded := held("halves", Options{})
	if _, plain := held("halves", Options{Optimization: OptimizeNone}); plain > 5*berth.MiB || folded < 8*berth.MiB {
		t.Errorf("4 MiB of halves hold %v, and %v without optimization", folded, plain)
	}
	packed, _ := held("mlp", Options{})
	if unpacked, _ := held("mlp", Options{Settings: map[string]string{"session.disable_prepacking": "1"}}); unpacked >= packed {
		t.Errorf("%v in the pool, and %v without prepacking", packed, unpacked)
	}
}

func TestCustomOps(t *testing.T) {
	r := newRig(t)
	library := compile(t, "libtwice.so", "testdata/twice.c")
	model := testenv.Must(Load(r.manager, modelPath(t, "custom"), Options{CustomOps: []string{library}}))
	defer model.Close()
	expect[float32](t, r.run(model, tensors{"x": vector[float32](r, 1, 2)})["y"], []int{2}, 2, 4)
}
