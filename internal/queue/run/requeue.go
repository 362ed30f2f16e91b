package run

// Hold, release and retry.
//
// A job that is queued again keeps its folder, its environment and its choice of devices. But
// where it comes from another machine or SLURM allocation, the variables that say where it
// runs are those of the process that queues it, and its devices are chosen anew.

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/text"
)

// Hold keeps waiting jobs from starting, and returns those that it held.
func (js *Jobs) Hold(selected []*jobs.Job) ([]*jobs.Job, error) {
	held, err := js.Change(selected, func(j *jobs.Job, next *jobs.Revision) bool {
		next.State = jobs.Held
		return whyNotHold(j) == nil && j.State != jobs.Held
	})
	var refused refusals
	if err != nil {
		refused = append(refused, err)
	}
	sites := map[jobs.Site]bool{}
	for _, j := range selected {
		sites[j.Site] = true
		if err := whyNotHold(j); err != nil {
			refused = append(refused, err)
		}
	}
	for site := range sites {
		inform(js.Store(), site)
	}
	return held, refused.err()
}

func whyNotHold(j *jobs.Job) error {
	switch {
	case j.State == jobs.Held:
		return nil
	case !j.State.Queued():
		return fmt.Errorf("job %s is %s; only a job that waits can be held", j.ID, j.State)
	case j.Attached || j.IsVersion1():
		return fmt.Errorf("job %s waits in a berth run of its own, which cannot be held; cancel it instead", j.ID)
	case !j.Site.OnThisKernel():
		return fmt.Errorf("job %s waits on %s; hold it there", j.ID, j.Site)
	}
	return nil
}

// Release lets held jobs start, here, and returns those that it released.
func (js *Jobs) Release(selected []*jobs.Job) ([]*jobs.Job, error) {
	return js.requeue(selected, nil, func(j *jobs.Job) error {
		if j.State != jobs.Held {
			return fmt.Errorf("job %s is %s, not held", j.ID, j.State)
		}
		return nil
	})
}

// A Mem is a new value for --mem: a size, or auto.
type Mem struct {
	Bytes int64
	Auto  bool
}

// Retry queues jobs that are over again, with mem unless that is nil. It also brings back the
// jobs that failed because these had. It returns all that it queued.
func (js *Jobs) Retry(selected []*jobs.Job, mem *Mem) ([]*jobs.Job, error) {
	whyNot := func(j *jobs.Job) error {
		switch {
		case j.IsVersion1():
			return fmt.Errorf("job %s was submitted by a berth that did not keep its command; run that again by hand", j.ID)
		case j.State == jobs.Held:
			return fmt.Errorf("job %s is held; 'berth release %[1]s' lets it start", j.ID)
		case !j.State.Over():
			return fmt.Errorf("job %s is %s; only a job that has ended can be retried", j.ID, j.State)
		}
		return nil
	}
	// A job that was merely let down keeps its claim, and must not be queued before what it needs.
	var letDown, direct []*jobs.Job
	for _, j := range selected {
		if j.Cause == jobs.CauseDependency {
			letDown = append(letDown, j)
		} else {
			direct = append(direct, j)
		}
	}
	if direct == nil {
		direct, letDown = letDown, nil
	}
	queued, err := js.requeue(direct, mem, whyNot)
	dependents, dependentsErr := js.requeue(js.dependentsOf(queued, letDown), nil, whyNot)
	queued = append(queued, dependents...)
	js.warnOfDoomed(queued)
	return queued, errors.Join(err, dependentsErr)
}

// warnOfDoomed says so if a job that was queued comes after one that is still a failure.
func (js *Jobs) warnOfDoomed(queued []*jobs.Job) {
	seen := map[*jobs.Submission]bool{}
	for _, j := range queued {
		if seen[j.Submission] {
			continue
		}
		seen[j.Submission] = true
		if _, failed := js.Dependencies(j.Submission); failed != "" {
			js.note(fmt.Sprintf("job %s comes after job %s, which has not succeeded; retry that one, "+
				"or submit this one anew with --after-any", j.ID, js.describe(failed)))
			return
		}
	}
}

