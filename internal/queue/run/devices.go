package run

import (
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/childenv"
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

// choose works out the devices that the options allow a process of the job j.
func choose(machine *platform.Set, j *allotment.Job, o *Options) (choice, error) {
	var named platform.Selection
	if o.Devices != nil {
		var err error
		named, err = platform.Parse(*o.Devices)
		if err != nil {
			return choice{}, fmt.Errorf("--devices: %w", err)
		}
	}
	if named.HasHost() {
		return chooseHost(named, o)
	}

	gpus, err := platform.ForJobs(platform.InJob(machine, j))
	switch {
	case err == nil:
		return chooseGPUs(gpus, named, j, o)
	case !errors.Is(err, driver.ErrAbsent):
		return choice{}, brokenDriver(err)
	case o.GPUs != nil:
		return choice{}, fmt.Errorf("--gpus asks for %s, but there is no GPU: %w", text.Count(*o.GPUs, "GPU"), err)
	case named.HasGPU():
		return choice{}, fmt.Errorf("--devices names %q, but there is no GPU: %w", text.Truncate(*o.Devices, 60), err)
	}
	return choice{devices: []driver.Device{platform.Host()}, noGPU: err}, nil
}

func brokenDriver(cause error) error {
	return fmt.Errorf("the GPU driver is installed but does not work: %w; see 'berth doctor', or run without a GPU by --devices cpu",
		cause)
}

func chooseHost(named platform.Selection, o *Options) (choice, error) {
	switch {
	case named.HasGPU():
		return choice{}, errors.New("--devices mixes cpu with other devices; a job queues either for host memory or for GPUs")
	case o.GPUs != nil:
		return choice{}, errors.New("--gpus asks for GPUs, but --devices is cpu; drop one of them")
	}
	devices, err := named.From([]driver.Device{platform.Host()})
	if err != nil {
		return choice{}, fmt.Errorf("--devices: %w", err)
	}
	return choice{devices: devices}, nil
}

func chooseGPUs(gpus []driver.Device, named platform.Selection, j *allotment.Job, o *Options) (choice, error) {
	c := choice{devices: gpus, listed: named.Ordered()}
	if named.HasGPU() {
		var err error
		c.devices, err = named.From(gpus)
		if err != nil {
			return choice{}, fmt.Errorf("--devices: %w%s", err, platform.ViewNote(j.Env.Lookup))
		}
	}
	count := o.count()
	if count > len(c.devices) {
		return choice{}, fmt.Errorf("--gpus asks for %d, which can never fit: the choice is only %s",
			count, platform.NameList(c.devices))
	}
	if count > 1 {
		c.devices = slices.DeleteFunc(c.devices, func(d driver.Device) bool { return d.Info().Alone })
	}
	if count > len(c.devices) {
		return choice{}, fmt.Errorf("--gpus asks for %d, which can never fit: this driver shows a process only one MIG slice; "+
			"start one job for each slice, or upgrade the driver to 570 or later", count)
	}
	if o.Mem != nil || o.MemAuto { // ranks that take whole GPUs cannot meet on one
		c.devices = childenv.OwnGPUs(j.Task, c.devices, count)
	}
	return c, nil
}

// capBase returns the size of which PyTorch takes its fraction, given the largest total
// among a job's GPUs. The total of unified memory heeds the cgroup, and PyTorch does not.
func capBase(devices []driver.Device, total int64) int64 {
	if info := devices[0].Info(); total > 0 && info.Unified && info.Physical > 0 {
		return info.Physical
	}
	return total
}
