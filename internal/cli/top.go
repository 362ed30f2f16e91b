package cli

import (
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/monitor"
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
was not given, is flagged.`,
		Example: `  berth top
  berth top --once
  berth top --json | jq '.jobs[] | select(.state == "waiting")'`,
		Args: cobra.NoArgs,
	}
	asJSON, headroom := jsonFlag(cmd), headroomFlag(cmd)
	once := cmd.Flags().Bool("once", false, "print once, even on a terminal")
	interval := durationValue(time.Second)
	cmd.Flags().Var(&interval, "interval", "time between updates")
	cmd.RunE = func(*cobra.Command, []string) error {
		if time.Duration(interval) < 100*time.Millisecond {
			return usageError(cmd, fmt.Errorf("--interval is %s; the shortest is 100ms", time.Duration(interval)))
		}
		live := isTerminal(a.out) && term.IsTerminal(int(os.Stdin.Fd())) && !*once && !*asJSON
		m, err := a.newMonitor(cmd, *headroom, live)
		if err != nil {
			return err
		}
		s, err := m.Snapshot()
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
		if screen.Add(s); !live || screen.Width == 0 {
			return a.printf("%s", screen.Print())
		}
		return watch(m, screen, time.Duration(interval))
	}
	return cmd
}

func headroomFlag(cmd *cobra.Command) *float64 {
	headroom := new(float64)
	cmd.Flags().Var((*fractionValue)(headroom), "headroom", "count this `FRACTION` of each device as unavailable")
	return headroom
}

// newMonitor warns of a broken driver and, unless quiet, of junk in the ledger.
func (a *app) newMonitor(cmd *cobra.Command, headroom float64, quiet bool) (*monitor.Monitor, error) {
	if !(headroom >= 0 && headroom <= 1) {
		return nil, usageError(cmd, fmt.Errorf("--headroom is %v; want a fraction from 0 to 1, such as 0.1", headroom))
	}
	warn := func(message string) { a.notef("%s", message) }
	if quiet {
		warn = nil
	}
	m, broken := monitor.New(backends.Real(), ledger.New(ledger.DefaultDir(), warn), headroom)
	if broken != nil {
		a.notef("%v; see 'berth doctor'", broken)
	}
	return m, nil
}
