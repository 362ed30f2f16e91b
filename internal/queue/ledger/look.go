package ledger

// One look: a scan, the policy's plan for it, and what that means for each of a queue's
// applicants. Whoever looks also rings the others whom the plan lets start, so a line moves
// even though most of it sleeps.

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/policy"
)

const (
	// reservationGrace is how long a reservation outlasts its use.
	reservationGrace = time.Second
	// startWithin is how long a waiter that answers has to start once the plan says so. One
	// that does not must see the machine differently, and is passed over.
	startWithin = 2 * time.Second
	passOverFor = 5 * time.Second
)

// look scans the ledger and decides what each applicant can do now. It sets the err of one that
// must be refused, and then returns nothing. The scan that it returns is closed.
func (q *Queue) look() (*scan, []outlook) {
	s, refused := q.scan()
	if refused {
		return nil, nil
	}
	defer s.close()
	for _, a := range q.applicants {
		a.err = s.checkPossible(&a.Want)
		if a.err != nil {
			return nil, nil
		}
		a.prepare(s)
	}
	p := s.plan(q.passOver)
	places := p.places()
	outlooks := make([]outlook, len(q.applicants))
	for i, a := range q.applicants {
		outlooks[i] = a.judge(p, places)
	}
	if err := s.line().err; err != nil {
		q.applicants[0].err = q.l.fail(err)
		return nil, nil
	}
	q.alarm.waiters = len(p.waiting)
	q.ringOthers(p)
	q.watchPredecessor(s, outlooks)
	return s, outlooks
}

// scan reads the ledger for all applicants, unless one of them is refused first.
func (q *Queue) scan() (s *scan, refused bool) {
	var options scanOptions
	for _, a := range q.applicants {
		if a.cancelled() {
			a.err = ErrCancelled
		}
		if a.ForPID && !a.anyProcessRuns() && a.err == nil {
			a.err = fmt.Errorf("process %d ended while its claim was waiting", a.request.PID)
		}
		if a.err != nil {
			return nil, true
		}
		// The caller's own processes do not keep it off a device.
		anyExclusive := slices.ContainsFunc(a.request.Devices, func(d Device) bool { return d.Exclusive })
		if a.ForPID || (a.Source == Reported && anyExclusive) {
			self := a.record
			self.Parent = a.request.Parent
			options.self = &self
		}
		options.outsiders = options.outsiders || a.Want.Whole || len(a.Want.Among) > 1 || anyExclusive
	}
	first := q.applicants[0]
	_, first.err = q.l.loadSettings()
	if first.err == nil {
		s, first.err = q.l.scan(devicesOf(q.applicants), options)
	}
	return s, first.err != nil
}

// prepare brings a's record up to date with the scan, and puts it among the scan's waiters.
func (a *applicant) prepare(s *scan) {
	above := s.ancestry(a.request.Parent)
	wantsGPU := !a.request.Devices[0].Host
	inHostJob := len(above) > 0 && wantsGPU && !above.holdsGPU()
	a.InHostJob = inHostJob && !a.request.Independent
	a.Parent, a.drawsOn = "", ""
	if len(above) > 0 {
		a.drawsOn = a.request.Parent
	}
	if !inHostJob && !a.request.Independent {
		a.Parent = a.drawsOn
	}
	a.dropUselessReservations(s)

	q := s.line()
	i := slices.IndexFunc(q.waiters, func(w *waiter) bool { return w.key == a.key() })
	if i < 0 {
		if !a.exists() {
			a.Ticket = max(a.Ticket, q.lastTicket(s.now)+1) // even if the clock has been set back
		}
		i = len(q.waiters)
		q.waiters = append(q.waiters, &waiter{})
	}
	w := q.waiters[i]
	w.entry = entry{key: a.key(), kind: kindWaiting, mask: a.mask(), class: a.class(s.l.uid), instant: a.Arrived}
	w.opened, w.own = true, true
	if !a.Want.claimsNothing() {
		w.peer = &peer{record: a.record, uid: s.l.uid}
	}
}

func (q *line) lastTicket(now time.Time) (last int64) {
	for _, w := range q.waiters {
		if w.ticket-now.UnixNano() < int64(farFuture) {
			last = max(last, w.ticket)
		}
	}
	return last
}

// dropUselessReservations gives up a's reservations once one has been of no use for a while.
func (a *applicant) dropUselessReservations(s *scan) {
	useless := slices.ContainsFunc(a.Reservations, func(uuid string) bool {
		t := s.tallyOf(uuid)
		if a.Want.Whole || t.Exclusive {
			return t.outsideBlocker() != ""
		}
		return t.mostFree+t.returning-t.headroom(a.Want.Headroom) < a.Want.Bytes
	})
	switch {
	case !useless:
		a.uselessSince = time.Time{}
	case a.uselessSince.IsZero():
		a.uselessSince = s.now
	case s.now.Sub(a.uselessSince).Abs() > reservationGrace:
		a.Reservations, a.uselessSince, a.published = nil, time.Time{}, false
	}
}

