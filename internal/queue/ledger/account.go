package ledger

// An Account keeps the ledger right for a program that allocates for itself. Of
// the bytes that it holds on a device, those beyond what it had when it took its
// leases are the leases' use, until those are full. The rest is loose: it stands
// in one more record, which never queues. Loose memory is claimed just before it
// is taken, so that it is never what another process has been promised.
//
//	0 ... base            base ... base+leased        beyond
//	loose                 in the leases, in order     loose
//
// When a lease ends, what was in it joins the base. The other leases keep their use,
// and so what is left of them.

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// ErrHolding comes with [ErrBusy] when an Account may not wait: two that each held
// what the other waited for would wait for ever.
var ErrHolding = errors.New("a program that holds a lease does not wait for another")

// An Account is safe for concurrent use. If the directory is unusable, Acquire
// fails, while the other methods warn once and go by the driver's figures. It
// touches the ledger for the host's memory only while it holds a lease on that.
type Account struct {
	l      *Ledger
	parent string

	mu       sync.Mutex
	loose    *file
	timer    *time.Timer // tends the loose record, once there is one
	leases   []*Lease
	holdings []*holding
	waits    map[*context.CancelCauseFunc]bool
	closed   bool
}

// A holding is an Account's state on one device.
type holding struct {
	Device
	held     int64    // by the program's pool
	base     int64    // the part of that which is from before its leases
	growing  int64    // admitted and not yet reported
	setAside []*int64 // what remains of each call of Claim
	room     int64    // as last seen by Admit; negative if nobody had to be respected
}

// NewAccount returns an account that shows under name and draws on the lease
// parent, if there is one. It touches nothing yet.
func (l *Ledger) NewAccount(name, parent string) *Account {
	if !validID(parent) {
		parent = ""
	}
	loose := l.newFile(record{ID: NewID(), Label: label(name), Source: Loose, Parent: parent})
	return &Account{l: l, parent: parent, loose: loose, waits: map[*context.CancelCauseFunc]bool{}}
}

// holdingLocked returns the account's state on d. a.mu must be held, as for all methods named so.
func (a *Account) holdingLocked(d Device) *holding {
	for _, h := range a.holdings {
		if h.UUID == d.UUID {
			return h
		}
	}
	h := &holding{Device: d, room: -1}
	a.holdings = append(a.holdings, h)
	return h
}

// sizeOn returns an Account's lease's claim on a device. Only that Account changes it.
func (l *Lease) sizeOn(uuid string) int64 {
	for _, c := range l.file.Claims {
		if c.UUID == uuid {
			return c.Bytes
		}
	}
	return 0
}

// splitLocked returns how many of n bytes held on h's device are in the leases, and the leases' size.
func (a *Account) splitLocked(h *holding, n int64) (inLeases, leased int64) {
	for _, l := range a.leases {
		leased += l.sizeOn(h.UUID)
	}
	return min(max(0, n-h.base), leased), leased
}

// usesLocked returns each lease's use of h's device.
func (a *Account) usesLocked(h *holding) []int64 {
	rest, _ := a.splitLocked(h, h.held)
	uses := make([]int64, len(a.leases))
	for i, l := range a.leases {
		uses[i] = min(rest, l.sizeOn(h.UUID))
		rest -= uses[i]
	}
	return uses
}

func (h *holding) totalSetAside() (n int64) {
	for _, remains := range h.setAside {
		n += *remains
	}
	return n
}

// looseClaimLocked returns the loose record's entry for h.
func (a *Account) looseClaimLocked(h *holding) claim {
	target := h.held + max(h.growing, h.totalSetAside())
	targetInLeases, _ := a.splitLocked(h, target)
	heldInLeases, _ := a.splitLocked(h, h.held)
	c := newClaim(h.Device, target-targetInLeases)
	c.Used = h.held - heldInLeases
	return c
}

// publishLocked writes what has changed, and warns if it cannot.
func (a *Account) publishLocked() {
	var claims []claim
	for _, h := range a.holdings {
		for i, used := range a.usesLocked(h) {
			if a.leases[i].sizeOn(h.UUID) > 0 {
				a.warnOf(a.leases[i].report(h.UUID, used))
			}
		}
		if c := a.looseClaimLocked(h); c.Bytes > 0 && !h.Host {
			claims = append(claims, c)
		}
	}
	upToDate := slices.Equal(claims, a.loose.Claims) && (a.loose.held || claims == nil)
	if a.closed || upToDate {
		return
	}
	a.loose.Claims = claims
	a.warnOf(a.loose.hold())
	if a.timer == nil {
		a.timer = time.AfterFunc(time.Second, a.tend)
	}
}

// tend puts the loose record back if it has been deleted. Its memory is in use, so the
// driver's figures count it meanwhile.
func (a *Account) tend() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return
	}
	a.timer.Reset(time.Second)
	if len(a.loose.Claims) > 0 && a.loose.deleted() && a.l.parentExists() {
		a.warnOf(a.loose.hold())
	}
}

// warnOf reports the first failure of the ledger.
func (a *Account) warnOf(err error) {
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
	if a.closed {
		a.mu.Unlock()
		return nil, ErrReleased
	}
	holds := len(a.leases) > 0
	a.waits[&cancel] = true
	a.mu.Unlock()

	lease, err := a.l.acquire(ctx, r, wait && !holds)
	if wait && holds && errors.Is(err, ErrBusy) {
		err = errors.Join(ErrHolding, err)
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.waits, &cancel)
	if err != nil {
		return nil, err
	}
	if a.closed {
		lease.Release()
		return nil, ErrReleased
	}
	a.stopWaitsLocked(ErrHolding)
	for _, d := range lease.devices {
		h := a.holdingLocked(d)
		inLeases, _ := a.splitLocked(h, h.held)
		h.base = h.held - inLeases
	}
	a.leases = append(a.leases, lease)
	return lease, nil
}

func (a *Account) stopWaitsLocked(cause error) {
	for cancel := range a.waits {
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
	for _, h := range a.holdings {
		h.base += a.usesLocked(h)[i]
	}
	a.leases = slices.Delete(a.leases, i, i+1)
	a.publishLocked()
	l.Release()
}

// Unused returns what is left of the account's leases on d.
func (a *Account) Unused(d Device) int64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	h := a.holdingLocked(d)
	used, leased := a.splitLocked(h, h.held)
	return leased - used
}

// Close ends every lease, claim and wait.
func (a *Account) Close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	a.stopWaitsLocked(ErrReleased)
	a.loose.close()
	if a.timer != nil {
		a.timer.Stop()
	}
	for _, l := range a.leases {
		l.Release()
	}
	a.leases = nil
}
