package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"runtime"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/text"
)

// serve measures what a server does for each request.
func serve(h *berth.Handle, gpu *virtual.Device) text.Table {
	table := text.Table{Header: []string{"FOR A SERVER", "FIGURE"}, Right: []int{1}}
	table.Add("Reserve, one tensor and Close, with room", fmt.Sprintf("%.0f ns", reserve(h)))
	table.Add("driver calls to write a token into 32 heads", fmt.Sprint(writeToken(h, gpu)))

	views, pointers := 1_000_000, 17_000_000 // which make a heap of 260 MiB
	if *small {
		views, pointers = 10_000, 100_000
	}
	table.Add(fmt.Sprintf("peak heap over %d dropped views", views), dropViews(h, views).String())
	heap, took := refuse(h, pointers)
	table.Add(fmt.Sprintf("20 refusals beside a heap of %s", heap), took.Round(time.Millisecond).String())
	return table
}

func reserve(h *berth.Handle) float64 {
	const requests = 1000
	return best(requests, func() {
		for range requests {
			s := must(h.Reserve(context.Background(), berth.MiB))
			must(s.Empty(berth.Float32, 256))
			check(s.Close())
		}
	})
}

func writeToken(h *berth.Handle, gpu *virtual.Device) (calls int64) {
	s := berth.NewScope(h)
	cache := must(s.Empty(berth.Float16, 1, 32, 2048, 128))
	token := must(s.Empty(berth.Float16, 1, 32, 1, 128))
	before := gpu.Calls()
	check(cache.SetSlice(2, 100, token))
	calls = gpu.Calls() - before
	check(s.Close())
	return calls
}

func heapInUse() berth.Size {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return berth.Size(stats.HeapAlloc)
}

// dropViews takes views of a tensor in a long-lived scope, and returns how far the heap grew.
func dropViews(h *berth.Handle, n int) (growth berth.Size) {
	s := berth.NewScope(h)
	table := must(s.Empty(berth.Float32, 1000, 8))
	runtime.GC()
	before := heapInUse()
	for i := range n {
		must(table.Rows(0, 1))
		if i%1000 == 0 {
			growth = max(growth, heapInUse()-before)
		}
	}
	check(s.Close())
	return growth
}

func refuse(h *berth.Handle, pointers int) (heap berth.Size, took time.Duration) {
	live := make([]*int, pointers)
	for i := range live {
		live[i] = new(int)
	}
	check(h.SetLimit(4 * berth.MiB))
	full := must(h.Empty(berth.Uint8, 4<<20))
	heap = heapInUse()
	start := time.Now()
	for range 20 {
		if _, err := h.Empty(berth.Uint8, 1<<20); !errors.Is(err, berth.ErrOutOfMemory) {
			log.Fatalf("a full device gave %v", err)
		}
	}
	took = time.Since(start)
	runtime.KeepAlive(live)
	check(errors.Join(full.Free(), h.SetLimit(0)))
	return heap, took
}
