package cli

import (
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/monitor"
	"github.com/berth/berth/internal/queue/settings"
	"github.com/berth/berth/internal/system/users"
	"github.com/berth/berth/internal/text"
)

func newTop(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show the devices, and who runs, waits or works outside the queue",
		Long: `Show each device's memory, load, heat and power, and then every job: running, waiting
(and why), or outside the queue. It is live on a terminal and prints once when piped.
It opens no context, so it takes no GPU memory.

CLAIMED is what running jobs were promised, OUTSIDE what other processes use, and
AVAILABLE what a new job could claim. Devices are numbered as PyTorch would number them
here; SMI is nvidia-smi's number. A job that passes its claim, or uses a device that it
was not given, is flagged. RESERVED names the waiting job that a device is kept for, and
IDLE says for how long a job's GPUs have done no work for it. The waiting jobs of a sweep
share one line.`,
		Example: `  berth top
  berth top --once --user "$USER"
  berth top --json | jq '.jobs[] | select(.state == "waiting")'`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	headroom := headroomFlag(cmd)
	user := cmd.Flags().StringP("user", "u", "", "show only the jobs of the user with this `NAME` or number")
	once := cmd.Flags().Bool("once", false, "print once, even on a terminal")
	interval := durationValue(time.Second)
	cmd.Flags().Var(&interval, "interval", "time between updates")
	cmd.RunE = func(*cobra.Command, []string) error {
		if time.Duration(interval) < 100*time.Millisecond {
			return usageError(cmd, fmt.Errorf("--interval is %s; the shortest is 100ms", time.Duration(interval)))
		}
		if cmd.Flags().Changed("user") && !users.Exists(*user) {
			return usageError(cmd, fmt.Errorf("there is no user %q on this machine", text.Truncate(*user, 40)))
		}
		live := isTerminal(a.out) && term.IsTerminal(int(os.Stdin.Fd())) && !*once && !*asJSON
		m, err := a.newMonitor(cmd, *headroom, live)
		if err != nil {
			return err
		}
		look := func() (monitor.Snapshot, error) {
			s, err := m.Snapshot()
			if *user != "" {
				s = s.OfUser(*user)
			}
			return s, err
		}
		s, err := look()
		if err != nil {
			return err
		}
		if *asJSON {
			return a.printJSON(s)
		}
		screen := &monitor.Screen{Color: useColor(a.out)}
		if isTerminal(a.out) {
			screen.Width, screen.Height, _ = term.GetSize(int(os.Stdout.Fd())) // 0 is no limit
		}
		screen.Add(s)
		if !live || screen.Width == 0 {
			return a.printf("%s", screen.Print())
		}
		return watch(look, screen, time.Duration(interval))
	}
	return cmd
}

func headroomFlag(cmd *cobra.Command) *float64 {
	headroom := new(float64)
	cmd.Flags().Var((*fractionValue)(headroom), "headroom", "count this `FRACTION` of each device as unavailable")
	return headroom
}

// newMonitor warns of a broken driver, of a mistake in the administrator's file and, unless quiet, of junk in the ledger.
func (a *app) newMonitor(cmd *cobra.Command, headroom float64, quiet bool) (*monitor.Monitor, error) {
	if !(headroom >= 0 && headroom <= 1) {
		return nil, usageError(cmd, fmt.Errorf("--headroom is %v; want a fraction from 0 to 1, such as 0.1", headroom))
	}
	warn := func(message string) { a.notef("%s", message) }
	if quiet {
		warn = nil
	}
	if _, err := settings.Load(); err != nil {
		a.notef("%v; no job can start until that is put right", err)
	}
	m, broken := monitor.New(platform.Real(), ledger.New(ledger.DefaultDir(), warn), headroom)
	if broken != nil {
		a.notef("%v; see 'berth doctor'", broken)
	}
	return m, nil
}
