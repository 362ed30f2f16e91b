package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime/debug"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/ckpt"
	"github.com/berth/berth/internal/text"
)

func newCkpt(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ckpt",
		Short: "Find the checkpoint to resume from",
		Long: `Search a folder, to any depth and through links, for checkpoints: the files of Lightning
and torch.save, the folders of Trainer, accelerate, PEFT, DeepSpeed, Megatron, NeMo, Orbax
and torch.distributed.checkpoint, and a step's folder made of several parts.`,
		Example: "  berth ckpt last runs/a\n  berth ckpt list runs/a",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return usageError(cmd, errors.New("say what to do: last or list"))
		},
	}
	cmd.AddCommand(newCkptLast(a), newCkptList(a))
	return cmd
}

func newCkptLast(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "last DIR",
		Short: "Print the path of the newest complete checkpoint",
		Long: `Print the path of the newest complete checkpoint under DIR, as the framework's resume
option takes it. Dangling links, empty, cut or damaged files and unfinished folders are
skipped, and named on standard error. So is one with only weights, if the run has a full one.

The exit status is 1 if there is no checkpoint yet or no DIR (0 with --or). It is 2, even
with --or, if there are only broken ones, if there are saved tensors in an unknown layout,
or if the search fails.`,
		Example: `  ckpt=$(berth ckpt last runs/a --or none) && python train.py --resume "$ckpt"
  berth ckpt last runs/a --pattern 'snapshot_*' --by step --verify`,
		Args: oneFolder,
	}
	options := ckptFlags(cmd)
	or := cmd.Flags().String("or", "", "print `TEXT` and exit 0 if there is no checkpoint yet")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		debug.SetGCPercent(800) // nearly all that a search allocates stays in use
		r, err := ckpt.Find(args[0], *options)
		a.noteSkipped(r)
		switch {
		case err == nil && *asJSON:
			return a.printJSON(checkpointOf(r.Last))
		case err == nil:
			return a.printPath(r.Last.Path)
		case !errors.Is(err, ckpt.ErrNone):
			return exitError{2, err}
		case !cmd.Flags().Changed("or"):
			return err
		case errors.Is(err, fs.ErrNotExist): // it may be misspelt
			a.notef("%v", err)
		}
		if *asJSON {
			return a.printJSON(checkpointJSON{Path: *or})
		}
		return a.printPath(*or)
	}
	return cmd
}

func newCkptList(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list DIR",
		Short: "Show every checkpoint and its state, newest first",
		Long: `Show every candidate under DIR and its state, newest first. A star marks the one
that "berth ckpt last" would print. The exit status is 1 if there is no DIR, and 2
if the search fails.`,
		Example: "  berth ckpt list runs/a\n  berth ckpt list runs/a --by step --json",
		Args:    oneFolder,
	}
	options := ckptFlags(cmd)
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		r, err := ckpt.List(args[0], *options)
		for _, w := range r.Warnings {
			a.notef("%s", w)
		}
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return err
		case searchFailed(err):
			return exitError{2, err}
		case *asJSON && errors.Is(err, ckpt.ErrUnknownLayout):
			a.notef("%v", err)
			return a.printJSON(checkpointsOf(r))
		case *asJSON:
			return a.printJSON(checkpointsOf(r))
		case len(r.Checkpoints) == 0:
			a.notef("%v", err)
			return nil
		}
		return a.printTable(checkpointTable(r))
	}
	return cmd
}

// searchFailed tells an error of the search from an answer that names no checkpoint.
func searchFailed(err error) bool {
	isAnswer := errors.Is(err, ckpt.ErrNone) || errors.Is(err, ckpt.ErrBroken) || errors.Is(err, ckpt.ErrUnknownLayout)
	return err != nil && !isAnswer
}

func oneFolder(_ *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("want one folder, got %s (quote a pattern, so that the shell leaves it alone)",
			text.Count(len(args), "argument"))
	}
	return nil
}

