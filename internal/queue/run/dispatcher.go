package run

// The dispatcher stands in line for one user's detached jobs in one site, and starts a wrapper
// for each lease that it gets. It keeps nothing that is not in the store, so it may be killed at
// any moment, and it leaves when no job waits. Each turn of its loop does four things:
//
//  1. It reads what has changed, and sorts the waiting jobs into lanes.
//  2. It ends or holds the jobs that can no longer start.
//  3. It puts the first jobs of each lane in line (dispatch_line.go).
//  4. It sleeps until one is granted, it is rung or a second has passed, and starts
//     the one that was granted (dispatch_start.go).

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

// tick is the longest that a dispatcher sleeps. By then it notices what nobody rings it for,
// such as a killed wrapper or a job's end on another machine.
const tick = time.Second

type dispatcher struct {
	store   jobs.Store
	site    jobs.Site
	machine *platform.Set
	queue   *ledger.Queue
	beacon  *jobs.Beacon
	began   time.Time

	view    *jobs.View
	lanes   *lanes
	running map[string]string     // the group of each job in one that runs, anywhere
	limits  map[string]groupLimit // by group
	inLine  map[string]*waiter    // by job
	checked time.Time             // when it last looked for lost jobs

	starter

	bell        chan struct{}
	asked       atomic.Bool // a command waits for an answer
	stopping    atomic.Bool
	startFailed atomic.Bool // the latest wrapper did not start its command, and is about to end
}

// A groupLimit is the --max-running of the latest submission to a group that gave one.
type groupLimit struct {
	running   int
	submitted time.Time
}

// Dispatch is the process that [startDispatcher] starts.
func Dispatch(storeDir, ledgerDir string) error {
	runtime.GOMAXPROCS(helperThreads)
	d := &dispatcher{
		store: jobs.StoreAt(storeDir), site: jobs.Here(ledgerDir), machine: platform.Real(), began: time.Now(),
		inLine: map[string]*waiter{}, starter: newStarter(), bell: make(chan struct{}, 1),
	}
	d.listen()
	d.queue = ledger.New(ledgerDir, nil).NewQueue()
	defer d.queue.Close()
	for {
		if _, err := os.Stat(storeDir); err != nil {
			return err
		}
		var err error
		d.beacon, err = d.store.AnnounceDispatcher(d.site)
		if errors.Is(err, jobs.ErrPresent) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := d.serve(); err != nil {
			return err // its presence stays, so that the next wrapper to end starts another
		}
		d.beacon.Leave()
		if err := d.update(); err != nil || len(d.lanes.byKey) == 0 || d.stopping.Load() {
			return err
		}
	}
}

func (d *dispatcher) listen() {
	signals := make(chan os.Signal, 8)
	// Catching HUP and INT also gives the jobs their default action, had this process inherited them as ignored.
	signal.Notify(signals, signalAnswer, signalChanged, syscall.SIGCHLD, syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM)
	d.asked.Store(true)
	go func() {
		for sig := range signals {
			switch sig {
			case signalAnswer:
				d.asked.Store(true)
			case syscall.SIGINT, syscall.SIGTERM:
				d.stopping.Store(true)
			case syscall.SIGCHLD:
				if !d.startFailed.Load() {
					continue // it can be reaped later, and a hand-over may be under way
				}
			}
			d.ringSelf()
		}
	}()
}

var errStopped = errors.New("the dispatcher was told to stop")

// serve returns nil when no job waits.
func (d *dispatcher) serve() error {
	defer d.dismissSpare()
	for {
		mustAnswer := d.asked.Swap(false)
		looked := time.Now()
		d.reap()
		if err := d.update(); err != nil {
			return err
		}
		if d.stopping.Load() {
			return d.stop()
		}
		if err := d.checkNowAndThen(); err != nil {
			return err
		}
		ready, wakeAt := d.readyLanes()
		if len(d.lanes.byKey) == 0 && len(d.starting) == 0 {
			d.setLine(nil)
			return nil
		}
		d.setLine(pickForLine(ready, d.roomInGroup, int(time.Since(d.began)/tick)))
		d.tendSpare(ready)
		if mustAnswer {
			wakeAt = looked
		}
		d.awaitGrant(wakeAt)
		if mustAnswer {
			d.beacon.SetLooked(looked)
		}
	}
}

