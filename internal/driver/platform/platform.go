// Package platform is the one place that knows which drivers exist, what a device is
// called, how users type one, and which GPUs a process may use.
//
// The GPUs of a machine form three nested lists:
//
//	Cards    all that can be watched
//	ForJobs  those that this process may hand to a child
//	GPUs     those that it may also open itself
//
// A card is left out of the last two if the environment hides it from the driver, if
// the scheduler did not give it to the job, or if its compute mode admits nobody. Each
// driver is asked once, when it is first needed, and no function here opens a device.
package platform

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/host"
	"github.com/berth/berth/internal/system/allotment"
)

// A Set is the devices of one machine, as one process finds them. It has no methods,
// because the root package exports it under another name.
type Set struct {
	sources []source // one for each row of the table
}

// A source is a back end on one machine. Its functions remember their answers.
type source struct {
	*backend
	cards   func() ([]driver.Device, error)
	allowed func() ([]driver.Device, error) // by [allowedCards]
}

func newSource(b *backend, cards func() ([]driver.Device, error), job func() *allotment.Job) source {
	allowed := func() ([]driver.Device, error) { return allowedCards(b, cards, job()) }
	return source{backend: b, cards: cards, allowed: sync.OnceValues(allowed)}
}

var thisMachine = sync.OnceValue(func() *Set {
	job := sync.OnceValue(func() *allotment.Job { return allotment.Read(allotment.Host(os.Environ())) })
	s := &Set{}
	for i, b := range table {
		s.sources = append(s.sources, newSource(&table[i], sync.OnceValues(b.find), job))
	}
	return s
})

// Real returns this machine's Set, under the job that this process is part of. It
// loads no driver yet.
func Real() *Set { return thisMachine() }

// Of returns a machine with the given GPUs and the real host, outside any scheduler's job.
func Of(gpus ...driver.Device) *Set {
	s := &Set{}
	for i, b := range table {
		found := keep(gpus, func(info driver.Info) bool { return info.Kind == b.kind })
		cards := func() ([]driver.Device, error) {
			if len(found) == 0 {
				return nil, driver.Absent(fmt.Sprintf("this simulated machine has no %s device", b.kind))
			}
			return found, nil
		}
		s.sources = append(s.sources, newSource(&table[i], cards, func() *allotment.Job { return &allotment.Job{} }))
	}
	return s
}

// InJob returns the machine s as a process of the given job would find it.
func InJob(s *Set, job *allotment.Job) *Set {
	inJob := &Set{}
	for _, src := range s.sources {
		inJob.sources = append(inJob.sources, newSource(src.backend, src.cards, func() *allotment.Job { return job }))
	}
	return inJob
}

// Host returns the CPU.
func Host() driver.Device { return host.Shared() }

// GPUKinds returns the kinds of GPU that have a back end, in order of preference.
func GPUKinds() []driver.Kind {
	var kinds []driver.Kind
	for _, b := range table {
		if !slices.Contains(kinds, b.kind) {
			kinds = append(kinds, b.kind)
		}
	}
	return kinds
}

// GPUs returns the GPUs that this process may open, in order of preference. If there
// are none the error says why. It matches [driver.ErrAbsent] unless a driver is broken.
func GPUs(s *Set) ([]driver.Device, error) {
	gpus, err := ForJobs(s)
	return openable(gpus, err)
}

// ForJobs returns the GPUs that this process may hand to a child. It differs from [GPUs]
// only where a driver shows each process a part of them, as with MIG slices.
func ForJobs(s *Set) ([]driver.Device, error) { return allowedOf(s.sources) }

// Devices returns the part of [GPUs] that has one kind, or the host. A device's index
// need not be its place in the list: see [Find].
func Devices(s *Set, k driver.Kind) ([]driver.Device, error) {
	if k == driver.CPU {
		return []driver.Device{Host()}, nil
	}
	sources := slices.DeleteFunc(slices.Clone(s.sources), func(src source) bool { return src.kind != k })
	if len(sources) == 0 {
		return nil, driver.Absent(fmt.Sprintf("berth has no back end for %s devices", k))
	}
	gpus, err := allowedOf(sources)
	return openable(gpus, err)
}

// Find returns the device that PyTorch would call kind:index, if this process may open it.
// As in PyTorch, every index of the CPU is the one host.
func Find(s *Set, k driver.Kind, index int) (driver.Device, error) {
	devices, err := Devices(s, k)
	if err != nil {
		return nil, err
	}
	for _, d := range devices {
		if k == driver.CPU || d.Info().Index == index {
			return d, nil
		}
	}
	return nil, driver.Absent(fmt.Sprintf("there is no %s:%d for this process; choose from %s", k, index, NameList(devices)))
}

// Cards returns every GPU and MIG slice of the machine, in the order of the vendor's own
// tools. It has them even where the compute library is broken, if they can still be
// watched. One that is hidden from this process has the index -1.
func Cards(s *Set) []driver.Device {
	var all []driver.Device
	for _, src := range s.sources {
		cards, _ := src.cards() // GPUs gives the reason
		all = append(all, cards...)
	}
	return all
}

// OtherCards returns the [Cards] that are not among devices.
func OtherCards(s *Set, devices []driver.Device) []driver.Device {
	return slices.DeleteFunc(Cards(s), func(card driver.Device) bool {
		return slices.ContainsFunc(devices, func(d driver.Device) bool { return d.Info().UUID == card.Info().UUID })
	})
}

// Collective returns torch.distributed's name for the collective library of a kind of
// device, such as "nccl", or "" if it has none.
func Collective(k driver.Kind) string {
	for _, b := range table {
		if b.kind == k {
			return b.collective
		}
	}
	return ""
}

// allowedOf joins the allowed cards of several back ends. If there are none it gives the
// most telling reason: a broken driver, or else why this system's usual one has no card.
func allowedOf(sources []source) ([]driver.Device, error) {
	var gpus []driver.Device
	var broken, absent error
	for _, src := range sources {
		if slices.ContainsFunc(gpus, func(d driver.Device) bool { return d.Info().Kind == src.kind }) {
			continue
		}
		found, err := src.allowed()
		switch {
		case err == nil:
			gpus = append(gpus, found...)
		case !errors.Is(err, driver.ErrAbsent):
			broken = errors.Join(broken, err)
		case absent == nil || src.goos == runtime.GOOS:
			absent = err
		}
	}
	switch {
	case len(gpus) > 0:
		return gpus, nil
	case broken != nil:
		return nil, broken
	}
	return nil, absent
}

// openable narrows a result of [allowedOf] to the devices that this process can open.
func openable(gpus []driver.Device, err error) ([]driver.Device, error) {
	if err != nil {
		return nil, err
	}
	gpus = slices.DeleteFunc(gpus, func(d driver.Device) bool { return d.Info().ChildOnly })
	if len(gpus) == 0 {
		return nil, driver.Absent("the driver shows this process none of the GPUs that it may use; start it with berth run")
	}
	return gpus, nil
}

// keep returns the devices that pass a test, in a new list.
func keep(devices []driver.Device, test func(driver.Info) bool) []driver.Device {
	return slices.DeleteFunc(slices.Clone(devices), func(d driver.Device) bool { return !test(d.Info()) })
}
