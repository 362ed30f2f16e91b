package load

import (
	"errors"
	"slices"

	"github.com/berth/berth"
	"github.com/berth/berth/shard"
	"github.com/berth/berth/tensorfile"
)

// makePlan decides where each tensor goes, within the limits of the devices that have one.
// Unless this is a dry run it opens the devices that it chooses, and plans again, since a
// context takes memory too.
func makePlan(m *berth.Manager, entries []tensorfile.Entry, o Options, limits map[berth.Device]berth.Size) (shard.Map, error) {
	if o.Map {
		return mapPlan(entries, o.Device)
	}
	if !o.Device.IsZero() {
		// The question is whether it fits there, so all of the device counts.
		c := m.Config()
		c.Headroom = 0
		if err := m.SetConfig(c); err != nil {
			return nil, err
		}
	}
	opened := map[berth.Device]bool{berth.CPU(): true}
	for {
		plan, err := shard.Plan(m, entries, shard.Options{Budgets: budgets(m, o.Device, limits)})
		if err != nil || o.DryRun {
			return plan, err
		}
		shares := summarize(m, entries, plan).Shares
		i := slices.IndexFunc(shares, func(s Share) bool { return !opened[s.Device] })
		if i < 0 {
			return plan, nil
		}
		opened[shares[i].Device] = true
		err = open(m, shares[i].Device)
		if errors.Is(err, berth.ErrOutOfMemory) && o.Device.IsZero() {
			err = avoid(m, shares[i].Device)
		}
		if err != nil {
			return nil, err
		}
	}
}

func budgets(m *berth.Manager, only berth.Device, limits map[berth.Device]berth.Size) (list []shard.Budget) {
	if !only.IsZero() {
		return []shard.Budget{{Device: only}}
	}
	for _, d := range m.Devices() {
		list = append(list, shard.Budget{Device: d, Bytes: limits[d]})
	}
	return list
}

// mapPlan needs no room, because mapped pages are the kernel's to drop.
func mapPlan(entries []tensorfile.Entry, d berth.Device) (shard.Map, error) {
	if !d.IsZero() && d.Kind() != berth.KindCPU {
		return nil, errors.New("a file can be mapped on the CPU only; drop --mmap or --device")
	}
	plan := shard.Map{}
	for _, e := range entries {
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

func summarize(m *berth.Manager, entries []tensorfile.Entry, plan shard.Map) *Result {
	r := &Result{Tensors: len(entries), Plan: plan}
	for _, d := range m.Devices() {
		share := Share{Device: d}
		for _, e := range entries {
			if plan[e.Name] != d {
				continue
			}
			if share.Tensors++; e.TiedTo == "" {
				share.Bytes += e.Bytes
			}
		}
		if share.Tensors > 0 {
			r.Shares = append(r.Shares, share)
			r.Bytes += share.Bytes
		}
	}
	return r
}
