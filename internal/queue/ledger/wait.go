package ledger

// Taking a lease. A waiter sleeps until its bell rings, the waiter before it
// leaves or dies (which closes that one's bell), or its time is up. Leases that
// end ring the bell; polling finds what tells nobody, such as a killed holder or
// an outsider that frees memory. The time grows with the square of the place in
// line, up to farPoll, and from there with the cost of a look, which lists all
// that are ahead.

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	firstPoll = 100 * time.Millisecond // of the first in line
	farPoll   = time.Minute
	heartbeat = time.Second // the longest sleep of a waiter that has earmarks or no bell
	maxLost   = 12          // races in a row, before it counts as no room
	doubtFor  = time.Second // how long an earmark outlasts its use
)

// A Request asks for the same amount on each of Count devices, all or none.
type Request struct {
	Devices  []Device // the candidates
	Count    int      // 0 means 1
	Bytes    int64    // with 0 and no Whole, the lease claims nothing and is granted at once
	Whole    bool     // take idle devices and exclude all others; Bytes is ignored
	Order    Order
	Headroom float64 // the fraction of each device to leave alone

	ID     string // from NewID, or empty for a new one
	Name   string // shown to every user, so never a command's arguments
	Source Source // Measured or Reported

	// Parent is the value of $BERTH_LEASE. If it names a live lease of this user
	// that claims anything, the request draws on that and never joins the line. It
	// waits only for other leases inside the same parent, and otherwise fails with ErrBusy.
	Parent string

	// Waiting, if not nil, is called by Acquire's goroutine once the request is in
	// line, and again whenever it finds that its Status has changed.
	Waiting func(Status)
}

func (r *Request) record() (record, error) {
	w := want{Count: max(r.Count, 1), Bytes: r.Bytes, Whole: r.Whole, Order: r.Order, Headroom: r.Headroom}
	if w.Whole {
		w.Bytes = 0
	}
	for _, d := range r.Devices {
		if slices.Contains(w.Among, d.UUID) {
			return record{}, fmt.Errorf("%s is listed twice", d.Name)
		}
		w.Among, w.Host = append(w.Among, d.UUID), w.Host || d.inHostMemory()
	}
	id := r.ID
	if id == "" {
		id = NewID()
	}
	switch {
	case r.Bytes < 0 || r.Count < 0:
		return record{}, errors.New("a request's size and count cannot be negative")
	case !(r.Headroom >= 0 && r.Headroom <= 1):
		return record{}, fmt.Errorf("headroom is %v; want a fraction from 0 to 1", r.Headroom)
	case !validID(id):
		return record{}, fmt.Errorf("%q is not a lease's id", id)
	case w.Count > len(w.Among):
		return record{}, tooLarge(fmt.Sprintf("need %d devices, which can never fit: there are only %d to choose from", w.Count, len(w.Among)))
	}
	return record{ID: id, Label: label(r.Name), Source: r.Source, Want: w}, nil
}

func label(name string) string { return strings.ToValidUTF8(name[:min(len(name), maxLabel)], "") }

// Acquire waits in line until the request is granted. If ctx ends first, the
// error matches both context.Cause(ctx) and [ErrBusy]. A request that fits is
// granted whatever the state of ctx.
func (l *Ledger) Acquire(ctx context.Context, r Request) (*Lease, error) {
	return l.acquire(ctx, r, true)
}

// TryAcquire grants the request if it fits now without passing anyone in line,
// and otherwise returns a [*BusyError].
func (l *Ledger) TryAcquire(r Request) (*Lease, error) {
	return l.acquire(context.Background(), r, false)
}

// An applicant is a request on its way to being a lease.
type applicant struct {
	*file
	Request Request
	wait    bool

	before  int       // the bell of the waiter before it, or -1
	doubted time.Time // since when an earmark has seemed useless
	hurry   time.Duration
}

func (l *Ledger) apply(r Request, wait bool) (*applicant, error) {
	rec, err := r.record()
	return &applicant{file: l.newFile(rec), Request: r, wait: wait, before: -1, hurry: firstPoll}, err
}

