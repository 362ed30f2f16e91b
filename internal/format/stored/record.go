package stored

import (
	"compress/flate"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"sync/atomic"
)

// A Record is a run of bytes in a file: a member of a zip archive, or the data
// that follows a header.
type Record struct {
	File   io.ReaderAt
	Offset int64 // in File
	Size   int64 // once inflated or decoded
	Packed int64 // bytes in File, of a zip member

	// Decode, if not nil, returns the bytes, which File holds in some other form.
	Decode func() io.Reader

	Deflated bool
	HasCRC   bool
	CRC      uint32 // of the inflated bytes

	verified atomic.Bool // the bytes have matched CRC
}

// verifyBuffer fits the processor's cache and makes system calls rare.
const verifyBuffer = 256 << 10

// seekable reports whether File holds the bytes as they are.
func (r *Record) seekable() bool { return !r.Deflated && r.Decode == nil }

// Open returns the record's bytes as a stream. A deflated record's checksum is
// checked with its last byte, since that costs little beside inflating.
func (r *Record) Open() io.Reader {
	switch {
	case r.Decode != nil:
		return &checkedReader{record: r, from: r.Decode()}
	case r.Deflated:
		z := newInflater(io.NewSectionReader(r.File, r.Offset, r.Packed))
		return &checkedReader{record: r, from: z, inflater: z}
	}
	return io.NewSectionReader(r.File, r.Offset, r.Size)
}

// Peek is Open for a caller that reads only the start, and only during fn.
func (r *Record) Peek(fn func(io.Reader) error) error {
	from := r.Open()
	if c, ok := from.(*checkedReader); ok {
		defer c.release()
	}
	return fn(from)
}

// Verify reads the whole record and compares it with its checksum, if it has one.
func (r *Record) Verify(ctx context.Context) error {
	if !r.HasCRC {
		return nil
	}
	if r.seekable() {
		sum, err := r.extendSum(ctx, 0, 0, r.Size)
		if err != nil {
			return err
		}
		return r.compare(sum)
	}
	from := r.Open()
	for left := r.Size; left > 0; left -= verifyBuffer {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if _, err := io.CopyN(io.Discard, from, min(left, verifyBuffer)); err != nil {
			return err
		}
	}
	return nil
}

// VerifyOnce is Verify, unless the record has matched its checksum before.
func (r *Record) VerifyOnce(ctx context.Context) error {
	if r.verified.Load() {
		return nil
	}
	return r.Verify(ctx)
}

// VerifyOnceIn is VerifyOnce for a record that has a checksum and is neither deflated
// nor decoded, with the bytes taken from a mapping of its file.
func (r *Record) VerifyOnceIn(file []byte) error {
	if r.verified.Load() {
		return nil
	}
	return r.compare(crc32.ChecksumIEEE(file[r.Offset : r.Offset+r.Size]))
}

// Explain takes an error from parsing r. It returns ErrChecksum instead if r is
// damaged, since what a parser makes of damage misleads.
func (r *Record) Explain(err error) error {
	if errors.Is(r.Verify(context.Background()), ErrChecksum) {
		return ErrChecksum
	}
	return err
}

// ReadAt fills p from an offset of a record that is neither deflated nor decoded.
func (r *Record) ReadAt(p []byte, offset int64) error {
	n, err := r.File.ReadAt(p, r.Offset+offset)
	switch {
	case !errors.Is(err, io.EOF):
		return err
	case n < len(p):
		return Truncated("the file has shrunk since it was opened")
	}
	return nil
}

// A checkedReader yields exactly a record's size, or an error.
type checkedReader struct {
	record *Record
	from   io.Reader
	pos    int64
	sum    uint32

	inflater *inflater // from, if it is one and has not been released
}

// release ends the reading.
func (c *checkedReader) release() {
	if c.inflater != nil {
		c.inflater.release()
	}
	c.from, c.inflater, c.pos = nil, nil, c.record.Size
}

func (c *checkedReader) Read(p []byte) (int, error) {
	left := c.record.Size - c.pos
	if left == 0 {
		return 0, io.EOF
	}
	n, err := c.from.Read(p[:min(left, int64(len(p)))])
	c.sum = crc32.Update(c.sum, crc32.IEEETable, p[:n])
	c.pos += int64(n)
	if c.pos == c.record.Size {
		c.release()
		if c.record.HasCRC && c.record.compare(c.sum) != nil {
			return 0, ErrChecksum // with n, io.ReadFull would drop the error
		}
		return n, nil
	}
	if _, ok := errors.AsType[flate.CorruptInputError](err); ok {
		return n, fmt.Errorf("corrupt: %w", err)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return n, Truncated("the data ends after %d of %d bytes", c.pos, c.record.Size)
	}
	return n, err
}

// maxRewinds bounds how often one tensor makes a deflated record start over.
// Only overlapping strides go backwards at all.
const maxRewinds = 64

// A cursor reads parts of a record, cheaply if they come in rising order. It takes
// the CRC of what it reads for as long as each read follows on the last.
type cursor struct {
	record *Record
	summed piece

	stream  io.Reader // for a record that is not seekable, at pos
	pos     int64
	rewinds int
}

func (c *cursor) readAt(p []byte, offset int64) error {
	if !c.record.seekable() {
		return c.readStream(p, offset)
	}
	if err := c.record.ReadAt(p, offset); err != nil {
		return err
	}
	if c.summed.size == 0 {
		c.summed.offset = offset
	}
	if c.record.HasCRC && offset == c.summed.offset+c.summed.size {
		c.summed.sum = crc32.Update(c.summed.sum, crc32.IEEETable, p)
		c.summed.size += int64(len(p))
	}
	return nil
}

func (c *cursor) readStream(p []byte, offset int64) error {
	if c.stream == nil || offset < c.pos {
		c.rewinds++
		if c.rewinds > maxRewinds {
			return errors.New("its strides overlap and its data is compressed; store the archive uncompressed")
		}
		c.stream = c.record.Open()
		c.pos = 0
	}
	if _, err := io.CopyN(io.Discard, c.stream, offset-c.pos); err != nil {
		return err
	}
	c.pos = offset + int64(len(p))
	_, err := io.ReadFull(c.stream, p)
	return err
}

// report tells a Checker what the cursor has read, after the last read.
func (c *cursor) report(to *Checker) error {
	if !c.record.HasCRC {
		return nil
	}
	return to.add(c.record, c.summed)
}
