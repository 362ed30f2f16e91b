//go:build !linux

package dirscan

import (
	"errors"
	"io"
	"os"
)

// Next returns the next batch of entries, without "." and "..", and none at the
// end. It reuses the memory of spare, which may be nil, but never that of a name.
func (d *Dir) Next(spare []Entry) ([]Entry, error) {
	if d.file == nil {
		d.file = os.NewFile(uintptr(d.fd), d.path)
	}
	entries, err := d.file.ReadDir(512)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	batch := spare[:0]
	for _, e := range entries {
		batch = append(batch, Entry{e.Name() + "\x00", TypeOf(e.Type())})
	}
	return batch, nil
}
