package run

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/allotment"
)

const (
	// helperThreads keeps a wrapper or a dispatcher from having a thread for every core.
	helperThreads = 2
	// outputEndBytes is how much of a failed attempt's output is searched for the cause.
	outputEndBytes = 64 << 10
	// signalLag is how much later than its command a wrapper may get a signal that went to everything.
	signalLag = 100 * time.Millisecond
)

// A wrapper runs one attempt of a detached job.
type wrapper struct {
	*runner
	asked    *request
	socket   *os.File
	revision int // of the job when it was chosen to start
	choice   choice
	unfit    error // why the job cannot start, found while it had no lease
	logStart int64 // where this attempt's output begins

	interruptions *interruption
}

// Wrap is the process that [startWrapper] starts. It returns an error only if it could record
// nothing, and the job then still waits.
func Wrap(storeDir string) error {
	runtime.GOMAXPROCS(helperThreads)
	runtime.LockOSThread() // for detach.Inherit
	detach.KeepFilesBack()
	w := &wrapper{socket: os.NewFile(socketFile, "starter")}
	if err := w.prepare(jobs.StoreAt(storeDir)); err != nil {
		return err
	}
	defer w.record.close()

	type offer struct {
		handover
		lease *os.File
	}
	given, err := child.Await(w.relay, func(context.Context) (o offer, err error) {
		var message []byte
		message, o.lease, err = detach.Receive(w.socket)
		return o, errors.Join(err, json.Unmarshal(message, &o.handover))
	})
	if err != nil || given.lease == nil {
		return nil // dismissed
	}
	if err := detach.WriteTo(os.NewFile(logInputFile, "log")); err != nil {
		return err
	}
	w.claim = claim{bytes: given.Claim, why: given.Why, trim: given.Trim}
	g, err := w.adopt(given.lease)
	if err != nil {
		return w.refuse(g, err)
	}
	g.waited = given.Waited
	return w.execute(g)
}

// prepare does all that can be done before there is a lease.
func (w *wrapper) prepare(store jobs.Store) error {
	exported, _, err := detach.Receive(w.socket)
	if err != nil {
		return fmt.Errorf("berth starts this command itself: %w", err)
	}
	view, j, err := store.Import(exported)
	if err != nil {
		return err
	}
	w.revision = j.Number
	w.asked, err = decodeRequest(j)
	if err != nil {
		return err
	}
	w.asked.Args = j.Args
	w.runner = &runner{Options: &w.asked.Options, Output: Output{Stderr: os.Stderr, Quiet: w.asked.Quiet}, machine: platform.Real()}
	w.record = &recorder{store: store, view: view, job: j, say: w.say}

	if env, err := store.Environment(j.Environment); err == nil {
		detach.Inherit(env.Settings)
	}
	_ = os.Unsetenv(detach.EnvMark)
	if _, set := os.LookupEnv("PYTHONUNBUFFERED"); !set {
		_ = os.Setenv("PYTHONUNBUFFERED", "1") // Python holds back what it writes to a pipe
	}
	_ = os.Chdir(j.Dir) // for a driver on a relative LD_LIBRARY_PATH; adopt reports a failure
	w.allotted = allotment.Read(allotment.Host(os.Environ()))
	w.choice, w.unfit = w.chooseAgain()
	w.relay = child.NewRelay()
	w.interruptions = watchInterruptions()
	w.record.beacon, err = store.AnnounceWrapper(j.ID)
	w.rehearse()
	return err
}

// rehearse does ahead what is slow the first time, and would be a third of a hand-over.
func (w *wrapper) rehearse() {
	w.relay.CatchJobControl()
	_, _ = json.Marshal(handover{}) // the package studies each type once
	ledger.Rehearse()
	platform.Host().Info() // reads /proc/cpuinfo
}

// chooseAgain finds the job's devices as its own environment shows them.
func (w *wrapper) chooseAgain() (choice, error) {
	if w.asked.OnHost {
		return choice{devices: []driver.Device{platform.Host()}}, nil
	}
	c, err := choose(w.machine, w.allotted, w.Options)
	if err == nil && c.noGPU != nil {
		err = fmt.Errorf("the job was submitted for a GPU, and now there is none: %w", c.noGPU)
	}
	return c, err
}

