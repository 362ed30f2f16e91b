package berth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/ledger"
)

// The Manager's other methods are in manager_devices.go (which devices there are, and which
// is best), place.go (moving tensors) and lease.go.

// A Manager owns one pool of memory for each device, and places tensors among them.
// Make one with [New] or [Default]. It loads no GPU driver until a GPU is asked about,
// and opens no device until memory is needed there. A nil or zero Manager counts as closed.
type Manager struct {
	id          int64
	platform    *Platform
	account     *ledger.Account // nil without a ledger
	settings    atomic.Pointer[settings]
	current     atomic.Pointer[Handle] // nil until SetCurrent
	selected    atomic.Pointer[Device] // what Select gave when Current first needed it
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
		return nil, errors.New("berth: Platform is the zero value; " +
			"leave it nil for the real machine, or start from berthtest's Machine.Config")
	}
	c = c.withDefaults()
	m := &Manager{
		id:       managers.Add(1),
		platform: cmp.Or(c.Platform, platform.Real()),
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

// openAccount returns nil for no ledger. It touches nothing yet.
func (m *Manager) openAccount(dir string) *ledger.Account {
	if dir == "" {
		return nil
	}
	warn := func(message string) { m.Logger().Warn("berth: " + message) }
	return ledger.New(dir, warn).NewAccount(programName(), os.Getenv(ledger.EnvLease))
}

func programName() string {
	if len(os.Args) == 0 {
		return "" // as in a library loaded by another program
	}
	return filepath.Base(os.Args[0])
}

// settingsNow is settings.Load for a Manager that may not be valid.
func (m *Manager) settingsNow() *settings {
	if !m.valid() {
		return &noSettings
	}
	return m.settings.Load()
}

// Config returns a copy of the current settings.
func (m *Manager) Config() Config {
	c := m.settingsNow().Config
	c.Devices = slices.Clone(c.Devices)
	return c
}

// SetConfig replaces the settings. Calls in progress may finish under the old ones. A
// bad value is an error and changes nothing. In a Config that you write out, a zero
// LedgerDir or Platform means the Manager's own.
func (m *Manager) SetConfig(c Config) error {
	if !m.valid() {
		return errNoManager
	}
	old := m.settings.Load()
	if !c.hasDefaults {
		ledgerDir := cmp.Or(c.LedgerDir, old.LedgerDir)
		c = c.withDefaults()
		c.LedgerDir = ledgerDir
		c.Platform = cmp.Or(c.Platform, old.Platform)
	}
	if c.LedgerDir != old.LedgerDir || c.Platform != old.Platform {
		return errors.New("berth: LedgerDir and Platform are fixed by New; start from Manager.Config, or make another Manager")
	}
	return m.configure(c)
}

func (m *Manager) configure(c Config) error {
	if err := c.check(); err != nil {
		return err
	}
	c.Devices = slices.Clone(c.Devices)
	s := &settings{Config: c}
	for _, d := range c.Devices {
		h, err := m.Handle(d)
		switch {
		case err != nil:
			return err
		case slices.Contains(s.gpus, h):
			return fmt.Errorf("berth: Devices lists %s twice; list each device once", h.device)
		case !h.isHost():
			s.gpus = append(s.gpus, h)
		}
	}
	old := m.settings.Swap(s)
	if old != nil && !reflect.DeepEqual(old.Devices, s.Devices) { // nil and empty differ
		m.selected.Store(nil)
	}
	return nil
}

// NewScope returns a scope on the named device, for the caller to close. The name is as
// for [Manager.Ensure]; "auto" and "" take the best device, as [Manager.Select] does.
func (m *Manager) NewScope(device string) (*Scope, error) {
	d, err := m.Ensure(device, AllowAuto)
	if err != nil {
		return nil, err
	}
	h, err := m.Handle(d)
	if err != nil {
		return nil, err
	}
	return NewScope(h), nil
}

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
	devices, err := m.find(d.kind)
	if err != nil {
		return nil, err
	}
	if d.isBare() {
		d = cmp.Or(m.preferred(d.kind), nameOf(devices[0]))
	}
	dev, err := platform.Find(m.platform, driver.Kind(d.kind), d.index)
	if err != nil {
		return nil, errorf(ErrUnavailable, "%w", err)
	}
	h := m.handleOf(dev)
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
		h.closed.Store(m.closed)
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

// Live describes the memory that tensors and borrows hold now: one entry for each
// storage or charge, under the tensor that made it, oldest first. A view adds no entry.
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

// storages returns every storage of the Manager, oldest first.
func (m *Manager) storages() []*storage {
	m.rehoming.Lock()
	defer m.rehoming.Unlock()
	var all []*storage
	for _, h := range m.allHandles() {
		h.mu.Lock()
		for _, l := range []*storageList{&h.present, &h.spilled} {
			for st := l.head; st != nil; st = st.next {
				all = append(all, st)
			}
		}
		h.mu.Unlock()
	}
	return sortStorages(all)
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
		isBorrowed, err := st.revoke()
		errs = append(errs, err)
		if isBorrowed {
			borrowed = append(borrowed, st)
		}
	}
	for _, h := range handles {
		errs = append(errs, h.removeUser())
	}
	if m.account != nil {
		m.account.Close()
	}
	if len(borrowed) > 0 {
		errs = append(errs, errorf(ErrBorrowed,
			"the Manager is closed, but memory is still borrowed from %d of its tensors, the oldest being %s; "+
				"it returns at Buffer.Release, so release borrows and close models first",
			len(borrowed), borrowed[0].first.describe()))
	}
	return errors.Join(errs...)
}

