package tensorfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"reflect"
	"slices"
	"unsafe"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/memory/walk"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

var (
	arrayType = reflect.TypeFor[berth.Array]()
	walker    = walk.New[berth.Tensor](walk.Options{Other: arrayType, Numbers: true})
)

// Save writes every [*berth.Tensor] and [berth.Array] in v, under its path as
// [berth.Tensors] gives it. A tensor with several paths is written under each.
// Tensors may be on any device, and are streamed from there. The file appears
// whole or not at all, and replaces any that was at path.
//
// The numbers beside the tensors are written too, so that [File.LoadInto] brings them back:
// a number or bool as a tensor of no dimensions, and a slice or array of them as one of one
// dimension. Strings are not; put them in meta. Tag a field `berth:"-"` to leave it out.
//
// The extension picks the format: .safetensors, .npz, or .npy for one tensor. Only
// .safetensors keeps meta. NumPy has no bfloat16, float8 or complex32, so in its
// formats they are widened exactly, to float32 and complex64. A value without a
// tensor or an Array gives [berth.ErrNoTensors].
func Save(path string, v any, meta map[string]string) error {
	var outputs []stored.Output
	var numbers []string
	err := walker.Places(v, func(name string, leaf any) error {
		switch leaf := leaf.(type) {
		case *berth.Tensor:
			if leaf.DType() == 0 {
				return fmt.Errorf("%q was not made by an Allocator: %w", name, berth.ErrFreed)
			}
			outputs = append(outputs, tensorOutput(name, leaf))
		case berth.Array:
			isUnset := leaf.DType == 0 && leaf.Data == nil // like a nil tensor
			if !isUnset {
				outputs = append(outputs, arrayOutput(name, leaf))
			}
		default:
			outputs = append(outputs, arrayOutput(name, arrayOfNumbers(reflect.ValueOf(leaf))))
			numbers = append(numbers, name)
		}
		return nil
	})
	if err == nil && len(outputs) == len(numbers) {
		err = fmt.Errorf("%w; wrap a plain slice with berth.ArrayOf", berth.ErrNoTensors)
	}
	if err != nil {
		err = fmt.Errorf("tensorfile: cannot write %s: %w", path, err)
	} else {
		err = prefixed(format.Write(path, outputs, meta, true))
	}
	if err != nil && len(numbers) > 0 && numbers[0] != "" {
		return fmt.Errorf("%w (the value has numbers at %s, which the tag `berth:\"-\"` leaves out)", err, format.Some(numbers))
	}
	return err
}

func tensorOutput(name string, t *berth.Tensor) stored.Output {
	return stored.Output{Name: name, DType: dtype.DType(t.DType()), Shape: t.Shape(), Write: func(w io.Writer) error {
		_, err := t.WriteTo(w)
		return err
	}}
}

func arrayOutput(name string, a berth.Array) stored.Output {
	return stored.Output{Name: name, DType: dtype.DType(a.DType), Shape: a.Shape, Write: func(w io.Writer) error {
		_, err := w.Write(a.Data)
		return err
	}}
}

// LoadInto is the inverse of [Save]. It stores each tensor of the file at its path
// in dst, a non-nil pointer or map, and makes maps, slices and structs on the way
// as needed. A field takes the name in its `berth:"name"` tag, or else its own
// name in any case and with any underscores: LayerNorm takes layer_norm.
//
// A [*berth.Tensor] or an empty interface gets a tensor from a, and one that was there is
// replaced but not freed. A [berth.Array], a number, or a slice or array of numbers gets the
// elements, if it can hold them exactly. Entries that have no place in dst are not read;
// [File.Unused] lists them.
//
// It is an error that matches [fs.ErrNotExist] if dst takes nothing, or if a field gets
// nothing and is not tagged `berth:",optional"`. That holds for a nil tensor, and for an empty
// slice or map of tensors or of structs with tensors. While some entry is unused, it holds for
// every slice, map and Array that the file could have filled. A single number that the file
// lacks stays as it is. After an error dst is as it was.
func (f *File) LoadInto(ctx context.Context, a berth.Allocator, dst any) error {
	if ctx == nil {
		return errors.New("tensorfile: the context is nil; pass one")
	}
	m, err := f.match(dst)
	if err != nil {
		return err
	}
	if len(m.Missing) > 0 || len(m.Used) == 0 {
		return f.cannotLoad(dst, mismatch(m))
	}
	values := make(map[string]any, len(m.Used))
	var tensorNames []string
	for _, name := range m.Used {
		t, isPlain := m.Types[name]
		if !isPlain {
			tensorNames = append(tensorNames, name)
		} else if values[name], err = f.readAs(ctx, name, t); err != nil {
			return f.cannotLoad(dst, err)
		}
	}
	var tensors map[string]*berth.Tensor
	if len(tensorNames) > 0 { // with no names, Load takes all
		if tensors, err = f.Load(ctx, a, tensorNames...); err != nil {
			return err
		}
	}
	for name, t := range tensors {
		values[name] = t
	}
	if err := walker.Fill(dst, m.Used, func(name string) any { return values[name] }); err != nil {
		return errors.Join(prefixed(err), berth.Free(tensors))
	}
	return nil
}

// Unused returns the names of the file's entries that have no place in dst, and that
// [File.LoadInto] therefore does not read. It changes nothing.
func (f *File) Unused(dst any) ([]string, error) {
	m, err := f.match(dst)
	return m.Unused, err
}

