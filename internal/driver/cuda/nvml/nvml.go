// Package nvml reads NVIDIA's management library, which describes every card of
// the machine without starting CUDA and ignores CUDA_VISIBLE_DEVICES.
//
// NVML answers only between nvmlInit and nvmlShutdown. For that long it holds the driver
// open, which blocks changes of MIG mode, and its handles are valid. So a [Library] can be
// disconnected at any time: the next question connects again and finds its card anew.
package nvml

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
)

// A Library is NVML. It is safe for concurrent use.
type Library struct {
	lib     *dl.Library
	wrapped bool // by berth's own limiting library

	mu        sync.Mutex // held across every call
	connected bool
	handles   map[*Device]uintptr // those found since connecting
}

// An Error is a failed call. It matches its [Status] in [errors.Is].
type Error struct {
	Call   string
	Status Status
	text   string
}

func (e *Error) Error() string { return fmt.Sprintf("%s: %s (%d)", e.Call, e.text, e.Status) }
func (e *Error) Unwrap() error { return e.Status }

func (s Status) Error() string { return fmt.Sprintf("NVML status %d", int32(s)) }

// Load loads NVML, and does not connect to the driver yet.
func Load() (*Library, error) {
	// Never the bare .so: that is the toolkit's stub, and WSL lacks it.
	lib, err := dl.OpenFirst("libnvidia-ml.so.1", "/usr/lib/wsl/lib/libnvidia-ml.so.1")
	if err != nil {
		return nil, err
	}
	return &Library{lib: lib, wrapped: lib.Has("berth_nvmlDeviceGetMemoryInfo"), handles: map[*Device]uintptr{}}, nil
}

// whileConnected runs fn with l.mu held and NVML initialised.
func (l *Library) whileConnected(fn func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected {
		if err := l.call("nvmlInit_v2"); err != nil {
			return err
		}
		l.connected = true
	}
	return fn()
}

// Disconnect lets go of the driver until the next question.
func (l *Library) Disconnect() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.connected {
		_ = l.call("nvmlShutdown") // there is no other way to let go
		l.connected = false
		clear(l.handles)
	}
}

// call returns nil or an *Error. l.mu must be held.
//
//go:uintptrescapes
func (l *Library) call(symbol string, args ...uintptr) error {
	// Under --enforce driver a wrapper gives the job's claim as a card's size. It keeps the
	// true figures, which the ledger needs, under these names.
	if l.wrapped && strings.HasPrefix(symbol, "nvmlDeviceGetMemoryInfo") {
		symbol = "berth_" + symbol
	}
	f, err := l.lib.Lookup(symbol)
	if err != nil {
		return &Error{symbol, functionNotFound, "not in this driver"}
	}
	status := Status(f.Call(args...))
	if status == success {
		return nil
	}
	e := &Error{symbol, status, "failed"}
	if describe, err := l.lib.Lookup("nvmlErrorString"); err == nil {
		e.text = dl.GoString(describe.Call(uintptr(status)))
	}
	if strings.Contains(e.text, "stub library") { // it answers with a banner of ten lines
		e.text = "this libnvidia-ml.so.1 is the toolkit's stub"
	}
	return e
}

// Simulated reports whether the library is cudasim's.
func (l *Library) Simulated() bool { return l.lib.Has("sim_boot") }

// An Inventory is what NVML knows of a machine.
type Inventory struct {
	DriverVersion string    // of the kernel module, such as "570.86.15"; empty if unknown
	Devices       []*Device // each card in index order, followed by its slices
	Skipped       []error   // one for each card that did not answer
}

// A Device is a whole card or a MIG slice of one.
type Device struct {
	UUID, Name string
	Index      int     // nvidia-smi's, of the card
	BusID      string  // of the card; empty if unknown
	Card       *Device // for a slice; nil for a card
	MIG        bool    // the card is in MIG mode, so only its slices can compute

	Exclusive, Prohibited bool // its compute mode
	UnderWindows          bool // Windows manages its memory, as under WSL

	lib        *Library
	sliceIndex uint32 // among its card's
}

// Inventory lists the cards. It fails if NVML cannot reach the driver.
func (l *Library) Inventory() (Inventory, error) {
	var inv Inventory
	err := l.whileConnected(func() error {
		var version [textSize]byte
		if l.call("nvmlSystemGetDriverVersion", uintptr(unsafe.Pointer(&version)), textSize) == nil {
			inv.DriverVersion = dl.Text(version[:])
		}
		var count uint32
		if err := l.call("nvmlDeviceGetCount_v2", uintptr(unsafe.Pointer(&count))); err != nil {
			return err
		}
		for i := range int(count) {
			devices, err := l.cardAndSlices(i)
			inv.Devices = append(inv.Devices, devices...)
			if err != nil {
				inv.Skipped = append(inv.Skipped, fmt.Errorf("card %d: %w", i, err))
			}
		}
		return nil
	})
	return inv, err
}

