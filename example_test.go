package berth_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"gonum.org/v1/gonum/mat"

	"github.com/berth/berth"
)

// One scope for each step of a loop keeps memory flat, on whichever device is best.
func Example() {
	m := berth.Default()
	h, err := m.Handle(m.Select())
	if err != nil {
		log.Fatal(err)
	}
	step := func(batch []float32) ([]float32, error) {
		s := berth.NewScope(h)
		defer s.Close()
		x, err := berth.FromSlice(s, batch, 2, 2)
		if err != nil {
			return nil, err
		}
		row, err := x.Rows(1, 2)
		if err != nil {
			return nil, err
		}
		return berth.Values[float32](row)
	}
	fmt.Println(step([]float32{1, 2, 3, 4}))
	fmt.Println(step([]float32{5, 6, 7, 8}))
	fmt.Println(h.Stats().Live)
	// Output:
	// [3 4] <nil>
	// [7 8] <nil>
	// 0 B
}

func ExampleParseDevice() {
	for _, name := range []string{"cuda:1", " CUDA ", "cuda:256"} {
		d, err := berth.ParseDevice(name)
		fmt.Printf("%q %v %v\n", d, d.HasIndex(), err == nil)
	}
	// Output:
	// "cuda:1" true true
	// "cuda" false true
	// "" false false
}

func ExampleFromSlice() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	s := berth.NewScope(must(m.Handle(berth.CUDA(0))))
	defer s.Close() // frees the tensor and its views

	x := must(berth.FromSlice(s, []float32{1, 2, 3, 4, 5, 6}, 2, 3))
	last := must(must(x.Reshape(3, 2)).Rows(2, 3))
	fmt.Println(last, must(berth.Values[float32](last)))
	fmt.Printf("%x\n", must(berth.Values[uint32](must(last.Bitcast(berth.Uint32)))))
	// Output:
	// float32[1,2] on cuda:0 [5 6]
	// [40a00000 40c00000]
}

func ExampleTensor_BorrowOn() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	x := must(berth.Zeros(must(m.Handle(berth.CUDA(0))), berth.Float32, 1024))

	const stream berth.Stream = 0 // the default stream, or a CUstream of your own
	b := must(x.BorrowOn(stream))
	fmt.Println("launch a kernel on", b.NBytes(), "of", b.Device(), "at b.Addr()")
	check(b.Release()) // does not wait for the kernel
	check(x.Free())    // nor does this, but the memory is not reused until it ends
	// Output: launch a kernel on 4.0 KiB of cuda:0 at b.Addr()
}

func ExampleHandle_Stats() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))

	x := must(h.Empty(berth.BFloat16, 4096, 1024))
	check(h.Synchronize())
	fmt.Println(h.Stats().Live, h.Stats().PeakLive)
	check(x.Free())
	fmt.Println(h.Stats().Live, h.Stats().PeakLive)
	h.ResetPeaks()
	fmt.Println(h.Stats().Live, h.Stats().PeakLive)
	// Output:
	// 8.0 MiB 8.0 MiB
	// 0 B 8.0 MiB
	// 0 B 0 B
}

func ExampleHandle_Memory() {
	m := machineWith(10 * berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0))) // opens no context

	memory := must(h.Memory())
	fmt.Println(h.Info().Simulated, memory.Total, memory.Free, memory.Available)
	// Output: true 10.0 GiB 10.0 GiB 9.0 GiB
}

func ExampleHandle_SetLimit() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))

	check(h.SetLimit(berth.GiB))
	_, err := h.Empty(berth.Float32, 1<<29)
	if oom, ok := errors.AsType[*berth.OutOfMemoryError](err); ok {
		fmt.Println(oom.Device, "refused", oom.Requested, "under a limit of", oom.Limit)
	}
	// Output: cuda:0 refused 2.0 GiB under a limit of 1.0 GiB
}

func ExampleHandle_SetExpandableSegments() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))

	check(h.SetExpandableSegments(false))
	x := must(h.Empty(berth.Float32, 1024, 1024)) // lies in a plain driver allocation
	check(h.SetExpandableSegments(true))
	fmt.Println(h.Stats().Live)
	check(x.Free())
	// Output: 4.0 MiB
}

func ExampleHandle_EmptyCache() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))

	check(must(h.Empty(berth.Float32, 1024, 1024)).Free())
	fmt.Println("cached:", h.Stats().Reserved > 0)
	check(h.EmptyCache())
	fmt.Println("cached:", h.Stats().Reserved > 0)
	// Output:
	// cached: true
	// cached: false
}

func ExampleHandle_WithEmptyCache() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))

	err := h.WithEmptyCache(func(s *berth.Scope) error {
		_, err := s.Empty(berth.Float32, 1024, 1024)
		fmt.Println("inside:", h.Stats().Live)
		return err
	})
	fmt.Println("after:", h.Stats().Reserved, err)
	// Output:
	// inside: 4.0 MiB
	// after: 0 B <nil>
}

