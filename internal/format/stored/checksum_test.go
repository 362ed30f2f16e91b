package stored

import (
	"bytes"
	"errors"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/berth/berth/internal/memory/dtype"
)

func TestPiecesInAnyOrder(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		data := noise(1 + rng.IntN(5000))
		r := &Record{File: bytes.NewReader(data), Size: int64(len(data)), HasCRC: true, CRC: crc32.ChecksumIEEE(data)}
		damaged := rng.IntN(2) == 0
		if damaged {
			data[rng.IntN(len(data))] ^= 4
		}
		var c Checker
		var err error
		for range 1 + rng.IntN(6) { // with gaps and overlaps
			from := rng.IntN(len(data))
			err = errors.Join(err, c.Add(r, int64(from), data[from:from+1+rng.IntN(len(data)-from)]))
		}
		_, finishErr := c.Finish(t.Context())
		if errors.Is(errors.Join(err, finishErr), ErrChecksum) != damaged {
			t.Fatalf("damaged is %v, and the pieces %v give %v, %v", damaged, c.pieces[r], err, finishErr)
		}
	}
}

func TestViewsReadTheRestOfTheirRecordOnce(t *testing.T) {
	data := noise(1 << 20)
	file := &counting{ReaderAt: bytes.NewReader(data)}
	r := &Record{File: file, Size: int64(len(data)), HasCRC: true, CRC: crc32.ChecksumIEEE(data)}
	for i := range 100 {
		x := Tensor{DType: dtype.Uint8, Shape: []int{10}}
		if err := x.Bind(r, int64(1000*i), nil); err != nil {
			t.Fatal(err)
		}
		if _, err := io.ReadAll(x.Reader(t.Context())); err != nil {
			t.Fatal(err)
		}
	}
	if file.total != len(data)+990 {
		t.Errorf("read %d bytes of %d", file.total, len(data))
	}
}

// cut splits a box in two across a random dimension, and those again.
func cut(rng *rand.Rand, p Part) []Part {
	i := rng.IntN(len(p.Shape))
	if p.Shape[i] < 2 || rng.IntN(4) == 0 {
		return []Part{p}
	}
	low, high := Part{Corner: p.Corner, Shape: slices.Clone(p.Shape)}, Part{Corner: slices.Clone(p.Corner), Shape: slices.Clone(p.Shape)}
	low.Shape[i] = 1 + rng.IntN(p.Shape[i]-1)
	high.Corner[i] += low.Shape[i]
	high.Shape[i] -= low.Shape[i]
	return append(cut(rng, low), cut(rng, high)...)
}

func TestRandomAssemblies(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		x := Tensor{DType: dtype.Int16}
		for range 1 + rng.IntN(3) {
			x.Shape = append(x.Shape, 1+rng.IntN(9))
		}
		want, strides := noise(int(x.Bytes())), CStrides(x.Shape)
		parts := cut(rng, Part{Corner: make([]int, len(x.Shape)), Shape: x.Shape})
		for i, p := range parts {
			data := oneByOne(want[x.offsetOf(p, strides):], 2, p.Shape, strides)
			view := &Tensor{DType: x.DType, Shape: p.Shape}
			err := view.Bind(&Record{File: bytes.NewReader(data), Size: int64(len(data))}, 0, nil)
			parts[i].Open = func() (*Tensor, error) { return view, err }
		}
		if len(parts) > 1 {
			moved := slices.Clone(parts)
			moved[len(moved)-1].Corner = parts[0].Corner // the volumes still add up
			if err := x.Assemble(moved); !errors.Is(err, ErrNotTiled) {
				t.Fatalf("an overlap and a gap give %v", err)
			}
		}
		rng.Shuffle(len(parts), func(i, j int) { parts[i], parts[j] = parts[j], parts[i] })
		if err := x.Assemble(parts); err != nil {
			t.Fatal(err)
		}
		if got, err := io.ReadAll(x.Reader(t.Context())); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("shape %v in %d parts is wrong (%v)", x.Shape, len(parts), err)
		}
	}
}
