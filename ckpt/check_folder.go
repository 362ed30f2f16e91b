package ckpt

import (
	"bufio"
	"encoding/json"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/text/textfile"
)

// A marker says only that a save came to its end. An interrupted copy, a full disk or
// a rank that died may still have left parts out, so each part is checked as well.
// Frameworks nest (Trainer holds DeepSpeed's folder, accelerate holds DCP's), so the
// same checks run in every folder of a checkpoint, chosen by the names there.

// A folderCheck is the check of one folder checkpoint, and what it has learnt so far.
type folderCheck struct {
	root   string
	layout layout
	verify bool

	hasWeights   bool
	hasOptimizer bool
	hasKnownPart bool // one that is a checkpoint by its own name, content or layout
	hasUnknown   bool // a part in a format that says nothing about its content
}

// checkAlone returns what is wrong with a folder checkpoint, whatever its siblings have.
func (j *judge) checkAlone(c *candidate) *flaw {
	if c.folder.checked {
		return c.folder.ownFlaw
	}
	c.folder.checked = true
	if c.folder.tracked != nil {
		c.folder.ownFlaw = j.checkTracked(c)
		return c.folder.ownFlaw
	}
	check := folderCheck{root: c.path(), layout: c.folder.layout, verify: j.verify}
	c.folder.ownFlaw = check.run(c.inventory())
	c.folder.known = c.folder.known || check.hasKnownPart || (check.hasOptimizer && check.hasWeights)
	switch {
	case check.hasOptimizer:
		c.content = fullState
	case check.hasWeights && !check.hasUnknown:
		c.content = weightsOnly
	}
	return c.folder.ownFlaw
}

// checkTracked checks the subfolder that c's tracker names. The framework would load
// no other, so an older one can only be offered as the remedy.
func (j *judge) checkTracked(c *candidate) *flaw {
	step := c.folder.tracked
	problem := missing(step.name)
	if exists(step.path()) {
		j.judge(step)
		problem = step.flaw.ofPart(step.name)
	}
	c.content = step.content
	if problem == nil {
		return nil
	}
	for _, older := range slices.Backward(step.olderSiblings()) {
		if j.isUsable(older) {
			return &flaw{Incomplete, problem.reason + "; " + older.name + " is whole, and --pattern '" + globOf(older.name) + "' picks it"}
		}
	}
	return problem
}

func (k *folderCheck) run(v *inventory) *flaw {
	if v.flaw != nil {
		return v.flaw
	}
	for _, sub := range v.listings {
		if flaw := k.checkListing(sub); flaw != nil && sub.dir == "." {
			return flaw
		} else if flaw != nil {
			return flaw.ofPart(sub.dir)
		}
	}
	top := v.top()
	l := k.layout
	isFrameworks := l == huggingFace || l == accelerate || l == peft || l == megatron
	needsWeights := isFrameworks || (l == otherFolder && k.hasOptimizer)
	switch {
	case l == orbax:
		k.hasUnknown = true
		return checkOrbax(k.root, v)
	case v.lastWritten() == 0:
		return incomplete("it holds no files")
	case l == deepSpeed && top.signs.has(deepSpeedStates) && !hasModelStates(k.root):
		return incomplete("it has no model states")
	case needsWeights && !k.hasWeights:
		return incomplete("the model's weights are missing")
	case l == huggingFace && !top.signs.has(deepSpeedLatest) && slices.ContainsFunc(v.listings[1:], isDeepSpeedStep):
		return missing(deepSpeedTracker)
	}
	return nil
}

func isDeepSpeedStep(l listing) bool { return l.signs.has(deepSpeedStates) }

// checkListing checks the files of one folder.
func (k *folderCheck) checkListing(l listing) *flaw {
	dir := filepath.Join(k.root, l.dir)
	if flaw := checkNumbering(l.names()); flaw != nil {
		return flaw
	}
	if flaw := checkPretrained(dir, l); flaw != nil {
		return flaw
	}
	if l.signs.has(deepSpeedLatest) {
		if tag := deepSpeedTag(dir); tag != "" && !hasModelStates(filepath.Join(dir, tag)) {
			return incomplete("%s names %s, which has no model states", deepSpeedTracker, tag)
		}
	}
	if l.signs.has(dcpShard) || (l.signs.has(dcpMetadata) && isDCPMetadata(filepath.Join(dir, dcpMarker))) {
		held, flaw := checkDCP(dir, l, k.verify)
		if flaw != nil {
			return flaw
		}
		isOptimizerPart := isOptimizerName(l.dir)
		k.hasKnownPart = true
		k.hasOptimizer = k.hasOptimizer || held == fullState || isOptimizerPart
		k.hasWeights = k.hasWeights || !isOptimizerPart
		k.hasUnknown = k.hasUnknown || held == unknownContent
	}
	k.hasKnownPart = k.hasKnownPart || l.signs.has(adapterFile|orbaxFile|deepSpeedStates)
	for _, e := range l.entries {
		if flaw := k.checkEntry(dir, l, e); flaw != nil {
			return flaw
		}
	}
	return nil
}

