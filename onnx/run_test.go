//go:build !berth_static

package onnx

import (
	"bytes"
	"context"
	"errors"
	"math"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

func TestPorts(t *testing.T) {
	r := newRig(t)
	for name, want := range map[string][]Port{
		"mlp": {
			{Name: "x", DType: berth.Float32, Shape: []int{-1, 64}, Dims: []string{"batch", ""}},
			{Name: "y", DType: berth.Float32, Shape: []int{-1, 10}, Dims: []string{"batch", ""}},
		},
		"sequence": {
			{Name: "x", DType: berth.Float32, Shape: []int{-1}, Dims: []string{"n"}}, {Name: "list"},
			{Name: "negated", DType: berth.Float32, Shape: []int{-1}, Dims: []string{"n"}},
		},
		"ranks": {
			{Name: "scalar", DType: berth.Float32, Shape: []int{}}, {Name: "any", DType: berth.Float32},
			{Name: "scaled", DType: berth.Float32}, {Name: "negated", DType: berth.Float32, Shape: []int{}},
		},
	} {
		model := r.load(name)
		if got := append(model.Inputs(), model.Outputs()...); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %#v, want %#v", name, got, want)
		}
	}
}

// Each case runs three times: measured, planned, and with remembered OrtValues.
func TestRun(t *testing.T) {
	r := newRig(t)
	pair, nonzero, misdeclared := r.load("pair"), r.load("nonzero"), r.load("misdeclared")
	aliases, ranks, sequence, loop := r.load("aliases"), r.load("ranks"), r.load("sequence"), r.load("loop")
	for round := range 3 {
		k := float32(round)
		out := r.run(pair, tensors{"a": vector(r, k, 2), "b": vector[float32](r, 3, 4)})
		expect(t, out["sum"], []int{2}, k+3, 6)
		expect(t, out["product"], []int{2}, k*3, 8)

		x := vector(r, k, 5, 0)
		out = r.run(pair, tensors{"a": x, "b": x}, "product", "product")
		if expect(t, out["product"], []int{3}, k*k, 25, 0); len(out) != 1 {
			t.Errorf("asked for one output and got %d", len(out))
		}
		empty := vector[float32](r)
		expect[float32](t, r.run(pair, tensors{"a": empty, "b": empty})["sum"], []int{0})

		for _, model := range []*Model{nonzero, misdeclared} {
			expect[int64](t, r.run(model, tensors{"x": vector[float32](r, 1, 1, 1)})["where"], []int{1, 3}, 0, 1, 2)
			expect[int64](t, r.run(model, tensors{"x": vector[float32](r, 0, 7, 0)})["where"], []int{1, 1}, 1)
			expect[int64](t, r.run(model, tensors{"x": vector[float32](r, 0, 0, 0)})["where"], []int{1, 0})
		}

		x = vector(r, 9, k, 9)
		out = r.run(aliases, tensors{"x": x})
		r.ok(x.CopyFrom(vector[float32](r, 0, 0, 0))) // an output never shares an input's memory
		expect(t, out["x"], []int{3}, 9, k, 9)
		expect[float32](t, out["fixed"], []int{2}, 3, 4)
		expect(t, out["once"], []int{2}, k, 9)
		expect(t, out["again"], []int{1, 2}, k, 9)
		r.ok(out["fixed"].CopyFrom(vector[float32](r, 0, 0))) // nor a weight's

		out = r.run(ranks, tensors{"scalar": scalar(r, k+1), "any": testenv.Must(vector[float32](r, 1, 2).Reshape(2, 1, 1))})
		expect(t, out["scaled"], []int{2, 1, 1}, k+1, 2*k+2)
		expect(t, out["negated"], nil, -k-1)

		expect[float32](t, r.run(sequence, tensors{"x": vector[float32](r, 1)}, "negated")["negated"], []int{1}, -1)

		for _, trips := range []int64{2, 5, 0, 40000} { // the last outgrows the trace
			if trips < 100 || round == 1 {
				out = r.run(loop, tensors{"trips": scalar(r, trips), "x": vector(r, k)})
				expect(t, out["y"], []int{1}, k+float32(trips))
			}
		}
	}
}

