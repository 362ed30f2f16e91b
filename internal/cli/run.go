package cli

import (
	"errors"
	"strconv"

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

Input, Ctrl-C and Ctrl-Z behave as if berth were not there. Any other signal sent to
berth reaches the job once; one sent to the whole process group may arrive twice.

The exit status is the job's (128+N for signal N), 124 if the wait ran out, 125 for
berth's own errors, 126 if the command cannot be run and 127 if it is not found.`,
		Example: `  berth run --mem 20GiB -- python train.py
  berth run --gpus 2 -- torchrun --nproc-per-node 2 train.py
  berth run --mem 8GiB --cap --devices 0,1,3 --timeout 2h -- python eval.py
  berth run --devices cpu --mem 30GiB -- python preprocess.py
  id=$(berth run --detach --mem 12GiB -- python train.py) && berth logs -f $id`,
		Annotations:           map[string]string{usageStatus: strconv.Itoa(run.StatusFailed)},
		DisableFlagsInUseLine: true,
	}
	var o run.Options
	out := run.Output{Stderr: a.err}
	readAsk := askFlags(cmd, &o)
	f := cmd.Flags()
	f.SetInterspersed(false)
	f.BoolVar(&o.Indices, "indices", true, "name the GPUs to the command by number; =false names them by UUID")
	expandable := f.Bool("expandable-segments", false, "turn PyTorch's expandable segments on, or off with =false (PyTorch 2.1 or later)")
	f.BoolVar(&o.Cap, "cap", false, "hold PyTorch's allocator to the claim less 1 GiB (PyTorch 2.10 or later)")
	f.BoolVar(&o.Detach, "detach", false, "print the job's id and return; see berth logs, wait and cancel")
	f.BoolVarP(&out.Quiet, "quiet", "q", false, "print only warnings and errors")
	asJSON := f.Bool("json", false, "with --detach, print the id as JSON")
	out.Submitted = func(id string) error {
		if *asJSON {
			return a.printJSON(map[string]string{"id": id})
		}
		return a.printf("%s\n", id)
	}

	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if *asJSON && !o.Detach {
			return usageError(cmd, errors.New("--json needs --detach, since standard output is otherwise the job's; berth top --json shows a running job"))
		}
		o.Args, o.Dashed = args, cmd.ArgsLenAtDash() == 0
		o.Expandable = given(*expandable, f.Changed("expandable-segments"))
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

// given returns a flag's value, or nil if the user left the flag out.
func given[T any](value T, changed bool) *T {
	if !changed {
		return nil
	}
	return &value
}