func ExampleFree() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))

	x := must(h.Empty(berth.Float32, 1024))
	batch := map[string]any{"pixels": must(h.Empty(berth.Uint8, 3, 224, 224)), "id": 17}
	check(berth.Free(x, batch, "anything else is ignored"))
	fmt.Println(h.Stats().Live, errors.Is(x.Free(), berth.ErrFreed))
	// Output: 0 B true
}

func ExampleCleanup() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))

	x, y := must(h.Empty(berth.Float32, 1024, 1024)), must(h.Empty(berth.Float16, 1024, 1024))
	report := must(berth.Cleanup(x, y))
	fmt.Println(len(report.Freed), report.Bytes, report.After[berth.CUDA(0)].Reserved)
	// Output: 2 6.0 MiB 0 B
}

func ExampleScope_Keep() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))

	forward := func(a berth.Allocator) (*berth.Tensor, error) {
		s := berth.NewScope(a)
		defer s.Close()
		must(s.Empty(berth.Float32, 4096, 1024)) // scratch
		logits := must(s.Empty(berth.Float32, 256, 1024))
		return logits, s.Keep(logits)
	}
	logits := must(forward(h))
	fmt.Println(h.Stats().Live)
	check(logits.Free())
	// Output: 1.0 MiB
}

func ExampleScope_Cleanup() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	s := berth.NewScope(must(m.Handle(berth.CUDA(0))))
	defer s.Close()

	type layer struct {
		W *berth.Tensor `berth:"w"`
	}
	check(s.Track("model", []layer{{must(s.Empty(berth.Float16, 4096, 4096))}}))
	check(s.Track("batch", map[string]*berth.Tensor{
		"images": must(s.Empty(berth.Float32, 64, 3, 224, 224)),
		"labels": must(s.Empty(berth.Int64, 64)),
	}))
	fmt.Print(must(s.Cleanup("model")))
	// Output:
	// NAME          DEVICE  DTYPE    SHAPE               SIZE
	// batch.images  cuda:0  float32  [64,3,224,224]  36.8 MiB
	// batch.labels  cuda:0  int64    [64]               512 B
	// freed 2 tensors, 36.8 MiB
	// still allocated on cuda:0: 1 tensor, 32.0 MiB
	// excluded: model
}

func ExampleManager_Live() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()

	x := must(must(m.Handle(berth.CUDA(0))).Empty(berth.BFloat16, 1024, 1024))
	x.SetName("kv-cache")
	for _, t := range m.Live() {
		fmt.Println(t.Name, t.Device, t.DType, t.Shape, t.Bytes)
	}
	check(x.Free())
	// Output: kv-cache cuda:0 bfloat16 [1024 1024] 2.0 MiB
}

func ExampleRetryBatch() {
	m := machineWith(berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))

	size, err := berth.RetryBatch(context.Background(), h, 256, func(s *berth.Scope, batch int) error {
		fmt.Println("trying", batch)
		_, err := s.Empty(berth.Float32, batch, 3, 1024, 1024)
		return err
	})
	fmt.Println(size, err)
	// Output:
	// trying 256
	// trying 128
	// trying 64
	// 64 <nil>
}

// gonum multiplies straight into a tensor's memory.
func ExampleAccess() {
	m := machineWith()
	defer m.Close()
	s := berth.NewScope(must(m.Handle(berth.CPU())))
	defer s.Close()

	a := mat.NewDense(2, 2, []float64{1, 2, 3, 4})
	product := must(s.Empty(berth.Float64, 2, 2))
	check(berth.Access(product, func(data []float64) error {
		mat.NewDense(2, 2, data).Mul(a, a) // data must not outlive this function
		return nil
	}))
	fmt.Println(berth.Values[float64](product))
	// Output: [7 10 15 22] <nil>
}

func ExampleTensors() {
	m := machineWith()
	defer m.Close()
	s := berth.NewScope(must(m.Handle(berth.CPU())))
	defer s.Close()

	type linear struct {
		Weight *berth.Tensor `berth:"weight"`
		Bias   *berth.Tensor `berth:"bias,optional"`
	}
	embed := must(s.Empty(berth.Float32, 1024, 256))
	model := struct {
		Embed  *berth.Tensor `berth:"embed"`
		Layers []linear      `berth:"layers"`
		Head   linear        `berth:"head"`
	}{embed, []linear{{Weight: must(s.Empty(berth.Float32, 1024, 512))}}, linear{Weight: embed}}

	for path, t := range berth.Tensors(model) {
		fmt.Println(path, t.Shape())
	}
	fmt.Println(berth.SizeOf(model))
	// Output:
	// embed [1024 256]
	// layers.0.weight [1024 512]
	// 3.0 MiB
}

