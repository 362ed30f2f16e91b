package format

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/gguf"
	"github.com/berth/berth/internal/format/npy"
	"github.com/berth/berth/internal/format/pt"
	"github.com/berth/berth/internal/format/safetensors"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

// A format is a row of the table below. A function that it lacks is nil.
type format struct {
	name string

	// extensions are the ends of its files' names, by which they are found in a folder.
	// The first also chooses it for writing.
	extensions []string

	// A file of its own is known by its first bytes, which may be all of a cut file.
	matches func(head []byte) bool
	read    func(r io.ReaderAt, size int64) (*stored.Contents, error)

	// A zip archive is known by its members.
	matchesZip func(members []stored.Member) bool
	readZip    func(members []stored.Member, size int64) (*stored.Contents, error)

	write func(w io.Writer, outputs []stored.Output, metadata map[string]string) error
	widen func(dtype.DType) dtype.DType // the type that write gives a tensor, if not always its own

	hasViews  bool // its tensors may share bytes, as tied weights do
	isPyTorch bool // a copy of it is marked as PyTorch's
}

// formats is the one list of the file formats. To add one, write a package beside the
// others and add its row. The first row that matches a file reads it.
var formats = []*format{
	{
		// It comes first, since the length that it starts with can look like any magic string.
		name: "safetensors", extensions: []string{".safetensors"},
		matches: safetensors.Matches, read: safetensors.Read,
		write: safetensors.Write,
	},
	{
		name: "pt", extensions: []string{".pt", ".pth", ".bin", ".ckpt"},
		matches: pt.IsLegacy, read: pt.ReadLegacy,
		matchesZip: pt.IsArchive, readZip: pt.ReadArchive,
		hasViews: true, isPyTorch: true,
	},
	{
		name: "npz", extensions: []string{".npz"},
		matchesZip: npy.IsArchive, readZip: npy.ReadArchive,
		write: npy.WriteArchive, widen: npy.Widened,
	},
	{
		name: "npy", extensions: []string{".npy"},
		matches: hasMagic(npy.Magic), read: npy.Read,
		write: npy.Write, widen: npy.Widened,
	},
	{
		name: "gguf", extensions: []string{".gguf"},
		matches: hasMagic(gguf.Magic), read: gguf.Read,
	},
}

// hasMagic returns a test for a magic string, which is also true of a file that was
// cut inside it.
func hasMagic(magic string) func(head []byte) bool {
	return func(head []byte) bool {
		isCutInside := len(head) > 1 && strings.HasPrefix(magic, string(head))
		return bytes.HasPrefix(head, []byte(magic)) || isCutInside
	}
}

func isZip(head []byte) bool {
	return hasMagic(stored.ZipMagic)(head) || hasMagic(stored.EmptyZipMagic)(head)
}

// formatOf returns the format of a file that is not a zip archive, or nil.
func formatOf(head []byte) *format {
	for _, f := range formats {
		if f.matches != nil && f.matches(head) {
			return f
		}
	}
	return nil
}

// extensions lists the extensions of the formats for which keep is true.
func extensions(keep func(*format) bool) []string {
	var all []string
	for _, f := range formats {
		if keep(f) {
			all = append(all, f.extensions...)
		}
	}
	return all
}

func anyFormat(*format) bool { return true }

const headSize = 512

func readHead(r io.ReaderAt, size int64) ([]byte, error) {
	head := make([]byte, min(size, headSize))
	n, err := r.ReadAt(head, 0)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return head[:n], err
}

// errJSON reports a file that may be the index of a sharded model.
var errJSON = errors.New("a JSON file, not a shard")

// parse reads the headers of one file.
func parse(r io.ReaderAt, size int64) (*File, error) {
	head, err := readHead(r, size)
	if err != nil {
		return nil, err
	}
	var contents *stored.Contents
	format := formatOf(head)
	switch {
	case format != nil:
		contents, err = format.read(r, size)
	case isZip(head):
		format, contents, err = parseZip(r, size)
	case isJSON(head):
		err = errJSON
	default:
		err = explainForeign(head)
	}
	if err != nil {
		return nil, err
	}
	f := &File{Contents: *contents, Format: format.name, isPyTorch: format.isPyTorch}
	sortContents(&f.Contents)
	if format.hasViews {
		f.Ties = stored.Ties(f.Tensors)
		err = f.checkExpansion(size)
	}
	return f, err
}

func parseZip(r io.ReaderAt, size int64) (*format, *stored.Contents, error) {
	members, err := stored.ReadZip(r, size)
	if err != nil {
		return nil, nil, err
	}
	i := slices.IndexFunc(formats, func(f *format) bool { return f.matchesZip != nil && f.matchesZip(members) })
	if i < 0 {
		return nil, nil, explainForeignZip(members)
	}
	contents, err := formats[i].readZip(members, size)
	if err != nil {
		return nil, nil, err
	}
	contents.Checksummed = stored.Checksummed(members)
	return formats[i], contents, nil
}
