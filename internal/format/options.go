package format

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

// Options change the types that a file's tensors are read as.
type Options struct {
	DType       dtype.DType // the new type of floating tensors; zero keeps each
	Overflow    dtype.Overflow
	StoredDType dtype.DType // the type of the elements that NumPy saved without one
}

func (o Options) check() error {
	switch {
	case o.DType != 0 && !o.DType.IsFloat():
		return fmt.Errorf("cannot read tensors as %v; choose a floating type such as float32, float16 or bfloat16", o.DType)
	case o.StoredDType != 0 && !IsSavedUntyped(o.StoredDType):
		return fmt.Errorf("NumPy does not save %v without its type; name bfloat16 or one of the float8 types", o.StoredDType)
	case o.Overflow > dtype.Allow:
		return fmt.Errorf("%d is not a way to handle overflow", o.Overflow)
	}
	return nil
}

// IsSavedUntyped reports whether NumPy saves an array of d without saying so.
func IsSavedUntyped(d dtype.DType) bool { return d == dtype.BFloat16 || (d.IsFloat() && d.Size() == 1) }

func (f *File) applyOptions() error {
	isLoneArray := len(f.Tensors) == 1 && f.Tensors[0].Name == "" && len(f.Unsupported) == 0
	if err := f.options.apply(&f.Contents); err != nil {
		return err
	}
	if isLoneArray && len(f.Tensors) == 0 {
		return errtext.Newf(errors.ErrUnsupported, "it holds %s", f.Unsupported[0].What)
	}
	return nil
}

// apply types and casts the tensors of c, and sorts it.
func (o Options) apply(c *stored.Contents) error {
	c.Tensors = slices.DeleteFunc(c.Tensors, func(t *stored.Tensor) bool {
		if t.Untyped && !o.giveType(t) {
			c.Unsupported = append(c.Unsupported, stored.Unsupported{Name: t.Name, What: describeUntyped(t)})
			return true
		}
		return false
	})
	sortContents(c)
	for _, t := range c.Tensors {
		if o.DType == 0 || o.DType == t.DType || !isCastable(t) {
			continue
		}
		err := dtype.CanConvert(o.DType, t.DType)
		if err == nil {
			err = t.Cast(o.DType, o.Overflow)
		}
		if err != nil {
			return fmt.Errorf("tensor %.100q: %w", t.Name, err)
		}
	}
	return nil
}

// giveType reports whether the options name the type of an untyped tensor, and sets it.
// Asking for bfloat16 names it too, since no other untyped element has two bytes.
func (o Options) giveType(t *stored.Tensor) bool {
	switch {
	case o.StoredDType.Size() == t.DType.Size():
		t.DType = o.StoredDType
	case o.DType == dtype.BFloat16 && t.DType.Size() == o.DType.Size():
		t.DType = o.DType
	default:
		return false
	}
	return true
}

func describeUntyped(t *stored.Tensor) string {
	example := dtype.BFloat16
	if t.DType.Size() == 1 {
		example = dtype.Float8E4M3FN
	}
	return fmt.Sprintf("an array of untyped %d-byte elements (name their type, as in --stored-dtype %v or Options.StoredDType)",
		t.DType.Size(), example)
}

func isCastable(t *stored.Tensor) bool { return t.DType.IsFloat() || t.DType == dtype.Float4E2M1FNX2 }

// LeftAlone returns those of tensors that the options' DType does not apply to.
func (f *File) LeftAlone(tensors []*stored.Tensor) []*stored.Tensor {
	if f.options.DType == 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(tensors), isCastable)
}

// ExplainOverflow takes the error that ended a reading of tensors. If it is an overflow,
// it reads the rest of them, so that the error can name all that overflow.
func (f *File) ExplainOverflow(ctx context.Context, tensors []*stored.Tensor, err error) error {
	if !errors.Is(err, dtype.ErrOverflow) {
		return err
	}
	overflows := make([]error, len(tensors))
	scanErr := f.eachTensor(ctx, tensors, func(i int, from *copier) error {
		t := tensors[i]
		if !dtype.CanOverflow(t.DType, t.Source().DType) {
			return nil
		}
		err := from.copy(io.Discard, t)
		if !errors.Is(err, dtype.ErrOverflow) {
			return err
		}
		overflows[i] = err
		return from.copy(io.Discard, t.Source()) // damage can look like an overflow
	})
	if scanErr != nil {
		return scanErr
	}
	var names []string
	for i, overflow := range slices.Backward(overflows) {
		if overflow != nil {
			names = append(names, tensors[i].Name)
			err = overflow
		}
	}
	if len(names) < 2 {
		return err
	}
	slices.Sort(names)
	const many = 20
	return fmt.Errorf("%w; in all, %s overflow: %s", err, text.Count(len(names), "tensor"), quoteNames(names, many))
}
