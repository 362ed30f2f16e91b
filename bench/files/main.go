//go:build linux

// Command files is berth's side of the file benchmark. It does one job once and
// prints its figures as JSON; compare.py starts it.
//
//	files bare|load|map|open|touch|direct:SHAPE|discard:SHAPE FILE
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/berth/berth"
	"github.com/berth/berth/tensorfile"
)

var (
	kept     map[string]*berth.Tensor // so that nothing is collected before the end
	checksum atomic.Int64
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: files bare|load|map|open|touch|direct:SHAPE|discard:SHAPE FILE")
	}
	read := field("io", "rchar:")
	start := time.Now()
	if err := run(os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
	elapsed := time.Since(start)
	var usage unix.Rusage
	if err := unix.Getrusage(unix.RUSAGE_SELF, &usage); err != nil {
		log.Fatal(err)
	}
	err := json.NewEncoder(os.Stdout).Encode(map[string]any{
		"seconds": elapsed.Seconds(), "cpu": time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds(),
		"checksum": checksum.Load(), "read": field("io", "rchar:") - read,
		"peak": field("status", "VmHWM:") << 10, "live": int64(berth.SizeOf(kept)),
	})
	if err != nil {
		log.Fatal(err)
	}
}

func run(job, path string) error {
	switch name, shape, _ := strings.Cut(job, ":"); name {
	case "bare":
		return bare(path)
	case "load":
		return load(path)
	case "map":
		return mapAndTouch(path)
	case "open":
		return open(path)
	case "touch":
		return touch(path)
	case "direct", "discard":
		return direct(path, shape, name == "direct")
	}
	return fmt.Errorf("there is no job %q", job)
}

func field(file, key string) int64 {
	data, _ := os.ReadFile("/proc/self/" + file)
	_, rest, _ := strings.Cut(string(data), key)
	var n int64
	if _, err := fmt.Sscan(rest, &n); err != nil {
		log.Fatalf("/proc/self/%s lacks %s", file, key)
	}
	return n
}

// parallel shares n jobs among some goroutines.
func parallel(n, workers int, job func(i int) error) error {
	var next atomic.Int64
	var wg sync.WaitGroup
	errs := make([]error, workers)
	for w := range errs {
		wg.Go(func() {
			for i := int(next.Add(1)) - 1; i < n && errs[w] == nil; i = int(next.Add(1)) - 1 {
				errs[w] = job(i)
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// hugePages returns n bytes of fresh memory.
func hugePages(n int) ([]byte, error) {
	data, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err == nil {
		_ = unix.Madvise(data, unix.MADV_HUGEPAGE) // the kernel may have none
	}
	return data, err
}

// bare reads the whole file into huge pages, and parses nothing.
func bare(path string) error {
	const piece = 16 << 20
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	info, err := f.Stat()
	if err != nil {
		return err
	}
	size := int(info.Size())
	data, err := hugePages((size/piece + 1) * piece)
	if err != nil {
		return err
	}
	return parallel((size+piece-1)/piece, runtime.GOMAXPROCS(0), func(i int) error {
		_, err := f.ReadAt(data[i*piece:min((i+1)*piece, size)], int64(i*piece))
		return err
	})
}

func open(path string) error {
	f, err := tensorfile.Open(path)
	if err != nil {
		return err
	}
	return f.Close()
}

func load(path string) error {
	f, h, err := prepare(path)
	if err == nil {
		kept, err = f.Load(context.Background(), h)
	}
	return err
}

func prepare(path string) (*tensorfile.File, *berth.Handle, error) {
	f, err := tensorfile.Open(path)
	if err != nil {
		return nil, nil, err
	}
	h, err := berth.Default().Handle(berth.CPU())
	return f, h, err
}

// mapAndTouch adds up every tensor as 64-bit integers, as the peer does.
func mapAndTouch(path string) error {
	f, h, err := prepare(path)
	if err != nil {
		return err
	}
	if kept, err = f.Map(context.Background(), h); err != nil {
		return err
	}
	entries := f.Entries()
	return parallel(len(entries), runtime.GOMAXPROCS(0), func(i int) error {
		return berth.Access(kept[entries[i].Name], func(values []float32) error {
			words := unsafe.Slice((*int64)(unsafe.Pointer(&values[0])), len(values)/2)
			var a, b, c, d int64
			for ; len(words) >= 4; words = words[4:] {
				a, b, c, d = a+words[0], b+words[1], c+words[2], d+words[3]
			}
			for _, w := range words {
				a += w
			}
			checksum.Add(a + b + c + d)
			return nil
		})
	})
}
