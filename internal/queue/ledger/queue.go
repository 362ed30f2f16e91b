package ledger

// From a request to a lease. A process looks: it scans the ledger and asks the policy about
// its requests (look.go). One that may start is claimed (grant.go). The others join the line,
// and the process sleeps until there is reason to look again (sleep.go).

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// maxLostRaces in a row count as no room.
const maxLostRaces = 12

// Acquire waits in line until the request is granted. If ctx ends first, the
// error matches both context.Cause(ctx) and [ErrBusy]. A request that fits is
// granted whatever the state of ctx.
func (l *Ledger) Acquire(ctx context.Context, r Request) (*Lease, error) {
	return l.acquire(ctx, r, true)
}

// TryAcquire grants the request if it may start now, and otherwise returns a [*BusyError].
func (l *Ledger) TryAcquire(r Request) (*Lease, error) {
	return l.acquire(context.Background(), r, false)
}

func (l *Ledger) acquire(ctx context.Context, r Request, wait bool) (*Lease, error) {
	q := l.newQueue(wait)
	defer q.Close()
	q.Set([]Request{r})
	a := q.applicants[0]
	id, lease, err := q.Next(ctx)
	if id == "" {
		err = fmt.Errorf("%w: %w", context.Cause(ctx), &BusyError{a.status})
	}
	return lease, err
}

// A Queue keeps several requests in line at the cost of one. It is not safe for concurrent use.
type Queue struct {
	l          *Ledger
	wait       bool // false for TryAcquire
	dispatcher bool
	applicants []*applicant
	alarm      alarm
	due        map[key]due // the other waiters that should have started
}

// An applicant is a request on its way to being a lease.
type applicant struct {
	*file
	request Request
	err     error // why it is refused

	drawsOn      string    // the lease that it will be nested in, as last seen
	status       Status    // as last told
	uselessSince time.Time // since when a reservation of its own has been of no use
	published    bool      // its file has all of its record
}

// An outlook is what one applicant learns from a look.
type outlook struct {
	take     []int // the scanned devices that it may take now, or nil
	nested   bool  // out of its parent's claim
	refused  bool  // it can neither start nor wait
	reserves bool
	status   Status
	before   *waiter // the one just ahead of it, or nil
}

// NewQueue returns an empty queue for a dispatcher: a process that stands in line for jobs
// which others will run. See [Lease.Forget].
func (l *Ledger) NewQueue() *Queue {
	q := l.newQueue(true)
	q.dispatcher = true
	return q
}

func (l *Ledger) newQueue(wait bool) *Queue { return &Queue{l: l, wait: wait, alarm: newAlarm()} }

// Set makes requests the queue's own, matched by ID. One that is there already keeps its
// place, and only its More, Estimate, Priority and Waiting are updated. New ones join the
// line in [Queue.Next].
func (q *Queue) Set(requests []Request) {
	old := q.applicants
	q.applicants = nil
	for _, r := range requests {
		i := slices.IndexFunc(old, func(a *applicant) bool { return a.ID == r.ID })
		if i < 0 {
			q.applicants = append(q.applicants, q.newApplicant(r))
			continue
		}
		a := old[i]
		old = slices.Delete(old, i, i+1)
		if a.request.More != r.More || a.request.Estimate != r.Estimate || a.request.Priority != r.Priority {
			a.updateFrom(&r)
			a.published = false
		}
		a.request.More, a.request.Estimate, a.request.Priority, a.request.Waiting = r.More, r.Estimate, r.Priority, r.Waiting
		q.applicants = append(q.applicants, a)
	}
	q.withdraw(old)
}

func (q *Queue) newApplicant(r Request) *applicant {
	stored, err := r.record()
	if err != nil {
		stored = record{ID: r.ID}
		if r.ID == "" {
			stored.ID = NewID()
		}
	}
	if now := q.l.instant(); stored.Arrived <= 0 || stored.Arrived > now {
		stored.Arrived = now
	}
	stored.Dispatched = q.dispatcher
	return &applicant{file: q.l.newFile(stored), request: r, err: err}
}

// Close takes every request out of the line.
func (q *Queue) Close() {
	q.withdraw(q.applicants)
	q.applicants = nil
	q.alarm.watch(-1)
}

