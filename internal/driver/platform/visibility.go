package platform

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/driver"
)

// Locate returns the other names of a device. One that has none, such as a virtual GPU,
// is known everywhere by its index.
func Locate(d driver.Device) driver.Location {
	if l, ok := d.(driver.Locator); ok {
		return l.Locate()
	}
	i := d.Info().Index
	return driver.Location{SMIIndex: i, Number: i, BusNumber: i}
}

// Visibility returns the NAME=value assignments that show a child the given devices of s,
// in that order, and no other GPU.
//
// With byNumber it writes numbers, since some programs can read nothing else, and sets
// the order under which they count: PCI order, in which they are also nvidia-smi's. It
// writes UUIDs without byNumber, and wherever a number cannot be known, as for a MIG slice.
func Visibility(s *Set, devices []driver.Device, byNumber bool) []string {
	var assignments []string
	for _, src := range s.sources {
		if src.visibleVariable == "" {
			continue
		}
		own := keep(devices, src.has)
		names, byBus := visibleNames(own, byNumber)
		assignments = append(assignments, src.visibleVariable+"="+strings.Join(names, ","))
		if byBus {
			assignments = append(assignments, src.busOrder)
		}
	}
	return assignments
}

// has reports whether a device is one of the source's. It asks no driver about another kind.
func (src source) has(info driver.Info) bool {
	if info.Kind != src.kind {
		return false
	}
	cards, _ := src.cards()
	return slices.ContainsFunc(cards, func(d driver.Device) bool { return d.Info().UUID == info.UUID })
}

// visibleNames returns the entries that select the devices, and whether they are numbers.
func visibleNames(devices []driver.Device, byNumber bool) (names []string, byBus bool) {
	var uuids, numbers []string
	for _, d := range devices {
		uuids = append(uuids, d.Info().UUID)
		if n := Locate(d).BusNumber; n >= 0 {
			numbers = append(numbers, strconv.Itoa(n))
		}
	}
	if byNumber && len(devices) > 0 && len(numbers) == len(devices) {
		return numbers, true
	}
	return uuids, false
}

// ViewNote returns a remark for a message about numbers, such as ` (numbers count within
// CUDA_VISIBLE_DEVICES, which is "2,3")`, or "" if the environment narrows no view.
func ViewNote(lookup func(name string) (string, bool)) string {
	for _, b := range table {
		if view, narrowed := lookup(b.visibleVariable); narrowed && b.visibleVariable != "" {
			return fmt.Sprintf(" (numbers count within %s, which is %q)", b.visibleVariable, view)
		}
	}
	return ""
}