// cardAndSlices returns all that answers of one card. l.mu must be held.
func (l *Library) cardAndSlices(index int) ([]*Device, error) {
	card := &Device{lib: l, Index: index}
	handle, err := card.handle()
	if err != nil {
		return nil, err
	}
	card.describe(handle)
	card.describeBoard(handle)
	devices := []*Device{card}
	if !card.MIG {
		return devices, nil
	}
	var count uint32
	if err := l.call("nvmlDeviceGetMaxMigDeviceCount", handle, uintptr(unsafe.Pointer(&count))); err != nil {
		return devices, err
	}
	var failed error
	for i := range count {
		slice := &Device{lib: l, Index: index, BusID: card.BusID, Card: card, sliceIndex: i}
		handle, err := slice.handle()
		if err == nil {
			slice.describe(handle)
			devices = append(devices, slice)
		} else if !errors.Is(err, notFound) { // the indices have gaps
			failed = fmt.Errorf("slice %d: %w", i, err)
		}
	}
	return devices, failed
}

// handle returns the device's nvmlDevice_t. The first call learns the UUID, and later ones
// check that the same device is still in that place. d.lib.mu must be held.
func (d *Device) handle() (uintptr, error) {
	if handle, ok := d.lib.handles[d]; ok {
		return handle, nil
	}
	handle, err := d.handleInPlace()
	if err != nil {
		return 0, err
	}
	var buf [textSize]byte
	if err := d.lib.call("nvmlDeviceGetUUID", handle, uintptr(unsafe.Pointer(&buf)), textSize); err != nil {
		return 0, err
	}
	uuid := dl.Text(buf[:])
	if d.UUID == "" {
		d.UUID = uuid
	}
	if uuid != d.UUID {
		return 0, fmt.Errorf("%s is gone: the machine's cards or MIG slices have changed", d.UUID)
	}
	d.lib.handles[d] = handle
	return handle, nil
}

// handleInPlace returns whatever now has the device's indices. d.lib.mu must be held.
func (d *Device) handleInPlace() (handle uintptr, err error) {
	if d.Card == nil {
		err = d.lib.call("nvmlDeviceGetHandleByIndex_v2", uintptr(d.Index), uintptr(unsafe.Pointer(&handle)))
		return handle, err
	}
	card, err := d.Card.handle()
	if err != nil {
		return 0, err
	}
	err = d.lib.call("nvmlDeviceGetMigDeviceHandleByIndex", card, uintptr(d.sliceIndex), uintptr(unsafe.Pointer(&handle)))
	return handle, err
}

// describe fills in what both cards and slices tell. d.lib.mu must be held.
func (d *Device) describe(handle uintptr) {
	d.Name = "NVIDIA GPU"
	var name [textSize]byte
	if d.lib.call("nvmlDeviceGetName", handle, uintptr(unsafe.Pointer(&name)), textSize) == nil {
		d.Name = dl.Text(name[:])
	}
	var mode uint32
	if d.lib.call("nvmlDeviceGetComputeMode", handle, uintptr(unsafe.Pointer(&mode))) == nil {
		d.Prohibited = mode == computeProhibited
		d.Exclusive = mode != computeDefault && mode != computeProhibited
	}
}

// describeBoard fills in what only a card tells. d.lib.mu must be held.
func (d *Device) describeBoard(handle uintptr) {
	var pci pciInfo
	if d.lib.call("nvmlDeviceGetPciInfo_v3", handle, uintptr(unsafe.Pointer(&pci))) == nil {
		d.BusID = dl.Text(pci.busID[:])
	}
	var current, pending uint32
	err := d.lib.call("nvmlDeviceGetMigMode", handle, uintptr(unsafe.Pointer(&current)), uintptr(unsafe.Pointer(&pending)))
	d.MIG = err == nil && current == migEnabled
	err = d.lib.call("nvmlDeviceGetDriverModel", handle, uintptr(unsafe.Pointer(&current)), uintptr(unsafe.Pointer(&pending)))
	d.UnderWindows = err == nil && (current == driverWDDM || current == driverMCDM)
}

// ask runs fn with the device's handle, and with d.lib.mu held.
func (d *Device) ask(fn func(handle uintptr) error) error {
	return d.lib.whileConnected(func() error {
		handle, err := d.handle()
		if err != nil {
			return err
		}
		return fn(handle)
	})
}
