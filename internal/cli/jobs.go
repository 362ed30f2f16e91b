package cli

// What the commands on a user's jobs share: how jobs are named, and how they are worded.

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
	"github.com/berth/berth/internal/text"
)

func jobCommands(a *app) []*cobra.Command {
	return []*cobra.Command{newLs(a), newShow(a), newLogs(a), newWait(a), newCancel(a), newRetry(a), newHold(a), newRelease(a)}
}

// newDispatch and newWrap are the processes that berth starts for detached jobs.
func newDispatch() *cobra.Command {
	return &cobra.Command{
		Use: run.DispatchCommand + " STORE LEDGER", Hidden: true, Args: cobra.ExactArgs(2),
		RunE: func(_ *cobra.Command, args []string) error { return run.Dispatch(args[0], args[1]) },
	}
}

func newWrap() *cobra.Command {
	return &cobra.Command{
		Use: run.WrapCommand + " STORE ID", Hidden: true, Args: cobra.ExactArgs(2), // the id is for ps
		RunE: func(_ *cobra.Command, args []string) error {
			if err := run.Wrap(args[0]); err != nil {
				return exitError{run.StatusFailed, err}
			}
			return nil
		},
	}
}

func (a *app) openJobs() (*run.Jobs, error) {
	return run.Open(func(message string) { a.notef("%s", message) })
}

// A selection is the jobs that a command line names: by id, by --group or by --all.
type selection struct {
	cmd   *cobra.Command
	ids   []string
	group string
	all   bool
}

// selectionFlags adds --group and --all to cmd, whose verb says what it does to a job.
func selectionFlags(cmd *cobra.Command, verb, allMeans string) *selection {
	s := &selection{cmd: cmd}
	cmd.Flags().StringVar(&s.group, "group", "", verb+" the jobs of the group `NAME`")
	cmd.Flags().BoolVar(&s.all, "all", false, verb+" "+allMeans)
	_ = cmd.RegisterFlagCompletionFunc("group", completeGroups) // the flag exists
	cmd.ValidArgsFunction = completeIDs
	cmd.Args = func(_ *cobra.Command, args []string) error { return s.parse(args, false) }
	return s
}

// parse takes the command's arguments. With filtered, other flags already name some jobs.
func (s *selection) parse(args []string, filtered bool) error {
	s.ids = run.IDs(args)
	hasGroup := s.cmd.Flags().Changed("group")
	switch {
	case hasGroup && strings.TrimSpace(s.group) == "":
		return errors.New("--group is empty; give a group's name")
	case (hasGroup && s.all) || (len(s.ids) > 0 && (hasGroup || s.all || filtered)):
		return errors.New("name the jobs in one way only: by their ids, or by flags")
	case len(s.ids) == 0 && !hasGroup && !s.all && !filtered:
		return errors.New("give a job's id, --group NAME or --all" + run.Offer(knownJobs(), ""))
	}
	return nil
}

// jobs returns the jobs with the ids given, or else those of the group or within reach that suit the command.
func (s *selection) jobs(store *run.Jobs, suits func(*jobs.Job) bool) (selected []*jobs.Job, err error) {
	switch {
	case len(s.ids) > 0:
		return store.FindAll(s.ids)
	case s.group != "":
		selected, err = store.Group(s.group)
	default:
		selected = slices.DeleteFunc(store.Jobs(), func(j *jobs.Job) bool { return !run.IsWithinReach(j) })
	}
	return slices.DeleteFunc(selected, func(j *jobs.Job) bool { return !suits(j) }), err
}

// takeOneID makes cmd require a job's id.
func takeOneID(cmd *cobra.Command) {
	cmd.ValidArgsFunction = completeIDs
	cmd.Args = func(_ *cobra.Command, args []string) error {
		switch len(run.IDs(args)) {
		case 0:
			return errors.New("give a job's id" + run.Offer(knownJobs(), ""))
		case 1:
			return nil
		}
		return errors.New("give one job's id at a time")
	}
}