// Logger returns the configured logger, with the Manager's id on each record under the
// key "manager".
func (m *Manager) Logger() *slog.Logger {
	if !m.valid() {
		return slog.Default()
	}
	return m.settings.Load().logger().With("manager", m.id)
}

// Log writes a record at [Config.LogLevel], with arguments as for [slog.Logger.Log].
func (m *Manager) Log(msg string, args ...any) {
	if s := m.settingsNow(); s.logsDecisions() {
		m.Logger().Log(context.Background(), s.LogLevel, msg, args...)
	}
}

// LogMemory writes the memory figures of each device at the info level, under a label.
// With no device it takes the current one and every other on which the Manager has had memory.
func (m *Manager) LogMemory(label string, on ...Device) {
	if len(on) == 0 {
		on = m.devicesInUse()
	}
	for _, d := range on {
		var mem Memory
		h, err := m.Handle(d)
		if err == nil {
			mem, err = h.Memory()
		}
		if err != nil {
			m.Logger().Warn("berth: memory is unknown", "label", label, "device", d, "error", err)
			continue
		}
		stats := h.Stats()
		args := []any{"label", label, "device", h.device, "live", stats.Live, "peak_live", stats.PeakLive,
			"reserved", stats.Reserved, "tensors", stats.Tensors, "free", mem.Free, "total", mem.Total}
		if h.info.Simulated {
			args = append(args, "simulated", true)
		}
		m.Logger().Info("berth: memory", args...)
	}
}

// devicesInUse returns the current device, and then those that have been opened.
func (m *Manager) devicesInUse() []Device {
	devices := []Device{m.Current()}
	if !m.valid() {
		return devices
	}
	for _, h := range m.allHandles() {
		if h.opened.Load() != nil && h.device != devices[0] {
			devices = append(devices, h.device)
		}
	}
	return devices
}

// recordStack returns the caller's stack with Config.RecordStacks, and otherwise nil.
func (m *Manager) recordStack() []uintptr {
	if !m.settings.Load().RecordStacks {
		return nil
	}
	pcs := make([]uintptr, 32)
	return slices.Clone(pcs[:runtime.Callers(4, pcs)])
}
