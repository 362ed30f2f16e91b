package ckpt

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"syscall"

	"github.com/berth/berth/ckpt/internal/dirscan"
)

// A scan costs one stat for each matching name and little else, so that is the
// work to spread: subfolders, and the batches of one large folder, go to another
// goroutine whenever there is a free slot, and are done in place otherwise.
//
// Links are put aside and followed one by one after the tree itself. So every
// path is free of links by construction, each folder is searched once, and the
// answer does not depend on which goroutine came first.

type scanner struct {
	match   *matcher
	root    string
	slots   chan struct{}
	running sync.WaitGroup

	mu       sync.Mutex
	seen     map[dirscan.ID]bool
	batches  [][]candidate // files, in the slices that they were gathered in
	others   []*candidate  // folders, and what links led to
	links    []link
	unnamed  map[string]*candidate // folder checkpoints that no pattern names
	warnings []string
	err      error
}

// scan returns every candidate under root, each once, in no order.
func scan(root string, match *matcher) (found []*candidate, warnings []string, err error) {
	if root == "" {
		return nil, nil, errors.New(`the folder's name is empty; use "." for the current one`)
	}
	resolved, err := filepath.EvalSymlinks(root)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot search %s: %w", root, cause(err))
	}
	s := &scanner{
		match: match, root: resolved, seen: map[dirscan.ID]bool{}, unnamed: map[string]*candidate{},
		// More than the cores, since a network file system keeps them waiting.
		slots: make(chan struct{}, min(2*runtime.GOMAXPROCS(0)+3, 31)),
	}
	s.visit(resolved, match.matches(filepath.Dir(resolved), filepath.Base(resolved)))
	s.running.Wait()
	linked := s.followLinks()
	if s.err != nil {
		return nil, nil, s.err
	}
	found = s.gather(linked)
	if slices.ContainsFunc(s.others, func(c *candidate) bool { return c.layout == unknownFolder }) {
		found = withoutHolders(found)
	}
	if len(found) == 0 && len(s.unnamed) > 0 {
		s.warnf("no pattern names the folder checkpoints here; match a folder's name, or a file in it as in 'checkpoint-*/model.safetensors'")
	}
	slices.Sort(s.warnings)
	return found, s.warnings, nil
}

// withoutHolders drops the folders that are only named like checkpoints, and
// have candidates below them.
func withoutHolders(found []*candidate) []*candidate {
	holders := map[string]bool{}
	for _, c := range found {
		for dir := c.dir.path; !holders[dir]; dir = filepath.Dir(dir) {
			holders[dir] = true
		}
	}
	return slices.DeleteFunc(found, func(c *candidate) bool { return c.layout == unknownFolder && holders[c.path()] })
}

// spawn starts work on another goroutine, unless no slot is free.
func (s *scanner) spawn(group *sync.WaitGroup, work func()) bool {
	select {
	case s.slots <- struct{}{}:
		group.Go(func() {
			work()
			<-s.slots
		})
		return true
	default:
		return false
	}
}

// A listing is what one folder holds.
type listing struct {
	signs
	dir     *folder
	stats   sync.WaitGroup // fills files
	files   []*[]candidate
	folders []string
	links   []link
}

// visit searches the folder at path. named says that it matches a pattern.
func (s *scanner) visit(path string, named bool) {
	l, err := s.list(path)
	if err != nil {
		s.failed(path, named, err)
	}
	if l == nil {
		return
	}
	// The root is where to look, even if it is named like a checkpoint.
	if c := classify(path, l.signs, named); c != nil && (c.layout != unknownFolder || path != s.root) {
		s.mu.Lock()
		if named || s.match.anyFolder {
			s.others = append(s.others, c)
		} else {
			s.unnamed[path] = c
		}
		s.mu.Unlock()
		switch {
		case !named && s.match.reachesInto(path):
		case c.layout == unknownFolder:
			// It may hold checkpoints further down, rather than be an unfinished one.
			l.folders = slices.DeleteFunc(l.folders, func(name string) bool { return hasStates(filepath.Join(path, name)) })
		case c.layout == deepSpeed && !l.states && !named && (path == s.root || !s.match.anyFolder):
			// DeepSpeed's folder may be the whole run's, with other checkpoints in it.
			l.folders = slices.DeleteFunc(l.folders, func(name string) bool {
				return s.match.anyFolder && hasStates(filepath.Join(path, name))
			})
		default:
			return
		}
	}
	s.mu.Lock()
	for _, files := range l.files {
		s.batches = append(s.batches, *files)
	}
	s.links = append(s.links, l.links...)
	s.mu.Unlock()
	s.visitAll(path, l.folders)
}

// visitAll visits subfolders. Whenever a slot is free it gives away half of what
// is left, since one small folder is less work than starting a goroutine.
func (s *scanner) visitAll(parent string, names []string) {
	for len(names) > 0 {
		mine, theirs := names[:len(names)/2], names[len(names)/2:]
		if len(mine) > 0 && s.spawn(&s.running, func() { s.visitAll(parent, theirs) }) {
			names = mine
			continue
		}
		s.visit(join(parent, names[0]), s.match.matches(parent, names[0]))
		names = names[1:]
	}
}

