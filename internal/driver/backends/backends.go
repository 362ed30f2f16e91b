// Package backends knows which drivers exist on this machine. It looks for each
// kind of device once, when first asked, and keeps the reason if there is none.
package backends

import (
	"fmt"
	"slices"
	"sync"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/host"
)

// A Set is the devices of one machine. It has no methods, because the root
// package exports it under another name.
type Set struct {
	cuda, mps, cards finder
	nccl             func() (string, error)
}

// A finder returns at least one device, or the reason why there is none.
type finder func() ([]driver.Device, error)

var (
	hostDevice = sync.OnceValue(host.New)
	machine    = sync.OnceValue(func() *Set {
		return &Set{
			cuda:  sync.OnceValues(findCUDA),
			mps:   sync.OnceValues(findMetal),
			cards: sync.OnceValues(findCards),
			nccl:  sync.OnceValues(findNCCL),
		}
	})
)

// Real returns this machine's Set. It loads no driver yet.
func Real() *Set { return machine() }

// Of returns a machine with the given GPUs and the real host.
func Of(gpus ...driver.Device) *Set {
	ofKind := func(k driver.Kind) finder {
		found := slices.DeleteFunc(slices.Clone(gpus), func(d driver.Device) bool { return d.Info().Kind != k })
		return func() ([]driver.Device, error) {
			if len(found) == 0 {
				return nil, driver.Absent(fmt.Sprintf("this simulated machine has no %s device", k))
			}
			return found, nil
		}
	}
	noNCCL := func() (string, error) { return "", driver.Absent("a simulated machine has no NCCL") }
	return &Set{cuda: ofKind(driver.CUDA), mps: ofKind(driver.MPS), cards: ofKind(driver.CUDA), nccl: noNCCL}
}

// Devices returns the devices of one kind that this process may use, in index
// order, and opens none of them. If there are none the error says why; it matches
// [driver.ErrAbsent] unless a driver is installed and broken.
func Devices(s *Set, k driver.Kind) ([]driver.Device, error) {
	switch k {
	case driver.CPU:
		return []driver.Device{hostDevice()}, nil
	case driver.CUDA:
		return s.cuda.list()
	case driver.MPS:
		return s.mps.list()
	}
	return nil, driver.Absent(fmt.Sprintf("berth has no back end for %s devices", k))
}

// Cards returns every NVIDIA card and MIG slice of the machine in nvidia-smi's
// order, with those that CUDA_VISIBLE_DEVICES hides. A hidden one has Index -1,
// and can be watched but not opened; the rest are the values that [Devices] returns.
func Cards(s *Set) ([]driver.Device, error) { return s.cards.list() }

// NCCL returns the version of NVIDIA's collective library, such as "2.27.5". The
// error matches [driver.ErrAbsent] unless the library is installed and broken.
func NCCL(s *Set) (version string, err error) { return s.nccl() }

func (f finder) list() ([]driver.Device, error) {
	devices, err := f()
	return slices.Clone(devices), err
}
