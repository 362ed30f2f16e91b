package ckpt

import (
	"fmt"
	"path/filepath"
	"strings"
)

// A judge opens candidates and decides whether a framework could resume from them.
// Each is opened once.
type judge struct {
	verify   bool // compare data with checksums
	cwd      string
	facts    map[*candidate]facts // of the files that were opened
	warnings []string
}

func (j *judge) isUsable(c *candidate) bool {
	j.judge(c)
	return c.flaw == nil && !c.ignored
}

// judge sets c's flaw and content, or finds that it is no checkpoint.
func (j *judge) judge(c *candidate) {
	if c.judged {
		return
	}
	c.judged = true
	if c.flaw == nil {
		c.flaw = checkUnfinishedMark(c)
	}
	if c.folder != nil {
		j.judgeFolder(c)
	} else {
		j.judgeFile(c)
	}
}

// checkUnfinishedMark looks for the empty file that NeMo keeps beside a checkpoint
// while it writes it. With model parallelism the checkpoint is one folder further down.
func checkUnfinishedMark(c *candidate) *flaw {
	dir := c.dir.path
	if c.folder == nil && hasRank(c.dir.name()) {
		dir = filepath.Dir(dir)
	}
	mark := strings.TrimSuffix(strings.TrimSuffix(c.name, ckptSuffix), "-EMA") + "-unfinished"
	if exists(filepath.Join(dir, mark)) {
		return incomplete("%s lies beside it", mark)
	}
	return nil
}

func (j *judge) judgeFile(c *candidate) {
	var f facts
	if c.flaw == nil {
		f, c.flaw = checkFile(c.path(), j.verify)
	}
	if c.flaw != nil {
		// Nothing says what it held, so it counts unless its name is another thing's.
		c.ignored = !c.named && !isCheckpointName(c.name) && !mayBeWeights(c.name)
		return
	}
	isDownload := downloadWords.anyIn(c.dir.name()) && !f.hasOptimizer && !strings.HasSuffix(c.name, ckptSuffix)
	c.ignored = !c.named && (isDownload || !f.isCheckpoint(c.name))
	if c.ignored {
		return
	}
	if j.facts == nil {
		j.facts = map[*candidate]facts{}
	}
	j.facts[c] = f
	c.content = f.content()
	if !f.hasWeights && isOptimizerName(c.name) {
		c.content = weightsOnly // half of a pair, and the other half is the one to name
		return
	}
	c.flaw = j.checkCompanions(c)
}

func (j *judge) judgeFolder(c *candidate) {
	if c.flaw != nil && c.folder.known {
		return
	}
	if c.flaw == nil {
		c.flaw = j.checkAlone(c)
	}
	if c.flaw == nil {
		c.flaw = j.checkAgainstSiblings(c)
	}
	// A folder of samples that lacks one is no broken checkpoint.
	hasTensors := len(c.inventory().tensorFiles()) > 0
	isNamedSo := c.named || c.folder.known || isTrainerName(c.name) || strings.HasSuffix(c.name, ckptSuffix)
	if c.flaw != nil {
		c.ignored = !hasTensors && !isNamedSo
	} else {
		c.ignored = !c.named && !c.folder.known
	}
}

// export is [candidate.export] with the step that was found inside a file.
func (j *judge) export(c *candidate) Checkpoint {
	out := c.export()
	if f := j.facts[c]; out.Step < 0 && f.hasStep {
		out.Step = f.step
	}
	return out
}

func (j *judge) warnf(format string, args ...any) {
	j.warnings = append(j.warnings, fmt.Sprintf(format, args...))
}
