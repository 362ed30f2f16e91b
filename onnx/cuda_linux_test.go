//go:build !berth_static

package onnx

import (
	"errors"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/host"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/testenv"
)

// A hostGPU is host memory that calls itself a CUDA device.
type hostGPU struct {
	driver.Device
	index int
}

func (g hostGPU) Info() driver.Info {
	return driver.Info{Kind: driver.CUDA, Index: g.index, Name: "pretend", UUID: "GPU-" + strconv.Itoa(g.index), Simulated: true}
}

func checkBrokenProvider(r *rig) {
	_, err := Load(r.manager, modelPath(r, "mlp"), Options{Device: berth.CUDA(0)})
	if !errors.Is(err, berth.ErrUnavailable) || !strings.Contains(err.Error(), "cannot start CUDA: no libcudnn.so.9; install") {
		r.Errorf("a provider that does not start gave %v", err)
	}
	r.ok(r.manager.SetCurrent(berth.CUDA(0)))
	log := r.captureLog()
	model := r.load("mlp")
	if model.Device() != berth.CPU() || !strings.Contains(log.String(), "no libcudnn.so.9") {
		r.Errorf("with no device named, it chose %v and logged %q", model.Device(), log)
	}
	r.ok(model.Close())
}

// checkOtherProviders relies on the pretended providers' refusing all, with what they were given.
func checkOtherProviders(r *rig) {
	for _, c := range []struct {
		provider Provider
		is       error
		want     string
	}{
		{Provider{"xnnpack", map[string]string{"b": "2", "a": "1"}}, berth.ErrUnavailable, "cannot start Xnnpack: XNNPACK a=1 b=2;"},
		{Provider{"TensorRT", map[string]string{"trt_fp16_enable": "1"}}, berth.ErrUnavailable, "TensorRT device_id=1 trt_fp16_enable=1;"},
		{Provider{"CUDAExecutionProvider", map[string]string{"device_id": "0"}}, nil, "Options.Device"},
		{Provider{"cuda", map[string]string{"enable_cuda_graph": "1"}}, nil, "first run's tensors"},
	} {
		_, err := Load(r.manager, modelPath(r, "mlp"), Options{Providers: []Provider{c.provider}})
		r.wantError(err, c.is, c.want)
	}
	_, err := Load(r.manager, modelPath(r, "mlp"), Options{Device: berth.CPU(), Providers: []Provider{{Name: "CUDA"}}})
	r.wantError(err, berth.ErrUnavailable, "need a CUDA device")
}

// TestCUDAPath checks the values on our side of the CUDA path, which the real provider cannot
// compute on a simulated driver.
func TestCUDAPath(t *testing.T) {
	if !inChild(t) {
		return
	}
	real := strconv.Quote(filepath.Join(testenv.Peers(t), "lib/libonnxruntime.so"))
	library := compile(t, "libonnxruntime.so", "testdata/pretend_cuda.c", "-DREAL_RUNTIME="+real, "-ldl")
	r := newRig(t)
	t.Setenv(ort.Variable, library)
	config := r.machine.Config()
	config.Platform = platform.Of(hostGPU{host.New(), 0}, hostGPU{host.New(), 1})
	config.Headroom = 0
	r.manager = testenv.Must(berth.New(config))
	t.Cleanup(func() { r.ok(r.manager.Close()) })
	checkBrokenProvider(r)
	r.ok(r.manager.SetCurrent(berth.CUDA(1)))
	checkOtherProviders(r)
	r.cpu = testenv.Must(r.manager.Handle(berth.CPU()))
	r.scope = berth.NewScope(r.cpu)
	gpu := testenv.Must(r.manager.Handle(berth.CUDA(1)))
	r.ok(gpu.SetLimit(64 * berth.MiB))

	outer, unique, loop, table := r.load("outer"), r.load("outer_unique"), r.load("loop"), r.load("table")
	for range 3 {
		x := vector[float32](r, 1, 2, 1)
		y := r.run(outer, tensors{"x": x})["y"]
		expect[float32](t, y, []int{3}, 4, 8, 4)
		z := r.run(unique, tensors{"x": x})["y"]
		expect[float32](t, z, []int{2}, 4, 8)
		if d := berth.CUDA(1); outer.Device() != d || x.Device() != d || y.Device() != d || z.Device() != d {
			t.Errorf("model on %v, input on %v, outputs on %v and %v", outer.Device(), x.Device(), y.Device(), z.Device())
		}
	}

	// A run keeps what it frees, and uses it again.
	before := gpu.Stats().Allocs
	expect[float32](t, r.run(loop, tensors{"trips": scalar[int64](r, 500), "x": vector[float32](r, 1)})["y"], []int{1}, 501)
	if n := gpu.Stats().Allocs - before; n > 50 {
		t.Errorf("a loop took %d blocks from the pool", n)
	}

	pinned := vector[float32](r, 1)
	pinned.Pin()
	if _, err := outer.Run(t.Context(), r.scope, tensors{"x": pinned}); !errors.Is(err, berth.ErrPinned) {
		t.Errorf("an input pinned to the CPU gave %v", err)
	}
	if _, err := table.Run(t.Context(), r.scope, tensors{"ids": vector[int64](r, 5000)}); err == nil {
		t.Error("an index out of range gave no error")
	}
	r.ok(errors.Join(outer.Close(), unique.Close(), loop.Close(), table.Close(), r.scope.Close()))
	if live := r.manager.Live(); len(live) > 0 {
		t.Errorf("left: %v", live)
	}
}
