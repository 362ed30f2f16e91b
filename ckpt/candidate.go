package ckpt

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"time"
)

// A candidate is a file or folder that may be a checkpoint. There may be millions,
// so it is small and is not opened until its turn comes.
type candidate struct {
	dir      *folder // the one that holds it
	name     string
	time     int64
	progress progress
	flaw     *flaw             // nil while nothing is known to be wrong
	folder   *folderCheckpoint // nil for a file
	content  content
	named    bool // a pattern, or a link's name, says that it is a checkpoint
	ignored  bool // it turned out to be no checkpoint
	judged   bool // flaw, content and ignored are final
	stepRead bool // readStep has looked inside
}

// A content says how much of the training state a checkpoint holds.
type content uint8

const (
	unknownContent content = iota
	weightsOnly
	fullState // with the optimizer's
)

func newCandidate(dir *folder, name string, modTime int64) candidate {
	c := candidate{dir: dir, name: name, time: modTime, progress: parseProgress(name)}
	if c.progress.unit() < dir.progress.unit() {
		c.progress = dir.progress
	}
	return c
}

// candidateAt returns the candidate for a path with links resolved.
func candidateAt(path string, modTime int64) *candidate {
	c := newCandidate(newFolder(filepath.Dir(path)), filepath.Base(path), modTime)
	return &c
}

func (c *candidate) path() string { return filepath.Join(c.dir.path, c.name) }

// resumePath returns what the framework's resume option takes.
func (c *candidate) resumePath() string {
	if c.folder != nil && c.flaw == nil {
		return filepath.Join(c.path(), c.folder.solePart)
	}
	return c.path()
}

// readStep fills in the step of a file that each save overwrites, such as last.ckpt,
// or that Lightning numbers by itself. They are just the ones that a job writes when
// it restarts from zero by mistake.
func (c *candidate) readStep() {
	if c.stepRead {
		return
	}
	c.stepRead = true
	if c.folder != nil || c.flaw != nil || c.progress.unit() == steps || !hidesStep(c.name) {
		return
	}
	if facts, _ := checkFile(c.path(), false); facts.hasStep {
		c.progress = newProgress(steps, facts.step)
	}
}

func hidesStep(name string) bool {
	for _, prefix := range [...]string{"last.", "last-v", "latest.", "checkpoint.", "ckpt.", "hpc_ckpt_"} {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return false
}

func (c *candidate) export() Checkpoint {
	c.readStep()
	out := Checkpoint{Path: c.resumePath(), Layout: string(plainFile), State: Complete, Time: time.Unix(0, c.time), Step: -1}
	if c.folder != nil {
		out.Layout = string(c.folder.layout)
	}
	if c.flaw != nil {
		out.State, out.Reason = c.flaw.state, c.flaw.reason
	}
	if c.progress.unit() == steps {
		out.Step = c.progress.count()
	}
	out.WeightsOnly = c.flaw == nil && c.content == weightsOnly
	return out
}

// A flaw is why a candidate cannot be loaded.
type flaw struct {
	state  State
	reason string
}

var (
	emptyFile     = &flaw{Empty, "empty"}
	truncatedFile = &flaw{Truncated, "truncated"}
	tinyFile      = &flaw{Truncated, "truncated: it has only a few bytes"}
	zeroedFile    = &flaw{Corrupt, "corrupt: it starts with zeros, like a write or copy that never finished"}
	notAFile      = &flaw{Unreadable, "not a regular file"}
)

func unreadable(err error) *flaw { return &flaw{Unreadable, "unreadable: " + cause(err).Error()} }

func incomplete(format string, args ...any) *flaw {
	return &flaw{Incomplete, "incomplete: " + fmt.Sprintf(format, args...)}
}

func missing(part string) *flaw { return incomplete("%s is missing", part) }

// ofPart turns the flaw of a part, which may be nil, into the flaw of the whole.
func (f *flaw) ofPart(part string) *flaw {
	switch {
	case f == nil:
		return nil
	case f.state == Incomplete:
		return incomplete("in %s, %s", part, strings.TrimPrefix(f.reason, "incomplete: "))
	}
	return incomplete("%s is %s", part, f.reason)
}

// flawOf returns what a stat shows to be wrong with a file.
func flawOf(mode fs.FileMode, size int64) *flaw {
	switch {
	case !mode.IsRegular():
		return notAFile
	case size == 0:
		return emptyFile
	}
	return nil
}

// cause strips the path from an error about a file that the reader already knows.
func cause(err error) error {
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		return e.Err
	}
	return err
}
