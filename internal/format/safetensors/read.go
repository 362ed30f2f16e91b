// Package safetensors reads and writes .safetensors files, and reads the index
// of a sharded model.
//
// A file is a 64-bit length, a JSON object of that length that maps names to
// types, shapes and byte ranges, and the data. The ranges cover the data exactly.
package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

const (
	maxHeader       = 100_000_000 // the reference library's limit
	maxMetadataKeys = 100_000
	metadataKey     = "__metadata__"
)

// codes holds the format's name for each element type that it has.
var codes = [...]string{
	dtype.Bool: "BOOL", dtype.Uint8: "U8", dtype.Uint16: "U16", dtype.Uint32: "U32", dtype.Uint64: "U64",
	dtype.Int8: "I8", dtype.Int16: "I16", dtype.Int32: "I32", dtype.Int64: "I64",
	dtype.Float16: "F16", dtype.BFloat16: "BF16", dtype.Float32: "F32", dtype.Float64: "F64", dtype.Complex64: "C64",
	dtype.Float8E4M3FN: "F8_E4M3", dtype.Float8E4M3FNUZ: "F8_E4M3FNUZ",
	dtype.Float8E5M2: "F8_E5M2", dtype.Float8E5M2FNUZ: "F8_E5M2FNUZ", dtype.Float8E8M0FNU: "F8_E8M0",
	dtype.Float4E2M1FNX2: "F4", // its last dimension counts values, where PyTorch counts pairs
}

// An entry is what the header says of one tensor.
type entry struct {
	DType   string  `json:"dtype"`
	Shape   []int   `json:"shape"`
	Offsets []int64 `json:"data_offsets"`
}

type extent struct{ from, to int64 }

// Matches reports whether a file that starts with head is in this format, which has
// no magic string. head may be the whole of a file that was cut.
func Matches(head []byte) bool {
	if len(head) < 8 {
		return false
	}
	length := binary.LittleEndian.Uint64(head)
	if len(head) == 8 {
		return length >= 2 && length < 1<<24
	}
	return length < 1<<32 && bytes.HasPrefix(bytes.TrimLeft(head[8:], " \t\r\n"), []byte("{"))
}

// Read parses the header of a .safetensors file.
func Read(r io.ReaderAt, size int64) (*stored.Contents, error) {
	var b [8]byte
	if size < int64(len(b)) {
		return nil, stored.Truncated("the file ends inside its header")
	}
	if _, err := r.ReadAt(b[:], 0); err != nil {
		return nil, err
	}
	n := binary.LittleEndian.Uint64(b[:])
	if n > maxHeader {
		return nil, fmt.Errorf("the safetensors header claims %d bytes, and the limit is %d", n, maxHeader)
	}
	start := 8 + int64(n)
	if start > size {
		return nil, stored.Truncated("the header claims %d bytes, and the file has %d", n, size)
	}
	h := header{data: &stored.Record{File: r, Offset: start, Size: size - start}}
	s := newStream(io.NewSectionReader(r, 8, int64(n)))
	if err := cmp.Or(s.object(func(name string) error { return h.add(s, name) }), s.end()); err != nil {
		return nil, fmt.Errorf("malformed safetensors header: %w", err)
	}
	if err := h.checkCover(); err != nil {
		return nil, err
	}
	return &h.Contents, nil
}

type header struct {
	stored.Contents
	data    *stored.Record
	extents []extent
}

func (h *header) add(s *stream, name string) error {
	if name == metadataKey {
		return h.addMetadata(s)
	}
	var e entry
	err := s.value(&e, maxEntry)
	if err == nil {
		err = h.addTensor(name, e)
	}
	if err != nil {
		return fmt.Errorf("tensor %.100q: %w", name, err)
	}
	return nil
}

func (h *header) addMetadata(s *stream) error {
	h.Metadata = map[string]string{}
	return s.object(func(key string) error {
		var value string
		if err := s.value(&value, maxValue); err != nil {
			return fmt.Errorf("metadata %.100q: %w", key, err)
		}
		h.Metadata[key] = value
		if len(h.Metadata) > maxMetadataKeys {
			return fmt.Errorf("it has more than %d metadata keys", maxMetadataKeys)
		}
		return nil
	})
}

func (h *header) addTensor(name string, e entry) error {
	if e.DType == "" || e.Shape == nil || len(e.Offsets) != 2 || e.Offsets[0] < 0 || e.Offsets[1] < e.Offsets[0] {
		return errors.New("it needs a dtype, a shape and two rising data_offsets")
	}
	from, to := e.Offsets[0], e.Offsets[1]
	h.extents = append(h.extents, extent{from, to})
	i := slices.Index(codes[:], e.DType)
	t := &stored.Tensor{Name: name, Shape: e.Shape, DType: dtype.DType(i)}
	if last := len(t.Shape) - 1; t.DType == dtype.Float4E2M1FNX2 {
		if last < 0 || t.Shape[last]%2 != 0 {
			i = -1
		} else {
			t.Shape[last] /= 2
		}
	}
	if i < 0 {
		what := fmt.Sprintf("a tensor of type %.20q, which PyTorch cannot hold", e.DType)
		h.Unsupported = append(h.Unsupported, stored.Unsupported{Name: name, What: what})
		return nil
	}
	n, err := dtype.Bytes(t.DType, t.Shape)
	switch {
	case err != nil:
		return err
	case n != to-from:
		return fmt.Errorf("its type and shape need %d bytes, but its offsets span %d", n, to-from)
	case to > h.data.Size:
		return nil // checkCover reports the cut, with the whole size
	}
	h.Tensors = append(h.Tensors, t)
	return t.Bind(h.data, from, nil)
}

func (h *header) checkCover() error {
	slices.SortFunc(h.extents, func(a, b extent) int { return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(a.to, b.to)) })
	var end int64
	for _, e := range h.extents {
		if e.from != end {
			return fmt.Errorf("malformed safetensors header: tensors overlap or leave a gap at offset %d", min(end, e.from))
		}
		end = e.to
	}
	switch {
	case end > h.data.Size:
		return stored.Truncated("the header promises %d bytes of data, and %d follow it", end, h.data.Size)
	case end < h.data.Size:
		return fmt.Errorf("corrupt: %d bytes follow the last tensor, as after a download that was resumed wrongly", h.data.Size-end)
	}
	return nil
}
