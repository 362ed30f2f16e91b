package cli

import (
	"bufio"
	"errors"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/run"
)

func newRun(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Wait for room on a GPU, then run a command there",
		Long: `Wait in line for GPU memory, then run the command with CUDA_VISIBLE_DEVICES set.
All users of the machine share the line, and processes outside it are counted.

--mem is the claim on each GPU for the command and all that it starts. Without it, the
job takes idle GPUs whole. With --devices cpu, or where there is no GPU, --mem claims
host memory. In a task of srun without --mem, berth only sets the rank variables and
becomes the command.

--mem auto sizes the claim from earlier runs. A job may grow past its claim into room that
is promised to nobody, and is ended if it takes another job's. With --enforce driver it
sees a card of the size of its claim instead.

With --detach, berth prints the job's id and returns. --param and --from make a sweep
of many jobs. They, --group and --max-running imply --detach. 'berth ls' shows them all.

Input, Ctrl-C, Ctrl-Z and other signals behave as if berth were not there.

The exit status is the job's (128+N for signal N), 124 if the wait ran out, 125 for
berth's own errors, 126 if the command cannot be run and 127 if it is not found.`,
		Example: `  berth run --mem 20GiB -- python train.py
  berth run --gpus 2 --time 4h -- torchrun --nproc-per-node 2 train.py
  berth run --devices cpu --mem 30GiB -- python preprocess.py
  id=$(berth run --detach --mem 12GiB -- python train.py) && berth logs -f $id
  berth run --group lr --mem 8GiB --param lr=1e-3,1e-4 --param seed=1,2,3 -- python train.py --lr {lr} --seed {seed}
  berth run --detach --after lr --mem 4GiB -- python report.py`,
		Annotations:           map[string]string{usageStatus: strconv.Itoa(run.StatusFailed)},
		DisableFlagsInUseLine: true,
	}
	var o run.Options
	out := run.Output{Stderr: a.err}
	readAsk := askFlags(cmd, &o)
	f := cmd.Flags()
	f.SetInterspersed(false)
	f.BoolVar(&o.Indices, "indices", true, "name the GPUs to the command by number; =false names them by UUID")
	expandable := f.Bool("expandable-segments", false,
		"turn PyTorch's expandable segments on, or off with =false (PyTorch 2.1 or later)")
	f.Var((*enforceValue)(&o.Enforce), "enforce", "hold the job to its claim by watch (the default), driver or off")
	f.BoolVar(&o.Cap, "cap", false, "hold PyTorch's allocator to the claim less 1 GiB (PyTorch 2.10 or later)")
	f.IntVar(&o.Retries, "retries", 0, "after a failure, try again up to `N` times")
	f.BoolVar(&o.Preemptible, "preemptible", false, "use any idle room, and be stopped and queued again when it is needed")
	readSubmitting := submittingFlags(cmd, &o.Submitting)
	f.BoolVarP(&out.Quiet, "quiet", "q", false, "print only warnings and errors")
	asJSON := f.Bool("json", false, "print the ids of detached jobs, or the commands of --dry-run, as JSON")
	out.Submitted = func(ids []string, group string) error {
		switch {
		case !*asJSON:
			return a.printf("%s\n", strings.Join(ids, "\n"))
		case o.IsSweep():
			return a.printJSON(submittedJSON{ids, group})
		}
		return a.printJSON(map[string]string{"id": ids[0]})
	}
	out.Previewed = func(commands [][]string) error {
		if *asJSON {
			return a.printJSON(map[string][][]string{"commands": commands})
		}
		return a.printCommands(commands, o.From != nil)
	}

	cmd.RunE = func(_ *cobra.Command, args []string) error {
		o.Args = args
		o.Dashed = cmd.ArgsLenAtDash() == 0
		o.Expandable = given(*expandable, f.Changed("expandable-segments"))
		readSubmitting()
		if *asJSON && !o.Detaches() && !o.DryRun {
			return usageError(cmd, errors.New("--json needs --detach, since standard output is otherwise the job's"))
		}
		if err := readAsk(); err != nil {
			return usageError(cmd, err)
		}
		if status := run.Main(&o, out); status != 0 {
			return exitError{code: status}
		}
		return nil
	}
	return cmd
}

type submittedJSON struct {
	IDs   []string `json:"ids"`
	Group string   `json:"group"`
}

// submittingFlags adds the flags that say which jobs to make. Once they have been parsed, the
// function that it returns completes s.
func submittingFlags(cmd *cobra.Command, s *run.Submitting) (read func()) {
	f := cmd.Flags()
	f.BoolVar(&s.Detach, "detach", false, "print the job's id and return; see berth ls, logs, wait and cancel")
	group := f.String("group", "", "put the jobs in the group `NAME`, by which other commands take them together")
	maxRunning := f.Int("max-running", 0, "run at most `N` jobs of the group at once")
	f.StringArrayVar(&s.Params, "param", nil, "make a job for each value in `NAME=A,B`, with {NAME} replaced; repeat it to combine")
	from := f.String("from", "", "make a job of each line of sh in `FILE`, or in the input for -")
	f.BoolVar(&s.DryRun, "dry-run", false, "print the commands, and run nothing")
	f.StringArrayVar(&s.After, "after", nil, "start once this job or group (`ID|GROUP`) has succeeded, and otherwise fail")
	f.StringArrayVar(&s.AfterAny, "after-any", nil, "start once this job or group (`ID|GROUP`) has ended, however it went")
	for _, name := range []string{"group", "after", "after-any"} {
		_ = cmd.RegisterFlagCompletionFunc(name, completeGroups) // it fails only for a flag that does not exist
	}
	return func() {
		s.Group = given(*group, f.Changed("group"))
		s.MaxRunning = given(*maxRunning, f.Changed("max-running"))
		s.From = given(*from, f.Changed("from"))
	}
}

// printCommands prints one command a line, as it would be typed.
func (a *app) printCommands(commands [][]string, areShellText bool) error {
	w := bufio.NewWriter(a.out)
	for _, args := range commands {
		if areShellText {
			_, _ = w.WriteString(commandText(args) + "\n") // Flush reports a failure
		} else {
			_, _ = w.WriteString(run.ShellLine(args) + "\n")
		}
	}
	return w.Flush()
}

// given returns a flag's value, or nil if the user left the flag out.
func given[T any](value T, changed bool) *T {
	if !changed {
		return nil
	}
	return &value
}
