package run

// The environment of a job's command: its devices, its rank and threads, and the settings of
// the frameworks' allocators.

import (
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/childenv"
	"github.com/berth/berth/internal/queue/cudalimit"
	"github.com/berth/berth/internal/queue/torchenv"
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
	task := childenv.Vars(r.allotted, r.Args, childenv.VisibleGPUs(r.allotted, r.machine))
	return r.command.Exec(childenv.Environ(r.allotted, append(task, r.torchSettings(0)...)))
}

// environ returns the environment of a command on devices, of which the largest has total
// bytes, with more NAME=value assignments.
func (r *runner) environ(devices []driver.Device, total int64, more ...string) []string {
	gpus := len(devices)
	if devices[0].Info().Kind != driver.CUDA {
		gpus, total = 0, 0
	}
	job := *r.allotted
	job.Env = cudalimit.Without(job.Env) // an enclosing job's limit is for that job's claim
	return childenv.Environ(&job, slices.Concat(
		childenv.Vars(r.allotted, r.Args, gpus),
		platform.Visibility(r.machine, devices, r.Indices),
		r.torchSettings(capBase(devices, total)),
		more,
	))
}

// torchSettings returns the assignment that carries the options for PyTorch, if any. One
// fraction serves all of a job's GPUs, so it is taken of the largest, whose size is total.
func (r *runner) torchSettings(total int64) []string {
	s := torchenv.Settings{Expandable: r.Expandable}
	if r.Cap && total > 0 {
		s.Claim, s.Total = r.claim.bytes, total
	}
	name, value := s.Assignment(r.allotted.Env.Lookup)
	if name == "" {
		return nil
	}
	return []string{name + "=" + value}
}
