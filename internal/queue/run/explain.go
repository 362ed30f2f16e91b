package run

import (
	"fmt"
	"strings"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// Why says what keeps a job from running or how it was lost, and what to do about it. It is ""
// if the job's state says all.
func (js *Jobs) Why(j *jobs.Job) string {
	switch j.State {
	case jobs.Held:
		return whatBefell(j, "it was put on hold") + fmt.Sprintf("; 'berth release %s' lets it start", j.ID)
	case jobs.Lost:
		why := whatBefell(j, "its berth process on "+j.Site.String()+" was killed")
		if j.IsVersion1() {
			return why
		}
		return why + fmt.Sprintf("; 'berth retry %s' runs it again", j.ID)
	case jobs.Blocked:
		pending, failed := js.Dependencies(j.Submission)
		return "it comes after job " + js.describe(pending+failed)
	case jobs.Waiting:
		return js.whyWaiting(j)
	}
	return ""
}

func whatBefell(j *jobs.Job, otherwise string) string {
	switch {
	case j.Cause == jobs.CauseReboot:
		return j.Site.Host + " has restarted"
	case j.Cause == jobs.CauseStranded || j.IsStranded():
		if j.Site.Scope != "" {
			return j.Site.Scope + " on " + j.Site.Host + " has ended"
		}
		return j.Site.Host + " does not answer"
	}
	return otherwise
}

func (js *Jobs) whyWaiting(j *jobs.Job) string {
	if !j.Site.OnThisKernel() {
		return "it waits on " + j.Site.String()
	}
	live, _ := ledger.New(j.Site.Ledger, nil).Jobs()
	for _, lease := range live {
		if lease.ID == j.ID && lease.State == ledger.Waiting {
			return "it is in line; 'berth top' shows its place, and 'berth logs " + j.ID + "' what it waits for"
		}
	}
	ahead, running, limit := 0, 0, 0
	for _, other := range js.Unfinished() {
		if other.Group == j.Group {
			limit = max(limit, other.MaxRunning)
		}
		if other.State == jobs.Running && other.Group == j.Group {
			running++
		}
		if other.State == jobs.Waiting && other.Site == j.Site && other.Arrived < j.Arrived {
			ahead++
		}
	}
	why := fmt.Sprintf("it is behind %s of yours", text.Count(ahead, "job"))
	if limit > 0 && running >= limit {
		why = fmt.Sprintf("its group runs at most %s at once, and %s", text.Count(limit, "job"), why)
	}
	return why
}

// FlagsOf returns the flags with which a job asks for room, as they would be typed.
func FlagsOf(j *jobs.Job) string {
	req, err := decodeRequest(j)
	if err != nil {
		return "" // a job of version 1
	}
	var flags []string
	add := func(given bool, flag string) {
		if given {
			flags = append(flags, flag)
		}
	}
	bytes := func(n int64) string { return strings.ReplaceAll(size.Format(n), " ", "") }
	add(req.Mem != nil, "--mem "+bytes(req.mem()))
	add(req.MemAuto, "--mem auto")
	add(req.RAM != nil, "--ram "+bytes(valueOf(req.RAM)))
	add(req.GPUs != nil, fmt.Sprint("--gpus ", req.count()))
	add(req.Devices != nil, "--devices "+ShellWord(valueOf(req.Devices)))
	add(req.Pack, "--pack")
	add(req.Disperse, "--disperse")
	add(req.Headroom > 0, fmt.Sprint("--headroom ", req.Headroom))
	add(req.Enforce != "", "--enforce "+req.Enforce)
	add(req.Priority != 0, fmt.Sprint("--priority ", req.Priority))
	add(req.Time != nil, "--time "+text.Duration(valueOf(req.Time)))
	add(req.Preemptible, "--preemptible")
	add(req.Retries > 0, fmt.Sprint("--retries ", req.Retries))
	add(j.MaxRunning > 0, fmt.Sprint("--max-running ", j.MaxRunning))
	return strings.Join(flags, " ")
}
