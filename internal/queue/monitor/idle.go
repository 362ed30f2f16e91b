package monitor

// How long has a process left its GPU idle? A job's wrapper watches that and writes it into
// the ledger. Nobody watches outsiders or Go programs, so the monitor does, and keeps what it
// saw in the user's cache for its next run. Between two looks, a process that has hardly used
// the CPU cannot have given a GPU much work.

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
)

const (
	// idleCPU is the part of a core that an idle process may use.
	idleCPU = 0.02
	// closeLooks are near enough to each other that no work goes unseen between them.
	closeLooks = 3 * time.Second
	saveEvery  = 10 * time.Second
)

// A sighting is the last look at an idle process.
type sighting struct {
	Process proc.ID       `json:"process"`
	Since   time.Time     `json:"since"`
	Seen    time.Time     `json:"seen"`
	CPU     time.Duration `json:"cpu"`
}

type idleWatch struct {
	Version   int        `json:"version"`
	Sightings []sighting `json:"sightings"`

	loaded bool
	saved  time.Time
}

// update returns since when each of jobs has been idle, or the zero time.
func (w *idleWatch) update(jobs []ledger.Job, devices []ledger.Device, now time.Time) []time.Time {
	since := make([]time.Time, len(jobs))
	var sightings []sighting
	for i, j := range jobs {
		since[i] = j.IdleSince
		unwatched := j.State == ledger.Outside || (j.State == ledger.Running && j.Source != ledger.Measured)
		if !unwatched || j.PID == 0 {
			continue
		}
		w.loadOnce()
		if !isIdleNow(j, devices) {
			continue
		}
		s := sighting{Process: proc.Identify(j.PID), Since: now, Seen: now}
		s.CPU, _ = proc.CPUTime(j.PID)
		if last := slices.IndexFunc(w.Sightings, s.continues); last >= 0 {
			s.Since = w.Sightings[last].Since
		}
		since[i] = s.Since
		sightings = append(sightings, s)
	}
	changed := len(sightings) != len(w.Sightings)
	w.Sightings = sightings
	if changed || (len(sightings) > 0 && now.Sub(w.saved) > saveEvery) {
		w.save()
		w.saved = now
	}
	return since
}

// continues reports whether s is of the same process as last, and that has stayed idle in between.
func (s sighting) continues(last sighting) bool {
	gap := s.Seen.Sub(last.Seen)
	return s.Process == last.Process && gap >= 0 && (gap < closeLooks || float64(s.CPU-last.CPU) < idleCPU*float64(gap))
}

func isIdleNow(j ledger.Job, devices []ledger.Device) bool {
	for _, d := range devices {
		if !slices.ContainsFunc(j.Uses, func(u ledger.Use) bool { return u.UUID == d.UUID }) {
			continue
		}
		if d.MayBeWorking() {
			return false
		}
	}
	return true
}

// cachePath returns "" where there is no cache. A home may be shared between machines.
func cachePath() string {
	dir, err := os.UserCacheDir()
	if err != nil {
		return ""
	}
	host, _ := os.Hostname()
	return filepath.Join(dir, "berth", "idle-"+filepath.Base(host)+".json")
}

// loadOnce and save ignore failures. Idle times then count from the first look of this run.
func (w *idleWatch) loadOnce() {
	if w.loaded {
		return
	}
	w.loaded = true
	if data, err := os.ReadFile(cachePath()); err == nil {
		_ = json.Unmarshal(data, w)
	}
}

func (w *idleWatch) save() {
	w.Version = 1
	path := cachePath()
	if data, err := json.Marshal(w); err == nil && path != "" && os.MkdirAll(filepath.Dir(path), 0o700) == nil {
		_ = os.WriteFile(path, data, 0o600)
	}
}
