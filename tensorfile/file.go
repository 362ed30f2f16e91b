// Package tensorfile loads tensors from .safetensors, GGUF, .npy, .npz and PyTorch
// files onto any device, and saves them as .safetensors, .npy or .npz.
//
// The content of a file decides its format, not its name. Nothing in a file is
// executed: in a PyTorch checkpoint, objects of unknown classes stay inert, and
// the tensors in and around them are still found. Nested names are joined with
// dots, and a lone array is named "". However a tensor is stored, it comes out
// dense, row-major and little-endian.
package tensorfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/system/diskfile"
)

// The kinds of failure, for [errors.Is].
var (
	ErrTruncated = stored.ErrTruncated // the file ends before its data does
	ErrChecksum  = stored.ErrChecksum  // data differs from the checksum stored with it
	ErrChanged   = diskfile.ErrChanged // the file was written to in place after Open
	ErrOverflow  = dtype.ErrOverflow   // a value is too large for [Options.DType]
)

// An Entry describes a tensor in a file, as it is loaded.
type Entry struct {
	Name  string // its path, joined with dots; "" for a lone array
	DType berth.DType
	Shape []int // empty for a scalar
	Bytes berth.Size

	// TiedTo is the name of an earlier entry that is the same tensor, as tied
	// weights are, or "". The entry that it names is not itself tied. Tied
	// entries that are loaded in one call share their memory.
	TiedTo string

	// Quantized is the type of a quantised tensor in a GGUF file, such as "Q4_K", or "".
	// Such a tensor loads as the raw bytes of its blocks: DType is Uint8, and Shape has a
	// row of bytes for each row of values. QuantizedShape is the shape of those values.
	Quantized      string
	QuantizedShape []int
}

// An Unsupported is a value in a file that no [berth.Tensor] can represent.
type Unsupported struct {
	Name string
	What string // for people, such as "a sparse tensor"
}

// A File is an open tensor file, or all the shards of a model. Only [Open] makes
// one. It is safe for concurrent use.
type File struct {
	file   *format.File
	closed atomic.Bool
}

// Open reads the headers of a tensor file, and none of its data. The path may also
// be the index of a sharded model, a folder that holds one model, a diffusers pipeline
// or a torch.distributed checkpoint, or the id of a model in the Hugging Face cache,
// as in "org/name" or "org/name@revision". Open never downloads.
//
// The error for a cut file matches [ErrTruncated], and for a missing file or
// shard [fs.ErrNotExist].
func Open(path string) (*File, error) { return OpenWith(path, Options{}) }

// Options change the types that a file's tensors have, in its entries and however they
// are read. The zero value keeps each as it is stored.
type Options struct {
	// DType, if not zero, is the floating type that every floating tensor is converted
	// to as it is read, rounding as PyTorch does. Other tensors are left alone. A float4
	// tensor is unpacked, which doubles its last dimension.
	DType berth.DType

	// Overflow says what becomes of a value that is too large for DType.
	Overflow Overflow

	// StoredDType is the type of the arrays that NumPy has saved without one, as it does
	// JAX's bfloat16 and float8. Without it they are [File.Unsupported].
	StoredDType berth.DType
}

// An Overflow is a way to handle a value that is too large for its new type.
type Overflow uint8

// The ways.
const (
	RefuseOverflow   = Overflow(dtype.Refuse)   // fail with ErrOverflow, naming the tensors
	SaturateOverflow = Overflow(dtype.Saturate) // use the largest finite value, with its sign
	AllowOverflow    = Overflow(dtype.Allow)    // use infinity or NaN, as PyTorch does
)

// OpenWith is [Open] with options.
func OpenWith(path string, o Options) (*File, error) {
	file, err := format.OpenWith(path, format.Options{
		DType:       dtype.DType(o.DType),
		Overflow:    dtype.Overflow(o.Overflow),
		StoredDType: dtype.DType(o.StoredDType),
	})
	if err != nil {
		return nil, prefixed(err)
	}
	return &File{file: file}, nil
}

func prefixed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("tensorfile: %w", err)
}

// Format returns "safetensors", "gguf", "npy", "npz", "pt", or "dcp" for a
// torch.distributed checkpoint. A sharded model has the format of its shards.
func (f *File) Format() string { return f.file.Format }

