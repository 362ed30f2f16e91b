package trace

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/berth/berth/internal/text/size"
	"github.com/berth/berth/internal/text/textfile"
)

// A text trace has one event a line, "a ID BYTES" or "f ID". Blank lines, and
// whatever follows a #, are ignored.

const maxLine = 64 << 10

func readText(r io.Reader) (*Trace, error) {
	b := newBuilder()
	lines := bufio.NewScanner(textfile.NewReader(r))
	lines.Buffer(nil, maxLine)
	lines.Split(scanLines)
	number := 0
	for lines.Scan() {
		number++
		// Files joined with cat may each start with a byte order mark.
		line := bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff"))
		if err := b.line(line); err != nil {
			if lines.Err() != nil {
				break // the line is only the stump that a failed read left
			}
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
	}
	switch err := lines.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return nil, fmt.Errorf("line %d is longer than %s; this is neither a text trace nor a PyTorch snapshot",
			number+1, size.Format(maxLine))
	case err != nil:
		return nil, readError(err)
	case len(b.trace.Events) == 0:
		return nil, errors.New("the trace has no events; want lines of 'a ID BYTES' and 'f ID'")
	}
	return &b.trace, nil
}

// scanLines ends a line at LF, CRLF or CR.
func scanLines(data []byte, atEOF bool) (int, []byte, error) {
	i := bytes.IndexAny(data, "\r\n")
	switch {
	case i < 0 && atEOF && len(data) > 0:
		return len(data), data, nil
	case i < 0:
		return 0, nil, nil
	case string(data[i:]) == "\r" && !atEOF: // an LF may follow
		return 0, nil, nil
	case bytes.HasPrefix(data[i:], []byte("\r\n")):
		return i + 2, data[:i], nil
	}
	return i + 1, data[:i], nil
}

func (b *builder) line(line []byte) error {
	line, _, _ = bytes.Cut(line, []byte("#"))
	f := bytes.Fields(line)
	if len(f) == 0 {
		return nil
	}
	isAlloc := len(f) == 3 && string(f[0]) == "a"
	if !isAlloc && (len(f) != 2 || string(f[0]) != "f") {
		if bytes.IndexByte(line, 0) >= 0 {
			return errors.New("this is binary data, not a text trace or a PyTorch snapshot; for a model file, try 'berth load'")
		}
		return fmt.Errorf("want 'a ID BYTES' or 'f ID', found %.40q", bytes.TrimSpace(line))
	}
	id, err := strconv.ParseUint(string(f[1]), 10, 64)
	if err != nil {
		return fmt.Errorf("want a whole number as the ID, found %.40q", f[1])
	}
	if !isAlloc {
		return b.free(id)
	}
	n, err := strconv.ParseInt(string(f[2]), 10, 64)
	if err != nil {
		return fmt.Errorf("want a whole number of bytes up to %d, found %.40q", int64(MaxRequest), f[2])
	}
	return b.alloc(id, n)
}
