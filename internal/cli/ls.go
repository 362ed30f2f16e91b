package cli

import (
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
)

// By default a listing has the jobs that ended this recently, and at least so many of the latest.
const (
	recentEnd    = 24 * time.Hour
	latestListed = 20
)

// A jobFilter is the flags of berth ls.
type jobFilter struct {
	ids    []string
	states []string
	failed bool
	group  string
	since  durationValue
	all    bool
}

func newLs(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls [ID...]",
		Aliases: []string{"list", "jobs"},
		Short:   "List your jobs",
		Long: `List your jobs, detached or not, oldest first: those that are unfinished or lost, those
that ended in the last day, and at least the latest 20. A sweep is folded into a few lines.
With any flag that picks jobs, all 30 days are searched and every job has a line.

A job is held, blocked (it comes after another), waiting, running, done, failed, cancelled
or lost (berth was killed, or the machine restarted, while it ran).`,
		Example: `  berth ls
  berth ls --group lr --failed
  berth ls --state running,waiting
  berth ls --since 7d --json`,
		ValidArgsFunction: completeIDs,
	}
	var filter jobFilter
	f := cmd.Flags()
	f.StringSliceVar(&filter.states, "state", nil, "only jobs in this `STATE`, or in one of a list")
	f.BoolVar(&filter.failed, "failed", false, "the same as --state failed")
	f.StringVar(&filter.group, "group", "", "only the jobs of the group `NAME`")
	f.Var(&filter.since, "since", "only jobs that are unfinished or ended within this time, such as 2h or 7d")
	f.BoolVarP(&filter.all, "all", "a", false, "every job of the last 30 days")
	asJSON := jsonFlag(cmd)
	_ = cmd.RegisterFlagCompletionFunc("group", completeGroups) // the flag exists
	cmd.Args = func(_ *cobra.Command, args []string) error {
		filter.ids = run.IDs(args)
		return filter.check(cmd)
	}
	cmd.RunE = func(*cobra.Command, []string) error {
		usual := debug.SetGCPercent(-1) // nearly all that reading allocates is needed to the end
		store, err := a.openJobs()
		debug.SetGCPercent(usual)
		if err != nil {
			return err
		}
		listed, err := filter.apply(store)
		switch {
		case err != nil:
			return err
		case *asJSON:
			err = a.printJobsJSON(store.Store(), listed)
		case len(listed) == 0 && filter.isDefault():
			a.notef("you have no jobs yet; start one with 'berth run'")
		case len(listed) == 0:
			a.notef("no job of yours matches")
		default:
			err = a.printListing(store.Store(), listed, filter.isDefault())
		}
		a.adviseOnLeftBehind(store.Jobs())
		return err
	}
	return cmd
}

func (f *jobFilter) check(cmd *cobra.Command) error {
	if f.failed {
		f.states = append(f.states, string(jobs.Failed))
	}
	for i, typed := range f.states {
		f.states[i] = strings.Replace(strings.ToLower(strings.TrimSpace(typed)), "canceled", string(jobs.Cancelled), 1)
		if !slices.Contains(jobs.States, jobs.State(f.states[i])) {
			return fmt.Errorf("--state is %q; the states are %s", typed, strings.Trim(fmt.Sprint(jobs.States), "[]"))
		}
	}
	switch {
	case cmd.Flags().Changed("state") && len(f.states) == 0:
		return errors.New("--state is empty; give one such as running")
	case cmd.Flags().Changed("group") && strings.TrimSpace(f.group) == "":
		return errors.New("--group is empty; give a group's name")
	case cmd.Flags().Changed("since") && f.since <= 0:
		return errors.New("--since must be a time to look back, such as 2h or 7d")
	}
	return nil
}

func (f *jobFilter) isDefault() bool {
	return len(f.ids) == 0 && len(f.states) == 0 && f.group == "" && f.since == 0 && !f.all
}

func (f *jobFilter) apply(store *run.Jobs) (listed []*jobs.Job, err error) {
	switch {
	case f.isDefault():
		return recentJobs(store.Jobs()), nil
	case len(f.ids) > 0:
		listed, err = store.FindAll(f.ids)
	default:
		listed = store.Jobs()
	}
	group := strings.TrimSpace(f.group)
	earliest := time.Now().Add(-time.Duration(f.since))
	return slices.DeleteFunc(listed, func(j *jobs.Job) bool {
		inState := len(f.states) == 0 || slices.Contains(f.states, string(j.State))
		inGroup := group == "" || j.Group == group
		inTime := f.since == 0 || !j.State.Over() || endOf(j).After(earliest)
		return !inState || !inGroup || !inTime
	}), err
}

// endOf returns when a job that is over ended, or else when it was last known to run.
func endOf(j *jobs.Job) time.Time {
	if ended := j.Ended(); !ended.IsZero() {
		return ended
	}
	return j.At
}

// recentJobs returns the default listing. A group is listed whole or not at all.
func recentJobs(all []*jobs.Job) []*jobs.Job {
	earliest := time.Now().Add(-recentEnd)
	isRecent := func(i int) bool {
		j := all[i]
		return !j.State.Over() || j.State == jobs.Lost || endOf(j).After(earliest) || i >= len(all)-latestListed
	}
	groups := map[string]bool{}
	for i, j := range all {
		if j.Group != "" && isRecent(i) {
			groups[j.Group] = true
		}
	}
	var recent []*jobs.Job
	for i, j := range all {
		if groups[j.Group] || isRecent(i) {
			recent = append(recent, j)
		}
	}
	return recent
}
