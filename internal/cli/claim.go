package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/queue/run"
	"github.com/berth/berth/internal/system/proc"
)

type grantJSON struct {
	ID         string   `json:"id"`
	PID        int      `json:"pid"`
	Device     string   `json:"device"`
	Devices    []string `json:"devices"`
	UUIDs      []string `json:"uuids"`
	ClaimBytes *int64   `json:"claim_bytes"`
	Simulated  bool     `json:"simulated"`
}

func newClaim(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "claim [--pid PID] --mem SIZE",
		Short: "Hold room on a GPU for a process that is already running",
		Long: `Wait in line as berth run does, print the device, and hold the room for a process and
its children: by default the one that started this command. What they use counts toward
the claim. The device is numbered as this command's environment numbers it.

The command stays until they have all ended, or until Ctrl-C, SIGTERM or berth cancel
releases the claim. It never signals them; if they pass the claim, it warns.

The exit status is 0 after a release, 124 if the wait ran out and 125 for an error.`,
		Example: `  berth claim --mem 20GiB &          # for this shell and all that it starts
  berth claim --pid 4711 --mem 8GiB --devices 1 --json`,
		Args:        refuseClaimArgs,
		Annotations: map[string]string{usageStatus: strconv.Itoa(run.StatusFailed)},
	}
	var o run.Options
	f := cmd.Flags()
	pid := f.Int("pid", 0, "hold it for process `PID`, which must be yours (default: the parent)")
	read := askFlags(cmd, &o)
	f.Lookup("mem").Usage = "memory to claim on each GPU, such as 20GiB (default: whole idle GPUs)"
	f.Lookup("name").Usage = "the `NAME` that berth top shows to all users (default: the process's)"
	f.Lookup("time").Usage = "promise to release it within this long, such as 2h, which may get it granted sooner"
	quiet := f.BoolP("quiet", "q", false, "print only the grant, warnings and errors")
	asJSON := jsonFlag(cmd)
	// The Python package reads the place in line and then the grant from standard output, and
	// an error from standard error. It reads neither after the grant.
	warningsFD := f.Int("warnings-fd", 0, "for the Python package: after the grant, write warnings to `FD`")
	f.Lookup("warnings-fd").Hidden = true

	cmd.RunE = func(*cobra.Command, []string) error {
		if err := read(); err != nil {
			return usageError(cmd, err)
		}
		if !f.Changed("pid") {
			*pid = os.Getppid()
		}
		forPython := f.Changed("warnings-fd")
		out := run.ClaimOutput{Output: run.Output{Stderr: a.err, Quiet: *quiet}}
		if forPython {
			out.Stderr = a.out
			standApart(*warningsFD)
		}
		out.Granted = func(g run.Granted) (run.Output, error) {
			if err := a.printGrant(g, *pid, *asJSON || forPython); err != nil {
				return out.Output, err
			}
			if forPython {
				return run.Output{Stderr: a.err, Quiet: true}, unix.Dup2(*warningsFD, unix.Stderr)
			}
			return out.Output, nil
		}
		if status, err := run.Claim(&o, *pid, out); status != 0 {
			return exitError{status, err}
		}
		return nil
	}
	return cmd
}

// standApart leaves the session of the Python process, whose Ctrl-C or notebook's interrupt must
// not release the claim, and closes the descriptors that came from it, except keep.
func standApart(keep int) {
	_, _ = unix.Setsid() // it fails only for one that already leads a group
	inherited, _ := proc.InheritedFiles()
	for _, fd := range inherited {
		if fd > unix.Stderr && fd != keep {
			_ = unix.Close(fd)
		}
	}
}

func refuseClaimArgs(_ *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	return fmt.Errorf("berth claim takes only flags, not %q; write a size as --mem 8GiB, or start a command with berth run", args[0])
}

// printGrant prints one line, so that a reader knows when it has all of it.
func (a *app) printGrant(g run.Granted, pid int, asJSON bool) error {
	line := strings.Join(g.Devices, ",")
	if asJSON {
		encoded, err := json.Marshal(grantJSON{g.ID, pid, g.Devices[0], g.Devices, g.UUIDs, nullIfZero(g.Bytes), g.Simulated})
		if err != nil {
			return err
		}
		line = string(encoded)
	}
	if err := a.printf("%s\n", line); err != nil {
		return fmt.Errorf("gave the claim back, since its grant could not be printed: %w", err)
	}
	return nil
}
