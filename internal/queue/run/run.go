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
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/childenv"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/torchenv"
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
	return r.hold(g)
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

// execAsTask replaces this process with a command that SLURM has already placed.
func (r *runner) execAsTask() error {
	if r.Devices != nil {
		r.warn("--devices is ignored: without --mem, a task of srun keeps the GPUs that SLURM gave it")
	}
	if r.GPUs != nil {
		if _, err := choose(r.machine, r.allotted, &Options{GPUs: r.GPUs}); err != nil {
			return err
		}
	}
	gpus := childenv.VisibleGPUs(r.allotted, r.machine)
	return r.command.Exec(with(childenv.Environ(r.allotted, r.Args, gpus), allocator(r.Options, r.allotted.Env, 0)...))
}

// environ returns the environment of a command on devices, of which the largest
// has total bytes.
func (r *runner) environ(devices []driver.Device, total int64) []string {
	gpus := len(devices)
	if devices[0].Info().Kind != driver.CUDA {
		gpus, total = 0, 0
	}
	visible, _ := visibility(devices, r.Indices) // vet has tried every candidate
	return with(childenv.Environ(r.allotted, r.Args, gpus), append(visible, allocator(r.Options, r.allotted.Env, total)...)...)
}

// hold runs the command under a lease.
func (r *runner) hold(g grant) (status int, by syscall.Signal, err error) {
	lease := g.lease
	var devices []driver.Device
	var largest int64
	for _, granted := range lease.Devices() {
		d := g.devices[slices.IndexFunc(g.devices, func(d driver.Device) bool { return d.Info().UUID == granted.UUID })]
		total, _, err := d.Memory()
		if err != nil {
			return 0, 0, err
		}
		devices, largest = append(devices, d), max(largest, total)
	}
	if err := r.accept(); err != nil {
		return 0, 0, err
	}
	// Said first, so that it comes before the command's own output.
	r.say(started(devices, g.waited))
	began := time.Now()
	p, err := r.start(lease, with(r.environ(devices, largest), ledger.EnvLease+"="+lease.ID()))
	if err != nil {
		return 0, 0, err
	}
	if r.supervisor != nil {
		if err := r.supervisor.Started(p.PID, deviceNames(devices)); err != nil {
			r.warn(err.Error())
		}
		r.supervisor.Dismiss()
	}

	w := &watch{names: deviceNames(devices), claim: r.bytes(), warn: r.warn}
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		w.run(lease.Used, stop)
	}()
	status, by = p.Wait()
	close(stop)
	lease.Release()
	took := time.Since(began)
	<-stopped

	end := fmt.Sprintf("exit %d", status)
	if by != 0 {
		end += " (" + child.SignalName(by) + ")"
	}
	var extra int64
	if r.Cap && g.kind() == driver.CUDA {
		extra = torchenv.ContextBytes // the cap sets that much aside, whatever the context took
	}
	r.say(fmt.Sprintf("%s after %s; %s", end, text.Duration(took), w.summary(largest-devices[0].Info().Reserved, extra)))
	return status, by, nil
}

func started(devices []driver.Device, waited time.Duration) string {
	s := "started on " + nameList(devices)
	if waited > 0 {
		s += " after " + text.Duration(waited)
	}
	if devices[0].Info().Simulated {
		s += " (simulated)"
	}
	return s
}

// start starts the command with a descriptor that keeps the lease alive should
// this process be killed.
func (r *runner) start(lease *ledger.Lease, env []string) (*child.Process, error) {
	f, err := lease.File()
	if err != nil {
		return nil, err
	}
	defer f.Close()
	// The first free number from ChildFD on, since the caller may use that one.
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD, ledger.ChildFD)
	if err != nil { // under a low ulimit -n
		fd, err = unix.FcntlInt(f.Fd(), unix.F_DUPFD, 10)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot pass the lease to the command: %w; raise ulimit -n", err)
	}
	defer unix.Close(fd)
	p, err := r.relay.Start(r.command, env)
	if err != nil {
		return nil, err
	}
	if err := lease.SetChild(p.PID); err != nil {
		r.warn(err.Error())
	}
	return p, nil
}
