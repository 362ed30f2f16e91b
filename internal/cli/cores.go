package cli

import (
	"strconv"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/text"
)

func newCores(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cores",
		Short: "Print how many cores this process should use",
		Long: `Print the least of the scheduler's share for this task, the affinity mask, the
tightest cgroup quota (rounded down) and the machine's CPUs. The ranks of torchrun
or mpiexec on one node divide that among them. The answer is a bare number and at
least 1; warnings and --explain go to standard error.`,
		Example: `  make -j"$(berth cores)"
  python train.py --num-workers "$(berth cores --workers)"
  berth cores --explain`,
		Args: cobra.NoArgs,
	}
	workers := cmd.Flags().Bool("workers", false, "print the number of worker processes: the same in a scheduler's job, 1 elsewhere")
	explain := cmd.Flags().Bool("explain", false, "also show each limit and where it comes from")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		j := a.readJob()
		if *explain {
			a.explainCores(j, *workers)
		}
		switch {
		case *asJSON:
			return a.printJSON(coresOf(j))
		case *workers:
			return a.printf("%d\n", j.Workers())
		}
		return a.printf("%d\n", j.Cores())
	}
	return cmd
}

// readJob returns what this process has been given, and prints the warnings.
func (a *app) readJob() *allotment.Job {
	j := allotment.Read(allotment.Host(a.env))
	for _, w := range j.Warnings {
		a.notef("%s", w)
	}
	return j
}

type coresJSON struct {
	Cores     int    `json:"cores"`
	CoresFrom string `json:"cores_from"`
	Workers   int    `json:"workers"`
}

func coresOf(j *allotment.Job) coresJSON {
	return coresJSON{j.Cores(), j.CPUs.Least().From, j.Workers()}
}

func (a *app) explainCores(j *allotment.Job, workers bool) {
	least := j.CPUs.Least()
	a.notef("%s, set by %s", text.Count(least.Amount, "core"), least.From)
	for _, l := range j.CPUs {
		amount := "-"
		if l.Amount > 0 {
			amount = strconv.FormatInt(l.Amount, 10)
		}
		a.notef("  %-10s %4s  %s", l.From, amount, l.Detail)
	}
	if int64(j.Cores()) < least.Amount {
		a.notef("%s's %d workers on this node get %d each", j.Launcher, j.LocalWorldSize, j.Cores())
	}
	if workers && !j.Scheduled() {
		a.notef("1 worker, since no scheduler has allocated anything here")
	}
}
