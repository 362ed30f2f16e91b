package ckpt

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// An inventory lists the parts of a folder checkpoint: its files at any depth, less
// the logs, samples and results that a run leaves among them.
type inventory struct {
	listings []listing // the checkpoint's own folder first
	flaw     *flaw     // why a folder could not be read
}

// A listing is the parts in one folder.
type listing struct {
	dir     string // relative to the checkpoint
	signs   signs
	entries []entry
}

type entry struct {
	name    string
	isDir   bool
	size    int64
	modTime int64
}

// maxPartDepth ends the walk where links lead in a circle.
const maxPartDepth = 6

func (c *candidate) inventory() *inventory {
	if c.folder.inventory == nil {
		c.folder.inventory = &inventory{}
		c.folder.inventory.read(c.path(), ".", c.folder.others)
	}
	return c.folder.inventory
}

func (v *inventory) read(root, dir string, skipped []string) {
	names, err := os.ReadDir(filepath.Join(root, dir))
	if err != nil && v.flaw == nil {
		v.flaw = unreadable(err)
	}
	l := listing{dir: dir}
	for _, e := range names {
		name := e.Name()
		isHidden := name[0] == '.' && name != dcpMarker
		if isHidden || isNoPart(name) || slices.Contains(skipped, name) {
			continue
		}
		info, err := os.Stat(filepath.Join(root, dir, name))
		if err != nil {
			continue // a dangling link is a missing part
		}
		l.signs |= signsOf(name, info.IsDir())
		l.entries = append(l.entries, entry{name, info.IsDir(), info.Size(), info.ModTime().UnixNano()})
	}
	v.listings = append(v.listings, l)
	for _, e := range l.entries {
		if sub := filepath.Join(dir, e.name); e.isDir && strings.Count(sub, "/") < maxPartDepth {
			v.read(root, sub, nil)
		}
	}
}

// isNoPart spares a byproduct's name such as pretrained_model, inside a checkpoint.
func isNoPart(name string) bool {
	isModel := slices.Contains(words(name), "model") && (isTensorName(name) || filepath.Ext(name) == "")
	return isByproduct(name) && !isModel
}

func (v *inventory) top() listing { return v.listings[0] }

// files iterates over the files, with their paths in the checkpoint.
func (v *inventory) files(yield func(string, entry) bool) {
	for _, l := range v.listings {
		for _, e := range l.entries {
			if !e.isDir && !yield(filepath.Join(l.dir, e.name), e) {
				return
			}
		}
	}
}

func (v *inventory) tensorFiles() (paths []string) {
	for path := range v.files {
		if isTensorName(path) {
			paths = append(paths, path)
		}
	}
	return paths
}

// lastWritten returns the time of the newest tensor file or, without one, of any file.
// A note that someone adds to an old checkpoint must not make it the newest.
func (v *inventory) lastWritten() int64 {
	var tensors, all int64
	for _, e := range v.files {
		all = max(all, e.modTime)
		if isTensorName(e.name) || e.name == orbaxMarker {
			tensors = max(tensors, e.modTime)
		}
	}
	if tensors > 0 {
		return tensors
	}
	return all
}

func (l listing) has(name string) bool {
	_, found := slices.BinarySearchFunc(l.entries, name, func(e entry, name string) int { return strings.Compare(e.name, name) })
	return found
}

func (l listing) names() []string {
	names := make([]string, len(l.entries))
	for i, e := range l.entries {
		names[i] = e.name
	}
	return names
}
