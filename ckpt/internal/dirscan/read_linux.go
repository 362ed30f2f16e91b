package dirscan

import (
	"bytes"
	"encoding/binary"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// The offsets in a struct linux_dirent64; see getdents64(2).
const (
	lengthAt = 16
	typeAt   = 18
	nameAt   = 19
)

var buffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

// Next returns the next batch of entries, without "." and "..", and none at the
// end. It reuses the memory of spare, which may be nil, but never that of a name.
func (d *Dir) Next(spare []Entry) ([]Entry, error) {
	buf := buffers.Get().(*[32 << 10]byte)
	defer buffers.Put(buf)
	for {
		var n int
		err := retry(func() (err error) {
			n, err = unix.Getdents(d.fd, buf[:])
			return err
		})
		if err != nil {
			return nil, &fs.PathError{Op: "read", Path: d.path, Err: err}
		}
		if batch := d.parse(buf[:n], spare[:0]); len(batch) > 0 || n == 0 {
			return batch, nil
		}
	}
}

// parse appends the kernel's records to batch. Their names share one allocation.
func (d *Dir) parse(records []byte, batch []Entry) []Entry {
	length := func(record []byte) int { return int(binary.NativeEndian.Uint16(record[lengthAt:])) }
	count := 0
	for rest := records; len(rest) > 0; rest = rest[length(rest):] {
		count++
	}
	batch = slices.Grow(batch, count)
	var names strings.Builder
	names.Grow(len(records) - count*nameAt)
	for rest := records; len(rest) > 0; rest = rest[length(rest):] {
		name := rest[nameAt:length(rest)]
		name = name[:bytes.IndexByte(name, 0)+1]
		if string(name) == ".\x00" || string(name) == "..\x00" {
			continue
		}
		start := names.Len()
		names.Write(name)
		e := Entry{name: names.String()[start:]}
		switch rest[typeAt] {
		case unix.DT_REG:
			e.Type = File
		case unix.DT_DIR:
			e.Type = Folder
		case unix.DT_LNK:
			e.Type = Link
		case unix.DT_UNKNOWN: // this file system does not record types
			e.Type = File // so that the caller's Stat reports a failure
			if info, err := os.Lstat(d.path + "/" + e.Name()); err == nil {
				e.Type = TypeOf(info.Mode())
			}
		}
		batch = append(batch, e)
	}
	return batch
}
