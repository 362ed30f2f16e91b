package format

import (
	"cmp"
	"context"
	"crypto/sha256"
	"slices"
	"strings"
	"sync"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

// Digests returns the SHA-256 of the elements of each of f.Tensors.
func (f *File) Digests(ctx context.Context) ([][sha256.Size]byte, error) {
	sums := make([][sha256.Size]byte, len(f.Tensors))
	var reordering sync.Mutex // each holds a whole tensor
	err := Parallel(ctx, len(f.Tensors), func() func(int) error {
		from, h := copier{ctx: ctx, file: f, buf: make([]byte, copyBuffer)}, sha256.New()
		return func(i int) error {
			t := f.Tensors[i]
			if f.Ties[t] != nil {
				return nil
			}
			if t.Reordered() {
				reordering.Lock()
				defer reordering.Unlock()
			}
			h.Reset()
			if err := from.copy(h, t); err != nil {
				return err
			}
			h.Sum(sums[i][:0])
			return nil
		}
	})
	for i, t := range f.Tensors {
		if first := f.Ties[t]; first != nil {
			j, _ := f.search(first.Name)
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
	DTypes   []dtype.DType // in order of appearance
	Shape    []int         // of the last tensor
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
			i, index[key] = len(groups), len(groups)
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

func (g *Group) add(t *stored.Tensor, weigh bool) {
	g.Tensors++
	g.Shape = t.Shape
	if weigh {
		g.Bytes += t.Bytes()
		g.Elements += t.Bytes() / t.DType.Size()
	}
	if !slices.Contains(g.DTypes, t.DType) {
		g.DTypes = append(g.DTypes, t.DType)
	}
}
