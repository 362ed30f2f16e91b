package format

import (
	"cmp"
	"context"
	"crypto/sha256"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/stored"
)

// Digests returns the SHA-256 of the elements of each of tensors, which are f's
// Tensors or its arrays.
func (f *File) Digests(ctx context.Context, tensors []*stored.Tensor) ([][sha256.Size]byte, error) {
	sums := make([][sha256.Size]byte, len(tensors))
	err := f.eachTensor(ctx, tensors, func(i int, from *copier) error {
		if f.Ties[tensors[i]] != nil {
			return nil
		}
		h := sha256.New()
		err := from.copy(h, tensors[i])
		h.Sum(sums[i][:0])
		return err
	})
	for i, t := range tensors {
		if first := f.Ties[t]; first != nil {
			j, _ := searchTensors(tensors, first.Name)
			sums[i] = sums[j]
		}
	}
	return sums, err
}

// A Group is the tensors under one key. Tied tensors count once in its totals.
type Group struct {
	Key      string
	Tensors  int
	Elements int64
	Bytes    int64
	Types    []string // in order of appearance
	Shape    []int    // of the last tensor
}

// Groups sums up the tensors by the first part of their names, in order of key.
func (f *File) Groups() []Group {
	var groups []Group
	index := map[string]int{}
	type use struct {
		group  int
		tensor *stored.Tensor
	}
	tied, counted := map[*stored.Tensor]bool{}, map[use]bool{}
	for t, first := range f.Ties {
		tied[t], tied[first] = true, true
	}
	for _, t := range f.Tensors {
		key, _, _ := strings.Cut(t.Name, ".")
		i, ok := index[key]
		if !ok {
			i = len(groups)
			index[key] = i
			groups = append(groups, Group{Key: key})
		}
		u := use{i, cmp.Or(f.Ties[t], t)}
		groups[i].add(t, !counted[u])
		if tied[t] {
			counted[u] = true
		}
	}
	slices.SortFunc(groups, func(a, b Group) int { return strings.Compare(a.Key, b.Key) })
	return groups
}

// Total sums up all the tensors.
func (f *File) Total() (g Group) {
	for _, t := range f.Tensors {
		g.add(t, f.Ties[t] == nil)
	}
	return g
}

func (g *Group) add(t *stored.Tensor, countsInTotals bool) {
	g.Tensors++
	g.Shape = t.ValueShape()
	if countsInTotals {
		g.Bytes += t.Bytes()
		g.Elements += t.Elements()
	}
	if !slices.Contains(g.Types, t.TypeName()) {
		g.Types = append(g.Types, t.TypeName())
	}
}
