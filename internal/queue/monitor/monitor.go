// Package monitor shows a machine's devices and jobs: as a [Snapshot], which is also
// the JSON of "berth top", as a screen, and as Prometheus metrics. It opens no context,
// and holds on to no driver between snapshots.
package monitor

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
)

// A Monitor takes snapshots, and is safe for concurrent use.
type Monitor struct {
	ledger   *ledger.Ledger
	headroom float64
	devices  []driver.Device // the GPUs that are shown, hidden ones, the host
	shown    int             // how many GPUs are

	mu    sync.Mutex
	users map[int]string
	idle  idleWatch
}

// New returns a monitor of a machine. If a GPU driver is installed but broken,
// the monitor shows what it can, and broken says why.
func New(machine *platform.Set, l *ledger.Ledger, headroom float64) (m *Monitor, broken error) {
	m = &Monitor{ledger: l, headroom: headroom, users: map[int]string{}}
	gpus, err := platform.ForJobs(machine)
	if err != nil && !errors.Is(err, driver.ErrAbsent) {
		broken = err
		gpus = platform.Cards(machine)
	}
	// Hidden cards are not shown, but jobs may wait for them or stray onto them.
	hidden := platform.OtherCards(machine, gpus)
	m.devices = slices.Concat(gpus, hidden, []driver.Device{platform.Host()})
	m.shown = len(gpus)
	return m, broken
}

// Snapshot looks at the machine. It lists the host among the devices where there is no GPU,
// and otherwise only while a job holds or waits for its memory.
func (m *Monitor) Snapshot() (Snapshot, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	devices := ledger.Devices(m.devices...)
	defer ledger.Disconnect(devices)
	survey, err := m.ledger.Survey(devices, m.headroom)
	if err != nil {
		return Snapshot{}, err
	}
	s := Snapshot{Time: time.Now(), Jobs: []Job{}, Host: describeHost(survey.Devices[len(devices)-1])}
	names := map[string]string{}
	for i, u := range survey.Devices {
		if i >= m.shown && !u.Host {
			continue
		}
		names[u.UUID] = u.Name
		wanted := slices.ContainsFunc(survey.Jobs, func(j ledger.Job) bool {
			return j.HostBytes > 0 || slices.Contains(j.Among, u.UUID)
		})
		if !u.Host || wanted || u.Drained || m.shown == 0 {
			s.Devices = append(s.Devices, describeDevice(m.devices[i], u, survey.Jobs))
		}
	}
	idleSince := m.idle.update(survey.Jobs, devices, s.Time)
	for i, j := range survey.Jobs {
		onShownDevice := slices.ContainsFunc(j.Uses, func(u ledger.Use) bool { return names[u.UUID] != "" })
		if j.State == ledger.Outside && !onShownDevice {
			continue
		}
		out := describeJob(j, names)
		out.User = given(m.userNameLocked(j.UID))
		if !idleSince[i].IsZero() {
			out.IdleSeconds = new(max(0, s.Time.Sub(idleSince[i])).Truncate(time.Second).Seconds())
		}
		s.Jobs = append(s.Jobs, out)
	}
	return s, nil
}

func describeHost(u ledger.Usage) Host {
	h := Host{Cores: runtime.NumCPU()}
	if u.Err == nil {
		h.Total = &u.Total
		h.Used = new(max(0, u.Total-u.Free))
	}
	if load, ok := proc.LoadAverage(); ok {
		h.Load = &load
	}
	return h
}

func describeDevice(dev driver.Device, u ledger.Usage, jobs []ledger.Job) Device {
	info := dev.Info()
	d := Device{
		Device: u.Name, UUID: u.UUID, Name: info.Name, Simulated: info.Simulated,
		Claimed: &u.Claimed, promised: u.Promised, Idle: u.Idle, Drained: u.Drained,
	}
	if u.Err != nil {
		d.Error = given(u.Err.Error())
	} else {
		d.Total, d.Available, d.Outside = &u.Total, &u.Available, &u.Outside
		d.Used = new(max(0, u.Total-u.Free-u.Reserved))
	}
	if i := slices.IndexFunc(jobs, func(j ledger.Job) bool { return slices.Contains(j.Reserved, u.UUID) }); i >= 0 {
		d.ReservedFor = &jobs[i].ID
	}
	if locator, ok := dev.(driver.Locator); ok {
		d.SMIIndex = known(locator.Locate().SMIIndex)
	}
	if sensor, ok := dev.(driver.Sensor); ok {
		r := sensor.Sense()
		d.Load = known(r.Load)
		d.Celsius = known(r.Celsius)
		d.Watts = known(r.Watts)
		d.WattsLimit = known(r.WattsLimit)
	}
	return d
}

// describeJob calls devices by their names, or else by their UUIDs.
func describeJob(j ledger.Job, names map[string]string) Job {
	out := Job{
		ID: given(j.ID), Name: given(j.Name), State: j.State, PID: given(j.PID),
		Devices: []string{}, Stray: []string{}, Claim: given(j.Claim), Count: given(j.Count), Whole: j.Whole,
		Parent: given(j.Parent), Since: moment(j.Since), Stopped: j.Stopped,
		Place: given(j.Status.Place), Reason: given(j.Status.Reason), ExpectedStart: moment(j.Status.Start),
		RAM: given(j.HostBytes), Limit: given(j.Limit.Seconds()), Priority: j.Priority, Preemptible: j.Preemptible,
		More: j.More, Reserved: []string{},
		uid: j.UID, command: j.Command, dispatched: j.Dispatched, guess: j.Status.Guess, overdue: j.Overdue, leftBehind: j.LeftBehind,
	}
	for _, uuid := range j.Reserved {
		out.Reserved = append(out.Reserved, cmp.Or(names[uuid], uuid))
	}
	if j.Asked > 0 && !j.Exclusive {
		out.grown = j.Claim - j.Asked
	}
	var used int64
	allKnown := j.State != ledger.Waiting
	for _, u := range j.Uses {
		name := cmp.Or(names[u.UUID], u.UUID)
		used += u.Bytes
		allKnown = allKnown && u.Bytes >= 0
		if u.Stray {
			out.Stray = append(out.Stray, name)
			continue
		}
		out.Devices = append(out.Devices, name)
		if j.Claim > 0 {
			out.over = max(out.over, u.Bytes-j.Claim)
		}
	}
	if allKnown {
		out.Used = &used
	}
	return out
}
