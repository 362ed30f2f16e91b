package run

// One attempt of a job: a command and a lease go in, and an outcome comes out. It knows
// nothing of the line, the job store or retries, which are its caller's.

import (
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/advice"
	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/childenv"
	"github.com/berth/berth/internal/queue/cudalimit"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/sizing"
	"github.com/berth/berth/internal/queue/torchenv"
	"github.com/berth/berth/internal/queue/watch"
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

// run runs the command to its end and gives up the lease. An error means that the
// command did not start.
func (a *attempt) run() (result, error) {
	lease := a.grant.lease
	defer lease.Release()
	devices, largest, err := a.grantedDevices()
	if err != nil {
		return result{}, err
	}
	mode := a.enforcement()
	limit, err := a.newLimit(mode, devices)
	if err != nil {
		return result{}, err
	}
	if limit != nil {
		defer limit.Close()
	}
	var files child.Files
	finishOutput := func() {}
	if a.outputEnd == nil {
		files, a.outputEnd = a.followStderr()
		if files.Stderr != nil {
			finishOutput = func() { a.outputEnd() }
		}
	}
	defer finishOutput()
	w := a.newWatch(mode, devices)
	around := watch.NewSurroundings(lease, a.machine, a.warn)

	var r result
	r.Devices = platform.Names(devices)
	// Said first, so that it comes before the command's own output.
	a.say(startMessage(devices, a.grant.waited))
	r.Started = time.Now()
	process, err := a.start(a.environ(devices, largest, a.claimSettings(mode, limit)...), files)
	if err != nil {
		return result{}, err
	}
	a.onStart(process.PID, r.Devices)
	e := a.wait(process, w, around, devices)
	r.Ended = time.Now()

	if e.Status != 0 && e.Over == nil {
		e.Intruders, e.KernelKilled = around.AtFailure()
	}
	leftovers := process.Leftovers()
	a.giveUpLease(leftovers)
	finishOutput() // before berth's last words, and after the lease, since the reader may be slow
	if len(leftovers) > 0 {
		a.warn(advice.Leftovers(leftovers, a.hasClaim(), lease.ID()))
	}
	e.Leftovers = len(leftovers) > 0
	e.Card = largest
	a.addEvidence(e, w, limit)
	return a.conclude(r, e, w), nil
}

// hasClaim reports whether the job has memory promised to it, or whole GPUs.
func (a *attempt) hasClaim() bool { return a.claim.bytes > 0 || a.grant.kind() != driver.CPU }

// grantedDevices returns the lease's devices, and the size of the largest.
func (a *attempt) grantedDevices() (devices []driver.Device, largest int64, err error) {
	devices = a.grant.leased()
	for _, d := range devices {
		total, _, err := d.Memory()
		if err != nil {
			return nil, 0, err
		}
		largest = max(largest, total)
	}
	return devices, largest, nil
}

// claimSettings returns the assignments that tell the command of its claim.
func (a *attempt) claimSettings(mode string, limit *cudalimit.Limit) []string {
	assignments := append(a.limitSettings(limit), ledger.EnvLease+"="+a.grant.lease.ID())
	shares := a.claim.bytes > 0 && mode != EnforceOff
	if a.grant.kind() != driver.CPU && (shares || a.MemAuto) {
		assignments = append(assignments, childenv.GrowOnDemand(a.allotted.Env)...)
	}
	return assignments
}

func (a *attempt) newWatch(mode string, devices []driver.Device) *watch.Watch {
	w := &watch.Watch{
		Lease: a.grant.lease, Devices: len(devices), Claim: a.claim.bytes,
		Enforce: mode != EnforceOff, Auto: a.MemAuto, Trim: a.claim.trim,
		Busy: func() bool { return false }, Say: a.say, Warn: a.warn, OnSettled: a.onSettled,
		Settler: sizing.Settler{After: a.claim.trim.After, Host: a.grant.kind() == driver.CPU},
	}
	// Under the driver's limit, only an attempt that has none yet can be given another size.
	w.Trim.Allowed = w.Trim.Allowed && (mode != EnforceDriver || a.claim.bytes == 0 || a.grant.kind() != driver.CUDA)
	if sensor, ok := devices[0].(driver.Sensor); ok && a.MemAuto && a.claim.bytes == 0 {
		w.Busy = func() bool { return sensor.Sense().Load > 0 } // on a whole GPU, the load is the job's
	}
	return w
}

// start starts the command with a descriptor that keeps the lease alive should
// this process be killed.
func (a *attempt) start(env []string, files child.Files) (*child.Process, error) {
	f, err := a.grant.lease.File()
	if err != nil {
		return nil, err
	}
	defer f.Close()
	files.Lease = f
	// Should this process be killed before it can record the pid, others then look for the command.
	if err := a.grant.lease.Starting(); err != nil {
		a.warn(err.Error())
	}
	process, err := a.relay.Start(a.command, env, files)
	if err != nil {
		return nil, err
	}
	if err := a.grant.lease.SetChild(process.PID); err != nil {
		a.warn(err.Error())
	}
	return process, nil
}

// wait watches the command until it has ended, and ends it if it must.
func (a *attempt) wait(
	process *child.Process, w *watch.Watch, around *watch.Surroundings, devices []driver.Device,
) *advice.Evidence {
	e := &advice.Evidence{}
	ended := make(chan struct{})
	var helpers sync.WaitGroup
	helpers.Go(func() {
		e.Over = w.Run(ended)
		if e.Over != nil {
			a.terminate(process, 0) // its victim may allocate at any moment
		}
	})
	helpers.Go(func() {
		select {
		case <-ended:
		case e.Stopped = <-a.stops:
			a.terminate(process, Grace)
		}
	})
	go around.Run(ended)
	defer time.AfterFunc(time.Second, keepHeapSmall).Stop()
	finishRecheck := recheckDriver(devices, func(err error) {
		a.warn(err.Error())
		a.terminate(process, Grace)
	})
	e.Status, e.Signal = process.Wait()
	if finishRecheck() != nil {
		e.Status, e.Signal = StatusFailed, 0
	}
	close(ended)
	helpers.Wait()
	if e.Status == 0 { // it finished before it could be ended
		e.Over = nil
	}
	return e
}

func (a *attempt) terminate(process *child.Process, grace time.Duration) {
	if _, err := child.Terminate(child.Target{Owner: proc.Self(), Child: process.ID}, nil, grace); err != nil {
		a.warn(err.Error())
	}
}

// giveUpLease ends the lease, or leaves it to the processes that the command left behind.
func (a *attempt) giveUpLease(leftovers []proc.Info) {
	lease := a.grant.lease
	if len(leftovers) == 0 {
		lease.Release()
		return
	}
	var pids []int
	for _, p := range leftovers {
		pids = append(pids, p.PID)
	}
	if err := lease.LeaveBehind(pids); err != nil {
		a.warn(err.Error())
	}
}

// addEvidence adds what was asked for and what the watch saw.
func (a *attempt) addEvidence(e *advice.Evidence, w *watch.Watch, limit *cudalimit.Limit) {
	e.OnHost = a.grant.kind() == driver.CPU
	e.Auto = a.MemAuto
	e.Again = a.record.snapshot().Raised
	e.Asked, e.Claim = a.claim.bytes, w.Claim
	e.Most = a.largestClaim(ledger.Devices(a.grant.devices...))
	if a.Cap && a.grant.kind() == driver.CUDA {
		e.Unseen = torchenv.ContextBytes // the cap sets that much aside, whatever the context took
	}
	e.Sampled, e.Unknown, e.Peak = w.Sampled, w.Unknown, w.Settler.Peak
	if w.Devices > 1 {
		e.PeakDevice = w.PeakDevice
	}
	if e.Status != 0 {
		e.Output = a.outputEnd()
	}
	if limit != nil {
		e.Refused = limit.Wanted()
	}
}

// conclude says how the attempt ended, and completes its result.
func (a *attempt) conclude(r result, e *advice.Evidence, w *watch.Watch) result {
	v := e.Judge()
	r.Status, r.signal = e.Status, e.Signal
	r.Cause, r.Need = v.Cause, v.Need
	r.Peak, r.PeakAt = e.Peak, w.Settler.PeakAt
	r.Claim = e.Claim
	r.Whole = e.Claim == 0 && !e.OnHost
	for _, warning := range v.Warnings {
		a.warn(warning)
	}
	a.say(endMessage(r) + "; " + v.Summary)
	return r
}

func startMessage(devices []driver.Device, waited time.Duration) string {
	message := "started on " + platform.NameList(devices)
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
