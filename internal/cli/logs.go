package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/run"
)

func newLogs(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "logs [-f] ID",
		Short: "Print the output of a detached job",
		Long: `Print what a job started with 'berth run --detach' has written, with berth's messages
about it. Logs are private, lie under $XDG_STATE_HOME/berth (~/.local/state/berth), and
are deleted 30 days after the job has ended. Without an ID, it names your latest jobs.`,
		Example:               "  berth logs k3xw7mpa\n  berth logs -f k3xw7mpa",
		DisableFlagsInUseLine: true,
	}
	follow := cmd.Flags().BoolP("follow", "f", false, "keep printing until the job ends")
	asJSON := jsonFlag(cmd)
	takeIDs(cmd, run.DetachedJobs)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		ids := run.IDs(args)
		if len(ids) > 1 {
			return usageError(cmd, errors.New("give one job's id at a time"))
		}
		j, err := run.Detached(ids[0])
		if err != nil {
			return err
		}
		if !*asJSON {
			return j.CopyLog(a.out, *follow)
		}
		if *follow {
			if _, err := j.Wait(); err != nil {
				return err
			}
		}
		end, size, err := j.LogEnd(1 << 20)
		if err != nil {
			return err
		}
		return a.printJSON(logJSON{ids[0], j.LogPath(), size, string(end)})
	}
	return cmd
}

type logJSON struct {
	ID    string `json:"id"`
	Log   string `json:"log"`
	Bytes int64  `json:"bytes"`
	Text  string `json:"text"`
}