func ckptFlags(cmd *cobra.Command) *ckpt.Options {
	var o ckpt.Options
	cmd.Flags().StringArrayVar(&o.Patterns, "pattern", nil,
		"count only files and folders whose name matches `GLOB`; may be repeated")
	cmd.Flags().BoolVar(&o.Verify, "verify", false, "also compare the data with its checksums, which reads all of it")
	cmd.Flags().Var((*orderValue)(&o.By), "by", "what newest means: the time of writing, or the step in the name")
	// This fails only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc("by",
		cobra.FixedCompletions([]string{"time", "step"}, cobra.ShellCompDirectiveNoFileComp))
	cmd.ValidArgsFunction = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
	return &o
}

// orderValue is the --by flag.
type orderValue ckpt.Order

func (*orderValue) Type() string { return "time|step" }

func (v *orderValue) String() string {
	if ckpt.Order(*v) == ckpt.ByStep {
		return "step"
	}
	return "time"
}

func (v *orderValue) Set(s string) error {
	order, ok := map[string]ckpt.Order{"time": ckpt.ByTime, "step": ckpt.ByStep}[s]
	if !ok {
		return errors.New("want time or step")
	}
	*v = orderValue(order)
	return nil
}

// noteSkipped names the first few broken checkpoints, and gives the warnings.
func (a *app) noteSkipped(r ckpt.Result) {
	const most = 20
	skipped := 0
	for _, c := range r.Checkpoints {
		if c.State == ckpt.Complete {
			continue
		}
		skipped++
		if skipped <= most {
			a.notef("skipped %s: %s", c.Path, c.Reason)
		}
	}
	if skipped > most {
		a.notef("skipped %d more; see 'berth ckpt list'", skipped-most)
	}
	for _, w := range r.Warnings {
		a.notef("%s", w)
	}
}

// printPath prints a path exactly for a program, and safely for a terminal.
func (a *app) printPath(path string) error {
	if isTerminal(a.out) {
		path = text.Safe(path)
	}
	return a.printf("%s\n", path)
}

type checkpointJSON struct {
	Path   string      `json:"path"`
	Layout *string     `json:"layout"`
	State  *ckpt.State `json:"state"`
	Reason *string     `json:"reason"`
	Time   *time.Time  `json:"time"`
	Step   *int64      `json:"step"`

	WeightsOnly *bool `json:"weights_only"`
}

func checkpointOf(c ckpt.Checkpoint) checkpointJSON {
	out := checkpointJSON{
		Path: c.Path, Layout: &c.Layout, State: &c.State, Reason: nullIfZero(c.Reason),
		Time: nullIfZero(c.Time.UTC()), WeightsOnly: &c.WeightsOnly,
	}
	if c.Step >= 0 {
		out.Step = &c.Step
	}
	return out
}

type checkpointsJSON struct {
	Last        *string          `json:"last"`
	Checkpoints []checkpointJSON `json:"checkpoints"`
	Warnings    []string         `json:"warnings"`
}

func checkpointsOf(r ckpt.Result) checkpointsJSON {
	out := checkpointsJSON{nullIfZero(r.Last.Path), []checkpointJSON{}, append([]string{}, r.Warnings...)}
	for _, c := range r.Checkpoints {
		out.Checkpoints = append(out.Checkpoints, checkpointOf(c))
	}
	return out
}

func checkpointTable(r ckpt.Result) text.Table {
	t := text.Table{Header: []string{"", "WRITTEN", "STEP", "LAYOUT", "PATH", "STATE"}, Right: []int{2}}
	for _, c := range r.Checkpoints {
		mark, step, state := "", "-", c.Reason
		if c.Path == r.Last.Path {
			mark = "*"
		}
		if c.Step >= 0 {
			step = strconv.FormatInt(c.Step, 10)
		}
		if c.State == ckpt.Complete {
			state = string(c.State)
		}
		if c.WeightsOnly {
			state += ", weights only"
		}
		t.Add(mark, c.Time.Format(time.DateTime), step, c.Layout, c.Path, state)
	}
	return t
}