func knownJobs() []run.Known {
	store, err := run.Open(func(string) {})
	if err != nil {
		return nil
	}
	return store.Known()
}

func completeIDs(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	const most = 200
	var ids []cobra.Completion
	needsUnfinished := slices.Contains([]string{"cancel", "hold", "release"}, cmd.Name())
	for _, j := range knownJobs() {
		suits := !j.Over || !needsUnfinished
		if len(ids) < most && suits && strings.HasPrefix(j.ID, typed) && !slices.Contains(args, j.ID) {
			ids = append(ids, cobra.CompletionWithDesc(text.Safe(j.ID), text.Safe(j.Name)))
		}
	}
	return ids, cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveKeepOrder
}

func completeGroups(_ *cobra.Command, _ []string, typed string) (names []cobra.Completion, _ cobra.ShellCompDirective) {
	if store, err := run.Open(func(string) {}); err == nil {
		for _, name := range store.Groups() {
			if strings.HasPrefix(name, typed) {
				names = append(names, text.Safe(name))
			}
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveKeepOrder
}

func idsOf(list []*jobs.Job) []string {
	ids := make([]string, len(list))
	for i, j := range list {
		ids[i] = j.ID
	}
	return ids
}

// commandText returns a command for people to read. A line of sh stands for itself.
func commandText(args []string) string {
	if len(args) == 3 && args[0] == "sh" && args[1] == "-c" {
		return text.Safe(args[2])
	}
	return run.ShellLine(args)
}

// causeText words how a job or an attempt failed, or returns "".
func causeText(cause jobs.Cause, status int) string {
	switch cause {
	case jobs.CauseExit:
		return fmt.Sprint("exit ", status)
	case jobs.CauseSignal:
		return fmt.Sprint("signal ", status-128)
	case jobs.CauseStranded:
		return "allocation ended"
	}
	return strings.ReplaceAll(string(cause), "_", " ")
}

// stateText gives "failed (out of memory)".
func stateText(j *jobs.Job) string {
	if cause := causeText(j.Cause, j.Status); cause != "" && j.State != jobs.Cancelled {
		return string(j.State) + " (" + cause + ")"
	}
	return string(j.State)
}

// logEnd returns the last n lines that a job wrote, or else berth's own last word on it.
func logEnd(store jobs.Store, j *jobs.Job, n int) []string {
	const searched = 16 << 10
	if j.Attached {
		return nil
	}
	end, _, _ := store.LogEnd(j, searched) // a log that cannot be read shows nothing
	var own, berths []string
	for line := range strings.Lines(string(end)) {
		line = strings.TrimRight(line, " \r\n")
		line = line[strings.LastIndexByte(line, '\r')+1:] // what a progress bar left on the screen
		line = text.Safe(strings.ReplaceAll(line, "\t", "    "))
		if strings.HasPrefix(line, "berth: ") {
			berths = []string{line}
		} else if line != "" {
			own = append(own, line)
		}
	}
	if own == nil || (j.Cause != jobs.CauseExit && j.Cause != jobs.CauseOutOfMemory) {
		own = append(own, berths...)
	}
	return own[max(0, len(own)-n):]
}

// adviseOnLeftBehind says how to bring back the jobs that a restart or the end of an allocation has left.
func (a *app) adviseOnLeftBehind(list []*jobs.Job) {
	advise := func(state jobs.State, command, allFlag, effect string) {
		var left []*jobs.Job
		for _, j := range list {
			if j.State == state && (state == jobs.Held || !j.IsVersion1()) {
				left = append(left, j)
			}
		}
		if len(left) == 0 {
			return
		}
		if i := slices.IndexFunc(left, func(j *jobs.Job) bool { return !run.IsWithinReach(j) }); i >= 0 {
			effect += fmt.Sprintf(" (those of %s, there or by id)", left[i].Site.Host)
		}
		a.notef("%s %s; 'berth %s %s' %s", text.Count(len(left), "job"), state, command, allFlag, effect)
	}
	advise(jobs.Lost, "retry", "--lost", "runs them again")
	advise(jobs.Held, "release", "--all", "lets them start")
}
