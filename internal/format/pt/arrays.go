package pt

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/berth/berth/internal/format/npy"
	"github.com/berth/berth/internal/format/pickle"
	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
)

// A NumPy array has no storage: its elements are a string inside the pickle. Protocol
// 5 writes a call to _frombuffer. The others write a call to _reconstruct and then its
// state. Protocols 1 and 2 have no bytes, so they write text with one character for
// each byte, inside a call to _codecs.encode.
//
// A checkpoint may hold millions of small arrays, which the search for tensors drops as
// it goes. So arrays are found by a second reading, and only for a caller that asks.

// array returns the value of a call that makes an array, or nil for any other call.
func (b *builder) array(fn pickle.Global, args []any) any {
	if fn.Name != "_reconstruct" && fn.Name != "_frombuffer" && fn.Name != "_mareconstruct" {
		return nil
	}
	b.sawArray = true
	if !b.wantArrays {
		return nil
	}
	l := &leaf{isArray: true, what: "a malformed NumPy array"}
	switch {
	case fn.Name == "_mareconstruct":
		l.what = "a masked NumPy array"
	case fn.Name == "_reconstruct":
		l.setState = func(state any) { b.fromState(l, state) }
	case len(args) >= 4:
		b.fromBuffer(l, args)
	}
	return l
}

// fromState takes ([version,] shape, dtype, is Fortran, data).
func (b *builder) fromState(l *leaf, state any) {
	tuple, ok := state.(*pickle.Tuple)
	if !ok || len(tuple.Items) < 4 {
		return
	}
	fields := tuple.Items[len(tuple.Items)-4:]
	shape := Integers(fields[0])
	var strides []int
	if fields[2] == true || fields[2] == int64(1) {
		strides = stored.FortranStrides(shape)
	}
	b.bindArray(l, fields[1], shape, strides, fields[3])
}

// fromBuffer takes (data, dtype, shape, order[, axes]). With axes, the array is that
// transposition of one in C order.
func (b *builder) fromBuffer(l *leaf, args []any) {
	shape := Integers(args[2])
	var strides []int
	switch {
	case args[3] == "F":
		strides = stored.FortranStrides(shape)
	case args[3] == "K" && len(args) > 4 && args[4] != nil:
		axes := Integers(args[4])
		if len(axes) != len(shape) {
			return
		}
		storedShape := slices.Clone(shape)
		storedStrides := stored.CStrides(shape)
		for i, axis := range axes {
			if axis < 0 || axis >= len(shape) {
				return
			}
			shape[i] = storedShape[axis]
			strides = append(strides, storedStrides[axis])
		}
	}
	b.bindArray(l, args[1], shape, strides, args[0])
}

// bindArray gives l its tensor, or says what it is instead.
func (b *builder) bindArray(l *leaf, elementType any, shape, strides []int, data any) {
	t := &stored.Tensor{Shape: shape}
	if err := setElementType(t, elementType); err != nil {
		l.what = err.Error()
		return
	}
	size, err := dtype.Bytes(t.DType, shape)
	if shape == nil || err != nil {
		return
	}
	record, offset := b.arrayData(data, size)
	if record != nil && t.Bind(record, offset, strides) == nil {
		l.tensor = t
	}
}

// setElementType returns an error that says what the array is, if it is not of numbers.
func setElementType(t *stored.Tensor, elementType any) error {
	d, ok := elementType.(*numpyType)
	if !ok {
		return errors.New("an array of a type that is not one of NumPy's numbers")
	}
	if d.extension != "" {
		var err error
		if t.DType, err = dtype.Parse(d.extension); err != nil {
			return fmt.Errorf("an array of type %.40q", d.extension)
		}
		return nil
	}
	order := "<"
	if d.bigEndian {
		order = ">"
	}
	if what := npy.SetType(t, order+d.code); what != "" {
		return errors.New(what)
	}
	return nil
}

// arrayData returns where size bytes of a pickled string lie, or nil if it is too short.
func (b *builder) arrayData(data any, size int64) (*stored.Record, int64) {
	decoded := func(available int64, open func() io.Reader) (*stored.Record, int64) {
		if available < size {
			return nil, 0
		}
		return &stored.Record{File: b.pickle.File, Offset: b.pickle.Offset, Size: size, Decode: open}, 0
	}
	switch data := data.(type) {
	case pickle.Bytes:
		return decoded(int64(len(data)), func() io.Reader { return strings.NewReader(string(data)) })
	case string: // from Python 2
		return decoded(int64(len(data)), func() io.Reader { return strings.NewReader(data) })
	case encodedText:
		return decoded(int64(len(data)), func() io.Reader { return latin1Reader{strings.NewReader(string(data))} })
	case encodedBlob:
		return decoded(data.Len, func() io.Reader { return latin1Reader{bufio.NewReaderSize(b.openBlob(pickle.Blob(data)), 64<<10)} })
	case pickle.Blob:
		if data.Len == size {
			return b.pickle, data.Offset
		}
	}
	return nil, 0
}

func (b *builder) openBlob(blob pickle.Blob) io.Reader {
	t := stored.Tensor{DType: dtype.Uint8, Shape: []int{int(blob.Len)}}
	if t.Bind(b.pickle, blob.Offset, nil) != nil {
		return strings.NewReader("") // the reader of the array reports that it ends early
	}
	return t.Stream(new(stored.Checker)) // the pickle is a header, and is checked as one
}

// The values of _codecs.encode for text that is too long to decode at once.
type (
	encodedText string
	encodedBlob pickle.Blob
)

// encoded returns the value of a call to _codecs.encode, or nil.
func encoded(arg any) any {
	switch text := arg.(type) {
	case pickle.Blob:
		return encodedBlob(text)
	case string:
		if len(text) > maxKey {
			return encodedText(text)
		}
		var b []byte
		for _, r := range text {
			b = append(b, byte(r))
		}
		return pickle.Bytes(b)
	}
	return nil
}

// A latin1Reader gives one byte for each character of a text.
type latin1Reader struct{ text io.RuneReader }

func (l latin1Reader) Read(p []byte) (int, error) {
	for i := range p {
		r, _, err := l.text.ReadRune()
		if err != nil {
			return i, err
		}
		if r > 0xff {
			return i, errors.New("corrupt: the text that holds its bytes is not Latin-1")
		}
		p[i] = byte(r)
	}
	return len(p), nil
}
