// Package npy reads and writes NumPy's .npy and .npz files.
//
// A .npy file is a magic string, a version, a length, a Python literal of that
// length that describes one array, and the elements. A .npz file is a zip
// archive of them.
package npy

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

// Magic starts every .npy file.
const Magic = "\x93NUMPY"

// maxHeader is a hundred times what numpy.load accepts by default.
const maxHeader = 1 << 20

// maxExplained bounds what is read of an array to learn whether its header is damaged.
const maxExplained = 64 << 20

// codes holds NumPy's name for each element type that it has.
var codes = [...]string{
	dtype.Bool: "b1", dtype.Uint8: "u1", dtype.Uint16: "u2", dtype.Uint32: "u4", dtype.Uint64: "u8",
	dtype.Int8: "i1", dtype.Int16: "i2", dtype.Int32: "i4", dtype.Int64: "i8",
	dtype.Float16: "f2", dtype.Float32: "f4", dtype.Float64: "f8", dtype.Complex64: "c8", dtype.Complex128: "c16",
}

// notNumbers is the error for a sound array that no tensor can represent.
type notNumbers string

func (e notNumbers) Error() string {
	return "it holds " + string(e) + ", which a tensor cannot represent"
}

func (notNumbers) Is(target error) bool { return target == errors.ErrUnsupported }

// Read parses a .npy file. Its one tensor is named "".
func Read(r io.ReaderAt, size int64) (*stored.Contents, error) {
	room := maxHeader
	t, err := readArray(&stored.Record{File: r, Size: size}, &room)
	if err != nil {
		return nil, err
	}
	return &stored.Contents{Tensors: []*stored.Tensor{t}}, nil
}

// IsArchive reports whether the members of a zip archive are those of a .npz file.
func IsArchive(members []stored.Member) bool {
	return len(members) == 0 || slices.ContainsFunc(members, isArray)
}

// isArray reports whether a member of a zip archive is named as a .npz file's are.
// macOS adds members with the attributes of the others.
func isArray(m stored.Member) bool {
	return strings.HasSuffix(m.Name, ".npy") && (!strings.HasPrefix(m.Name, "__MACOSX/") || !strings.Contains(m.Name, "/._"))
}

// ReadArchive parses the members of a .npz file.
func ReadArchive(members []stored.Member, _ int64) (*stored.Contents, error) {
	c := new(stored.Contents)
	room := 16*maxHeader + 1024*len(members) // long headers deflate to almost nothing
	for _, m := range members {
		name := strings.TrimSuffix(m.Name, ".npy")
		t, err := readArray(m.Record, &room)
		if err != nil && m.Size <= maxExplained {
			err = m.Explain(err) // damage can also look like an unknown type
		}
		var what notNumbers
		switch {
		case errors.Is(err, errNoMagic) && !isArray(m): // as in NumPy, another name may hold an array too
		case errors.As(err, &what):
			c.Unsupported = append(c.Unsupported, stored.Unsupported{Name: name, What: string(what)})
		case err != nil:
			return nil, fmt.Errorf("array %.100q: %w", name, err)
		default:
			t.Name = name
			c.Tensors = append(c.Tensors, t)
		}
	}
	return c, nil
}

// readArray takes the length of the header from room.
func readArray(record *stored.Record, room *int) (*stored.Tensor, error) {
	var text string
	var start int64
	err := record.Peek(func(r io.Reader) (err error) {
		text, start, err = readHeader(r)
		return err
	})
	if err != nil {
		return nil, err
	}
	*room -= len(text)
	if *room < 0 {
		return nil, errors.New("the headers up to it are too large")
	}
	h, err := parseHeader(text)
	if err != nil {
		return nil, fmt.Errorf("malformed .npy header: %w", err)
	}
	t := &stored.Tensor{Shape: h.shape}
	descr, ok := h.descr.(string)
	if !ok {
		return nil, notNumbers("an array of structured records")
	}
	if what := SetType(t, descr); what != "" {
		return nil, notNumbers(what)
	}
	n, err := dtype.Bytes(t.DType, t.Shape)
	if err != nil {
		return nil, err
	}
	if n > record.Size-start {
		return nil, stored.Truncated("the header promises %d bytes of data, and %d follow it", n, record.Size-start)
	}
	var strides []int
	if h.fortran {
		strides = stored.FortranStrides(h.shape)
	}
	return t, t.Bind(record, start, strides)
}

var errNoMagic = errors.New("not a .npy file")

// readHeader returns the literal, and the offset of the data.
func readHeader(r io.Reader) (string, int64, error) {
	var b [12]byte // the shortest literal is longer than the two bytes that version 1 does not use
	got, err := io.ReadFull(r, b[:])
	got = min(got, len(Magic))
	if string(b[:got]) != Magic[:got] || errors.Is(err, io.EOF) {
		return "", 0, errNoMagic
	}
	if err != nil {
		return "", 0, cutHeader(err)
	}
	start := 12
	n := int(binary.LittleEndian.Uint32(b[8:]))
	switch version := b[6]; version {
	case 1:
		start, n = 10, n&0xffff
	case 2, 3:
	default:
		return "", 0, fmt.Errorf(".npy version %d is newer than this reader", version)
	}
	if n > maxHeader {
		return "", 0, fmt.Errorf("the .npy header claims %d bytes, and the limit is %d", n, maxHeader)
	}
	text := make([]byte, n)
	if _, err := io.ReadFull(r, text[copy(text, b[start:]):]); err != nil {
		return "", 0, cutHeader(err)
	}
	return string(text), int64(start + n), nil
}

func cutHeader(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return stored.Truncated("the file ends inside its header")
	}
	return err
}

// SetType gives t the element type that NumPy describes with a string such as "<f4".
// If that is not a type of numbers, it returns what the array is instead.
func SetType(t *stored.Tensor, descr string) (what string) {
	code := strings.TrimLeft(descr, "<>|=")
	switch code {
	case "?":
		code = "b1"
	case "V1", "f1": // NumPy saves the types of ml_dtypes, which JAX uses, without their names
		code, t.Untyped = "u1", true
	case "V2":
		code, t.Untyped = "u2", true
	}
	if i := slices.Index(codes[:], code); i > 0 && code != "" {
		t.DType = dtype.DType(i)
		if descr[0] == '>' && t.DType.Size() > 1 {
			t.Fix = stored.BigEndian
		}
		return ""
	}
	what = "an unknown type"
	switch code[:min(1, len(code))] {
	case "O":
		return "an array of pickled Python objects"
	case "S", "U", "a":
		what = "strings"
	case "M", "m":
		what = "dates or durations"
	case "V":
		what = "records or untyped bytes"
	case "f", "c":
		what = "floats of a width that PyTorch lacks"
	}
	return fmt.Sprintf("an array of %s (%.20q)", what, descr)
}