func (l *Ledger) acquire(ctx context.Context, r Request, wait bool) (*Lease, error) {
	a, err := l.apply(r, wait)
	if err != nil {
		return nil, err
	}
	for told := (Status{}); ; {
		lease, o, err := a.step()
		if lease != nil {
			return lease, nil
		}
		if err == nil {
			if o.status != told && r.Waiting != nil {
				r.Waiting(o.status)
			}
			told = o.status
			if a.sleep(ctx, o); ctx.Err() == nil {
				continue
			}
			err = fmt.Errorf("%w: %w", context.Cause(ctx), &BusyError{o.status})
		}
		a.giveUp()
		return nil, err
	}
}

// step goes as far as it can without sleeping: to a lease, an error, or a place in line.
func (a *applicant) step() (*Lease, outlook, error) {
	for lost := 0; ; {
		o, err := a.look()
		if o.take != nil && lost == maxLost {
			o = outlook{status: Status{Place: 1, Reason: a.Want.need() + ", but others keep taking the room first"}}
		}
		switch {
		case err != nil:
			return nil, o, err
		case o.take != nil:
			if lease, err := a.claim(o.take); lease != nil || err != nil {
				return lease, o, err
			}
			// Both racers may have given way. Those in line then sort it out by
			// ticket, and the rest by chance.
			lost++
			time.Sleep(rand.N(200 * time.Microsecond << min(lost, 8)))
		case !a.wait || a.Parent != "" && o.aside:
			return nil, o, &BusyError{o.status}
		case a.queue == nil || a.deleted() || a.queue.entry != a.name(kindWaiting):
			// It then looks again, for whatever changed before it could be rung.
			a.close()
			if err := a.join(); err != nil {
				return nil, o, err
			}
		default:
			return nil, o, nil
		}
	}
}

func (a *applicant) giveUp() {
	a.watch(-1)
	wasSeen := a.fd >= 0
	if a.close(); wasSeen {
		a.wake(a.Request.Devices)
	}
}

func (a *applicant) watch(bell int) {
	closeFD(a.before)
	a.before = bell
}

// look decides what the request can do now.
func (a *applicant) look() (outlook, error) {
	s, err := a.l.read(a.Request.Devices, a.ID, a.Want.Whole || a.queue != nil)
	if err != nil {
		return outlook{}, err
	}
	defer s.close()
	if err := s.possible(&a.Want); err != nil {
		return outlook{}, err
	}
	a.Parent = s.parent(a.Request.Parent)
	p := newPlan(s)
	var o outlook
	switch {
	case a.Parent != "":
		o = p.nested(&a.record)
	case a.Want.Bytes == 0 && !a.Want.Whole:
		return outlook{verdict: verdict{take: s.books[:a.Want.Count]}}, nil
	default:
		a.doubt(s)
		o = p.play(&a.record)
	}
	if s.line.err != nil {
		return outlook{}, a.l.fail(s.line.err)
	}
	if o.take == nil && a.queue != nil {
		a.announce(o.verdict)
		a.watch(-1)
		for i := len(o.ahead) - 1; i >= 0 && a.before < 0; i-- {
			bell, _ := s.line.openBell(o.ahead[i])
			a.watch(bell)
		}
	}
	return o, nil
}

// doubt gives up the earmarks once one of them has been of no use for a while.
func (a *applicant) doubt(s *scan) {
	useless := slices.ContainsFunc(s.books, func(b *book) bool {
		return slices.Contains(a.Earmarks, b.UUID) && !viable(&a.Want, b)
	})
	switch {
	case !useless:
		a.doubted = time.Time{}
	case a.doubted.IsZero():
		a.doubted = s.now
	case s.now.Sub(a.doubted) > doubtFor:
		a.Earmarks, a.doubted = nil, time.Time{}
		_ = a.write() // others work it out for themselves
	}
}

