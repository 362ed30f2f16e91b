package run

// Cancelling. A job that has no wrapper is cancelled in the store alone. One that has is first
// marked there, so that its wrapper records it as cancelled and does not try it again, and then
// its processes are ended. What is not in the user's store is found and marked in the ledger.

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/system/users"
	"github.com/berth/berth/internal/text"
)

// Grace is how long a job that is ended has between SIGTERM and SIGKILL.
const Grace = 10 * time.Second

type canceller struct {
	store      *Jobs // nil if it cannot be read
	grace      time.Duration
	ledger     *ledger.Ledger
	leases     map[string]ledger.Job
	unreadable error          // why leases may lack some
	all        []child.Target // any of them may run inside one that is cancelled

	// The waiters go first, or they would start in the room that the others leave.
	waiters, runners map[string]child.Target

	mu      sync.Mutex
	notes   []string
	refused refusals
}

// Cancel ends the jobs with the given ids and returns when they are gone. One that cannot be
// cancelled does not save the others. The store may be nil.
func Cancel(store *Jobs, ids []string, grace time.Duration, note func(string)) error {
	c := &canceller{store: store, grace: grace, ledger: ledger.New(ledger.DefaultDir(), note)}
	c.waiters = map[string]child.Target{}
	c.runners = map[string]child.Target{}
	var stored []*jobs.Job
	var others []string
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		if store != nil && store.Job(id) != nil {
			stored = append(stored, store.Job(id))
		} else {
			others = append(others, id)
		}
	}
	cancelled := c.cancelInStore(stored)
	c.readLeases()
	for _, j := range stored {
		if !cancelled[j] {
			c.aimAtJob(j)
		}
	}
	for _, id := range others {
		c.aimAtLease(id)
	}
	total := len(cancelled) + len(c.waiters) + len(c.runners)
	c.terminate(c.waiters)
	c.terminate(c.runners)
	if len(c.notes) > mostOffered {
		c.notes = []string{fmt.Sprintf("cancelled %s", text.Count(total, "job"))}
	}
	for _, message := range c.notes {
		note(message)
	}
	return c.refused.err()
}

func (c *canceller) report(message string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.refused = append(c.refused, err)
	} else {
		c.notes = append(c.notes, message)
	}
}

// cancelInStore marks the jobs that have a wrapper, and cancels and returns the others.
func (c *canceller) cancelInStore(stored []*jobs.Job) (cancelled map[*jobs.Job]bool) {
	if len(stored) == 0 {
		return nil
	}
	cancelled = map[*jobs.Job]bool{}
	changed, err := c.store.Change(stored, func(j *jobs.Job, next *jobs.Revision) bool {
		hasWrapper := j.State == jobs.Running || (j.Attached && j.State != jobs.Held)
		switch {
		case j.State.Over() || (j.State != jobs.Held && !j.Site.OnThisKernel()):
			return false
		case hasWrapper:
			next.Cancelling = true
			return proc.Visible(j.Wrapper)
		}
		next.State = jobs.Cancelled
		next.Status = statusCancelled
		next.Cause = ""
		return true
	})
	if err != nil {
		c.report("", fmt.Errorf("cannot record the cancellation: %w", err))
	}
	sites := map[jobs.Site]bool{}
	for _, j := range changed {
		if j.State == jobs.Cancelled {
			cancelled[j] = true
			sites[j.Site] = true
			c.report("cancelled job "+j.ID, nil)
		}
	}
	for site := range sites {
		inform(c.store.Store(), site)
	}
	return cancelled
}

func (c *canceller) readLeases() {
	var live []ledger.Job
	live, c.unreadable = c.ledger.Jobs()
	c.leases = map[string]ledger.Job{}
	for _, j := range live {
		// Anyone can write a record with any id, so the user's own comes first.
		old, taken := c.leases[j.ID]
		isOwn := j.UID == os.Geteuid()
		if !taken || (isOwn && old.UID != j.UID) || (old.UID == j.UID && j.State == ledger.Running) {
			c.leases[j.ID] = j
		}
		if j.State == ledger.Running && !j.Dispatched {
			c.all = append(c.all, child.Target{Owner: j.Owner, Child: j.Child})
		}
	}
}

