package cli

import (
	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/run"
)

func newCancel(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cancel ID...",
		Short: "End your own jobs, running or waiting",
		Long: `Send SIGTERM once to every process of a job, and SIGKILL to those that are left after
10 seconds. A waiting job leaves the line. The command returns when the job has ended.

An ID is what 'berth run --detach' printed or 'berth top' shows. Another user's job is
refused, even for root.`,
		Example: "  berth cancel k3xw7mpa",
	}
	asJSON := jsonFlag(cmd)
	takeIDs(cmd, run.LiveJobs)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		ids := run.IDs(args)
		if err := run.Cancel(ids, run.Grace, func(message string) { a.notef("%s", message) }); err != nil || !*asJSON {
			return err
		}
		return a.printJSON(map[string][]string{"ended": ids})
	}
	return cmd
}
