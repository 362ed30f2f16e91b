package npy

import (
	"archive/zip"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

const alignment = 64

// Widened returns the type that d is written as: itself if NumPy has it, else
// one that holds all its values exactly.
func Widened(d dtype.DType) dtype.DType {
	switch {
	case int(d) < len(codes) && codes[d] != "":
		return d
	case d == dtype.Complex32:
		return dtype.Complex64
	case d.IsFloat(), d == dtype.Float4E2M1FNX2:
		return dtype.Float32
	}
	return d
}

// Write writes the one tensor of outputs as a .npy file, which has no metadata.
func Write(w io.Writer, outputs []stored.Output, _ map[string]string) error {
	if len(outputs) != 1 {
		return fmt.Errorf("a .npy file holds one tensor, not %d; choose one, or write .npz", len(outputs))
	}
	return writeArray(w, outputs[0])
}

func writeArray(w io.Writer, o stored.Output) error {
	o = o.As(Widened(o.DType))
	header, err := encodeHeader(o)
	if err != nil {
		return err
	}
	if _, err := w.Write(header); err != nil {
		return err
	}
	return o.CopyTo(w)
}

func encodeHeader(o stored.Output) ([]byte, error) {
	if _, err := o.Bytes(); err != nil {
		return nil, err
	}
	if int(o.DType) >= len(codes) || codes[o.DType] == "" {
		return nil, fmt.Errorf("tensor %q: NumPy has no type for %v; write .safetensors instead", o.Name, o.DType)
	}
	order := "<"
	if o.DType.Size() == 1 {
		order = "|"
	}
	dims := make([]string, len(o.Shape))
	for i, n := range o.Shape {
		dims[i] = strconv.Itoa(n)
	}
	shape := strings.Join(dims, ", ")
	if len(dims) == 1 {
		shape += ","
	}
	b := []byte(Magic + "\x01\x00..") // the version, and room for the length
	b = fmt.Appendf(b, "{'descr': '%s%s', 'fortran_order': False, 'shape': (%s), }", order, codes[o.DType], shape)
	for (len(b)+1)%alignment != 0 {
		b = append(b, ' ')
	}
	b = append(b, '\n')
	binary.LittleEndian.PutUint16(b[8:], uint16(len(b)-10))
	return b, nil
}

// WriteArchive writes tensors as an uncompressed .npz file. Their data is
// aligned in the file, so that it can be mapped.
func WriteArchive(w io.Writer, outputs []stored.Output, _ map[string]string) error {
	for _, o := range outputs {
		if _, err := encodeHeader(o.As(Widened(o.DType))); err != nil {
			return err
		}
		if strings.Contains(o.Name, "\x00") || len(o.Name+".npy") > math.MaxUint16 {
			return fmt.Errorf("tensor %.100q: a zip archive cannot hold that name; write .safetensors instead", o.Name)
		}
	}
	const localHeader, paddingID, epoch = 30, 0xd935, 1<<5 | 1 // zipalign's extra field; 1 January 1980
	z := zip.NewWriter(w)
	var offset int64 // of the next member
	for _, o := range outputs {
		// Setting Modified would add a field that shifts the data.
		h := &zip.FileHeader{Name: o.Name + ".npy", Method: zip.Store, ModifiedDate: epoch}
		offset += int64(localHeader + len(h.Name) + 6)
		pad := -offset & (alignment - 1)
		for _, field := range []uint16{paddingID, uint16(2 + pad), alignment} {
			h.Extra = binary.LittleEndian.AppendUint16(h.Extra, field)
		}
		h.Extra = append(h.Extra, make([]byte, pad)...)
		member, err := z.CreateHeader(h)
		if err != nil {
			return err
		}
		c := stored.Counter{W: member}
		if err := writeArray(&c, o); err != nil {
			return err
		}
		offset += pad + c.N + descriptorSize(c.N)
	}
	return z.Close()
}

// descriptorSize is the length of the record that follows a member of n bytes.
func descriptorSize(n int64) int64 {
	if n >= math.MaxUint32 {
		return 24
	}
	return 16
}
