package run

// How a wrapper sees the end of an attached job's standard error, which tells whether it ran out
// of memory. A file is read afterwards, and a pipe or a socket is tapped. A terminal is left alone:
// a job that wrote to anything else would lose its colours, its pager and its debugger.

import (
	"io"
	"io/fs"
	"os"
	"sync"

	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/oom"
)

// prepareTap starts the tap of the next attempt, if that needs one and has none. It takes a
// millisecond, so a job does it when it is first in line. Without a shell, there is no tap.
func (r *runner) prepareTap() {
	stderr, err := os.Stderr.Stat()
	if r.tap == nil && err == nil && stderr.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) != 0 {
		r.tap, _ = detach.TapStderr(oom.MaxOutput)
	}
}

// followStderr returns the outputs that the command must be given, and a function that reads the
// end of what it has written to standard error. That function must be called once the command has ended.
func (a *attempt) followStderr() (files child.Files, end func() []byte) {
	if a.hasClaim() {
		a.prepareTap()
	}
	stderr, err := os.Stderr.Stat()
	switch {
	case err == nil && stderr.Mode().IsRegular():
		return files, func() []byte { return endOfStderr(stderr.Size()) }
	case a.tap == nil:
		return files, func() []byte { return nil }
	}
	tap := a.tap
	a.tap = nil
	files.Stderr = tap.Input
	if stdout, err := os.Stdout.Stat(); err == nil && os.SameFile(stdout, stderr) {
		files.Stdout = tap.Input // so that the two keep their order
	}
	return files, sync.OnceValue(tap.Finish)
}

// endOfStderr reads the file that is standard error, from start at the earliest.
func endOfStderr(start int64) []byte {
	file, err := os.Open("/dev/fd/2") // anew, since it is open for writing only
	if err != nil {
		return nil
	}
	defer file.Close()
	now, err := file.Stat()
	if err != nil {
		return nil
	}
	from := max(start, now.Size()-oom.MaxOutput)
	output, _ := io.ReadAll(io.NewSectionReader(file, from, oom.MaxOutput)) // what could be read still tells
	return output
}
