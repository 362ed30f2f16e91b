package run

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/queue/settings"
	"github.com/berth/berth/internal/system/proc"
)

// A request is a job's flags, and what they came to where it was submitted. A job stores it,
// so that a dispatcher with another environment asks for the same devices.
type request struct {
	Options
	Quiet      bool        `json:"quiet,omitempty"`
	OnHost     bool        `json:"on_host,omitempty"`    // it runs in host memory
	Candidates []candidate `json:"candidates,omitempty"` // or else on some of these GPUs
	Listed     bool        `json:"listed,omitempty"`     // their order is the user's preference
	Parent     string      `json:"parent,omitempty"`     // the lease inside which it was submitted
	SlurmStep  proc.ID     `json:"slurm_step,omitzero"`  // it may run only while this process lives
}

// A candidate is a GPU under the name that it had for the submitter.
type candidate struct {
	UUID string `json:"uuid"`
	Name string `json:"name"`
}

func (r *runner) newRequest(c choice) *request {
	req := &request{Options: *r.Options, Quiet: r.Quiet, Parent: os.Getenv(ledger.EnvLease)}
	req.setChoice(c)
	return req
}

func (req *request) setChoice(c choice) {
	req.OnHost = c.kind() == driver.CPU
	req.Listed = c.listed
	req.Candidates = nil
	if req.OnHost {
		return
	}
	for _, d := range c.devices {
		req.Candidates = append(req.Candidates, candidate{d.Info().UUID, platform.Name(d)})
	}
}

// tieToSlurmStep is for a job that will be detached from this process.
func (req *request) tieToSlurmStep() {
	req.SlurmStep = proc.ID{}
	if here().IsAllocation() {
		req.SlurmStep = detach.SlurmStep()
	}
}

func (req *request) encode() string {
	data, _ := json.Marshal(req) // checkAsk has refused NaN, the one value that JSON lacks
	return string(data)
}

func decodeRequest(j *jobs.Job) (*request, error) {
	req := new(request)
	if err := json.Unmarshal([]byte(j.Request), req); err != nil {
		return nil, fmt.Errorf("the flags of job %s cannot be read: %w", j.ID, err)
	}
	return req, nil
}

// devices finds the candidates among the machine's GPUs, whether or not this process may use them.
func (req *request) devices(machine *platform.Set) ([]ledger.Device, error) {
	if req.OnHost {
		return ledger.Devices(platform.Host()), nil
	}
	cards := platform.Cards(machine)
	var found []ledger.Device
	for _, want := range req.Candidates {
		i := slices.IndexFunc(cards, func(d driver.Device) bool { return d.Info().UUID == want.UUID })
		if i >= 0 {
			device := ledger.Devices(cards[i])[0]
			device.Name = want.Name
			found = append(found, device)
		}
	}
	if len(found) < req.count() {
		return nil, fmt.Errorf("the driver shows %d of the job's %d GPUs; see 'berth doctor'", len(found), len(req.Candidates))
	}
	return found, nil
}

// forLedger returns the request in the ledger's terms, without the job's identity.
func (req *request) forLedger(devices []ledger.Device, c claim) ledger.Request {
	if c.largest {
		devices = largestOf(devices, req.count())
	}
	ask := ledger.Request{
		Devices:     devices,
		Count:       req.count(),
		Bytes:       c.bytes,
		Whole:       c.bytes == 0 && !req.OnHost,
		Headroom:    req.Headroom,
		Parent:      req.Parent,
		Priority:    req.Priority,
		Limit:       valueOf(req.Time),
		Preemptible: req.Preemptible,
	}
	if req.RAM != nil && !req.OnHost {
		ask.HostBytes = *req.RAM
		ask.HostDevice = ledger.Devices(platform.Host())[0]
	}
	switch {
	case req.Disperse:
		ask.Order = ledger.Disperse
	case req.Pack:
		ask.Order = ledger.Pack
	case req.Listed:
		ask.Order = ledger.Listed
	}
	return ask
}

// identify tells the ledger which job asks, and how long that is likely to run.
func identify(ask *ledger.Request, j *jobs.Job, latest []jobs.Run) {
	ask.ID = j.ID
	ask.Name = j.Name
	ask.Arrived = ledger.Instant(j.Arrived)
	ask.Command = j.CommandKey()
	ask.Independent = !j.Attached
	args := jobs.RunArgs(j.Args)
	var runs []policy.Run
	for _, run := range latest[max(0, len(latest)-policy.History):] {
		if !run.Running && run.Cause != jobs.CausePreempted {
			runs = append(runs, policy.Run{Took: run.Took, SameArgs: slices.Equal(run.Args, args), Failed: run.Cause != ""})
		}
	}
	ask.Estimate = policy.Learn(runs)
}

// limitTime applies the administrator's default and longest times.
func (o *Options) limitTime() error {
	admin, err := settings.Load()
	if err != nil {
		return err
	}
	limit, err := admin.TimeLimit(valueOf(o.Time))
	if err == nil && limit > 0 {
		o.Time = &limit
	}
	return err
}

// here returns the site of this process.
func here() jobs.Site {
	dir := ledger.DefaultDir()
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	return jobs.Here(dir)
}
