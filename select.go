package berth

import (
	"errors"
	"slices"
	"strings"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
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

// nameOf returns a device's canonical name.
func nameOf(dev driver.Device) Device {
	info := dev.Info()
	if info.Kind == driver.CUDA {
		return CUDA(info.Index)
	}
	return Device{kind: Kind(info.Kind)}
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
