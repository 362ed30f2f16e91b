package cli

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/run"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

func newShow(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "show ID",
		Short: "Show one of your jobs in full",
		Long: `Show a job's command, folder and claim, why it waits, each of its attempts, and after a
failure the end of its log. Its environment is never shown.`,
		Example: "  berth show k3xw7mpa",
	}
	asJSON := jsonFlag(cmd)
	takeOneID(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		store, err := a.openJobs()
		if err != nil {
			return err
		}
		j, err := store.Find(run.IDs(args)[0])
		if err != nil {
			return err
		}
		attempts, err := store.Attempts(j)
		if err != nil {
			return err
		}
		if *asJSON {
			return a.printJSON(shownOf(store.Store(), j, attempts))
		}
		return a.printShown(store, j, attempts)
	}
	return cmd
}

type shownJSON struct {
	listedJSON
	After    []string      `json:"after"`
	AfterAny []string      `json:"after_any"`
	History  []attemptJSON `json:"history"`
}

type attemptJSON struct {
	Host       string      `json:"host"`
	Devices    []string    `json:"devices"`
	Started    time.Time   `json:"started"`
	Ended      *time.Time  `json:"ended"`
	ClaimBytes *int64      `json:"claim_bytes"`
	PeakBytes  *int64      `json:"peak_bytes"`
	Status     *int        `json:"status"`
	Cause      *jobs.Cause `json:"cause"`
}

func shownOf(store jobs.Store, j *jobs.Job, attempts []jobs.Attempt) shownJSON {
	shown := shownJSON{listedOf(store, j), neverNull(j.After), neverNull(j.AfterAny), []attemptJSON{}}
	for _, at := range attempts {
		shown.History = append(shown.History, attemptJSON{
			at.Host, neverNull(at.Devices), at.Started, nullIfZero(at.Ended),
			nullIfZero(at.Claim), nullIfZero(at.Peak), statusJSON(at.Status), causeJSON(at.Cause),
		})
	}
	return shown
}

func (a *app) printShown(store *run.Jobs, j *jobs.Job, attempts []jobs.Attempt) error {
	const logLines = 15
	var facts text.Table
	add := func(name, value string) {
		if value != "" {
			facts.Add(name, value)
		}
	}
	add("id", j.ID)
	add("name", j.Name)
	add("group", j.Group)
	add("state", stateText(j))
	add("why", store.Why(j))
	add("command", run.ShellLine(j.Args))
	add("folder", j.Dir)
	add("asks for", run.FlagsOf(j))
	add("after", someOf(j.After))
	add("after any", someOf(j.AfterAny))
	add("host", j.Site.String())
	add("submitted", j.Submitted.Local().Format(time.DateTime))
	if !j.Attached {
		add("log", store.Store().LogPath(j))
	}
	out := facts.String()
	if len(attempts) > 0 {
		out += "\n" + attemptsTable(j, attempts).String()
	}
	if j.State == jobs.Failed || j.State == jobs.Lost {
		if lines := logEnd(store.Store(), j, logLines); len(lines) > 0 {
			out += "\nThe log ends:\n    | " + strings.Join(lines, "\n    | ") + "\n"
		}
	}
	return a.printf("%s", out)
}

func someOf(ids []string) string {
	const most = 8
	if len(ids) <= most {
		return strings.Join(ids, " ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(ids[:most], " "), len(ids)-most)
}

func attemptsTable(j *jobs.Job, attempts []jobs.Attempt) text.Table {
	table := text.Table{Header: []string{"ATTEMPT", "HOST", "DEVICES", "STARTED", "TOOK", "CLAIM", "PEAK", "END"}}
	for i, at := range attempts {
		took, claim, peak, end := "-", "-", "-", "lost"
		if !at.Ended.IsZero() {
			took = text.Duration(at.Ended.Sub(at.Started))
			end = fmt.Sprint("exit ", at.Status)
		} else if j.State == jobs.Running && i == len(attempts)-1 {
			took = text.Duration(time.Since(at.Started))
			end = "running"
		}
		if at.Cause != "" && at.Cause != jobs.CauseExit {
			end += " (" + causeText(at.Cause, at.Status) + ")"
		}
		if at.Claim > 0 {
			claim = size.Format(at.Claim)
		} else if at.Whole {
			claim = "whole"
		}
		if at.Peak > 0 {
			peak = size.Format(at.Peak)
		}
		started := at.Started.Local().Format(time.DateTime)
		table.Add(fmt.Sprint(i+1), at.Host, strings.Join(at.Devices, ","), started, took, claim, peak, end)
	}
	return table
}
