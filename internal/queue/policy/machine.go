package policy

// Where a job fits. A machine is the devices as they will be once the jobs chosen so
// far have started, with each device's tenants in the order in which they should leave.

import (
	"cmp"
	"math"
	"slices"
)

// never is the time at which a job fits that does not fit when all tenants have left.
var never = math.Inf(1)

// A tenant is one job's claim on one device.
type tenant struct {
	Claim
	user        int
	command     uint64
	holder      int     // an index into State.Holders, or -1 for a job that is about to start
	leaves      float64 // in how many seconds, as expected
	preemptible bool
}

// A space is what a device has for a newcomer.
type space struct {
	room  int64
	jobs  int
	whole int // how many of those hold it whole
}

func (s *space) add(t tenant)    { s.change(t, 1) }
func (s *space) remove(t tenant) { s.change(t, -1) }

func (s *space) change(t tenant, sign int) {
	s.room -= int64(sign) * t.Bytes
	if !t.Indirect {
		s.jobs += sign
	}
	if t.Whole {
		s.whole += sign
	}
}

type device struct {
	Device
	now     space
	tenants []tenant // first to leave first
}

type machine struct {
	settings Settings
	users    map[int]User
	devices  []device
	host     int // the index of the host, or -1
}

// newMachine expects each holder to leave after remaining seconds.
func newMachine(s *State, remaining func(Holder) float64) *machine {
	m := &machine{settings: s.Settings, users: s.Users, devices: make([]device, len(s.Devices)), host: -1}
	for i, d := range s.Devices {
		m.devices[i].Device = d
		if d.Host {
			m.host = i
		}
	}
	for i, h := range s.Holders {
		leaves := remaining(h)
		for _, c := range h.Claims {
			m.devices[c.Device].admit(tenant{
				Claim: c, user: h.User, command: h.Command, holder: i, leaves: leaves, preemptible: h.Preemptible,
			})
		}
	}
	for i := range m.devices {
		m.devices[i].now.room = s.Devices[i].Room // which has the holders taken off already
	}
	return m
}

func (d *device) admit(t tenant) {
	at := len(d.tenants)
	for at > 0 && d.tenants[at-1].leaves > t.leaves {
		at--
	}
	d.tenants = slices.Insert(d.tenants, at, t)
	d.now.add(t)
}

// dismiss removes the tenants that match.
func (d *device) dismiss(match func(tenant) bool) {
	for _, t := range d.tenants {
		if match(t) {
			d.now.remove(t)
		}
	}
	d.tenants = slices.DeleteFunc(d.tenants, match)
}

// need returns the room that w needs on d, with its headroom.
func (d *device) need(w *Waiter) int64 {
	need := w.Bytes + int64(w.Headroom*float64(d.Total))
	if d.Unified {
		need += w.HostBytes
	}
	return need
}

func (d *device) takenWholeBy(w *Waiter) bool { return w.Whole || d.Exclusive }

// fits reports whether w would fit on d if that had the given space.
func (m *machine) fits(w *Waiter, d *device, s space) bool {
	limit := m.settings.JobsPerGPU
	switch {
	case d.Closed, s.whole > 0:
		return false
	case d.takenWholeBy(w) && (s.jobs > 0 || d.Busy):
		return false
	case limit > 0 && s.jobs >= limit && !d.Host:
		return false
	}
	return w.Whole || s.room >= d.need(w)
}

// usable reports whether w would fit on device i if every holder ended. A reservation
// outlasts a moment's doubt, as when a job that has ended is still freeing its memory.
func (m *machine) usable(w *Waiter, i int) bool {
	d := &m.devices[i]
	return m.fits(w, d, space{room: d.Potential}) || (!d.Closed && slices.Contains(w.Reserved, i))
}

// hopeless reports whether w would not fit even if every holder ended.
func (m *machine) hopeless(w *Waiter) bool {
	if w.HostBytes > 0 && m.host >= 0 && m.devices[m.host].Potential < w.HostBytes {
		return true
	}
	usable := w.Unseen
	for _, i := range w.Among {
		if usable < w.Count && m.usable(w, i) {
			usable++
		}
	}
	return usable < w.Count
}

// evicts reports whether t would have to make way for w.
func evicts(w *Waiter, t tenant) bool { return t.preemptible && !w.Preemptible }

// spaceFor returns d's space without the tenants that would make way for w.
func (d *device) spaceFor(w *Waiter) space {
	s := d.now
	for _, t := range d.tenants {
		if evicts(w, t) {
			s.remove(t)
		}
	}
	return s
}

// whenFits returns in how many seconds w should fit on device i, and the space then.
func (m *machine) whenFits(w *Waiter, i int) (float64, space) {
	d := &m.devices[i]
	s := d.spaceFor(w)
	seconds := 0.0
	for _, t := range d.tenants {
		if m.fits(w, d, s) {
			break
		}
		if !evicts(w, t) {
			s.remove(t)
			seconds = t.leaves
		}
	}
	if !m.fits(w, d, s) && !m.usable(w, i) {
		return never, s
	}
	return seconds, s
}

