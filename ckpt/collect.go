package ckpt

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// A collector turns scanned folders into candidates. It goes from the top down and
// asks of each folder whether it is one checkpoint, or a place to look for them.
//
// Links are put aside and followed one by one after the tree itself. So every path
// is free of links by construction, and each folder is collected once.
type collector struct {
	scanner *scanner
	match   *matcher
	root    string
	cwd     string

	found    []*candidate
	folders  []*folder       // all that were collected
	seen     map[string]bool // their absolute paths; filled in when the first link needs it
	links    []string        // paths that wait to be followed
	unnamed  map[string]bool // absolute paths of folder checkpoints that no pattern names
	warnings []string
	err      error
}

// A folderCheckpoint is what a candidate that is a folder has beyond a file.
type folderCheckpoint struct {
	layout   layout
	known    bool         // the names in it show that it is a checkpoint
	solePart string       // the only file or subfolder to load, if there is just one
	tracked  *candidate   // the subfolder that its tracker names
	others   []string     // subfolders that hold other checkpoints, and are no part of it
	siblings []*candidate // the folders of its series, with itself, oldest first

	inventory *inventory // read on first use
	checked   bool       // the judge has checked its parts, and ownFlaw is the result
	ownFlaw   *flaw      // what is wrong with it, whatever its siblings have
}

// collect returns every candidate under root, each once, in no order.
func collect(root string, match *matcher) (*collector, error) {
	if root == "" {
		return nil, errors.New(`the folder's name is empty; use "." for the current one`)
	}
	resolved, err := filepath.EvalSymlinks(root)
	if err != nil {
		return nil, fmt.Errorf("cannot search %s: %w", root, cause(err))
	}
	k := &collector{scanner: newScanner(match), match: match, root: resolved, cwd: workingDir(), unnamed: map[string]bool{}}
	k.addFolder(k.scanner.scan(resolved), false)
	k.followLinks()
	linkSiblings(k.found)
	if len(k.found) == 0 && len(k.unnamed) > 0 {
		k.warnf("no pattern names the folder checkpoints here; " +
			"match a folder's name, or a file in it as in 'checkpoint-*/model.safetensors'")
	}
	slices.Sort(k.warnings)
	return k, k.err
}

// addFolder collects f and what is below it. linkMatches says that it was reached
// through a link whose own name matches.
func (k *collector) addFolder(f *folder, linkMatches bool) {
	if !k.markSeen(f) {
		return
	}
	matches := linkMatches || k.match.matchesDir(filepath.Dir(f.path), f.name())
	if f.err != nil {
		k.addUnreadable(f, matches)
		return
	}
	l, tracked := layoutOf(f)
	switch {
	case l == noLayout:
		k.addOther(f, matches)
	case k.match.isDefault || matches:
		k.addKnown(f, l, tracked)
	case tracked == "" && hidesFiles(f, l) && !k.match.reachesInto(f.path):
		k.unnamed[absolute(k.cwd, f.path)] = true
	default:
		k.unnamed[absolute(k.cwd, f.path)] = true
		k.addContents(f)
	}
}

// hidesFiles reports whether a pattern such as '*.pt' stays out of f, where it
// would pick an optimizer's state or half of a model.
func hidesFiles(f *folder, l layout) bool {
	return l == huggingFace || l == lightning || l == dcp || l == deepSpeed || isTrainerName(f.name())
}

// addContents collects what is in f, which is no checkpoint itself.
func (k *collector) addContents(f *folder) {
	for c := range f.allFiles {
		c.named = !k.match.isDefault
		k.found = append(k.found, c)
	}
	for _, name := range f.links {
		k.links = append(k.links, filepath.Join(f.path, name))
	}
	for _, sub := range f.subfolders {
		k.addFolder(sub, false)
	}
}

// addKnown collects a folder that a framework wrote.
func (k *collector) addKnown(f *folder, l layout, tracked string) {
	c := k.newFolderCandidate(f, l)
	if tracked != "" {
		trackIn(c, f, tracked)
	}
	k.found = append(k.found, c)
	if isStepName(f.name()) || strings.HasSuffix(f.name(), ckptSuffix) || l == orbax {
		return
	}
	// It may be a whole run's folder as well, with earlier checkpoints in it.
	rest := &folder{path: f.path}
	for _, sub := range f.subfolders {
		isOwn := !isCheckpointOfItsOwn(sub) && !holdsSeries(sub, false)
		if tracked != "" {
			isOwn = isTrackedStep(sub) || sub.name() == tracked
		}
		if !isOwn {
			rest.subfolders = append(rest.subfolders, sub)
			c.folder.others = append(c.folder.others, sub.name())
		}
	}
	if tracked != "" {
		rest.files, rest.links = f.files, f.links
	} else if f.signs.has(ckptEntry) || l == peft {
		rest.files = f.files
	}
	k.addContents(rest)
}

func isTrackedStep(f *folder) bool {
	return f.signs.has(deepSpeedStates) || isMegatronName(f.name()) || strings.HasPrefix(f.name(), "global_step")
}

