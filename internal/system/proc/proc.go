// Package proc looks at other processes: whether they live, who their children
// are, and how much host memory they hold.
//
// A pid alone names nothing for long, since pids are reused and differ between
// namespaces, so whatever is stored is an [ID]. A process that is gone, hidden or
// in a namespace that cannot be seen from here is simply not found.
package proc

import (
	"cmp"
	"os"
	"sync"
)

// An ID names one process for as long as the machine is up. The zero ID names none.
type ID struct {
	PID   int    `json:"pid"`   // as the process itself sees it
	Start uint64 `json:"start"` // in the kernel's own unit; 0 if unknown
	NS    uint64 `json:"pidns"` // its PID namespace; 0 if unknown
}

// Info is the state of a process at one moment, with pids of the caller's namespace.
type Info struct {
	PID     int
	Parent  int
	Start   uint64
	Name    string // the kernel's short name: any bytes, so escape it for display
	Stopped bool
	Zombie  bool
}

// Before reports whether p was started before q. Start times are coarse, so within
// one tick it goes by the pids, unless they lie so far apart that they have wrapped around.
func (p Info) Before(q Info) bool {
	if p.Start != q.Start {
		return p.Start < q.Start
	}
	return p.PID < q.PID && q.PID-p.PID < 10_000
}

// CompareAge orders processes from the oldest to the youngest.
func CompareAge(p, q Info) int {
	return cmp.Or(cmp.Compare(p.Start, q.Start), cmp.Compare(p.PID, q.PID))
}

// ID returns what names p for as long as it lives.
func (p Info) ID() ID { return ID{PID: p.PID, Start: p.Start, NS: namespace()} }

// Self returns the caller's ID.
func Self() ID { return self() }

var self = sync.OnceValue(func() ID { return Identify(os.Getpid()) })

// Identify returns the ID of a process in the caller's own namespace, such as a
// child that it has not yet waited for.
func Identify(pid int) ID {
	info, _ := Stat(pid)
	return ID{PID: pid, Start: info.Start, NS: namespace()}
}

// Find returns the process that id names, if it still runs and can be seen from here.
func Find(id ID) (Info, bool) {
	if id.PID <= 0 || id.Start == 0 {
		return Info{}, false
	}
	pid := id.PID
	if id.NS != namespace() {
		pid = translate(id)
	}
	info, ok := Stat(pid)
	return info, ok && info.Start == id.Start && !info.Zombie
}

// Visible reports whether [Find] can be believed when it does not find id.
func Visible(id ID) bool { return OnHost() || id.NS == namespace() }

// Tree returns pid and its descendants, leaving out each branch whose top is
// accepted by prune. The function prune may be nil.
func Tree(pid int, prune func(pid int) bool) []int {
	children := childLister()
	tree, seen := []int{pid}, map[int]bool{pid: true}
	for i := 0; i < len(tree); i++ {
		for _, child := range children(tree[i]) {
			if !seen[child] && (prune == nil || !prune(child)) {
				seen[child] = true
				tree = append(tree, child)
			}
		}
	}
	return tree
}

// childrenByScan indexes every process by its parent, for kernels that keep no
// list of children.
func childrenByScan() func(pid int) []int {
	index := map[int][]int{}
	for _, pid := range all() {
		if info, ok := Stat(pid); ok {
			index[info.Parent] = append(index[info.Parent], pid)
		}
	}
	return func(pid int) []int { return index[pid] }
}