// stop is for a dispatcher that got SIGTERM. From SLURM that means that the allocation is
// ending, and nothing more may start in it, whoever starts another dispatcher.
func (d *dispatcher) stop() error {
	if !d.site.IsAllocation() {
		return errStopped
	}
	for _, l := range d.lanes.byKey {
		d.strand(l)
	}
	return nil
}

// update brings the lanes up to date with the store.
func (d *dispatcher) update() error {
	if d.view != nil {
		if err := d.view.Read(); err != nil {
			return err
		}
	}
	if d.view == nil || d.view.OutOfDate() {
		if err := d.load(); err != nil {
			return err
		}
	}
	changes := d.view.TakeChanges()
	for _, j := range changes {
		d.file(j)
	}
	d.view.DropUnusedEnvironments()
	if len(changes) > 5000 {
		debug.FreeOSMemory()
	}
	return nil
}

func (d *dispatcher) load() (err error) {
	d.view, err = d.store.LoadLean()
	d.lanes = newLanes()
	d.running = map[string]string{}
	d.limits = map[string]groupLimit{}
	return err
}

// file puts a job that has changed where it now belongs.
func (d *dispatcher) file(j *jobs.Job) {
	d.lanes.remove(j)
	delete(d.running, j.ID)
	if start := d.starting[j.ID]; start != nil && start.revision != j.Number {
		delete(d.starting, j.ID)
		delete(d.failures, j.ID)
	}
	if j.MaxRunning > 0 && !j.State.Over() && !j.Submitted.Before(d.limits[j.Group].submitted) {
		d.limits[j.Group] = groupLimit{j.MaxRunning, j.Submitted}
	}
	switch {
	case j.State == jobs.Running || d.starting[j.ID] != nil:
		if j.Group != "" {
			d.running[j.ID] = j.Group
		}
	case j.State.Queued() && !j.Attached && j.Site == d.site && !j.IsVersion1():
		if err := d.lanes.add(j); err != nil {
			d.fail([]*jobs.Job{j}, err)
		}
	}
}

var errDeleted = errors.New("the dispatcher's presence has been deleted")

func (d *dispatcher) checkNowAndThen() error {
	if time.Since(d.checked) < tick {
		return nil
	}
	d.checked = time.Now()
	if d.beacon.IsDeleted() {
		return errDeleted
	}
	if err := d.view.FindLost(); err != nil {
		return err
	}
	err := d.update()
	d.forgetIdleGroups()
	return err
}

// forgetIdleGroups lets a group's name be used again without its old limit.
func (d *dispatcher) forgetIdleGroups() {
	active := map[string]bool{}
	for _, group := range d.running {
		active[group] = true
	}
	for key := range d.lanes.byKey {
		active[key.group] = true
	}
	for group := range d.limits {
		if !active[group] {
			delete(d.limits, group)
		}
	}
}

// readyLanes ends the jobs that can no longer start. It returns the lanes that may be in
// line, in their turn, and when to look again at the latest.
func (d *dispatcher) readyLanes() (ready []*lane, wakeAt time.Time) {
	now := time.Now()
	wakeAt = now.Add(tick)
	for _, l := range d.lanes.byKey {
		if detach.HasEnded(l.asked.SlurmStep) {
			d.strand(l)
			continue
		}
		if !d.isUnblocked(l) {
			continue
		}
		for _, moment := range []time.Time{d.enforceTimeout(l, now), l.notBefore} {
			if moment.After(now) && moment.Before(wakeAt) {
				wakeAt = moment
			}
		}
		if len(l.waiting) > 0 && !now.Before(l.notBefore) {
			ready = append(ready, l)
		}
	}
	slices.SortFunc(ready, byTurn)
	return ready, wakeAt
}

