package jobs

// In version 1 of the format each detached job has a folder, jobs/ID, with its log and a
// file named state. That file is lines of JSON, of which the last whole one counts, and the
// job's wrapper keeps it locked. It lacks the command, so such a job cannot be run again.

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/berth/berth/internal/system/proc"
)

const maxVersion1State = 1 << 20

type version1Record struct {
	Version    int       `json:"version"`
	Name       string    `json:"name"`
	State      string    `json:"state"` // waiting, running or ended
	Host       string    `json:"host"`
	Boot       string    `json:"boot"`
	Supervisor proc.ID   `json:"supervisor"`
	Child      proc.ID   `json:"child"`
	Submitted  time.Time `json:"submitted"`
	Started    time.Time `json:"started"`
	Ended      time.Time `json:"ended"`
	Devices    []string  `json:"devices"`
	Status     int       `json:"status"`

	written time.Time // when its state or its log last changed
}

func (s Store) version1Jobs() []*Job {
	ids, _ := s.names(version1Folder) // the journal's error says it, if the store cannot be read
	var jobs []*Job
	for _, id := range ids {
		record, locked, ok := s.readVersion1(id)
		if !ok {
			continue
		}
		j := &Job{ID: id, Name: record.Name, Submission: &Submission{Submitted: record.Submitted}}
		j.Revision = record.revision(locked)
		j.stored = j.State
		if j.State == Lost {
			j.stored = Running // so that it is read once more
		}
		jobs = append(jobs, j)
	}
	return jobs
}

func (v *View) rereadVersion1(j *Job) {
	record, locked, ok := v.store.readVersion1(j.ID)
	if !ok {
		return
	}
	r := record.revision(locked)
	if r.State == Lost { // it may have ended since it was read
		if record, _, ok = v.store.readVersion1(j.ID); ok {
			r = record.revision(false)
		}
	}
	if r.State != j.stored {
		v.replace(j, r)
		v.index(j)
	}
}

func (s Store) readVersion1(id string) (record version1Record, locked, ok bool) {
	file, err := os.Open(s.path(version1Folder, id, "state"))
	if err != nil {
		return record, false, false
	}
	defer file.Close()
	locked = errors.Is(syscall.Flock(int(file.Fd()), syscall.LOCK_SH|syscall.LOCK_NB), syscall.EWOULDBLOCK)
	data, _ := io.ReadAll(io.LimitReader(file, maxVersion1State))
	record, ok = lastVersion1Record(data)
	for _, name := range []string{"state", "log"} {
		if info, err := os.Stat(s.path(version1Folder, id, name)); err == nil && info.ModTime().After(record.written) {
			record.written = info.ModTime()
		}
	}
	return record, locked, ok
}

func lastVersion1Record(data []byte) (last version1Record, ok bool) {
	for line := range bytes.Lines(data) {
		var record version1Record
		if json.Unmarshal(line, &record) == nil && record.Version >= 1 && record.State != "" {
			last, ok = record, true
		}
	}
	return last, ok
}

func (old version1Record) revision(locked bool) Revision {
	r := Revision{At: old.written, State: Waiting, Status: NoStatus, Wrapper: old.Supervisor}
	r.Site = Site{Host: old.Host, Boot: shortBoot(cmp.Or(old.Boot, old.Host))}
	if old.Boot == "" && old.Host == here().Host {
		r.Site.Boot = here().Boot
	}
	if !old.Started.IsZero() {
		r.State = Running
		r.Attempts = 1
		r.Last = Attempt{old.Host, Outcome{Devices: old.Devices, Started: old.Started, Ended: old.Ended, Status: NoStatus}}
	}
	switch {
	case old.State == "ended":
		r.State = Done
		r.Status = old.Status
		r.Last.Ended = old.Ended
		if old.Status != 0 {
			r.State = Failed
			r.Cause = causeOfStatus(old.Status)
		}
		r.Last.Status = r.Status
		r.Last.Cause = r.Cause
	case r.Site.wasRestarted():
		r.State = Lost
		r.Cause = CauseReboot
	case !locked && !old.isAlive(r.Site):
		r.State = Lost
	}
	return r
}

// isAlive is for a job whose lock is not held. Some network file systems have no locks.
func (old version1Record) isAlive(site Site) bool {
	_, supervised := proc.Find(old.Supervisor)
	_, running := proc.Find(old.Child)
	return site.OnThisKernel() && (supervised || running)
}

func causeOfStatus(status int) Cause {
	const firstSignal, lastSignal = 129, 192
	if status >= firstSignal && status <= lastSignal {
		return CauseSignal
	}
	return CauseExit
}
