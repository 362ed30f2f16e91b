package ckpt

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// A scan reads a tree of folders into memory, without following links or opening
// files. It costs one stat for each matching name and little else, so that is the
// work to spread: subfolders, and the batches of one large folder, go to another
// goroutine whenever there is a free slot, and are done in place otherwise.

// A folder is what the scan saw in one directory.
type folder struct {
	path       string   // with links resolved
	progress   progress // what its own name says, as in step_100/model.ckpt
	signs      signs
	files      []*[]candidate // those that match, in the batches that they were read in
	subfolders []*folder
	links      []string // names
	err        error    // why it could not be read

	companions map[string][]*candidate // see companionsOf
}

func newFolder(path string) *folder {
	f := &folder{path: path}
	if p := parseProgress(f.name()); p.unit() > numbered {
		f.progress = p
	}
	return f
}

func (f *folder) name() string { return filepath.Base(f.path) }

// allFiles iterates over the files that match.
func (f *folder) allFiles(yield func(*candidate) bool) {
	for _, batch := range f.files {
		for i := range *batch {
			if !yield(&(*batch)[i]) {
				return
			}
		}
	}
}

type scanner struct {
	match   *matcher
	slots   chan struct{}
	running sync.WaitGroup
}

func newScanner(match *matcher) *scanner {
	// More than the cores, since a network file system keeps them waiting.
	return &scanner{match: match, slots: make(chan struct{}, min(2*runtime.GOMAXPROCS(0)+3, 31))}
}

// scan reads the tree at path.
func (s *scanner) scan(path string) *folder {
	top := newFolder(path)
	s.visit([]*folder{top})
	s.running.Wait()
	return top
}

// visit reads folders and all below them. Whenever a slot is free it gives away
// half of what is left, since one small folder is less work than starting a goroutine.
func (s *scanner) visit(folders []*folder) {
	for len(folders) > 0 {
		half := len(folders) / 2
		theirs := folders[half:]
		if half > 0 && s.trySpawn(&s.running, func() { s.visit(theirs) }) {
			folders = folders[:half]
			continue
		}
		f := folders[0]
		folders = folders[1:]
		s.list(f)
		if f.signs.has(orbaxFile) && s.match.isDefault {
			f.subfolders = nil // they may hold a file for each chunk of each array
		}
		s.visit(f.subfolders)
	}
}

// trySpawn starts work on another goroutine, unless no slot is free.
func (s *scanner) trySpawn(group *sync.WaitGroup, work func()) bool {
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

const (
	batchSize      = 1024
	minSharedBatch = 128 // fewer files are not worth a goroutine
)

// list fills in f from its directory.
func (s *scanner) list(f *folder) {
	fd, err := openDir(f.path)
	if err != nil {
		f.err = err
		return
	}
	dir := os.NewFile(uintptr(fd), f.path)
	defer dir.Close()
	var stats sync.WaitGroup
	defer stats.Wait()
	for {
		entries, err := dir.ReadDir(batchSize)
		if matched := s.sortEntries(f, entries); len(matched) > 0 {
			batch := new([]candidate)
			f.files = append(f.files, batch)
			stat := func() { *batch = statFiles(fd, f, matched) }
			if len(matched) < minSharedBatch || !s.trySpawn(&stats, stat) {
				stat()
			}
		}
		if err != nil && !errors.Is(err, io.EOF) {
			f.err = err
		}
		if err != nil || len(entries) < batchSize {
			return
		}
	}
}

// sortEntries notes the folders and links among entries, and returns the files that
// match, in the same memory.
func (s *scanner) sortEntries(f *folder, entries []fs.DirEntry) []fs.DirEntry {
	matched := entries[:0]
	for _, e := range entries {
		name := e.Name()
		f.signs |= signsOf(name, e.IsDir())
		switch {
		case e.IsDir() && s.match.isDefault && isSoftware(name):
		case e.IsDir():
			f.subfolders = append(f.subfolders, newFolder(filepath.Join(f.path, name)))
		case e.Type() == fs.ModeSymlink:
			f.links = append(f.links, name)
		case s.match.matches(f.path, name):
			matched = append(matched, e)
		}
	}
	return matched
}

// statFiles looks at files relative to their open directory, so that the kernel
// resolves one name for each and not a whole path.
func statFiles(fd int, dir *folder, entries []fs.DirEntry) []candidate {
	files := make([]candidate, 0, len(entries))
	for _, e := range entries {
		var stat unix.Stat_t
		err := unix.Fstatat(fd, e.Name(), &stat, unix.AT_SYMLINK_NOFOLLOW)
		for errors.Is(err, unix.EINTR) {
			err = unix.Fstatat(fd, e.Name(), &stat, unix.AT_SYMLINK_NOFOLLOW)
		}
		c := newCandidate(dir, e.Name(), stat.Mtim.Nano())
		switch {
		case err == nil:
			c.flaw = flawOf(e.Type(), stat.Size)
		case errors.Is(err, fs.ErrNotExist): // removed since it was listed
			continue
		default:
			c.flaw = unreadable(err)
		}
		files = append(files, c)
	}
	return files
}

func openDir(path string) (int, error) {
	for {
		fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}