func ExampleDeviceOf() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	s := berth.NewScope(must(m.Handle(berth.CUDA(0))))
	defer s.Close()

	model := map[string]any{"name": "tiny", "layers": []*berth.Tensor{must(s.Empty(berth.Float32, 8))}}
	fmt.Println(berth.DeviceOf(model))
	// Output: cuda:0 <nil>
}

func ExampleToArrays() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	s := berth.NewScope(must(m.Handle(berth.CUDA(0))))
	defer s.Close()

	output := map[string]any{
		"logits":    must(berth.FromSlice(s, []float32{1, 2, 3, 4}, 2, 2)),
		"token_ids": must(berth.FromSlice(s, []int64{7, 9}, 2)),
		"loss":      must(berth.FromSlice(s, []float32{0.25}, 1)),
		"step":      100,
	}
	type result struct {
		Logits   berth.Array
		TokenIDs []int64
		Loss     float32
		Step     int
	}
	r := must(berth.ToArrays[result](output))
	fmt.Println(r.Logits.DType, r.Logits.Shape, r.TokenIDs, r.Loss, r.Step)
	// Output: float32 [2 2] [7 9] 0.25 100
}

func ExampleFromArrays() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	s := berth.NewScope(must(m.Handle(berth.CUDA(0))))
	defer s.Close()

	type batch struct {
		Pixels, Labels *berth.Tensor
		Files          []string
	}
	b := must(berth.FromArrays[batch](s, map[string]any{
		"pixels": must(berth.ArrayOf(make([]uint8, 2*28*28), 2, 28, 28)),
		"labels": []int64{3, 5},
		"files":  []string{"3.png", "5.png"},
	}))
	fmt.Println(b.Pixels.Device(), b.Pixels.Shape(), b.Labels.DType(), b.Files)
	// Output: cuda:0 [2 28 28] int64 [3.png 5.png]
}

func ExampleArray_Convert() {
	exact := must(berth.ArrayOf([]float32{1, 3.14159, 1e5}))
	for _, narrow := range []berth.DType{berth.BFloat16, berth.Float16, berth.Float8E4M3FN} {
		wide := must(must(exact.Convert(narrow)).Convert(berth.Float32))
		fmt.Println(narrow, must(berth.Elements[float32](wide)))
	}
	// Output:
	// bfloat16 [1 3.140625 99840]
	// float16 [1 3.140625 +Inf]
	// float8_e4m3fn [1 3.25 NaN]
}

// A request waits for its room once, and cannot then run out halfway.
func ExampleHandle_Reserve() {
	m := machineWith(berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))
	check(h.SetLimit(64 * berth.MiB))

	var requests sync.WaitGroup
	for range 8 { // two fit at a time
		requests.Go(func() {
			s := must(h.Reserve(context.Background(), 32*berth.MiB))
			defer s.Close()
			must(berth.Zeros(s, berth.Float32, 4<<20))
			must(berth.Zeros(s, berth.Float32, 4<<20))
		})
	}
	requests.Wait()
	fmt.Println(h.Stats().OOMs, h.Stats().PeakLive <= 64*berth.MiB)
	// Output: 0 true
}

func ExampleScope_Charge() {
	m := machineWith(berth.GiB)
	defer m.Close()
	h := must(m.Handle(berth.CUDA(0)))
	check(h.SetLimit(512 * berth.MiB))

	s := must(h.Reserve(context.Background(), 400*berth.MiB)) // an estimate, before loading
	defer s.Close()
	must(s.Charge("model.gguf", 384*berth.MiB)) // what the other library says that it took
	s.Unreserve()
	fmt.Println(h.Stats().Live, "live,", must(h.Memory()).Available, "available")
	// Output: 384.0 MiB live, 128.0 MiB available
}

func ExampleScope_View() {
	m := machineWith()
	defer m.Close()
	model := must(m.NewScope("auto"))
	defer model.Close()
	table := must(berth.FromSlice(model, []float32{1, 2, 3, 4, 5, 6}, -1, 2))

	request := berth.NewScope(model)
	row := must(must(request.View(table)).Rows(1, 2))
	fmt.Println(must(berth.Values[float32](row)))
	check(request.Close())
	fmt.Println(model.Handle().Stats().Views, "views are left")
	// Output:
	// [3 4]
	// 0 views are left
}

// A decoder's cache has the shape [heads, tokens, width].
func ExampleTensor_SetSlice() {
	m := machineWith(berth.GiB)
	defer m.Close()
	s := must(m.NewScope("auto"))
	defer s.Close()

	cache := must(berth.Zeros(s, berth.Float16, 2, 8, 1))
	token := must(must(berth.FromSlice(s, []float32{0.5, 7}, 2, 1, 1)).Convert(s, berth.Float16))
	check(cache.SetSlice(1, 1, token))
	past := must(cache.Narrow(s, 1, 0, 2))
	longer := must(berth.Concat(s, 1, past, token))
	fmt.Println(longer, must(berth.Values[float32](longer)))
	// Output: float16[2,3,1] on cuda:0 [0 0.5 0.5 0 7 7]
}
