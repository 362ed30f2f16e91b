// Command tensor times the public API's hot paths, and PyTorch's CUDA caching
// allocator in the same run. Start it through the script beside it.
//
// The GPU is a virtual one. Every timed allocation is served from the cache, so the
// driver plays no part, as it plays none in PyTorch's figure.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/text"
)

var small = flag.Bool("small", false, "only check that the benchmark works")

func main() {
	log.SetFlags(0)
	flag.Parse()
	ledger := must(os.MkdirTemp("", "berth-bench"))
	defer os.RemoveAll(ledger)
	gpu := virtual.New(0, int64(80*berth.GiB))
	c := berth.DefaultConfig()
	c.Platform = platform.Of(gpu)
	c.LedgerDir = ledger
	m := must(berth.New(c))
	h := must(m.Handle(berth.CUDA(0)))

	fmt.Println(makeAndFree(h))
	fmt.Println(sendTogether(m, h, gpu))
	fmt.Println(serve(h, gpu))
	fmt.Print(walk(h))
	check(m.Close())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// best returns the nanoseconds for each of the ops that one call of pass makes. Like
// the peer it takes the best of 15 warm rounds. A round is about as long as one of the
// peer's, which is long enough to pay for several collections of its own garbage.
func best(ops int, pass func()) float64 {
	rounds, length := 15, 20*time.Millisecond
	if *small {
		rounds, length = 1, 10*time.Millisecond
	}
	pass()
	runtime.GC()
	least := math.Inf(1)
	for range rounds {
		start := time.Now()
		passes := 0
		for passes == 0 || time.Since(start) < length {
			pass()
			passes++
		}
		least = min(least, float64(time.Since(start))/float64(passes*ops))
	}
	return least
}

// peerPair returns PyTorch's time for one allocation and one free: twice the geometric
// mean of its time for an event of each trace.
func peerPair() float64 {
	traces := must(filepath.Glob("traces/*.trace.gz"))
	if len(traces) == 0 {
		log.Fatal("no traces here; start the benchmark with bench/tensor/run")
	}
	if *small {
		traces = traces[:1]
	}
	var logs float64
	for _, trace := range traces {
		cmd := exec.Command("torch-peer/run", "--expandable", trace)
		cmd.Stderr = os.Stderr
		var result struct {
			Nanoseconds float64 `json:"ns_per_event"`
		}
		check(json.Unmarshal(must(cmd.Output()), &result))
		logs += math.Log(result.Nanoseconds)
	}
	return 2 * math.Exp(logs/float64(len(traces)))
}

// shapes are those of a transformer layer's activations, from 3 KiB to 6 MiB.
var shapes = [][]int{
	{4, 128, 768}, {4, 128, 2304}, {4, 12, 128, 128}, {768}, {4, 128, 3072}, {4, 128}, {128, 768}, {4, 12, 128, 64},
}

func makeAndFree(h *berth.Handle) text.Table {
	const steps = 64
	throughHandle := func() {
		var made [8]*berth.Tensor
		for range steps {
			for i, shape := range shapes {
				made[i] = must(h.Empty(berth.Float32, shape...))
			}
			for _, t := range made {
				check(t.Free())
			}
		}
	}
	inScopesOf := func(n int) func() {
		return func() {
			for range steps * len(shapes) / n {
				s := berth.NewScope(h)
				for i := range n {
					must(s.Empty(berth.Float32, shapes[i%len(shapes)]...))
				}
				check(s.Close())
			}
		}
	}
	freedEarly := func() {
		s := berth.NewScope(h)
		for i := range steps * len(shapes) {
			check(must(s.Empty(berth.Float32, shapes[i%len(shapes)]...)).Free())
		}
		check(s.Close())
	}

	cases := []struct {
		name string
		pass func()
	}{
		{"through a Handle", throughHandle},
		{"in a scope of 64", inScopesOf(64)},
		{"in a scope of 8", inScopesOf(8)},
		{"in a scope, freed early", freedEarly},
		{"in a scope of its own", inScopesOf(1)},
	}
	// A machine's speed drifts, so the sides take turns and each keeps its best.
	turns := 5
	if *small {
		turns = 1
	}
	peer := math.Inf(1)
	ours := slices.Repeat([]float64{math.Inf(1)}, len(cases))
	for range turns {
		peer = min(peer, peerPair())
		for i, c := range cases {
			ours[i] = min(ours[i], best(steps*len(shapes), c.pass))
		}
	}
	table := text.Table{Header: []string{"MAKE AND FREE A TENSOR", "BERTH NS", "PYTORCH NS", "RATIO"}, Right: []int{1, 2, 3}}
	for i, c := range cases {
		table.Add(c.name, fmt.Sprintf("%.0f", ours[i]), fmt.Sprintf("%.0f", peer), fmt.Sprintf("%.2f", ours[i]/peer))
	}
	return table
}

type linear struct{ Weight, Bias *berth.Tensor }

func newLinear(a berth.Allocator) linear {
	return linear{must(a.Empty(berth.Float32, 8, 8)), must(a.Empty(berth.Float32, 8))}
}

func sendTogether(m *berth.Manager, h *berth.Handle, gpu *virtual.Device) text.Table {
	s := berth.NewScope(h)
	layer := newLinear(s)
	x := must(s.Empty(berth.Float32, 8))
	table := text.Table{Header: []string{"SEND OPERANDS ALREADY TOGETHER", "NS", "DRIVER CALLS"}, Right: []int{1, 2}}
	for _, c := range []struct {
		name     string
		operands func() any
	}{
		{"two tensors", func() any { return []any{layer.Weight, x} }},
		{"a struct and a tensor", func() any { return []any{&layer, x} }},
		{"a map of three", func() any { return map[string]*berth.Tensor{"w": layer.Weight, "b": layer.Bias, "x": x} }},
	} {
		const sends = 1000
		before := gpu.Calls()
		ns := best(sends, func() {
			for range sends {
				must(m.Send(context.Background(), c.operands(), berth.Request{}))
			}
		})
		table.Add(c.name, fmt.Sprintf("%.0f", ns), fmt.Sprint(gpu.Calls()-before))
	}
	check(s.Close())
	return table
}

func walk(h *berth.Handle) text.Table {
	table := text.Table{Header: []string{"WALK, NS FOR EACH TENSOR", "WITH PATHS", "SIZEOF"}, Right: []int{1, 2}}
	sizes := []int{1_000, 10_000, 100_000}
	if *small {
		sizes = sizes[:2]
	}
	for _, n := range sizes {
		s := berth.NewScope(h)
		model := struct{ Layers []*linear }{}
		for range n / 2 {
			layer := newLinear(s)
			model.Layers = append(model.Layers, &layer)
		}
		withPaths := best(n, func() {
			found := 0
			for range berth.Tensors(model) {
				found++
			}
			if found != n {
				check(errors.New("the walk lost tensors"))
			}
		})
		size := best(n, func() { berth.SizeOf(model) })
		table.Add(fmt.Sprintf("%d tensors", n), fmt.Sprintf("%.0f", withPaths), fmt.Sprintf("%.0f", size))
		check(s.Close())
	}
	return table
}
