package berth

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text"
)

// A Kind is a family of devices, in PyTorch's spelling.
type Kind string

// The kinds that berth has a back end for.
const (
	KindCPU  Kind = "cpu"
	KindCUDA Kind = "cuda"
	KindMPS  Kind = "mps" // Metal
)

// torchKinds are the kinds that torch.device accepts.
var torchKinds = []Kind{
	KindCPU, KindCUDA, KindMPS, "ipu", "xpu", "mkldnn", "opengl", "opencl", "ideep", "hip", "ve", "fpga",
	"maia", "xla", "lazy", "vulkan", "meta", "hpu", "mtia", "privateuseone",
}

// maxIndex is the highest index that PyTorch does not wrap round.
const maxIndex = 127

// A Device names a device, which need not exist. It is comparable, and the zero
// value means "choose for me". A Manager and its tensors always give the canonical
// forms cpu, mps and cuda:N.
type Device struct {
	kind    Kind
	index   int
	indexed bool
}

// CPU returns the host.
func CPU() Device { return Device{kind: KindCPU} }

// CUDA returns the NVIDIA GPU that PyTorch would give this index in this process.
func CUDA(index int) Device { return Device{KindCUDA, index, true} }

// MPS returns a Mac's GPU.
func MPS() Device { return Device{kind: KindMPS} }

// ParseDevice reads a PyTorch device string such as "cpu" or "cuda:1", in any letter
// case and with spaces around it. It accepts all of PyTorch's kinds, refuses an index
// above 127, and does not check that the device exists: see [Manager.Ensure].
func ParseDevice(s string) (Device, error) {
	name := strings.TrimSpace(s)
	if name == "" {
		return Device{}, errors.New("berth: the device name is empty; write cpu, mps, cuda or cuda:N")
	}
	shown := text.Truncate(s, 40)
	kind, digits, indexed := strings.Cut(strings.ToLower(name), ":")
	if isAuto(name) {
		return Device{}, errors.New(`berth: "auto" is no one device; Manager.Ensure and Manager.NewScope take it, and choose one`)
	}
	if !slices.Contains(torchKinds, Kind(kind)) {
		return Device{}, fmt.Errorf("berth: unknown device %q; write cpu, mps, cuda or cuda:N", shown)
	}
	if !indexed {
		return Device{kind: Kind(kind)}, nil
	}
	index, err := strconv.Atoi(digits)
	if err != nil || index < 0 || index > maxIndex || strconv.Itoa(index) != digits {
		return Device{}, fmt.Errorf("berth: device %q has a bad index; write one plain number from 0 to %d, as in %s:0",
			shown, maxIndex, kind)
	}
	return Device{Kind(kind), index, true}, nil
}

func isAuto(name string) bool { return strings.EqualFold(strings.TrimSpace(name), "auto") }

// isBare reports whether d names a kind that has several devices, but none of them.
func (d Device) isBare() bool { return !d.indexed && driver.Kind(d.kind).Numbered() }

// Kind returns the device's kind, which is empty for the zero Device.
func (d Device) Kind() Kind { return d.kind }

// Index returns the device's index, or 0 if it has none.
func (d Device) Index() int { return d.index }

// HasIndex tells "cuda:0" from "cuda".
func (d Device) HasIndex() bool { return d.indexed }

// IsZero reports whether d names no device.
func (d Device) IsZero() bool { return d == Device{} }

// String returns PyTorch's spelling, or "" for the zero Device.
func (d Device) String() string {
	if !d.indexed {
		return string(d.kind)
	}
	return string(d.kind) + ":" + strconv.Itoa(d.index)
}

// MarshalText returns [Device.String].
func (d Device) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText reads as [ParseDevice] does, but takes "auto" and blank text as the zero Device.
func (d *Device) UnmarshalText(text []byte) error {
	if strings.TrimSpace(string(text)) == "" || isAuto(string(text)) {
		*d = Device{}
		return nil
	}
	parsed, err := ParseDevice(string(text))
	if err == nil {
		*d = parsed
	}
	return err
}

func compareDevices(a, b Device) int {
	return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.index, b.index))
}

// nameOf returns a device's canonical name.
func nameOf(dev driver.Device) Device {
	info := dev.Info()
	if info.Kind.Numbered() {
		return Device{Kind(info.Kind), info.Index, true}
	}
	return Device{kind: Kind(info.Kind)}
}
