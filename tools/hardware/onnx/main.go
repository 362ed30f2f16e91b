// Command onnx runs models on a GPU for the hardware kit, and prints what it saw as JSON.
//
//	onnx DEVICE
package main

import (
	"context"
	"encoding/json"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/onnx"
)

type report struct {
	// Of concurrent runs with different inputs, against the CPU's results. A run that did not
	// wait for its stream, or that was given memory which a kernel still uses, shows here.
	LargestError float64 `json:"largest_error"`
	GPUSeconds   float64 `json:"gpu_seconds"` // for each of those
	CPUSeconds   float64 `json:"cpu_seconds"`

	// Of a first run under a tight limit.
	Limit      int64 `json:"limit_bytes"`
	Peak       int64 `json:"peak_bytes"`
	Overdrafts int64 `json:"overdrafts"`
	IsRight    bool  `json:"first_run_is_right"`

	Left int64 `json:"left_bytes"` // live after the models were closed
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: onnx DEVICE")
	}
	m := berth.Default()
	gpu := must(m.Handle(must(m.Ensure(os.Args[1]))))
	var r report
	r.firstRun(m, gpu)
	check(gpu.SetLimit(0))
	r.concurrentRuns(m, gpu)
	r.Left = int64(gpu.Stats().Live)
	check(json.NewEncoder(os.Stdout).Encode(r))
}

func load(m *berth.Manager, h *berth.Handle, data []byte) *onnx.Model {
	return must(onnx.LoadBytes(context.Background(), m, data, onnx.Options{Device: h.Device()}))
}

func randomRows(rows int) []float32 {
	values := make([]float32, rows*width)
	for i := range values {
		values[i] = float32(rand.NormFloat64())
	}
	return values
}

func run(h *berth.Handle, model *onnx.Model, input []float32) []float32 {
	s := berth.NewScope(h)
	defer s.Close()
	inputs := map[string]*berth.Tensor{model.Inputs()[0].Name: must(berth.FromSlice(s, input, -1, width))}
	outputs := must(model.Run(context.Background(), s, inputs))
	return must(berth.Values[float32](outputs[model.Outputs()[0].Name]))
}

// firstRun holds 240 MiB at once, and allocates 660 in all.
func (r *report) firstRun(m *berth.Manager, gpu *berth.Handle) {
	r.Limit = 260 << 20
	check(gpu.SetLimit(berth.Size(r.Limit)))
	model := load(m, gpu, growingModel())
	defer model.Close()
	input := randomRows(3 << 10)
	r.IsRight = slices.Equal(run(gpu, model, input), slices.Repeat(input, 10))
	stats := gpu.Stats()
	r.Peak = int64(stats.PeakReserved)
	r.Overdrafts = stats.Overdrafts
}

func (r *report) concurrentRuns(m *berth.Manager, gpu *berth.Handle) {
	inputs := make([][]float32, 64)
	for i := range inputs {
		inputs[i] = randomRows(8 << (i % 4))
	}
	data := layersModel()
	want, cpuTime := runAll(m, must(m.Handle(berth.CPU())), data, inputs)
	got, gpuTime := runAll(m, gpu, data, inputs)
	r.CPUSeconds = cpuTime.Seconds()
	r.GPUSeconds = gpuTime.Seconds()
	for i := range want {
		for j := range want[i] {
			r.LargestError = max(r.LargestError, math.Abs(float64(got[i][j]-want[i][j])))
		}
	}
	if !(r.LargestError < math.MaxFloat32) { // JSON has neither NaN nor infinity
		r.LargestError = math.MaxFloat32
	}
}

// runAll runs eight inputs at a time, and returns the outputs and the time for each.
func runAll(m *berth.Manager, h *berth.Handle, data []byte, inputs [][]float32) ([][]float32, time.Duration) {
	model := load(m, h, data)
	defer model.Close()
	run(h, model, inputs[0]) // starts cuBLAS
	outputs := make([][]float32, len(inputs))
	start := time.Now()
	var wg sync.WaitGroup
	for first := range 8 {
		wg.Go(func() {
			for i := first; i < len(inputs); i += 8 {
				outputs[i] = run(h, model, inputs[i])
			}
		})
	}
	wg.Wait()
	return outputs, time.Since(start) / time.Duration(len(inputs))
}