// list reads a folder. It returns nil for one that was read before.
func (s *scanner) list(path string) (*listing, error) {
	d, id, err := dirscan.Open(path)
	if err != nil {
		return nil, err
	}
	defer d.Close()
	s.mu.Lock()
	seen := s.seen[id]
	s.seen[id] = true
	s.mu.Unlock()
	if seen {
		return nil, nil
	}

	l := &listing{dir: newFolder(path)}
	defer l.stats.Wait()
	for {
		spare := spareBatches.Get().(*[]dirscan.Entry)
		batch, err := d.Next(*spare)
		if err != nil {
			return nil, err
		}
		*spare = batch
		matched := l.sort(batch, s.match)
		if len(matched) == 0 {
			spareBatches.Put(spare)
			if len(batch) == 0 {
				return l, nil
			}
			continue
		}
		files := new([]candidate)
		l.files = append(l.files, files)
		stat := func() {
			*files = statFiles(d, l.dir, matched)
			spareBatches.Put(spare)
		}
		if len(matched) < 128 || !s.spawn(&l.stats, stat) {
			stat()
		}
	}
}

var spareBatches = sync.Pool{New: func() any { return new([]dirscan.Entry) }}

// sort notes a batch's folders and links, and returns its files that match, in
// the batch's own memory.
func (l *listing) sort(batch []dirscan.Entry, match *matcher) []dirscan.Entry {
	path, matched := l.dir.path, batch[:0]
	for _, e := range batch {
		l.note(e)
		switch name := e.Name(); {
		case e.Type == dirscan.Folder:
			l.folders = append(l.folders, name)
		case e.Type == dirscan.Link:
			l.links = append(l.links, link{join(path, name), match.matches(path, name)})
		case match.matches(path, name):
			l.matches, matched = true, append(matched, e)
		}
	}
	return matched
}

// join is filepath.Join for a clean path and one name, without cleaning again.
func join(dir, name string) string {
	switch dir {
	case ".":
		return name
	case "/":
		return dir + name
	}
	return dir + "/" + name
}

var notAFile = &flaw{Unreadable, "not a regular file"}

func statFiles(d *dirscan.Dir, dir *folder, entries []dirscan.Entry) []candidate {
	files := make([]candidate, 0, len(entries))
	for _, e := range entries {
		info, err := d.Stat(e)
		c := newCandidate(dir, e.Name(), info.ModTime)
		switch {
		case err == nil:
			c.flaw = flawOf(e.Type, info.Size)
		case errors.Is(err, fs.ErrNotExist): // removed since it was listed
			continue
		default:
			c.flaw = unreadable(err)
		}
		files = append(files, c)
	}
	return files
}

// flawOf returns what a stat shows to be wrong with a file.
func flawOf(t dirscan.Type, size int64) *flaw {
	switch {
	case t != dirscan.File:
		return notAFile
	case size == 0:
		return emptyFile
	}
	return nil
}

// failed deals with a folder that cannot be read. Other people's folders and
// lost+found are normal; any other failure could hide the right answer.
func (s *scanner) failed(path string, named bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch denied := errors.Is(err, fs.ErrPermission); {
	case path == s.root && errors.Is(err, syscall.ENOTDIR):
		s.err = fmt.Errorf("%s is a file; give the folder that holds the checkpoints", path)
	case path != s.root && errors.Is(err, fs.ErrNotExist): // removed since it was listed
	case path == s.root || !denied:
		s.err = fmt.Errorf("cannot search %s: %w", path, cause(err))
	case named || s.match.anyFolder && parseProgress(filepath.Base(path)).unit() == steps:
		c := candidateAt(path, 0)
		if info, err := os.Stat(path); err == nil {
			c.time = info.ModTime().UnixNano()
		}
		c.layout, c.flaw = unknownFolder, unreadable(err)
		s.others = append(s.others, c)
	default:
		s.warnf("did not search %s: %v", path, cause(err))
	}
}

// warnf needs s.mu, or no visit running.
func (s *scanner) warnf(format string, args ...any) {
	s.warnings = append(s.warnings, fmt.Sprintf(format, args...))
}

// gather returns the candidates as one list, with those of linked that were not
// also found under their own name.
func (s *scanner) gather(linked []*candidate) []*candidate {
	n := len(s.others) + len(linked)
	for _, batch := range s.batches {
		n += len(batch)
	}
	found := append(make([]*candidate, 0, n), s.others...)
	for _, batch := range s.batches {
		for i := range batch {
			found = append(found, &batch[i])
		}
	}
	if len(linked) == 0 {
		return found
	}
	// An absolute link gives another spelling of a path under a relative root.
	cwd := workingDir()
	names := map[string]bool{}
	for _, c := range linked {
		names[c.name] = true
	}
	have := map[string]*candidate{}
	for _, c := range found {
		if names[c.name] {
			have[absolute(cwd, c.path())] = c
		}
	}
	for _, c := range linked {
		if path := absolute(cwd, c.path()); have[path] == nil {
			have[path] = c
			found = append(found, c)
		}
	}
	return found
}