func (d *dispatcher) isUnblocked(l *lane) bool {
	if l.key.after == nil || !l.unblocked.IsZero() {
		return true
	}
	pending, failed := d.view.Dependencies(l.key.after)
	switch {
	case failed != "":
		d.fail(l.jobs(), dependencyError(failed, failed))
	case pending == "":
		l.unblocked = time.Now()
	}
	return !l.unblocked.IsZero()
}

// enforceTimeout ends the jobs that have waited past --timeout, and returns when the next one will have.
func (d *dispatcher) enforceTimeout(l *lane, now time.Time) (next time.Time) {
	timeout := valueOf(l.asked.Timeout)
	if timeout == 0 {
		return next
	}
	var late []*jobs.Job
	for _, e := range l.waiting {
		next = l.waitingSince(e.job).Add(timeout)
		// A job gets one look at the line, however short its timeout.
		if next.After(now) || (late == nil && d.inLine[e.job.ID] == nil && now.Sub(next) < tick) {
			break
		}
		late = append(late, e.job)
	}
	d.fail(late, errtext.Newf(ledger.ErrBusy, "gave up after waiting %s", text.Duration(timeout)))
	return next
}

func (l *lane) waitingSince(j *jobs.Job) time.Time {
	if l.unblocked.After(j.At) {
		return l.unblocked
	}
	return j.At
}

// fail ends waiting jobs, and says why in their logs.
func (d *dispatcher) fail(waiting []*jobs.Job, cause error) {
	d.change(waiting, func(j *jobs.Job, next *jobs.Revision) {
		d.log(j, cause.Error())
		endUnstarted(next, cause)
	})
}

// strand holds the jobs of a lane whose allocation is over.
func (d *dispatcher) strand(l *lane) {
	d.change(l.jobs(), func(_ *jobs.Job, next *jobs.Revision) {
		next.State = jobs.Held
		next.Cause = jobs.CauseStranded
	})
}

// change edits those of the jobs that still wait as the dispatcher last saw them. If the store
// refuses, they go on waiting, and the next turn tries again.
func (d *dispatcher) change(waiting []*jobs.Job, edit func(*jobs.Job, *jobs.Revision)) {
	if len(waiting) == 0 {
		return
	}
	seen := make(map[*jobs.Job]int, len(waiting))
	for _, j := range waiting {
		seen[j] = j.Number
	}
	changed, _ := d.view.Change(waiting, func(j *jobs.Job, next *jobs.Revision) bool {
		if j.Number != seen[j] || !j.State.Queued() {
			return false
		}
		edit(j, next)
		return true
	})
	for _, j := range changed {
		d.lanes.remove(j)
	}
	if len(changed) > 0 {
		d.ringSelf() // other jobs may have come after these
	}
}

func (d *dispatcher) ringSelf() {
	select {
	case d.bell <- struct{}{}:
	default:
	}
}

// log writes one of berth's messages to a job's log, if it can.
func (d *dispatcher) log(j *jobs.Job, message string) {
	if log, err := d.store.OpenLog(j); err == nil {
		_, _ = io.WriteString(log, line(message))
		_ = log.Close()
	}
}

// awaitGrant deals with the ledger's next answer, unless the bell rings or wakeAt comes first.
func (d *dispatcher) awaitGrant(wakeAt time.Time) {
	ctx, cancel := context.WithDeadline(context.Background(), wakeAt)
	listened := make(chan struct{})
	go func() {
		defer close(listened)
		select {
		case <-d.bell:
			cancel()
		case <-ctx.Done():
		}
	}()
	id, lease, err := d.queue.Next(ctx)
	if id == "" {
		<-ctx.Done() // a ledger that cannot be read is tried again at the next turn
	}
	cancel()
	<-listened
	if id != "" {
		d.answered(id, lease, err)
	}
}
