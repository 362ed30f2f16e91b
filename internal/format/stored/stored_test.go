package stored

import (
	"bytes"
	"compress/flate"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/berth/berth/internal/memory/dtype"
)

// oneByOne is the plain definition of a strided view.
func oneByOne(data []byte, size int, shape, strides []int) (out []byte) {
	if len(shape) == 0 {
		return data[:size:size]
	}
	for i := range shape[0] {
		out = append(out, oneByOne(data[i*strides[0]*size:], size, shape[1:], strides[1:])...)
	}
	return out
}

func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

type counting struct {
	io.ReaderAt
	total, longest int
}

func (c *counting) ReadAt(p []byte, off int64) (int, error) {
	c.total, c.longest = c.total+len(p), max(c.longest, len(p))
	return c.ReaderAt.ReadAt(p, off)
}

func TestRandomViews(t *testing.T) {
	data := noise(3 * window)
	rng := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		x := Tensor{DType: []dtype.DType{dtype.Uint8, dtype.Int16, dtype.Int32, dtype.Int64, dtype.Complex128}[rng.IntN(5)]}
		strides := []int{}
		for range rng.IntN(5) {
			x.Shape = append(x.Shape, 1+rng.IntN(12))
			strides = append(strides, rng.IntN(1<<rng.IntN(19)))
		}
		file := &counting{ReaderAt: bytes.NewReader(data)}
		offset := rng.IntN(100)
		if x.Bind(&Record{File: file, Size: int64(len(data))}, int64(offset), strides) != nil {
			continue
		}
		got, err := io.ReadAll(x.Reader(t.Context()))
		if err != nil || !bytes.Equal(got, oneByOne(data[offset:], int(x.DType.Size()), x.Shape, strides)) || file.longest > window {
			t.Fatalf("%v%v with strides %v: wrong after reads of up to %d bytes (%v)", x.DType, x.Shape, strides, file.longest, err)
		}
	}
}

func TestViewsReadLittle(t *testing.T) {
	const rows, columns = 40, 20_000
	data := noise(rows * columns * 8)
	var packed bytes.Buffer
	w, _ := flate.NewWriter(&packed, flate.NoCompression)
	_, _ = w.Write(data)
	_ = w.Close()
	for _, c := range []struct {
		name           string
		shape, strides []int
		deflated       bool
		most           int
	}{
		{"a column", []int{rows}, []int{columns}, false, rows * 8},
		{"a transposition", []int{columns, rows}, []int{1, columns}, false, len(data)},
		{"a deflated transposition", []int{columns, rows}, []int{1, columns}, true, packed.Len()},
	} {
		file := &counting{ReaderAt: bytes.NewReader(data)}
		if c.deflated {
			file.ReaderAt = bytes.NewReader(packed.Bytes())
		}
		x := Tensor{DType: dtype.Int64, Shape: c.shape}
		if err := x.Bind(&Record{File: file, Size: int64(len(data)), Packed: int64(packed.Len()), Deflated: c.deflated}, 0, c.strides); err != nil {
			t.Fatal(err)
		}
		got, err := io.ReadAll(x.Reader(t.Context()))
		if err != nil || !bytes.Equal(got, oneByOne(data, 8, c.shape, c.strides)) || file.total > c.most {
			t.Errorf("%s: wrong, or read %d bytes where %d would do (%v)", c.name, file.total, c.most, err)
		}
	}
}

func TestBindKeepsAViewInsideItsRecord(t *testing.T) {
	for _, c := range []struct {
		offset         int64
		shape, strides []int
	}{
		{4, []int{4}, nil}, {-4, []int{1}, nil}, {0, []int{2}, []int{4}}, {12, []int{2}, []int{-1}},
		{0, []int{2}, []int{1 << 62}}, {0, []int{5}, []int{1 << 60}}, {0, []int{2}, []int{}}, {0, []int{-1}, nil},
		{0, []int{1 << 40, 1 << 40}, []int{0, 0}}, {1<<63 - 1, []int{1}, nil},
	} {
		x := Tensor{DType: dtype.Float32, Shape: c.shape}
		if x.Bind(&Record{Size: 16}, c.offset, c.strides) == nil {
			t.Errorf("%v fits 16 bytes", c)
		}
	}
}

func TestConversionTakesAnyWriteSize(t *testing.T) {
	data := noise(8 * 40_000)
	want := make([]byte, len(data)/4)
	if err := dtype.Convert(want, dtype.BFloat16, data, dtype.Float64); err != nil {
		t.Fatal(err)
	}
	for _, step := range []int{3, 8, 13, len(data)} {
		o := Output{DType: dtype.Float64, Shape: []int{len(data) / 8}, Write: func(w io.Writer) error {
			_, err := io.CopyBuffer(w, struct{ io.Reader }{bytes.NewReader(data)}, make([]byte, step))
			return err
		}}
		var got bytes.Buffer
		if err := o.As(dtype.BFloat16).CopyTo(&got); err != nil || !bytes.Equal(got.Bytes(), want) {
			t.Errorf("wrong in writes of %d bytes (%v)", step, err)
		}
	}
}

func BenchmarkTranspose(b *testing.B) {
	const n = 4096
	data, dst := noise(4*n*n), make([]byte, 4*n*n)
	x := Tensor{DType: dtype.Float32, Shape: []int{n, n}}
	if err := x.Bind(&Record{File: bytes.NewReader(data), Size: int64(len(data))}, 0, []int{1, n}); err != nil {
		b.Fatal(err)
	}
	b.SetBytes(int64(len(data)))
	for b.Loop() {
		if err := x.Fill(dst, new(Checker)); err != nil {
			b.Fatal(err)
		}
	}
}
