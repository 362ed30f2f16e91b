package ckpt

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

// A search has three stages. The scan reads names and times (scan.go). The collector
// decides which files and folders are candidates (collect.go). The judge opens them,
// newest first, until one can be resumed from (judge.go).

func search(root string, o Options, judgeAll bool) (Result, error) {
	order, err := o.By.comparer()
	if err != nil {
		return Result{}, err
	}
	match, err := newMatcher(o.Patterns)
	if err != nil {
		return Result{}, err
	}
	k, err := collect(root, match)
	if errors.Is(err, fs.ErrNotExist) {
		return Result{}, missingRoot(root)
	} else if err != nil {
		return Result{}, fmt.Errorf("ckpt: %w", err)
	}

	j := &judge{verify: o.Verify, cwd: k.cwd, warnings: k.warnings}
	last := j.choose(k.found, order)
	var judged []*candidate
	for _, c := range k.found {
		if judgeAll || c == last || c.flaw != nil {
			j.judge(c)
			if !c.ignored {
				judged = append(judged, c)
			}
		}
	}
	sortNewestFirst(judged, order)
	r := Result{Warnings: j.warnings}
	if judgeAll {
		r.Warnings = append(r.Warnings, j.disagreements(judged)...)
	} else if last != nil {
		r.Warnings = append(r.Warnings, j.disagreements(last.rivals(k.found))...)
	}
	for _, c := range judged {
		r.Checkpoints = append(r.Checkpoints, j.export(c))
	}
	if last == nil {
		return r, explainNoAnswer(root, k, len(judged))
	}
	r.Last = j.export(last)
	return r, nil
}

func explainNoAnswer(root string, k *collector, broken int) error {
	if broken > 0 {
		return fmt.Errorf("%w in %s, only %s; restore one, or train into another folder to start afresh",
			ErrBroken, root, text.Count(broken, "broken one"))
	}
	if k.match.isDefault {
		if saved := findSavedTensors(k); len(saved) > 0 {
			return unknownLayoutError(root, k.root, saved)
		}
	}
	return fmt.Errorf("%w in %s", ErrNone, root)
}

// missingRoot returns the error for a root that does not exist. Behind a dangling
// link there may be a disk that is not mounted, so that is no first run.
func missingRoot(root string) error {
	for path := filepath.Clean(root); path != filepath.Dir(path); path = filepath.Dir(path) {
		if _, err := os.Stat(path); err == nil {
			break
		}
		if target, err := os.Readlink(path); err == nil {
			return fmt.Errorf("ckpt: cannot search %s: %s is a link to %s, which does not exist; mount or create that folder",
				root, path, target)
		}
	}
	return errtext.Newf(fs.ErrNotExist, "%w: the folder %s does not exist", ErrNone, root)
}

// choose returns the candidate to resume from, or nil.
func (j *judge) choose(found []*candidate, order comparer) *candidate {
	last := newest(found, order, j.isUsable)
	if last == nil || last.content != weightsOnly {
		return last
	}
	full := j.newestFull(found, order, j.runOf(last.dir))
	if full == nil {
		if j.facts[last].fromLightning {
			j.warnf("%s holds only weights, so Lightning can load it but not resume training from it", last.resumePath())
		}
		return last
	}
	j.warnf("passed over %s, which holds only weights", last.resumePath())
	return full
}

// maxWeightsOnly is how many checkpoints of one series may turn out to hold only
// weights before the older ones are taken to be the same.
const maxWeightsOnly = 64

// newestFull returns the newest checkpoint of a run that has the optimizer's state.
func (j *judge) newestFull(found []*candidate, order comparer, run string) *candidate {
	inRun := map[string]bool{}
	found = slices.DeleteFunc(slices.Clone(found), func(c *candidate) bool {
		same, known := inRun[c.dir.path]
		if !known {
			other := j.runOf(c.dir)
			same = isWithin(run, other) || isWithin(other, run)
			inRun[c.dir.path] = same
		}
		return !same
	})
	tried := map[[2]string]int{}
	return newest(found, order, func(c *candidate) bool {
		series := [2]string{c.series(), shape(c.name)}
		if tried[series] >= maxWeightsOnly || !j.isUsable(c) {
			return false
		}
		tried[series]++
		return c.content == fullState
	})
}

// runOf returns the folder of the run whose checkpoints dir holds: run/checkpoints,
// run/best and run/step_5 all belong to run.
func (j *judge) runOf(dir *folder) string {
	path := absolute(j.cwd, dir.path)
	for storeWords.covers(filepath.Base(path)) || isStepName(filepath.Base(path)) {
		path = filepath.Dir(path)
	}
	return path
}
