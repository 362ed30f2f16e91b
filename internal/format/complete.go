package format

import (
	"errors"
	"io"
	"io/fs"

	"github.com/berth/berth/internal/format/stored"
)

// CheckComplete reports whether a file can be a finished checkpoint, from its
// headers alone. The error for an empty or cut file matches [ErrTruncated]. A
// Git LFS pointer, a web page and a failed read give other errors. Any other
// file passes, even one of an unknown format or one that Open would refuse.
func CheckComplete(r io.ReaderAt, size int64) error {
	head, err := readHead(r, size)
	if err != nil {
		return err
	}
	switch format := formatOf(head); {
	case format != nil:
		_, err = format.read(r, size)
	case isZip(head):
		return stored.CheckZip(r, size)
	default:
		err = explainForeign(head)
	}
	_, failedRead := errors.AsType[*fs.PathError](err)
	if failedRead || errors.Is(err, ErrTruncated) || errors.Is(err, errLFSPointer) || errors.Is(err, errWebPage) {
		return err
	}
	return nil
}