// judge returns what the plan means for a.
func (a *applicant) judge(p *plan, places []int) outlook {
	parent := findHolder(p.holders, a.drawsOn, p.l.uid)
	if a.Parent != "" {
		o := p.judgeNested(&a.record, parent)
		o.nested = true
		return o
	}
	if a.Want.claimsNothing() {
		listed := want{Among: a.Want.Among, Count: a.Want.Count, Order: Listed}
		return outlook{take: p.candidates(nil, &listed, func(int) bool { return true })}
	}
	index := slices.IndexFunc(p.waiting, func(w *waiter) bool { return w.key == a.key() })
	decision := p.Decisions[index]
	o := outlook{status: Status{Place: places[index]}}
	if a.request.Independent && parent != nil && decision.Verdict != policy.InTurn {
		o.take = p.insideParent(parent, &a.Want)
		o.nested = o.take != nil
	}
	if o.take == nil && a.mayStart(p, decision, parent) {
		o.take = decision.Devices
	}
	if o.take != nil {
		return o
	}
	for _, victim := range decision.Evict {
		a.askToYield(p.running[victim].key())
	}
	a.noteConclusions(p, decision)
	o.status = p.status(index, places[index])
	o.reserves = len(a.Reservations) > 0
	if a.InHostJob && !p.hostFitsAtOnce(parent, &a.Want) {
		o.status = Status{Place: places[index], Reason: nestedReason(&a.Want, parent.ID)}
		o.refused = !p.hostMayFit(parent, &a.Want)
	}
	if at := slices.Index(p.Order, index); at > 0 {
		o.before = p.waiting[p.Order[at-1]]
	}
	return o
}

// mayStart reports whether the decision lets a start. The policy does not know what is left
// in a parent, so inside one the host memory is checked here.
func (a *applicant) mayStart(p *plan, decision policy.Decision, parent *peer) bool {
	return decision.Verdict == policy.Start && (!a.InHostJob || p.hostFitsAtOnce(parent, &a.Want))
}

// noteConclusions puts the decision into a's record, for those who see fewer devices.
func (a *applicant) noteConclusions(p *plan, decision policy.Decision) {
	var reserved []string
	for _, i := range decision.Devices {
		if uuid := p.tallies[i].UUID; slices.Contains(a.Want.Among, uuid) {
			reserved = append(reserved, uuid)
		}
	}
	hopeless := decision.Verdict == policy.Hopeless || decision.Verdict == policy.UserLimit
	hostShort := slices.ContainsFunc(p.tallies, func(t *tally) bool { return t.Host && t.available(0) < a.Want.HostBytes })
	if !slices.Equal(reserved, a.Reservations) || hopeless != a.Hopeless || hostShort != a.HostShort {
		a.Reservations, a.Hopeless, a.HostShort, a.published = reserved, hopeless, hostShort, false
	}
}

// A due waiter is one that the plan has had start in every look since some time.
type due struct {
	since      time.Time
	passedOver bool
}

// ringOthers wakes the waiters that may start, and those that are first or hold others up
// and have not been heard from lately. It notes who should have started by the next look.
func (q *Queue) ringOthers(p *plan) {
	before := q.due
	q.due = map[key]due{}
	for k, d := range before {
		if d.passedOver && p.now.Sub(d.since).Abs() < passOverFor {
			q.due[k] = d
		}
	}
	rings := 0
	for place, index := range p.Order {
		w, decision := p.waiting[index], p.Decisions[index]
		matters := place == 0 || len(decision.Devices) > 0
		if w.own || !matters || !p.line().load(w) {
			continue
		}
		starts := decision.Verdict == policy.Start
		if starts {
			q.due[w.key] = cmp.Or(before[w.key], due{since: p.now})
		}
		if rings < maxRings && (starts || p.isSilent(w)) {
			p.line().ring(w)
			rings++
		}
	}
}

// passOver reports whether w has answered its bell and still not started when the plan said so.
func (q *Queue) passOver(w *waiter) bool {
	d, isDue := q.due[w.key]
	if !isDue || w.peer == nil {
		return false
	}
	answered := time.Unix(0, w.peer.Heartbeat).Sub(d.since) > startWithin/2
	d.passedOver = answered && q.l.now().Sub(d.since) > startWithin
	q.due[w.key] = d
	return d.passedOver
}

// isSilent reports whether the opened waiter w should be asked to show that it lives.
func (s *scan) isSilent(w *waiter) bool {
	return s.now.Sub(time.Unix(0, w.peer.Heartbeat)).Abs() > 2*heartbeat
}

// watchPredecessor has the queue woken when the waiter before its first one leaves or dies.
func (q *Queue) watchPredecessor(s *scan, outlooks []outlook) {
	q.alarm.watch(-1)
	for _, o := range outlooks {
		if o.before != nil && !o.before.own && q.wait {
			bell, _ := s.line().openBell(o.before)
			q.alarm.watch(bell)
			return
		}
	}
}
