// Package run is berth run: it checks a request, waits for room in the ledger,
// and stays with the command until it ends.
//
// Everything that can be refused is refused before any waiting. The lease is
// released as soon as the command has ended, before anything is printed.
package run

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"

	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/childenv"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/text"
)

// berth's own exit statuses, which are those of timeout(1).
const (
	StatusNoRoom = 124
	StatusFailed = 125
)

// Output is where berth's own words go.
type Output struct {
	Stderr    io.Writer
	Quiet     bool                  // only warnings and errors
	Submitted func(id string) error // prints the id of a detached job
}

// A runner is one job on its way.
type runner struct {
	*Options
	Output
	command    child.Command
	claim      claim // what the present attempt asks for
	allotted   *allotment.Job
	machine    *backends.Set
	relay      *child.Relay
	supervisor *jobs.Supervisor // nil unless the job is detached
}

// Main does what the options ask, reports any error, and returns the exit status.
// It may instead replace this process, or end it by the signal that ended the job.
func Main(o *Options, out Output) int {
	r := &runner{Options: o, Output: out, machine: backends.Real()}
	status, by, err := r.run()
	if err != nil {
		status, by = statusOf(err)
		if _, said := errors.AsType[*jobs.RefusedError](err); !said {
			r.warn(err.Error())
		}
	}
	if r.supervisor != nil {
		if err := r.supervisor.End(status); err != nil {
			r.warn(err.Error())
		}
	} else if r.relay != nil {
		r.relay.Mirror(by)
	}
	return status
}

func statusOf(err error) (status int, by syscall.Signal) {
	if e, ok := errors.AsType[*child.Interrupt](err); ok {
		return 128 + int(e.Signal), e.Signal
	}
	if e, ok := errors.AsType[*child.StartError](err); ok {
		return e.Status, 0
	}
	if e, ok := errors.AsType[*jobs.RefusedError](err); ok {
		return e.Status, 0
	}
	if errors.Is(err, ledger.ErrBusy) {
		return StatusNoRoom, 0
	}
	return StatusFailed, 0
}

// say reports progress. A message that cannot be written must not harm the job.
func (r *runner) say(message string) {
	if !r.Quiet {
		_, _ = io.WriteString(r.Stderr, line(message))
	}
}

func (r *runner) warn(message string) {
	_, _ = io.WriteString(r.Stderr, line(message))
	if r.supervisor != nil {
		_, _ = io.WriteString(r.supervisor.Submitter(), line(message))
	}
}

func line(message string) string {
	return "berth: " + text.Safe(strings.TrimPrefix(message, "berth: ")) + "\n"
}

func (r *runner) run() (status int, by syscall.Signal, err error) {
	if err := r.check(); err != nil {
		return 0, 0, err
	}
	if r.command, err = r.find(); err != nil {
		return 0, 0, err
	}
	if r.Detach {
		if r.supervisor, err = jobs.Supervise(r.name()); err != nil {
			return 0, 0, err
		} else if r.supervisor == nil {
			return 0, 0, r.submit()
		}
	}
	r.allotted = allotment.Read(allotment.Host(os.Environ()))
	for _, warning := range r.allotted.Warnings {
		r.warn(warning)
	}
	if childenv.Execs(r.allotted, r.Mem != nil) && !r.Detach {
		return 0, 0, r.execAsTask()
	}

	r.relay = child.NewRelay()
	r.claim = r.firstClaim(r.Args, "", func() []jobs.Run { return nil })
	g, err := child.Await(r.relay, r.apply)
	if g.lease != nil {
		defer g.lease.Release()
	}
	switch {
	case err != nil:
		return 0, 0, err
	case g.lease == nil:
		return 0, 0, r.command.Exec(r.environ(g.devices, 0))
	}
	if err := r.accept(); err != nil {
		return 0, 0, err
	}
	a := &attempt{runner: r, grant: g, onStart: r.noteStart, onSettled: func(int64) {}}
	result, err := a.run()
	return result.Status, result.signal, err
}

func (r *runner) noteStart(pid int, devices []string) {
	if r.supervisor == nil {
		return
	}
	if err := r.supervisor.Started(pid, devices); err != nil {
		r.warn(err.Error())
	}
	r.supervisor.Dismiss()
}

func (r *runner) submit() error {
	store, err := jobs.DefaultStore()
	if err != nil {
		return err
	}
	id := ledger.NewID()
	if err := store.Submit(id, os.Args[1:], r.Stderr); err != nil {
		return err
	}
	if err := r.Submitted(id); err != nil {
		return fmt.Errorf("job %s was submitted, but its id could not be printed: %w", id, err)
	}
	return nil
}
