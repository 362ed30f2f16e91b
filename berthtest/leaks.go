package berthtest

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/system/callsite"
	"github.com/berth/berth/internal/text"
)

// A leaked tensor is either still live when the test ends, or the collector has
// reclaimed it and all that is left is the Manager's log record. Both are reported
// alike, so the result does not depend on when the collector ran.

// finish closes the Manager and reports what the test left behind.
func (m *Machine) finish() {
	m.tb.Helper()
	for _, gpu := range m.gpus {
		gpu.FailAfter(0, nil)
	}
	counted := m.countedLeaks()
	m.log.mu.Lock()
	leaked := append(m.log.reclaimed, m.manager.Live()...)
	unlogged := counted - m.log.leaks
	m.log.over = true
	m.log.mu.Unlock()

	for _, line := range describe(leaked) {
		m.tb.Errorf("berth: %s", line)
	}
	if unlogged > 0 {
		m.tb.Errorf("berth: %s leaked and reclaimed; the Logger that the test set was told where",
			text.Count(unlogged, "tensor"))
	}
	if err := m.manager.Close(); err != nil {
		m.tb.Errorf("%v", err)
		return
	}
	for i, gpu := range m.gpus {
		if used := gpu.Usage(); used.Contexts > 0 {
			m.tb.Errorf("berth: cuda:%d is still open, with %v allocated; "+
				"close each Manager made from Machine.Config, and release each Buffer",
				i, berth.Size(used.Bytes))
		}
	}
}

func (m *Machine) countedLeaks() (n int64) {
	devices := []berth.Device{berth.CPU()}
	for i := range m.gpus {
		devices = append(devices, berth.CUDA(i))
	}
	for _, d := range devices {
		if h, err := m.manager.Handle(d); err == nil { // the test may have closed the Manager
			n += h.Stats().Leaks
		}
	}
	return n
}

// describe returns one line for each line of code that leaked, in order of first leak.
func describe(leaked []berth.TensorInfo) (lines []string) {
	var sites []string
	bySite := map[string][]berth.TensorInfo{}
	for _, t := range leaked {
		site := "made at " + callsite.Line(t.Stack)
		if len(t.Stack) == 0 {
			site = "made while Config.RecordStacks was off"
		}
		if bySite[site] == nil {
			sites = append(sites, site)
		}
		bySite[site] = append(bySite[site], t)
	}
	for _, site := range sites {
		tensors := bySite[site]
		var total berth.Size
		for _, t := range tensors {
			total += t.Bytes
		}
		what := tensors[0].DType.String() + text.Shape(tensors[0].Shape)
		if name := tensors[0].Name; name != "" {
			what = fmt.Sprintf("%q %s", name, what)
		}
		if len(tensors) > 1 {
			what += fmt.Sprintf(" and %d more", len(tensors)-1)
		}
		lines = append(lines, fmt.Sprintf("%s leaked: %s, %v, %s", text.Count(len(tensors), "tensor"), what, total, site))
	}
	return lines
}

// A testLog passes a Manager's records to the test, and keeps those about leaks.
type testLog struct {
	tb testing.TB

	mu        sync.Mutex
	over      bool // the test has ended, and logging to it would panic
	leaks     int64
	reclaimed []berth.TensorInfo
}

func (l *testLog) handler() slog.Handler {
	return leakHandler{slog.NewTextHandler(l, &slog.HandlerOptions{
		ReplaceAttr: func(groups []string, a slog.Attr) slog.Attr {
			if len(groups) == 0 && a.Key == slog.TimeKey {
				return slog.Attr{}
			}
			return a
		},
	}), l}
}

func (l *testLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.over {
		l.tb.Logf("%s", strings.TrimSuffix(string(line), "\n"))
	}
	return len(line), nil
}

type leakHandler struct {
	slog.Handler
	log *testLog
}

func (h leakHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return leakHandler{h.Handler.WithAttrs(attrs), h.log}
}

func (h leakHandler) Handle(ctx context.Context, r slog.Record) error {
	if !strings.HasPrefix(r.Message, "berth: leak: ") {
		return h.Handler.Handle(ctx, r)
	}
	h.log.mu.Lock()
	defer h.log.mu.Unlock()
	h.log.leaks++
	for a := range r.Attrs {
		// The memory of a dropped Buffer stays live, and is reported as that.
		if info, ok := a.Value.Any().(berth.TensorInfo); ok && !strings.Contains(r.Message, "Buffer") {
			h.log.reclaimed = append(h.log.reclaimed, info)
		}
	}
	return nil
}
