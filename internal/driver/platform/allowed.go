package platform

import (
	"cmp"
	"errors"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/system/allotment"
)

var (
	errNoneGranted = driver.Absent("SLURM gave this job no GPU; ask it for one with --gpus or --gres")
	errProhibited  = errors.New("every GPU is in prohibited compute mode; root can change that with nvidia-smi -c DEFAULT")
)

// allowedCards is the rule for which of a back end's cards a process of the job may use:
// those that the driver shows it, that the scheduler gave it, and that admit a process.
// It returns them in order of index, or the reason why there is none.
func allowedCards(b *backend, cards func() ([]driver.Device, error), job *allotment.Job) ([]driver.Device, error) {
	scheduled := b.visibleVariable != "" // a scheduler hands out only cards that it can hide
	if scheduled && grantsNoGPU(job) {
		// The driver is not asked: whether it works is no concern of such a job.
		return nil, errNoneGranted
	}
	all, err := cards()
	if err != nil {
		return nil, err
	}
	gpus := keep(all, func(info driver.Info) bool { return info.Index >= 0 })
	if len(gpus) == 0 {
		return nil, driver.Absent("every card is hidden from this process")
	}
	if scheduled {
		shown := len(gpus)
		gpus = slices.DeleteFunc(gpus, func(d driver.Device) bool { return !job.MayUse(Locate(d).SMIIndex, shown) })
	}
	if len(gpus) == 0 {
		return nil, errNoneGranted
	}
	gpus = keep(gpus, func(info driver.Info) bool { return !info.Prohibited })
	if len(gpus) == 0 {
		return nil, errProhibited
	}
	slices.SortFunc(gpus, func(a, b driver.Device) int { return cmp.Compare(a.Info().Index, b.Info().Index) })
	return gpus, nil
}

// grantsNoGPU reports whether the job could not use even a machine's only card.
func grantsNoGPU(job *allotment.Job) bool { return !job.MayUse(-1, 1) }
