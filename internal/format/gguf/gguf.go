// Package gguf reads GGUF files, versions 2 and 3, which llama.cpp uses.
//
// A file is a magic string, a version, the counts of tensors and of keys, the keys
// with their typed values, a description of each tensor, padding, and the data. A
// description lists the fastest dimension first. A quantised tensor is given as the
// raw bytes of its blocks, a row of bytes for each row of values.
package gguf

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"math/bits"
	"slices"
	"strconv"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

// Magic starts every GGUF file.
const Magic = "GGUF"

const (
	maxHeader  = 128 << 20 // the largest vocabularies take some 20 MiB
	maxKeys    = 100_000
	maxTensors = 1_000_000
	maxName    = 65_535 // of a key or a tensor, by the format's own limit for keys
)

// Read parses the header of a GGUF file. The values of the metadata become text: a
// string as it is, and anything else as JSON.
func Read(r io.ReaderAt, size int64) (*stored.Contents, error) {
	d := &decoder{from: bufio.NewReaderSize(io.NewSectionReader(r, 0, size), 32<<10), size: size, order: binary.LittleEndian}
	if err := d.readVersion(); err != nil {
		return nil, err
	}
	tensors := d.number(8)
	keys := d.number(8)
	if d.err == nil && (tensors > maxTensors || keys > maxKeys) {
		return nil, fmt.Errorf("it claims %d tensors and %d keys, and the limits are %d and %d", tensors, keys, maxTensors, maxKeys)
	}
	c := &stored.Contents{Metadata: d.metadata(int(keys))}
	var descriptions []description
	for i := 0; i < int(tensors) && d.err == nil; i++ {
		descriptions = append(descriptions, d.description())
	}
	if d.err != nil {
		return nil, d.err
	}
	alignment, err := strconv.ParseInt(cmp.Or(c.Metadata["general.alignment"], "32"), 10, 32)
	if err != nil || alignment <= 0 {
		return nil, fmt.Errorf("corrupt: its alignment is %.20q", c.Metadata["general.alignment"])
	}
	start := (d.pos + alignment - 1) / alignment * alignment
	data := &stored.Record{File: r, Offset: start, Size: max(0, size-start)}
	if err := addTensors(c, descriptions, data, d.order == binary.BigEndian); err != nil {
		return nil, err
	}
	c.Split = splitOf(c.Metadata)
	return c, nil
}

func (d *decoder) readVersion() error {
	d.number(len(Magic))
	version := uint32(d.number(4))
	if version&0xffff == 0 {
		d.order = binary.BigEndian
		version = bits.ReverseBytes32(version)
	}
	switch {
	case d.err != nil:
		return d.err
	case version == 1:
		return errors.New("GGUF version 1, which llama.cpp no longer reads either; download a newer conversion of the model")
	case version != 2 && version != 3:
		return fmt.Errorf("GGUF version %d is unknown to this reader, which reads versions 2 and 3", version)
	}
	return nil
}

func splitOf(metadata map[string]string) stored.Split {
	count := func(key string) int {
		n, _ := strconv.Atoi(metadata[key]) // zero if it is absent
		return n
	}
	if count("split.count") < 2 {
		return stored.Split{}
	}
	s := stored.Split{Index: count("split.no"), Files: count("split.count"), Tensors: count("split.tensors.count")}
	delete(metadata, "split.no") // the one key that is not true of the whole model
	return s
}

// A description is what the header says of one tensor.
type description struct {
	name   string
	shape  []int // row-major
	code   uint32
	offset int64 // in the data
}

func (d *decoder) description() description {
	t := description{name: d.text(maxName)}
	rank := d.number(4)
	if rank > stored.MaxRank {
		d.fail(fmt.Errorf("tensor %.100q has %d dimensions, and the limit is %d", t.name, rank, stored.MaxRank))
		return t
	}
	t.shape = make([]int, rank)
	for i := range slices.Backward(t.shape) {
		t.shape[i] = int(min(d.number(8), math.MaxInt))
	}
	t.code = uint32(d.number(4))
	t.offset = int64(min(d.number(8), math.MaxInt64))
	return t
}

func addTensors(c *stored.Contents, descriptions []description, data *stored.Record, bigEndian bool) error {
	slices.SortStableFunc(descriptions, func(a, b description) int { return cmp.Compare(a.offset, b.offset) })
	var end int64
	for _, d := range descriptions {
		t, what, err := d.tensor(bigEndian)
		if err != nil {
			return fmt.Errorf("corrupt: tensor %.100q: %w", d.name, err)
		}
		if t == nil {
			c.Unsupported = append(c.Unsupported, stored.Unsupported{Name: d.name, What: what})
			continue
		}
		if t.Bytes() > 0 {
			if d.offset > data.Size || t.Bytes() > data.Size-d.offset {
				return stored.Truncated("tensor %.100q needs %d bytes from offset %d, and the file has %d bytes of data",
					d.name, t.Bytes(), d.offset, data.Size)
			}
			if d.offset < end {
				return fmt.Errorf("corrupt: tensor %.100q overlaps another", d.name)
			}
			end = d.offset + t.Bytes()
		}
		if err := t.Bind(data, d.offset, nil); err != nil {
			return fmt.Errorf("tensor %.100q: %w", d.name, err)
		}
		c.Tensors = append(c.Tensors, t)
	}
	return nil
}

// tensor returns a tensor of a sound shape that is not yet bound, or else says what
// the description stands for.
func (d description) tensor(bigEndian bool) (t *stored.Tensor, what string, err error) {
	t = &stored.Tensor{Name: d.name, Shape: d.shape}
	block, isQuantized := blockTypes[d.code]
	switch {
	case isQuantized && bigEndian:
		return nil, "a big-endian tensor of type " + block.name, nil
	case isQuantized:
		last := len(d.shape) - 1
		if last < 0 || d.shape[last]%block.values != 0 {
			return nil, "", fmt.Errorf("shape %v is not made of %s's blocks of %d", d.shape, block.name, block.values)
		}
		if _, err := dtype.Bytes(dtype.Uint16, d.shape); err != nil { // no block takes two bytes a value
			return nil, "", err
		}
		t.Quantized = &stored.Quantized{Type: block.name, Shape: d.shape}
		t.DType = dtype.Uint8
		t.Shape = slices.Clone(d.shape)
		t.Shape[last] = d.shape[last] / block.values * block.bytes
	case plainTypes[d.code] == 0:
		return nil, fmt.Sprintf("a tensor of GGUF type %d, which is newer than this reader", d.code), nil
	default:
		t.DType = plainTypes[d.code]
		if bigEndian {
			t.Fix = stored.BigEndian
		}
	}
	_, err = dtype.Bytes(t.DType, t.Shape)
	return t, "", err
}
