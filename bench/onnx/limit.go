package main

// Eight clients share a small BERT and a tiny MLP. The texts grow longer through a round, so
// the BERT keeps meeting shapes larger than any before, and each round loads both afresh.
// A second pass then repeats the requests, whose shapes the models have now seen.

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	peer "github.com/yalue/onnxruntime_go"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/onnx"
)

// A pair is both models, loaded.
type pair struct {
	embed    func(ids []int64)
	classify func(x []float32)
	close    func()
}

func compareLimits(dir string, small bool) {
	rounds, requests := 15, 2048
	if small {
		rounds, requests = 1, 64
	}
	bert := filepath.Join(dir, "bert.onnx")
	mlp := filepath.Join(dir, "mlp.onnx")
	contenders := []struct {
		name        string
		load        func() pair
		fresh, seen tally
	}{
		{name: "berth, no limit", load: func() pair { return berthPair(bert, mlp, 0) }},
		{name: "berth, a limit of 16 GiB", load: func() pair { return berthPair(bert, mlp, 16*berth.GiB) }},
		{name: "onnxruntime_go", load: func() pair { return peerPair(bert, mlp) }},
	}
	for round := range rounds {
		for i := range contenders {
			c := &contenders[(round+i)%len(contenders)]
			p := c.load()
			c.fresh.addPass(p, requests)
			c.seen.addPass(p, requests)
			p.close()
		}
	}

	fmt.Printf("\na far limit: 8 clients, %d requests of growing shapes, one thread a run\n", requests)
	table := text.Table{Header: []string{"", "SHAPES", "REQUESTS/S", "OF NO LIMIT", "99TH PERCENTILE", "OF NO LIMIT"}}
	for _, c := range contenders {
		table.Rows = append(table.Rows, append([]string{c.name, "new"}, c.fresh.beside(contenders[0].fresh)...))
	}
	for _, c := range contenders {
		table.Rows = append(table.Rows, append([]string{c.name, "seen"}, c.seen.beside(contenders[0].seen)...))
	}
	fmt.Print(table.String())
}

// A tally holds the requests of all rounds.
type tally struct {
	elapsed   time.Duration
	latencies []time.Duration
}

func (t *tally) addPass(p pair, requests int) {
	elapsed, latencies := underLoad(8, requests, func(n int) {
		if n%4 == 0 {
			p.embed(slices.Repeat([]int64{1}, 1+128*n/requests))
		} else {
			p.classify(make([]float32, 64))
		}
	})
	t.elapsed += elapsed
	t.latencies = append(t.latencies, latencies...)
}

// beside returns the throughput and the 99th percentile, each with its ratio to base's.
func (t tally) beside(base tally) []string {
	p99 := percentile(t.latencies, 99)
	return []string{
		fmt.Sprintf("%.0f", float64(len(t.latencies))/t.elapsed.Seconds()),
		fmt.Sprintf("%.2fx", float64(base.elapsed)/float64(t.elapsed)),
		text.Duration(p99),
		fmt.Sprintf("%.2fx", float64(p99)/float64(percentile(base.latencies, 99))),
	}
}

// underLoad has the clients make the requests between them, each as soon as its last is answered.
func underLoad(clients, requests int, request func(n int)) (elapsed time.Duration, latencies []time.Duration) {
	latencies = make([]time.Duration, requests)
	var taken atomic.Int64
	var wg sync.WaitGroup
	start := time.Now()
	for range clients {
		wg.Go(func() {
			for n := int(taken.Add(1)) - 1; n < requests; n = int(taken.Add(1)) - 1 {
				sent := time.Now()
				request(n)
				latencies[n] = time.Since(sent)
			}
		})
	}
	wg.Wait()
	return time.Since(start), latencies
}

func berthPair(bertPath, mlpPath string, limit berth.Size) pair {
	m, cpu := newManager()
	check(cpu.SetLimit(limit))
	options := onnx.Options{Device: berth.CPU(), Threads: 1}
	bert := must(onnx.Load(m, bertPath, options))
	mlp := must(onnx.Load(m, mlpPath, options))
	return pair{
		embed: func(ids []int64) {
			s := berth.NewScope(cpu)
			defer s.Close()
			ones := must(berth.FromSlice(s, ids, 1, -1))
			must(bert.Run(context.Background(), s, map[string]*berth.Tensor{"input_ids": ones, "attention_mask": ones}))
		},
		classify: func(x []float32) {
			s := berth.NewScope(cpu)
			defer s.Close()
			must(mlp.Run(context.Background(), s, map[string]*berth.Tensor{"x": must(berth.FromSlice(s, x, 1, -1))}))
		},
		close: func() {
			check(berth.Free(bert, mlp))
			check(m.Close())
		},
	}
}

func peerPair(bertPath, mlpPath string) pair {
	startPeer()
	options := must(peer.NewSessionOptions())
	defer options.Destroy() //nolint:errcheck // it cannot fail
	check(options.SetIntraOpNumThreads(1))
	bert := must(peer.NewDynamicAdvancedSession(bertPath, bertInputs, bertOutputs, options))
	mlp := must(peer.NewDynamicAdvancedSession(mlpPath, []string{"x"}, []string{"y"}, options))
	run := func(session *peer.DynamicAdvancedSession, inputs ...peer.Value) {
		outputs := []peer.Value{nil}
		check(session.Run(inputs, outputs))
		destroy(inputs[0], outputs[0])
	}
	return pair{
		embed: func(ids []int64) {
			ones := peerRow(ids)
			run(bert, ones, ones)
		},
		classify: func(x []float32) { run(mlp, peerRow(x)) },
		close: func() {
			check(bert.Destroy())
			check(mlp.Destroy())
		},
	}
}

func peerRow[T peer.TensorData](values []T) peer.Value {
	return must(peer.NewTensor(peer.NewShape(1, int64(len(values))), values))
}

func destroy(values ...peer.Value) {
	for _, v := range values {
		check(v.Destroy())
	}
}
