package ledger

// Whose memory is a process's? It belongs to the nearest lease above it in the process
// tree. A lease's roots are its command and whatever that left behind. Its wrapper adopts
// the command's orphans, so the wrapper's descendants count too, but not the wrapper itself.

import (
	"slices"

	"github.com/berth/berth/internal/system/proc"
)

// owners maps processes to the leases that answer for them.
type owners struct {
	roots    map[int]*peer
	wrappers map[int]bool  // roots that stand only for their descendants
	pid      map[*peer]int // the command's, or the holder's own, where it can be seen
	// sameRoot maps a lease to a later one for the same process. The earlier answers for
	// the process, and passes on what is beyond its claim.
	sameRoot map[*peer]*peer
}

func newOwners(holders []*peer) owners {
	o := owners{map[int]*peer{}, map[int]bool{}, map[*peer]int{}, map[*peer]*peer{}}
	commands := map[proc.ID]int{} // how many each wrapper has
	for _, h := range holders {
		if h.Child.PID != 0 {
			commands[h.Owner]++
		}
	}
	for _, h := range holders {
		if h.Source == Measured {
			o.addCommand(h)
		} else {
			o.addReporter(h)
		}
	}
	for _, h := range holders {
		wrapsOneCommand := h.Source == Measured && h.Child.PID != 0 && !h.ForPID && commands[h.Owner] == 1
		if !wrapsOneCommand {
			continue
		}
		if wrapper, runs := proc.Find(h.Owner); runs && o.roots[wrapper.PID] == nil {
			o.roots[wrapper.PID], o.wrappers[wrapper.PID] = h, true
		}
	}
	return o
}

func (o owners) addCommand(h *peer) {
	for i, id := range h.processes() {
		root, runs := proc.Find(id)
		if !runs {
			continue
		}
		if o.pid[h] == 0 {
			o.pid[h] = root.PID
		}
		earlier := o.roots[root.PID]
		if earlier == nil || earlier == h || !h.ForPID || earlier.Source != Measured || h.Parent == earlier.ID {
			o.roots[root.PID] = h
			continue
		}
		for o.sameRoot[earlier] != nil {
			earlier = o.sameRoot[earlier]
		}
		if i == 0 {
			o.sameRoot[earlier] = h
		}
	}
}

func (o owners) addReporter(h *peer) {
	owner, runs := proc.Find(h.Owner)
	if !runs {
		return
	}
	o.pid[h] = owner.PID
	// Inside a lease, the process is measured as part of that lease.
	if h.Parent == "" && h.Source == Reported {
		o.roots[owner.PID] = h
	}
}

// predates reports whether p is older than h's command. A shell that became the
// wrapper by exec may have had children, and their memory is not the job's.
func (o owners) predates(p proc.Info, h *peer) bool {
	return p.Before(proc.Info{PID: o.pid[h], Start: h.Child.Start})
}

// of returns the nearest lease above pid, or nil.
func (o owners) of(pid int) *peer {
	var below proc.Info
	for depth := 0; pid > 0 && depth < 256 && len(o.roots) > 0; depth++ {
		if h := o.roots[pid]; h != nil && o.answersFor(h, pid, depth, below) {
			return h
		}
		below, _ = proc.Stat(pid)
		pid = below.Parent
	}
	return nil
}

// answersFor reports whether h answers for a process that is depth levels under its root,
// by way of the root's child below.
func (o owners) answersFor(h *peer, root, depth int, below proc.Info) bool {
	if o.wrappers[root] {
		return depth > 0 && !o.predates(below, h)
	}
	return depth == 0 || h.Source == Measured
}

// hostMemory bounds the host memory of h's processes.
func (o owners) hostMemory(h *peer) (least, most int64, known bool) {
	if h.Source != Measured {
		least, most, known = proc.Memory([]int{o.pid[h]})
		return least, most, known && o.pid[h] != 0
	}
	var pids []int
	seen := h.Child.PID == 0 || o.pid[h] != 0
	for root, owner := range o.roots {
		if owner == h {
			pids = append(pids, o.tree(h, root)...)
			seen = true
		}
	}
	least, most, known = proc.Memory(pids)
	return least, most, known && seen
}

// tree returns the processes under root that h answers for.
func (o owners) tree(h *peer, root int) []int {
	tree := proc.Tree(root, func(branch int) bool {
		if o.roots[branch] != nil {
			return true
		}
		if !o.wrappers[root] {
			return false
		}
		info, _ := proc.Stat(branch)
		return o.predates(info, h)
	})
	return slices.DeleteFunc(tree, func(pid int) bool { return o.wrappers[pid] })
}
