package format

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/text"
)

// A Conversion says what [File.Convert] keeps.
type Conversion struct {
	Key             string // keep this subtree and strip its prefix; "" keeps all
	Replace         bool   // an existing file may be replaced
	SkipUnsupported bool   // leave out what cannot be represented; else that is an error
}

// Converted says what [File.Convert] wrote.
type Converted struct {
	Format    string
	Tensors   int   // NumPy arrays included
	Bytes     int64 // of elements
	Widened   int   // tensors whose type the format lacks
	Quantized int   // tensors written as their raw blocks
	LeftAlone []*stored.Tensor
	Skipped   []stored.Unsupported
}

// An UnsupportedError ends a conversion that SkipUnsupported would let through.
type UnsupportedError struct{ error }

func (e UnsupportedError) Unwrap() error { return e.error }

// Convert writes f's tensors and NumPy arrays to path, one at a time. The new file is
// no more readable than those it comes from.
func (f *File) Convert(ctx context.Context, path string, c Conversion) (Converted, error) {
	to, err := formatToWrite(path)
	if err != nil {
		return Converted{}, err
	}
	tensors, skipped, err := f.choose(c)
	if err != nil {
		return Converted{}, err
	}
	if err := f.Prepare(ctx, tensors...); err != nil {
		return Converted{}, err
	}
	done := Converted{Format: to.name, Tensors: len(tensors), LeftAlone: f.LeftAlone(tensors), Skipped: skipped}
	metadata := f.metadataToWrite()
	from := f.newCopier(ctx)
	outputs := make([]stored.Output, len(tensors))
	for i, t := range tensors {
		name, _ := under(t.Name, c.Key)
		o := stored.Output{Name: name, Shape: t.Shape, DType: t.DType, Write: func(w io.Writer) error { return from.copy(w, t) }}
		if to.widen != nil && to.widen(o.DType) != o.DType {
			o = o.As(to.widen(o.DType))
			done.Widened++
		}
		if t.Quantized != nil {
			metadata["quantized."+name] = t.Quantized.Type + text.Shape(t.Quantized.Shape)
			done.Quantized++
		}
		size, _ := o.Bytes() // writing reports a shape that has none
		done.Bytes += size
		outputs[i] = o
	}
	err = write(path, outputs, metadata, c.Replace, f.restrictReaders)
	return done, f.ExplainOverflow(ctx, tensors, cmp.Or(from.readErr, err))
}

// choose returns the tensors and arrays to write, and what is left out.
func (f *File) choose(c Conversion) (tensors []*stored.Tensor, skipped []stored.Unsupported, err error) {
	isOutside := func(name string) bool {
		_, ok := under(name, c.Key)
		return !ok
	}
	unsupportedUnderKey := func(all []stored.Unsupported) []stored.Unsupported {
		return slices.DeleteFunc(slices.Clone(all), func(u stored.Unsupported) bool { return isOutside(u.Name) })
	}
	skipped = unsupportedUnderKey(f.Unsupported)
	if len(skipped) > 0 && !c.SkipUnsupported {
		return nil, nil, UnsupportedError{f.Refuse(skipped, "")}
	}
	arrays, err := f.Arrays()
	if err != nil {
		if !c.SkipUnsupported {
			return nil, nil, UnsupportedError{err}
		}
		arrays = &stored.Contents{Unsupported: []stored.Unsupported{{Name: c.Key, What: "the NumPy arrays that cannot be listed"}}}
	}
	// An array of strings or objects is no more a tensor than a list of them, so it stops nothing.
	skipped = append(skipped, unsupportedUnderKey(arrays.Unsupported)...)
	all := slices.Concat(f.Tensors, arrays.Tensors)
	tensors = slices.DeleteFunc(slices.Clone(all), func(t *stored.Tensor) bool { return isOutside(t.Name) })
	if len(tensors) == 0 && (c.Key != "" || f.isPyTorch || len(skipped) > 0) {
		return nil, nil, f.nothingUnder(c.Key, all)
	}
	return tensors, skipped, nil
}

// under returns the part of a name below a key. The key must end where a part of
// the name does: "model" covers "model.w" but not "model_ema.w".
func under(name, key string) (rest string, ok bool) {
	rest, ok = strings.CutPrefix(name, key)
	if !ok || key == "" || rest == "" || strings.HasSuffix(key, ".") || strings.HasSuffix(key, "/") {
		return rest, ok
	}
	return strings.CutPrefix(rest, ".")
}

func (f *File) nothingUnder(key string, all []*stored.Tensor) error {
	if key == "" || len(all) == 0 {
		return fmt.Errorf("%s has no tensors to write", f.Path)
	}
	var keys []string
	for _, t := range all {
		top, _, _ := strings.Cut(t.Name, ".")
		keys = append(keys, top)
	}
	slices.Sort(keys)
	return fmt.Errorf("%s has no tensors under the key %q; its top-level keys are %s", f.Path, key, Some(slices.Compact(keys)))
}

func (f *File) metadataToWrite() map[string]string {
	metadata := map[string]string{}
	if f.isPyTorch {
		metadata["format"] = "pt" // the transformers library looks for it
	}
	maps.Copy(metadata, f.Metadata)
	return metadata
}

// restrictReaders takes from a new file every permission of the group and of others
// that one of f's files lacks.
func (f *File) restrictReaders(out *os.File) error {
	info, err := out.Stat()
	if err != nil {
		return err
	}
	mode := info.Mode().Perm()
	for _, in := range f.files {
		allowed := in.Info.Mode().Perm()
		if groupOf(in.Info) != groupOf(info) {
			// Someone in the group of one file may be among the others of the other.
			both := allowed & (allowed >> 3) & 0o007
			allowed = both<<3 | both
		}
		mode &= allowed | 0o700
	}
	if mode != info.Mode().Perm() {
		_ = out.Chmod(mode) // some file systems have no modes
	}
	return nil
}

func groupOf(info fs.FileInfo) uint32 { return info.Sys().(*syscall.Stat_t).Gid }
