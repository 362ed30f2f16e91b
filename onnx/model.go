package onnx

import (
	"errors"
	"maps"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/ort"
)

// A Model is loaded on one device. It is safe for concurrent use. Make one with [Load];
// a nil or zero Model counts as closed.
//
// [berth.Free] closes a Model and [berth.SizeOf] measures it. One that is dropped without
// Close is closed after a garbage collection, and is logged and counted as a leak.
type Model struct {
	// Nothing in the session leads back to the Model, so the collector can tell when the
	// program has dropped it.
	session *session
}

// A session is all that a Model holds.
type session struct {
	name    string // the file's, safe to print
	manager *berth.Manager
	handle  *berth.Handle
	onGPU   bool
	cached  bool // a model cache owns it, and evicts it when room is short
	gate    *gate
	runtime *ort.Session
	signature

	heap     *heap        // on the model's device
	hostHeap *heap        // the same, unless that is a GPU
	scope    *berth.Scope // has the reservation while the model loads, and then its charge
	tables   []table
	size     int64 // what the model holds on its device between runs

	plans plans
	// misdeclared is set once an output has had another shape than the model declares.
	misdeclared atomic.Bool

	mu       sync.Mutex
	closed   bool
	idleRuns []*run
	running  sync.WaitGroup // added to under mu, while not closed
	closing  sync.Once
}

func newModel(s *session) *Model {
	m := &Model{s}
	runtime.AddCleanup(m, (*session).reclaim, s)
	return m
}

// sessionOrZero lets a nil Model describe itself as a closed one without a device or ports.
func (m *Model) sessionOrZero() *session {
	if m == nil || m.session == nil {
		return &session{closed: true}
	}
	return m.session
}

// Device returns the device that the model runs on.
func (m *Model) Device() berth.Device { return m.sessionOrZero().handle.Device() }

// Inputs describes the tensors that [Model.Run] needs, in the model's order.
func (m *Model) Inputs() []Port {
	s := m.sessionOrZero()
	return describe(s.inputs[:s.required])
}

// OptionalInputs describes the inputs that have a default, which [Model.Run] takes too.
func (m *Model) OptionalInputs() []Port {
	s := m.sessionOrZero()
	return describe(s.inputs[s.required:])
}

// Outputs describes the tensors that [Model.Run] can return, in the model's order.
func (m *Model) Outputs() []Port { return describe(m.sessionOrZero().outputs) }

// Metadata is what a model's file says about it. Any of it may be empty.
type Metadata struct {
	Producer    string // the exporter, such as "pytorch"
	GraphName   string
	Domain      string
	Description string
	Version     int64
	Custom      map[string]string
}

// Metadata returns a copy of the model's metadata.
func (m *Model) Metadata() Metadata {
	s := m.sessionOrZero()
	if s.runtime == nil {
		return Metadata{}
	}
	metadata := Metadata(s.runtime.Metadata)
	metadata.Custom = maps.Clone(metadata.Custom)
	return metadata
}

// MemoryHeld returns what the model holds on its device between runs, and 0 once it is
// closed. With Close, it makes a Model a [berth.Holder].
func (m *Model) MemoryHeld() berth.Size {
	s := m.sessionOrZero()
	if s.isClosed() {
		return 0
	}
	return berth.Size(s.size)
}

// Close waits for the runs that have been asked for, and frees the model's memory.
// Outputs stay valid. Later runs give [berth.ErrClosed], and closing again does nothing.
func (m *Model) Close() error {
	if m == nil || m.session == nil {
		return nil
	}
	defer runtime.KeepAlive(m)
	return m.session.close()
}

func (s *session) isClosed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.closed
}

// reclaim closes the session of a dropped Model.
func (s *session) reclaim() {
	if s.isClosed() {
		return
	}
	s.handle.ReportLeak("the onnx.Model of "+s.name+" was dropped without Close", berth.Size(s.size))
	if err := s.close(); err != nil {
		s.manager.Logger().Warn("onnx: cannot reclaim a leaked model", "model", s.name, "error", err)
	}
}

// close also serves a session that has loaded only in part.
func (s *session) close() (err error) {
	s.closing.Do(func() {
		s.mu.Lock()
		s.closed = true
		s.mu.Unlock()
		s.running.Wait()

		for _, r := range s.idleRuns {
			r.call.Close()
		}
		s.idleRuns = nil
		if s.runtime != nil {
			s.runtime.Close()
		}
		err = s.heap.freeIdle()
		for _, t := range s.tables {
			t.free()
		}
		s.tables = nil
		err = errors.Join(err, s.scope.Close())
		s.gate.addWeights(-s.size, s.cached)
		s.gate.drop()
	})
	return err
}
