package onnx

// On a GPU the runtime puts all weights in memory from our allocator. On the CPU,
// since 1.23, it does so only for those it repacks, the matrices of MatMul and
// Gemm. The others stay in memory from malloc. So we load lookup tables, the
// bulk of what remains in a transformer, into the pool and lend them to it. The
// rest cannot be lent, since optimisations may rewrite them, and is charged to the
// device as memory that another library holds.

import (
	"bytes"
	"fmt"
	"io"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/onnx/internal/onnxfile"
)

const (
	// minTable keeps small tables with the runtime, which can fold them into constants.
	minTable = 64 << 10

	// tooLarge stands for any size that no machine has. Adding a few does not overflow.
	tooLarge = 1 << 56
)

// sizeOf returns the bytes of a tensor, or 0 if berth lacks the type.
func sizeOf(dt berth.DType, shape []int) int64 {
	if dt == 0 {
		return 0
	}
	n, err := dtype.Bytes(dtype.DType(dt), shape)
	if err != nil {
		return tooLarge
	}
	return min(n, tooLarge)
}

func sizeOfWeight(w onnxfile.Weight) int64 {
	switch t := ort.ElementType(w.Type); t {
	case ort.Uint4, ort.Int4:
		return sizeOf(berth.Uint8, w.Shape) / 2
	default:
		return max(sizeOf(dtypes[t], w.Shape), w.RawBytes)
	}
}

// weightBytes estimates the memory of the model's weights. The file's size stands in for
// those that are not tensors, such as the trees of a random forest.
func (s *source) weightBytes() int64 {
	var inside, external int64
	for _, w := range s.Weights {
		if w.File == "" {
			inside = min(inside+roundUp(sizeOfWeight(w)), tooLarge)
		} else {
			external = min(external+roundUp(sizeOfWeight(w)), tooLarge)
		}
	}
	return max(inside, s.size) + external
}

// loadedSize estimates all that the model will hold between runs.
func (s *source) loadedSize() int64 { return s.weightBytes() + small }

// A table is a weight of ours that the runtime reads.
type table struct {
	*block
	name string
	data *io.SectionReader
}

// openWeight returns a reader of w's n bytes, or nil. What it cannot read is left to the
// runtime, which has its own rules and messages.
func (s *source) openWeight(w onnxfile.Weight, n int64) *io.SectionReader {
	var data io.ReaderAt = s.file
	switch {
	case w.File != "":
		file := s.openExternal(w.File)
		if file == nil {
			return nil
		}
		data = file
	case w.RawBytes != n:
		return nil
	case s.model != nil:
		data = bytes.NewReader(s.model)
	}
	section := io.NewSectionReader(data, w.Offset, n)
	var last [1]byte
	if _, err := section.ReadAt(last[:], n-1); err != nil {
		return nil
	}
	return section
}

// lendTables allocates the model's lookup tables, and describes them for the runtime. They
// stay empty until fillTables. The runtime does not read them while it loads, and until then
// they take no resident memory beside its passing copies.
func (s *session) lendTables(src *source) ([]ort.Weight, error) {
	var lent []ort.Weight
	for _, w := range src.Weights {
		element := ort.ElementType(w.Type)
		n := sizeOf(dtypes[element], w.Shape)
		if !w.IsTable || n < minTable {
			continue
		}
		data := src.openWeight(w, n)
		if data == nil {
			continue
		}
		b, err := newBlock(s.scope.Overdraft(), s.name+": "+w.Name, dtypes[element], w.Shape...)
		if err != nil {
			return nil, fmt.Errorf("weight %q: %w", w.Name, err)
		}
		s.tables = append(s.tables, table{b, w.Name, data})
		lent = append(lent, ort.Weight{Name: w.Name, Tensor: ort.Tensor{Type: element, Shape: w.Shape, Addr: b.addr, Bytes: n}})
	}
	return lent, nil
}

func (s *session) fillTables() error {
	for i := range s.tables {
		t := &s.tables[i]
		n, err := t.tensor.ReadFrom(t.data)
		if err == nil && n < t.size {
			err = io.ErrUnexpectedEOF
		}
		if err != nil {
			return fmt.Errorf("weight %q: %w", t.name, err)
		}
		t.data = nil // which may be the caller's bytes
	}
	return nil
}

func (s *session) bytesInTables() int64 {
	var total int64
	for _, t := range s.tables {
		total += t.size
	}
	return total
}
