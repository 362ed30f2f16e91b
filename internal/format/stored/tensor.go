// Package stored describes where a tensor's elements lie in a file, and reads
// them. The parser of each format produces its Tensors.
//
// A Record is a run of bytes in a file, perhaps compressed. A Tensor is a view
// of a Record: an offset, strides, and fix-ups such as a change of byte order.
// Whatever the view, reading gives the elements in C order, little-endian.
package stored

import (
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/berth/berth/internal/memory/dtype"
)

// ErrTruncated is matched by the error for a file that ends too early.
var ErrTruncated = errors.New("truncated")

// Truncated returns an error that matches ErrTruncated and gives the evidence.
func Truncated(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrTruncated, fmt.Sprintf(format, args...))
}

// MaxRank is the largest number of dimensions, as in NumPy.
const MaxRank = 64

// Contents is what a parser finds in a file.
type Contents struct {
	Tensors     []*Tensor
	Unsupported []Unsupported
	Metadata    map[string]string
	Checksummed []*Record // every record that has a checksum
	Headers     []*Record // the records that hold only names, types and shapes
}

// Unsupported is a value in a file that cannot be given as a dense tensor.
type Unsupported struct {
	Name string
	What string // such as "a sparse tensor"
}

// A Tensor is a view of a Record. Set the exported fields, then call Bind.
type Tensor struct {
	Name  string
	Shape []int
	DType dtype.DType
	Fix   Fix

	record  *Record
	offset  int64 // bytes into record
	strides []int // in elements; nil for C order
}

// Bind says where the elements are, and checks that they all lie inside r. The
// offset is in bytes and the strides in elements; nil strides mean C order.
func (t *Tensor) Bind(r *Record, offset int64, strides []int) error {
	if len(t.Shape) > MaxRank {
		return fmt.Errorf("it has %d dimensions, and the limit is %d", len(t.Shape), MaxRank)
	}
	span, err := dtype.Bytes(t.DType, t.Shape)
	if err != nil {
		return err
	}
	if offset < 0 || strides != nil && (len(strides) != len(t.Shape) || slices.ContainsFunc(strides, negative)) {
		return fmt.Errorf("offset %d and strides %v do not suit shape %v", offset, strides, t.Shape)
	}
	if span == 0 {
		offset, strides = 0, nil
	}
	if strides != nil && !inCOrder(t.Shape, strides) {
		t.strides, span = strides, t.DType.Size()
		for i, n := range t.Shape {
			if n > 1 && int64(strides[i]) > (math.MaxInt64-span)/t.DType.Size()/int64(n-1) {
				return fmt.Errorf("strides %v overflow", strides)
			}
			span += int64(n-1) * int64(strides[i]) * t.DType.Size()
		}
	}
	if offset > r.Size || span > r.Size-offset {
		return fmt.Errorf("it needs %d bytes from offset %d, but only %d are stored", span, offset, r.Size)
	}
	t.record, t.offset = r, offset
	return nil
}

func negative(n int) bool { return n < 0 }

func inCOrder(shape, strides []int) bool {
	want := 1
	for i, n := range slices.Backward(shape) {
		if n != 1 && strides[i] != want {
			return false
		}
		want *= n
	}
	return true
}

// Bytes returns the size of the tensor once it is read.
func (t *Tensor) Bytes() int64 {
	n := t.DType.Size()
	for _, d := range t.Shape {
		n *= int64(d)
	}
	return n
}

// Record returns the bytes that t is a view of.
func (t *Tensor) Record() *Record { return t.record }

// Reordered reports whether the file holds the elements in another order than C's.
func (t *Tensor) Reordered() bool { return t.strides != nil }

// Seekable reports whether ReadAt works.
func (t *Tensor) Seekable() bool { return !t.Reordered() && !t.record.Deflated }

// ChecksItself reports whether reading t checks its record's checksum, as it
// does when a deflated record is read to its end.
func (t *Tensor) ChecksItself() bool {
	return t.record.Deflated && !t.Reordered() && t.Bytes() > 0 && t.offset+t.Bytes() == t.record.Size
}

// Position returns where the first element lies in the file, and whether the
// bytes from there on are the tensor exactly as it is read.
func (t *Tensor) Position() (offset int64, verbatim bool) {
	if t.record.Deflated {
		return t.record.Offset, false
	}
	return t.record.Offset + t.offset, !t.Reordered() && t.Fix == 0
}

// ReadAt fills p from a Seekable tensor. Both p and off must be in whole elements.
func (t *Tensor) ReadAt(p []byte, off int64) error {
	if err := t.record.readAt(p, t.offset+off); err != nil {
		return err
	}
	t.Fix.apply(p, t.DType)
	return nil
}

// Fill reads the whole tensor into dst, which must have its size. It needs a few
// MiB beside dst, however large the tensor or its record.
func (t *Tensor) Fill(dst []byte) error {
	if len(dst) == 0 {
		return nil
	}
	var err error
	if c := t.record.cursor(); t.Reordered() {
		err = gather(dst, t, c)
	} else {
		err = c.readAt(dst, t.offset)
	}
	t.Fix.apply(dst, t.DType)
	return err
}

// Reader returns the tensor's bytes as a stream. A Reordered tensor is held in
// memory from the first Read to the last.
func (t *Tensor) Reader() io.Reader {
	if t.Reordered() {
		return &heldReader{t: t, left: t.Bytes()}
	}
	return &streamReader{t: t, from: t.record.cursor(), left: t.Bytes()}
}
