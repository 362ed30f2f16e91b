package run

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/text"
)

// A choice is the devices that a job may be given.
type choice struct {
	devices []driver.Device
	listed  bool  // their order is the user's preference
	noGPU   error // why the host stands in, unless it was asked for
}

func (c choice) kind() driver.Kind { return c.devices[0].Info().Kind }

// usableGPUs returns the GPUs that belong to this process. If there are none the
// error says why, and matches [driver.ErrAbsent] unless a driver is broken.
func usableGPUs(machine *backends.Set, j *allotment.Job) ([]driver.Device, error) {
	gpus, err := backends.Devices(machine, driver.CUDA)
	if errors.Is(err, driver.ErrAbsent) {
		if metal, none := backends.Devices(machine, driver.MPS); none == nil {
			return metal, nil
		}
	}
	if err != nil {
		return nil, err
	}
	visible := len(gpus)
	gpus = slices.DeleteFunc(gpus, func(d driver.Device) bool { return !j.MayUse(locate(d).SMIIndex, visible) })
	if len(gpus) == 0 {
		return nil, driver.Absent("SLURM gave this job no GPU; ask it for one with --gpus or --gres")
	}
	return gpus, nil
}

func locate(d driver.Device) driver.Location {
	if l, ok := d.(driver.Locator); ok {
		return l.Locate()
	}
	i := d.Info().Index
	return driver.Location{SMIIndex: i, Number: i, BusNumber: i}
}

// choose works out the devices that the options allow.
func choose(machine *backends.Set, j *allotment.Job, o *Options) (choice, error) {
	var names []string
	if o.Devices != nil {
		names = strings.Fields(strings.ReplaceAll(*o.Devices, ",", " "))
		if len(names) == 0 {
			return choice{}, errors.New("--devices is empty; give a list such as 0,1, or cpu")
		}
	}
	isHost := func(name string) bool { return strings.EqualFold(name, "cpu") || strings.EqualFold(name, "cpu:0") }
	host, err := backends.Devices(machine, driver.CPU)
	switch {
	case err != nil:
		return choice{}, err
	case !slices.ContainsFunc(names, isHost):
	case len(names) > 1:
		return choice{}, errors.New("--devices mixes cpu with other devices; a job queues either for host memory or for GPUs")
	case o.GPUs != nil:
		return choice{}, errors.New("--gpus asks for GPUs, but --devices is cpu; drop one of them")
	default:
		return choice{devices: host}, nil
	}

	gpus, err := usableGPUs(machine, j)
	switch {
	case err == nil:
	case !errors.Is(err, driver.ErrAbsent):
		return choice{}, fmt.Errorf("the GPU driver is installed but does not work: %w; see 'berth doctor', or run without a GPU by --devices cpu", err)
	case o.GPUs != nil:
		return choice{}, fmt.Errorf("--gpus asks for %s, but there is no GPU: %w", text.Count(*o.GPUs, "GPU"), err)
	case names != nil:
		return choice{}, fmt.Errorf("--devices names %q, but there is no GPU: %w", names[0], err)
	default:
		return choice{devices: host, noGPU: err}, nil
	}

	c := choice{devices: gpus}
	if names != nil {
		if c.devices, err = pick(gpus, names); err != nil {
			if view, narrowed := j.Env.Lookup("CUDA_VISIBLE_DEVICES"); narrowed {
				err = fmt.Errorf("%w (numbers count within CUDA_VISIBLE_DEVICES, which is %q)", err, view)
			}
			return choice{}, err
		}
		c.listed = len(names) > 1 || strings.Contains(names[0], "-")
	}
	if n := o.count(); n > len(c.devices) {
		return choice{}, fmt.Errorf("--gpus asks for %d, which can never fit: the choice is only %s", n, nameList(c.devices))
	}
	return c, nil
}

// pick returns the GPUs that names give, in that order.
func pick(gpus []driver.Device, names []string) ([]driver.Device, error) {
	var picked []driver.Device
	for _, name := range names {
		found := match(gpus, name)
		if len(found) == 0 {
			return nil, fmt.Errorf("--devices names %q, but the choice here is %s, or cpu; write numbers, cuda:N, ranges or UUIDs", name, nameList(gpus))
		}
		for _, d := range found {
			if slices.Contains(picked, d) {
				return nil, fmt.Errorf("--devices names %s twice", deviceName(d))
			}
			picked = append(picked, d)
		}
	}
	return picked, nil
}

// match returns the GPUs that one name gives: N, cuda:N, N-M, a kind, or the
// start of one UUID. It returns none unless all of them exist.
func match(gpus []driver.Device, name string) []driver.Device {
	name = strings.ToLower(name)
	kind := string(gpus[0].Info().Kind)
	where := func(keep func(driver.Info) bool) []driver.Device {
		return slices.DeleteFunc(slices.Clone(gpus), func(d driver.Device) bool { return !keep(d.Info()) })
	}
	if name == kind {
		return gpus
	}
	found, want := []driver.Device(nil), 1
	if strings.HasPrefix(name, "gpu-") || strings.HasPrefix(name, "mig-") {
		found = where(func(i driver.Info) bool { return strings.HasPrefix(strings.ToLower(i.UUID), name) })
	} else {
		first, last, isRange := strings.Cut(strings.TrimPrefix(name, kind+":"), "-")
		if !isRange {
			last = first
		}
		from, err1 := strconv.ParseUint(first, 10, 16)
		to, err2 := strconv.ParseUint(last, 10, 16)
		if err1 == nil && err2 == nil {
			found = where(func(i driver.Info) bool { return i.Index >= int(from) && i.Index <= int(to) })
			want = int(to) - int(from) + 1
		}
	}
	if len(found) != want {
		return nil
	}
	return found
}

func deviceName(d driver.Device) string {
	info := d.Info()
	if info.Kind == driver.CUDA {
		return "cuda:" + strconv.Itoa(info.Index)
	}
	return string(info.Kind)
}

func deviceNames(devices []driver.Device) []string {
	names := make([]string, len(devices))
	for i, d := range devices {
		names[i] = deviceName(d)
	}
	return names
}

func nameList(devices []driver.Device) string { return strings.Join(deviceNames(devices), ", ") }
