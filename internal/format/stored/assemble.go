package stored

import (
	"errors"
	"fmt"
	"hash/maphash"
	"math/bits"
	"slices"

	"github.com/berth/berth/internal/memory/dtype"
)

// A Part is a box of an assembled tensor's elements, as one process saved it.
type Part struct {
	Corner []int // the index of its first element
	Shape  []int

	// Open returns the elements as a view. It may be slow the first time, and is
	// called again whenever they are needed.
	Open func() (*Tensor, error)
}

// ErrNotTiled reports parts that overlap or leave a gap.
var ErrNotTiled = errors.New("its parts overlap or leave a gap")

// Assemble says that t is made of parts, and checks that they hold each of its
// elements exactly once. It keeps parts.
func (t *Tensor) Assemble(parts []Part) error {
	if _, err := t.checkShape(); err != nil {
		return err
	}
	parts = slices.DeleteFunc(parts, Part.IsEmpty)
	for _, p := range parts {
		if !p.liesIn(t.Shape) {
			return fmt.Errorf("a part of shape %v at %v lies outside shape %v", p.Shape, p.Corner, t.Shape)
		}
	}
	if !tiles(parts, t.Shape) {
		return ErrNotTiled
	}
	slices.SortFunc(parts, func(a, b Part) int { return slices.Compare(a.Corner, b.Corner) })
	t.parts = parts
	return nil
}

// IsEmpty reports whether the part has no elements.
func (p Part) IsEmpty() bool { return slices.Contains(p.Shape, 0) }

func (p Part) liesIn(shape []int) bool {
	if len(p.Corner) != len(shape) || len(p.Shape) != len(shape) {
		return false
	}
	for i, n := range shape {
		if p.Corner[i] < 0 || p.Shape[i] < 0 || p.Corner[i] > n || p.Shape[i] > n-p.Corner[i] {
			return false
		}
	}
	return true
}

// tiles reports whether boxes inside a shape cover it exactly once.
//
// Their volumes must then add up to the whole, and not only when they are measured
// with an even ruler: it holds wherever the ruler's marks are put. With marks at
// random places, an overlap all but never makes up for a gap. That takes one pass,
// where comparing each pair of thousands of boxes would not do.
func tiles(parts []Part, shape []int) bool {
	const prime = 1<<61 - 1 // all arithmetic is modulo this
	seed := maphash.MakeSeed()
	mark := func(dimension, index int) uint64 { return maphash.Comparable(seed, [2]int{dimension, index}) % prime }
	volume := func(corner, shape []int) uint64 {
		v := uint64(1)
		for i, n := range shape {
			hi, lo := bits.Mul64(v, mark(i, corner[i]+n)+prime-mark(i, corner[i]))
			v = bits.Rem64(hi, lo, prime)
		}
		return v
	}
	var total uint64
	for _, p := range parts {
		total = (total + volume(p.Corner, p.Shape)) % prime
	}
	return total == volume(make([]int, len(shape)), shape)
}

// open returns a part's elements, if they are what the whole expects.
func (p Part) open(d dtype.DType) (*Tensor, error) {
	view, err := p.Open()
	if err != nil {
		return nil, err
	}
	if view.DType != d || !slices.Equal(view.Shape, p.Shape) {
		return nil, fmt.Errorf("corrupt: its part at %v is %v%v where %v%v is listed", p.Corner, view.DType, view.Shape, d, p.Shape)
	}
	return view, nil
}

// partExtents is Extents for an assembled tensor.
func (t *Tensor) partExtents() ([]Extent, error) {
	strides := CStrides(t.Shape)
	var all []Extent
	for _, p := range t.parts {
		if !inCOrder(p.Shape, strides) {
			return nil, nil
		}
		view, err := p.open(t.DType)
		if err != nil {
			return nil, err
		}
		extents, err := view.Extents()
		if extents == nil {
			return nil, err
		}
		extents[0].At = t.offsetOf(p, strides)
		all = append(all, extents[0])
	}
	return all, nil
}

// offsetOf returns where a part's first element lies in t, in bytes.
func (t *Tensor) offsetOf(p Part, strides []int) int64 {
	var elements int64
	for i, index := range p.Corner {
		elements += int64(index) * int64(strides[i])
	}
	return elements * t.DType.Size()
}

func (t *Tensor) fillFromParts(dst []byte, c *Checker) error {
	strides := CStrides(t.Shape)
	for _, p := range t.parts {
		view, err := p.open(t.DType)
		if err != nil {
			return err
		}
		if err := gather(dst[t.offsetOf(p, strides):], strides, view, c); err != nil {
			return err
		}
	}
	return nil
}