// withdraw closes the files of applicants, and wakes those who may have waited behind them.
func (q *Queue) withdraw(applicants []*applicant) {
	seen := slices.DeleteFunc(slices.Clone(applicants), func(a *applicant) bool { return !a.exists() })
	for _, a := range seen {
		a.close()
	}
	if len(seen) > 0 {
		q.l.wake(devicesOf(seen), seen[0].Parent)
	}
}

// devicesOf returns all that any of applicants asks for.
func devicesOf(applicants []*applicant) (devices []Device) {
	for _, a := range applicants {
		for _, d := range a.request.allDevices() {
			if !slices.ContainsFunc(devices, func(other Device) bool { return other.UUID == d.UUID }) {
				devices = append(devices, d)
			}
		}
	}
	return devices
}

// Next waits until one request is granted or refused, takes that out of the queue and returns
// its id. If ctx ends first, the id is empty, the error is ctx's, and all stay in line. It looks
// once whatever the state of ctx.
func (q *Queue) Next(ctx context.Context) (id string, lease *Lease, err error) {
	for {
		a, lease := q.step()
		if a != nil {
			q.applicants = slices.DeleteFunc(q.applicants, func(other *applicant) bool { return other == a })
			if lease == nil {
				q.withdraw([]*applicant{a})
			}
			q.alarm.hurry()
			return a.ID, lease, a.err
		}
		Disconnect(devicesOf(q.applicants))
		q.sleep(ctx)
		if ctx.Err() != nil {
			return "", nil, ctx.Err()
		}
	}
}

// step goes as far as it can without sleeping. It returns an applicant with its lease, or one
// whose err is set, or else nil once all are in line.
func (q *Queue) step() (*applicant, *Lease) {
	for lost := 0; len(q.applicants) > 0; {
		s, outlooks := q.look()
		if i := slices.IndexFunc(q.applicants, func(a *applicant) bool { return a.err != nil }); i >= 0 {
			return q.applicants[i], nil
		}
		if lost == maxLostRaces {
			q.giveUpRacing(outlooks)
		}
		i := firstToStart(outlooks)
		if i < 0 {
			if q.standInLine(outlooks) {
				return nil, nil
			}
			continue // and look again, for whatever changed before they could be rung
		}
		a := q.applicants[i]
		lease, err := a.claim(s, outlooks[i], q.wait)
		a.err = err
		if lease != nil || err != nil {
			return a, lease
		}
		// Both racers may have given way. Those in line then sort it out by the policy, and the rest by chance.
		lost++
		time.Sleep(rand.N(200 * time.Microsecond << min(lost, 8)))
	}
	return nil, nil
}

// firstToStart returns the index of the outlook that may start and is first in line, or -1.
func firstToStart(outlooks []outlook) int {
	first := -1
	for i, o := range outlooks {
		if o.take != nil && (first < 0 || o.status.Place < outlooks[first].status.Place) {
			first = i
		}
	}
	return first
}

func (q *Queue) giveUpRacing(outlooks []outlook) {
	for i, a := range q.applicants {
		if outlooks[i].take != nil {
			outlooks[i] = outlook{status: Status{Place: 1, Reason: a.Want.need() + ", but others keep taking the room first"}}
		}
	}
}

// standInLine puts the applicants in line, or refuses those that may not wait. It reports
// whether all were in line already, and then tells each its status.
func (q *Queue) standInLine(outlooks []outlook) (settled bool) {
	settled = true
	for i, a := range q.applicants {
		switch {
		case !q.wait || outlooks[i].refused:
			a.err = &BusyError{outlooks[i].status}
			settled = false
		case a.place == nil || a.place.filename != a.waitingName(q.l.uid) || a.deleted():
			a.close()
			a.err = a.joinLine()
			settled = false
		case !a.published:
			a.published = a.write() == nil // if not, others work it out for themselves
		}
	}
	if !settled {
		return false
	}
	q.alarm.set(outlooks)
	for i, a := range q.applicants {
		told := a.status
		a.status = outlooks[i].status
		changed := a.status.Place != told.Place || a.status.Reason != told.Reason
		if changed && a.request.Waiting != nil {
			a.request.Waiting(a.status)
		}
	}
	return true
}
