package cuda

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda/nvml"
)

type device struct {
	machine *machine
	info    driver.Info
	card    *nvml.Device // nil where NVML is missing or does not know it
	tally   tally        // used only where the driver overcommits
}

// Owns reports whether d is a device of this back end.
func Owns(d driver.Device) bool {
	_, ok := d.(*device)
	return ok
}

func (d *device) Info() driver.Info { return d.info }

// isShown reports whether CUDA shows the device to this process.
func (d *device) isShown() bool { return d.info.Index >= 0 && !d.info.ChildOnly }

func (d *device) isSlice() bool { return strings.HasPrefix(d.info.UUID, "MIG-") }

// wrap names the device in an error.
func (d *device) wrap(err error) error {
	switch {
	case err == nil:
		return nil
	case d.info.Index < 0:
		return fmt.Errorf("cuda: %s: %w", d.info.UUID, err)
	}
	return fmt.Errorf("cuda:%d: %w", d.info.Index, err)
}

func (d *device) Memory() (total, free int64, err error) {
	total, free, err = d.memory()
	return total, free, d.wrap(err)
}

// memory uses a context only where NVML can never answer.
func (d *device) memory() (total, free int64, err error) {
	if d.info.Unified {
		// NVML refuses or misleads on such machines, and CUDA counts page cache as used.
		return d.tally.hostMemory()
	}
	if d.card != nil {
		memory, err := d.card.Memory()
		never := errors.Is(err, nvml.NotSupported) || errors.Is(err, nvml.NoPermission)
		if !never || !d.isShown() {
			return memory.Total, memory.Free, err
		}
	}
	if usesProbe() {
		reply, err := runProbe[memoryReply](context.Background(), d.info.UUID)
		if err == nil && reply.Failure != "" {
			err = errors.New(reply.Failure)
		}
		return reply.Total, reply.Free, err
	}
	p, err := findPrimary(d.info.UUID)
	if err != nil {
		return 0, 0, err
	}
	return p.memory()
}

func (d *device) Processes() ([]driver.Process, error) {
	if d.card == nil {
		return nil, d.wrap(fmt.Errorf("listing processes needs NVML: %w", errors.ErrUnsupported))
	}
	processes, err := d.card.Processes()
	return processes, d.wrap(err)
}

func (d *device) Sense() driver.Readings {
	if d.card == nil {
		return driver.Readings{Load: -1, Celsius: -1, Watts: -1, WattsLimit: -1}
	}
	return d.card.Sense()
}

func (d *device) Disconnect() {
	if d.machine.nvml != nil {
		d.machine.nvml.Disconnect()
	}
}

func (d *device) Locate() driver.Location {
	at := driver.Location{SMIIndex: -1, Number: d.number(), BusNumber: d.busNumber()}
	if d.card != nil {
		at.BusID, at.SMIIndex = d.card.BusID, d.card.Index
		if d.card.Card != nil {
			at.Parent = d.card.Card.UUID
		}
	}
	return at
}

// number returns what selects the device under this process's order, or -1. Fastest-first
// order is the driver's secret, so it is known only where this process was given numbers
// or sees every card.
func (d *device) number() int {
	m := d.machine
	switch {
	case d.isSlice():
		return -1
	case d.isShown() && m.view.number(d.info.Index) >= 0:
		return m.view.number(d.info.Index)
	case m.view.byBus || len(m.devices) == 1:
		return d.busNumber()
	}
	return -1
}

// busNumber returns what selects the device under PCI order, or -1 if that is not certain.
func (d *device) busNumber() int {
	m := d.machine
	var all []string
	switch {
	case m.hasMIG():
		return -1 // how CUDA counts then depends on the driver's version
	case d.isShown() && m.view.byBus && m.view.number(d.info.Index) >= 0:
		return m.view.number(d.info.Index)
	case d.isShown() && !m.view.restricted:
		for _, shown := range m.answer.Cards {
			all = append(all, shown.BusID)
		}
		return placeOnBus(all[d.info.Index], all)
	case d.card == nil || len(m.inventory.Skipped) > 0:
		return -1 // CUDA may or may not count the cards that NVML cannot reach
	}
	for _, card := range m.inventory.Devices {
		all = append(all, card.BusID)
	}
	return placeOnBus(d.card.BusID, all)
}
