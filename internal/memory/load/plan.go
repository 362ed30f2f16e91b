package load

import (
	"errors"
	"slices"

	"github.com/berth/berth"
	"github.com/berth/berth/shard"
)

// makePlan decides where each tensor goes, within the limits of the devices that have one.
// Unless this is a dry run it opens the devices that it chooses, and plans again, since a
// context takes memory too.
func (l *loading) makePlan() (shard.Map, error) {
	if l.Map {
		return l.mapPlan()
	}
	if len(l.Devices) > 0 {
		// The question is whether it fits there, so all of each device counts.
		c := l.m.Config()
		c.Headroom = 0
		if err := l.m.SetConfig(c); err != nil {
			return nil, err
		}
	}
	opened := map[berth.Device]bool{berth.CPU(): true}
	for {
		plan, err := shard.Plan(l.m, l.entries, shard.Options{Budgets: l.budgets()})
		if err != nil || l.DryRun {
			return plan, err
		}
		shares := l.shares(plan)
		i := slices.IndexFunc(shares, func(s Share) bool { return !opened[s.Device] })
		if i < 0 {
			return plan, nil
		}
		opened[shares[i].Device] = true
		err = open(l.m, shares[i].Device)
		if errors.Is(err, berth.ErrOutOfMemory) && len(l.Devices) == 0 {
			err = avoid(l.m, shares[i].Device)
		}
		if err != nil {
			return nil, err
		}
	}
}

func (l *loading) budgets() []shard.Budget {
	devices := l.Devices
	if len(devices) == 0 {
		devices = l.m.Devices()
	}
	var list []shard.Budget
	for _, d := range devices {
		list = append(list, shard.Budget{Device: d, Bytes: l.limits[d]})
	}
	return list
}

// mapPlan needs no room, because mapped pages are the kernel's to drop.
func (l *loading) mapPlan() (shard.Map, error) {
	if slices.ContainsFunc(l.Devices, func(d berth.Device) bool { return d.Kind() != berth.KindCPU }) {
		return nil, errors.New("a file can be mapped on the CPU only; drop --mmap or --device")
	}
	plan := shard.Map{}
	for _, e := range l.entries {
		plan[e.Name] = berth.CPU()
	}
	return plan, nil
}

func open(m *berth.Manager, d berth.Device) error {
	h, err := m.Handle(d)
	if err != nil {
		return err
	}
	t, err := h.Empty(berth.Uint8, 0)
	if err != nil {
		return err
	}
	return t.Free()
}

// avoid takes a device out of the Manager's choice.
func avoid(m *berth.Manager, d berth.Device) error {
	c := m.Config()
	c.Devices = slices.DeleteFunc(m.Devices(), func(other berth.Device) bool { return other == d })
	return m.SetConfig(c)
}

// summarize takes a plan, or nil for a model that does not fit.
func (l *loading) summarize(plan shard.Map) *Result {
	r := &Result{Tensors: len(l.entries), Bytes: l.file.Size(), Shares: l.shares(plan), Plan: plan}
	r.Claim = claimFor(l.entries, l.evenOut(r))
	for _, e := range l.entries {
		if l.File.DType != 0 && e.DType != l.File.DType {
			r.LeftAlone = append(r.LeftAlone, e)
		}
	}
	return r
}

// evenOut spreads a plan evenly over its GPUs if it can. A job claims the same on each,
// so that makes its claim the smallest.
func (l *loading) evenOut(r *Result) shard.Map {
	if len(r.Shares) < 2 {
		return r.Plan
	}
	o := shard.Options{Balanced: true}
	for _, s := range r.Shares {
		o.Budgets = append(o.Budgets, shard.Budget{Device: s.Device})
	}
	if even, err := shard.Plan(l.m, l.entries, o); err == nil {
		return even
	}
	return r.Plan
}

func (l *loading) shares(plan shard.Map) []Share {
	var shares []Share
	for _, d := range l.m.Devices() {
		share := Share{Device: d}
		for _, e := range l.entries {
			if plan[e.Name] != d {
				continue
			}
			share.Tensors++
			if e.TiedTo == "" {
				share.Bytes += e.Bytes
			}
		}
		if share.Tensors > 0 {
			shares = append(shares, share)
		}
	}
	return shares
}
