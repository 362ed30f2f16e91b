//go:build !berth_static

package onnx

// These tests run ONNX Runtime's real CUDA provider on the simulated driver. Kernels do
// nothing there, so they check memory, copies and the order of work, and few values.

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/testenv"
)

// newProviderRig returns nil in the parent process.
func newProviderRig(t *testing.T, withStandIns bool) *rig {
	prefix, standIns := testenv.ONNXRuntimeCUDA(t)
	path := testenv.CUDASim(t)
	if withStandIns {
		path += ":" + standIns
	}
	if !inChild(t, "LD_LIBRARY_PATH="+path, "CUDASIM_DEVICES=8GiB,8GiB", "CUDA_VISIBLE_DEVICES=0,1", ort.Variable+"="+prefix) {
		return nil
	}
	t.Setenv("CUDASIM_REPORT", filepath.Join(t.TempDir(), "report.json"))
	config := berth.DefaultConfig()
	config.LedgerDir = ""
	r := &rig{TB: t, manager: testenv.Must(berth.New(config))}
	r.cpu = testenv.Must(r.manager.Handle(berth.CPU()))
	r.scope = berth.NewScope(r.cpu)
	r.ok(r.manager.SetCurrent(berth.CUDA(1)))
	t.Cleanup(func() {
		r.ok(r.scope.Close())
		if live := r.manager.Live(); len(live) > 0 {
			t.Errorf("left: %v", live)
		}
		r.ok(r.manager.Close())
		if violations := readDriverReport(r).Violations; len(violations) > 0 {
			t.Errorf("the driver reports %v", violations)
		}
	})
	return r
}

type driverReport struct {
	Calls      map[string]int
	Violations []any
}

func readDriverReport(r *rig) (report driverReport) {
	r.ok(json.Unmarshal(testenv.Must(os.ReadFile(os.Getenv("CUDASIM_REPORT"))), &report))
	return report
}

// doctorLine returns what berth doctor says of ONNX Runtime, which it must find out without a context.
func doctorLine(r *rig) string {
	report := filepath.Join(r.TempDir(), "%p.json")
	doctor := exec.Command(testenv.Berth(r), "doctor", "--timeout", "10m")
	doctor.Env = append(os.Environ(), "CUDASIM_REPORT="+report, "BERTH_LEDGER_DIR="+r.TempDir(), "XDG_STATE_HOME="+r.TempDir())
	out, _ := doctor.Output() // other checks may fail
	for _, path := range testenv.Must(filepath.Glob(filepath.Join(filepath.Dir(report), "*"))) {
		if strings.Contains(string(testenv.Must(os.ReadFile(path))), "PrimaryCtx") {
			r.Error("doctor took a context")
		}
	}
	return regexp.MustCompile(`(?m)^onnxruntime .*`).FindString(string(out))
}

func TestRealProvider(t *testing.T) {
	r := newProviderRig(t, true)
	if r == nil {
		return
	}
	if line := doctorLine(r); !strings.Contains(line, " ok ") || !strings.Contains(line, "CUDA") {
		t.Errorf("doctor says %q", line)
	}
	gpu := testenv.Must(r.manager.Handle(berth.CUDA(1)))
	s := berth.NewScope(gpu)
	defer s.Close()

	// Weights and values go through the pool.
	mlp, same := r.load("mlp"), r.load("same")
	if mlp.Device() != berth.CUDA(1) || gpu.Stats().Live < 37*berth.KiB {
		t.Fatalf("the model is on %v, where %v is live", mlp.Device(), gpu.Stats().Live)
	}
	for i := range 3 {
		y := r.run(same, tensors{"x": vector(r, float32(i), 2)})["y"]
		expect(t, y, []int{2}, float32(i), 2)
		into := testenv.Must(berth.Zeros(s, berth.Float32, 2))
		r.ok(same.RunInto(t.Context(), nil, tensors{"x": y}, tensors{"y": into}))
		expect(t, into, []int{2}, float32(i), 2)
	}

	// A run waits for its own stream, not for the device.
	inputs := tensors{"x": testenv.Must(berth.Zeros(s, berth.Float32, 8, 64))}
	testenv.Must(mlp.Run(t.Context(), s, inputs))
	before := readDriverReport(r).Calls
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() { testenv.Must(mlp.Run(t.Context(), s, inputs)) })
	}
	wg.Wait()
	after := readDriverReport(r).Calls
	if after["cuCtxSynchronize"] != before["cuCtxSynchronize"] || after["cuStreamSynchronize"] < before["cuStreamSynchronize"]+8 {
		t.Errorf("calls before 8 runs: %v\nand after: %v", before, after)
	}

	// The first run of this shape needs 228 MiB, and allocates 648 in all.
	const limit = 260 * berth.MiB
	r.ok(gpu.SetLimit(limit))
	growing := r.load("growing")
	for range 3 {
		step := berth.NewScope(gpu)
		_, err := growing.Run(t.Context(), step, tensors{"a1": testenv.Must(step.Empty(berth.Float32, 3<<10, 1024))})
		r.ok(errors.Join(err, step.Close()))
		if stats := gpu.Stats(); stats.PeakReserved > limit || stats.PeakLive < 240*berth.MiB || stats.Overdrafts > 0 {
			t.Fatalf("%+v", stats)
		}
	}
}

func TestRealProviderWithoutItsLibraries(t *testing.T) {
	r := newProviderRig(t, false)
	if r == nil {
		return
	}
	err := testenv.Must(ort.Open()).CheckCUDA()
	if err == nil {
		t.Skip("this machine has NVIDIA's libraries")
	}
	if line := doctorLine(r); !strings.Contains(line, " WARN ") || !strings.Contains(line, "libcublas") {
		t.Errorf("doctor says %q", line)
	}
	_, err = Load(r.manager, modelPath(t, "mlp"), Options{Device: berth.CUDA(0)})
	r.wantError(err, berth.ErrUnavailable, "libcublas")
	log := r.captureLog()
	if d := r.load("mlp").Device(); d != berth.CPU() || !strings.Contains(log.String(), "libcublas") {
		t.Errorf("with no device named, it chose %v and logged %q", d, log)
	}
}
