// Package textfile turns the bytes of a text file into UTF-8. Everything in berth that reads
// text which a person may have saved reads it through here.
package textfile

import (
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// NewReader returns r as UTF-8. A byte-order mark chooses between UTF-8 and UTF-16, and is
// dropped. Without one the bytes pass unchanged.
func NewReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}
