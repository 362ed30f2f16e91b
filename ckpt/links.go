package ckpt

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// followLinks collects what the links lead to, and what further links there lead to.
func (k *collector) followLinks() {
	var linked []*candidate
	for len(k.links) > 0 {
		links := k.links
		k.links = nil
		slices.Sort(links)
		for _, path := range links {
			if c := k.follow(path); c != nil {
				linked = append(linked, c)
			}
		}
	}
	if len(linked) > 0 {
		k.found = k.withoutRepeats(linked)
	}
}

// follow returns the file that a link names, or the link itself if it is broken. It
// collects a folder, and then returns nil.
func (k *collector) follow(link string) *candidate {
	dir := filepath.Dir(link)
	name := filepath.Base(link)
	matches := k.match.matches(dir, name)
	info, err := os.Stat(link)
	if err == nil && !matches && !info.IsDir() {
		return nil
	}
	var target string
	if err == nil {
		target, err = filepath.EvalSymlinks(link)
	}
	switch {
	case err != nil:
		return k.brokenLink(link, matches, err)
	case info.IsDir():
		k.followToFolder(link, target, k.match.matchesDir(dir, name))
		return nil
	}
	c := candidateAt(target, info.ModTime().UnixNano())
	c.flaw = flawOf(info.Mode(), info.Size())
	c.named = !k.match.isDefault || isCheckpointName(name)
	if p := parseProgress(name); p.unit() > max(numbered, c.progress.unit()) {
		c.progress = p
	}
	return c
}

func (k *collector) followToFolder(link, target string, matches bool) {
	// A link to a folder above itself would bring in the neighbouring runs.
	path := absolute(k.cwd, target)
	if isWithin(absolute(k.cwd, link), path) || isWithin(absolute(k.cwd, k.root), path) {
		k.warnf("skipped %s: looping link", link)
		return
	}
	if k.seen == nil {
		k.seen = map[string]bool{}
		for _, f := range k.folders {
			k.seen[absolute(k.cwd, f.path)] = true
		}
	}
	if i := k.indexOfFolder(path); i >= 0 && matches && !k.match.isDefault {
		delete(k.seen, path) // now a pattern names it
		k.addFolder(k.folders[i], true)
	} else if !k.seen[path] && !k.isInsideCheckpoint(path) {
		k.addFolder(k.scanner.scan(target), matches)
	}
}

func (k *collector) indexOfFolder(path string) int {
	if !k.seen[path] {
		return -1
	}
	return slices.IndexFunc(k.folders, func(f *folder) bool { return absolute(k.cwd, f.path) == path })
}

// isInsideCheckpoint is for a folder that was not collected. If one above it was, it is
// a part of a checkpoint.
func (k *collector) isInsideCheckpoint(path string) bool {
	return k.match.isDefault && isWithin(path, absolute(k.cwd, k.root))
}

// markSeen reports whether f is collected for the first time.
func (k *collector) markSeen(f *folder) bool {
	if k.seen != nil {
		path := absolute(k.cwd, f.path)
		if k.seen[path] {
			return false
		}
		k.seen[path] = true
	}
	k.folders = append(k.folders, f)
	return true
}

// brokenLink returns a candidate for a link that leads nowhere, if its name says that
// it stands for checkpoints. They may be on a disk that is not mounted.
func (k *collector) brokenLink(link string, matches bool, err error) *candidate {
	c := candidateAt(link, modTimeOf(link))
	target, _ := os.Readlink(link) // only for the message
	switch {
	case errors.Is(err, syscall.ELOOP):
		c.flaw = &flaw{Looping, "looping link"}
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		c.flaw = &flaw{Dangling, "dangling link to " + target}
	default:
		c.flaw = unreadable(err)
	}
	isStore := storeWords.covers(c.name) && !labelWords.anyIn(c.name)
	c.named = isStore || !k.match.isDefault
	if matches || isStore {
		return c
	}
	// With an extension it is more likely a log than a folder.
	if c.flaw.state == Looping || filepath.Ext(link) == "" {
		k.warnf("skipped %s: %s", link, c.flaw.reason)
	}
	return nil
}

// withoutRepeats returns what was found, and those of linked that were not also
// found under their own name.
func (k *collector) withoutRepeats(linked []*candidate) []*candidate {
	names := map[string]bool{}
	for _, c := range linked {
		names[c.name] = true
	}
	// An absolute link gives another spelling of a path under a relative root.
	byPath := map[string]*candidate{}
	for _, c := range k.found {
		if names[c.name] {
			byPath[absolute(k.cwd, c.path())] = c
		}
	}
	all := k.found
	for _, c := range linked {
		path := absolute(k.cwd, c.path())
		if same := byPath[path]; same != nil {
			same.named = same.named || c.named
			continue
		}
		byPath[path] = c
		all = append(all, c)
	}
	return all
}

// isWithin reports whether path is dir or lies below it. Both are clean and absolute.
func isWithin(path, dir string) bool {
	return strings.HasPrefix(path+"/", strings.TrimSuffix(dir, "/")+"/")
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
