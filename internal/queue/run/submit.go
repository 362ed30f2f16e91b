package run

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/childenv"
	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/queue/sweep"
	"github.com/berth/berth/internal/text"
)

// A submitter is a berth run that stores detached jobs and returns.
type submitter struct {
	*runner
	store      jobs.Store
	jobs       []*jobs.Job
	submission jobs.Submission
	asked      *request
	choice     choice
	ledger     *ledger.Ledger
}

// submit stores the jobs, all or none, and returns once the first have started or are in line.
func (r *runner) submit() (err error) {
	s := &submitter{runner: r}
	if err := s.makeJobs(); err != nil {
		return err
	}
	s.store, err = jobs.DefaultStore()
	if err != nil {
		return err
	}
	if err := s.makeRequest(); err != nil {
		return err
	}
	if err := s.makeSubmission(); err != nil {
		return err
	}
	detach.KeepFilesBack()
	if err := s.checkProcesses(); err != nil {
		return err
	}
	lease, err := s.tryForLease()
	if err != nil {
		return err
	}
	view, err := s.save()
	if err != nil {
		if lease != nil {
			lease.Release()
		}
		return fmt.Errorf("nothing was submitted: %w; make room, or set XDG_STATE_HOME to a folder of yours that has some", err)
	}
	printed := s.report()
	s.setGoing(view, lease)
	s.store.Prune(time.Now())
	return printed
}

// expand returns the commands that the flags make.
func (r *runner) expand() ([]sweep.Job, error) {
	commands := [][]string{r.Args}
	if r.From != nil {
		var err error
		commands, err = readCommands(*r.From)
		if err != nil {
			return nil, fmt.Errorf("--from %s: %w", *r.From, err)
		}
	}
	return sweep.Expand(commands, r.Name, r.Params)
}

func readCommands(path string) ([][]string, error) {
	var file io.Reader = os.Stdin
	if path != "-" {
		opened, err := os.Open(path)
		if err != nil {
			return nil, errors.Unwrap(err) // the caller names the path
		}
		defer opened.Close()
		file = opened
	}
	return sweep.Read(file)
}

// preview is --dry-run.
func (r *runner) preview() error {
	expanded, err := r.expand()
	if err != nil {
		return err
	}
	commands := make([][]string, len(expanded))
	for i, job := range expanded {
		commands[i] = job.Args
	}
	return r.Previewed(commands)
}

func (s *submitter) makeJobs() error {
	expanded, err := s.expand()
	if err != nil {
		return err
	}
	var namer sweep.Namer
	found := map[string]bool{}
	for i, id := range jobs.NewIDs(len(expanded)) {
		args := expanded[i].Args
		if !found[args[0]] {
			if _, err := s.find(args); err != nil {
				return err
			}
			found[args[0]] = true
		}
		script := namer.Script(args)
		s.jobs = append(s.jobs, &jobs.Job{ID: id, Name: publicName(expanded[i].Name, script), Script: script, Args: args})
	}
	return nil
}

func (s *submitter) makeRequest() (err error) {
	parent := os.Getenv(ledger.EnvLease)
	if !s.namesGPUs() {
		leaveEnclosingJob()
	}
	s.readAllotment()
	s.claim = claim{bytes: s.mem()}
	s.choice, err = s.chooseDevices()
	if err != nil {
		return err
	}
	s.asked = s.newRequest(s.choice)
	s.asked.Parent = parent
	s.asked.tieToSlurmStep()
	s.ledger = ledger.New(here().Ledger, s.warn)
	ask := s.asked.forLedger(ledger.Devices(s.choice.devices...), s.claim)
	ask.Independent = true
	return s.ledger.Vet(ask)
}

// namesGPUs reports whether --devices does, by numbers that count within the present view.
func (o *Options) namesGPUs() bool {
	named, err := platform.Parse(valueOf(o.Devices))
	return err == nil && named.HasGPU()
}

// leaveEnclosingJob undoes what an enclosing berth run did to this process's environment.
// A detached job may outlive that one, and so is not confined to its GPUs.
func leaveEnclosingJob() {
	if os.Getenv(ledger.EnvLease) == "" {
		return
	}
	setEnviron(childenv.Outer(os.Environ()))
}

