package jobs

// The history is an index for guesses: how long a command takes, and how much memory it
// needs. Each folder and script has one small file of its latest runs, so that a guess
// costs the same however many jobs the store holds. Nothing else depends on it, and so a
// line that is damaged, as when two machines append at once over NFS, is skipped.

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"
)

const (
	maxHistory   = 128 << 10 // bytes; a file that passes this loses its older half
	shortRunLine = 128       // bytes
	maxRunArgs   = 2 << 10   // bytes of arguments that a run keeps
)

// A Run is one attempt as the history knows it.
type Run struct {
	ID      string
	Attempt int
	Args    []string // see [RunArgs]
	Group   string
	Sweep   string // the same for jobs that were submitted together
	Running bool   // it had not ended, but its peak had settled
	Took    time.Duration
	Claim   int64
	Whole   bool
	Host    bool // it ran in host memory
	Peak    int64
	PeakAt  time.Duration
	Need    int64
	Cause   Cause
}

// RunArgs returns a command as the history keeps it: valid UTF-8, and with a digest in
// place of the arguments that would make it very long. Equal commands give equal results.
func RunArgs(args []string) []string {
	var kept []string
	room := maxRunArgs
	for i, arg := range args {
		room -= len(arg) + 1
		if room < 0 {
			return append(kept, digest(args[i:]...))
		}
		kept = append(kept, strings.ToValidUTF8(arg, "?"))
	}
	return kept
}

// CommandKey names "the same command" for one user: the same script in the same folder.
func CommandKey(dir, script string) string { return digest(dir, script) }

func digest(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return hex.EncodeToString(sum[:8])
}

// AllRuns is more runs than a history holds.
const AllRuns = maxHistory

// History returns the latest few hundred runs of a command, oldest first.
func (s Store) History(commandKey string) []Run { return s.LatestRuns(commandKey, AllRuns) }

// LatestRuns returns up to n of the latest runs of a command, oldest first.
func (s Store) LatestRuns(commandKey string, n int) []Run {
	file, err := os.Open(s.path(historyFolder, commandKey))
	if err != nil { // a command that never ran has none
		return nil
	}
	defer file.Close()
	size, _ := file.Seek(0, io.SeekEnd)
	// Every start comes here, so no more is read than is likely to be needed.
	for length := int64(n+1) * shortRunLine; ; length *= 4 {
		end := make([]byte, min(length, size))
		read, _ := file.ReadAt(end, size-int64(len(end))) // a line that is cut off fails its checksum
		if runs := latestIn(end[:read], n); len(runs) == n || length >= size {
			return runs
		}
	}
}

// latestIn returns up to n of the last runs in some lines of a history.
func latestIn(data []byte, n int) []Run {
	type attempt struct {
		id     string
		number int
	}
	lines := bytes.SplitAfter(data, []byte("\n"))
	runs := make([]Run, 0, min(n, len(lines)))
	seen := make(map[attempt]bool, cap(runs)) // an attempt's end takes the place of its settled peak
	for _, line := range slices.Backward(lines) {
		if len(runs) == n {
			break
		}
		run, whole := readRun(line)
		if whole && !seen[attempt{run.ID, run.Attempt}] {
			seen[attempt{run.ID, run.Attempt}] = true
			runs = append(runs, run)
		}
	}
	slices.Reverse(runs)
	return runs
}

// HistorySize returns a number that changes when a command's history does.
func (s Store) HistorySize(commandKey string) int64 {
	info, err := os.Stat(s.path(historyFolder, commandKey))
	if err != nil {
		return 0
	}
	return info.Size()
}

// Remember adds a run to the history of a command.
func (s Store) Remember(commandKey string, run Run) error {
	run.Args = RunArgs(run.Args)
	path := s.path(historyFolder, commandKey)
	file, err := createPrivate(path, os.O_WRONLY|os.O_APPEND)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Write(appendRun(nil, run)); err != nil {
		return err
	}
	info, err := file.Stat()
	if err != nil || info.Size() <= maxHistory {
		return err
	}
	return dropOlderHalf(path)
}

func dropOlderHalf(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	_, newer, _ := bytes.Cut(data[len(data)/2:], []byte("\n"))
	shorter := fmt.Sprintf("%s.%d", path, os.Getpid()) // so that no reader finds it empty
	if err := os.WriteFile(shorter, newer, 0o600); err != nil {
		return err
	}
	return os.Rename(shorter, path)
}
