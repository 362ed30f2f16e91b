package ckpt

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"
)

// Not every writer leaves a marker, and some write more after it. But a run saves the
// same files at every step, so a folder that lacks what its older siblings all have is
// unfinished. Siblings lie in one folder, and their names differ only in their numbers.

// linkSiblings tells each folder checkpoint among found of its siblings.
func linkSiblings(found []*candidate) {
	groups := map[[2]string][]*candidate{}
	for _, c := range found {
		if c.folder == nil {
			continue
		}
		kind := strings.TrimSuffix(shape(c.name), "-last")
		if c.folder.layout == accelerate && !strings.Contains(kind, "#") {
			kind = string(accelerate) // its folders may have any name
		}
		key := [2]string{c.dir.path, kind}
		groups[key] = append(groups[key], c)
	}
	for _, group := range groups {
		slices.SortFunc(group, byStep)
		for _, c := range group {
			c.folder.siblings = group
		}
		if len(group) > 1 && !slices.ContainsFunc(group, hasItsMarker) {
			for _, c := range group {
				c.becomeOtherFolder()
			}
		}
	}
}

// hasItsMarker is false for a folder that was taken for Trainer's or accelerate's,
// and lacks the file that those write last.
func hasItsMarker(c *candidate) bool {
	switch c.folder.layout {
	case huggingFace:
		return exists(filepath.Join(c.path(), trainerMarker))
	case accelerate:
		return c.flaw == nil || exists(filepath.Join(c.path(), "random_states_0.pkl"))
	}
	return true
}

// becomeOtherFolder is for a series in which no folder has its marker. A script that
// borrowed the framework's names wrote it, and only a pattern can vouch for it.
func (c *candidate) becomeOtherFolder() {
	if c.named {
		c.folder.layout = otherFolder
		c.time = c.inventory().lastWritten()
		c.flaw = nil
		return
	}
	c.flaw = &flaw{Incomplete, c.flaw.reason + "; if your script writes none, use --pattern '" + globOf(c.name) + "'"}
}

// olderSiblings returns those of earlier steps or, after a restart from zero, those
// that were written earlier.
func (c *candidate) olderSiblings() []*candidate {
	if at, _ := slices.BinarySearchFunc(c.folder.siblings, c, byStep); at > 0 {
		return c.folder.siblings[:at]
	}
	return slices.DeleteFunc(slices.Clone(c.folder.siblings), func(other *candidate) bool { return other.time >= c.time })
}

// checkAgainstSiblings returns the flaw of a folder that lacks what all its older
// siblings have. Those that are broken themselves have no say.
func (j *judge) checkAgainstSiblings(c *candidate) *flaw {
	if c.folder.tracked != nil && !isStepName(c.name) {
		return nil // its siblings are other runs
	}
	own := partsOf(c)
	var lacking []part
	compared := false
	for _, sibling := range slices.Backward(c.olderSiblings()) {
		isBroken := sibling.flaw != nil && !sibling.folder.checked
		if isBroken {
			continue
		}
		theirs := partsOf(sibling)
		still := slices.DeleteFunc(slices.Clone(lacking), func(p part) bool { return !theirs.has(p) })
		if !compared {
			still = slices.DeleteFunc(theirs.all, own.has)
		}
		isDecisive := !compared || len(still) < len(lacking)
		if isDecisive && j.checkAlone(sibling) != nil {
			continue
		}
		lacking, compared = still, true
		if len(lacking) == 0 {
			return nil
		}
	}
	if !compared {
		return nil
	}
	return incomplete("it lacks %s, which the older ones beside it have", lacking[0].path)
}

// A part is one file of a folder checkpoint.
type part struct {
	path    string
	general string // the path without what changes from one save to the next
	isEmpty bool
}

type partSet struct {
	all     []part
	isEmpty map[string]bool // by path and by general path
}

// has reports whether the set has a part like p, and with data if p has data.
func (s partSet) has(p part) bool {
	for _, key := range []string{p.path, p.general} {
		if isEmpty, ok := s.isEmpty[key]; ok && (!isEmpty || p.isEmpty) {
			return true
		}
	}
	return false
}

func partsOf(c *candidate) partSet {
	set := partSet{isEmpty: map[string]bool{}}
	for path, e := range c.inventory().files {
		isEmpty := e.size == 0 || (e.size < minFileSize && !isNote(e.name))
		p := part{path, generalPath(path, c.name), isEmpty}
		set.all = append(set.all, p)
		set.isEmpty[p.path] = p.isEmpty
		set.isEmpty[p.general] = p.isEmpty
	}
	return set
}