func (c *canceller) aimAtJob(j *jobs.Job) {
	lease, listed := c.leases[j.ID]
	hasLease := listed && lease.UID == os.Geteuid() && lease.State == ledger.Running && !lease.Dispatched
	switch {
	case j.State.Over() && hasLease && len(lease.Others) > 0: // it has left processes behind
		c.aim(j.ID, child.Target{Others: lease.Others, Lease: j.ID}, true)
	case j.State.Over():
		c.report(fmt.Sprintf("job %s has already ended", j.ID), nil)
	case !j.Site.OnThisKernel():
		c.report("", fmt.Errorf("job %s is %s on %s; cancel it there", j.ID, j.State, j.Site))
	case j.Wrapper != proc.ID{} && !proc.Visible(j.Wrapper):
		c.report("", fmt.Errorf("job %s is %s outside this container, on %s; cancel it there", j.ID, j.State, j.Site))
	case j.State == jobs.Running || j.Attached || j.IsVersion1():
		target := child.Target{Owner: j.Wrapper, Child: c.awaitCommand(j), Lease: j.ID}
		if hasLease {
			target.Others = lease.Others
		}
		c.aim(j.ID, target, j.State == jobs.Running)
	}
}

// awaitCommand returns a job's command. One that has only just been recorded as running is given a moment to exist.
func (c *canceller) awaitCommand(j *jobs.Job) proc.ID {
	for deadline := time.Now().Add(time.Second); ; time.Sleep(5 * time.Millisecond) {
		command := c.store.Command(j)
		_, hasWrapper := proc.Find(j.Wrapper)
		if command != (proc.ID{}) || j.State != jobs.Running || !hasWrapper || time.Now().After(deadline) {
			return command
		}
	}
}

func (c *canceller) aim(id string, target child.Target, running bool) {
	if running {
		c.runners[id] = target
	} else {
		c.waiters[id] = target
	}
}

// aimAtLease is for a program's own claim, a job in another store, and root's cancelling of any job.
func (c *canceller) aimAtLease(id string) {
	lease, listed := c.leases[id]
	target := child.Target{Owner: lease.Owner, Child: lease.Child, Others: lease.Others, Lease: id}
	switch {
	case !listed && c.unreadable != nil:
		c.report("", c.unreadable)
	case !listed:
		c.report("", c.unknown(id))
	case lease.UID != os.Geteuid() && os.Geteuid() != 0:
		c.report("", fmt.Errorf("job %s belongs to another user (%s); you can cancel only your own", id, users.Name(lease.UID)))
	case !proc.Visible(lease.Owner) && !lease.Dispatched:
		c.report("", fmt.Errorf("job %s runs outside this container; cancel it there", id))
	case !belongsTo(target, lease.UID):
		c.report("", fmt.Errorf("the record of job %s names a process that is not its user's; end the job with kill", id))
	default:
		if err := c.ledger.Cancel(id); err != nil && !errors.Is(err, fs.ErrNotExist) {
			c.report("", fmt.Errorf("job %s: %w", id, err))
			return
		}
		switch {
		case lease.Dispatched: // its owner stands in line for other jobs too
			c.report("cancelled job "+id, c.awaitLeaving(id))
		case lease.ForPID: // the process that it is held for is the user's own, such as a notebook
			if holder, found := proc.Find(lease.Owner); found {
				_ = syscall.Kill(holder.PID, syscall.SIGTERM)
			}
			c.report("cancelled claim "+id, c.awaitLeaving(id))
		default:
			c.aim(id, target, lease.State == ledger.Running)
		}
	}
}

func (c *canceller) unknown(id string) error {
	offer := ""
	if c.store != nil {
		if j := c.store.isGroup(id); j != nil {
			return fmt.Errorf("%s is a group, not a job; write --group %[1]s", ShellWord(j.Group))
		}
		offer = Offer(slices.DeleteFunc(c.store.Known(), func(j Known) bool { return j.Over }), id)
	}
	return fmt.Errorf("there is no job %q; 'berth ls' and 'berth top' list the ids%s", id, offer)
}

// belongsTo reports whether every process that a target names is a user's. A record may say
// anything, and root must not be led by one to signal someone else.
func belongsTo(t child.Target, uid int) bool {
	return !slices.ContainsFunc(append([]proc.ID{t.Owner, t.Child}, t.Others...), func(id proc.ID) bool {
		process, found := proc.Find(id)
		owner, known := proc.Owner(process.PID)
		return found && known && owner != uid
	})
}

func (c *canceller) awaitLeaving(id string) error {
	for deadline := time.Now().Add(Grace); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if _, listed := liveLease(id); !listed {
			return nil
		}
	}
	return fmt.Errorf("job %s is marked as cancelled, but its berth process does not answer", id)
}

func (c *canceller) terminate(targets map[string]child.Target) {
	var wg sync.WaitGroup
	for id, target := range targets {
		wg.Go(func() {
			switch killed, err := child.Terminate(target, c.all, c.grace); {
			case err != nil:
				c.report("", fmt.Errorf("job %s: %w", id, err))
			case killed:
				c.report(fmt.Sprintf("cancelled job %s; it outlasted SIGTERM by %s and was killed", id, text.Duration(c.grace)), nil)
			default:
				c.report("cancelled job "+id, nil)
			}
		})
	}
	wg.Wait()
}
