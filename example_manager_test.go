package berth_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
)

// machineWith stands in for berth.Default, so that the examples print the same on
// every machine. Tests get virtual GPUs like these from package berthtest.
func machineWith(gpus ...berth.Size) *berth.Manager {
	var devices []driver.Device
	for i, size := range gpus {
		devices = append(devices, virtual.New(i, int64(size)))
	}
	c := berth.DefaultConfig()
	c.Platform, c.LedgerDir, c.Logger, c.Retries = platform.Of(devices...), "", slog.New(slog.DiscardHandler), 0
	return must(berth.New(c))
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

// printKeys returns a logger that prints only the given keys.
func printKeys(keys ...string) *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if slices.Contains(keys, a.Key) {
				return a
			}
			return slog.Attr{}
		},
	}))
}

func ExampleNew() {
	c := berth.DefaultConfig()
	c.Devices = []berth.Device{berth.CPU()} // leave the GPUs alone
	c.LedgerDir = ""
	m, err := berth.New(c)
	if err != nil {
		log.Fatal(err)
	}
	defer m.Close() // frees whatever is left

	fmt.Println(m.Devices(), m.Config().Headroom, m.Config().Retries, m.Config().RetryWait)
	// Output: [cpu] 0.1 10 100ms
}

func ExampleManager_SetConfig() {
	m := machineWith(8*berth.GiB, 8*berth.GiB)
	defer m.Close()

	c := m.Config()
	c.Devices = []berth.Device{berth.CUDA(1)}
	c.Headroom, c.Retries, c.RetryWait = 0.25, 3, time.Second
	check(m.SetConfig(c))
	fmt.Println(must(must(m.Handle(berth.CUDA(1))).Memory()).Available)

	c.Headroom = 25
	fmt.Println(m.SetConfig(c) != nil, m.Config().Headroom)
	// Output:
	// 6.0 GiB
	// true 0.25
}

func ExampleManager_Devices() {
	m := machineWith(8*berth.GiB, 8*berth.GiB)
	defer m.Close()

	fmt.Println(m.Devices())
	// Output: [cuda:0 cuda:1 cpu]
}

func ExampleManager_Select() {
	withGPU, without := machineWith(8*berth.GiB), machineWith()
	defer withGPU.Close()
	defer without.Close()

	fmt.Println(withGPU.Select(), without.Select(berth.SkipMPS))
	// Output: cuda:0 cpu
}

func ExampleManager_Ensure() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()

	for _, name := range []string{"", "CUDA", "cpu", "cuda:3"} { // from a flag, say
		d, err := m.Ensure(name, berth.AllowAuto)
		if errors.Is(err, berth.ErrUnavailable) {
			fmt.Printf("%q is not here\n", name)
			continue
		}
		fmt.Printf("%q is %v\n", name, d)
	}
	// Output:
	// "" is cuda:0
	// "CUDA" is cuda:0
	// "cpu" is cpu
	// "cuda:3" is not here
}

func ExampleManager_Available() {
	m := machineWith()
	defer m.Close()

	if !m.Available(berth.KindCUDA) {
		why := m.Probe(berth.KindCUDA)
		fmt.Println("no CUDA:", errors.Is(why, berth.ErrUnavailable))
	}
	// Output: no CUDA: true
}

func ExampleManager_Current() {
	m := machineWith(8*berth.GiB, 24*berth.GiB)
	defer m.Close()

	check(m.SetCurrent(berth.CUDA(1)))
	d := m.Current()
	h := must(m.Handle(d))
	fmt.Println(d.Kind(), d.Index(), must(h.Memory()).Total)
	// Output: cuda 1 24.0 GiB
}

func ExampleManager_CollectiveBackend() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()

	fmt.Println(m.CollectiveBackend())
	// Output: nccl <nil>
}

func ExampleManager_Log() {
	m := machineWith()
	defer m.Close()

	c := m.Config()
	c.Logger, c.LogLevel = printKeys("level", "msg", "epoch"), slog.LevelInfo
	check(m.SetConfig(c))
	m.Log("starting", "epoch", 1)
	m.Logger().Log(context.Background(), slog.LevelError+4, "critical")
	// Output:
	// level=INFO msg=starting epoch=1
	// level=ERROR+4 msg=critical
}

