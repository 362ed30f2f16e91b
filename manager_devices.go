package berth

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/text"
)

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

// Devices returns the GPUs that the Manager may choose, then the CPU.
func (m *Manager) Devices() []Device {
	var devices []Device
	for _, h := range m.gpus(m.settingsNow()) {
		devices = append(devices, h.device)
	}
	return append(devices, CPU())
}

// gpus returns the GPUs that the Manager may choose, in order of preference.
func (m *Manager) gpus(s *settings) []*Handle {
	if s.Devices != nil {
		return s.gpus
	}
	var all []*Handle
	devices, _ := platform.GPUs(m.platform) // whyNoGPU gives the reason for having none
	for _, dev := range devices {
		all = append(all, m.handleOf(dev))
	}
	return all
}

// whyNoGPU returns why this process can use no GPU, or nil if it can. The error matches
// [driver.ErrAbsent] unless a driver is broken.
func (m *Manager) whyNoGPU() error {
	if _, err := platform.GPUs(m.platform); err != nil {
		return errorf(ErrUnavailable, "no GPU is available: %w", err)
	}
	return nil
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

// find returns at least one device of a kind, or why there is none.
func (m *Manager) find(k Kind) ([]driver.Device, error) {
	if k != KindCPU && !slices.Contains(platform.GPUKinds(), driver.Kind(k)) {
		return nil, errorf(ErrUnavailable, "there is no back end for %q devices; use cpu, cuda or mps", k)
	}
	devices, err := platform.Devices(m.platform, driver.Kind(k))
	if err != nil {
		return nil, errorf(ErrUnavailable, "%s is unavailable: %w", k, err)
	}
	return devices, nil
}

// Select returns the best of [Manager.Devices]: Metal, then a CUDA device, then the CPU.
// Among several GPUs it takes, in their order of preference:
//
//  1. one on which the Manager has tensors or a lease, unless it is full;
//  2. one of which three quarters are available;
//  3. the one with the most memory available.
//
// Other jobs' leases count as taken. To ask for a size, use [Manager.FindDevice].
func (m *Manager) Select(opts ...SelectOption) Device {
	s := m.settingsNow()
	gpus := m.gpus(s)
	for _, k := range platform.GPUKinds() {
		if Kind(k) == KindMPS && SkipMPS.in(opts) {
			continue
		}
		if candidates := ofKind(gpus, Kind(k)); len(candidates) > 0 {
			return selectAmong(s, candidates).device
		}
	}
	return CPU()
}

func ofKind(handles []*Handle, k Kind) []*Handle {
	return slices.DeleteFunc(slices.Clone(handles), func(h *Handle) bool { return h.device.kind != k })
}

func selectAmong(s *settings, gpus []*Handle) *Handle {
	if len(gpus) == 1 {
		return gpus[0]
	}
	var mostlyEmpty, roomiest *Handle
	most := int64(-1)
	for _, h := range gpus {
		r, err := h.deviceRoom(h.headroom(s))
		if err != nil {
			continue
		}
		isFull := r.available < r.total/20
		if h.hasUnusedLease() || (r.live > 0 && !isFull) {
			return h
		}
		if mostlyEmpty == nil && !isFull && r.unqueued >= (r.total-r.headroom)/4*3 {
			mostlyEmpty = h
		}
		if r.unqueued > most {
			roomiest, most = h, r.unqueued
		}
	}
	return cmp.Or(mostlyEmpty, roomiest, gpus[0])
}

// preferred returns the current device if it has kind k, or else the first of that kind in
// Config.Devices, or else the zero Device.
func (m *Manager) preferred(k Kind) Device {
	s := m.settings.Load()
	if s == nil {
		return Device{} // New is still checking them
	}
	if current := m.Current(); current.kind == k {
		return current
	}
	if listed := ofKind(s.gpus, k); len(listed) > 0 {
		return listed[0].device
	}
	return Device{}
}

// Ensure checks that a named device exists, and returns its canonical form. It takes what
// [ParseDevice] does, a GPU's number or UUID, and "auto" for [Manager.Select]. A blank name
// means "auto" with [AllowAuto], and is an error without it.
func (m *Manager) Ensure(name string, opts ...SelectOption) (Device, error) {
	isBlank := strings.TrimSpace(name) == ""
	switch {
	case isBlank && !AllowAuto.in(opts):
		return Device{}, errors.New("berth: no device is named; write cpu, mps, cuda or cuda:N, or pass AllowAuto")
	case isBlank || isAuto(name):
		return m.Select(opts...), nil
	case !m.valid():
		return Device{}, errNoManager
	}
	d, err := ParseDevice(name)
	if err != nil {
		// A name with a colon is in PyTorch's form, where the stricter reading holds.
		if _, formErr := platform.Parse(name); formErr != nil || strings.Contains(name, ":") {
			return Device{}, err
		}
		if d, err = m.pick(name); err != nil {
			return Device{}, err
		}
	}
	h, err := m.Handle(d)
	return h.Device(), err
}

// pick returns the one device that a number or a UUID names.
func (m *Manager) pick(name string) (Device, error) {
	devices, err := platform.Pick(m.platform, name)
	if err != nil {
		return Device{}, errorf(ErrUnavailable, "%w", err)
	}
	if len(devices) > 1 {
		return Device{}, fmt.Errorf("berth: %q names %s; write one of them", text.Truncate(name, 40), platform.NameList(devices))
	}
	return nameOf(devices[0]), nil
}

// Current returns the device given to [Manager.SetCurrent]. Until then it is what
// [Manager.Select] gave when Current was first called, so it does not change as GPUs fill.
// It belongs to the Manager, not to a thread or a goroutine.
func (m *Manager) Current() Device {
	if !m.valid() {
		return CPU()
	}
	if h := m.current.Load(); h != nil {
		return h.device
	}
	for {
		if d := m.selected.Load(); d != nil {
			return *d
		}
		m.selected.CompareAndSwap(nil, new(m.Select()))
	}
}

// SetCurrent makes d, which must exist, the current device. The zero Device has
// [Manager.Select] choose it again.
func (m *Manager) SetCurrent(d Device) error {
	if d.IsZero() && m.valid() {
		m.selected.Store(nil)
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
	d := m.Current()
	name := platform.Collective(driver.Kind(d.kind))
	if name == "" {
		return "", errorf(ErrUnavailable, "nccl needs a CUDA device, and the current one is %s; use gloo there, or SetCurrent", d)
	}
	return name, nil
}
