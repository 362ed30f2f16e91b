package ledger

// The ledger's view of a device, and how it is made from a driver's.

import (
	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/system/proc"
)

// A Device is all that the ledger knows of something with memory.
type Device struct {
	UUID      string
	Name      string // for messages, such as "cuda:0"
	Host      bool   // it is the host itself: use is read from the process table
	Unified   bool   // a GPU whose memory is the host's
	Exclusive bool   // its driver admits one process at a time
	Reserved  int64  // the part of the total that the driver keeps

	Memory func() (total, free int64, err error)

	// The rest may be nil.

	// Processes lists its users. A PID is 0 where it means nothing in this namespace.
	Processes func() ([]driver.Process, error)
	// Load is the percentage of recent time in which it computed, or negative if unknown.
	Load func() float64
	// Disconnect lets go of the driver until the next reading.
	Disconnect func()
}

func (d Device) inHostMemory() bool { return d.Host || d.Unified }

// Devices describes drivers' devices to the ledger. Nothing that the ledger does
// with them opens a context.
func Devices(devices ...driver.Device) []Device {
	out := make([]Device, len(devices))
	for i, d := range devices {
		info := d.Info()
		out[i] = Device{
			UUID:      info.UUID,
			Name:      platform.Name(d),
			Host:      info.Kind == driver.CPU,
			Unified:   info.Kind != driver.CPU && info.Unified,
			Exclusive: info.Exclusive,
			Reserved:  info.Reserved,
			Memory:    d.Memory,
		}
		if watcher, ok := d.(driver.Watcher); ok {
			out[i].Processes = func() ([]driver.Process, error) {
				list, err := watcher.Processes()
				if !proc.OnHost() {
					list = withoutForeignPIDs(list)
				}
				return list, err
			}
		}
		if sensor, ok := d.(driver.Sensor); ok {
			out[i].Load = func() float64 { return sensor.Sense().Load }
		}
		if connection, ok := d.(driver.Disconnecter); ok {
			out[i].Disconnect = connection.Disconnect
		}
	}
	return out
}

// Disconnect lets go of the devices' drivers, so that an administrator can change a
// card's mode while the caller sleeps.
func Disconnect(devices []Device) {
	for _, d := range devices {
		if d.Disconnect != nil {
			d.Disconnect()
		}
	}
}

// withoutForeignPIDs serves a container, where the driver may give the host's
// pids. One that happened to equal a job's would credit that job with memory it
// has yet to take. So a pid stands only if its process has loaded the driver,
// or, where that is private, if no pid in the list is known to be foreign.
func withoutForeignPIDs(list []driver.Process) []driver.Process {
	out := make([]driver.Process, len(list))
	anyForeign := false
	var unproven []int
	for i, p := range list {
		out[i] = p
		_, exists := proc.Stat(p.PID)
		hasDriver, known := proc.Maps(p.PID, "libcuda")
		lacksDriver := known && !hasDriver && !p.Graphics
		switch {
		case !exists, lacksDriver:
			out[i].PID = 0
			anyForeign = true
		case !hasDriver:
			unproven = append(unproven, i)
		}
	}
	if anyForeign {
		for _, i := range unproven {
			out[i].PID = 0
		}
	}
	return out
}
