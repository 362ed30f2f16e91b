package ledger

// An Account keeps the ledger right for a program that allocates for itself. Of
// the bytes that it holds on a device, those beyond what it had when it took its
// leases are the leases' use, until those are full. The rest is loose: it stands
// in one more record, which never queues. Loose memory is claimed just before it
// is taken, so that it is never what another process has been promised.
//
//	0 ... base            base ... base+leased        beyond
//	loose                 in the leases, in order     loose

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/internal/text/size"
)

// An Account is safe for concurrent use. If the directory is unusable, Acquire
// fails, while the other methods warn once and go by the driver's figures. It
// touches the ledger for the host's memory only while it holds a lease on that.
type Account struct {
	l      *Ledger
	parent string

	mu      sync.Mutex
	loose   *file
	leases  []*Lease
	devices []*holding
	waiting map[*context.CancelCauseFunc]bool
	closed  bool
}

// A holding is an Account's state on one device.
type holding struct {
	Device
	reserved int64
	base     int64
	growing  int64    // admitted and not yet reported
	claims   []*int64 // what remains of each short claim
	room     int64    // as last seen by Admit; negative if nobody had to be respected
}

// NewAccount returns an account that shows under name and draws on the lease
// parent, if there is one. It touches nothing yet.
func (l *Ledger) NewAccount(name, parent string) *Account {
	if !validID(parent) {
		parent = ""
	}
	loose := l.newFile(record{ID: NewID(), Label: label(name), Source: Loose, Parent: parent})
	return &Account{l: l, parent: parent, loose: loose, waiting: map[*context.CancelCauseFunc]bool{}}
}

func (a *Account) on(d Device) *holding {
	for _, h := range a.devices {
		if h.UUID == d.UUID {
			return h
		}
	}
	a.devices = append(a.devices, &holding{Device: d, room: -1})
	return a.devices[len(a.devices)-1]
}

func (l *Lease) on(uuid string) int64 {
	if slices.ContainsFunc(l.devices, func(d Device) bool { return d.UUID == uuid }) {
		return l.file.Want.Bytes
	}
	return 0
}

// split divides n bytes held on h's device between the leases and the rest.
func (a *Account) split(h *holding, n int64) (inLeases, leased int64) {
	for _, l := range a.leases {
		leased += l.on(h.UUID)
	}
	return min(max(0, n-h.base), leased), leased
}

func (h *holding) claimed() (n int64) {
	for _, c := range h.claims {
		n += *c
	}
	return n
}

// looseClaim is the loose record's entry for h.
func (a *Account) looseClaim(h *holding) claim {
	target := h.reserved + max(h.growing, h.claimed())
	targetIn, _ := a.split(h, target)
	usedIn, _ := a.split(h, h.reserved)
	return h.claim(target-targetIn, h.reserved-usedIn)
}

// publish writes what has changed. a.mu must be held.
func (a *Account) publish() error {
	var claims []claim
	for _, h := range a.devices {
		used, _ := a.split(h, h.reserved)
		for _, l := range a.leases {
			if n := l.on(h.UUID); n > 0 {
				a.carryOn(l.report(h.UUID, min(used, n)))
				used -= min(used, n)
			}
		}
		if c := a.looseClaim(h); c.Bytes > 0 && !h.Host {
			claims = append(claims, c)
		}
	}
	if a.closed || slices.Equal(claims, a.loose.Claims) && (a.loose.held || claims == nil) {
		return nil
	}
	a.loose.Claims = claims
	if a.loose.fd < 0 {
		a.loose.Ticket = a.l.now().UnixNano()
	}
	return a.loose.hold()
}

// carryOn reports the first failure of the ledger.
func (a *Account) carryOn(err error) {
	if err != nil {
		a.l.warnOnce("/", "going on without other processes' claims: "+err.Error())
	}
}

