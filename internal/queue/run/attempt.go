package run

// One attempt of a job: a command and a lease go in, and an outcome comes out. It knows
// nothing of the line, the job store or retries, which are its caller's.

import (
	"fmt"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/torchenv"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text"
)

// An attempt is the specification of one run of a command.
type attempt struct {
	*runner
	grant grant

	// A cause that arrives on stops ends the command, with TERM and after [Grace] with
	// KILL, and becomes the outcome's. It may be nil.
	stops <-chan jobs.Cause
	// outputEnd returns the last bytes that this attempt wrote to its log. It is nil
	// unless the job is detached.
	outputEnd func() []byte

	onStart   func(pid int, devices []string) // the command exists, and has not been waited for
	onSettled func(peak int64)                // its peak has stopped growing
}

// A result is an outcome, and the signal that ended the command or 0.
type result struct {
	jobs.Outcome
	signal syscall.Signal
}

// run runs the command to its end and releases the lease. An error means that the
// command did not start.
func (a *attempt) run() (result, error) {
	lease := a.grant.lease
	defer lease.Release()
	devices, largest, err := a.grantedDevices()
	if err != nil {
		return result{}, err
	}
	var r result
	r.Devices = backends.Names(devices)
	r.Claim = a.claim.bytes
	r.Whole = a.claim.bytes == 0 && a.grant.kind() != driver.CPU

	// Said first, so that it comes before the command's own output.
	a.say(startMessage(devices, a.grant.waited))
	r.Started = time.Now()
	process, err := a.start(a.environ(devices, largest, ledger.EnvLease+"="+lease.ID()))
	if err != nil {
		return result{}, err
	}
	a.onStart(process.PID, r.Devices)

	w := &watch{names: r.Devices, claim: a.claim.bytes, warn: a.warn}
	ended := make(chan struct{})
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		w.run(lease.Used, ended)
	}()
	stopped := make(chan jobs.Cause, 1)
	command := proc.Identify(process.PID)
	go func() { stopped <- a.stopOnRequest(command, ended) }()
	finishRecheck := recheckDriver(devices, func(err error) {
		a.warn(err.Error())
		_, _ = child.Terminate(child.Target{Owner: proc.Self(), Child: command}, nil, Grace)
	})

	r.Status, r.signal = process.Wait()
	if finishRecheck() != nil {
		r.Status, r.signal = StatusFailed, 0
	}
	close(ended)
	r.Cause = <-stopped
	lease.Release()
	r.Ended = time.Now()
	<-watched

	if w.peaks != nil {
		r.Peak = slices.Max(w.peaks)
	}
	if r.Cause == "" {
		r.Cause = plainCause(r)
	}
	var extra int64
	if a.Cap && a.grant.kind() == driver.CUDA {
		extra = torchenv.ContextBytes // the cap sets that much aside, whatever the context took
	}
	a.say(endMessage(r) + "; " + w.summary(largest-devices[0].Info().Reserved, extra))
	return r, nil
}

// grantedDevices returns the lease's devices, and the size of the largest.
func (a *attempt) grantedDevices() (devices []driver.Device, largest int64, err error) {
	for _, granted := range a.grant.lease.Devices() {
		i := slices.IndexFunc(a.grant.devices, func(d driver.Device) bool { return d.Info().UUID == granted.UUID })
		total, _, err := a.grant.devices[i].Memory()
		if err != nil {
			return nil, 0, err
		}
		devices = append(devices, a.grant.devices[i])
		largest = max(largest, total)
	}
	return devices, largest, nil
}

// stopOnRequest ends the command if a cause arrives before it has ended, and returns that cause.
func (a *attempt) stopOnRequest(command proc.ID, ended <-chan struct{}) jobs.Cause {
	select {
	case <-ended:
		return ""
	case cause := <-a.stops:
		if _, err := child.Terminate(child.Target{Owner: proc.Self(), Child: command}, nil, Grace); err != nil {
			a.warn(err.Error())
		}
		return cause
	}
}

func plainCause(r result) jobs.Cause {
	switch {
	case r.signal != 0:
		return jobs.CauseSignal
	case r.Status != 0:
		return jobs.CauseExit
	}
	return ""
}

func startMessage(devices []driver.Device, waited time.Duration) string {
	message := "started on " + backends.NameList(devices)
	if waited > 0 {
		message += " after " + text.Duration(waited)
	}
	if devices[0].Info().Simulated {
		message += " (simulated)"
	}
	return message
}

func endMessage(r result) string {
	message := fmt.Sprintf("exit %d", r.Status)
	if r.signal != 0 {
		message += " (" + child.SignalName(r.signal) + ")"
	}
	return message + " after " + text.Duration(r.Ended.Sub(r.Started))
}

// start starts the command with a descriptor that keeps the lease alive should
// this process be killed.
func (a *attempt) start(env []string) (*child.Process, error) {
	f, err := a.grant.lease.File()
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
	process, err := a.relay.Start(a.command, env)
	if err != nil {
		return nil, err
	}
	if err := a.grant.lease.SetChild(process.PID); err != nil {
		a.warn(err.Error())
	}
	return process, nil
}
