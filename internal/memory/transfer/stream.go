package transfer

import (
	"errors"
	"io"
)

// A Filler is a source that writes to a span in its own way. It is an [io.Reader] only
// so that it can be given to a tensor's ReadFrom, which holds the tensor in place
// meanwhile; [Span.ReadFrom] calls it instead of reading from it.
type Filler func(Span) error

func (Filler) Read([]byte) (int, error) { return 0, errors.ErrUnsupported }

// ReadFrom fills the span from r, reading each piece while the last is copied to the
// device. It reads no more than the span holds; less is [io.ErrUnexpectedEOF].
func (s Span) ReadFrom(r io.Reader) (done int64, err error) {
	if fill, ok := r.(Filler); ok {
		return s.Len, fill(s)
	}
	if b, ok := s.Bytes(); ok || s.Len == 0 {
		return readFull(r, b)
	}
	l := s.Port.lane(s.Len)
	defer func() { err = errors.Join(err, l.close()) }()
	for i := 0; done < s.Len; i ^= 1 {
		if err := l.wait(i); err != nil {
			return done, err
		}
		n, err := readFull(r, l.buffers[i][:min(chunk, s.Len-done)])
		if err == nil {
			err = l.startWrite(i, s.at(done), n)
		}
		done += n
		if err != nil {
			return done, err
		}
	}
	return done, nil
}

// WriteTo writes the span to w, fetching each piece while the last is written.
func (s Span) WriteTo(w io.Writer) (done int64, err error) {
	if s.Len == 0 {
		return 0, nil
	}
	if b, ok := s.Bytes(); ok {
		return writeFull(w, b)
	}
	l := s.Port.lane(s.Len)
	defer func() { err = errors.Join(err, l.close()) }()
	var started int64
	ahead := int64(chunk)
	if l.staged {
		ahead *= 2
	}
	for i := 0; done < s.Len; i ^= 1 {
		for ; started < min(s.Len, done+ahead); started += chunk {
			if err := l.startRead(int(started/chunk%2), s.at(started), min(chunk, s.Len-started)); err != nil {
				return done, err
			}
		}
		if err := l.wait(i); err != nil {
			return done, err
		}
		n, err := writeFull(w, l.buffers[i][:min(chunk, s.Len-done)])
		done += n
		if err != nil {
			return done, err
		}
	}
	return done, nil
}

func readFull(r io.Reader, b []byte) (int64, error) {
	n, err := io.ReadFull(r, b)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return int64(n), err
}

func writeFull(w io.Writer, b []byte) (int64, error) {
	n, err := w.Write(b)
	if err == nil && n < len(b) {
		err = io.ErrShortWrite
	}
	return int64(n), err
}