// dependentsOf returns also and the jobs that failed for want of these or of them, oldest first.
func (js *Jobs) dependentsOf(retried, also []*jobs.Job) (dependents []*jobs.Job) {
	isBack := map[string]bool{}
	for _, j := range slices.Concat(retried, also) {
		isBack[j.ID] = true
	}
	needsOne := map[*jobs.Submission]bool{}
	for _, j := range js.Jobs() { // a job is always younger than those that it comes after
		if j.State != jobs.Failed || j.Cause != jobs.CauseDependency {
			continue
		}
		if _, known := needsOne[j.Submission]; !known {
			needsOne[j.Submission] = slices.ContainsFunc(j.After, func(id string) bool { return isBack[id] })
		}
		if isBack[j.ID] || (needsOne[j.Submission] && !j.Attached) {
			isBack[j.ID] = true
			dependents = append(dependents, j)
		}
	}
	return dependents
}

// A past is what decides how a job is queued again. The jobs of a sweep mostly share theirs.
type past struct {
	request, environment, dir string
	site                      jobs.Site
}

// A future is how they are queued.
type future struct {
	request, environment string
	site                 jobs.Site
	err                  error
}

func (js *Jobs) requeue(selected []*jobs.Job, mem *Mem, whyNot func(*jobs.Job) error) ([]*jobs.Job, error) {
	leaveEnclosingJob()
	var refused refusals
	sharing := map[past][]*jobs.Job{}
	for _, j := range selected {
		if err := whyNot(j); err != nil {
			refused = append(refused, err)
		} else {
			key := past{j.Request, j.Environment, j.Dir, j.Site}
			sharing[key] = append(sharing[key], j)
		}
	}
	futures := map[*jobs.Job]*future{}
	remarks := map[string]int{}
	for _, alike := range sharing {
		f := js.plan(alike, mem, remarks)
		if f.err != nil {
			refused = append(refused, fmt.Errorf("%s: %w", nameJobs(alike), f.err))
			continue
		}
		for _, j := range alike {
			futures[j] = &f
		}
	}
	arrived := int64(ledger.Now())
	queued, err := js.Change(selected, func(j *jobs.Job, next *jobs.Revision) bool {
		if futures[j] == nil || whyNot(j) != nil {
			return false
		}
		arrived++
		futures[j].apply(next, arrived, mem)
		return true
	})
	if err != nil {
		refused = append(refused, err)
	}
	for remark, n := range remarks {
		js.note(fmt.Sprintf(remark, text.Count(n, "job")))
	}
	js.summonAll(queued)
	return queued, refused.err()
}

func nameJobs(alike []*jobs.Job) string {
	if len(alike) == 1 {
		return "job " + alike[0].ID
	}
	return fmt.Sprintf("job %s and %d like it", alike[0].ID, len(alike)-1)
}

func (f *future) apply(next *jobs.Revision, arrived int64, mem *Mem) {
	if next.State.Over() {
		next.Retried = 0
	}
	waitAgain(next)
	next.Site = f.site
	next.Request = f.request
	next.Environment = f.environment
	next.Attached = false
	next.Cancelling = false
	next.Arrived = arrived
	if mem != nil {
		next.Claim = mem.Bytes
		next.Raised = false
	}
}

func (js *Jobs) summonAll(queued []*jobs.Job) {
	summoned := map[jobs.Site]bool{}
	for _, j := range queued {
		if summoned[j.Site] {
			continue
		}
		summoned[j.Site] = true
		if err := summon(js.Store(), j); err != nil {
			js.note(fmt.Sprintf("%v; the jobs are kept, and your next berth command tries again", err))
		}
	}
}

