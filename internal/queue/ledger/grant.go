package ledger

// Taking a lease without a lock. The claim is published first and checked afterwards, by a
// second scan. Of two racers, the later to publish is sure to see the earlier, so memory is
// never promised twice, whatever the policy said and whichever versions of berth race.

import "slices"

// claim tries to take the devices of the outlook, which is from the scan s. It returns nil
// if it lost a race, and then stays in line if it may wait.
func (a *applicant) claim(s *scan, o outlook, wait bool) (*Lease, error) {
	waitingAs := a.record
	devices := a.fillClaims(s, o)
	a.l.stall()
	if err := a.hold(); err != nil {
		return nil, err
	}
	shadow := a.l.openShadows()
	shadow.cast(a.l, &a.record)
	a.l.stall()
	fits, err := a.l.confirm(&a.record, devices)
	a.l.stall()
	if fits {
		if a.place != nil {
			// Leaving wakes the next waiter too. Rung afterwards, it would look twice.
			a.l.wake(a.request.allDevices(), a.Parent)
			a.leaveLine()
		}
		return newLease(a.file, devices, shadow), nil
	}
	shadow.close()
	if err != nil {
		return nil, err
	}
	a.record = waitingAs
	a.published = false
	if wait && a.place == nil {
		err = a.joinLine() // before the claim goes, so that it is never out of sight
	}
	a.withdraw()
	if a.place == nil {
		a.close()
	} else {
		a.published = a.write() == nil
	}
	a.l.wake(devices, a.Parent) // they may have gone to sleep on seeing the claim
	return nil, err
}

// fillClaims turns a's record into that of a lease, and returns the device of each claim.
func (a *applicant) fillClaims(s *scan, o outlook) (devices []Device) {
	if o.nested || a.InHostJob {
		a.Parent = a.drawsOn
	}
	parent := findHolder(s.holders, a.Parent, a.l.uid)
	a.Claims, a.Reservations, a.Hopeless, a.HostShort, a.More = nil, nil, false, false, 0
	a.Since = a.l.now().UnixNano()
	a.Started = a.l.instant()
	if !o.nested && !a.Want.claimsNothing() {
		a.Charged = a.Started
	}
	add := func(t *tally, c claim) {
		c.Total = t.total
		a.Claims = append(a.Claims, c)
		devices = append(devices, t.Device)
	}
	for _, i := range o.take {
		add(s.tallies[i], s.tallies[i].claimFor(&a.Want, parent))
	}
	if a.Want.HostBytes > 0 {
		host := s.tallyOf(a.request.HostDevice.UUID)
		add(host, newClaim(host.Device, a.Want.HostBytes))
	}
	return devices
}

// claimFor returns w's claim on the device. Parent may be nil.
func (t *tally) claimFor(w *want, parent *peer) claim {
	c := newClaim(t.Device, w.Bytes)
	part := t.shareOf[parent]
	switch {
	case !w.Whole && (!t.Exclusive || w.Bytes == 0):
	case part != nil && part.direct && !part.whole:
		c.Bytes = min(part.bytes, t.leftIn(parent)+t.ownUse())
	default:
		c.Bytes, c.Whole = t.total, true
	}
	return c
}

// confirm is the second scan. It reports whether r's claims, which are published and one for
// each of devices, fit beside every other claim that had been published when they were.
func (l *Ledger) confirm(r *record, devices []Device) (bool, error) {
	if r.Want.claimsNothing() || l.skipSecondScan {
		return true, nil
	}
	anyWhole := slices.ContainsFunc(r.Claims, func(c claim) bool { return c.Whole })
	s, err := l.scan(devices, scanOptions{self: r, outsiders: anyWhole})
	if err != nil {
		return false, err
	}
	defer s.close()
	parent := findHolder(s.holders, r.Parent, l.uid)
	for i, t := range s.tallies {
		w := r.Want
		w.Bytes = r.Claims[i].Bytes
		if t.Unified {
			w.Bytes += r.Want.HostBytes
		}
		if t.Host && r.Want.HostBytes > 0 {
			w = want{Bytes: r.Claims[i].Bytes}
		}
		if !t.admits(&w, parent, s.settings.JobsPerGPU) {
			return false, nil
		}
	}
	return parent != nil || !s.passesUserLimit(r), nil
}

// admits reports whether w fits on the device, in parent and in the room outside that.
func (t *tally) admits(w *want, parent *peer, jobsPerGPU int) bool {
	switch {
	case t.parentCovers(parent, w):
		return true
	case w.Whole || t.Exclusive:
		return t.isIdle()
	case t.drained || (parent == nil && t.atJobLimit(jobsPerGPU)):
		return false
	}
	return t.leftIn(parent)+t.available(w.Headroom)+t.ownUse() >= w.Bytes
}

// passesUserLimit reports whether r's claims put its user on more GPUs than is allowed.
func (s *scan) passesUserLimit(r *record) bool {
	gpus := s.gpusByUser()[s.l.uid]
	before := len(gpus)
	for _, c := range r.Claims {
		if c.onGPU() && !slices.Contains(gpus, c.UUID) {
			gpus = append(gpus, c.UUID)
		}
	}
	limit := s.settings.GPUsPerUser
	return limit > 0 && len(gpus) > max(limit, before)
}