// announce writes the verdict down for those who see fewer devices.
func (a *applicant) announce(v verdict) {
	var earmarks []string
	for _, b := range v.earmarks {
		earmarks = append(earmarks, b.UUID)
	}
	if !slices.Equal(earmarks, a.Earmarks) || v.aside != a.Aside {
		a.Earmarks, a.Aside = earmarks, v.aside
		_ = a.write() // as above
	}
}

// claim tries to take the books' devices, and returns nil if it lost a race.
func (a *applicant) claim(take []*book) (*Lease, error) {
	devices := make([]Device, len(take))
	a.Claims, a.Since = nil, a.l.now().UnixNano()
	for i, b := range take {
		devices[i] = b.Device
		c := b.claim(a.Want.Bytes, 0)
		switch parent := b.shares[a.Parent]; {
		case !a.Want.Whole:
		case parent != nil && parent.here && !parent.whole:
			c.Bytes = min(parent.bytes, b.inside(a.Parent))
		default:
			c.Bytes, c.Whole = b.total, true
		}
		a.Claims = append(a.Claims, c)
	}
	a.l.stall()
	if err := a.hold(); err != nil {
		return nil, err
	}
	a.l.stall()
	ok, err := a.confirm(devices)
	if err != nil {
		return nil, err
	}
	if a.l.stall(); ok {
		if a.watch(-1); a.queue != nil {
			a.leave()
			a.wake(a.Request.Devices)
		}
		return &Lease{file: a.file, devices: devices}, nil
	}
	if a.wait && a.queue == nil {
		err = a.join()
	}
	if a.withdraw(); a.queue == nil {
		a.close()
	}
	a.wake(devices) // they may have gone to sleep on seeing the claim
	return nil, err
}

// confirm is the second scan: it reports whether the claim fits beside every
// other claim that had been published when this one was.
func (a *applicant) confirm(devices []Device) (bool, error) {
	if a.Want.Bytes == 0 && !a.Want.Whole || a.l.skipSecondScan {
		return true, nil
	}
	s, err := a.l.read(devices, a.ID, a.Want.Whole)
	if err != nil {
		return false, err
	}
	defer s.close()
	p := newPlan(s)
	return !slices.ContainsFunc(s.books, func(b *book) bool { return !p.admits(&a.record, b) }), nil
}

func (a *applicant) sleep(ctx context.Context, o outlook) {
	place := time.Duration(o.status.Place)
	d := min(firstPoll*place*min(place, 100), max(farPoll, firstPoll*place))
	if len(o.earmarks) > 0 || a.queue.bell < 0 {
		d = min(d, heartbeat)
	}
	// A driver may free a job's memory a moment after the job has ended.
	if a.hurry < firstPoll && place == 1 {
		d, a.hurry = a.hurry, 2*a.hurry
	}
	d -= rand.N(d / 8) // so that those who came together do not wake together
	d = max(d, a.l.minSleep)

	if bell := a.queue.bell; bell < 0 {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
	} else if listen(ctx, bell, a.before, d) {
		a.hurry = 8 * time.Millisecond
	}
	if now := a.l.now(); now.Sub(time.Unix(0, a.Heartbeat)).Abs() > heartbeat/2 {
		a.Heartbeat = now.UnixNano()
		_ = a.write() // at worst it is passed over for a while
	}
}

// listen waits until bell rings, before loses its reader, ctx ends or d has
// passed. It empties the bell and reports whether it had rung.
func listen(ctx context.Context, bell, before int, d time.Duration) bool {
	done := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_, _ = unix.Write(bell, []byte{0})
		close(done)
	})
	fds := []unix.PollFd{{Fd: int32(bell), Events: unix.POLLIN}, {Fd: int32(before)}}
	_, _ = unix.Poll(fds, int(d.Milliseconds())+1) // an interruption is only an early look
	if !stop() {
		<-done // the bell must outlive that write
	}
	var buf [512]byte
	n, _ := unix.Read(bell, buf[:])
	return n > 0
}
