package stored

import (
	"cmp"
	"context"
	"errors"
	"hash/crc32"
	"maps"
	"slices"
	"sync"
)

// A checksum covers a whole record, but a record is read in pieces, on several
// goroutines and in any order. So the CRC of each piece is taken as it passes, while
// it is still in the processor's cache, and the CRCs are joined at the end. What no
// tensor needed, such as an array's header or the rest of a shared storage, is read
// then, and only once in the life of a Record.

// ErrChecksum is matched by the error for bytes that differ from their checksum.
var ErrChecksum = errors.New("corrupt: the data does not match its checksum")

// A Checker checks the records that one reading touches. The zero value is ready,
// and is safe for concurrent use.
type Checker struct {
	mu     sync.Mutex
	pieces map[*Record][]piece
}

// A piece is a run of a record's bytes, with their CRC.
type piece struct {
	offset, size int64
	sum          uint32
}

// Add notes that data was read at an offset of r. If that is all of r, it is checked at once.
func (c *Checker) Add(r *Record, offset int64, data []byte) error {
	if !r.HasCRC {
		return nil
	}
	return c.add(r, piece{offset, int64(len(data)), crc32.ChecksumIEEE(data)})
}

func (c *Checker) add(r *Record, p piece) error {
	if p.size == r.Size {
		return r.compare(p.sum)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pieces == nil {
		c.pieces = map[*Record][]piece{}
	}
	c.pieces[r] = append(c.pieces[r], p)
	return nil
}

// Finish checks every record that was read in part or in pieces, once the reading is
// over. With an error it returns the record that gave it.
func (c *Checker) Finish(ctx context.Context) (*Record, error) {
	byOffset := func(a, b *Record) int { return cmp.Compare(a.Offset, b.Offset) }
	for _, r := range slices.SortedFunc(maps.Keys(c.pieces), byOffset) {
		if err := r.checkPieces(ctx, c.pieces[r]); err != nil {
			return r, err
		}
	}
	return nil, nil
}

func (r *Record) checkPieces(ctx context.Context, pieces []piece) error {
	if !r.seekable() {
		return r.VerifyOnce(ctx)
	}
	slices.SortFunc(pieces, func(a, b piece) int { return cmp.Or(cmp.Compare(a.offset, b.offset), cmp.Compare(b.size, a.size)) })
	var sum uint32 // of the bytes before end
	var end int64
	for _, p := range append(pieces, piece{offset: r.Size}) {
		if p.offset < end {
			continue // it overlaps the last, so what is new in it counts as a gap
		}
		if p.offset > end {
			if r.verified.Load() {
				return nil
			}
			var err error
			if sum, err = r.extendSum(ctx, sum, end, p.offset); err != nil {
				return err
			}
		}
		sum = joinSums(sum, p.sum, p.size)
		end = p.offset + p.size
	}
	return r.compare(sum)
}

// extendSum reads bytes from..to of a seekable record, and adds them to a CRC.
func (r *Record) extendSum(ctx context.Context, sum uint32, from, to int64) (uint32, error) {
	buf := make([]byte, min(to-from, verifyBuffer))
	for ; from < to; from += verifyBuffer {
		if ctx.Err() != nil {
			return 0, context.Cause(ctx)
		}
		part := buf[:min(to-from, verifyBuffer)]
		if err := r.ReadAt(part, from); err != nil {
			return 0, err
		}
		sum = crc32.Update(sum, crc32.IEEETable, part)
	}
	return sum, nil
}

// compare checks the CRC of all of r's bytes.
func (r *Record) compare(sum uint32) error {
	if sum != r.CRC {
		return ErrChecksum
	}
	r.verified.Store(true)
	return nil
}

// joinSums returns the CRC of two runs of bytes, one after the other, from the CRC of
// each and the size of the second.
//
// A CRC is the remainder of a polynomial whose coefficients are the bits. Appending n
// bytes multiplies the first run's polynomial by x^(8n), and adds the second's.
func joinSums(first, second uint32, size int64) uint32 {
	power := uint32(1) << (31 - 8) // x^8; the top bit stands for x^0
	for ; size > 0 && first != 0; size >>= 1 {
		if size&1 != 0 {
			first = multiply(first, power)
		}
		power = multiply(power, power)
	}
	return first ^ second
}

// multiply multiplies two polynomials modulo the CRC's own.
func multiply(a, b uint32) uint32 {
	var product uint32
	for ; a != 0; a <<= 1 {
		product ^= b * (a >> 31)
		b = b>>1 ^ crc32.IEEE*(b&1) // times x
	}
	return product
}
