package child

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

// A Target is a job as another process knows it.
type Target struct {
	Owner proc.ID // the wrapper, or a program that holds a lease by itself
	Child proc.ID // the wrapper's command, or zero before it starts
}

const (
	endPoll = 20 * time.Millisecond
	// linger is how long a wrapper may take to record the status after its job is killed.
	linger = 30 * time.Second
)

// Terminate sends SIGTERM once to each process of the target, and SIGKILL to
// those that are left after grace. It returns when all have ended, and reports
// whether any had to be killed.
//
// A wrapper is spared, so that it can report the status. So are those of others,
// the jobs that may run inside this one, since they would pass the signal on.
func Terminate(t Target, others []Target, grace time.Duration) (killed bool, err error) {
	spared := map[int]bool{}
	for _, o := range append(slices.Clone(others), t) {
		if owner, ok := proc.Find(o.Owner); ok && o.Child != (proc.ID{}) {
			spared[owner.PID] = true
		}
	}
	members := family{}
	for _, id := range []proc.ID{t.Owner, t.Child} {
		if p, ok := proc.Find(id); ok {
			members.add(p)
		}
	}
	// A shell that became the wrapper by exec may have had children of its own.
	since, found := proc.Find(t.Child)
	if !found {
		since = proc.Info{Start: cmp.Or(t.Child.Start, proc.Self().Start)}
	}
	if t.Child != (proc.ID{}) {
		members.grow(since)
	}
	members.signal(syscall.SIGTERM, func(p proc.Info) bool { return !spared[p.PID] })

	for start := time.Now(); ; time.Sleep(endPoll) {
		if members.grow(since); len(members) == 0 {
			return killed, nil
		}
		members.signal(syscall.SIGCONT, func(p proc.Info) bool { return p.Stopped })
		switch late := time.Since(start) - grace; {
		case late > 2*linger:
			return killed, fmt.Errorf("processes %v outlive SIGKILL; they belong to another user, or are stuck in a driver", slices.Sorted(maps.Keys(members)))
		case late >= 0:
			killed = members.signal(syscall.SIGKILL, func(p proc.Info) bool { return !spared[p.PID] || late > linger }) || killed
		}
	}
}

// A family is a set of live processes by pid. A member stays one when its parent ends.
type family map[int]proc.Info

func (f family) add(p proc.Info) {
	if p.PID != os.Getpid() && !p.Zombie {
		f[p.PID] = p
	}
}

// grow drops the members that have ended and adds the descendants of the rest,
// but for the branches that started before since.
func (f family) grow(since proc.Info) {
	older := func(pid int) bool {
		p, _ := proc.Stat(pid)
		return p.Before(since)
	}
	for pid, p := range f {
		delete(f, pid)
		if now, ok := refresh(p); ok {
			f[pid] = now
		}
	}
	for _, p := range slices.Collect(maps.Values(f)) {
		if _, below := f[p.Parent]; below {
			continue
		}
		for _, pid := range proc.Tree(p.PID, older) {
			if info, ok := proc.Stat(pid); ok {
				f.add(info)
			}
		}
	}
}

// refresh returns the present state of p, if it still runs.
func refresh(p proc.Info) (proc.Info, bool) {
	now, ok := proc.Stat(p.PID)
	return now, ok && now.Start == p.Start && !now.Zombie
}

// signal sends sig to the chosen members, oldest first so that a script cannot
// go on to its next line, and reports whether there were any.
func (f family) signal(sig syscall.Signal, chosen func(proc.Info) bool) (sent bool) {
	for _, p := range slices.SortedFunc(maps.Values(f), func(a, b proc.Info) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.PID, b.PID))
	}) {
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
