package run

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text"
)

// Grace is how long a cancelled job has between SIGTERM and SIGKILL.
const Grace = 10 * time.Second

// Cancel ends the given jobs of this user and returns when they are gone. One
// that cannot be cancelled does not save the others.
func Cancel(ids []string, grace time.Duration, note func(string)) error {
	live, unreadable := ledger.New(ledger.DefaultDir(), note).Jobs()
	byID := map[string]ledger.Job{}
	var all []child.Target // any of them may run inside one that is cancelled
	for _, j := range live {
		// Anyone can write a record with any id, so the user's own comes first.
		if old, taken := byID[j.ID]; !taken || old.UID != os.Geteuid() {
			byID[j.ID] = j
		}
		if j.State == ledger.Running {
			all = append(all, child.Target{Owner: j.Owner, Child: j.Child})
		}
	}

	var mu sync.Mutex
	var failures []string
	report := func(message string, err error) {
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			failures = append(failures, err.Error())
		} else {
			note(message)
		}
	}
	waiting, running := map[string]child.Target{}, map[string]child.Target{}
	for _, id := range ids {
		switch t, over, err := target(id, byID); {
		case err != nil && unreadable != nil:
			report("", unreadable)
		case err != nil || over:
			report(fmt.Sprintf("job %s has already ended", id), err)
		case t.Child == proc.ID{}:
			waiting[id] = t
		default:
			running[id] = t
		}
	}
	// The waiters go first, or they would start in the room that the others leave.
	for _, wave := range []map[string]child.Target{waiting, running} {
		var wg sync.WaitGroup
		for id, t := range wave {
			wg.Go(func() {
				switch killed, err := child.Terminate(t, all, grace); {
				case err != nil:
					report("", fmt.Errorf("job %s: %w", id, err))
				case killed:
					report(fmt.Sprintf("cancelled job %s; it outlasted SIGTERM by %s and was killed", id, text.Duration(grace)), nil)
				default:
					report("cancelled job "+id, nil)
				}
			})
		}
		wg.Wait()
	}
	if failures != nil {
		return errors.New(strings.Join(failures, "; "))
	}
	return nil
}

// target returns the processes of a job of this user's, unless it is over.
func target(id string, live map[string]ledger.Job) (t child.Target, over bool, err error) {
	if detached, err := openDetached(id); err == nil {
		r, err := detached.Record()
		switch {
		case err != nil || r.Over():
			return t, true, err
		case !r.Here():
			return t, false, fmt.Errorf("job %s runs on %s; cancel it there", id, r.Host)
		}
		t = child.Target{Owner: r.Supervisor, Child: r.Child}
	} else if j, ok := live[id]; !ok {
		return t, false, fmt.Errorf("there is no job %q; 'berth top' lists the ids%s", id, Offer(LiveJobs(), id))
	} else if j.UID != os.Geteuid() {
		return t, false, fmt.Errorf("job %s belongs to another user (uid %d); you can cancel only your own", id, j.UID)
	} else {
		t = child.Target{Owner: j.Owner, Child: j.Child}
	}
	_, ownerSeen := proc.Find(t.Owner)
	if _, childSeen := proc.Find(t.Child); ownerSeen || childSeen {
		return t, false, nil
	}
	if !proc.Visible(t.Owner) {
		return t, false, fmt.Errorf("job %s runs outside this container; cancel it there", id)
	}
	if _, listed := liveJob(id); listed { // asked again, since it may have just ended
		return t, false, fmt.Errorf("job %s has ended, but a process that it left behind still holds its claim; end that process with kill", id)
	}
	return t, true, nil
}
