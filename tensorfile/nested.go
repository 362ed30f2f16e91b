package tensorfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"reflect"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/memory/walk"
)

var walker = walk.New[berth.Tensor](reflect.TypeFor[berth.Array]())

// Save writes every [*berth.Tensor] and [berth.Array] in v, under its path as
// [berth.Tensors] gives it. A tensor with several paths is written under each.
// Tensors may be on any device, and are streamed from there. The file appears
// whole or not at all, and replaces any that was at path.
//
// The extension picks the format: .safetensors, .npz, or .npy for one tensor. Only
// .safetensors keeps meta. NumPy has no bfloat16, float8 or complex32, so in its
// formats they are widened exactly, to float32 and complex64. A value without a
// tensor gives [berth.ErrNoTensors].
func Save(path string, v any, meta map[string]string) error {
	var outputs []stored.Output
	err := walker.Places(v, func(name string, leaf any) error {
		o := stored.Output{Name: name}
		switch leaf := leaf.(type) {
		case *berth.Tensor:
			if leaf.DType() == 0 {
				return fmt.Errorf("%q was not made by an Allocator: %w", name, berth.ErrFreed)
			}
			o.DType, o.Shape = dtype.DType(leaf.DType()), leaf.Shape()
			o.Write = func(w io.Writer) error {
				_, err := leaf.WriteTo(w)
				return err
			}
		case berth.Array:
			if leaf.DType == 0 && leaf.Data == nil {
				return nil // unset, like a nil tensor
			}
			o.DType, o.Shape = dtype.DType(leaf.DType), leaf.Shape
			o.Write = func(w io.Writer) error {
				_, err := w.Write(leaf.Data)
				return err
			}
		}
		outputs = append(outputs, o)
		return nil
	})
	if err == nil && len(outputs) == 0 {
		err = fmt.Errorf("%w; wrap a plain slice with berth.ArrayOf", berth.ErrNoTensors)
	}
	if err != nil {
		return fmt.Errorf("tensorfile: cannot write %s: %w", path, err)
	}
	return prefixed(format.Write(path, outputs, meta, true))
}

// LoadInto is the inverse of [Save]. It stores each tensor of the file at its path
// in dst, a non-nil pointer or map, and makes maps, slices and structs on the way
// as needed. A field takes the name in its `berth:"name"` tag, or else its own
// name in any case and with any underscores: LayerNorm takes layer_norm. Only a
// [*berth.Tensor] or an interface is a place; [berth.ToArrays] makes arrays of them.
//
// Tensors that have no place in dst are not read. A nil *Tensor field that the
// file does not fill is an error that matches [fs.ErrNotExist], unless it is tagged
// `berth:",optional"`; so is a dst that takes nothing. A tensor that was in dst is
// replaced but not freed. After an error dst is as it was.
func (f *File) LoadInto(ctx context.Context, a berth.Allocator, dst any) error {
	if err := f.usable(); err != nil {
		return err
	}
	names := make([]string, 0, len(f.file.Tensors))
	for _, t := range f.file.Tensors {
		names = append(names, t.Name)
	}
	for _, u := range f.file.Unsupported {
		if _, err := f.file.Find(u.Name); err != nil {
			names = append(names, u.Name) // Load says why, if it has a place
		}
	}
	m, err := walker.Match(dst, names)
	if err == nil && (len(m.Missing) > 0 || len(m.Used) == 0) {
		err = mismatch(m)
	}
	if err != nil {
		return fmt.Errorf("tensorfile: cannot load %s into %T: %w", f.file.Path, dst, err)
	}
	tensors, err := f.Load(ctx, a, m.Used...)
	if err != nil {
		return err
	}
	if err := walker.Fill(dst, m.Used, func(name string) *berth.Tensor { return tensors[name] }); err != nil {
		return errors.Join(prefixed(err), berth.Free(tensors))
	}
	return nil
}

func mismatch(m walk.Match) error {
	text := "none of its tensors has a place"
	if len(m.Missing) > 0 {
		text = "it has no tensor for " + format.Some(m.Missing)
	}
	if len(m.Unused) > 0 {
		text += "; it has " + format.Some(m.Unused)
	}
	return format.Matching(fs.ErrNotExist, text+"; name fields with the tag `berth:\"name\"`, or mark them `berth:\",optional\"`")
}
