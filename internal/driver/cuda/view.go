package cuda

import (
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/driver/cuda/nvml"
)

// A view is the environment that narrows and orders the cards that CUDA shows. CUDA applies
// it. This package reads it only for what CUDA does not tell: the number under which a card
// was selected, and which cards were meant when CUDA shows fewer.
type view struct {
	restricted bool // CUDA_VISIBLE_DEVICES is set, perhaps to nothing
	list       string
	byBus      bool
}

func viewFrom(lookup func(string) (string, bool)) view {
	list, restricted := lookup("CUDA_VISIBLE_DEVICES")
	order, _ := lookup("CUDA_DEVICE_ORDER")
	return view{restricted: restricted, list: list, byBus: order == "PCI_BUS_ID"}
}

// entryNumber reads an entry as CUDA does, as far as the digits go, so that "1gpu2" is 1.
// It returns -1 for an entry that is no number.
func entryNumber(entry string) int {
	entry = strings.TrimLeft(entry, " \t+")
	afterDigits := strings.TrimLeft(entry, "0123456789")
	number, err := strconv.Atoi(strings.TrimSuffix(entry, afterDigits))
	if err != nil {
		return -1
	}
	return number
}

func isUUID(entry string) bool {
	return strings.HasPrefix(entry, "GPU-") || strings.HasPrefix(entry, "MIG-")
}

// entryCard returns the one card whose UUID an entry starts, or nil.
func entryCard(entry string, cards []*nvml.Device) *nvml.Device {
	matches := slices.DeleteFunc(slices.Clone(cards), func(c *nvml.Device) bool { return !strings.HasPrefix(c.UUID, entry) })
	if !isUUID(entry) || len(matches) != 1 {
		return nil
	}
	return matches[0]
}

func (v view) first() string {
	first, _, _ := strings.Cut(v.list, ",")
	return first
}

// hidesAll reports whether the view shows nothing on any machine, as "" and "-1" do.
func (v view) hidesAll() bool {
	return v.restricted && entryNumber(v.first()) < 0 && !isUUID(v.first())
}

// startsWithOneOf reports whether a working CUDA would show at least one of the cards.
func (v view) startsWithOneOf(cards []*nvml.Device) bool {
	number := entryNumber(v.first())
	return !v.restricted || (number >= 0 && number < len(cards)) || entryCard(v.first(), cards) != nil
}

// names returns those of the cards that the view admits, as far as it goes by UUID.
func (v view) names(cards []*nvml.Device) []*nvml.Device {
	if !v.restricted {
		return cards
	}
	var named []*nvml.Device
	for entry := range strings.SplitSeq(v.list, ",") {
		card := entryCard(entry, cards)
		if card == nil {
			break // a bad entry ends the list
		}
		named = append(named, card)
	}
	return named
}

// number returns the number under which the view selected CUDA's device of the given
// ordinal, or -1 if it went by UUID.
func (v view) number(ordinal int) int {
	if !v.restricted {
		return ordinal
	}
	if entries := strings.Split(v.list, ","); ordinal < len(entries) {
		return entryNumber(entries[ordinal])
	}
	return -1
}

// placeOnBus returns how many of all the PCI addresses come before one of them, or -1 if
// any is unknown. They are hexadecimal, and of one width.
func placeOnBus(busID string, all []string) int {
	if busID == "" || slices.Contains(all, "") {
		return -1
	}
	return slices.Index(slices.Sorted(slices.Values(all)), busID)
}
