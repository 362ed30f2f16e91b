package ledger

// Counting memory once. The driver's free figure already leaves out what leases
// use, so a lease takes from it only what it has yet to use:
//
//	available = free - headroom - sum of max(0, claim - use)
//
// Too high a figure for a use would hand memory out twice, so a use is always the
// least that is certain, and 0 where nothing is. Too low a figure for what leases
// would give back would have a large job passed over, so that takes the most that
// is possible.

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/system/proc"
)

// A scan is one reading of the ledger and of some devices.
type scan struct {
	now     time.Time
	top     dir
	holders []*job
	line    *line
	books   []*book
}

// A book is the account of one device.
type book struct {
	Device
	mask       mask
	total      int64
	free, most int64 // the smaller and the larger of two readings
	err        error // why the device could not be read; it then has no room

	shares    map[string]*share // by lease id, for every holder
	outsiders []driver.Process
	hidden    bool // some of its memory is held by processes that cannot be told apart

	claimed   int64 // by leases
	promised  int64 // claimed and not yet used
	returning int64 // what would come back if every lease ended
	taken     bool  // someone holds it whole
	occupied  bool  // someone has a claim on this very device
	foreign   bool  // something computes on it outside the queue
}

// A share is one lease's part of a book. Nested leases are included in their parent's.
type share struct {
	*job
	parent   *share
	children []*share

	bytes       int64
	whole, here bool // here: the claim names this device, and not one that shares its memory
	used, most  int64
	known       bool
	listed      bool // the driver lists a process of its own here
	promised    int64
	sublet      int64 // promised to children
}

