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
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/system/proc"
)

// A tally is the count of one device.
type tally struct {
	Device
	total          int64
	free, mostFree int64   // the smaller and the larger of two readings
	err            error   // why the device could not be read; it then has no room
	minHeadroom    float64 // the administrator's
	drained        bool

	shares     []*share // one for every holder, in their order
	shareOf    map[*peer]*share
	self       *share // the scanner's own, or nil
	unrecorded []int64
	outsiders  []driver.Process
	hidden     bool // some of its memory is held by processes that cannot be told apart

	claimed    int64 // by leases
	promised   int64 // claimed and not yet used
	returning  int64 // what would come back if every lease ended
	takenWhole bool
	occupied   bool // a lease has a claim or a process on this very device

	idleKnown bool // whether blocker has been worked out
	blocker   string
}

// A share is one lease's part of a device. Its use includes that of the leases nested in it.
type share struct {
	*peer
	parent   *share
	children []*share

	bytes  int64
	whole  bool
	direct bool // the claim names this device, and not one that shares its memory

	used, mostUsed int64
	known          bool // whether used is
	listed         bool // the driver lists a process of its own here

	promised           int64 // claimed and not yet used, by it or by those nested in it
	promisedToChildren int64
}

// inside reports whether s is other, or nested in it at any depth.
func (s *share) inside(other *share) bool {
	for ; s != nil; s = s.parent {
		if s == other {
			return true
		}
	}
	return false
}

// anyInTree reports whether s, or a lease nested in it, matches.
func (s *share) anyInTree(match func(*share) bool) bool {
	return match(s) || slices.ContainsFunc(s.children, func(c *share) bool { return c.anyInTree(match) })
}

// occupies reports whether the lease has a claim or a process on this very device.
func (s *share) occupies() bool { return s.listed || (s.direct && (s.bytes > 0 || s.whole)) }

// claimed returns the lease's claim, or what those nested in it claim if that is more.
func (s *share) claimed() int64 {
	var nested int64
	for _, c := range s.children {
		if c.Source != Loose {
			nested += c.claimed()
		}
	}
	return max(s.bytes, nested)
}

// addShares makes a share for each holder, from its claims.
func (t *tally) addShares(holders []*peer, self *peer) {
	t.shareOf = make(map[*peer]*share, len(holders))
	for _, h := range holders {
		s := &share{peer: h}
		for _, c := range h.Claims {
			if c.takesFrom(t.Device) {
				s.bytes = min(s.bytes+c.Bytes, maxBytes)
				s.used = min(s.used+c.Used, maxBytes)
				s.whole = s.whole || c.Whole
				s.direct = s.direct || c.UUID == t.UUID
			}
		}
		t.shares = append(t.shares, s)
		t.shareOf[h] = s
	}
	t.self = t.shareOf[self]
	for _, s := range t.shares {
		// Junk may name itself as its own ancestor.
		if parent := t.shareOf[findHolder(holders, s.Parent, s.uid)]; parent != nil && !parent.inside(s) {
			s.parent = parent
			parent.children = append(parent.children, s)
		}
	}
}

// measure sets the use of each share, without its children. It asks the driver for its
// processes, which is slow, only if told to or if a measured lease needs that.
func (t *tally) measure(who owners, listProcesses bool) {
	needsList := func(s *share) bool { return s.Source == Measured && (s.bytes > 0 || s.ForPID) }
	seen := t.attributeProcesses(who, listProcesses || slices.ContainsFunc(t.shares, needsList))
	for _, s := range t.shares {
		if s.Source == Measured {
			t.measureCommand(s, who, seen)
		} else {
			t.measureReporter(s, who, seen)
		}
	}
	for _, s := range t.shares {
		if later := t.shareOf[who.sameRoot[s.peer]]; later != nil {
			later.used = max(0, s.used-s.bytes)
			later.mostUsed = max(0, s.mostUsed-s.bytes)
			later.known = s.known
			t.keepOrPassOn(s, later)
		}
	}
}

// keepOrPassOn leaves the use beyond s's claim with one of two leases for the same process.
func (t *tally) keepOrPassOn(s, later *share) {
	if later.bytes > 0 || later == t.self || s.bytes == 0 {
		s.used -= later.used
		s.mostUsed -= later.mostUsed
		later.listed = s.listed
		s.listed = s.listed && s.bytes > 0
	} else {
		later.used, later.mostUsed = 0, 0
	}
}

