package child

// A job is more than its command: the command starts processes, and those may outlive their
// parents. The wrapper adopts such orphans, so while it lives the job is the tree below it. Once
// the wrapper is gone, the job is what is left below the processes that were recorded, and those
// of the user's processes that have the job's id in their environment.

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/berth/berth/internal/system/proc"
)

// leaseVariable is the ledger's EnvLease, which every process of a job inherits.
const leaseVariable = "BERTH_LEASE"

// A Target is a job as another process knows it.
type Target struct {
	Owner  proc.ID   // the wrapper, or a program that holds a lease by itself
	Child  proc.ID   // the wrapper's command, or zero before it starts
	Others []proc.ID // processes that the command left behind
	Lease  string    // the job's id, by which its processes are found if the wrapper is dead; may be ""
}

const (
	endPoll = 20 * time.Millisecond
	// wrapperTime is how long a wrapper may take to record the status after its job is killed.
	wrapperTime = 30 * time.Second
)

// Terminate sends SIGTERM once to each process of the target, and SIGKILL to those that are left
// after grace; with no grace, it sends SIGKILL alone. It returns when all have ended, and reports
// whether any had to be killed.
//
// A wrapper is spared, so that it can report the status. So are those of others, the jobs that
// may run inside this one, since they would pass the signal on. The caller may be the wrapper.
func Terminate(t Target, others []Target, grace time.Duration) (killed bool, err error) {
	wrappers := map[int]bool{}
	for _, job := range append(slices.Clone(others), t) {
		if owner, ok := proc.Find(job.Owner); ok && job.Child != (proc.ID{}) {
			wrappers[owner.PID] = true
		}
	}
	f := t.family()
	if grace > 0 {
		f.signal(syscall.SIGTERM, func(p proc.Info) bool { return !wrappers[p.PID] })
	}
	for start := time.Now(); ; time.Sleep(endPoll) {
		f.update()
		if len(f.others()) == 0 {
			return killed, nil
		}
		f.signal(syscall.SIGCONT, func(p proc.Info) bool { return p.Stopped })
		late := time.Since(start) - grace
		if late > 2*wrapperTime {
			return killed, fmt.Errorf("processes %v outlive SIGKILL; they belong to another user, or are stuck in a driver",
				slices.Sorted(maps.Keys(f.members)))
		}
		if late >= 0 && f.signal(syscall.SIGKILL, func(p proc.Info) bool { return !wrappers[p.PID] || late > wrapperTime }) {
			killed = true
		}
	}
}

// A family is the live processes of a job. A member stays one when its parent ends.
type family struct {
	members map[int]proc.Info
	// A shell that became the wrapper by exec may have had children of its own. So the branches
	// that started before the command are not the job's.
	command proc.Info
}

func (t Target) family() *family {
	f := &family{members: map[int]proc.Info{}}
	for _, id := range append([]proc.ID{t.Owner, t.Child}, t.Others...) {
		if p, ok := proc.Find(id); ok {
			f.members[p.PID] = p
		}
	}
	_, wrapperLives := proc.Find(t.Owner)
	if !wrapperLives && t.Lease != "" {
		f.addByLease(t)
	}
	command, found := proc.Find(t.Child)
	if !found {
		command = proc.Info{PID: t.Child.PID, Start: cmp.Or(t.Child.Start, proc.Self().Start)}
	}
	if wrapperLives {
		f.command = command
	}
	if t.Child != (proc.ID{}) || !wrapperLives {
		f.update()
	}
	return f
}

// addByLease adds the processes that have the target's id in their environment. A user who is
// not root can see only their own, and root takes only root's, since anyone can set a variable.
func (f *family) addByLease(t Target) {
	for _, p := range proc.WithVariable(leaseVariable + "=" + t.Lease) {
		uid, known := proc.Owner(p.PID)
		if known && uid == os.Getuid() && p.PID != os.Getpid() && !isDetachedBerth(p) {
			f.members[p.PID] = p
		}
	}
}

// update drops the members that have ended and adds the descendants of the rest.
func (f *family) update() {
	for pid, p := range f.members {
		delete(f.members, pid)
		if now, ok := refresh(p); ok {
			f.members[pid] = now
		}
	}
	notOurs := func(pid int) bool {
		p, _ := proc.Stat(pid)
		return p.Before(f.command) || isDetachedBerth(p)
	}
	for _, p := range slices.Collect(maps.Values(f.members)) {
		if _, belowMember := f.members[p.Parent]; belowMember {
			continue
		}
		for _, pid := range proc.Tree(p.PID, notOurs) {
			if info, ok := proc.Stat(pid); ok && !info.Zombie {
				f.members[pid] = info
			}
		}
	}
}

// others returns the members but for this process, oldest first.
func (f *family) others() []proc.Info {
	members := slices.SortedFunc(maps.Values(f.members), proc.CompareAge)
	return slices.DeleteFunc(members, func(p proc.Info) bool { return p.PID == os.Getpid() })
}

// isDetachedBerth reports whether p is a dispatcher, or the wrapper or log copier of a detached job.
// A job may have started it, but it serves other jobs, which have claims of their own.
func isDetachedBerth(p proc.Info) bool { return proc.HasVariable(p.PID, "BERTH_DETACHED=1") }

// refresh returns the present state of p, if it still runs.
func refresh(p proc.Info) (proc.Info, bool) {
	now, ok := proc.Stat(p.PID)
	return now, ok && now.Start == p.Start && !now.Zombie
}

// signal sends sig to the chosen members, oldest first so that a script cannot
// go on to its next line, and reports whether there were any.
func (f *family) signal(sig syscall.Signal, chosen func(proc.Info) bool) (sent bool) {
	for _, p := range f.others() {
		if !chosen(p) {
			continue
		}
		// The handle is taken before the check, so where the kernel has process
		// handles a reused pid cannot be hit.
		if handle, err := os.FindProcess(p.PID); err == nil {
			if _, runs := refresh(p); runs && handle.Signal(sig) == nil {
				sent = true
			}
			_ = handle.Release()
		}
	}
	return sent
}