// isNote reports whether a few bytes may be all that a file has to say.
func isNote(name string) bool {
	return slices.Contains([]string{"", ".txt", ".json", ".yaml"}, filepath.Ext(name))
}

// generalPath takes out of a part's path the step and the metrics, and the numbers of
// shards whose completeness is checked by other means.
func generalPath(path, checkpoint string) string {
	dir, name := filepath.Split(path)
	switch {
	case strings.HasSuffix(name, ".distcp"), strings.HasSuffix(name, dcpMarker):
		name = "shards"
	case filepath.Base(dir) == "d", strings.Contains(dir, "ocdbt.process_"), filepath.Base(dir) == "array_metadatas":
		dir = shape(dir) // Orbax names its data by hashes, and by process
		name = "chunks"
	case rankTotal().MatchString(name):
		name = shape(name)
	default:
		name = strings.TrimSuffix(shardCount().ReplaceAllString(name, ""), ".index.json")
		name = strings.Replace(name, "pytorch_model.bin", "model.safetensors", 1)
	}
	path = dir + name
	return replaceNumbers(path, "#", func(start, end int) bool {
		if inFraction(path, start, end) || unitBefore(path, start, end) != numbered {
			return true
		}
		return !isRankAt(path, start) && hasNumber(checkpoint, path[start:end])
	})
}

func isRankAt(name string, start int) bool {
	word := wordBefore(name[:start])
	return word == "rank" || strings.HasSuffix(name[:start], "random_states_") || strings.HasSuffix(name[:start], "rng_state_")
}

// hasNumber reports whether name has a number of the same value as digits.
func hasNumber(name, digits string) bool {
	for start, end := nextNumber(name, 0); start < end; start, end = nextNumber(name, end) {
		if strings.TrimLeft(name[start:end], "0") == strings.TrimLeft(digits, "0") {
			return true
		}
	}
	return false
}

// A script may also save one step as several files side by side: model_200.pt and
// optimizer_200.pt, or one for each rank. Those files are companions.

// saveKey returns what the files of one save have in common: the step or the label.
func saveKey(name string) string {
	key := labelWords.firstIn(name)
	for start, end := nextNumber(name, 0); start < end; start, end = nextNumber(name, end) {
		if isCounter(name, start, end) && !isRankAt(name, start) {
			key += "#" + strings.TrimLeft(name[start:end], "0")
		}
	}
	return key
}

// companionsOf returns the optimizers' and ranks' files in f that have the given key.
func (f *folder) companionsOf(key string) []*candidate {
	if f.companions == nil {
		f.companions = map[string][]*candidate{}
		for c := range f.allFiles {
			if isOptimizerName(c.name) || hasRank(c.name) {
				key := saveKey(c.name)
				f.companions[key] = append(f.companions[key], c)
			}
		}
	}
	return f.companions[key]
}

// checkCompanions checks the other files of c's save, and notes an optimizer among them.
func (j *judge) checkCompanions(c *candidate) *flaw {
	var ranks []string
	for _, other := range c.dir.companionsOf(saveKey(c.name)) {
		isRank := shape(other.name) == shape(c.name) && hasRank(c.name)
		isOptimizer := c.content != fullState && isOptimizerName(other.name)
		if isRank {
			ranks = append(ranks, other.name)
		}
		if other == c || (!isRank && !isOptimizer) {
			continue
		}
		if _, flaw := checkFile(other.path(), j.verify); flaw != nil {
			return flaw.ofPart(other.name)
		}
		if isOptimizer {
			c.content = fullState
		}
	}
	if len(ranks) == 0 {
		return nil
	}
	return cmp.Or(checkNumbering(ranks), c.checkRankCount(len(ranks)))
}

// checkRankCount returns the flaw of a save with fewer ranks than every older one.
func (c *candidate) checkRankCount(ranks int) *flaw {
	own := saveKey(c.name)
	fewest := 0
	for key, files := range c.dir.companions {
		count := 0
		for _, other := range files {
			if key != own && other.time <= c.time && shape(other.name) == shape(c.name) {
				count++
			}
		}
		if count > 0 && (fewest == 0 || count < fewest) {
			fewest = count
		}
	}
	if ranks < fewest {
		return incomplete("it was saved by %d of the %d ranks that saved the older ones", ranks, fewest)
	}
	return nil
}
