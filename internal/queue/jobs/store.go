// Package jobs keeps the logs and statuses of jobs that outlive their terminal.
//
// Each job has a private folder, $XDG_STATE_HOME/berth/jobs/ID:
//
//	log     the job's output, and berth's messages about it
//	state   lines of JSON, of which the last whole one is the present [Record]
//
// One process writes the state, the job's supervisor, and it keeps the file locked
// for as long as it lives. So waiting for a job is waiting for that lock, and a job
// that is unlocked without having ended has lost its supervisor. The state is only
// appended to and stays within one block, so that a reader never sees it torn and
// a disk that fills meanwhile still takes the last line.
package jobs

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/internal/system/proc"
)

// Keep is how long a job's folder stays after the job has ended.
const Keep = 30 * 24 * time.Hour

// version is that of the state. Later versions only add fields and states.
const version = 1

const (
	logName   = "log"
	stateName = "state"
	maxState  = 1 << 20
)

// The states of a job.
const (
	Waiting = "waiting"
	Running = "running"
	Ended   = "ended"
	Lost    = "lost" // never stored: it is over, but its supervisor died first
)

// A Record is what is known of a job.
type Record struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	Name    string `json:"name"`
	State   string `json:"state"`

	// A home folder can be shared between machines, and outlives a boot.
	Host       string  `json:"host"`
	Boot       string  `json:"boot,omitempty"`
	Supervisor proc.ID `json:"supervisor"`
	Child      proc.ID `json:"child,omitzero"`

	Submitted time.Time `json:"submitted"`
	Started   time.Time `json:"started,omitzero"`
	Ended     time.Time `json:"ended,omitzero"`
	Devices   []string  `json:"devices,omitempty"`
	Status    int       `json:"status"` // once it has ended
}

// Here reports whether the record's processes belong to this machine and boot.
func (r *Record) Here() bool {
	if r.Boot != "" {
		return r.Boot == bootID()
	}
	host, _ := os.Hostname()
	return r.Host == host
}

func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// ErrUnknown matches the error for an id that names no detached job of this user.
var ErrUnknown = errors.New("no such detached job")

// A Store is one user's folder of jobs.
type Store struct{ dir string }

// DefaultStore returns the store under $XDG_STATE_HOME, or else ~/.local/state.
func DefaultStore() (Store, error) {
	base := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(base) { // the XDG specification calls a relative path invalid
		home, err := os.UserHomeDir()
		if err != nil {
			return Store{}, errors.New("there is nowhere to keep detached jobs; set HOME, or XDG_STATE_HOME to an absolute path")
		}
		base = filepath.Join(home, ".local", "state")
	}
	return Store{filepath.Join(base, "berth", "jobs")}, nil
}

func (s Store) path(id, name string) string { return filepath.Join(s.dir, id, name) }

// Open finds a job.
func (s Store) Open(id string) (*Job, error) {
	j := &Job{store: s, id: id}
	err := fs.ErrNotExist
	if id != "" && len(id) <= 32 && strings.Trim(id, "abcdefghijklmnopqrstuvwxyz0123456789") == "" {
		_, err = j.stored()
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: %q is not in %s, where yours are kept for %d days after they end", ErrUnknown, id, s.dir, Keep/(24*time.Hour))
	}
	return j, err
}

// Records returns the jobs that can be read, as last stored and newest first.
func (s Store) Records() (records []Record) {
	entries, _ := os.ReadDir(s.dir)
	for _, e := range entries {
		if r, err := (&Job{s, e.Name()}).stored(); err == nil {
			records = append(records, r)
		}
	}
	slices.SortFunc(records, func(a, b Record) int { return b.Submitted.Compare(a.Submitted) })
	return records
}

// lastRecord returns the last whole line of a state file. A file without one
// matches [fs.ErrNotExist]: its job has not been accepted yet.
func lastRecord(r io.Reader) (Record, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxState+1))
	if err != nil {
		return Record{}, err
	}
	if len(data) > maxState {
		return Record{}, errors.New("it is too large to be a job's state")
	}
	var last Record
	err = fs.ErrNotExist
	for line := range bytes.Lines(data) {
		var r Record
		switch {
		case json.Unmarshal(line, &r) == nil && r.Version >= 1 && r.State != "":
			last, err = r, nil
		case bytes.HasSuffix(line, []byte("\n")) && err != nil:
			err = errors.New("it is damaged")
		}
	}
	return last, err
}

// prune deletes the jobs that have been over since before now less [Keep]. It
// looks at most once a day, so that submitting many jobs stays linear.
func (s Store) prune(now time.Time) {
	stamp := filepath.Join(s.dir, ".pruned")
	if info, err := os.Stat(stamp); err == nil && now.Sub(info.ModTime()).Abs() < 24*time.Hour {
		return
	}
	_ = os.WriteFile(stamp, []byte("\n"), 0o600) // at worst the next job looks again
	entries, _ := os.ReadDir(s.dir)
	for _, e := range entries {
		recent := func(name string) bool {
			info, err := os.Stat(s.path(e.Name(), name))
			return err == nil && now.Sub(info.ModTime()) < Keep
		}
		if !e.IsDir() || recent("") || recent(stateName) || recent(logName) {
			continue
		}
		// Another machine's lock may not be visible here, so only its own word counts.
		r, err := (&Job{s, e.Name()}).Record()
		host, _ := os.Hostname()
		if errors.Is(err, fs.ErrNotExist) || err == nil && (r.State == Ended || r.State == Lost && r.Host == host) {
			s.remove(e.Name())
		}
	}
}

// remove deletes what berth put in a job's folder, and nothing else.
func (s Store) remove(id string) {
	for _, name := range []string{logName, stateName, ""} {
		_ = os.Remove(s.path(id, name))
	}
}