// Acquire takes a lease whose use is the account's growth from then on. It waits
// only if told to, and only while the account holds no lease: see [ErrHolding].
func (a *Account) Acquire(ctx context.Context, r Request, wait bool) (*Lease, error) {
	r.Source, r.Parent = Reported, a.parent
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	a.mu.Lock()
	holds := wait && len(a.leases) > 0
	if a.closed {
		a.mu.Unlock()
		return nil, ErrReleased
	}
	a.waiting[&cancel] = true
	a.mu.Unlock()

	lease, err := a.l.acquire(ctx, r, wait && !holds)
	if holds && errors.Is(err, ErrBusy) {
		err = errors.Join(ErrHolding, err)
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if delete(a.waiting, &cancel); err != nil {
		return nil, err
	}
	if a.closed {
		lease.Release()
		return nil, ErrReleased
	}
	a.stopWaiting(ErrHolding)
	for _, d := range lease.devices {
		h := a.on(d)
		in, _ := a.split(h, h.reserved)
		h.base = h.reserved - in
	}
	a.leases = append(a.leases, lease)
	return lease, nil
}

// ErrHolding comes with [ErrBusy] when an Account may not wait: two that each held
// what the other waited for would wait for ever.
var ErrHolding = errors.New("a program that holds a lease does not wait for another")

func (a *Account) stopWaiting(cause error) {
	for cancel := range a.waiting {
		(*cancel)(cause)
	}
}

// Release ends a lease from Acquire. The memory in use under it becomes loose.
func (a *Account) Release(l *Lease) {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := slices.Index(a.leases, l)
	if i < 0 {
		return
	}
	a.leases = slices.Delete(a.leases, i, i+1)
	a.carryOn(a.publish())
	l.Release()
}

// Unused returns what is left of the account's leases on d.
func (a *Account) Unused(d Device) int64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	h := a.on(d)
	used, leased := a.split(h, h.reserved)
	return leased - used
}

// Close ends every lease, claim and wait.
func (a *Account) Close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	a.stopWaiting(ErrReleased)
	a.loose.close()
	for _, l := range a.leases {
		l.Release()
	}
	a.leases = nil
}

// A Room is what a device has for an Account.
type Room struct {
	Total, Free int64
	Available   int64 // after headroom and others' claims; its own leases count as room
	Unqueued    int64 // the part of that which no waiter has earmarked
	Promised    int64 // to others, and not yet used by them
	Reusable    int64 // the part of the caller's cache that counts as room
}

// Room looks at a device on which the caller holds cached bytes that it can use
// again. Those count unless they lie in the headroom, outside any lease.
func (a *Account) Room(d Device, headroom float64, cached int64) (Room, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	h := a.on(d)
	r, err := a.room(h, headroom, true)
	r.Available, r.Unqueued = max(0, r.Available-h.claimed()), max(0, r.Unqueued-h.claimed())
	r.Reusable = max(min(cached, r.covered), cached-r.short)
	return r.Room, err
}

// Alone is [Account.Room] with no ledger.
func Alone(d Device, headroom float64, cached int64) (Room, error) {
	return (&Account{closed: true}).Room(d, headroom, cached)
}

type room struct {
	Room
	short     int64 // how far free memory is below the headroom and the promises
	covered   int64 // how much of what the account holds is inside leases
	contested bool  // someone else has been promised something
	racing    bool  // and may yet give way
}

