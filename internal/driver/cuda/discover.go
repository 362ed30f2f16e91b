package cuda

// Two libraries describe a machine. NVML lists every card, cheaply. CUDA's [answer] says
// which of them this process sees, and in what order. They are joined by UUID.

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/cuda/nvml"
	"github.com/berth/berth/internal/system/proc"
)

// firstDriverWithManySlices is the first driver that shows a process more than one MIG slice.
const firstDriverWithManySlices = 570

// A machine is what the two libraries said when they were first asked.
type machine struct {
	view view

	nvml      *nvml.Library // nil if it did not load
	nvmlErr   error         // why it did not load, or cannot reach the driver
	inventory nvml.Inventory

	answer     answer
	recordName string // under which the answer is remembered; empty if it is not

	devices []*device // in NVML's order, then those that only CUDA knows
	reason  error     // why CUDA shows none
}

var thisMachine = sync.OnceValue(func() *machine {
	m := &machine{view: viewFrom(os.LookupEnv)}
	if runtime.GOOS != "linux" {
		m.reason = driver.Absent("berth supports CUDA only on Linux")
		m.nvmlErr = m.reason
		return m
	}
	m.nvml, m.nvmlErr = nvml.Load()
	if m.nvmlErr == nil {
		m.inventory, m.nvmlErr = m.nvml.Inventory()
	}
	m.answer, m.reason = m.ask()
	if m.reason == nil {
		m.reason = m.explain(m.answer)
	}
	if isBroken(m.reason) {
		forgetAll()
	}
	m.join()
	return m
})

// Cards returns every card and MIG slice that can compute, in NVML's order, and creates
// no context. Those that are hidden from this process have the index -1 and cannot be
// opened. The error is set if CUDA shows this process none, and says why.
func Cards() ([]driver.Device, error) {
	m := thisMachine()
	var cards []driver.Device
	for _, d := range m.devices {
		cards = append(cards, d)
	}
	return cards, m.reason
}

// join makes a device of each card that either library knows.
func (m *machine) join() {
	var computing []*nvml.Device
	for _, card := range m.inventory.Devices {
		if !card.MIG {
			computing = append(computing, card)
			m.devices = append(m.devices, m.newDevice(card))
		}
	}
	for ordinal, shown := range m.answer.Cards {
		i := slices.IndexFunc(m.devices, func(d *device) bool { return strings.HasSuffix(d.info.UUID, shown.UUID) })
		if i < 0 {
			i = len(m.devices)
			m.devices = append(m.devices, m.newDevice(nil))
		}
		m.devices[i].show(ordinal, shown)
	}
	if !m.hasMIG() || len(m.answer.Cards) == 0 {
		return
	}
	// With MIG, CUDA may show one slice and leave out cards that the view admits.
	next := len(m.answer.Cards)
	for _, card := range m.view.names(computing) {
		d := m.devices[slices.Index(computing, card)]
		if d.info.Index < 0 {
			d.info.Index, d.info.ChildOnly = next, true
			next++
		}
	}
}

// newDevice returns a hidden device for one of NVML's cards, or for nil an empty one.
func (m *machine) newDevice(card *nvml.Device) *device {
	d := &device{machine: m, card: card}
	d.info = driver.Info{Kind: driver.CUDA, Index: -1, Simulated: m.simulated()}
	d.info.Overcommits = underWSL() || (card != nil && card.UnderWindows)
	d.info.HidesProcesses = d.info.Overcommits || card == nil || !proc.OnHost()
	if card == nil {
		return d
	}
	d.info.Name, d.info.UUID = card.Name, card.UUID
	d.info.Exclusive, d.info.Prohibited = card.Exclusive, card.Prohibited
	d.info.Alone = card.Card != nil && m.driverIsBefore(firstDriverWithManySlices)
	if memory, err := card.Memory(); err == nil {
		d.info.Reserved = memory.Reserved
	}
	return d
}

// show adds what CUDA says of a device that it shows this process.
func (d *device) show(ordinal int, shown shownCard) {
	d.info.Index, d.info.Name, d.info.Physical = ordinal, shown.Name, shown.Total
	d.info.Unified = shown.Integrated
	d.info.Overcommits = d.info.Overcommits || shown.Integrated
	if d.card != nil {
		return
	}
	d.info.UUID = "GPU-" + shown.UUID
	if strings.Contains(shown.Name, " MIG ") {
		d.info.UUID = "MIG-" + shown.UUID
	}
	d.info.Exclusive = shown.ComputeMode == computeExclusive
	d.info.Prohibited = shown.ComputeMode == computeProhibited
}

// underWSL looks for the device through which WSL reaches the GPUs of Windows.
var underWSL = sync.OnceValue(func() bool {
	_, err := os.Stat("/dev/dxg")
	return err == nil
})

func (m *machine) hasMIG() bool {
	return slices.ContainsFunc(m.devices, (*device).isSlice) ||
		slices.ContainsFunc(m.inventory.Devices, func(card *nvml.Device) bool { return card.MIG })
}

func (m *machine) driverIsBefore(major int) bool {
	first, _, _ := strings.Cut(m.inventory.DriverVersion, ".")
	installed, err := strconv.Atoi(first)
	return err == nil && installed < major
}

func (m *machine) simulated() bool {
	return m.answer.Simulated || (m.nvml != nil && m.nvml.Simulated())
}

// A Status describes the installed driver, for diagnosis.
type Status struct {
	Simulated     bool
	CUDAVersion   string  // the newest that libcuda supports; empty if it did not load
	DriverVersion string  // empty without NVML
	NVML          error   // why NVML cannot be used
	Skipped       []error // cards that did not answer NVML
	CardsOnBus    int     // whether or not a driver serves them
}

// Describe starts CUDA in this process and returns the state of the driver. Called before
// [Cards], it keeps that from going by a remembered answer.
func Describe() Status {
	if runtime.GOOS == "linux" {
		startHere()
	}
	m := thisMachine()
	s := Status{
		Simulated:     m.simulated(),
		DriverVersion: m.inventory.DriverVersion,
		NVML:          m.nvmlErr,
		Skipped:       m.inventory.Skipped,
		CardsOnBus:    thisSystem().cardsOnBus,
	}
	if v := m.answer.Version; v > 0 {
		s.CUDAVersion = fmt.Sprintf("%d.%d", v/1000, v%1000/10)
	}
	return s
}
