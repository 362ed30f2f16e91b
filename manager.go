package berth

import (
	"cmp"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/queue/ledger"
)

// A Manager owns one pool of memory for each device, and places tensors among them.
// Make one with [New] or [Default]. It loads no GPU driver until a GPU is asked about,
// and opens no device until memory is needed there. A nil or zero Manager counts as closed.
type Manager struct {
	id          int64
	platform    *Platform
	account     *ledger.Account // nil without a ledger
	settings    atomic.Pointer[settings]
	current     atomic.Pointer[Handle] // nil until SetCurrent
	spillTarget atomic.Pointer[Handle] // the host, once anything has been spilled
	permanent   bool                   // it is the default Manager

	rehoming sync.RWMutex // read-locked while a storage changes lists; see adopt

	mu      sync.Mutex
	handles map[Device]*Handle
	closed  bool
}

var managers atomic.Int64

var errNoManager = errorf(ErrClosed, "the Manager is nil or was not made by New; use Default, or check the error of New")

// valid reports whether m was made by New.
func (m *Manager) valid() bool { return m != nil && m.platform != nil }

// New returns a Manager with the given settings, for the caller to close. A bad value
// is an error, and a listed device that is not there gives [ErrUnavailable].
func New(c Config) (*Manager, error) {
	if c.Platform != nil && reflect.ValueOf(*c.Platform).IsZero() {
		return nil, errors.New("berth: Platform is the zero value; leave it nil for the real machine, or start from berthtest's Machine.Config")
	}
	m := &Manager{
		id:       managers.Add(1),
		platform: cmp.Or(c.Platform, backends.Real()),
		handles:  map[Device]*Handle{},
	}
	m.account = m.openAccount(c.LedgerDir)
	if err := m.configure(c); err != nil {
		return nil, err
	}
	return m, nil
}

var defaultManager = sync.OnceValue(func() *Manager {
	m, err := New(DefaultConfig())
	if err != nil {
		panic(err) // DefaultConfig names no device, so nothing in it can be refused
	}
	m.permanent = true
	return m
})

// Default returns the process's shared Manager, which is made on first use from
// [DefaultConfig] and cannot be closed.
func Default() *Manager { return defaultManager() }

// Handle returns the handle of a device, the same one each time. The zero Device means
// the current one, and a bare "cuda" the current or else the first CUDA device. A
// device that is not there gives [ErrUnavailable] with the reason.
func (m *Manager) Handle(d Device) (*Handle, error) {
	if !m.valid() {
		return nil, errNoManager
	}
	if d.IsZero() {
		d = m.Current()
	}
	if d.kind == KindCUDA && !d.indexed {
		d = m.usualCUDA()
	}
	devices, err := m.find(d.kind)
	if err != nil {
		return nil, err
	}
	if d.kind == KindCPU {
		d.index = 0 // as in PyTorch, every index is the one host
	}
	if d.index < 0 || d.index >= len(devices) {
		return nil, missingIndex(d, devices)
	}
	h := m.handleOf(devices[d.index])
	if h.isClosed() {
		return nil, errManagerClosed
	}
	return h, nil
}

var errManagerClosed = errorf(ErrClosed, "the Manager is closed; make another with New")

func (m *Manager) handleOf(dev driver.Device) *Handle {
	d := nameOf(dev)
	m.mu.Lock()
	defer m.mu.Unlock()
	h := m.handles[d]
	if h == nil {
		h = newHandle(m, dev)
		h.closed = m.closed
		m.handles[d] = h
	}
	return h
}

func (m *Manager) host() (*Handle, error) { return m.Handle(CPU()) }

// allHandles returns the handles made so far, by device name.
func (m *Manager) allHandles() []*Handle {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.SortedFunc(maps.Values(m.handles), func(a, b *Handle) int { return compareDevices(a.device, b.device) })
}

func compareDevices(a, b Device) int {
	return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.index, b.index))
}

// Live describes the memory that tensors and borrows hold now: one entry for each
// storage, under the tensor that made it, oldest first. A view adds no entry.
func (m *Manager) Live() []TensorInfo {
	if !m.valid() {
		return nil
	}
	var infos []TensorInfo
	for _, st := range m.storages() {
		infos = append(infos, st.first.info())
	}
	return infos
}

// Close frees every tensor, ends the leases and closes the devices. Using such a
// tensor then gives an error that matches [ErrFreed] and [ErrClosed], and freeing it
// is harmless. Borrowed memory stays valid until its last borrow is released; Close
// then reports [ErrBorrowed], but is otherwise complete.
//
// A second Close does nothing. The default Manager refuses it.
func (m *Manager) Close() error {
	if !m.valid() {
		return nil
	}
	if m.permanent {
		return errors.New("berth: the default Manager cannot be closed; use Handle.EmptyCache, or make your own with New")
	}
	m.mu.Lock()
	again := m.closed
	m.closed = true
	m.mu.Unlock()
	if again {
		return nil
	}
	handles := m.allHandles()
	for _, h := range handles {
		h.refuseNewWork()
	}
	var errs []error
	var borrowed []*storage
	for _, st := range m.storages() {
		lent, err := st.revoke()
		if errs = append(errs, err); lent {
			borrowed = append(borrowed, st)
		}
	}
	for _, h := range handles {
		errs = append(errs, h.leave())
	}
	if m.account != nil {
		m.account.Close()
	}
	if len(borrowed) > 0 {
		errs = append(errs, errorf(ErrBorrowed, "the Manager is closed, but memory is still borrowed from %d of its tensors, the oldest being %s; it returns at Buffer.Release, so release borrows and close models first",
			len(borrowed), borrowed[0].first.describe()))
	}
	return errors.Join(errs...)
}
