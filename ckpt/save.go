package ckpt

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/system/atomicfile"
)

// Save writes a checkpoint to path, whose folder must exist. The file appears
// whole, synced to disk, or not at all: if write fails or panics, the disk
// fills or the process is killed, what was at path is still there. A failed
// write to w fails the save even if write ignores it.
//
// A link at path is replaced; the file it led to is left alone.
func Save(path string, write func(w io.Writer) error) error {
	err := atomicfile.Write(path, func(f *os.File) error {
		w := bufio.NewWriterSize(f, 256<<10)
		if err := write(w); err != nil {
			return err
		}
		return w.Flush()
	})
	if err != nil {
		return fmt.Errorf("ckpt: %w", err)
	}
	return nil
}

// SaveAndPrune is [Save], after which it keeps the newest keep complete files
// whose name matches pattern in path's folder, and removes the matching files
// that are older. The file just saved counts as the newest, and must match. It
// returns the paths that it removed; if the save fails, it removes nothing.
//
// It never removes a folder, a link, or a file that a link leads to from that
// folder, the one above it or one directly below it. Saves that run at once, in
// any processes, may leave more than keep files, but never none.
func SaveAndPrune(path, pattern string, keep int, write func(w io.Writer) error) (removed []string, err error) {
	match, err := newMatcher([]string{pattern})
	dir, name := filepath.Split(path)
	switch {
	case err != nil:
		return nil, err
	case strings.Contains(pattern, "/"):
		return nil, fmt.Errorf("ckpt: bad pattern %q: it names files in one folder, so it cannot have a slash", pattern)
	case name == "" || !match.matches("", name):
		return nil, fmt.Errorf("ckpt: the name %q does not match the pattern %q, so older saves would not either", name, pattern)
	case keep < 1:
		return nil, fmt.Errorf("ckpt: cannot keep %d checkpoints: want 1 or more", keep)
	}
	// Only what was there before this file appeared is older than it, whatever the
	// clocks say. So two saves can never remove each other's files.
	var older []*candidate
	var listErr error
	err = Save(path, func(w io.Writer) error {
		err := write(w)
		older, listErr = matchingFiles(dir, match)
		return err
	})
	if err != nil {
		return nil, err
	}
	if err = listErr; err == nil {
		removed, err = prune(dir, name, older, keep)
	}
	if err != nil {
		err = fmt.Errorf("ckpt: saved %s, but could not remove older checkpoints: %w", path, err)
	}
	return removed, err
}

// prune removes those of the files that are older than keep complete ones, of
// which saved is the newest. A broken file that is newer stays, since somebody
// may still be writing it. prefix is their folder as the caller spelt it.
func prune(prefix, saved string, files []*candidate, keep int) (removed []string, err error) {
	if len(files) == 0 {
		return nil, nil
	}
	dir := files[0].dir
	files = slices.DeleteFunc(files, func(c *candidate) bool { return c.name == saved })
	sortNewestFirst(files, byTime)
	if isWhole(prefix + saved) {
		keep--
	}
	for ; keep > 0 && len(files) > 0; files = files[1:] {
		if isWhole(files[0].path()) {
			keep--
		}
	}
	if len(files) == 0 {
		return nil, nil
	}
	cwd := workingDir()
	targets := linkTargets(cwd, dir.path)
	var errs []error
	for _, c := range slices.Backward(files) { // oldest first, in case this is interrupted
		if targets[absolute(cwd, c.path())] {
			continue
		}
		if info, err := os.Lstat(c.path()); err == nil && info.ModTime().UnixNano() != c.time {
			continue // saved again since it was listed
		}
		if err := os.Remove(c.path()); err == nil {
			removed = append(removed, prefix+c.name)
		} else if !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return removed, errors.Join(errs...)
}

// matchingFiles returns the regular files that match in the folder that prefix,
// as [filepath.Split] gives it, names.
func matchingFiles(prefix string, match *matcher) ([]*candidate, error) {
	path, err := filepath.EvalSymlinks(prefix + ".")
	if err != nil {
		return nil, err
	}
	dir := newFolder(path)
	newScanner(match).list(dir)
	var files []*candidate
	for c := range dir.allFiles {
		if c.flaw == nil || c.flaw == emptyFile { // any other is no regular file, or of unknown age
			files = append(files, c)
		}
	}
	return files, dir.err
}

// isWhole is for the files of [Save]. It never leaves one cut, so a few bytes may be all.
func isWhole(path string) bool {
	_, flaw := checkFile(path, false)
	return flaw == nil || flaw == tinyFile
}

// linkTargets returns the absolute paths that links lead to from dir, from its
// parent and from its subfolders.
func linkTargets(cwd, dir string) map[string]bool {
	targets := map[string]bool{}
	look := func(dir string) (subfolders []string) {
		entries, _ := os.ReadDir(dir) // a folder that cannot be read has no links to offer
		for _, e := range entries {
			switch path := filepath.Join(dir, e.Name()); e.Type() {
			case fs.ModeDir:
				subfolders = append(subfolders, path)
			case fs.ModeSymlink:
				if target, err := filepath.EvalSymlinks(path); err == nil {
					targets[absolute(cwd, target)] = true
				}
			}
		}
		return subfolders
	}
	for _, other := range append(look(dir), filepath.Join(dir, "..")) {
		look(other)
	}
	return targets
}