// plan works out the future of jobs that share their past. It counts them under what the user should be told.
func (js *Jobs) plan(alike []*jobs.Job, mem *Mem, remarks map[string]int) future {
	j := alike[0]
	if _, err := os.Stat(j.Dir); err != nil {
		return future{err: fmt.Errorf("its folder is gone: %w", err)}
	}
	req, err := decodeRequest(j)
	if err != nil {
		return future{err: err}
	}
	req.Timeout = nil // it was for the first wait
	req.tieToSlurmStep()
	if mem != nil {
		req.setMem(*mem)
	}
	if err := req.checkAsk(); err != nil {
		return future{err: err}
	}

	f := future{environment: j.Environment, site: here()}
	env, err := js.Store().Environment(j.Environment)
	remark := ""
	switch {
	case errors.Is(err, os.ErrNotExist):
		env = ownEnvironment()
		remark = "no environment was kept for %s, so this shell's is used"
	case err != nil:
		return future{err: err}
	case !req.canStay(j.Site):
		env = moved(env)
		remark = "moving %s here, to " + strings.ReplaceAll(f.site.Host, "%", "%%") + " and the devices that this shell may use"
	case j.Site.OnThisMachine():
		f.site.Ledger = j.Site.Ledger
	}
	if remark != "" {
		f.err = req.chooseAnew()
	}
	if f.err == nil {
		f.err = req.checkFit(f.site)
	}
	if f.err == nil && remark != "" {
		remarks[remark] += len(alike)
		f.environment, f.err = js.Store().SaveEnvironment(env, len(alike))
	}
	f.request = req.encode()
	return f
}

func (req *request) setMem(mem Mem) {
	req.MemAuto = mem.Auto
	req.Mem = &mem.Bytes
	if mem.Auto {
		req.Mem = nil
	}
}

// canStay reports whether a job from a site can run here as it is.
func (req *request) canStay(from jobs.Site) bool {
	switch {
	case from.IsHere():
		return true
	case from.IsAllocation() || here().IsAllocation():
		return false
	case from.OnThisMachine() && from.Scope == here().Scope && req.OnHost:
		return true
	}
	devices, _ := req.devices(platform.Real())
	return !req.OnHost && len(devices) == len(req.Candidates)
}

// moved returns a job's environment with this process's account of where it runs.
func moved(env jobs.Environment) jobs.Environment {
	saysWhere := func(entry string) bool {
		return slices.ContainsFunc([]string{
			"SLURM_", "SLURMD_", "CUDA_VISIBLE_DEVICES=", "CUDA_DEVICE_ORDER=", "GPU_DEVICE_ORDINAL=", "ROCR_VISIBLE_DEVICES=",
			"NVIDIA_VISIBLE_DEVICES=", "HOSTNAME=", "TMPDIR=", ledger.EnvDir + "=",
		}, func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
	}
	own := ownEnvironment()
	where := slices.DeleteFunc(own.Variables, func(entry string) bool { return !saysWhere(entry) })
	own.Variables = append(slices.DeleteFunc(env.Variables, saysWhere), where...)
	return own
}

// chooseAnew chooses the job's devices among those that this process may use.
func (req *request) chooseAnew() error {
	r := &runner{Options: &req.Options, Output: Output{Stderr: io.Discard}, machine: platform.Real()}
	r.allotted = allotment.Read(allotment.Host(os.Environ()))
	r.claim = claim{bytes: r.mem()}
	req.Parent = ""
	if req.OnHost {
		return r.limitTime()
	}
	c, err := r.chooseDevices()
	if err != nil {
		return err
	}
	if c.noGPU != nil {
		return fmt.Errorf("it needs a GPU, and there is none here: %w; give this command where there is one", c.noGPU)
	}
	req.setChoice(c)
	return nil
}

// checkFit refuses a claim that could never be met.
func (req *request) checkFit(site jobs.Site) error {
	devices, err := req.devices(platform.Real())
	if err != nil {
		return nil // the driver may be found only in the job's own environment
	}
	ask := req.forLedger(devices, claim{bytes: req.mem()})
	ask.Independent = true
	return ledger.New(site.Ledger, nil).Vet(ask)
}
