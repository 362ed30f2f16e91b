// Package monitor shows a machine's devices and jobs: as a [Snapshot], which is also
// the JSON of "berth top", as a screen, and as Prometheus metrics. It opens no context.
package monitor

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/queue/ledger"
)

// A Snapshot is the machine at one moment. A nil field is unknown.
type Snapshot struct {
	Time    time.Time `json:"-"`
	Devices []Device  `json:"devices"`
	Jobs    []Job     `json:"jobs"`
}

// A Device is a GPU that this process may use, or the host.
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

	over int64 // the most by which its use of one device passes its claim
}

// A Monitor takes snapshots, and is safe for concurrent use.
type Monitor struct {
	ledger   *ledger.Ledger
	headroom float64
	devices  []driver.Device // visible GPUs, hidden ones, the host

	mu    sync.Mutex
	users map[int]string
}

// New returns a monitor of a machine. If a GPU driver is installed but broken,
// the monitor shows the rest, and broken says why.
func New(machine *backends.Set, l *ledger.Ledger, headroom float64) (m *Monitor, broken error) {
	m = &Monitor{ledger: l, headroom: headroom, users: map[int]string{}}
	for _, kind := range []driver.Kind{driver.CUDA, driver.MPS, driver.CPU} {
		devices, err := backends.Devices(machine, kind)
		if err != nil && !errors.Is(err, driver.ErrAbsent) {
			broken = errors.Join(broken, err)
		}
		if m.devices = append(m.devices, devices...); kind == driver.CUDA && len(devices) > 0 {
			// Hidden cards are not shown, but jobs may wait for them or stray onto them.
			cards := backends.Cards(machine)
			m.devices = append(m.devices, slices.DeleteFunc(cards, func(d driver.Device) bool { return d.Info().Index >= 0 })...)
		}
	}
	return m, broken
}

// Snapshot looks at the machine. It lists the host where there is no GPU, and
// otherwise only while a job holds or waits for its memory.
func (m *Monitor) Snapshot() (Snapshot, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	survey, err := m.ledger.Survey(ledger.Devices(m.devices...), m.headroom)
	if err != nil {
		return Snapshot{}, err
	}
	s := Snapshot{Time: time.Now(), Jobs: []Job{}}
	names := map[string]string{}
	for i, u := range survey.Devices {
		if m.devices[i].Info().Index < 0 {
			continue
		}
		names[u.UUID] = u.Name
		wanted := slices.ContainsFunc(survey.Jobs, func(j ledger.Job) bool { return slices.Contains(j.Among, u.UUID) })
		if !u.Host || wanted || len(s.Devices) == 0 {
			s.Devices = append(s.Devices, describeDevice(m.devices[i], u))
		}
	}
	for _, j := range survey.Jobs {
		if j.State != ledger.Outside || slices.ContainsFunc(j.Uses, func(u ledger.Use) bool { return names[u.UUID] != "" }) {
			s.Jobs = append(s.Jobs, m.describeJob(j, names))
		}
	}
	return s, nil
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

func describeDevice(dev driver.Device, u ledger.Usage) Device {
	info := dev.Info()
	d := Device{Device: u.Name, UUID: u.UUID, Name: info.Name, Simulated: info.Simulated, Claimed: &u.Claimed, promised: u.Promised}
	if u.Err != nil {
		d.Error = given(u.Err.Error())
	} else {
		d.Total, d.Used, d.Available, d.Outside = &u.Total, new(max(0, u.Total-u.Free-u.Reserved)), &u.Available, &u.Outside
	}
	if l, ok := dev.(driver.Locator); ok {
		d.SMIIndex = known(l.Locate().SMIIndex)
	}
	if s, ok := dev.(driver.Sensor); ok {
		r := s.Sense()
		d.Load, d.Celsius, d.Watts, d.WattsLimit = known(r.Load), known(r.Celsius), known(r.Watts), known(r.WattsLimit)
	}
	return d
}

func (m *Monitor) describeJob(j ledger.Job, names map[string]string) Job {
	out := Job{
		ID: given(j.ID), User: given(m.userName(j.UID)), Name: given(j.Name), State: j.State, PID: given(j.PID),
		Devices: []string{}, Stray: []string{}, Claim: given(j.Claim), Count: given(j.Count), Whole: j.Whole,
		Parent: given(j.Parent), Stopped: j.Stopped, Place: given(j.Status.Place), Reason: given(j.Status.Reason),
	}
	if !j.Since.IsZero() {
		out.Since = new(j.Since.UTC().Truncate(time.Millisecond))
	}
	used, complete := int64(0), j.State != ledger.Waiting
	for _, u := range j.Uses {
		name, visible := names[u.UUID]
		if !visible {
			name = u.UUID
		}
		if u.Stray {
			out.Stray = append(out.Stray, name)
		} else if out.Devices = append(out.Devices, name); j.Claim > 0 {
			out.over = max(out.over, u.Bytes-j.Claim)
		}
		used, complete = used+u.Bytes, complete && u.Bytes >= 0
	}
	if complete {
		out.Used = &used
	}
	return out
}

func (s Snapshot) count(state ledger.State) (n int) {
	for _, j := range s.Jobs {
		if j.State == state {
			n++
		}
	}
	return n
}