// hostPart returns w's need of host memory as a waiter of its own.
func hostPart(w *Waiter) *Waiter { return &Waiter{Bytes: w.HostBytes, Preemptible: w.Preemptible} }

// hostShort reports whether the host lacks the memory that w needs beside its devices.
func (m *machine) hostShort(w *Waiter) bool {
	if w.HostBytes == 0 {
		return false
	}
	if m.host < 0 {
		return w.HostShort
	}
	return m.devices[m.host].spaceFor(w).room < w.HostBytes
}

// heldBy reports whether d is a GPU on which user has a job that w could not evict.
func (d *device) heldBy(w *Waiter) bool {
	return !d.Host && slices.ContainsFunc(d.tenants, func(t tenant) bool {
		return t.user == w.User && !t.Indirect && !evicts(w, t)
	})
}

// gpusLeft returns on how many more GPUs w's user may have jobs.
func (m *machine) gpusLeft(w *Waiter) int {
	if m.settings.GPUsPerUser == 0 {
		return math.MaxInt
	}
	left := m.settings.GPUsPerUser - m.users[w.User].UnseenGPUs
	for i := range m.devices {
		if m.devices[i].heldBy(w) {
			left--
		}
	}
	return left
}

// withinUserLimit returns the first w.Count of devices that w's user may have, or nil.
func (m *machine) withinUserLimit(w *Waiter, devices []int) []int {
	left := m.gpusLeft(w)
	var chosen []int
	for _, i := range devices {
		isNew := !m.devices[i].Host && !m.devices[i].heldBy(w)
		if isNew && left <= 0 {
			continue
		}
		if isNew {
			left--
		}
		chosen = append(chosen, i)
		if len(chosen) == w.Count {
			return chosen
		}
	}
	return nil
}

// sortByPreference puts first the devices that w would rather have. One on which it
// fits without evicting anyone comes before any other.
func (m *machine) sortByPreference(w *Waiter, devices []int) {
	slices.SortStableFunc(devices, func(i, j int) int {
		a, b := &m.devices[i], &m.devices[j]
		if order := trueFirst(m.fits(w, a, a.now), m.fits(w, b, b.now)); order != 0 {
			return order
		}
		switch {
		case w.Whole, w.Order == Listed:
			return 0
		case w.Order == Disperse:
			return cmp.Compare(b.now.room, a.now.room)
		case w.Order == Pack:
			return cmp.Compare(a.now.room, b.now.room)
		case a.idle() && b.idle():
			return cmp.Compare(a.Total, b.Total)
		}
		return cmp.Or(trueFirst(a.idle(), b.idle()), cmp.Compare(a.now.room, b.now.room))
	})
}

func (d *device) idle() bool { return d.now.jobs == 0 && !d.Busy }

// makeRoom evicts the holders that keep w off device i, latest started first, and
// returns their indices.
func (m *machine) makeRoom(w *Waiter, i int, holders []Holder) []int {
	d := &m.devices[i]
	var victims []int
	for _, t := range d.tenants {
		if evicts(w, t) && t.holder >= 0 {
			victims = append(victims, t.holder)
		}
	}
	slices.SortFunc(victims, func(a, b int) int { return cmp.Compare(holders[a].Ran, holders[b].Ran) })
	for n, victim := range victims {
		if m.fits(w, d, d.now) {
			return victims[:n]
		}
		for j := range m.devices {
			m.devices[j].dismiss(func(t tenant) bool { return t.holder == victim })
		}
	}
	return victims
}

// place makes w a tenant of devices, and of the host if it needs that, for so many seconds.
func (m *machine) place(w *Waiter, devices []int, leaves float64) {
	for _, i := range devices {
		d := &m.devices[i]
		claim := Claim{Device: i, Bytes: w.Bytes, Whole: d.takenWholeBy(w)}
		if claim.Whole {
			claim.Bytes = max(d.now.room, 0)
		}
		m.admit(tenant{Claim: claim, user: w.User, command: w.Command, holder: -1, leaves: leaves})
	}
	if w.HostBytes > 0 && m.host >= 0 {
		claim := Claim{Device: m.host, Bytes: w.HostBytes}
		m.admit(tenant{Claim: claim, user: w.User, command: w.Command, holder: -1, leaves: leaves})
	}
}

// admit adds t to its device, and to every device that shares that one's memory. To
// take a unified GPU whole keeps others off that GPU, and does not close the host.
func (m *machine) admit(t tenant) {
	own := &m.devices[t.Device]
	own.admit(t)
	if !own.inHostMemory() || t.Whole {
		return
	}
	t.Indirect = true
	for i := range m.devices {
		if d := &m.devices[i]; d != own && d.inHostMemory() {
			d.admit(t)
		}
	}
}
