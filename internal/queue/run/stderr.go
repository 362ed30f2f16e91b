package run

import (
	"io"
	"os"

	"github.com/berth/berth/internal/queue/oom"
)

// followStderr returns a function that reads the end of what has been written to standard error
// from now on. That is nothing for a terminal or a pipe: berth would have to stand between the
// command and its output, and the command would then behave differently.
func followStderr() (end func() []byte) {
	before, err := os.Stderr.Stat()
	if err != nil || !before.Mode().IsRegular() {
		return func() []byte { return nil }
	}
	return func() []byte {
		file, err := os.Open("/dev/fd/2") // anew, since it is open for writing only
		if err != nil {
			return nil
		}
		defer file.Close()
		now, err := file.Stat()
		if err != nil {
			return nil
		}
		from := max(before.Size(), now.Size()-oom.MaxOutput)
		output, _ := io.ReadAll(io.NewSectionReader(file, from, oom.MaxOutput)) // what could be read still tells
		return output
	}
}
