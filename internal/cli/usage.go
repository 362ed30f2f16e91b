package cli

import (
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/monitor"
	"github.com/berth/berth/internal/text"
)

func newUsage(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "usage",
		Short: "Show each user's GPU-hours, claimed beside used",
		Long: `Show what each user has had of the GPUs, running jobs included. Hours are weighed by memory:
a whole GPU for an hour is one GPU-hour, and so is a tenth of one for ten hours. CLAIMED is
what their jobs kept from others, and USED what those jobs filled.

Use is recorded by the hour, in the ledger's directory, and lasts as long as that does.`,
		Example: `  berth usage
  berth usage --since 7d`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	since := durationValue(30 * 24 * time.Hour)
	cmd.Flags().Var(&since, "since", "how far to look back")
	cmd.Flags().Lookup("since").DefValue = "30d"
	cmd.RunE = func(*cobra.Command, []string) error {
		if time.Duration(since) < time.Hour {
			return usageError(cmd, fmt.Errorf("--since is %s, but use is recorded by the hour; give 1h or more, such as 7d",
				text.Duration(time.Duration(since))))
		}
		m, err := a.newMonitor(cmd, 0, false)
		if err != nil {
			return err
		}
		usage, err := m.Usage(time.Now().Add(-time.Duration(since)))
		switch {
		case err != nil:
			return err
		case *asJSON:
			return a.printJSON(usage)
		case len(usage.Users) == 0:
			return a.printf("No job has held a GPU since %s.\n", usage.Since.Local().Format("2006-01-02 15:04"))
		}
		return a.printTable(usageTable(usage))
	}
	return cmd
}

func usageTable(usage monitor.Usage) text.Table {
	t := text.Table{Header: []string{"USER", "JOBS", "CLAIMED GPU-HOURS", "USED GPU-HOURS", "USED"}, Right: []int{1, 2, 3, 4}}
	for _, u := range usage.Users {
		part := "-"
		if u.Claimed > 0 {
			part = fmt.Sprintf("%.0f%%", 100*u.Used/u.Claimed)
		}
		t.Add(u.User, strconv.Itoa(u.Jobs), fmt.Sprintf("%.2f", u.Claimed), fmt.Sprintf("%.2f", u.Used), part)
	}
	return t
}