// read scans the ledger, as if the holder self claimed only what it uses. Free memory
// is read before and after the uses, so whichever way a job's use moves in between, the
// smaller reading does not count it as free. Outsiders are listed only if asked
// for, or if anyone waits.
func (l *Ledger) read(devices []Device, self string, outsiders bool) (*scan, error) {
	s := &scan{now: l.now()}
	for _, d := range devices {
		b := &book{Device: d, mask: d.mask()}
		b.total, b.free, b.err = d.Memory()
		b.most = b.free
		s.books = append(s.books, b)
	}
	l.stall()
	var entries []entry
	var err error
	if s.top, err = l.open(false); err == nil {
		if entries, err = s.top.list(); err == nil {
			err = s.loadHolders(entries, self)
		}
		if err != nil {
			s.top.close()
			return nil, l.fail(err)
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	s.line = newLine(s.top, entries)
	who := newOwners(s.holders)
	for _, b := range s.books {
		b.count(s.holders, who, outsiders || len(s.line.unread) > 0)
	}
	l.stall()
	for _, b := range s.books {
		if b.err == nil && len(s.holders)+len(s.line.unread) > 0 {
			var free int64
			_, free, b.err = b.Memory()
			b.free, b.most = min(b.free, free), max(b.most, free)
		}
		if b.err != nil {
			b.err = fmt.Errorf("cannot read the memory of %s: %w", b.Name, b.err)
			b.total, b.free, b.most = 0, 0, 0
		}
		b.judgeOutsiders()
	}
	return s, nil
}

func (s *scan) loadHolders(entries []entry, self string) error {
	for _, e := range entries {
		switch e.kind {
		case kindNew:
			s.top.sweep(e)
		case kindHeld:
			j, err := s.top.load(e)
			if err != nil {
				return err
			}
			if j != nil && e.id == self {
				for i, c := range j.Claims {
					j.Claims[i].Bytes, j.Claims[i].Whole = c.Used, false
				}
			}
			if j != nil {
				s.holders = append(s.holders, j)
			}
		}
	}
	return nil
}

func (s *scan) close() {
	s.line.close()
	s.top.close()
}

// owners maps processes to the leases that answer for them.
type owners struct {
	roots    map[int]*job
	wrappers map[int]bool // roots that stand only for their descendants
	pid      map[*job]int // the command's, or the holder's own, where it can be seen
}

func newOwners(holders []*job) owners {
	o := owners{map[int]*job{}, map[int]bool{}, map[*job]int{}}
	leases := map[proc.ID]int{}
	for _, j := range holders {
		if j.Child.PID != 0 {
			leases[j.Owner]++
		}
	}
	for _, j := range holders {
		owner, alive := proc.Find(j.Owner)
		if j.Source != Measured {
			if alive {
				o.pid[j] = owner.PID
			}
			// Inside a lease, the process is measured as part of that lease.
			if alive && j.Parent == "" && j.Source == Reported {
				o.roots[owner.PID] = j
			}
			continue
		}
		if child, ok := proc.Find(j.Child); ok {
			o.roots[child.PID], o.pid[j] = j, child.PID
			delete(o.wrappers, child.PID)
		}
		// A wrapper also answers for the orphans that it adopts.
		if alive && j.Child.PID != 0 && leases[j.Owner] == 1 && o.roots[owner.PID] == nil {
			o.roots[owner.PID], o.wrappers[owner.PID] = j, true
		}
	}
	return o
}

// predates reports whether p is older than j's command. A shell that became the
// wrapper by exec may have had children, and their memory is not the job's.
func (o owners) predates(p proc.Info, j *job) bool {
	return p.Before(proc.Info{PID: o.pid[j], Start: j.Child.Start})
}

// of returns the nearest lease above pid, or nil.
func (o owners) of(pid int) *job {
	var below proc.Info
	for depth := 0; pid > 0 && depth < 256 && len(o.roots) > 0; depth++ {
		switch j := o.roots[pid]; {
		case j == nil:
		case o.wrappers[pid] && (depth == 0 || o.predates(below, j)):
		case depth == 0 || j.Source == Measured:
			return j
		}
		below, _ = proc.Stat(pid)
		pid = below.Parent
	}
	return nil
}

// hostMemory bounds the host memory of j's processes.
func (o owners) hostMemory(j *job) (least, most int64, ok bool) {
	if j.Source != Measured {
		least, most, ok = proc.Memory([]int{o.pid[j]})
		return least, most, ok && o.pid[j] != 0
	}
	var pids []int
	for pid, root := range o.roots {
		if root == j {
			tree := proc.Tree(pid, func(branch int) bool {
				if o.roots[branch] != nil || !o.wrappers[pid] {
					return o.roots[branch] != nil
				}
				info, _ := proc.Stat(branch)
				return o.predates(info, j)
			})
			if o.wrappers[pid] {
				tree = tree[1:]
			}
			pids, ok = append(pids, tree...), true
		}
	}
	least, most, readable := proc.Memory(pids)
	return least, most, (ok || j.Child.PID == 0) && readable
}

// count fills in the shares and their sums. It asks the driver for its processes,
// which is slow, only if told to or if a measured lease has a claim here.
func (b *book) count(holders []*job, who owners, processes bool) {
	b.shares = make(map[string]*share, len(holders))
	var roots []*share
	// Holders come in order of ticket and a parent is older than its child, so there is no cycle.
	for _, j := range holders {
		s := &share{job: j}
		for _, c := range j.Claims {
			if c.on(b.Device) {
				s.bytes, s.used = min(s.bytes+c.Bytes, maxBytes), min(s.used+c.Used, maxBytes)
				s.whole, s.here = s.whole || c.Whole, s.here || c.UUID == b.UUID
			}
		}
		processes = processes || j.Source == Measured && s.bytes > 0
		if p := b.shares[j.Parent]; p != nil && p.uid == j.uid {
			s.parent, p.children = p, append(p.children, s)
		} else {
			roots = append(roots, s)
		}
		b.shares[j.ID] = s
	}
	b.measure(who, processes)
	for _, s := range roots {
		b.settle(s)
		b.promised += s.promised
		if s.Source == Loose {
			b.foreign = b.foreign || s.here && s.bytes > 0
		} else {
			b.claimed += s.bytes
			b.returning += s.most
		}
	}
}

// measure sets the use of each share, without its children.
func (b *book) measure(who owners, processes bool) {
	var list []driver.Process
	listed := false
	if processes && b.Processes != nil && !b.Host {
		var err error
		list, err = b.Processes()
		listed = err == nil
	}
	b.hidden = !b.Host && (!listed || len(list) == 0 && b.total-b.Reserved-b.free > min(64<<20, b.total/64))
	seen := map[*job]int64{}
	for _, p := range list {
		j := who.of(p.PID)
		if _, visible := proc.Stat(p.PID); p.Bytes < 0 || !visible {
			b.hidden = b.hidden || !p.Graphics
		}
		if j == nil {
			b.outsiders = append(b.outsiders, p)
		}
		seen[j] += max(p.Bytes, 0)
	}
	for _, s := range b.shares {
		if s.Source != Measured {
			s.known, s.most = true, max(s.used, seen[s.job])
			// Host pages are taken when they are first written, not when the holder reports them.
			if s.used > 0 && slices.ContainsFunc(s.Claims, func(c claim) bool { return c.Host && !c.Unified && c.on(b.Device) }) {
				resident, _, ok := who.hostMemory(s.job)
				s.used, s.known = min(s.used, resident), ok
			}
			continue
		}
		s.used, s.listed = seen[s.job]
		s.most, s.known = s.used, s.used > 0 || !b.hidden && (who.pid[s.job] != 0 || s.Child.PID == 0)
		if b.inHostMemory() && (s.here || s.bytes > 0) {
			least, most, ok := who.hostMemory(s.job)
			s.used, s.most, s.known = max(s.used, least), s.most+most, ok
		}
		if !s.known || b.inHostMemory() && !b.Host {
			s.most = max(s.most, s.bytes)
		}
	}
}

// settle adds the children of s to it.
func (b *book) settle(s *share) {
	var reported int64
	for _, c := range s.children {
		b.settle(c)
		s.sublet += c.promised
		if c.Source == Measured {
			s.used, s.most = s.used+c.used, s.most+c.most
		} else {
			reported += c.used // its process is in what was measured for s
		}
	}
	s.used = max(s.used, reported)
	s.most = max(s.most, s.used)
	s.promised = max(s.bytes-s.used, s.sublet)
	b.taken = b.taken || s.whole
	b.occupied = b.occupied || s.here && (s.bytes > 0 || s.whole) || s.listed
}

// judgeOutsiders decides whether something computes on the device outside the
// queue. A container can see an empty list while memory is in use, so more memory
// gone than a driver keeps for itself counts as a process.
func (b *book) judgeOutsiders() {
	unexplained := b.total - b.Reserved - b.most - b.returning
	for _, p := range b.outsiders {
		switch {
		case !p.Graphics:
			// While pids are hidden, it may be a lease's own process.
			b.foreign = b.foreign || !b.hidden || b.claimed == 0
		case p.Bytes < 0:
			unexplained = 0
		default:
			unexplained -= p.Bytes
		}
	}
	idle := min(256<<20, b.total/16) // less than any context
	if b.Reserved == 0 {
		idle = max(min(1<<30, b.total/16), b.total/50) // older drivers do not say what they keep
	}
	if !b.inHostMemory() && unexplained > idle {
		b.foreign = true
	}
}

func (b *book) headroom(fraction float64) int64 { return int64(fraction * float64(b.total)) }

// available is what a newcomer could claim, the queue aside.
func (b *book) available(headroom float64) int64 {
	if b.taken {
		return 0
	}
	return max(0, b.free-b.headroom(headroom)-b.promised)
}

// potential is what would be available if every lease ended.
func (b *book) potential(headroom float64) int64 {
	return min(b.capacity(headroom), b.most+b.returning-b.headroom(headroom))
}

// capacity is what would be available on an empty device.
func (b *book) capacity(headroom float64) int64 {
	return max(0, b.total-b.Reserved-b.headroom(headroom))
}

// inside returns what a process inside the lease parent can draw on without
// taking anything from others.
func (b *book) inside(parent string) int64 {
	p := b.shares[parent]
	if p == nil {
		return 0
	}
	var slack, sublet int64
	for ; p != nil; p = p.parent {
		slack += p.promised - p.sublet
		sublet = p.promised - slack
	}
	return max(0, min(slack, b.free-sublet))
}
