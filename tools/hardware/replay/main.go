// Replay times berth's allocator on a real device, for the hardware kit:
//
//	replay DEVICE MOST_LIVE TRACE...
//
// It divides a trace's sizes so that at most MOST_LIVE bytes are live, replays it on an
// empty pool and again on the warm one, and prints the times as JSON.
package main

import (
	"encoding/json"
	"errors"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/memory/trace"
)

type result struct {
	Trace        string  `json:"trace"`
	Divisor      int64   `json:"divisor"`
	PeakReserved int64   `json:"peak_reserved"`
	Cold         float64 `json:"cold"` // seconds
	Warm         float64 `json:"warm"`
}

func main() {
	log.SetFlags(0)
	if len(os.Args) < 4 {
		log.Fatal("usage: replay DEVICE MOST_LIVE TRACE...")
	}
	devices, err := platform.Pick(platform.Real(), os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	mostLive, err := strconv.ParseInt(os.Args[2], 10, 64)
	if err != nil || mostLive <= 0 {
		log.Fatalf("%q is no number of bytes", os.Args[2])
	}
	var results []result
	for _, path := range os.Args[3:] {
		r, err := measure(devices[0], mostLive, path)
		if err != nil {
			log.Fatalf("%s: %v", path, err)
		}
		results = append(results, r)
	}
	if err := json.NewEncoder(os.Stdout).Encode(results); err != nil {
		log.Fatal(err)
	}
}

func measure(d driver.Device, mostLive int64, path string) (r result, err error) {
	f, err := os.Open(path)
	if err != nil {
		return r, err
	}
	defer f.Close()
	t, err := trace.Read(f, trace.AnyGPU)
	if err != nil {
		return r, err
	}
	ctx, err := d.Open()
	if err != nil {
		return r, err
	}
	pool := alloc.New(alloc.Config{Context: ctx, Memory: d.Memory})
	defer func() { err = errors.Join(err, pool.Close(), ctx.Close()) }()

	r = result{Trace: filepath.Base(path), Divisor: t.PeakLive/mostLive + 1}
	r.Cold, err = pass(pool, t, r.Divisor)
	if err != nil {
		return r, err
	}
	r.PeakReserved = pool.Stats().PeakReserved
	r.Warm, err = pass(pool, t, r.Divisor)
	return r, err
}

// pass replays the trace once, and frees what it leaves.
func pass(pool *alloc.Pool, t *trace.Trace, divisor int64) (seconds float64, err error) {
	blocks := make([]alloc.Block, t.Slots)
	free := func(slot int) {
		if blocks[slot] != (alloc.Block{}) {
			pool.Free(blocks[slot])
			blocks[slot] = alloc.Block{}
		}
	}
	began := time.Now()
	for _, e := range t.Events {
		if e.Size == trace.Free {
			free(int(e.Slot))
		} else if e.Size > 0 {
			blocks[e.Slot], err = pool.Alloc((e.Size + divisor - 1) / divisor)
			if err != nil {
				return 0, err
			}
		}
	}
	seconds = time.Since(began).Seconds()
	for slot := range blocks {
		free(slot)
	}
	return seconds, nil
}
