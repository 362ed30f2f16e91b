package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"unicode/utf8"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

// Write writes tensors as a .safetensors file. Wider types go first, so that
// every tensor is aligned in the file and can be mapped.
func Write(w io.Writer, outputs []stored.Output, metadata map[string]string) error {
	slices.SortStableFunc(outputs, func(a, b stored.Output) int { return cmp.Compare(b.DType.Size(), a.DType.Size()) })
	for key, value := range metadata {
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return fmt.Errorf("metadata %.100q is not valid UTF-8; encode binary data, with base64 for example", key)
		}
	}
	// The header is encoded twice, to measure it without holding it.
	measured := stored.Counter{W: io.Discard}
	if err := writeHeader(&measured, outputs, metadata); err != nil {
		return err
	}
	padding := -(8 + measured.N) & 63
	if measured.N+padding > maxHeader {
		return fmt.Errorf("the header would take %d bytes, and the limit is %d; write several files", measured.N+padding, maxHeader)
	}
	if err := binary.Write(w, binary.LittleEndian, measured.N+padding); err != nil {
		return err
	}
	if err := writeHeader(w, outputs, metadata); err != nil {
		return err
	}
	if _, err := w.Write(bytes.Repeat([]byte(" "), int(padding))); err != nil {
		return err
	}
	for _, o := range outputs {
		if err := o.CopyTo(w); err != nil {
			return err
		}
	}
	return nil
}

func writeHeader(w io.Writer, outputs []stored.Output, metadata map[string]string) error {
	b := []byte("{")
	separator := ""
	add := func(key string, value any) {
		k, _ := json.Marshal(key) // strings and integers always encode
		v, _ := json.Marshal(value)
		b = fmt.Appendf(b, "%s%s:%s", separator, k, v)
		separator = ","
	}
	if len(metadata) > 0 {
		add(metadataKey, metadata)
	}
	if len(metadata) > maxMetadataKeys || len(b) > maxValue {
		return fmt.Errorf("the metadata passes the limit of %d keys or %d MiB", maxMetadataKeys, maxValue>>20)
	}
	var offset int64
	for _, o := range outputs {
		if _, err := w.Write(b); err != nil {
			return err
		}
		e, err := describe(o, offset)
		if err != nil {
			return err
		}
		b, offset = b[:0], e.Offsets[1]
		add(o.Name, e)
		if len(b) > maxEntry {
			return fmt.Errorf("tensor %.100q: the name is too long", o.Name)
		}
	}
	_, err := w.Write(append(b, '}'))
	return err
}

func describe(o stored.Output, offset int64) (entry, error) {
	n, err := o.Bytes()
	packed := o.DType == dtype.Float4E2M1FNX2
	switch {
	case err != nil:
		return entry{}, err
	case o.Name == metadataKey:
		return entry{}, fmt.Errorf("safetensors reserves the name %q; write .npz instead", o.Name)
	case int(o.DType) >= len(codes) || codes[o.DType] == "":
		return entry{}, fmt.Errorf("tensor %q: safetensors has no type for %v; write .npz instead", o.Name, o.DType)
	case packed && len(o.Shape) == 0:
		return entry{}, fmt.Errorf("tensor %q: safetensors cannot hold a scalar of %v; give it shape [1]", o.Name, o.DType)
	}
	e := entry{DType: codes[o.DType], Shape: append([]int{}, o.Shape...), Offsets: []int64{offset, offset + n}}
	if packed {
		e.Shape[len(e.Shape)-1] *= 2
	}
	return e, nil
}
