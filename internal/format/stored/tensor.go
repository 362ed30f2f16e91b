// Package stored describes where a tensor's elements lie in a file, and reads
// them. The parser of each format produces its Tensors.
//
// A Record is a run of bytes in a file, perhaps compressed. Most Tensors are a view
// of a Record: an offset, strides, and fix-ups such as a change of byte order. The
// others are assembled from several views (assemble.go), or are another Tensor cast
// to a new type (cast.go). Whatever its kind, reading a Tensor gives its elements in
// C order, little-endian, and checks the checksums of what was read (checksum.go).
package stored

import (
	"errors"
	"fmt"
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
	Headers     []*Record // the records that hold names, types and shapes
	Split       Split

	// FindArrays, if not nil, lists the NumPy arrays inside a pickle. That takes a
	// second reading of the pickle, which most callers have no use for.
	FindArrays func() (*Contents, error)
}

// Adopt moves the tensors and unsupported values of other into c, under a prefix
// unless that is "".
func (c *Contents) Adopt(prefix string, other *Contents) {
	under := func(name string) string {
		if prefix == "" || name == "" {
			return prefix + name
		}
		return prefix + "." + name
	}
	for _, t := range other.Tensors {
		t.Name = under(t.Name)
		c.Tensors = append(c.Tensors, t)
	}
	for _, u := range other.Unsupported {
		c.Unsupported = append(c.Unsupported, Unsupported{under(u.Name), u.What})
	}
}

// A Split is what one file of a series says of the series. It is zero if the file
// says nothing.
type Split struct {
	Index   int // of this file, from 0
	Files   int
	Tensors int // in all the files
}

// Unsupported is a value in a file that cannot be given as a dense tensor.
type Unsupported struct {
	Name string
	What string // such as "a sparse tensor"
}

// A Tensor is an array in a file. Set the exported fields, then call Bind or Assemble.
type Tensor struct {
	Name  string
	Shape []int
	DType dtype.DType
	Fix   Fix

	// Untyped says that the file gives only the size of an element. DType is then
	// the unsigned integer of that size.
	Untyped bool

	// Quantized, if not nil, says that the tensor is the raw bytes of quantised blocks.
	Quantized *Quantized

	record  *Record
	offset  int64 // bytes into record
	strides []int // in elements; nil for C order

	parts []Part // of an assembled tensor, which has no record
	cast  *cast  // of a cast tensor, which has no record
}

// Quantized describes the values that a tensor's blocks stand for.
type Quantized struct {
	Type  string // such as "Q4_K"
	Shape []int
}

// Bind says where the elements are, and checks that they all lie inside r. The
// offset is in bytes and the strides in elements; nil strides mean C order.
func (t *Tensor) Bind(r *Record, offset int64, strides []int) error {
	span, err := t.checkShape()
	if err != nil {
		return err
	}
	if offset < 0 || !stridesSuit(t.Shape, strides) {
		return fmt.Errorf("offset %d and strides %v do not suit shape %v", offset, strides, t.Shape)
	}
	if span == 0 {
		offset, strides = 0, nil
	}
	if strides != nil && !inCOrder(t.Shape, strides) {
		t.strides = strides
		span = t.DType.Size()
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

// checkShape returns the size of t, if there can be a tensor of its type and shape.
func (t *Tensor) checkShape() (int64, error) {
	if len(t.Shape) > MaxRank {
		return 0, fmt.Errorf("it has %d dimensions, and the limit is %d", len(t.Shape), MaxRank)
	}
	return dtype.Bytes(t.DType, t.Shape)
}

func stridesSuit(shape, strides []int) bool {
	if strides == nil {
		return true
	}
	return len(strides) == len(shape) && !slices.ContainsFunc(strides, func(n int) bool { return n < 0 })
}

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

// CStrides returns the strides of a shape in C order, in elements.
func CStrides(shape []int) []int {
	strides := make([]int, len(shape))
	step := 1
	for i, n := range slices.Backward(shape) {
		strides[i] = step
		step *= n
	}
	return strides
}

// FortranStrides returns the strides of a shape in Fortran order, in elements.
func FortranStrides(shape []int) []int {
	strides := make([]int, len(shape))
	step := 1
	for i, n := range shape {
		strides[i] = step
		step *= n
	}
	return strides
}

func product(shape []int) int64 {
	n := int64(1)
	for _, d := range shape {
		n *= int64(d)
	}
	return n
}

// Bytes returns the size of the tensor once it is read.
func (t *Tensor) Bytes() int64 { return t.DType.Size() * product(t.Shape) }

// TypeName returns the name of the type that people know the tensor by.
func (t *Tensor) TypeName() string {
	if t.Quantized != nil {
		return t.Quantized.Type
	}
	return t.DType.String()
}

// ValueShape returns the shape of the tensor's values, quantised or not.
func (t *Tensor) ValueShape() []int {
	if t.Quantized != nil {
		return t.Quantized.Shape
	}
	return t.Shape
}

// Elements returns the number of elements in the ValueShape.
func (t *Tensor) Elements() int64 { return product(t.ValueShape()) }

// Record returns the bytes that t is read from, or nil if it is assembled.
func (t *Tensor) Record() *Record { return t.Source().record }

// Position returns where the first element lies in the file of t's Record, and
// whether the bytes from there on are the tensor exactly as it is read.
func (t *Tensor) Position() (offset int64, verbatim bool) {
	source := t.Source()
	switch {
	case source.record == nil:
		return 0, false
	case !source.record.seekable():
		return source.record.Offset, false
	}
	return source.record.Offset + source.offset, t == source && t.strides == nil && t.Fix == 0
}

// An Extent is a run of a tensor's bytes that lies in a file in the same order. A
// caller may read it in any way. It must then give the bytes to a [Checker], and
// afterwards apply Fix to them.
type Extent struct {
	Record *Record
	Offset int64 // in Record
	Size   int64
	At     int64 // in the tensor
	Fix    Fix
}

// Extents returns all the bytes of t, which is not cast, in order. It returns nil
// for a tensor that only Fill and Reader can read: one that is compressed, strided,
// or assembled from parts that interleave.
func (t *Tensor) Extents() ([]Extent, error) {
	switch {
	case t.parts != nil:
		return t.partExtents()
	case t.strides != nil || t.record == nil || !t.record.seekable():
		return nil, nil
	}
	return []Extent{{Record: t.record, Offset: t.offset, Size: t.Bytes(), Fix: t.Fix}}, nil
}

// Fill reads the whole of t, which is not cast, into dst, which must have its size.
// It needs a few MiB beside dst, however large the tensor or its record. The bytes
// are not known to be sound until the caller has finished c.
func (t *Tensor) Fill(dst []byte, c *Checker) error {
	switch {
	case len(dst) == 0:
		return nil
	case t.parts != nil:
		return t.fillFromParts(dst, c)
	case t.strides != nil:
		return gather(dst, CStrides(t.Shape), t, c)
	}
	from := cursor{record: t.record}
	if err := from.readAt(dst, t.offset); err != nil {
		return err
	}
	t.Fix.Apply(dst, t.DType)
	return from.report(c)
}
