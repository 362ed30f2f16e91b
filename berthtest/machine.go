// Package berthtest gives a test virtual GPUs, a busy neighbour and failing drivers,
// and fails it if it leaks a tensor:
//
//	func TestSum(t *testing.T) {
//		m := berthtest.New(t, 8*berth.GiB, 24*berth.GiB).Manager()
//		h, err := m.Handle(berth.CUDA(1))
//		...
//	}
//
//	--- FAIL: TestSum
//	    berth: 1 tensor leaked: float64[4096,768], 24.0 MiB, made at sum_test.go:14
//
// A virtual GPU holds real bytes, but only those that were written, so a large one is
// cheap. It runs no kernels, and as on a real card the host cannot address its memory.
package berthtest

import (
	"log/slog"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/text"
)

// A Machine is the real host, some virtual GPUs and a ledger, for one test alone. It
// is safe for concurrent use, and so are tests that each have their own.
type Machine struct {
	tb      testing.TB
	gpus    []*virtual.Device
	config  berth.Config
	manager *berth.Manager
	log     *testLog
}

// New returns a machine with one GPU of each size, from cuda:0 on. With no sizes it
// has no GPU, whatever the real machine has.
//
// When the test ends, after the clean-ups registered later than New, the machine's
// Manager is closed. The test fails if a tensor is still live or was dropped without
// being freed, if a borrow is still out, or if another Manager still has a GPU open.
func New(tb testing.TB, gpus ...berth.Size) *Machine {
	tb.Helper()
	m := &Machine{tb: tb, config: berth.DefaultConfig(), log: &testLog{tb: tb}}
	var devices []driver.Device
	for i, size := range gpus {
		if size <= 0 {
			tb.Fatalf("berthtest: cuda:%d has %d bytes; give each GPU a size such as 8*berth.GiB", i, size)
		}
		m.gpus = append(m.gpus, virtual.New(i, int64(size)))
		devices = append(devices, m.gpus[i])
	}
	m.config.Platform = platform.Of(devices...)
	m.config.LedgerDir = tb.TempDir()
	m.config.Logger = slog.New(m.log.handler())
	m.config.RecordStacks = true
	var err error
	if m.manager, err = berth.New(m.config); err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		tb.Helper()
		m.finish()
	})
	return m
}

// Manager returns the machine's Manager, which was made from [Machine.Config].
func (m *Machine) Manager() *berth.Manager { return m.manager }

// Config returns [berth.DefaultConfig] for this machine, with stacks recorded and the
// log going to the test's. Another Manager made from it shares the GPUs and the ledger,
// as another process would; the test must close it.
func (m *Machine) Config() berth.Config { return m.config }

// Occupy takes memory on a GPU, as a job outside the ledger would, until release is
// first called. If that is more than is free, the GPU is simply full.
func (m *Machine) Occupy(d berth.Device, size berth.Size) (release func()) {
	m.tb.Helper()
	if size < 0 {
		m.tb.Fatalf("berthtest: cannot occupy %d bytes; to give memory back, call what Occupy returned", size)
	}
	return m.gpu(d).Occupy(int64(size))
}

// FailAfter lets that many calls to a GPU's driver succeed, and makes the next one fail
// with an error that wraps err. Calls after it succeed again. It replaces an earlier
// FailAfter for the GPU, and a nil err cancels one.
//
// Opening, allocating, copying and waiting are calls; asking for free memory is not. An
// allocation served from the cache makes none, so empty the cache first to fail one.
func (m *Machine) FailAfter(d berth.Device, calls int, err error) {
	m.tb.Helper()
	if calls < 0 {
		m.tb.Fatalf("berthtest: cannot fail after %d calls; 0 fails the next one", calls)
	}
	m.gpu(d).FailAfter(calls, err)
}

func (m *Machine) gpu(d berth.Device) *virtual.Device {
	m.tb.Helper()
	if d.Kind() != berth.KindCUDA || d.Index() < 0 || d.Index() >= len(m.gpus) {
		m.tb.Fatalf("berthtest: %q is not a virtual GPU; New was given %s", d, text.Count(len(m.gpus), "size"))
	}
	return m.gpus[d.Index()]
}