func setEnviron(env []string) {
	os.Clearenv()
	for _, entry := range env {
		name, value, _ := strings.Cut(entry, "=")
		_ = os.Setenv(name, value) // it refuses only an entry with no name
	}
}

func (s *submitter) makeSubmission() error {
	dir, err := os.Getwd()
	if err != nil {
		return fmt.Errorf("the job would have no folder to run in: %w; change to one that exists", err)
	}
	s.submission = jobs.Submission{Dir: dir, Group: s.group(), MaxRunning: valueOf(s.MaxRunning)}
	if first := s.jobs[0]; s.IsSweep() {
		s.submission.Sweep = first.ID
		if s.Group == nil {
			s.submission.Group = "sweep-" + first.ID[:5]
		}
	}
	if !s.hasDependencies() {
		return nil
	}
	others, err := Open(s.warn)
	if err != nil {
		return err
	}
	if err := others.resolveDependencies(&s.Submitting, &s.submission); err != nil {
		return err
	}
	if _, failed := others.Dependencies(&s.submission); failed != "" {
		s.warn(others.dependencyError(failed).Error())
	}
	return nil
}

// checkProcesses refuses the jobs if not even a dispatcher could be started for them.
func (s *submitter) checkProcesses() error {
	if s.store.Dispatcher(here()).IsAlive() {
		return nil
	}
	return detach.CheckRoom()
}

// tryForLease returns a lease if the one job can start at once with no dispatcher, or else nil.
func (s *submitter) tryForLease() (*ledger.Lease, error) {
	isPlain := !s.IsSweep() && s.Group == nil && !s.hasDependencies()
	othersWait := !s.store.Dispatcher(here()).HasLeft()
	if !s.noWait() && (!isPlain || othersWait) {
		return nil, nil
	}
	j := s.jobs[0]
	j.Submission = &s.submission
	devices := ledger.Devices(s.choice.devices...)
	s.claim = s.asked.claimOf(j, devices, func() []jobs.Run { return s.store.History(j.CommandKey()) })
	ask := s.asked.forLedger(devices, s.claim)
	identify(&ask, j, s.store.LatestRuns(j.CommandKey(), policy.History))
	lease, err := tryAcquire(s.ledger, ask)
	if errors.Is(err, ledger.ErrBusy) && !s.noWait() {
		return nil, nil
	}
	return lease, err
}

func (s *submitter) save() (*jobs.View, error) {
	key, err := s.store.SaveEnvironment(ownEnvironment(), len(s.jobs))
	if err != nil {
		return nil, err
	}
	view, err := s.store.Submit(s.submission, s.jobs, jobs.Revision{
		State: jobs.Waiting, Status: jobs.NoStatus, Site: here(), Request: s.asked.encode(), Environment: key,
		Arrived: int64(ledger.Now()), Claim: s.mem(),
	})
	if err != nil {
		s.store.DropEnvironment(key)
	}
	return view, err
}

func ownEnvironment() jobs.Environment {
	return jobs.Environment{Settings: detach.Settings(), Variables: os.Environ()}
}

func (s *submitter) report() error {
	ids := make([]string, len(s.jobs))
	for i, j := range s.jobs {
		ids[i] = j.ID
	}
	if err := s.Submitted(ids, s.submission.Group); err != nil {
		return fmt.Errorf("the ids could not be printed: %w; all was submitted, and 'berth ls' shows it", err)
	}
	if s.IsSweep() {
		group := ShellWord(s.submission.Group)
		s.say(fmt.Sprintf("submitted %s as group %s; see 'berth ls --group %[2]s'", text.Count(len(ids), "job"), group))
	}
	return nil
}

// setGoing starts the job that has a lease, or else leaves the jobs to the dispatcher.
func (s *submitter) setGoing(view *jobs.View, lease *ledger.Lease) {
	first := s.jobs[0]
	if lease != nil {
		w, err := startWrapper(view, first)
		if err != nil {
			lease.Release()
		} else if w.handOver(lease, handover{Claim: s.claim.bytes, Why: s.claim.why, Trim: s.claim.trim}) {
			return
		}
	}
	if log, err := s.store.OpenLog(first); err == nil { // so that tail -f can follow it at once
		_ = log.Close()
	}
	if err := summon(s.store, first); err != nil {
		s.warn(fmt.Sprintf("%v; the jobs are kept, and your next berth command tries again", err))
	}
}