func ExampleManager_LogMemory() {
	m := machineWith(8 * berth.GiB)
	defer m.Close()
	c := m.Config()
	c.Logger = printKeys("level", "label", "device", "live")
	check(m.SetConfig(c))

	x := must(must(m.Handle(berth.CUDA(0))).Empty(berth.Float32, 1024, 1024))
	m.LogMemory("after loading", berth.CUDA(0))
	check(x.Free())
	// Output: level=INFO label="after loading" device=cuda:0 live="4.0 MiB"
}

func ExampleManager_FindDevice() {
	m := machineWith(8*berth.MiB, 24*berth.MiB)
	defer m.Close()
	ctx := context.Background()

	fmt.Println(m.FindDevice(ctx, berth.Request{Bytes: 10 * berth.MiB, Disperse: true}))
	fmt.Println(m.FindDevice(ctx, berth.Request{Bytes: 30 * berth.MiB}))
	_, err := m.FindDevice(ctx, berth.Request{Bytes: 30 * berth.MiB, RequireGPU: true})
	fmt.Println(errors.Is(err, berth.ErrOutOfMemory))
	// Output:
	// cuda:1 <nil>
	// cpu <nil>
	// true
}

func ExampleManager_Place() {
	m := machineWith(8*berth.GiB, 24*berth.GiB)
	defer m.Close()
	s := berth.NewScope(must(m.Handle(berth.CPU())))
	defer s.Close()

	model := struct{ Weight, Bias *berth.Tensor }{
		must(berth.Zeros(s, berth.Float32, 256, 256)),
		must(berth.Zeros(s, berth.Float32, 256)),
	}
	// Bytes leaves room for the activations to come.
	d := must(m.Place(context.Background(), model, berth.Request{Bytes: 12 * berth.GiB}))
	fmt.Println(d, model.Weight.Device(), model.Bias.Device())
	// Output: cuda:1 cuda:1 cuda:1
}

func ExampleManager_Send() {
	m := machineWith(8*berth.GiB, 8*berth.GiB)
	defer m.Close()
	ctx := context.Background()

	weights := must(berth.Zeros(must(m.Handle(berth.CUDA(1))), berth.Float32, 512, 512))
	input := must(berth.Zeros(must(m.Handle(berth.CUDA(0))), berth.Float32, 512))
	operands := []*berth.Tensor{weights, input}

	fmt.Println(m.Send(ctx, operands, berth.Request{})) // to where most bytes are
	fmt.Println(m.Send(ctx, input, berth.Request{Device: berth.CPU()}))
	input.Pin()
	fmt.Println(m.Send(ctx, operands, berth.Request{})) // to the pinned tensor
	check(berth.Free(operands))
	// Output:
	// cuda:1 <nil>
	// cpu <nil>
	// cpu <nil>
}

func ExampleConfig_spill() {
	m := machineWith(64 * berth.MiB)
	defer m.Close()
	c := m.Config()
	c.Spill = true
	check(m.SetConfig(c))
	h := must(m.Handle(berth.CUDA(0)))
	s := berth.NewScope(h)
	defer s.Close()

	first := must(berth.Zeros(s, berth.Uint8, int(40*berth.MiB)))
	must(berth.Zeros(s, berth.Uint8, int(32*berth.MiB))) // pushes the first out
	fmt.Println(first.Device(), h.Stats().Spilled)

	b := must(first.Borrow()) // brings it back
	fmt.Println(b.Device(), h.Stats().Spilled)
	check(b.Release())
	// Output:
	// cuda:0 40.0 MiB
	// cuda:0 32.0 MiB
}

// A server waits its turn for memory, and then allocates where it was given some.
func ExampleManager_Acquire() {
	dir, err := os.MkdirTemp("", "ledger")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	config := berth.DefaultConfig()
	config.LedgerDir = dir // a real program keeps the default, which the machine shares
	m, err := berth.New(config)
	if err != nil {
		log.Fatal(err)
	}
	defer m.Close()

	// Without Among, the lease would be on a GPU if there is one.
	lease, err := m.Acquire(context.Background(), berth.LeaseRequest{Bytes: 16 * berth.MiB, Among: []berth.Device{berth.CPU()}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(lease.PerDevice(), "on", lease.Devices())
	if err := lease.Release(); err != nil {
		log.Fatal(err)
	}
	// Output: 16.0 MiB on [cpu]
}
