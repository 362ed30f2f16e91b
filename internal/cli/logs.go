package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
)

// maxLogJSON is how much of the end of a log --json gives.
const maxLogJSON = 1 << 20

func newLogs(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "logs [-f] [--tail N] ID",
		Short: "Print the output of a detached job",
		Long: `Print what a detached job has written in all its attempts, with berth's messages about it.
Logs are private, lie under $XDG_STATE_HOME/berth (~/.local/state/berth), and are deleted
30 days after the job has ended. Without an ID, it names your latest jobs.`,
		Example:               "  berth logs k3xw7mpa\n  berth logs -f --tail 20 k3xw7mpa",
		DisableFlagsInUseLine: true,
	}
	follow := cmd.Flags().BoolP("follow", "f", false, "keep printing until the job ends")
	tail := cmd.Flags().IntP("tail", "n", 0, "begin with the last `N` lines")
	asJSON := jsonFlag(cmd)
	takeOneID(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if *tail < 0 {
			return usageError(cmd, errors.New("--tail is a number of lines, such as 20"))
		}
		store, err := a.openJobs()
		if err != nil {
			return err
		}
		j, err := store.Find(run.IDs(args)[0])
		if err != nil {
			return err
		}
		if j.Attached {
			return fmt.Errorf("job %s has no log: it was started without --detach; 'berth show %[1]s' tells how it went", j.ID)
		}
		return a.printLog(store, j, given(*tail, cmd.Flags().Changed("tail")), *follow, *asJSON)
	}
	return cmd
}

func (a *app) printLog(store *run.Jobs, j *jobs.Job, tail *int, follow, asJSON bool) (err error) {
	if follow && asJSON {
		if err := store.Wait(context.Background(), []*jobs.Job{j}); err != nil {
			return err
		}
	}
	var offset int64
	if tail != nil {
		offset, err = store.Store().TailOffset(j, *tail)
	}
	switch {
	case err != nil:
		return err
	case asJSON:
		return a.printLogJSON(store.Store(), j, offset)
	case follow:
		err = store.Follow(a.out, j, offset)
	default:
		offset, err = store.Store().CopyLog(a.out, j, offset)
	}
	if j.State == jobs.Held || j.State == jobs.Lost || (j.State.Queued() && offset == 0) {
		a.notef("job %s is %s: %s", j.ID, j.State, store.Why(j))
	}
	return err
}

type logJSON struct {
	ID    string `json:"id"`
	Log   string `json:"log"`
	Bytes int64  `json:"bytes"`
	Text  string `json:"text"`
}

func (a *app) printLogJSON(store jobs.Store, j *jobs.Job, offset int64) error {
	end, size, err := store.LogEnd(j, maxLogJSON)
	if err != nil {
		return err
	}
	wanted := max(0, min(size-offset, int64(len(end))))
	return a.printJSON(logJSON{j.ID, store.LogPath(j), size, string(end[int64(len(end))-wanted:])})
}
