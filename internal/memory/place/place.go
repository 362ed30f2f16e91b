// Package place chooses among devices. Its functions are pure: a snapshot goes in
// and a choice comes out.
package place

import (
	"cmp"
	"slices"
)

// Draw returns an index into available, which is not empty, for a roll in [0, 1).
// To disperse, a device's weight is its available bytes; to pack, it is the sum of
// all the others'. Without any weight, every device is as likely as the next.
func Draw(available []int64, disperse bool, roll float64) int {
	var sum, total float64
	for _, a := range available {
		sum += float64(a)
	}
	weights := make([]float64, len(available))
	for i, a := range available {
		if weights[i] = float64(a); !disperse {
			weights[i] = sum - float64(a)
		}
		total += weights[i]
	}
	if total == 0 {
		return int(roll * float64(len(available)))
	}
	left := roll * total
	for i, w := range weights {
		if left -= w; left < 0 {
			return i
		}
	}
	return len(available) - 1 // by rounding
}

// ByCoverage returns devices in falling order of the bytes already on each. Ties
// keep their order.
func ByCoverage[D comparable](devices []D, there map[D]int64) []D {
	sorted := slices.Clone(devices)
	slices.SortStableFunc(sorted, func(a, b D) int { return cmp.Compare(there[b], there[a]) })
	return sorted
}
