package run

import (
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/queue/childenv"
)

// execAsTask replaces this process with a command that SLURM has already placed.
func (r *runner) execAsTask() error {
	if r.Devices != nil {
		r.warn("--devices is ignored: without --mem, a task of srun keeps the GPUs that SLURM gave it")
	}
	if r.GPUs != nil {
		if _, err := choose(r.machine, r.allotted, &Options{GPUs: r.GPUs}); err != nil {
			return err
		}
	}
	gpus := childenv.VisibleGPUs(r.allotted, r.machine)
	return r.command.Exec(with(childenv.Environ(r.allotted, r.Args, gpus), r.allocator(0)...))
}

// environ returns the environment of a command on devices, of which the largest
// has total bytes.
func (r *runner) environ(devices []driver.Device, total int64) []string {
	gpus := len(devices)
	if devices[0].Info().Kind != driver.CUDA {
		gpus, total = 0, 0
	}
	visible := backends.Visibility(r.machine, devices, r.Indices)
	return with(childenv.Environ(r.allotted, r.Args, gpus), append(visible, r.allocator(capBase(devices, total))...)...)
}
