package stored

import (
	"io"

	"github.com/berth/berth/internal/memory/dtype"
)

// A cast makes a tensor out of another, with a new type.
type cast struct {
	source   *Tensor
	overflow dtype.Overflow
}

// Cast changes t, which is not yet cast, so that it is read as another type.
func (t *Tensor) Cast(to dtype.DType, overflow dtype.Overflow) error {
	source := *t
	changed := Tensor{Name: t.Name, Shape: dtype.ConvertedShape(to, t.DType, t.Shape), DType: to, cast: &cast{&source, overflow}}
	if _, err := changed.checkShape(); err != nil {
		return err
	}
	*t = changed
	return nil
}

// Source returns t as it is stored: t itself, unless it is cast.
func (t *Tensor) Source() *Tensor {
	if t.cast != nil {
		return t.cast.source
	}
	return t
}

// CastSize returns how many bytes of t come from n bytes of its Source.
func (t *Tensor) CastSize(n int64) int64 { return dtype.ConvertedSize(t.DType, t.Source().DType, n) }

// CastInto converts whole elements of a cast tensor's Source into its own.
func (t *Tensor) CastInto(dst, src []byte) error {
	return dtype.ConvertWithin(dst, t.DType, src, t.cast.source.DType, t.cast.overflow)
}

// A castReader converts the bytes of a tensor's Source.
type castReader struct {
	t       *Tensor
	from    io.Reader
	left    int64 // bytes of from
	in, out []byte
	ready   []byte // the unread end of out
}

func newCastReader(t *Tensor, from io.Reader) *castReader {
	const batch = 64 << 10 // elements
	source := t.Source()
	n := min(source.Bytes(), batch*source.DType.Size())
	return &castReader{t: t, from: from, left: source.Bytes(), in: make([]byte, n), out: make([]byte, t.CastSize(n))}
}

func (r *castReader) Read(p []byte) (int, error) {
	if len(r.ready) == 0 {
		if r.left == 0 {
			return 0, io.EOF
		}
		n := min(r.left, int64(len(r.in)))
		if _, err := io.ReadFull(r.from, r.in[:n]); err != nil {
			return 0, err
		}
		out := r.out[:r.t.CastSize(n)]
		if err := r.t.CastInto(out, r.in[:n]); err != nil {
			return 0, err
		}
		r.left -= n
		r.ready = out
	}
	n := copy(p, r.ready)
	r.ready = r.ready[n:]
	return n, nil
}
