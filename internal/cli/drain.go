package cli

import (
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/ledger"
)

func newDrain(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain DEVICE...",
		Short: "Keep new jobs off a GPU, or let them on again",
		Long: `Keep new jobs off a device, as before a repair. Its running jobs go on, and jobs that can use
no other device wait. Devices are named as berth top shows them here, or by UUID. Only root and
the owner of the ledger's directory may do this, and it lasts as long as that directory does.`,
		Example: `  sudo berth drain cuda:1
  sudo berth drain cuda:1 --undo`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("name a device, such as cuda:1; 'berth top' shows which are drained")
			}
			return nil
		},
	}
	asJSON := jsonFlag(cmd)
	undo := cmd.Flags().Bool("undo", false, "let new jobs on again")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		selection, err := platform.Parse(strings.Join(args, ","))
		if err != nil {
			return usageError(cmd, err)
		}
		devices, err := selection.From(drainable(platform.Real()))
		if err != nil {
			return err
		}
		l := ledger.New(ledger.DefaultDir(), func(message string) { a.notef("%s", message) })
		for _, d := range ledger.Devices(devices...) {
			if err := l.SetDrained(d, !*undo); err != nil {
				return err
			}
		}
		return a.printDrained(l, devices, *asJSON)
	}
	return cmd
}

// drainable returns every device, since one that is hidden or broken may need draining most.
func drainable(machine *platform.Set) []driver.Device {
	devices, _ := platform.ForJobs(machine)
	return slices.Concat(devices, platform.OtherCards(machine, devices), []driver.Device{platform.Host()})
}

type drainedDevice struct {
	Device  string   `json:"device"`
	UUID    string   `json:"uuid"`
	Drained bool     `json:"drained"`
	Running []string `json:"running"` // ids
}

func (d drainedDevice) String() string {
	switch {
	case !d.Drained:
		return d.Device + " takes jobs"
	case len(d.Running) == 0:
		return d.Device + " is drained, and no job runs on it"
	}
	return d.Device + " takes no new job; still running on it: " + strings.Join(d.Running, ", ")
}

func (a *app) printDrained(l *ledger.Ledger, devices []driver.Device, asJSON bool) error {
	survey, err := l.Survey(ledger.Devices(devices...), 0)
	if err != nil {
		return err
	}
	var results []drainedDevice
	var lines strings.Builder
	for _, u := range survey.Devices {
		d := drainedDevice{Device: u.Name, UUID: u.UUID, Drained: u.Drained, Running: []string{}}
		for _, j := range survey.Jobs {
			if j.State == ledger.Running && slices.ContainsFunc(j.Uses, func(use ledger.Use) bool { return use.UUID == u.UUID }) {
				d.Running = append(d.Running, j.ID)
			}
		}
		results = append(results, d)
		lines.WriteString(d.String() + "\n")
	}
	if asJSON {
		return a.printJSON(map[string][]drainedDevice{"devices": results})
	}
	return a.printf("%s", lines.String())
}