// Entries returns the tensors that can be loaded, sorted by name. The caller may
// change the result.
func (f *File) Entries() []Entry { return f.describe(f.file.Tensors) }

// Size returns the bytes of all the Entries, with tied ones counted once.
func (f *File) Size() berth.Size { return berth.Size(f.file.Total().Bytes) }

// Arrays returns the NumPy arrays inside a PyTorch checkpoint, sorted by name. They are
// not among the Entries, and are read only when they are asked for by name.
func (f *File) Arrays() ([]Entry, error) {
	if err := f.usable(); err != nil {
		return nil, err
	}
	arrays, err := f.file.Arrays()
	if err != nil {
		return nil, prefixed(err)
	}
	return f.describe(arrays.Tensors), nil
}

func (f *File) describe(tensors []*stored.Tensor) []Entry {
	entries := make([]Entry, len(tensors))
	for i, t := range tensors {
		e := Entry{Name: t.Name, DType: berth.DType(t.DType), Shape: slices.Clone(t.Shape), Bytes: berth.Size(t.Bytes())}
		if first := f.file.Ties[t]; first != nil {
			e.TiedTo = first.Name
		}
		if t.Quantized != nil {
			e.Quantized = t.Quantized.Type
			e.QuantizedShape = slices.Clone(t.Quantized.Shape)
		}
		entries[i] = e
	}
	return entries
}

// Unsupported returns what the file holds beside its Entries that is meant as a
// tensor but cannot be loaded as one, sorted by name: sparse and quantised
// tensors, for example, or an array of strings in a .npz file.
func (f *File) Unsupported() []Unsupported {
	var out []Unsupported
	for _, u := range f.file.Unsupported {
		out = append(out, Unsupported(u))
	}
	return out
}

// Metadata returns a copy of the pairs in a .safetensors or GGUF header, or in those
// of all shards. A GGUF value that is not a string is given as JSON. It is nil if there
// are none, as in the other formats.
func (f *File) Metadata() map[string]string { return maps.Clone(f.file.Metadata) }

// Reader returns the bytes of one tensor, as [berth.Tensor.ReadFrom] takes them.
// It works until f is closed. It holds the whole tensor in memory only if the
// file has the elements in another order. If they do not match their checksum, it
// gives [ErrChecksum] in place of the last of them.
//
// The error for an unknown name matches [fs.ErrNotExist], and for one of
// [File.Unsupported] it matches [errors.ErrUnsupported].
func (f *File) Reader(name string) (io.Reader, error) {
	if err := f.usable(); err != nil {
		return nil, err
	}
	t, err := f.file.Find(name)
	if err == nil {
		err = f.file.Prepare(context.Background())
	}
	if err != nil {
		return nil, prefixed(err)
	}
	return &reader{t.Reader(context.Background()), f.file, t}, nil
}

// A reader names its tensor in errors.
type reader struct {
	from   io.Reader
	file   *format.File
	tensor *stored.Tensor
}

func (r *reader) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = prefixed(r.file.Blame(r.tensor, err))
	}
	return n, err
}

// Verify reads everything in the file that has a checksum, and returns how many
// checksums matched. A mismatch gives [ErrChecksum]. Only .npz files and PyTorch's
// zip format have any. Loading checks those of the tensors that it reads.
func (f *File) Verify(ctx context.Context) (int, error) {
	if ctx == nil {
		return 0, errNoContext
	}
	if err := f.usable(); err != nil {
		return 0, err
	}
	n, err := f.file.Verify(ctx)
	return n, prefixed(err)
}

// Close closes the file. Tensors that were loaded or mapped from it stay valid.
// Reading from it afterwards, or closing it again, gives [fs.ErrClosed].
func (f *File) Close() error {
	if f.usable() != nil || f.closed.Swap(true) {
		return f.usable()
	}
	return prefixed(f.file.Close())
}

func (f *File) usable() error {
	if f == nil || f.file == nil {
		return fmt.Errorf("tensorfile: the File was not made by Open: %w", fs.ErrInvalid)
	}
	if f.closed.Load() {
		return fmt.Errorf("tensorfile: %s: %w", f.file.Path, fs.ErrClosed)
	}
	return nil
}
