package cli

import (
	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
)

func newCancel(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cancel ID... | --group NAME | --all",
		Short: "End your own jobs, running or waiting",
		Long: `Send SIGTERM once to every process of a job, and SIGKILL to those that are left after
10 seconds. A waiting job leaves the line. The command returns when the job has ended, and
the job is not tried again.

An ID is what 'berth ls' or 'berth top' shows. Only root can cancel another user's job. A job
on another machine must be cancelled there.`,
		Example: "  berth cancel k3xw7mpa\n  berth cancel --group lr",
	}
	selected := selectionFlags(cmd, "cancel", "all your unfinished jobs here")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		ids := selected.ids
		store, err := a.openJobs() // ids may still be found in the ledger without it
		if len(ids) == 0 {
			if err != nil {
				return err
			}
			unfinished, err := selected.jobs(store, func(j *jobs.Job) bool { return !j.State.Over() })
			if err != nil {
				return err
			}
			ids = idsOf(unfinished)
		}
		if len(ids) == 0 {
			a.notef("there is no unfinished job to cancel")
		}
		if err := run.Cancel(store, ids, run.Grace, func(message string) { a.notef("%s", message) }); err != nil || !*asJSON {
			return err
		}
		return a.printJSON(map[string][]string{"ended": ids})
	}
	return cmd
}
