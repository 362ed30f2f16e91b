// Package settings reads the administrator's file, which applies to every user of the
// machine. docs/admin.md describes its keys.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/textfile"
)

// EnvFile names another file than [DefaultFile].
const EnvFile = "BERTH_CONFIG"

// DefaultFile is where the file is looked for. It need not exist.
const DefaultFile = "/etc/berth.toml"

const maxFile = 64 << 10

// Settings are the file's values. Zero means that the key is absent.
type Settings struct {
	Ledger      string  // the ledger's directory
	Headroom    float64 // the fraction of each GPU that no job may claim
	GPUsPerUser int
	JobsPerGPU  int
	DefaultTime time.Duration // the limit of a job that declares none
	MaxTime     time.Duration // the longest limit
	MaxWait     time.Duration // after which a waiting job goes before all others
	Enforce     string        // the default of --enforce: "watch", "driver" or "off"
}

// Path returns the file that [Load] reads.
func Path() string { return cmp.Or(os.Getenv(EnvFile), DefaultFile) }

// Load reads the file. A mistake in it is an error that names the line.
func Load() (Settings, error) {
	path := Path()
	data, err := readFile(path)
	if errors.Is(err, fs.ErrNotExist) && path == DefaultFile {
		return Settings{}, nil
	}
	if err != nil {
		return Settings{}, fmt.Errorf("cannot read berth's settings: %w; make it a file that every user can read, or set %s to one",
			err, EnvFile)
	}
	s, err := parse(data)
	if err != nil {
		return Settings{}, fmt.Errorf("%s, %w", path, err)
	}
	return s, nil
}

func readFile(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a FIFO must not hang every command
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(textfile.NewReader(f), maxFile+1))
	if len(data) > maxFile {
		return nil, fmt.Errorf("%s is larger than %d KiB", path, maxFile>>10)
	}
	return data, err
}

// TimeLimit returns the limit of a job that asked for the given one, or for none with 0.
// The result is 0 if it has none.
func (s Settings) TimeLimit(asked time.Duration) (time.Duration, error) {
	if s.MaxTime > 0 && asked > s.MaxTime {
		return 0, fmt.Errorf("a time of %s is more than this machine allows (max_time in %s); ask for %s or less",
			text.Duration(asked), Path(), text.Duration(s.MaxTime))
	}
	return cmp.Or(asked, s.DefaultTime, s.MaxTime), nil
}
