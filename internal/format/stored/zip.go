package stored

import (
	"archive/zip"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
)

// A Member is a file in a zip archive.
type Member struct {
	Name string
	*Record
}

// The first bytes of a zip archive, and of one without members.
const (
	ZipMagic      = "PK\x03\x04"
	EmptyZipMagic = "PK\x05\x06"
)

// Checksummed returns the records of the members that have a checksum.
func Checksummed(members []Member) []*Record {
	var records []*Record
	for _, m := range members {
		if m.HasCRC {
			records = append(records, m.Record)
		}
	}
	return records
}

const (
	// maxDirectory bounds a zip directory: about two million tensors.
	maxDirectory = 128 << 20
	// maxDeflation is the most that the deflate format can expand.
	maxDeflation = 1032
)

// ReadZip lists the files of a zip archive, in the archive's order. It checks that
// each one's own header is where the directory says.
//
// archive/zip parses the directory, but the data is read here: that package
// cannot seek in a member, and refuses one that was saved without a checksum.
func ReadZip(r io.ReaderAt, size int64) ([]Member, error) {
	if err := CheckZip(r, size); err != nil {
		return nil, err
	}
	z, err := zip.NewReader(&limitedReaderAt{r, maxDirectory}, size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return nil, fmt.Errorf("corrupt zip directory: %w", err)
	}
	// torch.save writes zero for every checksum when it is told to compute none.
	hasCRC := slices.ContainsFunc(z.File, func(f *zip.File) bool { return f.CRC32 != 0 })
	members := make([]Member, 0, len(z.File))
	for i, f := range z.File {
		z.File[i] = nil // much larger than what is kept of it
		if strings.HasSuffix(f.Name, "/") {
			continue
		}
		record, err := locate(f, r, size)
		if err != nil {
			return nil, fmt.Errorf("zip member %.100q %w", f.Name, err)
		}
		record.HasCRC = hasCRC
		members = append(members, Member{f.Name, record})
	}
	if err := checkApart(members); err != nil {
		return nil, err
	}
	return members, nil
}

// checkApart refuses members that overlap, which would multiply the file.
func checkApart(members []Member) error {
	var end int64
	for _, m := range slices.SortedFunc(slices.Values(members), func(a, b Member) int { return cmp.Compare(a.Offset, b.Offset) }) {
		if m.Offset < end {
			return fmt.Errorf("corrupt: zip member %.100q overlaps another", m.Name)
		}
		end = m.Offset + m.Packed
	}
	return nil
}

func locate(f *zip.File, r io.ReaderAt, size int64) (*Record, error) {
	offset, err := f.DataOffset()
	deflated := f.Method == zip.Deflate
	switch {
	case err != nil:
		return nil, fmt.Errorf("has a corrupt header: %w", err)
	case f.Flags&1 != 0:
		return nil, errors.New("is encrypted")
	case !deflated && f.Method != zip.Store:
		return nil, fmt.Errorf("uses compression method %d; only stored and deflated ones can be read", f.Method)
	case offset > size || f.CompressedSize64 > uint64(size-offset),
		!deflated && f.UncompressedSize64 != f.CompressedSize64,
		f.UncompressedSize64/maxDeflation > f.CompressedSize64:
		return nil, fmt.Errorf("claims %d bytes, which the file cannot hold", f.UncompressedSize64)
	}
	return &Record{
		File: r, Offset: offset, Size: int64(f.UncompressedSize64),
		Packed: int64(f.CompressedSize64), Deflated: deflated, CRC: f.CRC32,
	}, nil
}

// A limitedReaderAt fails once it has been asked for too many bytes in all.
type limitedReaderAt struct {
	io.ReaderAt
	left int
}

func (r *limitedReaderAt) ReadAt(p []byte, off int64) (int, error) {
	r.left -= len(p)
	if r.left < 0 {
		return 0, fmt.Errorf("it is larger than the limit of %d MiB", maxDirectory>>20)
	}
	return r.ReaderAt.ReadAt(p, off)
}

// CheckZip reports whether a zip archive ends with its end record. The error
// for one that does not matches ErrTruncated.
func CheckZip(r io.ReaderAt, size int64) error {
	const endLen = 22
	for _, n := range []int64{endLen, endLen + 0xffff} { // without a comment, then with the longest
		tail := make([]byte, min(n, size))
		if _, err := r.ReadAt(tail, size-int64(len(tail))); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		i := bytes.LastIndex(tail[:max(0, len(tail)-endLen+4)], []byte(EmptyZipMagic))
		if i < 0 {
			continue
		}
		end := tail[i:]
		if endLen+int(binary.LittleEndian.Uint16(end[20:])) <= len(end) && ownsEnd(r, end, size-int64(len(end))) {
			return nil
		}
	}
	return Truncated("the zip directory at the end of the file is missing")
}

// ownsEnd reports whether the end record at an offset belongs to the whole file.
// A file can be cut just after data that looks like one, or after an archive
// stored inside it; the directory is then not where the record says.
func ownsEnd(r io.ReaderAt, end []byte, at int64) bool {
	length := int64(binary.LittleEndian.Uint32(end[12:]))
	offset := int64(binary.LittleEndian.Uint32(end[16:]))
	if length == math.MaxUint32 || offset == math.MaxUint32 {
		return true // the figures are in the zip64 records
	}
	if length == 0 || offset+length > at {
		return offset+length <= at
	}
	var magic [4]byte
	_, err := r.ReadAt(magic[:], offset)
	return err == nil && string(magic[:]) == "PK\x01\x02"
}
