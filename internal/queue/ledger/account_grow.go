package ledger

// How an Account's program grows without standing in line. Like a lease, growth is published
// first and checked by a scan afterwards.

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/berth/berth/internal/text/size"
)

// maxGrowth keeps the sum of an account's claims below maxBytes.
const maxGrowth = maxBytes / 1024

// A Room is what a device has for an Account.
type Room struct {
	Total, Free int64
	Available   int64 // after headroom and others' claims; its own leases count as room
	Unqueued    int64 // the part of that which is not kept for a waiter, or drained
	Promised    int64 // to others, and not yet used by them
	Reusable    int64 // the part of the caller's cache that counts as room
}

// Room looks at a device on which the caller holds cached bytes that it can use
// again. Those count unless they lie in the headroom, outside any lease.
func (a *Account) Room(d Device, headroom float64, cached int64) (Room, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	h := a.holdingLocked(d)
	v, err := a.viewLocked(h, headroom, true)
	v.Available = max(0, v.Available-h.totalSetAside())
	v.Unqueued = max(0, v.Unqueued-h.totalSetAside())
	v.Reusable = max(min(cached, v.inLeases), cached-v.short)
	return v.Room, err
}

// Alone is [Account.Room] with no ledger.
func Alone(d Device, headroom float64, cached int64) (Room, error) {
	return (&Account{closed: true}).Room(d, headroom, cached)
}

// A view is a Room with what the account itself needs to know.
type view struct {
	Room
	short     int64 // how far free memory is below the headroom and the promises
	inLeases  int64 // how much of what the account holds is inside leases
	contested bool  // someone else has been promised something
	racing    bool  // and may yet give way
}

// viewLocked looks at h's device, leaving out what the account has set aside. Unless heedLine
// is set, Unqueued takes no notice of waiters.
func (a *Account) viewLocked(h *holding, headroom float64, heedLine bool) (view, error) {
	used, leased := a.splitLocked(h, h.held)
	if a.closed || (h.Host && leased == 0) {
		return viewAlone(h.Device, headroom)
	}
	if _, err := a.l.loadSettings(); err != nil {
		a.l.warnOnce("settings", "going on without the administrator's settings: "+err.Error())
	}
	s, err := a.l.scan([]Device{h.Device}, scanOptions{self: &a.loose.record})
	if err != nil {
		a.warnOf(err)
		return viewAlone(h.Device, headroom)
	}
	defer s.close()
	t := s.tallies[0]
	parent := s.ancestry(a.parent).parent()
	own := t.leftIn(parent)
	for _, l := range a.leases {
		if part := t.shareOf[s.holder(l.key)]; part != nil {
			own += min(part.promised, leased-used)
		}
	}
	v := view{Room: Room{Total: t.total, Free: t.free, Promised: max(0, t.promised-own)}, inLeases: used}
	v.Available = min(t.free, own+t.available(headroom))
	v.Unqueued = v.Available
	if heedLine {
		v.Unqueued = min(t.free, own+s.plan(nil).unreservedRoom(0, headroom))
	}
	v.short = max(0, t.headroom(headroom)+t.promised-t.free)
	if parent != nil {
		v.inLeases += t.shareOf[parent].bytes
	}
	v.contested = v.Promised > 0 || (t.takenWhole && own == 0)
	v.racing = slices.ContainsFunc(t.shares, (*share).mayGiveWay)
	return v, t.err
}

// mayGiveWay reports whether the share's promise may be one that has yet to pass its second scan.
func (s *share) mayGiveWay() bool {
	notStarted := s.Source == Measured && s.Child.PID == 0
	return s.promised > 0 && (s.Source == Loose || notStarted)
}

func viewAlone(d Device, headroom float64) (view, error) {
	total, free, err := d.Memory()
	room := free - int64(headroom*float64(total))
	return view{Room: Room{Total: total, Free: free, Available: max(0, room), Unqueued: max(0, room)}, short: max(0, -room)}, err
}

// secureLocked sets *growth to n and publishes that. It keeps the change if check then accepts
// it, and otherwise undoes it and returns a [*BusyError].
func (a *Account) secureLocked(h *holding, growth *int64, n int64, check func() (v view, fits bool, err error)) error {
	for try := 0; ; try++ {
		*growth = min(n, maxGrowth)
		a.publishLocked()
		if c := a.looseClaimLocked(h); c.Bytes == c.Used {
			return nil // it is within the account's leases
		}
		a.l.stall()
		v, fits, err := check()
		if err == nil && fits {
			return nil
		}
		*growth = 0
		a.publishLocked()
		if err != nil {
			return err
		}
		if !v.racing || try == 2 {
			reason := fmt.Sprintf("%s of %s is promised to other jobs (see berth top)", size.Format(v.Promised), h.Name)
			return &BusyError{Status{Reason: reason}}
		}
		time.Sleep(rand.N(500 * time.Microsecond << try))
	}
}

// Claim sets n bytes of a device aside for growth that is about to happen, until release is
// called. It never waits in line. With heedLine it also leaves alone what is kept for waiters.
// Without room it returns a [*BusyError].
func (a *Account) Claim(d Device, n int64, headroom float64, heedLine bool) (release func(), err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	h := a.holdingLocked(d)
	remains := new(int64)
	h.setAside = append(h.setAside, remains)
	drop := func() {
		h.setAside = slices.DeleteFunc(h.setAside, func(other *int64) bool { return other == remains })
	}
	err = a.secureLocked(h, remains, n, func() (view, bool, error) {
		v, err := a.viewLocked(h, headroom, heedLine)
		return v, v.Unqueued >= h.totalSetAside(), err
	})
	if err != nil {
		drop()
		return nil, err
	}
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		drop()
		a.publishLocked()
	}, nil
}

// A Gate keeps an Account in step with the pool of one device.
type Gate struct {
	a *Account
	h *holding
}

// Gate returns the gate for d's pool.
func (a *Account) Gate(d Device) Gate {
	a.mu.Lock()
	defer a.mu.Unlock()
	return Gate{a, a.holdingLocked(d)}
}

// Admit claims n bytes until the next call of Holding. It refuses only what has
// been promised to others; whether the rest is there, the driver will say.
func (g Gate) Admit(n int64) error {
	a, h := g.a, g.h
	if h.Host {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if n <= h.totalSetAside() {
		return nil
	}
	return a.secureLocked(h, &h.growing, n, func() (view, bool, error) {
		v, _ := a.viewLocked(h, 0, false) // as above: the driver will say
		h.room = -1
		if v.contested {
			h.room = v.Available
		}
		return v, !v.contested || v.Available >= n, nil
	})
}

// Holding records what the pool holds: after growth, and before giving back.
func (g Gate) Holding(held int64) {
	a, h := g.a, g.h
	a.mu.Lock()
	defer a.mu.Unlock()
	grown := held - h.held
	if h.room >= 0 {
		h.room = max(0, h.room-grown)
	}
	for _, remains := range h.setAside {
		taken := min(*remains, max(grown, 0))
		*remains -= taken
		grown -= taken
	}
	h.held, h.growing = held, 0
	h.base = min(h.base, held)
	if !h.Host || len(a.leases) > 0 {
		a.publishLocked()
	}
}

// Room estimates the most that Admit would accept, or is negative if nothing is
// known to stand in the way. It does not read the ledger.
func (g Gate) Room() int64 {
	g.a.mu.Lock()
	defer g.a.mu.Unlock()
	return g.h.room
}
