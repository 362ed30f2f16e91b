// Package run is the life of a job: berth run, the dispatcher, and the commands that act on jobs.
//
// Each running job has a wrapper, a berth process that is its command's parent. For an attached
// job that is the user's own berth run, which also waits in line. A detached job is only a record
// until the user's dispatcher gets a lease for it, and hands that to a new wrapper. Everything
// that can be refused is refused before any waiting.
//
// From flags to a request:
//
//	run.go             the entry point, and berth's exit statuses
//	options.go         the flags, and their mistakes
//	devices.go         the devices that a job may be given
//	sizing.go          the claim of each attempt
//	request.go         all of that as it is stored, and as the ledger takes it
//
// From a request to a lease:
//
//	queue.go           waiting in line in this process
//	attached.go        an attached job, from its dependencies to its last retry
//	claim.go           berth claim, which holds a lease for a process that runs already
//	submit.go          storing detached jobs
//	wake.go            ringing the dispatcher, or starting one
//	dispatcher.go      its loop; lanes.go sorts its jobs, and dispatch_line.go puts them in line
//	dispatch_start.go  how it starts wrappers; handover.go is what it says to them
//	wrapper.go         a detached job's wrapper
//
// From a lease to an outcome, in either kind of wrapper:
//
//	execute.go         around an attempt: its record, its limits, and whether another follows
//	attempt.go         the attempt itself, with packages child, watch and advice
//	environ.go         the command's environment
//	enforce.go         the mode of --enforce, and the driver's limit
//	recheck.go         whether the driver still works
//	stderr.go          the end of an attached job's errors
//	recorder.go        the wrapper's hold on the job's record
//
// The commands that act on stored jobs:
//
//	lookup.go          finding the jobs that a command names
//	wait.go            berth wait, and following a log
//	cancel.go          berth cancel
//	requeue.go         berth hold, release and retry
//	explain.go         why a job waits, and its flags; shell.go quotes its command
package run

import (
	"errors"
	"io"
	"os"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/childenv"
	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/text"
)

// berth's own exit statuses, which are those of timeout(1).
const (
	StatusNoRoom = 124
	StatusFailed = 125
)

// statusCancelled is the status of a job that was cancelled before it started.
const statusCancelled = 128 + int(syscall.SIGTERM)

// Output is where berth's own words go.
type Output struct {
	Stderr    io.Writer
	Quiet     bool                                   // only warnings and errors
	Submitted func(ids []string, group string) error // prints the ids of detached jobs
	Previewed func(commands [][]string) error        // prints what --dry-run would have run
}

// A runner is one job on its way.
type runner struct {
	*Options
	Output
	command  child.Command
	claim    claim // what the present attempt asks for
	allotted *allotment.Job
	machine  *platform.Set
	relay    *child.Relay
	record   *recorder   // nil until the job has an id
	tap      *detach.Tap // for the next attempt; mostly nil
}

// An exit is how berth run ends: with a status, and perhaps because of a signal.
type exit struct {
	status int
	signal syscall.Signal
}

// Main does what the options ask, reports any error, and returns the exit status.
// It may instead replace this process, or end it by the signal that ended the job.
func Main(o *Options, out Output) int {
	allotment.ShowGPUsAgain()
	r := &runner{Options: o, Output: out, machine: platform.Real()}
	end, err := r.run()
	if err != nil {
		end.status, end.signal = statusOf(err)
		r.warn(err.Error())
	}
	if r.relay != nil {
		r.relay.Mirror(end.signal)
	}
	return end.status
}

func (r *runner) run() (exit, error) {
	if err := r.check(); err != nil {
		return exit{}, err
	}
	if r.DryRun {
		return exit{}, r.preview()
	}
	if r.Detaches() {
		return exit{}, r.submit()
	}
	var err error
	r.command, err = r.find(r.Args)
	if err != nil {
		return exit{}, err
	}
	r.readAllotment()
	if childenv.Execs(r.allotted, r.needsWrapper()) {
		return exit{}, r.execAsTask()
	}
	return r.runAttached()
}

func (r *runner) readAllotment() {
	r.allotted = allotment.Read(allotment.Host(os.Environ()))
	for _, warning := range r.allotted.Warnings {
		r.warn(warning)
	}
}

// keepHeapSmall is for a process that will wait or sample for long, whose garbage would grow to 4 MiB.
// At the start it would cost a collection.
func keepHeapSmall() { debug.SetGCPercent(30) }

func statusOf(err error) (status int, by syscall.Signal) {
	if e, ok := errors.AsType[*child.Interrupt](err); ok {
		return 128 + int(e.Signal), e.Signal
	}
	if e, ok := errors.AsType[*child.StartError](err); ok {
		return e.Status, 0
	}
	switch {
	case errors.Is(err, ledger.ErrCancelled):
		return statusCancelled, 0
	case errors.Is(err, ledger.ErrBusy):
		return StatusNoRoom, 0
	}
	return StatusFailed, 0
}

// say reports progress. A message that cannot be written must not harm the job.
func (r *runner) say(message string) {
	if !r.Quiet {
		r.warn(message)
	}
}

func (r *runner) warn(message string) { _, _ = io.WriteString(r.Stderr, line(message)) }

func line(message string) string {
	return "berth: " + text.Safe(strings.TrimPrefix(message, "berth: ")) + "\n"
}
