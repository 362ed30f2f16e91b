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
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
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

// A SelectOption changes how a device is chosen.
type SelectOption uint8

const (
	// AllowAuto lets [Manager.Ensure] choose a device when the name is empty.
	AllowAuto SelectOption = 1 << iota
	// SkipMPS rules Metal out of an automatic choice.
	SkipMPS
)

func (o SelectOption) in(opts []SelectOption) bool {
	return slices.ContainsFunc(opts, func(given SelectOption) bool { return given&o != 0 })
}

// find returns the devices of a kind, or why there are none.
func (m *Manager) find(k Kind) ([]driver.Device, error) {
	if k != KindCPU && k != KindCUDA && k != KindMPS {
		return nil, errorf(ErrUnavailable, "there is no back end for %q devices; use cpu, cuda or mps", k)
	}
	devices, err := backends.Devices(m.platform, driver.Kind(k))
	if err != nil {
		return nil, errorf(ErrUnavailable, "%s is unavailable: %w", k, err)
	}
	return devices, nil
}

func missingIndex(d Device, have []driver.Device) error {
	names := make([]string, len(have))
	for i, dev := range have {
		names[i] = nameOf(dev).String()
	}
	return errorf(ErrUnavailable, "there is no %s: this process sees %s; choose from %s",
		d, text.Count(len(have), string(d.kind)+" device"), strings.Join(names, ", "))
}

// gpus returns the GPUs that the Manager may choose, in order of preference.
func (m *Manager) gpus(s *settings) []*Handle {
	if s.Devices != nil {
		return s.gpus
	}
	var all []*Handle
	for _, k := range []driver.Kind{driver.MPS, driver.CUDA} {
		devices, _ := backends.Devices(m.platform, k) // Probe gives the reason for having none
		for _, dev := range devices {
			all = append(all, m.handleOf(dev))
		}
	}
	return all
}

// usualCUDA returns what a bare "cuda" means.
func (m *Manager) usualCUDA() Device {
	if h := m.current.Load(); h != nil && h.device.kind == KindCUDA {
		return h.device
	}
	if s := m.settings.Load(); s != nil {
		if d := firstOf(s.gpus, KindCUDA); !d.IsZero() {
			return d
		}
	}
	return CUDA(0)
}

func firstOf(handles []*Handle, k Kind) Device {
	for _, h := range handles {
		if h.device.kind == k {
			return h.device
		}
	}
	return Device{}
}

// Devices returns the GPUs that the Manager may choose, then the CPU.
func (m *Manager) Devices() []Device {
	var devices []Device
	for _, h := range m.gpus(m.settingsNow()) {
		devices = append(devices, h.device)
	}
	return append(devices, CPU())
}

// Available reports whether this process can use a device of kind k.
func (m *Manager) Available(k Kind) bool { return m.Probe(k) == nil }

// Probe returns nil if this process can use a device of kind k, and otherwise an
// [ErrUnavailable] that says why not.
func (m *Manager) Probe(k Kind) error {
	if !m.valid() {
		return errNoManager
	}
	_, err := m.find(k)
	return err
}

// Select returns the best of [Manager.Devices] by kind: Metal, then the first CUDA
// device, then the CPU. It does not look at free memory; [Manager.FindDevice] does.
func (m *Manager) Select(opts ...SelectOption) Device {
	gpus := m.gpus(m.settingsNow())
	if d := firstOf(gpus, KindMPS); !d.IsZero() && !SkipMPS.in(opts) {
		return d
	}
	if d := firstOf(gpus, KindCUDA); !d.IsZero() {
		return d
	}
	return CPU()
}

// Ensure parses a device name, checks that the device exists, and returns its
// canonical form. A blank name means [Manager.Select] with [AllowAuto], and is an
// error without it.
func (m *Manager) Ensure(name string, opts ...SelectOption) (Device, error) {
	if strings.TrimSpace(name) == "" {
		if !AllowAuto.in(opts) {
			return Device{}, errors.New("berth: no device is named; write cpu, mps, cuda or cuda:N, or pass AllowAuto")
		}
		return m.Select(opts...), nil
	}
	d, err := ParseDevice(name)
	if err != nil {
		return Device{}, err
	}
	h, err := m.Handle(d)
	if err != nil {
		return Device{}, err
	}
	return h.device, nil
}

// Current returns the device given to [Manager.SetCurrent], and until then
// [Manager.Select]. It belongs to the Manager, not to a thread or a goroutine.
func (m *Manager) Current() Device {
	if m.valid() {
		if h := m.current.Load(); h != nil {
			return h.device
		}
	}
	return m.Select()
}

// SetCurrent makes d, which must exist, the current device. The zero Device goes back
// to [Manager.Select].
func (m *Manager) SetCurrent(d Device) error {
	if d.IsZero() && m.valid() {
		m.current.Store(nil)
		return nil
	}
	h, err := m.Handle(d)
	if err == nil {
		m.current.Store(h)
	}
	return err
}

// CollectiveBackend returns "nccl" where the current device is CUDA, and otherwise
// [ErrUnavailable]. It does not load NCCL; "berth doctor" says whether that works.
func (m *Manager) CollectiveBackend() (string, error) {
	if d := m.Current(); d.kind != KindCUDA {
		return "", errorf(ErrUnavailable, "nccl needs a CUDA device, and the current one is %s; use gloo there, or SetCurrent", d)
	}
	return "nccl", nil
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
// With no device it takes the current one.
func (m *Manager) LogMemory(label string, on ...Device) {
	if len(on) == 0 {
		on = []Device{m.Current()}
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

// This file joins a Manager to the ledger, for the claims that never wait in line:
// placement and the growth of a pool.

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

// leasedFirst moves the devices on which the Manager has some of a lease left to the
// front, and keeps the order otherwise.
func (m *Manager) leasedFirst(gpus []*Handle) []*Handle {
	if m.account == nil {
		return gpus
	}
	var leased, rest []*Handle
	for _, h := range gpus {
		if m.account.Unused(h.shared) > 0 {
			leased = append(leased, h)
		} else {
			rest = append(rest, h)
		}
	}
	return append(leased, rest...)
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
// bad value is an error and changes nothing.
func (m *Manager) SetConfig(c Config) error {
	if !m.valid() {
		return errNoManager
	}
	if old := m.settings.Load(); c.LedgerDir != old.LedgerDir || c.Platform != old.Platform {
		return errors.New("berth: LedgerDir and Platform are fixed by New; start from Manager.Config, or make another Manager")
	}
	return m.configure(c)
}

func (m *Manager) configure(c Config) error {
	switch {
	case !(c.Headroom >= 0 && c.Headroom <= 1):
		return fmt.Errorf("berth: Headroom is %v; it is a fraction from 0 to 1, such as 0.1", c.Headroom)
	case c.Retries < 0:
		return fmt.Errorf("berth: Retries is %d; it cannot be negative", c.Retries)
	case c.RetryWait < 0:
		return fmt.Errorf("berth: RetryWait is %v; it cannot be negative", c.RetryWait)
	}
	c.Devices = slices.Clone(c.Devices)
	s := &settings{Config: c}
	for _, d := range c.Devices {
		if d.IsZero() {
			return errors.New("berth: Devices holds the zero Device; name each device, or leave the list nil for all")
		}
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
	m.settings.Store(s)
	return nil
}