// attributeProcesses returns how much the driver says that each lease's processes hold.
// It keeps the other processes as outsiders.
func (t *tally) attributeProcesses(who owners, ask bool) map[*peer]int64 {
	t.hidden = !t.Host
	if !ask || t.Processes == nil || t.Host {
		return nil
	}
	list, err := t.Processes()
	if err != nil {
		return nil
	}
	inUse := t.total - t.Reserved - t.free
	t.hidden = len(list) == 0 && inUse > min(64<<20, t.total/64)
	seen := map[*peer]int64{}
	for _, p := range list {
		if _, visible := proc.Stat(p.PID); p.IsJob() && (p.Bytes < 0 || !visible) {
			t.hidden = true
		}
		if h := who.of(p.PID); h != nil {
			seen[h] += max(p.Bytes, 0)
		} else {
			t.outsiders = append(t.outsiders, p)
		}
	}
	return seen
}

func (t *tally) measureCommand(s *share, who owners, seen map[*peer]int64) {
	s.used, s.listed = seen[s.peer]
	s.mostUsed = s.used
	commandVisible := who.pid[s.peer] != 0 || s.Child.PID == 0
	s.known = s.used > 0 || (!t.hidden && commandVisible)
	if t.inHostMemory() && (s.direct || s.bytes > 0 || s.ForPID) {
		least, most, known := who.hostMemory(s.peer)
		s.used = max(s.used, least)
		s.mostUsed += most
		s.known = known
	}
	if !s.known || t.Unified {
		s.mostUsed = max(s.mostUsed, s.bytes)
	}
}

func (t *tally) measureReporter(s *share, who owners, seen map[*peer]int64) {
	s.known = true
	s.mostUsed = max(s.used, seen[s.peer])
	// Host pages are taken when they are first written, not when the holder reports them.
	onHost := func(c claim) bool { return !c.onGPU() && c.takesFrom(t.Device) }
	if s.used > 0 && slices.ContainsFunc(s.Claims, onHost) {
		resident, _, known := who.hostMemory(s.peer)
		s.used = min(s.used, resident)
		s.known = known
	}
}

// dropLapsedClaims ends the claims of processes that were left behind a while ago, unless
// they may be using this GPU.
func (t *tally) dropLapsedClaims(now Instant) {
	for _, s := range t.shares {
		mayUseGPU := !t.Host && (s.listed || t.hidden)
		if s.leftLongAgo(now) && !mayUseGPU {
			*s = share{peer: s.peer, parent: s.parent, children: s.children, known: true}
		}
	}
}

// sum adds up the shares, and the claims whose records are missing.
func (t *tally) sum(unrecorded []int64) {
	for _, s := range t.shares {
		t.takenWhole = t.takenWhole || s.whole
		t.occupied = t.occupied || (s != t.self && s.Source != Loose && s.occupies())
		if s.parent != nil {
			continue
		}
		s.addChildren()
		t.promised += s.promised
		if s.Source != Loose {
			t.claimed += s.claimed()
			t.returning += s.mostUsed
		}
	}
	t.unrecorded = unrecorded
	for _, bytes := range unrecorded {
		t.occupied = true
		t.claimed += bytes
		t.promised += bytes
		t.returning += bytes
	}
}

// addChildren adds the use of nested leases to s's own, and works out what is promised.
func (s *share) addChildren() {
	var reported int64
	for _, c := range s.children {
		c.addChildren()
		s.promisedToChildren += c.promised
		if c.Source == Measured {
			s.used += c.used
			s.mostUsed += c.mostUsed
		} else {
			reported += c.used // its process is in what was measured for s
		}
	}
	s.used = max(s.used, reported)
	s.mostUsed = max(s.mostUsed, s.used)
	s.promised = max(s.bytes-s.used, s.promisedToChildren)
}

// headroom returns the bytes to leave alone for a request that asks for this fraction.
func (t *tally) headroom(fraction float64) int64 {
	return int64(max(fraction, t.minHeadroom) * float64(t.total))
}

// available is what a newcomer could claim, the line aside.
func (t *tally) available(headroom float64) int64 {
	if t.takenWhole {
		return 0
	}
	return max(0, t.free-t.headroom(headroom)-t.promised)
}

// capacity is what would be available on an empty device.
func (t *tally) capacity(headroom float64) int64 {
	return max(0, t.total-t.Reserved-t.headroom(headroom))
}

// ownUse is what the scanner's processes already use here, which counts toward its claim.
func (t *tally) ownUse() int64 {
	if t.self == nil || t.self.Source != Measured {
		return 0
	}
	return t.self.used
}

// leftIn returns what a process inside the lease parent can draw on without taking
// anything from others. Parent may be nil.
func (t *tally) leftIn(parent *peer) int64 {
	var left, promisedToOthers int64
	for s := t.shareOf[parent]; s != nil; s = s.parent {
		left += s.promised - s.promisedToChildren
		promisedToOthers = s.promised - left
	}
	return max(0, min(left, t.free-promisedToOthers))
}
