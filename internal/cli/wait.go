package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
	"github.com/berth/berth/internal/text"
)

func newWait(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "wait ID... | --group NAME | --all",
		Short: "Wait for jobs to end",
		Long: `Wait until all of the given jobs have ended, retries included, and exit with the first status
that is not zero, in the order given. The status is 124 if --timeout ran out. It is 125 for
berth's own errors, and for a job that has no status: one that is lost, that a restart left
held, or whose dependency failed.

--all is your unfinished detached jobs here, and those that ended alongside them or in the
last minute, so that an early failure counts. It leaves out held and cancelled jobs.`,
		Example: `  a=$(berth run --detach --mem 8GiB -- python train.py --seed 1)
  b=$(berth run --detach --mem 8GiB -- python train.py --seed 2)
  berth wait $a $b && python report.py
  berth wait --group lr`,
		Annotations: map[string]string{usageStatus: strconv.Itoa(run.StatusFailed)},
	}
	selected := selectionFlags(cmd, "wait for", "all your detached jobs here")
	var timeout durationValue
	cmd.Flags().Var(&timeout, "timeout", "give up after this long, and leave the jobs as they are")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		ctx := context.Background()
		if cmd.Flags().Changed("timeout") {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, time.Duration(timeout))
			defer cancel()
		}
		status, err := a.waitFor(ctx, selected, *asJSON)
		switch {
		case errors.Is(err, context.DeadlineExceeded):
			return exitError{run.StatusNoRoom, fmt.Errorf("gave up after %s; the jobs go on", text.Duration(time.Duration(timeout)))}
		case err != nil:
			return exitError{run.StatusFailed, err}
		case status != 0:
			return exitError{code: status}
		}
		return nil
	}
	return cmd
}

func (a *app) waitFor(ctx context.Context, selected *selection, asJSON bool) (status int, err error) {
	store, err := a.openJobs()
	if err != nil {
		return 0, err
	}
	var waited []*jobs.Job
	if selected.all {
		waited = store.PresentWork()
	} else {
		waited, err = selected.jobs(store, func(*jobs.Job) bool { return true })
	}
	if err != nil {
		return 0, err
	}
	if err := store.Wait(ctx, waited); err != nil {
		return 0, err
	}
	status = a.reportFailures(store, waited)
	if !asJSON {
		return status, nil
	}
	return status, a.printJobsJSON(store.Store(), waited)
}

// reportFailures names the first few jobs that did not succeed, and returns the status of the first.
func (a *app) reportFailures(store *run.Jobs, waited []*jobs.Job) (status int) {
	const most = 5
	failures := slices.DeleteFunc(slices.Clone(waited), func(j *jobs.Job) bool { return j.Status == 0 && j.State.Over() })
	for _, j := range failures[:min(len(failures), most)] {
		switch {
		case j.State == jobs.Lost:
			a.notef("the status of job %s is lost: %s", j.ID, store.Why(j))
		case j.State == jobs.Held:
			a.notef("job %s is held: %s", j.ID, store.Why(j))
		case j.Cause == jobs.CauseDependency:
			a.notef("job %s (%s) did not run, since a job that it comes after did not succeed", j.ID, j.Name)
		case j.Status == jobs.NoStatus:
			a.notef("job %s (%s) has no status: it is %s", j.ID, j.Name, stateText(j))
		case j.Cause == jobs.CauseExit:
			a.notef("job %s (%s) ended with status %d", j.ID, j.Name, j.Status)
		case j.State == jobs.Failed:
			a.notef("job %s (%s) ended with status %d: %s", j.ID, j.Name, j.Status, causeText(j.Cause, j.Status))
		default:
			a.notef("job %s (%s) ended with status %d: %s", j.ID, j.Name, j.Status, j.State)
		}
		if j.Status == jobs.NoStatus {
			status = cmp.Or(status, run.StatusFailed)
		}
		status = cmp.Or(status, j.Status)
	}
	if len(failures) > most {
		a.notef("%d of %s did not succeed; see 'berth ls'", len(failures), text.Count(len(waited), "job"))
	}
	return status
}
