package platform

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text"
)

// Name returns what berth calls a device everywhere: "cpu", "mps" or "cuda:1", as PyTorch
// would in this process. A card that is hidden from the process goes by its UUID.
func Name(d driver.Device) string {
	info := d.Info()
	switch {
	case info.Index < 0:
		return info.UUID
	case info.Kind.Numbered():
		return string(info.Kind) + ":" + strconv.Itoa(info.Index)
	}
	return string(info.Kind)
}

// Names returns the [Name] of each device.
func Names(devices []driver.Device) []string {
	names := make([]string, len(devices))
	for i, d := range devices {
		names[i] = Name(d)
	}
	return names
}

// NameList returns the devices' names for a sentence, as in "cuda:0, cuda:1".
func NameList(devices []driver.Device) string { return strings.Join(Names(devices), ", ") }

// maxTyped bounds a typed list of devices, in bytes. It has room for a thousand UUIDs.
const maxTyped = 64 << 10

// A Selection is one or more devices as a user typed them, not yet looked for.
type Selection struct{ terms []term }

// A term is one word of a Selection. It names devices by UUID or else by kind and number.
type term struct {
	typed       string
	uuid        string      // the start of one, in lower case
	kind        driver.Kind // empty for a bare number, which means any GPU
	numbered    bool        // false for a bare kind, which means all its devices
	first, last int
}

// Parse reads devices as users type them, in any letter case, with commas or spaces between:
//
//	cpu, mps, cuda       a kind
//	1, cuda:1            a GPU by its index in this process
//	0-3, cuda:0-3        a range of them
//	GPU-a078, MIG-a1a0   a UUID as nvidia-smi -L prints it, or enough of its start
//
// It asks no driver.
func Parse(list string) (Selection, error) {
	if len(list) > maxTyped {
		return Selection{}, fmt.Errorf("the list of devices has %d bytes; the limit is %d", len(list), maxTyped)
	}
	var s Selection
	for _, word := range strings.Fields(strings.ReplaceAll(list, ",", " ")) {
		t, ok := parseTerm(word)
		if !ok {
			return Selection{}, fmt.Errorf("%q is no device; write cpu, a number such as 1 or cuda:1, a range such as 0-3, or a UUID",
				text.Truncate(word, 60))
		}
		s.terms = append(s.terms, t)
	}
	if len(s.terms) == 0 {
		return Selection{}, errors.New("the list of devices is empty; write cpu, a number such as 1 or cuda:1, or a UUID")
	}
	return s, nil
}

func parseTerm(word string) (t term, ok bool) {
	t.typed = text.Truncate(word, 60)
	word = strings.ToLower(word)
	if isUUID(word) {
		t.uuid = word
		return t, true
	}
	numbers := word
	kind, rest, hasNumber := strings.Cut(word, ":")
	if k := driver.Kind(kind); k == driver.CPU || slices.Contains(GPUKinds(), k) {
		t.kind, numbers = k, rest
		if !hasNumber {
			return t, true
		}
	}
	first, last, isRange := strings.Cut(numbers, "-")
	if !isRange {
		last = first
	}
	from, errFrom := strconv.ParseUint(first, 10, 16)
	to, errTo := strconv.ParseUint(last, 10, 16)
	t.numbered = true
	t.first = int(from)
	t.last = int(to)
	return t, errFrom == nil && errTo == nil && from <= to
}

// isUUID reports whether a word in lower case starts a UUID, or is a whole one without
// its prefix, which is how PyTorch prints them.
func isUUID(word string) bool {
	prefix, rest, _ := strings.Cut(word, "-")
	hasPrefix := prefix == "gpu" || prefix == "mig" || prefix == "metal"
	isBare := len(word) == 36 && strings.Count(word, "-") == 4
	return (hasPrefix && rest != "") || isBare
}

func (t term) matches(info driver.Info) bool {
	if t.uuid != "" {
		uuid := strings.ToLower(info.UUID)
		return strings.HasPrefix(uuid, t.uuid) || strings.HasSuffix(uuid, "-"+t.uuid)
	}
	ofKind := info.Kind == t.kind || (t.kind == "" && info.Kind != driver.CPU)
	inRange := info.Index >= t.first && info.Index <= t.last
	return ofKind && info.Index >= 0 && (inRange || !t.numbered)
}

// HasHost reports whether the selection names the CPU.
func (s Selection) HasHost() bool {
	return slices.ContainsFunc(s.terms, func(t term) bool { return t.kind == driver.CPU })
}

// HasGPU reports whether the selection names anything but the CPU.
func (s Selection) HasGPU() bool {
	return slices.ContainsFunc(s.terms, func(t term) bool { return t.kind != driver.CPU })
}

// Ordered reports whether the selection spells out several devices, so that their order
// is the user's. A bare kind does not.
func (s Selection) Ordered() bool {
	return len(s.terms) > 1 || (len(s.terms) == 1 && s.terms[0].last > s.terms[0].first)
}

// From returns the selected devices out of those given, in the order typed. Each must be
// there, and be named once.
func (s Selection) From(devices []driver.Device) ([]driver.Device, error) {
	var picked []driver.Device
	for _, t := range s.terms {
		found := keep(devices, t.matches)
		switch {
		case len(found) == 0, t.numbered && len(found) <= t.last-t.first:
			return nil, driver.Absent(fmt.Sprintf("there is no %q here; choose from %s", t.typed, NameList(devices)))
		case t.uuid != "" && len(found) > 1:
			return nil, fmt.Errorf("%q starts the UUIDs of %s; write more of it", t.typed, NameList(found))
		}
		for _, d := range found {
			if slices.Contains(picked, d) {
				return nil, fmt.Errorf("%s is named twice", Name(d))
			}
			picked = append(picked, d)
		}
	}
	return picked, nil
}

// Pick returns the typed devices out of [GPUs] and the host. It loads no driver for "cpu".
func Pick(s *Set, list string) ([]driver.Device, error) {
	selection, err := Parse(list)
	if err != nil {
		return nil, err
	}
	var gpus []driver.Device
	if selection.HasGPU() {
		gpus, err = GPUs(s)
		if err != nil {
			return nil, fmt.Errorf("%q asks for a GPU, but there is none to use: %w", text.Truncate(list, 60), err)
		}
	}
	return selection.From(append(gpus, Host()))
}