func (k *folderCheck) checkEntry(dir string, l listing, e entry) *flaw {
	path := filepath.Join(dir, e.name)
	switch {
	case e.isDir, strings.HasSuffix(e.name, ".distcp"):
		return nil
	case strings.HasSuffix(e.name, ".json"):
		return checkJSON(path, e.size).ofPart(e.name)
	case !isTensorName(e.name):
		return k.checkOtherFile(path, e)
	}
	f, flaw := checkFile(path, k.verify)
	if flaw != nil {
		return flaw.ofPart(e.name)
	}
	isOptimizerPart := isOptimizerName(e.name) || isOptimizerName(l.dir)
	isWeights := mayBeWeights(e.name) && !isOptimizerPart && (f.hasWeights || !f.hasOptimizer)
	k.hasOptimizer = k.hasOptimizer || isOptimizerPart || f.hasOptimizer
	k.hasWeights = k.hasWeights || isWeights || f.hasModel
	k.hasKnownPart = k.hasKnownPart || (f.parsed && f.isCheckpoint(e.name)) || (isWeights && f.hasModel)
	k.hasUnknown = k.hasUnknown || (isWeights && f.content() == unknownContent)
	return checkZeRO(l, e.name, f)
}

// checkOtherFile checks a file whose name promises no format. It may be a small mark or
// a chunk of an array of zeros, but if it is a tensor file it must be whole.
func (k *folderCheck) checkOtherFile(path string, e entry) *flaw {
	if k.layout != otherFolder || e.size < minFileSize || len(words(e.name)) == 0 {
		return nil
	}
	if _, flaw := checkFile(path, k.verify); flaw != nil && flaw.state != Unreadable {
		return flaw.ofPart(e.name)
	}
	if !isText(readStart(path, headSize)) && mayBeWeights(e.name) {
		k.hasWeights = true
		k.hasUnknown = true
	}
	return nil
}

// checkZeRO counts DeepSpeed's optimizer files for one file of model states. Each
// data-parallel rank writes one, and the loader needs them all.
func checkZeRO(l listing, name string, f facts) *flaw {
	rank, ok := strings.CutSuffix(name, "_model_states.pt")
	at := strings.Index(rank, "mp_rank_")
	if !ok || at < 0 {
		return nil
	}
	var written int64
	hasOwn := false
	for _, e := range l.entries {
		if strings.Contains(e.name, "zero_pp_rank_") && strings.HasSuffix(e.name, rank[at:]+"_optim_states.pt") {
			written++
			hasOwn = hasOwn || strings.HasSuffix(e.name, rank+"_optim_states.pt")
		}
	}
	switch {
	case written > 0 && !hasOwn:
		return missing(rank + "_optim_states.pt")
	case written > 0 && written < f.dataRanks:
		return incomplete("it has the optimizer states of %d of %d ranks", written, f.dataRanks)
	}
	return nil
}

// maxIndex bounds the index of a sharded model: about a million tensors.
const maxIndex = 128 << 20

// checkPretrained checks that the files of save_pretrained have what names them,
// and what they name.
func checkPretrained(dir string, l listing) *flaw {
	hasAdapter := l.has("adapter_model.safetensors") || l.has("adapter_model.bin")
	switch {
	case hasAdapter && !l.has(adapterConfig):
		return missing(adapterConfig)
	case !hasAdapter && l.has(adapterConfig) && !slices.ContainsFunc(l.names(), isWeightsName):
		return missing("adapter_model.safetensors")
	}
	for _, e := range l.entries {
		index := shardCount().ReplaceAllString(e.name, "") + ".index.json"
		if l.signs.has(trainerState) && shardCount().MatchString(e.name) && !l.has(index) && isPretrainedIndex(index) {
			return missing(index)
		}
		if !strings.HasSuffix(e.name, ".index.json") {
			continue
		}
		for _, shard := range readIndex(filepath.Join(dir, e.name)) {
			if _, flaw := statPart(dir, shard); flaw != nil && !l.has(strings.TrimSuffix(e.name, ".index.json")) {
				return flaw
			}
		}
	}
	return nil
}

func isWeightsName(name string) bool { return isTensorName(name) && mayBeWeights(name) }

func isPretrainedIndex(name string) bool {
	return name == "model.safetensors.index.json" || name == "pytorch_model.bin.index.json"
}

// readIndex returns the shards that an index names. checkJSON reports one that is cut.
func readIndex(path string) []string {
	f, err := openFile(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	_ = json.NewDecoder(textfile.NewReader(io.LimitReader(f, maxIndex))).Decode(&index)
	return slices.Compact(slices.Sorted(maps.Values(index.WeightMap)))
}

// checkJSON looks for a file that is zeros, or that opens an object or a list and does
// not close it. It only counts brackets, because Python writes NaN, which a parser
// would refuse.
func checkJSON(path string, size int64) *flaw {
	f, err := openFile(path)
	if err != nil {
		return unreadable(err)
	}
	defer f.Close()
	if size == 0 {
		return emptyFile
	}
	depth := 0
	quoted, escaped := false, false
	for r := bufio.NewReader(textfile.NewReader(f)); ; {
		c, err := r.ReadByte()
		switch {
		case err != nil && depth > 0:
			return truncatedFile
		case err != nil:
			return nil
		case c == 0:
			return &flaw{Corrupt, "corrupt: it has zeros in it"}
		case escaped:
			escaped = false
		case quoted && c == '\\':
			escaped = true
		case c == '"':
			quoted = !quoted
		case !quoted && (c == '{' || c == '['):
			depth++
		case !quoted && (c == '}' || c == ']'):
			depth--
		}
	}
}
