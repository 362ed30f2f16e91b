package errtext

import (
	"errors"
	"io"
	"io/fs"
	"testing"
)

func TestMatchesSentinelAndCause(t *testing.T) {
	err := Newf(fs.ErrNotExist, "job %s: %w", "a1", io.EOF)
	if err.Error() != "job a1: EOF" || !errors.Is(err, fs.ErrNotExist) || !errors.Is(err, io.EOF) {
		t.Errorf("got %q, which should match both", err)
	}
}
