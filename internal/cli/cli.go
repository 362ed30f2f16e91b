// Package cli is the berth command: one file a subcommand, each of which reads
// flags, calls a package and prints the result.
package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/system/allotment"
)

// app is what every subcommand shares.
type app struct {
	out io.Writer // results
	err io.Writer // messages
	env []string  // the environment as it was inherited
}

// An exitError ends the command with its own status. With a nil err it is silent.
type exitError struct {
	code int
	err  error
}

func (e exitError) Error() string {
	if e.err == nil {
		return "exit status " + strconv.Itoa(e.code)
	}
	return e.err.Error()
}

func (e exitError) Unwrap() error { return e.err }

// usageStatus is the key of an annotation through which a subcommand chooses its
// exit status for a wrong command line.
const usageStatus = "usage-status"

// Main runs the command and returns its exit status: 0, 1 for a failure, 2 for a
// wrong command line, or what the subcommand chose.
func Main(args []string) int {
	a := &app{out: os.Stdout, err: os.Stderr, env: os.Environ()}
	allotment.ForgetOtherTask()
	root := newRoot(a)
	root.SetArgs(args)
	started := false
	root.PersistentPreRun = func(*cobra.Command, []string) { started = true }
	cmd, err := root.ExecuteC()
	if err == nil {
		return 0
	}
	exit := exitError{code: 1, err: err}
	if !errors.As(err, &exit) && !started {
		exit = usageError(cmd, suggestCommands(cmd, args, err))
	}
	if exit.err != nil {
		a.notef("%v", exit.err)
	}
	return exit.code
}

// usageError reports a wrong command line.
func usageError(cmd *cobra.Command, err error) exitError {
	code, bad := strconv.Atoi(cmd.Annotations[usageStatus])
	if bad != nil {
		code = 2
	}
	return exitError{code, fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())}
}

// Tree returns the commands, from which the reference, man pages and shell
// completions are written.
func Tree() *cobra.Command { return newRoot(&app{out: os.Stdout, err: os.Stderr}) }

func newRoot(a *app) *cobra.Command {
	root := &cobra.Command{
		Use:   "berth",
		Short: "Find devices, load models onto them, and queue jobs that share them",
		Long: `berth finds the CPU, CUDA and Metal devices that a process may use, loads models
where they fit, and stops jobs that share a GPU from running each other out of memory.

Sizes may be typed as 8GiB, 8G, "1.5 gb", 512m or plain bytes. Every unit is binary.`,
		Example: `  berth devices
  berth load model.safetensors
  berth run --mem 20GiB -- python train.py
  berth top`,
		SilenceErrors:      true,
		SilenceUsage:       true,
		DisableSuggestions: true,
		DisableAutoGenTag:  true,
	}
	showVersion := root.Flags().Bool("version", false, "the same as berth version")
	root.RunE = func(*cobra.Command, []string) error {
		if *showVersion {
			return a.printf("%s", versionLine())
		}
		return root.Help()
	}
	root.SetOut(a.out)
	root.SetErr(a.err)
	root.SetFlagErrorFunc(suggestFlags)
	for _, group := range []struct {
		title    string
		commands []*cobra.Command
	}{
		{"Devices", []*cobra.Command{newDevices(a), newDoctor(a), newLoad(a), newReplay(a)}},
		{"Sharing a machine", []*cobra.Command{newRun(a), newClaim(a), newTop(a), newMetrics(a), newUsage(a), newDrain(a)}},
		{"Your jobs", jobCommands(a)},
		{"Clusters", []*cobra.Command{newCores(a), newJob(a)}},
		{"Files", []*cobra.Command{newInspect(a), newConvert(a), newCkpt(a)}},
	} {
		root.AddGroup(&cobra.Group{ID: group.title, Title: group.title + ":"})
		for _, cmd := range group.commands {
			cmd.GroupID = group.title
			root.AddCommand(cmd)
		}
	}
	root.AddCommand(newVersion(a), newDispatch(), newWrap())
	return root
}
