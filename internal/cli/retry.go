package cli

import (
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
	"github.com/berth/berth/internal/text"
)

func newRetry(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "retry ID... | --failed | --lost | --group NAME",
		Short: "Run jobs that have ended again",
		Long: `Queue jobs again under the same ids, each in its own folder and environment, and bring back
the jobs that failed because these had. They run detached, and add to their logs.

No environment is kept for a job that succeeded or was not detached; it gets this shell's. A
job from another machine or SLURM allocation moves here. With --group or --all and no other
flag, the jobs that failed or were lost are taken. A failed job that was not detached is
taken only by its id.`,
		Example: `  berth retry k3xw7mpa
  berth retry --group lr --failed --mem 16GiB
  berth retry --lost && berth release --all    # after a restart`,
	}
	selected := selectionFlags(cmd, "retry", "all your jobs here that failed or were lost")
	wanted := map[jobs.State]*bool{
		jobs.Failed:    cmd.Flags().Bool("failed", false, "retry the jobs that failed"),
		jobs.Lost:      cmd.Flags().Bool("lost", false, "retry the jobs that were lost"),
		jobs.Cancelled: cmd.Flags().Bool("cancelled", false, "retry the jobs that were cancelled"),
	}
	var mem claimValue
	cmd.Flags().Var(&mem, "mem", "claim this much on each GPU from now on, or auto")
	asJSON := jsonFlag(cmd)
	hasState := func() bool { return *wanted[jobs.Failed] || *wanted[jobs.Lost] || *wanted[jobs.Cancelled] }
	cmd.Args = func(_ *cobra.Command, args []string) error { return selected.parse(args, hasState()) }
	cmd.RunE = func(*cobra.Command, []string) error {
		if !hasState() {
			*wanted[jobs.Failed] = true
			*wanted[jobs.Lost] = true
		}
		store, err := a.openJobs()
		if err != nil {
			return err
		}
		chosen, err := selected.jobs(store, func(j *jobs.Job) bool {
			return wanted[j.State] != nil && *wanted[j.State] && !j.IsVersion1()
		})
		if err != nil {
			return err
		}
		if len(selected.ids) == 0 {
			chosen = a.withoutAttached(chosen)
		}
		queued, err := store.Retry(chosen, given(run.Mem{Bytes: int64(mem.sizeValue), Auto: mem.auto}, cmd.Flags().Changed("mem")))
		return errors.Join(err, a.reportChanged(queued, "retry", "queued again", err == nil, *asJSON))
	}
	return cmd
}

// withoutAttached leaves out the jobs whose end the user watched. Running last week's typing
// mistakes and shells again, unasked and with no terminal, could overwrite good results.
func (a *app) withoutAttached(chosen []*jobs.Job) []*jobs.Job {
	all := len(chosen)
	chosen = slices.DeleteFunc(chosen, func(j *jobs.Job) bool { return j.Attached && j.State != jobs.Lost })
	if left := all - len(chosen); left > 0 {
		a.notef("left out %s started without --detach; give an id to retry one", text.Count(left, "job"))
	}
	return chosen
}

// reportChanged prints the ids of the jobs that a command has changed, and says how many.
func (a *app) reportChanged(changed []*jobs.Job, verb, result string, allWell, asJSON bool) error {
	if len(changed) > 0 {
		a.notef("%s %s", text.Count(len(changed), "job"), result)
	} else if allWell {
		a.notef("there is no job to %s", verb)
	}
	switch {
	case asJSON:
		return a.printJSON(map[string][]string{"ids": idsOf(changed)})
	case len(changed) > 0:
		return a.printf("%s\n", strings.Join(idsOf(changed), "\n"))
	}
	return nil
}
