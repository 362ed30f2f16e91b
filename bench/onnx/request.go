package main

// One iteration is one request: it wraps or copies an input from a Go slice, runs, reads the
// output and frees both. All use one thread. The contenders take turns, and each figure is
// the median of its rounds.

import (
	"context"
	"fmt"
	"log"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	peer "github.com/yalue/onnxruntime_go"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/onnx"
)

type workload struct {
	title, model     string
	input, output    []int
	rounds, perRound int
}

// A contender makes one request, and returns the output's last element.
type contender struct {
	name       string
	request    func() float32
	times, cpu []time.Duration
	heap       uint64
}

func compareRequests(dir string, small bool) {
	for _, w := range []workload{
		{"small model (64-128-10 MLP, one row)", "mlp", []int{1, 64}, []int{1, 10}, 41, 10000},
		{"64 MiB output", "big", []int{4096, 1}, []int{4096, 4096}, 31, 1},
	} {
		path := filepath.Join(dir, w.model+".onnx")
		data := slices.Repeat([]float32{0.01}, w.input[0]*w.input[1])
		m, cpu := newManager()
		model := must(onnx.Load(m, path, onnx.Options{Device: berth.CPU(), Threads: 1}))
		contenders := []*contender{
			{name: "berth", request: withBerth(cpu, model, w, data)},
			{name: "berth, one reused output", request: withBerthInto(cpu, model, w, data)},
			{name: "onnxruntime_go, automatic outputs", request: withPeer(path, w, data, false)},
			{name: "onnxruntime_go, one reused output", request: withPeer(path, w, data, true)},
		}
		if small {
			w.rounds = 1
		}
		measure(contenders, w.rounds, w.perRound)
		report(w, contenders)
		check(model.Close())
		check(m.Close())
		runtime.KeepAlive(contenders) // or the reused output would be reported as a leak
	}
}

// withBerth is not inlined, since the compiler would then inline nothing in its closure, unlike
// in an ordinary handler.
//
//go:noinline
func withBerth(cpu *berth.Handle, model *onnx.Model, w workload, data []float32) func() float32 {
	return func() (last float32) {
		s := berth.NewScope(cpu)
		x := must(berth.FromSlice(s, data, w.input...))
		outputs := must(model.Run(context.Background(), s, map[string]*berth.Tensor{"x": x}))
		check(berth.Access(outputs["y"], func(y []float32) error {
			last = y[len(y)-1]
			return nil
		}))
		check(s.Close())
		return last
	}
}

//go:noinline
func withBerthInto(cpu *berth.Handle, model *onnx.Model, w workload, data []float32) func() float32 {
	outputs := map[string]*berth.Tensor{"y": must(cpu.Empty(berth.Float32, w.output...))}
	return func() (last float32) {
		x := must(berth.FromSlice(cpu, data, w.input...))
		check(model.RunInto(context.Background(), nil, map[string]*berth.Tensor{"x": x}, outputs))
		check(berth.Access(outputs["y"], func(y []float32) error {
			last = y[len(y)-1]
			return nil
		}))
		check(x.Free())
		return last
	}
}

// withPeer uses onnxruntime_go. Reusing an output is its fastest way, and serves
// only one caller at a time and one shape.
//
//go:noinline
func withPeer(path string, w workload, data []float32, reuse bool) func() float32 {
	startPeer()
	options := must(peer.NewSessionOptions())
	check(options.SetIntraOpNumThreads(1))
	session := must(peer.NewDynamicAdvancedSession(path, []string{"x"}, []string{"y"}, options))
	shape := func(dims []int) peer.Shape { return peer.NewShape(int64(dims[0]), int64(dims[1])) }
	var reused peer.Value
	if reuse {
		reused = must(peer.NewEmptyTensor[float32](shape(w.output)))
	}
	return func() float32 {
		x := must(peer.NewTensor(shape(w.input), data))
		outputs := []peer.Value{reused}
		check(session.Run([]peer.Value{x}, outputs))
		y := outputs[0].(*peer.Tensor[float32]).GetData()
		last := y[len(y)-1]
		check(x.Destroy())
		if !reuse {
			check(outputs[0].Destroy())
		}
		return last
	}
}

func measure(contenders []*contender, rounds, perRound int) {
	want := contenders[0].request()
	for _, c := range contenders {
		for range 2 { // warms it up too
			if got := c.request(); got != want {
				log.Fatalf("%s gives %v, and berth %v", c.name, got, want)
			}
		}
	}
	// A round is long enough to include its share of garbage collection.
	for range rounds {
		for _, c := range contenders {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			start := time.Now()
			cpu := cpuTime()
			for range perRound {
				c.request()
			}
			c.times = append(c.times, time.Since(start)/time.Duration(perRound))
			c.cpu = append(c.cpu, (cpuTime()-cpu)/time.Duration(perRound))
			runtime.ReadMemStats(&after)
			c.heap = (after.TotalAlloc - before.TotalAlloc) / uint64(perRound)
		}
	}
}

// cpuTime is that of all threads, the garbage collector's included.
func cpuTime() time.Duration {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func report(w workload, contenders []*contender) {
	fmt.Printf("\n%s, one thread\n", w.title)
	table := text.Table{Header: []string{"", "PER REQUEST", "CPU TIME", "GO HEAP", "BERTH'S SPEED"}}
	for _, c := range contenders {
		ratio := float64(median(c.times)) / float64(median(contenders[0].times))
		table.Rows = append(table.Rows, []string{
			c.name, text.Duration(median(c.times)), text.Duration(median(c.cpu)), berth.Size(c.heap).String(),
			fmt.Sprintf("%.2fx", ratio),
		})
	}
	fmt.Print(table.String())
}
