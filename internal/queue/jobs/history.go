package jobs

// The history is an index for guesses: how long a command takes, and how much memory it
// needs. Each folder and script has one small file of its latest runs, so that a guess
// costs the same however many jobs the store holds. Nothing else depends on it, and so a
// line that is damaged, as when two machines append at once over NFS, is skipped.

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	historyFolder  = "history"
	historyVersion = 1
	maxHistory     = 128 << 10 // bytes; a file that passes this loses its older half
	maxRunArgs     = 2 << 10   // bytes of arguments that a run keeps
)

// A Run is one attempt as the history knows it.
type Run struct {
	Version int           `json:"version"`
	ID      string        `json:"id"`
	Attempt int           `json:"attempt"`
	Args    []string      `json:"args"` // see [RunArgs]
	Group   string        `json:"group,omitempty"`
	Sweep   string        `json:"sweep,omitempty"`   // the same for jobs that were submitted together
	Running bool          `json:"running,omitempty"` // it had not ended, but its peak had settled
	Took    time.Duration `json:"took,omitempty"`
	Claim   int64         `json:"claim,omitempty"`
	Whole   bool          `json:"whole,omitempty"`
	Host    bool          `json:"host,omitempty"` // it ran in host memory
	Peak    int64         `json:"peak,omitempty"`
	Need    int64         `json:"need,omitempty"`
	Cause   Cause         `json:"cause,omitempty"`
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

// History returns the latest few hundred runs of a command, oldest first.
func (s Store) History(commandKey string) []Run {
	data, _ := os.ReadFile(s.historyPath(commandKey)) // a command that never ran has none
	var runs []Run
	for line := range bytes.Lines(data) {
		var run Run
		if json.Unmarshal(line, &run) != nil {
			continue
		}
		runs = slices.DeleteFunc(runs, func(earlier Run) bool {
			return earlier.Running && earlier.ID == run.ID && earlier.Attempt == run.Attempt
		})
		runs = append(runs, run)
	}
	return runs
}

// Remember adds a run to the history of a command.
func (s Store) Remember(commandKey string, run Run) error {
	run.Version = historyVersion
	run.Args = RunArgs(run.Args)
	line, err := json.Marshal(run)
	if err != nil {
		return err
	}
	path := s.historyPath(commandKey)
	file, err := createPrivate(path, os.O_WRONLY|os.O_APPEND)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Write(append(line, '\n')); err != nil {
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
	return os.WriteFile(path, newer, 0o600)
}

func (s Store) historyPath(commandKey string) string {
	return filepath.Join(filepath.Dir(s.dir), historyFolder, commandKey)
}

// createPrivate opens a file that only its owner can read, and makes it and its folders if need be.
func createPrivate(path string, flags int) (*os.File, error) {
	file, err := os.OpenFile(path, flags|os.O_CREATE, 0o600)
	if !os.IsNotExist(err) {
		return file, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(path, flags|os.O_CREATE, 0o600)
}