// trackIn makes c stand for the subfolder of f that its tracker names.
func trackIn(c *candidate, f *folder, tracked string) {
	step := func(name string) *candidate {
		sub := candidateAt(filepath.Join(f.path, name), 0)
		sub.folder = &folderCheckpoint{layout: c.folder.layout, known: true}
		return sub
	}
	c.folder.tracked = step(tracked)
	all := []*candidate{c.folder.tracked}
	for _, sub := range f.subfolders {
		if sub.name() != tracked && isTrackedStep(sub) {
			all = append(all, step(sub.name()))
		}
	}
	linkSiblings(all)
	if p := c.folder.tracked.progress; p.unit() == steps {
		c.progress = p
	}
	tracker := deepSpeedTracker
	if c.folder.layout == megatron {
		tracker = megatronTracker
	}
	c.time, c.flaw = statPart(f.path, tracker)
}

// addOther collects a folder that no known framework wrote.
func (k *collector) addOther(f *folder, matches bool) {
	if k.match.isDefault && isMadeOfParts(f) {
		k.found = append(k.found, k.newPartsCandidate(f))
		return
	}
	likeTrainers := isTrainerName(f.name()) && f.signs.has(pretrainedFile) && !f.signs.has(ckptEntry)
	if likeTrainers && !k.match.isDefault && !matches && !k.match.reachesInto(f.path) {
		k.unnamed[absolute(k.cwd, f.path)] = true // it may be the first file of an unfinished save
		return
	}
	before := len(k.found)
	k.addContents(f)
	if f.path == k.root {
		return // the root is where to look, even if it is named like a checkpoint
	}
	// Without a tracker, DeepSpeed's subfolder is the unfinished inside of f.
	if matches && len(k.found) == before+1 && k.found[before].isUntracked() {
		k.found = k.found[:before]
	}
	if len(k.found) > before {
		return
	}
	if matches || (k.match.isDefault && isTrainerName(f.name()) && len(f.links) == 0) {
		c := k.newFolderCandidate(f, otherFolder)
		if k.match.isDefault {
			c.flaw = incomplete("it has no completion marker")
		}
		k.found = append(k.found, c)
	}
}

func (c *candidate) isUntracked() bool {
	return c.folder != nil && c.folder.layout == deepSpeed && c.flaw != nil && strings.HasSuffix(c.dir.path, ckptSuffix)
}

// newFolderCandidate returns the candidate for f, with the flaws that show without
// opening its parts.
func (k *collector) newFolderCandidate(f *folder, l layout) *candidate {
	c := candidateAt(f.path, 0)
	c.named = !k.match.isDefault
	c.folder = &folderCheckpoint{layout: l, known: l != otherFolder}
	if isNumber(c.name) && len(c.name) <= countDigits && c.progress.unit() == numbered {
		c.progress = newProgress(steps, value(c.name))
	}
	if marker := markerOf(f, l); marker != "" {
		c.time, c.flaw = statPart(f.path, marker)
	} else if !f.signs.has(deepSpeedLatest|megatronLatest) || l == otherFolder {
		c.time = c.inventory().lastWritten()
	}
	if c.flaw == nil && !f.signs.has(deepSpeedLatest|megatronLatest) {
		c.flaw = checkTracker(f.path, l)
	}
	if temporaryName().MatchString(c.name) && f.path != k.root {
		c.flaw = incomplete("it still has its temporary name")
	}
	if c.time == 0 {
		c.time = modTimeOf(f.path)
	}
	c.folder.inventory = nil // most are never judged, and others is not yet known
	return c
}

func modTimeOf(path string) int64 {
	info, err := os.Lstat(path)
	if err != nil {
		return 0
	}
	return info.ModTime().UnixNano()
}

// addUnreadable deals with a folder that cannot be read. Other people's folders and
// lost+found are normal; any other failure could hide the right answer.
func (k *collector) addUnreadable(f *folder, matches bool) {
	isRoot := f.path == k.root
	switch {
	case isRoot && errors.Is(f.err, syscall.ENOTDIR):
		k.err = fmt.Errorf("%s is a file; give the folder that holds the checkpoints", f.path)
	case !isRoot && errors.Is(f.err, fs.ErrNotExist): // removed since it was listed
	case isRoot || !errors.Is(f.err, fs.ErrPermission):
		k.err = fmt.Errorf("cannot search %s: %w", f.path, cause(f.err))
	case matches || storeWords.covers(f.name()) || (k.match.isDefault && isStepName(f.name())):
		c := candidateAt(f.path, modTimeOf(f.path))
		c.folder = &folderCheckpoint{layout: otherFolder, known: true}
		c.flaw = unreadable(f.err)
		k.found = append(k.found, c)
	default:
		k.warnf("did not search %s: %v", f.path, cause(f.err))
	}
}

func (k *collector) warnf(format string, args ...any) {
	k.warnings = append(k.warnings, fmt.Sprintf(format, args...))
}
