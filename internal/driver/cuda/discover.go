package cuda

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda/nvml"
	"github.com/berth/berth/internal/driver/dl"
)

// A machine is what the two libraries said when they were first asked.
type machine struct {
	lib     library
	visible []*device // in CUDA's order
	reason  error     // why visible is empty

	nvml    *nvml.Library
	nvmlErr error
	cards   []*nvml.Device
	skipped []error // cards that did not answer NVML

	numbering numbering
}

var thisMachine = sync.OnceValue(func() *machine {
	m := &machine{numbering: numberingFrom(os.LookupEnv)}
	if runtime.GOOS != "linux" {
		m.reason = driver.Absent("berth supports CUDA only on Linux")
		m.nvmlErr = m.reason
		return m
	}
	if m.nvml, m.nvmlErr = nvml.Open(); m.nvmlErr == nil {
		m.cards, m.skipped = m.nvml.Devices()
	}
	m.visible, m.reason = m.enumerate()
	return m
})

// Devices returns the devices that CUDA shows this process, in its order, or the
// reason why there is none. It creates no context.
func Devices() ([]driver.Device, error) {
	m := thisMachine()
	var devices []driver.Device
	for _, d := range m.visible {
		devices = append(devices, d)
	}
	return devices, m.reason
}

// Cards returns every card and MIG slice that can compute, in NVML's order. Those
// that CUDA does not show this process have the index -1 and cannot be opened.
func Cards() ([]driver.Device, error) {
	m := thisMachine()
	var all []driver.Device
	for _, card := range m.cards {
		if i := slices.IndexFunc(m.visible, func(d *device) bool { return d.card == card }); i >= 0 {
			all = append(all, m.visible[i])
		} else if !card.MIG {
			all = append(all, m.newDevice(-1, card.Name, card.UUID, card))
		}
	}
	for _, d := range m.visible {
		if d.card == nil {
			all = append(all, d)
		}
	}
	return all, m.reason
}

func (m *machine) enumerate() (devices []*device, err error) {
	if m.lib, err = openLibrary(); err != nil {
		return nil, m.explainLoad(err)
	}
	var count int32
	if err = m.lib.call("cuInit", 0); err == nil {
		err = m.lib.call("cuDeviceGetCount", uintptr(unsafe.Pointer(&count)))
	}
	if err != nil || count == 0 {
		return nil, m.explainNone(err)
	}
	for i := range int(count) {
		d, err := m.describe(i)
		if err != nil {
			return nil, fmt.Errorf("the NVIDIA driver cannot describe cuda:%d: %w", i, err)
		}
		devices = append(devices, d)
	}
	return devices, nil
}

func (m *machine) explainLoad(err error) error {
	switch {
	case !dl.IsMissing(err):
		return fmt.Errorf("the NVIDIA driver does not load: %w", err)
	case len(m.cards) > 0:
		return errors.New("the machine has an NVIDIA card but no libcuda.so.1; install the driver's compute " +
			"libraries, or in a container add compute to NVIDIA_DRIVER_CAPABILITIES")
	}
	return driver.Absent("no NVIDIA driver is installed (libcuda.so.1 was not found)")
}

// explainNone gives the reason for an empty list, or for cuInit's error.
func (m *machine) explainNone(err error) error {
	list := m.numbering.list
	switch {
	case errors.Is(err, invalidDevice) && list != "":
		return driver.Absent(fmt.Sprintf("CUDA_VISIBLE_DEVICES=%q is invalid, which hides every card; name each card once", list))
	case err != nil && !errors.Is(err, noDevice):
		return fmt.Errorf("the NVIDIA driver does not start: %w", err)
	case m.numbering.restricted && list == "":
		return driver.Absent("CUDA_VISIBLE_DEVICES is set and empty, which hides every card")
	case m.numbering.restricted && (len(m.cards) > 0 || m.nvmlErr != nil):
		return driver.Absent(fmt.Sprintf("CUDA_VISIBLE_DEVICES=%q does not start with a card of this machine, which hides every card", list))
	case slices.ContainsFunc(m.cards, func(c *nvml.Device) bool { return c.MIG }):
		return driver.Absent("the card is in MIG mode and has no slice that this process may use; see nvidia-smi -L")
	}
	return driver.Absent("the NVIDIA driver finds no card")
}

func (m *machine) describe(ordinal int) (*device, error) {
	var (
		handle, integrated int32
		name               [256]byte
		id                 [16]byte
	)
	if err := m.lib.call("cuDeviceGet", uintptr(unsafe.Pointer(&handle)), uintptr(ordinal)); err != nil {
		return nil, err
	}
	if err := m.lib.call("cuDeviceGetName", uintptr(unsafe.Pointer(&name)), uintptr(len(name)), uintptr(handle)); err != nil {
		return nil, err
	}
	if err := m.lib.call("cuDeviceGetAttribute", uintptr(unsafe.Pointer(&integrated)), attributeIntegrated, uintptr(handle)); err != nil {
		return nil, err
	}
	err := m.lib.call("cuDeviceGetUuid_v2", uintptr(unsafe.Pointer(&id)), uintptr(handle))
	if errors.Is(err, notFound) { // before CUDA 11.4
		err = m.lib.call("cuDeviceGetUuid", uintptr(unsafe.Pointer(&id)), uintptr(handle))
	}
	if err != nil {
		return nil, err
	}

	digits := fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
	uuid := "GPU-" + digits
	if strings.Contains(dl.Text(name[:]), " MIG ") {
		uuid = "MIG-" + digits
	}
	var card *nvml.Device
	if i := slices.IndexFunc(m.cards, func(c *nvml.Device) bool { return strings.HasSuffix(c.UUID, digits) }); i >= 0 {
		card, uuid = m.cards[i], m.cards[i].UUID
	}
	d := m.newDevice(ordinal, dl.Text(name[:]), uuid, card)
	d.handle, d.info.Unified = uintptr(handle), integrated != 0
	return d, nil
}

// A Status describes the installed driver, for diagnosis.
type Status struct {
	Simulated     bool
	CUDAVersion   string  // the newest that libcuda supports; empty if it did not load
	DriverVersion string  // empty without NVML
	NVML          error   // why NVML cannot be used
	Skipped       []error // cards that did not answer NVML
}

// Describe returns the state of the driver.
func Describe() Status {
	m := thisMachine()
	s := Status{Simulated: m.simulated(), NVML: m.nvmlErr, Skipped: m.skipped}
	var v int32
	if m.lib.Library != nil && m.lib.call("cuDriverGetVersion", uintptr(unsafe.Pointer(&v))) == nil && v > 0 {
		s.CUDAVersion = fmt.Sprintf("%d.%d", v/1000, v%1000/10)
	}
	if m.nvml != nil {
		s.DriverVersion, _ = m.nvml.DriverVersion()
	}
	return s
}

func (m *machine) simulated() bool {
	return m.lib.Library != nil && m.lib.simulated() || m.nvml != nil && m.nvml.Simulated()
}