// match lays the names in the file over dst.
func (f *File) match(dst any) (walk.Match, error) {
	if err := f.usable(); err != nil {
		return walk.Match{}, err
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
	if target := reflect.Indirect(reflect.ValueOf(dst)); target.Kind() == reflect.Struct {
		// A struct asks for things by name, and so may take a checkpoint's NumPy arrays.
		arrays, _ := f.Arrays() // a field that wanted one is reported as missing
		for _, e := range arrays {
			names = append(names, e.Name)
		}
	}
	m, err := walker.Match(dst, names)
	if err != nil {
		return m, f.cannotLoad(dst, err)
	}
	return m, nil
}

func (f *File) cannotLoad(dst any, err error) error {
	return fmt.Errorf("tensorfile: cannot load %s into %T: %w", f.file.Path, dst, err)
}

func mismatch(m walk.Match) error {
	what := "none of its tensors has a place"
	if len(m.Used) > 0 {
		what = "it has no tensor for " + format.Some(m.Missing)
	} else if len(m.Missing) > 0 {
		what += ", and it has no tensor for " + format.Some(m.Missing)
	}
	if len(m.Unused) > 0 {
		what += "; it has " + format.Some(m.Unused)
	}
	return errtext.Newf(fs.ErrNotExist, "%s; name fields with the tag `berth:\"name\"`, or mark them `berth:\",optional\"`", what)
}

// readAs returns an entry as a value of type t, which is berth.Array or made of numbers.
func (f *File) readAs(ctx context.Context, name string, t reflect.Type) (any, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	entry, err := f.file.Find(name)
	if err != nil {
		return nil, err
	}
	a := berth.Array{DType: berth.DType(entry.DType), Shape: slices.Clone(entry.Shape)}
	if t != arrayType {
		if err := checkNumbers(t, entry); err != nil {
			return nil, err
		}
	}
	r, err := f.Reader(name)
	if err != nil {
		return nil, err
	}
	if a.Data, err = io.ReadAll(r); err != nil { // to the end, where the checksum is compared
		return nil, err
	}
	if t == arrayType {
		return a, nil
	}
	numbers, err := numbersOfArray(t, a)
	if err != nil {
		return nil, errtext.Newf(berth.ErrDType, "%q does not fit in %v: %w", name, t, err)
	}
	return numbers.Interface(), nil
}

// numberTypes gives the dtype of each kind of Go number. berth runs where an int has 64 bits.
var numberTypes = map[reflect.Kind]dtype.DType{
	reflect.Bool: dtype.Bool, reflect.Int: dtype.Int64, reflect.Uint: dtype.Uint64,
	reflect.Int8: dtype.Int8, reflect.Int16: dtype.Int16, reflect.Int32: dtype.Int32, reflect.Int64: dtype.Int64,
	reflect.Uint8: dtype.Uint8, reflect.Uint16: dtype.Uint16, reflect.Uint32: dtype.Uint32, reflect.Uint64: dtype.Uint64,
	reflect.Float32: dtype.Float32, reflect.Float64: dtype.Float64,
	reflect.Complex64: dtype.Complex64, reflect.Complex128: dtype.Complex128,
}

func isList(t reflect.Type) bool { return t.Kind() == reflect.Slice || t.Kind() == reflect.Array }

// dtypeOfNumbers returns the dtype of a number, or of a slice or array of them.
func dtypeOfNumbers(t reflect.Type) dtype.DType {
	if isList(t) {
		t = t.Elem()
	}
	return numberTypes[t.Kind()]
}

// memoryOf returns the bytes of a slice of numbers, or of an addressable number or array.
func memoryOf(v reflect.Value) []byte {
	if v.Kind() == reflect.Slice {
		return unsafe.Slice((*byte)(v.UnsafePointer()), v.Len()*int(v.Type().Elem().Size()))
	}
	return unsafe.Slice((*byte)(v.Addr().UnsafePointer()), v.Type().Size())
}

func arrayOfNumbers(v reflect.Value) berth.Array {
	addressable := reflect.New(v.Type()).Elem()
	addressable.Set(v)
	a := berth.Array{DType: berth.DType(dtypeOfNumbers(v.Type())), Data: memoryOf(addressable)}
	if isList(v.Type()) {
		a.Shape = []int{v.Len()}
	}
	return a
}

// checkNumbers returns an error unless a value of type t has room for every element of
// entry, and loses nothing of one. Whether an integer fits shows only when it is read.
func checkNumbers(t reflect.Type, entry *stored.Tensor) error {
	to := dtypeOfNumbers(t)
	from := entry.DType
	isComplex := to == dtype.Complex64 || to == dtype.Complex128
	isInteger := !to.IsFloat() && !isComplex
	isWider := to.IsFloat() == from.IsFloat() && to.Size() > from.Size()
	if dtype.CanConvert(to, from) != nil || (to != from && !isInteger && !isWider) {
		return errtext.Newf(berth.ErrDType, "%q holds %v, which %v cannot hold exactly; change the field's type", entry.Name, from, t)
	}
	n := dtype.ConvertedSize(to, from, entry.Bytes())
	if t.Kind() != reflect.Slice && n != int64(t.Size()) {
		return errtext.Newf(berth.ErrShape, "%q has %s, which do not make one %v; use a slice or a tensor",
			entry.Name, text.Count(n/to.Size(), "element"), t)
	}
	return nil
}

// numbersOfArray returns a's elements as a value of type t, which checkNumbers has accepted.
func numbersOfArray(t reflect.Type, a berth.Array) (reflect.Value, error) {
	to := dtypeOfNumbers(t)
	v := reflect.New(t).Elem()
	count := int(dtype.ConvertedSize(to, dtype.DType(a.DType), int64(len(a.Data))) / to.Size())
	if t.Kind() == reflect.Slice && count > 0 {
		v.Set(reflect.MakeSlice(t, count, count))
	}
	return v, dtype.Convert(memoryOf(v), to, a.Data, dtype.DType(a.DType))
}