// adopt takes the lease over, and checks that the command can still start.
func (w *wrapper) adopt(file *os.File) (g grant, err error) {
	j := w.record.snapshot()
	if w.unfit != nil {
		return g, errors.Join(w.unfit, file.Close())
	}
	g.choice = w.choice
	devices := w.choice.devices
	if !w.asked.OnHost {
		devices = append([]driver.Device{platform.Host()}, devices...) // for --ram
	}
	g.lease, err = ledger.New(j.Site.Ledger, w.warn).Adopt(file, ledger.Devices(devices...))
	if err != nil {
		return g, err
	}
	if err := os.Chdir(j.Dir); err != nil {
		return g, fmt.Errorf("the job's folder is gone: %w; put it back, and run 'berth retry %s'", err, j.ID)
	}
	w.command, err = child.Find(j.Args)
	return g, err
}

func (w *wrapper) stillWaits(next *jobs.Revision) bool { return next.Number == w.revision }

// refuse ends a job that cannot start.
func (w *wrapper) refuse(g grant, cause error) error {
	if g.lease != nil {
		g.lease.Release()
	}
	w.warn(cause.Error())
	detach.Flush(os.NewFile(logFinishedFile, "log"))
	_, err := w.record.change(func(next *jobs.Revision) bool {
		unchanged := w.stillWaits(next)
		endUnstarted(next, cause)
		return unchanged
	})
	return err
}

func (w *wrapper) execute(g grant) error {
	e := &execution{runner: w.runner, grant: g, slurmStep: w.asked.SlurmStep, outputEnd: w.outputEnd, onStart: w.acknowledge}
	began, err := e.begin(w.stillWaits)
	j := w.record.snapshot()
	if began && errors.Is(w.record.store.LockAttempt(j), fs.ErrExist) {
		began = false // another machine runs it, and its record will prevail
	}
	if !began {
		g.lease.Release()
		return err
	}
	_, w.logStart, _ = w.record.store.LogEnd(j, 0)
	if j.Attempts > 1 {
		w.say(fmt.Sprintf("attempt %d", j.Attempts))
	}
	e.run()
	w.explainSignal(e)
	e.announceRetry()
	detach.Flush(os.NewFile(logFinishedFile, "log"))
	if err := e.recordEnd(); err != nil || e.lostTo != "" {
		return err
	}
	w.passOn(j)
	return nil
}

func (w *wrapper) acknowledge() {
	_ = detach.Send(w.socket, nil, nil) // the job does not depend on its starter
	_ = w.socket.Close()
	j := w.record.snapshot()
	go func() { _ = w.record.store.Sync(j) }() // so that after a power cut it is lost, and not held
}

func (w *wrapper) outputEnd() []byte {
	detach.Drain()
	end, size, _ := w.record.store.LogEnd(w.record.snapshot(), outputEndBytes)
	own := max(0, min(size-w.logStart, int64(len(end))))
	return end[int64(len(end))-own:]
}

// explainSignal tells a job that failed from one that was ended with everything around it, by
// a shutdown or by SLURM. That one is lost, so that it is brought back with the others.
func (w *wrapper) explainSignal(e *execution) {
	if e.result.signal == syscall.SIGTERM && e.result.Cause == jobs.CauseSignal && !w.interruptions.seen.Load() {
		time.Sleep(signalLag)
	}
	e.interrupted = w.interruptions.seen.Load()
	switch {
	case e.result.Cause == jobs.CauseStranded || (e.interrupted && here().IsAllocation()):
		e.lostTo = jobs.CauseStranded
	case e.interrupted && detach.MachineIsStopping():
		e.lostTo = jobs.CauseReboot
	}
}

// passOn tells the dispatcher of the attempt's end. The job was as before when it began.
func (w *wrapper) passOn(before *jobs.Job) {
	store := w.record.store
	now := w.record.snapshot()
	sharesEnvironment := now.State == jobs.Done && jobs.IsShared(before.Environment)
	if now.State == jobs.Done && !sharesEnvironment {
		store.DropEnvironment(before.Environment)
	}
	wakeAfterEnd(store, now.Site, now.State == jobs.Waiting || sharesEnvironment)
}
