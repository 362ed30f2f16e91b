// Package ckpt finds the checkpoint that a job should resume from, and saves
// checkpoints so that a crash never costs the previous one.
//
// A checkpoint is a "*.ckpt" file, a file from torch.save that has a checkpoint's
// name or a training state inside, or a folder written by Hugging Face's Trainer,
// accelerate, PEFT, DeepSpeed, Lightning, Megatron, NeMo, Orbax or
// torch.distributed.checkpoint. A step's folder of several parts is one too. The
// search goes to any depth and follows links. It skips what the framework could
// not resume from: broken links, files that are empty, cut or damaged, and folders
// that lack a part.
//
// The package needs no C library, so a program that imports it links statically.
package ckpt

import (
	"errors"
	"log/slog"
	"time"
)

var (
	// ErrNone means that there is no checkpoint yet, so a job may start afresh.
	// If the folder itself is missing, the error also matches [fs.ErrNotExist].
	ErrNone = errors.New("ckpt: no checkpoint")

	// ErrBroken means that there are checkpoints and none is complete. It does
	// not match ErrNone: starting afresh would throw the work away.
	ErrBroken = errors.New("ckpt: no complete checkpoint")

	// ErrUnknownLayout means that there are saved tensors, and nothing that is
	// known to be a checkpoint. The error's text gives the pattern that picks
	// them. It does not match ErrNone, and a search with patterns never returns it.
	ErrUnknownLayout = errors.New("ckpt: no checkpoint of a known layout")
)

// An Order says what "newest" means.
type Order uint8

const (
	// ByTime goes by the time of writing; for a folder, that of its completion
	// marker. The numbers in the names break ties.
	ByTime Order = iota
	// ByStep goes by the training step in the name, else the epoch, else any
	// numbers. Time breaks ties. It suits copies that lost their times.
	ByStep
)

// Options adjust a search. The zero value finds every known layout, by time.
type Options struct {
	// Patterns, in the syntax of [path.Match], replace the default: only files
	// and folders whose name matches one count, of any layout. A pattern with
	// slashes matches the end of the path, and may reach into a folder checkpoint.
	Patterns []string
	// By says which checkpoint is the newest.
	By Order
	// Verify also compares the data with the checksums that the files have, which
	// means reading all of it.
	Verify bool
}

// A State says whether a checkpoint can be loaded.
type State string

// The states. Only a Complete checkpoint can be loaded; later releases may add
// other ways to be broken.
const (
	Complete   State = "complete"
	Empty      State = "empty"      // a file of no bytes
	Truncated  State = "truncated"  // a file shorter than its format says
	Corrupt    State = "corrupt"    // a file of zeros, or with a wrong header or checksum
	Incomplete State = "incomplete" // it lacks a part, has a broken one, or is marked as unfinished
	Dangling   State = "dangling"   // a link to nothing
	Looping    State = "looping"    // a link that leads back to itself
	Unreadable State = "unreadable" // no permission, an I/O error, a pipe, a Git LFS pointer, a web page
)

// A Checkpoint is one candidate for resuming.
type Checkpoint struct {
	// Path is what the framework's resume option takes. It has all links
	// resolved, unless it is a link that leads nowhere.
	Path string
	// Layout is "file", "huggingface", "accelerate", "peft", "deepspeed",
	// "lightning", "megatron", "orbax", "dcp", or "folder" for any other folder.
	// Later releases may add others.
	Layout string
	State  State
	Reason string    // why it is not complete, for people; else ""
	Time   time.Time // when the file, or a folder's completion marker, was written
	Step   int64     // the training step, or -1 if unknown
	// WeightsOnly says that it is complete and holds no optimizer's state.
	WeightsOnly bool
}

// A Result is what a search found.
type Result struct {
	// Last is the newest complete checkpoint, if the search gave no error. One
	// with only weights gives way to a full one of the same run.
	Last Checkpoint
	// Checkpoints are the candidates that were judged, newest first.
	Checkpoints []Checkpoint
	// Warnings tell people of folders and links that could not be searched, of newer
	// weights that were passed over, and of folders where the checkpoint written
	// last is not the one with the highest step.
	Warnings []string
}

// Last returns the path, with links resolved, of the newest complete checkpoint
// under root. It is [Find] by time, with the skipped candidates and the warnings
// written to [slog.Default]. Patterns are as in [Options].
//
// Without a complete checkpoint the error matches [ErrNone], [ErrBroken] or
// [ErrUnknownLayout].
func Last(root string, patterns ...string) (string, error) {
	r, err := Find(root, Options{Patterns: patterns})
	for _, c := range r.Checkpoints {
		if c.State != Complete {
			slog.Warn("ckpt: skipped a checkpoint", "path", c.Path, "reason", c.Reason)
		}
	}
	for _, w := range r.Warnings {
		slog.Warn("ckpt: " + w)
	}
	return r.Last.Path, err
}

// Find looks for the newest complete checkpoint under root. It opens files only
// until it has one, so the Result's Checkpoints are that one, the broken ones
// that are newer, and those seen to be broken without opening them.
//
// Without a complete checkpoint the error matches [ErrNone], [ErrBroken] or
// [ErrUnknownLayout], and the Result is still filled in. Any other error means
// that the search failed.
func Find(root string, o Options) (Result, error) { return search(root, o, false) }

// List is like [Find], but judges and returns every candidate.
func List(root string, o Options) (Result, error) { return search(root, o, true) }
