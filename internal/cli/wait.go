package cli

import (
	"cmp"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
)

type waitedJSON struct {
	ID        string     `json:"id"`
	Name      string     `json:"name"`
	Status    *int       `json:"status"`
	Devices   []string   `json:"devices"`
	Submitted time.Time  `json:"submitted"`
	Started   *time.Time `json:"started"`
	Ended     *time.Time `json:"ended"`
	Log       string     `json:"log"`
}

func newWait(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "wait ID...",
		Short: "Wait for detached jobs to end",
		Long: `Wait until all of the given jobs have ended, and exit with the first status that is not
zero, in the order given. The status is 125 for berth's own errors, and for a job whose
status was lost because berth was killed or the machine restarted.`,
		Example: `  a=$(berth run --detach --mem 8GiB -- python train.py --seed 1)
  b=$(berth run --detach --mem 8GiB -- python train.py --seed 2)
  berth wait $a $b && python report.py`,
		Annotations: map[string]string{usageStatus: strconv.Itoa(run.StatusFailed)},
	}
	asJSON := jsonFlag(cmd)
	takeIDs(cmd, run.DetachedJobs)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		ids := run.IDs(args)
		waited := make([]*jobs.Job, len(ids))
		for i, id := range ids {
			var err error
			if waited[i], err = run.Detached(id); err != nil {
				return exitError{run.StatusFailed, err}
			}
		}
		first, rows := 0, make([]waitedJSON, len(waited))
		for i, j := range waited {
			r, err := j.Wait()
			if err != nil {
				return exitError{run.StatusFailed, err}
			}
			rows[i] = waitedJSON{
				r.ID, r.Name, given(r.Status, r.State == jobs.Ended), append([]string{}, r.Devices...),
				r.Submitted, nullIfZero(r.Started), nullIfZero(r.Ended), j.LogPath(),
			}
			if r.State == jobs.Lost {
				r.Status = run.StatusFailed
				a.notef("the status of job %s is lost: its berth process on %s was killed, or the machine restarted; see 'berth logs %[1]s'", r.ID, r.Host)
			} else if r.Status != 0 {
				a.notef("job %s (%s) ended with status %d", r.ID, r.Name, r.Status)
			}
			first = cmp.Or(first, r.Status)
		}
		if *asJSON {
			if err := a.printJSON(map[string][]waitedJSON{"jobs": rows}); err != nil {
				return exitError{run.StatusFailed, err}
			}
		}
		if first != 0 {
			return exitError{code: first}
		}
		return nil
	}
	return cmd
}
