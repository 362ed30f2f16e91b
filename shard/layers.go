package shard

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth"
	"github.com/berth/berth/tensorfile"
)

// blockStep is what a pool rounds each tensor up to.
const blockStep = 512

// A layer is tensors that go to one device together.
type layer struct {
	name    string
	stage   int // 0 for embeddings, 1 for numbered layers, 2 for the rest
	tensors []string
	bytes   berth.Size
	merged  *layer // the layer that has taken it over, through a tie
	joined  int    // how many it has taken over
}

func (l *layer) root() *layer {
	for l.merged != nil {
		if l.merged.merged != nil {
			l.merged = l.merged.merged
		}
		l = l.merged
	}
	return l
}

// layersOf groups the entries, in the order in which a model is likely to run.
func layersOf(entries []tensorfile.Entry, noSplit []string) ([]*layer, error) {
	matched := make([]bool, len(noSplit))
	byName, byTensor := map[string]*layer{}, map[string]*layer{}
	var layers []*layer
	for _, e := range entries {
		if e.Bytes < 0 {
			return nil, fmt.Errorf("shard: the size of %q is %s; it cannot be negative", e.Name, e.Bytes)
		}
		name, err := layerName(e.Name, noSplit, matched)
		if err != nil {
			return nil, err
		}
		if byName[name] == nil {
			byName[name] = &layer{name: name, stage: stageOf(name, e.Name)}
			layers = append(layers, byName[name])
		}
		byTensor[e.Name] = byName[name]
	}
	if i := slices.Index(matched, false); i >= 0 {
		return nil, fmt.Errorf("shard: NoSplit pattern %q matches no tensor; write the start of a name, such as model.layers.*",
			noSplit[i])
	}
	// A tie is one tensor, so its layers become one, in the place of the earlier.
	for _, e := range entries {
		if e.TiedTo == "" || byTensor[e.TiedTo] == nil {
			continue
		}
		a := byTensor[e.Name].root()
		b := byTensor[e.TiedTo].root()
		if compareLayers(a, b) > 0 {
			a, b = b, a
		}
		if a != b {
			b.merged = a
			a.joined += b.joined + 1
		}
	}
	for _, e := range entries {
		l := byTensor[e.Name].root()
		l.tensors = append(l.tensors, e.Name)
		if e.TiedTo == "" || byTensor[e.TiedTo] == nil {
			l.bytes = sum(l.bytes, sum(e.Bytes, blockStep-1)/blockStep*blockStep)
		}
	}
	layers = slices.DeleteFunc(layers, func(l *layer) bool { return l.merged != nil })
	slices.SortFunc(layers, compareLayers)
	return layers, nil
}

// sum adds sizes from a header, which may claim anything, without overflowing.
func sum(a, b berth.Size) berth.Size {
	const huge = 1 << 61
	return min(huge, min(huge, a)+min(huge, b))
}

// layerName returns the shortest start of a tensor's name that a pattern matches. With
// none, it is the name up to its first number, or else without its last part.
func layerName(tensor string, noSplit []string, matched []bool) (string, error) {
	parts := strings.Split(tensor, ".")
	keep := 0
	for i, pattern := range noSplit {
		n := strings.Count(pattern, ".") + 1
		ok, err := path.Match(pattern, strings.Join(parts[:min(n, len(parts))], "."))
		if err != nil {
			return "", fmt.Errorf("shard: NoSplit pattern %q: %w", pattern, err)
		}
		matched[i] = matched[i] || ok
		if ok && (keep == 0 || n < keep) {
			keep = n
		}
	}
	if keep == 0 {
		keep = slices.IndexFunc(parts, isNumber) + 1
	}
	if keep == 0 {
		keep = max(1, len(parts)-1)
	}
	return strings.Join(parts[:min(keep, len(parts))], "."), nil
}

func isNumber(s string) bool {
	_, err := strconv.ParseUint(s, 10, 64)
	return err == nil
}

func stageOf(layer, tensor string) int {
	switch last := strings.ToLower(layer[strings.LastIndexByte(layer, '.')+1:]); {
	case slices.ContainsFunc(strings.Split(tensor, "."), isNumber):
		return 1
	case strings.Contains(last, "embed") && !strings.Contains(last, "out"), last == "wte", last == "wpe", last == "shared",
		last == "token_embd":
		return 0
	}
	return 2
}

func compareLayers(a, b *layer) int {
	if a.stage != b.stage {
		return cmp.Compare(a.stage, b.stage)
	}
	return slices.CompareFunc(strings.Split(a.name, "."), strings.Split(b.name, "."), func(x, y string) int {
		if len(x) != len(y) && isNumber(x) && isNumber(y) {
			return cmp.Compare(len(x), len(y))
		}
		return strings.Compare(x, y)
	})
}
