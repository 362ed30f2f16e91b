package monitor

import (
	"slices"
	"strconv"
	"time"

	"github.com/berth/berth/internal/queue/ledger"
)

// A Snapshot is the machine at one moment. A nil field is unknown.
type Snapshot struct {
	Time    time.Time `json:"-"`
	Devices []Device  `json:"devices"`
	Jobs    []Job     `json:"jobs"`
	Host    Host      `json:"host"`
}

// Host is the machine's own memory and processors.
type Host struct {
	Total *int64   `json:"total_bytes"`
	Used  *int64   `json:"used_bytes"`
	Load  *float64 `json:"load_average"` // over the last minute
	Cores int      `json:"cores"`
}

// A Device is a GPU that a job may be given, or the host.
type Device struct {
	Device    string `json:"device"`
	UUID      string `json:"uuid"`
	Total     *int64 `json:"total_bytes"`
	Used      *int64 `json:"used_bytes"`
	Claimed   *int64 `json:"claimed_bytes"`
	Available *int64 `json:"available_bytes"`
	Outside   *int64 `json:"outside_bytes"`

	Name       string   `json:"name"`
	Simulated  bool     `json:"simulated"`
	SMIIndex   *int     `json:"smi_index"`
	Load       *float64 `json:"load_percent"`
	Celsius    *float64 `json:"temperature_celsius"`
	Watts      *float64 `json:"power_watts"`
	WattsLimit *float64 `json:"power_limit_watts"`
	Error      *string  `json:"error"`

	Idle        bool    `json:"idle"` // a job could take it whole
	Drained     bool    `json:"drained"`
	ReservedFor *string `json:"reserved_for"` // a waiting job's id

	promised int64 // claimed and not yet used
}

// A Job is running, waiting, or outside the queue.
type Job struct {
	ID      *string      `json:"id"`
	User    *string      `json:"user"`
	Name    *string      `json:"name"`
	State   ledger.State `json:"state"`
	PID     *int         `json:"pid"`
	Devices []string     `json:"devices"`     // given to it; a hidden card goes by its UUID
	Claim   *int64       `json:"claim_bytes"` // on each
	Used    *int64       `json:"used_bytes"`  // on all together

	Count   *int       `json:"device_count"` // asked for
	Whole   bool       `json:"whole"`
	Stray   []string   `json:"stray_devices"` // used, and not given to it
	Parent  *string    `json:"parent"`
	Since   *time.Time `json:"since"`
	Stopped bool       `json:"stopped"`
	Place   *int       `json:"place"`
	Reason  *string    `json:"reason"`

	RAM           *int64     `json:"ram_bytes"`
	Limit         *float64   `json:"time_limit_seconds"`
	Priority      int        `json:"priority"`
	Preemptible   bool       `json:"preemptible"`
	IdleSeconds   *float64   `json:"idle_seconds"` // for how long its GPUs have done no work for it
	More          int        `json:"more"`         // like jobs that wait behind it and are not listed
	Reserved      []string   `json:"reserved_devices"`
	ExpectedStart *time.Time `json:"expected_start"`

	uid        int
	command    uint16
	dispatched bool
	over       int64 // the most by which its use of one device passes its claim
	grown      int64 // by how much its claim is above what it asked for
	guess      bool  // ExpectedStart is one
	overdue    bool
	leftBehind bool
}

// count returns how many jobs are in a state, those that are not listed included.
func (s Snapshot) count(state ledger.State) (n int) {
	for _, j := range s.Jobs {
		if j.State == state {
			n += 1 + j.More
		}
	}
	return n
}

// OfUser returns the snapshot with only the jobs of one user, given by name or number.
func (s Snapshot) OfUser(user string) Snapshot {
	s.Jobs = slices.DeleteFunc(slices.Clone(s.Jobs), func(j Job) bool {
		return value(j.User) != user && strconv.Itoa(j.uid) != user
	})
	return s
}

// known returns nil for a negative figure.
func known[T int | int64 | float64](v T) *T {
	if v < 0 {
		return nil
	}
	return &v
}

// given returns nil for a zero value.
func given[T comparable](v T) *T {
	var zero T
	if v == zero {
		return nil
	}
	return &v
}

// value undoes given.
func value[T any](p *T) (v T) {
	if p != nil {
		v = *p
	}
	return v
}

// moment returns a time as JSON should have it, or nil for none.
func moment(t time.Time) *time.Time {
	if t.IsZero() {
		return nil
	}
	return new(t.UTC().Truncate(time.Millisecond))
}
