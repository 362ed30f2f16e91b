package berth

import (
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/transfer"
	"github.com/berth/berth/internal/text"
)

// A tensor is dense, so a slice along any dimension but the first is no view. It is a run of
// bytes for each index of the dimensions before it, at even distances, and one strided copy
// moves them all.

// Narrow returns a copy of t[from:to] along dimension dim, from a, which may be on any
// device. A negative dim counts from the last. For a view of the first dimension, see
// [Tensor.Rows].
func (t *Tensor) Narrow(a Allocator, dim, from, to int) (*Tensor, error) {
	dim, err := t.dimension(dim)
	if err != nil {
		return nil, err
	}
	shape := t.Shape()
	if from < 0 || from > to || to > shape[dim] {
		return nil, errorf(ErrShape, "%s has no slice from %d to %d in dimension %d; it must lie within 0 to %d",
			t.describe(), from, to, dim, shape[dim])
	}
	shape[dim] = to - from
	return newFilled(a, t.dtype, shape, func(part *Tensor) error { return copySlice(part, 0, t, from, dim, to-from) })
}

// SetSlice copies src into t along dimension dim, from index at on, as a decoder adds a token
// to its cache. In the other dimensions the two must agree. They may be on any devices, and
// may overlap. A negative dim counts from the last.
func (t *Tensor) SetSlice(dim, at int, src *Tensor) error {
	dim, err := t.dimension(dim)
	if err != nil {
		return err
	}
	if err := t.checkAlong(dim, src); err != nil {
		return err
	}
	length := src.shape()[dim]
	if at < 0 || at > t.shape()[dim]-length {
		return errorf(ErrShape, "%s does not fit in %s from index %d of dimension %d; it must lie within 0 to %d",
			src.describe(), t.describe(), at, dim, t.shape()[dim])
	}
	return copySlice(t, at, src, 0, dim, length)
}

// Concat returns the parts joined along dimension dim, from a. They must agree in type and in
// the other dimensions, and may be on any devices. A negative dim counts from the last.
func Concat(a Allocator, dim int, parts ...*Tensor) (*Tensor, error) {
	if len(parts) == 0 {
		return nil, errorf(ErrNoTensors, "there is nothing to concatenate; pass at least one tensor")
	}
	first := parts[0]
	dim, err := first.dimension(dim)
	if err != nil {
		return nil, err
	}
	shape := first.Shape()
	for _, part := range parts[1:] {
		if err := first.checkAlong(dim, part); err != nil {
			return nil, err
		}
		shape[dim] += part.shape()[dim]
	}
	return newFilled(a, first.dtype, shape, func(whole *Tensor) error {
		at := 0
		for _, part := range parts {
			length := part.shape()[dim]
			if err := copySlice(whole, at, part, 0, dim, length); err != nil {
				return err
			}
			at += length
		}
		return nil
	})
}

// dimension returns dim as an index into t's shape.
func (t *Tensor) dimension(dim int) (int, error) {
	if t.isFreed() {
		return 0, t.freedOrNilError()
	}
	rank := len(t.shape())
	if dim < -rank || dim >= rank {
		return 0, errorf(ErrShape, "%s has %s, so there is no dimension %d", t.describe(), text.Count(rank, "dimension"), dim)
	}
	return (dim + rank) % rank, nil
}

// checkAlong returns an error unless other differs from t in the length of dim at most.
func (t *Tensor) checkAlong(dim int, other *Tensor) error {
	if err := t.checkSource(other); err != nil {
		return err
	}
	a := t.shape()
	b := other.shape()
	if len(a) != len(b) || !slices.Equal(a[:dim], b[:dim]) || !slices.Equal(a[dim+1:], b[dim+1:]) {
		return errorf(ErrShape, "%s and %s may differ only in dimension %d", t.describe(), other.describe(), dim)
	}
	return nil
}

// copySlice copies length indices of dimension dim. The shapes and bounds are checked.
func copySlice(dst *Tensor, dstAt int, src *Tensor, srcAt, dim, length int) error {
	if length == 0 || src.nbytes == 0 {
		return nil
	}
	runs := int64(1)
	for _, n := range src.shape()[:dim] {
		runs *= int64(n)
	}
	step := src.nbytes / runs / int64(src.shape()[dim]) // the bytes of one index
	s := driver.Strides{Width: int64(length) * step, Count: runs, Dst: dst.nbytes / runs, Src: src.nbytes / runs}
	return useBoth(dst, src, func(to, from transfer.Span) error {
		to = to.Slice(int64(dstAt)*step, (runs-1)*s.Dst+s.Width)
		from = from.Slice(int64(srcAt)*step, (runs-1)*s.Src+s.Width)
		return transfer.CopyStrided(to, from, s)
	})
}
