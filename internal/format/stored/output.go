package stored

import (
	"fmt"
	"io"

	"github.com/berth/berth/internal/memory/dtype"
)

// An Output is a tensor on its way into a file.
type Output struct {
	Name  string
	Shape []int
	DType dtype.DType
	Write func(io.Writer) error // writes the elements in C order, little-endian
}

// As returns o with its elements widened to another type while they are written.
func (o Output) As(to dtype.DType) Output {
	if to == o.DType {
		return o
	}
	write := func(w io.Writer) error { return o.copyTo(&converter{w: w, to: to, from: o.DType}) }
	return Output{o.Name, dtype.ConvertedShape(to, o.DType, o.Shape), to, write}
}

// Bytes returns the size of o's elements.
func (o Output) Bytes() (int64, error) {
	n, err := dtype.Bytes(o.DType, o.Shape)
	if err == nil && len(o.Shape) > MaxRank {
		err = fmt.Errorf("it has %d dimensions, and the limit is %d", len(o.Shape), MaxRank)
	}
	if err != nil {
		return 0, fmt.Errorf("tensor %q: %w", o.Name, err)
	}
	return n, nil
}

// CopyTo writes o's elements and checks that there were as many as its shape says.
func (o Output) CopyTo(w io.Writer) error {
	if _, err := o.Bytes(); err != nil {
		return err
	}
	if err := o.copyTo(w); err != nil {
		return fmt.Errorf("tensor %q: %w", o.Name, err)
	}
	return nil
}

func (o Output) copyTo(w io.Writer) error {
	want, err := dtype.Bytes(o.DType, o.Shape)
	c := Counter{W: w}
	if err == nil {
		err = o.Write(&c)
	}
	if err == nil && c.N != want {
		err = fmt.Errorf("it has %d bytes, but its type and shape need %d", c.N, want)
	}
	return err
}

// A Counter passes writes on to W and adds their length to N.
type Counter struct {
	W io.Writer
	N int64
}

func (c *Counter) Write(p []byte) (int, error) {
	n, err := c.W.Write(p)
	c.N += int64(n)
	return n, err
}

// A converter changes the type of the elements written through it.
type converter struct {
	w        io.Writer
	to, from dtype.DType
	partial  []byte // the start of an element that a write ended in
	out      []byte
}

func (c *converter) Write(p []byte) (int, error) {
	const batch = 32 << 10 // elements
	total := len(p)
	size := int(c.from.Size())
	for len(p) > 0 {
		in := p[:min(len(p)/size, batch)*size]
		if len(c.partial) == 0 && len(in) > 0 {
			p = p[len(in):]
		} else {
			n := min(size-len(c.partial), len(p))
			c.partial = append(c.partial, p[:n]...)
			p = p[n:]
			if len(c.partial) < size {
				break
			}
			in, c.partial = c.partial, c.partial[:0]
		}
		n := int(dtype.ConvertedSize(c.to, c.from, int64(len(in))))
		if len(c.out) < n {
			c.out = make([]byte, n)
		}
		if err := dtype.Convert(c.out[:n], c.to, in, c.from); err != nil {
			return 0, err
		}
		if _, err := c.w.Write(c.out[:n]); err != nil {
			return 0, err
		}
	}
	return total, nil
}
