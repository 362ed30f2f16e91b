package childenv

import (
	"errors"
	"fmt"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/system/allotment"
)

// A Placement is the device that a task should use.
type Placement struct {
	Device  string // in PyTorch's spelling
	Backend string // for collectives, such as "nccl", or ""
	Warning string // "" if all is well
}

// Place returns the task's device on a machine. It opens none.
func Place(j *allotment.Job, machine *platform.Set) Placement {
	gpus, err := platform.GPUs(platform.InJob(machine, j))
	if err == nil {
		gpu := gpus[allotment.GPUIndex(j.LocalRank, len(gpus))]
		return Placement{Device: platform.Name(gpu), Backend: platform.Collective(gpu.Info().Kind)}
	}
	if listed, _ := j.ListedGPUs(); listed > 0 && len(j.GrantedGPUs()) > 0 {
		// SLURM is believed: the task should fail on its GPU, not crawl on the CPU.
		return Placement{
			Device:  fmt.Sprintf("%s:%d", driver.CUDA, allotment.GPUIndex(j.LocalRank, listed)),
			Backend: platform.Collective(driver.CUDA),
			Warning: fmt.Sprintf("SLURM gave this task a GPU, but the driver shows none: %v", err),
		}
	}
	p := Placement{Device: string(driver.CPU)}
	_, narrowed := j.ListedGPUs()
	withheld := j.InSLURM && !narrowed && len(platform.Cards(machine)) > 0
	if withheld || !errors.Is(err, driver.ErrAbsent) {
		p.Warning = err.Error()
	}
	return p
}

// VisibleGPUs returns how many GPUs a command that inherits the job's
// environment will see, as far as that matters to [Vars]. It asks the driver
// only if the environment does not say.
func VisibleGPUs(j *allotment.Job, machine *platform.Set) int {
	if n, ok := j.ListedGPUs(); ok || !j.InStep || j.LocalRank == 0 {
		return n
	}
	gpus, _ := platform.GPUs(machine) // without a driver it sees none
	return len(gpus)
}
