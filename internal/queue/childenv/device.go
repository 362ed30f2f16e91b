package childenv

import (
	"errors"
	"fmt"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/system/allotment"
)

// A Placement is the device that a task should use.
type Placement struct {
	Device  string // in PyTorch's spelling
	Backend string // for collectives: "nccl" on CUDA, else ""
	Warning string // "" if all is well
}

// Place returns the task's device on the machine s. It opens none.
func Place(j *allotment.Job, s *backends.Set) Placement {
	p := Placement{Device: string(driver.CPU)}
	gpus, err := backends.Devices(s, driver.CUDA)
	visible := len(gpus)
	if listed, _ := j.ListedGPUs(); visible == 0 && listed > 0 && len(j.GrantedGPUs()) > 0 {
		// SLURM is believed: the task should fail on its GPU, not crawl on the CPU.
		visible, p.Warning = listed, fmt.Sprintf("SLURM gave this task a GPU, but the driver shows none: %v", err)
	} else if err != nil && !errors.Is(err, driver.ErrAbsent) {
		p.Warning = err.Error()
	}
	if visible == 0 {
		if _, err := backends.Devices(s, driver.MPS); err == nil {
			p.Device = string(driver.MPS)
		}
		return p
	}
	p.Device, p.Backend = fmt.Sprintf("%s:%d", driver.CUDA, allotment.GPUIndex(j.LocalRank, visible)), "nccl"
	if _, listed := j.ListedGPUs(); j.InSLURM && !listed && len(j.GrantedGPUs()) == 0 && j.Env.Get("SLURM_GPUS_ON_NODE") == "" {
		p.Warning = "SLURM gave this job no GPU, so " + p.Device + " may be another job's; ask for one with --gpus or --gres"
	}
	return p
}

// VisibleGPUs returns how many GPUs a command that inherits the job's
// environment will see, as far as that matters to [Vars]. It asks the driver
// only if the environment does not say.
func VisibleGPUs(j *allotment.Job, s *backends.Set) int {
	if n, ok := j.ListedGPUs(); ok || !j.InStep || j.LocalRank == 0 {
		return n
	}
	gpus, _ := backends.Devices(s, driver.CUDA) // without a driver it sees none
	return len(gpus)
}
