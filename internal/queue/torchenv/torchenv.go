// Package torchenv writes the settings of PyTorch's CUDA allocator into an
// environment, keeping those that the user made.
//
// A setting is a key:value pair in a comma-separated list. A CUDA build of
// PyTorch fails on a key that it does not know, so nothing is set unasked:
// expandable_segments needs PyTorch 2.1, and per_process_memory_fraction 2.10.
package torchenv

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// ContextBytes is the part of a claim that a cap leaves for what the allocator
// does not count: the CUDA context and the workspaces of libraries.
const ContextBytes = 1 << 30

// When both are set, even to nothing, PyTorch reads only the first. Before 2.10 its CUDA
// allocator reads only the first in any case, although 2.9 recommends the second.
const (
	cudaVariable    = "PYTORCH_CUDA_ALLOC_CONF"
	generalVariable = "PYTORCH_ALLOC_CONF"
)

const (
	expandableKey = "expandable_segments"
	fractionKey   = "per_process_memory_fraction"
)

// Settings says what to change. The zero value changes nothing.
type Settings struct {
	Expandable *bool

	// Claim, unless zero, caps the allocator at Claim less ContextBytes on a
	// device of Total bytes. A lower cap of the user's stays.
	Claim, Total int64
}

// Assignment returns the one variable that carries s and its new value, or an
// empty name if there is nothing to set. It is the variable that every PyTorch
// reads, and takes over the user's settings from the other if only that is set.
func (s Settings) Assignment(lookup func(string) (string, bool)) (name, value string) {
	if s.Expandable == nil && s.Claim == 0 {
		return "", ""
	}
	value, ok := lookup(cudaVariable)
	if !ok {
		value, _ = lookup(generalVariable)
	}
	list := split(value)
	if s.Expandable != nil {
		word := "False"
		if *s.Expandable {
			word = "True"
		}
		list, _ = without(list, expandableKey)
		list = append(list, expandableKey+":"+word)
	}
	if s.Claim != 0 {
		// Rounded down, so that the cap is never above what was claimed.
		fraction := math.Floor(1e9*float64(s.Claim-ContextBytes)/float64(s.Total)) / 1e9
		fraction = min(max(fraction, 0), 1)
		var old string
		list, old = without(list, fractionKey)
		if theirs, err := strconv.ParseFloat(old, 64); err == nil && theirs >= 0 && theirs < fraction {
			fraction = theirs
		}
		list = append(list, fmt.Sprintf("%s:%s", fractionKey, strconv.FormatFloat(fraction, 'f', -1, 64)))
	}
	return cudaVariable, strings.Join(list, ",")
}

// split cuts a list at the commas outside brackets. PyTorch ignores white space.
func split(value string) []string {
	value = strings.Join(strings.Fields(value), "")
	var list []string
	start, inside := 0, false
	for i := range len(value) {
		switch c := value[i]; {
		case c == '[' || c == ']':
			inside = c == '['
		case c == ',' && !inside:
			list = append(list, value[start:i])
			start = i + 1
		}
	}
	return slices.DeleteFunc(append(list, value[start:]), func(s string) bool { return s == "" })
}

// without removes a key, and returns the value that was in force.
func without(list []string, key string) (rest []string, value string) {
	for _, setting := range list {
		if v, ok := strings.CutPrefix(setting, key+":"); ok {
			value = v
		} else {
			rest = append(rest, setting)
		}
	}
	return rest, value
}