func TestEveryType(t *testing.T) {
	r := newRig(t)
	model := r.load("types")
	inputs := tensors{}
	for _, p := range model.Inputs() {
		want := strings.NewReplacer("_", "", "float32", "float", "float64", "double").Replace(p.DType.String())
		if p.Name != "in_"+want {
			t.Errorf("%s is %v", p.Name, p.DType)
		}
		inputs[p.Name] = testenv.Must(r.scope.Empty(p.DType, 3))
		testenv.Must(inputs[p.Name].ReadFrom(bytes.NewReader(bytes.Repeat([]byte{1, 0, 1}, int(p.DType.ItemSize())))))
	}
	for name, out := range r.run(model, inputs) {
		if got, want := testenv.Must(out.ToArray()), testenv.Must(inputs["in"+name[3:]].ToArray()); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}

func TestWrongOperands(t *testing.T) {
	r := newRig(t, berth.GiB)
	pair, mlp, ranks, sequence := r.load("pair"), r.load("mlp"), r.load("ranks"), r.load("sequence")
	x, freed, onGPU := vector[float32](r, 1, 2), vector[float32](r, 1, 2), vector[float32](r, 1, 2)
	r.ok(freed.Free())
	testenv.Must(r.manager.Send(t.Context(), onGPU, berth.Request{Device: berth.CUDA(0)}))
	wrongType, short, matrix := vector[int64](r, 1, 2), vector[float32](r, 1), testenv.Must(x.Reshape(1, 2))
	allocs := r.cpu.Stats().Allocs
	for _, c := range []struct {
		model   *Model
		inputs  tensors
		outputs []string
		is      error
		want    string
	}{
		{pair, nil, nil, nil, `onnx: pair.onnx: input "a" is missing`},
		{pair, tensors{"a": x, "b": nil}, nil, nil, `input "b" is missing`},
		{pair, tensors{"a": x, "B": x}, nil, nil, `no input "B"; the inputs are "a", "b"`},
		{pair, tensors{"a": x, "b": x, "c\x1b": x}, nil, nil, `no input "c\x1b"`},
		{pair, tensors{"a": x, "b": x}, []string{"total"}, nil, `no output "total"; the outputs are "sum", "product"`},
		{pair, tensors{"a": x, "b": wrongType}, nil, berth.ErrDType, `"b" is int64, but the model takes float32`},
		{pair, tensors{"a": x, "b": short}, nil, berth.ErrShape, `"n" is 2 in input "a" but 1 in input "b"`},
		{pair, tensors{"a": x, "b": freed}, nil, berth.ErrFreed, `input "b"`},
		{pair, tensors{"a": x, "b": onGPU}, nil, nil, `"b" is on cuda:0, but the model is on cpu`},
		{mlp, tensors{"x": x}, nil, berth.ErrShape, "shape [2], but the model takes [batch,64]"},
		{mlp, tensors{"x": matrix}, nil, berth.ErrShape, "shape [1,2]"},
		{ranks, tensors{"scalar": x, "any": x}, nil, berth.ErrShape, "takes []"},
		{sequence, tensors{"x": x}, nil, berth.ErrDType, "name the outputs"},
	} {
		_, err := c.model.Run(t.Context(), r.scope, c.inputs, c.outputs...)
		if err == nil || !strings.Contains(err.Error(), c.want) || c.is != nil && !errors.Is(err, c.is) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
	if r.cpu.Stats().Allocs != allocs {
		t.Error("a refused run allocated")
	}

	closed := berth.NewScope(r.cpu)
	r.ok(closed.Close())
	for _, s := range []*berth.Scope{nil, closed} {
		if _, err := pair.Run(t.Context(), s, tensors{"a": x, "b": x}); err == nil {
			t.Error("ran without a scope to own the outputs")
		}
	}
}

func TestInputsWithDefaults(t *testing.T) {
	r := newRig(t)
	model := r.load("defaults")
	if required, optional := model.Inputs(), model.OptionalInputs(); len(required) != 1 || len(optional) != 1 || optional[0].Name != "scale" {
		t.Errorf("inputs %v and %v", required, optional)
	}
	x := vector[float32](r, 1, 2)
	for range 3 {
		expect[float32](t, r.run(model, tensors{"x": x})["y"], []int{2}, 10, 20)
		expect[float32](t, r.run(model, tensors{"x": x, "scale": vector[float32](r, 3)})["y"], []int{2}, 3, 6)
	}
	_, err := model.Run(t.Context(), r.scope, tensors{"x": x, "scale": x})
	r.wantError(err, berth.ErrShape, `input "scale" has shape [2]`)
	_, err = model.Run(t.Context(), r.scope, tensors{"x": x, "Scale": x})
	r.wantError(err, nil, `no input "Scale"; the inputs are "x", "scale"`)
}

func TestRunInto(t *testing.T) {
	r := newRig(t, berth.GiB)
	pair, nonzero, aliases, outer := r.load("pair"), r.load("nonzero"), r.load("aliases"), r.load("outer")
	a, b := vector[float32](r, 1, 2), vector[float32](r, 3, 4)
	both := vector[float32](r, 0, 0, 0, 0)
	sum, product := testenv.Must(both.Rows(0, 2)), testenv.Must(both.Rows(2, 4))
	for range 3 {
		before := r.cpu.Stats().Allocs
		r.ok(pair.RunInto(t.Context(), nil, tensors{"a": a, "b": b}, tensors{"sum": sum, "product": product}))
		if n := r.cpu.Stats().Allocs - before; n > 0 {
			t.Errorf("writing in place took %d blocks", n)
		}
		expect[float32](t, both, []int{4}, 4, 6, 3, 8)
	}

	outputs := tensors{"sum": sum, "product": nil}
	r.ok(pair.RunInto(t.Context(), r.scope, tensors{"a": b, "b": b}, outputs))
	expect[float32](t, sum, []int{2}, 6, 8)
	expect[float32](t, outputs["product"], []int{2}, 9, 16)

	// These get a copy: a tensor that is an input too, one on another device, and an output that is an input.
	x := vector[float32](r, 1, 2)
	r.ok(pair.RunInto(t.Context(), nil, tensors{"a": x, "b": b}, tensors{"sum": x, "product": product}))
	expect[float32](t, x, []int{2}, 4, 6)
	expect[float32](t, product, []int{2}, 3, 8)
	testenv.Must(r.manager.Send(t.Context(), x, berth.Request{Device: berth.CUDA(0)}))
	r.ok(outer.RunInto(t.Context(), nil, tensors{"x": a}, tensors{"y": x}))
	expect[float32](t, x, []int{2}, 3, 6)
	r.ok(aliases.RunInto(t.Context(), nil, tensors{"x": a}, tensors{"x": sum, "fixed": product}))
	expect[float32](t, both, []int{4}, 1, 2, 3, 4)

	where := testenv.Must(berth.Zeros(r.scope, berth.Int64, 1, 2))
	r.ok(nonzero.RunInto(t.Context(), nil, tensors{"x": vector[float32](r, 0, 5, 5)}, tensors{"where": where}))
	expect[int64](t, where, []int{1, 2}, 1, 2)

	inputs := tensors{"a": a, "b": b}
	freed, column, three := vector[float32](r, 0, 0), testenv.Must(sum.Reshape(2, 1)), vector[float32](r, 0, 5, 0)
	r.ok(freed.Free())
	live := r.cpu.Stats().Live
	for _, c := range []struct {
		model           *Model
		inputs, outputs tensors
		is              error
		want            string
	}{
		{pair, inputs, nil, nil, `no output is named; the outputs are "sum", "product"`},
		{pair, inputs, tensors{"total": sum}, nil, `no output "total"`},
		{pair, inputs, tensors{"sum": nil}, nil, "need a scope"},
		{pair, inputs, tensors{"sum": where}, berth.ErrDType, `"sum" is float32, but the tensor for it is int64`},
		{pair, inputs, tensors{"sum": both}, berth.ErrShape, `"sum" has shape [2], but the tensor for it has [4]`},
		{pair, inputs, tensors{"sum": column}, berth.ErrShape, "the tensor for it has [2,1]"},
		{pair, inputs, tensors{"sum": freed}, berth.ErrFreed, `output "sum"`},
		{pair, inputs, tensors{"sum": sum, "product": sum}, nil, "share memory"},
		{nonzero, tensors{"x": three}, tensors{"where": where}, berth.ErrShape, "has shape [1,1]"},
		{aliases, tensors{"x": a}, tensors{"fixed": both}, berth.ErrShape, `"fixed" has shape [2]`},
	} {
		r.wantError(c.model.RunInto(t.Context(), nil, c.inputs, c.outputs), c.is, c.want)
	}
	if now := r.cpu.Stats().Live; now != live || pair.session.misdeclared.Load() {
		t.Errorf("refused runs left %v, or blamed the model", now-live)
	}
}

func TestIgnoreDimNames(t *testing.T) {
	r := newRig(t)
	model := testenv.Must(Load(r.manager, modelPath(t, "pair"), Options{IgnoreDimNames: true}))
	defer model.Close()
	expect[float32](t, r.run(model, tensors{"a": vector[float32](r, 1), "b": vector[float32](r, 1, 2)}, "sum")["sum"], []int{2}, 2, 3)
}

func TestFailedRunLeavesNothing(t *testing.T) {
	r := newRig(t)
	table, ones := r.load("table"), r.load("ones")
	ids, absurd := vector[int64](r, 5000), vector[int64](r, 1<<50)
	before := r.cpu.Stats().Live
	if _, err := table.Run(t.Context(), r.scope, tensors{"ids": ids}); err == nil || !strings.Contains(err.Error(), "5000") {
		t.Errorf("an index out of range gave %v", err)
	}
	if _, err := ones.Run(t.Context(), r.scope, tensors{"count": absurd}); !errors.Is(err, berth.ErrOutOfMemory) {
		t.Errorf("asking for 4 PiB gave %v", err)
	}
	if live := r.cpu.Stats().Live; live != before {
		t.Errorf("%v live, and %v before", live, before)
	}
	expect[float32](t, r.run(ones, tensors{"count": vector[int64](r, 3)})["total"], nil, 3)
}

// A copy would show in the pool's peak, or on the Go heap.
func TestLargeOutputIsNotCopied(t *testing.T) {
	const size = 16 * berth.MiB
	r := newRig(t)
	big := r.load("big")
	x := testenv.Must(berth.Zeros(r.scope, berth.Float32, 1024, 1))
	for _, runtimeAllocates := range []bool{false, false, true, true} {
		big.session.misdeclared.Store(runtimeAllocates)
		r.cpu.ResetPeaks()
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		y := r.run(big, tensors{"x": x})["y"]
		runtime.ReadMemStats(&after)
		if peak, heap := r.cpu.Stats().PeakLive, after.TotalAlloc-before.TotalAlloc; peak < size || peak > size+berth.MiB || heap > uint64(size/4) {
			t.Errorf("an output of %v took %v of the pool and %d bytes of the Go heap", size, peak, heap)
		}
		r.ok(berth.Access(y, func(v []float32) error {
			if v[len(v)-1] != 4095 {
				t.Errorf("the last element is %v", v[len(v)-1])
			}
			return nil
		}))
		r.ok(y.Free())
	}
}

func TestOutputsBelongToTheScope(t *testing.T) {
	r := newRig(t)
	for name, output := range map[string]string{"outer": "y", "nonzero": "where"} {
		model := r.load(name)
		s := berth.NewScope(r.cpu)
		out := testenv.Must(model.Run(t.Context(), s, tensors{"x": vector[float32](r, 1, 2)}))[output]
		r.ok(model.Close())
		if _, err := out.ToArray(); err != nil || out.Name() != output {
			t.Errorf("%q after its model closed: %v", out.Name(), err)
		}
		r.ok(s.Close())
		if _, err := out.ToArray(); !errors.Is(err, berth.ErrFreed) {
			t.Errorf("after its scope closed: %v", err)
		}
		if _, err := model.Run(t.Context(), r.scope, nil); !errors.Is(err, berth.ErrClosed) {
			t.Errorf("a closed model gave %v", err)
		}
	}
}

// startEndless starts a run that lasts until stop is called, which returns its error.
func startEndless(r *rig, loop *Model) (stop func() error) {
	ctx, cancel := context.WithCancel(r.Context())
	inputs := tensors{"trips": scalar[int64](r, math.MaxInt64), "x": vector[float32](r, 0)}
	done := make(chan error, 1)
	go func() {
		_, err := loop.Run(ctx, r.scope, inputs)
		done <- err
	}()
	testenv.Eventually(r, "the run to be inside the runtime", func() bool {
		loop.session.heap.mu.Lock()
		defer loop.session.heap.mu.Unlock()
		return slices.ContainsFunc(loop.session.heap.runs, func(u *usage) bool { return u.count > 10 })
	})
	return func() error {
		cancel()
		return <-done
	}
}

func TestContextCancelsOnlyItsRun(t *testing.T) {
	r := newRig(t)
	loop := r.load("loop")
	short := func() {
		expect[float32](t, r.run(loop, tensors{"trips": scalar[int64](r, 3), "x": vector[float32](r, 1)})["y"], []int{1}, 4)
	}
	stop := startEndless(r, loop)
	short()
	if err := stop(); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	short()
}

func TestCloseWaitsForRuns(t *testing.T) {
	r := newRig(t)
	loop := r.load("loop")
	stop := startEndless(r, loop)
	closed := make(chan error, 1)
	go func() { closed <- loop.Close() }()
	testenv.Eventually(t, "new runs to be refused", func() bool {
		_, err := loop.Run(t.Context(), r.scope, nil)
		return errors.Is(err, berth.ErrClosed)
	})
	if len(closed) > 0 {
		t.Error("Close returned during a run")
	}
	if err := stop(); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	r.ok(<-closed)
}

func TestConcurrentRuns(t *testing.T) {
	r := newRig(t)
	var wg sync.WaitGroup
	for _, name := range []string{"outer", "outer_unique"} {
		model := testenv.Must(Load(r.manager, modelPath(t, name), Options{Threads: 3}))
		defer model.Close()
		for worker := range 8 {
			wg.Go(func() {
				for i := range 40 {
					n := 1 + (worker+i)%5*100
					ctx, cancel := context.WithCancel(t.Context())
					if i%4 == 0 {
						go cancel()
					}
					got, err := r.runOnes(ctx, model, n)
					if cancelled := i%4 == 0 && errors.Is(err, context.Canceled); !cancelled && (err != nil || got != float32(n)) {
						t.Errorf("%s of %d: %v, %v", name, n, got, err)
					}
					cancel()
				}
			})
		}
	}
	wg.Wait()
}

func BenchmarkSmallRun(b *testing.B) {
	r := newRig(b)
	config := r.manager.Config()
	config.RecordStacks = false
	r.ok(r.manager.SetConfig(config))
	model := r.load("mlp")
	inputs := tensors{"x": testenv.Must(berth.Zeros(r.scope, berth.Float32, 1, 64))}
	b.ReportAllocs()
	for b.Loop() {
		s := berth.NewScope(r.cpu)
		testenv.Must(model.Run(context.Background(), s, inputs))
		s.Close()
	}
}