// room leaves the account's own short claims out. a.mu must be held.
func (a *Account) room(h *holding, headroom float64, queue bool) (room, error) {
	used, leased := a.split(h, h.reserved)
	var s *scan
	if !a.closed && (!h.Host || leased > 0) {
		var err error
		s, err = a.l.read([]Device{h.Device}, a.loose.ID, false)
		a.carryOn(err)
	}
	if s == nil {
		total, free, err := h.Memory()
		n := free - int64(headroom*float64(total))
		return room{Room: Room{Total: total, Free: free, Available: max(0, n), Unqueued: max(0, n)}, short: max(0, -n)}, err
	}
	defer s.close()
	b, p := s.books[0], newPlan(s)
	if queue {
		p.play(nil)
	}
	own := b.inside(s.parent(a.parent))
	for _, l := range a.leases {
		if sh := b.shares[l.ID()]; sh != nil {
			own += min(sh.promised, leased-used)
		}
	}
	r := room{Room: Room{Total: b.total, Free: b.free, Promised: max(0, b.promised-own)}}
	r.Available, r.Unqueued = min(b.free, own+b.available(headroom)), min(b.free, own)
	if !p.earmarked[b] {
		r.Unqueued = min(b.free, own+p.room(&want{Headroom: headroom}, b))
	}
	r.short, r.covered = max(0, b.headroom(headroom)+b.promised-b.free), used
	if parent := b.shares[s.parent(a.parent)]; parent != nil {
		r.covered += parent.bytes
	}
	r.contested = r.Promised > 0 || b.taken && own == 0
	for _, sh := range b.shares {
		r.racing = r.racing || sh.promised > 0 && (sh.Source == Loose || sh.Source == Measured && sh.Child.PID == 0)
	}
	return r, b.err
}

// secure publishes the change that set makes, and keeps it if enough accepts what
// a scan then finds. Otherwise it undoes the change and returns a [*BusyError].
func (a *Account) secure(h *holding, n int64, set func(int64), enough func(room) bool, look func() (room, error)) error {
	for try := 0; ; try++ {
		set(n)
		a.carryOn(a.publish())
		if c := a.looseClaim(h); c.Bytes == c.Used {
			return nil // within its leases
		}
		a.l.stall()
		r, err := look()
		if err == nil && enough(r) {
			return nil
		}
		set(0)
		a.carryOn(a.publish())
		if err != nil {
			return err
		}
		if !r.racing || try == 2 {
			return &BusyError{Status{Reason: fmt.Sprintf("%s of %s is promised to other jobs (see berth top)", size.Format(r.Promised), h.Name)}}
		}
		time.Sleep(rand.N(500 * time.Microsecond << try))
	}
}

// Claim sets n bytes of a device aside for growth that is about to happen, until
// release is called. It never waits in line; if polite, it also leaves alone what
// waiters have earmarked. Without room it returns a [*BusyError].
func (a *Account) Claim(d Device, n int64, headroom float64, polite bool) (release func(), err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	h, remains := a.on(d), new(int64)
	drop := func() { h.claims = slices.DeleteFunc(h.claims, func(c *int64) bool { return c == remains }) }
	h.claims = append(h.claims, remains)
	enough := func(r room) bool { return r.Unqueued >= h.claimed() }
	look := func() (room, error) { return a.room(h, headroom, polite) }
	if err := a.secure(h, min(n, maxBytes/1024), func(n int64) { *remains = n }, enough, look); err != nil {
		drop()
		return nil, err
	}
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		drop()
		a.carryOn(a.publish())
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
	return Gate{a, a.on(d)}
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
	if n <= h.claimed() {
		return nil
	}
	enough := func(r room) bool {
		if h.room = -1; r.contested {
			h.room = r.Available
		}
		return !r.contested || r.Available >= n
	}
	look := func() (room, error) {
		r, _ := a.room(h, 0, false) // as above: the driver will say
		return r, nil
	}
	return a.secure(h, min(n, maxBytes/1024), func(n int64) { h.growing = n }, enough, look)
}

// Holding records what the pool holds: after growth, and before giving back.
func (g Gate) Holding(reserved int64) {
	a, h := g.a, g.h
	a.mu.Lock()
	defer a.mu.Unlock()
	grown := reserved - h.reserved
	if h.room >= 0 {
		h.room = max(0, h.room-grown)
	}
	for _, c := range h.claims {
		n := min(*c, max(grown, 0))
		*c, grown = *c-n, grown-n
	}
	h.reserved, h.base, h.growing = reserved, min(h.base, reserved), 0
	if !h.Host || len(a.leases) > 0 {
		a.carryOn(a.publish())
	}
}

// Room estimates the most that Admit would accept, or is negative if nothing is
// known to stand in the way. It does not read the ledger.
func (g Gate) Room() int64 {
	g.a.mu.Lock()
	defer g.a.mu.Unlock()
	return g.h.room
}
