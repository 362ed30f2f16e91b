package ckpt

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/berth/berth/ckpt/internal/dirscan"
)

type link struct {
	path  string
	named bool // its own name matches a pattern
}

// followLinks searches the folders that links lead to, and returns the
// candidates that links name.
func (s *scanner) followLinks() (linked []*candidate) {
	cwd := workingDir()
	for len(s.links) > 0 {
		links := s.links
		s.links = nil
		slices.SortFunc(links, func(a, b link) int { return strings.Compare(a.path, b.path) })
		for _, l := range links {
			if c := s.follow(l, cwd); c != nil {
				linked = append(linked, c)
			}
		}
	}
	return linked
}

// follow returns the candidate that a link names, if any.
func (s *scanner) follow(l link, cwd string) *candidate {
	info, err := os.Stat(l.path)
	if err == nil && !l.named && !info.IsDir() {
		return nil
	}
	var target string
	if err == nil {
		target, err = filepath.EvalSymlinks(l.path)
	}
	switch {
	case err != nil && l.named:
		return brokenLink(l.path, err)
	case errors.Is(err, syscall.ELOOP):
		s.warnf("skipped %s: looping link", l.path)
		return nil
	case err != nil:
		// It may stand for a folder on a disk that is not mounted. With an
		// extension it is more likely a log.
		if filepath.Ext(l.path) == "" {
			s.warnf("skipped %s: %s", l.path, brokenLink(l.path, err).flaw.reason)
		}
		return nil
	case !info.IsDir():
		c := candidateAt(target, info.ModTime().UnixNano())
		c.flaw = flawOf(dirscan.TypeOf(info.Mode()), info.Size())
		if p := parseProgress(filepath.Base(l.path)); p.unit() > max(numbered, c.progress.unit()) {
			c.progress = p
		}
		return c
	}
	// A link to a folder above itself would bring in the neighbouring runs.
	above := strings.TrimSuffix(absolute(cwd, target), "/") + "/"
	if strings.HasPrefix(absolute(cwd, l.path), above) || strings.HasPrefix(absolute(cwd, s.root)+"/", above) {
		s.warnf("skipped %s: looping link", l.path)
		return nil
	}
	s.visit(target, l.named || s.match.matches(filepath.Dir(target), filepath.Base(target)))
	s.running.Wait()
	if l.named {
		return s.unnamed[target]
	}
	return nil
}

func brokenLink(path string, err error) *candidate {
	c := candidateAt(path, 0)
	if info, err := os.Lstat(path); err == nil {
		c.time = info.ModTime().UnixNano()
	}
	switch target, _ := os.Readlink(path); {
	case errors.Is(err, syscall.ELOOP):
		c.flaw = &flaw{Looping, "looping link"}
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		c.flaw = &flaw{Dangling, "dangling link to " + target}
	default:
		c.flaw = unreadable(err)
	}
	return c
}

// workingDir returns the current folder with links resolved. Without one, no
// relative path can have been opened.
func workingDir() string {
	cwd, _ := syscall.Getwd()
	return cwd
}

func absolute(cwd, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(cwd, path)
}
