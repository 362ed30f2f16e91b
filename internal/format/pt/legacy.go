package pt

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/berth/berth/internal/format/pickle"
	"github.com/berth/berth/internal/format/stored"
)

// The older format is five pickles: a magic number, a version, facts about the
// machine, the saved value, and the keys of its storages. Then comes each storage
// in the order of those keys, as a 64-bit count of elements and the elements,
// little-endian whichever machine wrote them.

// legacyStarts is the pickle of the magic number in each protocol.
func legacyStarts() [][]byte {
	const number = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
	const frame = "\x95\x0d\x00\x00\x00\x00\x00\x00\x00"
	return [][]byte{
		[]byte("L119547037146038801333356L\n."),
		[]byte("\x80\x02" + number), []byte("\x80\x03" + number),
		[]byte("\x80\x04" + frame + number), []byte("\x80\x05" + frame + number),
	}
}

// IsLegacy reports whether a file that starts with head is in the older format.
// head must be 32 bytes or more, or else the whole file, which may be cut.
func IsLegacy(head []byte) bool {
	for _, start := range legacyStarts() {
		isCutInside := len(head) > 1 && bytes.HasPrefix(start, head)
		if bytes.HasPrefix(head, start) || isCutInside {
			return true
		}
	}
	return false
}

// ReadLegacy parses a checkpoint in the older format.
func ReadLegacy(r io.ReaderAt, size int64) (*stored.Contents, error) {
	var starts [6]int64 // of each pickle, then of the storages
	var surveys [5]*pickle.Survey
	from := func(i int) io.Reader { return io.NewSectionReader(r, starts[i], size-starts[i]) }
	for i := range surveys {
		var err error
		if surveys[i], err = pickle.Scan(from(i)); errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, stored.Truncated("the file ends inside its pickle")
		} else if err != nil {
			return nil, fmt.Errorf("corrupt: %w", err)
		}
		starts[i+1] = starts[i] + surveys[i].Len
	}

	// A storage's size is known from its first use, and its place only later.
	storages := map[string]*stored.Record{}
	sizes := map[string]int64{} // of an element
	b := builder{find: func(s storageID) (*stored.Record, error) {
		if storages[s.key] == nil {
			storages[s.key] = &stored.Record{File: r, Size: s.bytes}
			sizes[s.key] = s.elementSize
		}
		return storages[s.key], nil
	}}
	b.pickle = &stored.Record{File: r, Offset: starts[3], Size: surveys[3].Len}
	c, err := b.read(surveys[3], size)
	if err != nil {
		return nil, err
	}
	v, err := pickle.Decode(from(4), pickle.Options{Survey: surveys[4]})
	keys, ok := v.(*pickle.List)
	if err != nil || !ok || len(keys.Items) != len(storages) {
		return nil, errors.New("corrupt: the list of storages does not match those in use")
	}
	at := starts[5]
	for _, item := range keys.Items {
		key, _ := item.(string)
		record := storages[key]
		if record == nil || record.Offset != 0 {
			return nil, fmt.Errorf("corrupt: storage %.40q is unused or listed twice", key)
		}
		record.Offset = at + 8
		if record.Size > size-record.Offset {
			return nil, stored.Truncated("a storage of %d bytes starts at byte %d of %d", record.Size, record.Offset, size)
		}
		var count [8]byte
		if _, err := r.ReadAt(count[:], at); err != nil {
			return nil, err
		}
		if n := int64(binary.LittleEndian.Uint64(count[:])); n != record.Size/sizes[key] {
			return nil, fmt.Errorf("corrupt: storage %.40q has %d elements, and the pickle says %d", key, n, record.Size/sizes[key])
		}
		at = record.Offset + record.Size
	}
	return c, nil
}
