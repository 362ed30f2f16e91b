package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
)

func newHold(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "hold ID... | --group NAME | --all",
		Short:   "Keep waiting jobs from starting",
		Long:    "Take detached jobs out of the line until 'berth release'. Jobs that already run go on.",
		Example: "  berth hold --group lr",
	}
	selected := selectionFlags(cmd, "hold", "all your waiting jobs here")
	waits := func(j *jobs.Job) bool { return j.State.Queued() && !j.Attached && !j.IsVersion1() }
	a.changeJobs(cmd, selected, waits, (*run.Jobs).Hold, "held")
	return cmd
}

func newRelease(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "release ID... | --group NAME | --all",
		Short: "Let held jobs start",
		Long: `Put held jobs in line again: those that 'berth hold' held, and those that were waiting when
their machine restarted or their SLURM allocation or container ended. They run here, on the
machine or in the allocation where this command is given.`,
		Example: "  berth release --group lr\n  berth release --all",
	}
	selected := selectionFlags(cmd, "release", "all your held jobs, except those of other machines")
	isHeld := func(j *jobs.Job) bool { return j.State == jobs.Held }
	a.changeJobs(cmd, selected, isHeld, (*run.Jobs).Release, "released")
	return cmd
}

// A jobChange is done to some jobs, and returns those that it changed.
type jobChange func(*run.Jobs, []*jobs.Job) ([]*jobs.Job, error)

// changeJobs makes cmd apply a change to the selected jobs that suit it.
func (a *app) changeJobs(cmd *cobra.Command, selected *selection, suits func(*jobs.Job) bool, change jobChange, result string) {
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		store, err := a.openJobs()
		if err != nil {
			return err
		}
		chosen, err := selected.jobs(store, suits)
		if err != nil {
			return err
		}
		changed, err := change(store, chosen)
		return errors.Join(err, a.reportChanged(changed, cmd.Name(), result, err == nil, *asJSON))
	}
}
