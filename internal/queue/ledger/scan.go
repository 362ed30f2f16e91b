package ledger

// One reading of the directory and the devices. Every decision and report starts from one.

import (
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/settings"
)

// leftBehindFor is how long the processes that a command left behind keep its whole claim.
const leftBehindFor = time.Minute

// A scan is one reading of the ledger and of some devices.
type scan struct {
	l        *Ledger
	now      time.Time
	instant  Instant
	settings settings.Settings
	top      dir
	entries  []entry
	holders  []*peer
	self     *peer // the holder that stands for scanOptions.self, or nil
	tallies  []*tally
	waiters  *line // nil until line is called
}

type scanOptions struct {
	// self is the caller's own record. It counts as a holder that claims only what it uses.
	self *record
	// outsiders has the drivers list their processes even where no claim needs that. It is slow.
	outsiders bool
}

// scan reads the ledger and the devices. Free memory is read before and after the uses,
// so whichever way a job's use moves in between, the smaller reading does not count it as free.
func (l *Ledger) scan(devices []Device, options scanOptions) (*scan, error) {
	s := &scan{l: l, now: l.now(), instant: l.instant()}
	s.settings, _ = l.loadSettings() // a request checks them itself, and a report can do without
	for _, d := range devices {
		t := &tally{Device: d}
		t.total, t.free, t.err = d.Memory()
		t.mostFree = t.free
		if !d.Host {
			t.minHeadroom = s.settings.Headroom
		}
		s.tallies = append(s.tallies, t)
	}
	l.stall()
	var err error
	s.top, s.entries, err = l.openList()
	if err != nil {
		return nil, err
	}
	if err := s.loadHolders(options.self); err != nil {
		s.close()
		return nil, l.fail(err)
	}
	anyWaiters := slices.ContainsFunc(s.entries, func(e entry) bool { return e.kind == kindFolder })
	s.count(options.outsiders || anyWaiters)
	l.stall()
	for _, t := range s.tallies {
		if t.err == nil && len(s.holders) > 0 {
			var free int64
			_, free, t.err = t.Memory()
			t.free = min(t.free, free)
			t.mostFree = max(t.mostFree, free)
		}
		if t.err != nil {
			t.err = fmt.Errorf("cannot read the memory of %s: %w", t.Name, t.err)
			t.total, t.free, t.mostFree = 0, 0, 0
		}
	}
	return s, nil
}

func (s *scan) close() {
	if s.waiters != nil {
		s.waiters.close()
	}
	s.top.close()
}

// line returns the waiters, listing them the first time.
func (s *scan) line() *line {
	if s.waiters == nil {
		s.waiters = readLine(s.top, s.entries)
	}
	return s.waiters
}

func (s *scan) loadHolders(self *record) error {
	for _, e := range s.entries {
		switch {
		case e.kind == kindNew:
			s.top.reapUnfinished(e)
		case e.kind == kindOverrun && s.top.noteExpired(e):
			s.top.readNote(e)
		case e.kind == kindHeld && (self == nil || e.key != self.key()):
			holder, err := s.top.load(e)
			if err != nil {
				return err
			}
			if holder != nil {
				s.holders = append(s.holders, holder)
			}
		}
	}
	if self != nil {
		s.self = &peer{record: *self, uid: s.l.uid}
		s.self.Claims = slices.Clone(self.Claims)
		for i := range s.self.Claims {
			c := &s.self.Claims[i]
			c.Bytes, c.Whole = c.Used, false
		}
		s.holders = append(s.holders, s.self)
	}
	return nil
}

// count fills in the tallies.
func (s *scan) count(listOutsiders bool) {
	who := newOwners(s.holders)
	var records []key
	for _, h := range s.holders {
		records = append(records, h.key())
	}
	// Shadows are read after the records. A lease casts its own after it has linked its
	// record and lifts it before it unlinks that, so none is counted twice.
	shadows := s.l.openShadows()
	defer closeFD(int(shadows))
	for _, t := range s.tallies {
		t.drained = s.top.drained(s.entries, t.UUID)
		t.addShares(s.holders, s.self)
		t.measure(who, listOutsiders)
		t.dropLapsedClaims(s.instant)
		t.sum(shadows.unrecorded(s.l, t.Device, records))
	}
	s.holders = slices.DeleteFunc(s.holders, s.reapIfLapsed)
}

// reapIfLapsed reports whether h was left behind and has no claim left, and deletes it if so.
func (s *scan) reapIfLapsed(h *peer) bool {
	if !h.leftLongAgo(s.instant) {
		return false
	}
	for _, c := range h.Claims {
		if t := s.tallyOf(c.UUID); c.onGPU() && (t == nil || t.shareOf[h].direct) {
			return false
		}
	}
	s.top.reap(entry{key: h.key(), kind: kindHeld, filename: h.key().name(kindHeld)}, h.uid)
	return true
}

func (r *record) leftLongAgo(now Instant) bool { return r.Left != 0 && now.Sub(r.Left) > leftBehindFor }

// tallyOf returns nil for a device that was not scanned.
func (s *scan) tallyOf(uuid string) *tally {
	if i := slices.IndexFunc(s.tallies, func(t *tally) bool { return t.UUID == uuid }); i >= 0 {
		return s.tallies[i]
	}
	return nil
}

// useOf returns how much of a device h uses, or -1 if that is unknown.
func (s *scan) useOf(h *peer, uuid string) int64 {
	t := s.tallyOf(uuid)
	if t == nil || !t.shareOf[h].known {
		return -1
	}
	return t.shareOf[h].used
}

// holder returns the lease with the given key, or nil.
func (s *scan) holder(k key) *peer {
	if i := slices.IndexFunc(s.holders, func(h *peer) bool { return h.key() == k }); i >= 0 {
		return s.holders[i]
	}
	return nil
}

// findHolder returns the latest of holders that has this id and user, or nil.
func findHolder(holders []*peer, id string, uid int) *peer {
	for _, h := range slices.Backward(holders) {
		if id != "" && h.ID == id && h.uid == uid {
			return h
		}
	}
	return nil
}
