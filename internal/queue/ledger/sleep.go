package ledger

// A queue sleeps until one of its bells rings, the waiter before it leaves or dies (which
// closes that one's bell), or its time is up. Leases that end ring the bell. Polling finds
// what tells nobody, such as a killed holder or an outsider that frees memory.
//
// The first in line polls often just after a ring, since a driver may free a job's memory a
// moment after the job has ended, and then ever less often, down to firstPoll. For the others
// the time grows with the square of their place, up to about farPoll. It also grows with the
// length of the line, since a look lists all who wait.

import (
	"context"
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"
)

const (
	quickPoll = 8 * time.Millisecond
	firstPoll = 400 * time.Millisecond
	farPoll   = time.Minute
	heartbeat = time.Second // the longest sleep of a waiter that has reservations or no bell
)

// An alarm says when a queue looks again.
type alarm struct {
	place    int           // the best of its applicants' places
	waiters  int           // the length of the line
	reserves bool          // one of them has reservations
	pause    time.Duration // the next sleep, if it is first
	before   int           // the bell of the waiter before it, or -1
}

func newAlarm() alarm { return alarm{before: -1, pause: firstPoll / 4} }

func (a *alarm) hurry() { a.pause = quickPoll }

// watch replaces the bell that a listens to, and closes the old one.
func (a *alarm) watch(bell int) {
	closeFD(a.before)
	a.before = bell
}

func (a *alarm) set(outlooks []outlook) {
	a.place, a.reserves = maxCount, false
	for _, o := range outlooks {
		a.place = min(a.place, o.status.Place)
		a.reserves = a.reserves || o.reserves
	}
}

// next returns how long to sleep now.
func (a *alarm) next() time.Duration {
	if a.place <= 1 {
		d := a.pause
		a.pause = min(a.pause*3/2, firstPoll)
		return d
	}
	place := time.Duration(a.place)
	effort := time.Duration(1 + a.waiters/50) // of a look, beside one at a short line
	d := min(firstPoll/4*place*min(place, 100)*effort, max(farPoll, 2*firstPoll*place))
	if a.reserves {
		return min(d, heartbeat)
	}
	return d
}

func (q *Queue) sleep(ctx context.Context) {
	d := q.alarm.next()
	var bells []int
	for _, a := range q.applicants {
		if a.place.bell < 0 || a.ForPID {
			d = min(d, heartbeat)
		}
		if a.place.bell >= 0 {
			bells = append(bells, a.place.bell)
		}
	}
	d -= rand.N(d / 8) // so that those who came together do not wake together
	d = max(d, q.l.minSleep)
	if len(q.applicants) == 0 {
		<-ctx.Done()
	} else if len(bells) == 0 {
		select {
		case <-ctx.Done():
		case <-time.After(d):
		}
	} else {
		listen(ctx, bells, q.alarm.before, d)
	}
	q.answer()
}

// answer empties the applicants' bells, and has those that others look to show that they live.
func (q *Queue) answer() {
	now := q.l.now()
	for i, a := range q.applicants {
		rung := a.place.bell >= 0 && emptyBell(a.place.bell)
		if rung {
			q.alarm.hurry()
		}
		watched := i == 0 || rung || a.place.bell < 0 || a.status.Place == 1 || len(a.Reservations) > 0
		if watched && now.Sub(time.Unix(0, a.Heartbeat)).Abs() > heartbeat/2 {
			a.Heartbeat = now.UnixNano()
			_ = a.write() // at worst it is passed over for a while
		}
	}
}

// listen waits until one of bells rings, before loses its reader, ctx ends or d has passed.
func listen(ctx context.Context, bells []int, before int, d time.Duration) {
	done := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_, _ = unix.Write(bells[0], []byte{0})
		close(done)
	})
	fds := []unix.PollFd{{Fd: int32(before)}}
	for _, bell := range bells {
		fds = append(fds, unix.PollFd{Fd: int32(bell), Events: unix.POLLIN})
	}
	_, _ = unix.Poll(fds, int(d.Milliseconds())+1) // an interruption is only an early look
	if !stop() {
		<-done // the bell must outlive that write
	}
}
