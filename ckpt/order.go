package ckpt

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// A comparer is a total order on candidates, oldest first.
type comparer func(a, b *candidate) int

func (o Order) comparer() (comparer, error) {
	switch o {
	case ByTime:
		return byTime, nil
	case ByStep:
		return byStep, nil
	}
	return nil, fmt.Errorf("ckpt: unknown order %d: want ByTime or ByStep", o)
}

func byTime(a, b *candidate) int {
	if a.time != b.time {
		return cmp.Compare(a.time, b.time)
	}
	return byStep(a, b)
}

func byStep(a, b *candidate) int {
	if c := byProgress(a, b); c != 0 {
		return c
	}
	if a.time != b.time {
		return cmp.Compare(a.time, b.time)
	}
	return cmp.Or(compareNumbers(a.name, b.name, false), compareNumbers(a.dir.path, b.dir.path, false),
		strings.Compare(a.dir.path, b.dir.path), strings.Compare(a.name, b.name))
}

func byProgress(a, b *candidate) int {
	a.readStep()
	b.readStep()
	if a.progress == b.progress && a.progress.unit() == numbered {
		return compareNumbers(a.name, b.name, true)
	}
	return cmp.Compare(a.progress, b.progress)
}

// newest returns the greatest candidate that accept takes, or nil. It offers none
// below that one, and sorts found only if the very greatest is refused.
func newest(found []*candidate, order comparer, accept func(*candidate) bool) *candidate {
	var greatest *candidate
	for _, c := range found {
		if c.flaw == nil && (greatest == nil || order(c, greatest) > 0) {
			greatest = c
		}
	}
	if greatest == nil || accept(greatest) {
		return greatest
	}
	sortNewestFirst(found, order)
	if i := slices.IndexFunc(found, accept); i >= 0 {
		return found[i]
	}
	return nil
}

func sortNewestFirst(found []*candidate, order comparer) {
	slices.SortFunc(found, func(a, b *candidate) int { return order(b, a) })
}

// series returns the folder whose entries carry c's progress in their names.
// Steps are comparable within it; another folder may hold another experiment.
func (c *candidate) series() string {
	if c.dir.progress != 0 && c.progress == c.dir.progress {
		return filepath.Dir(c.dir.path)
	}
	return c.dir.path
}

// rivals returns c and the others in its series that could disagree with it:
// all but those that it beats by both time and progress.
func (c *candidate) rivals(found []*candidate) []*candidate {
	c.readStep()
	series := c.series()
	var rivals []*candidate
	for _, other := range found {
		if other.series() == series && (other.time >= c.time || c.progress.unit() == unknown || byProgress(other, c) > 0) {
			rivals = append(rivals, other)
		}
	}
	return rivals
}

// disagreements returns a warning for each series in which the checkpoint
// written last is not the furthest on, as after a restart from zero or a copy
// that lost the times.
func (j *judge) disagreements(found []*candidate) []string {
	bySeries := map[string][]*candidate{}
	for len(found) > 0 { // neighbours are mostly of one series
		series := found[0].series()
		n := 1
		for n < len(found) && found[n].series() == series {
			n++
		}
		bySeries[series] = append(bySeries[series], found[:n]...)
		found = found[n:]
	}
	var warnings []string
	for _, series := range bySeries {
		if w := j.disagreement(series); w != "" {
			warnings = append(warnings, w)
		}
	}
	slices.Sort(warnings)
	return warnings
}

// disagreement returns the warning for one series, or "". It overwrites series.
func (j *judge) disagreement(series []*candidate) string {
	if len(series) < 2 {
		return ""
	}
	series = slices.DeleteFunc(series, func(c *candidate) bool {
		c.readStep()
		return c.progress.unit() == unknown
	})
	latest := newest(series, byTime, j.isUsable)
	if latest == nil {
		return ""
	}
	series = slices.DeleteFunc(series, func(c *candidate) bool { return !c.isFurtherThan(latest) })
	furthest := newest(series, byStep, j.isUsable)
	if furthest == nil {
		return ""
	}
	return fmt.Sprintf("step order and time order disagree: %s was written last, but %s is further on",
		latest.describe(), furthest.describe())
}

// isFurtherThan reports whether both names count the same thing, and c's count is higher.
func (c *candidate) isFurtherThan(other *candidate) bool {
	if c.progress.unit() != other.progress.unit() || byProgress(c, other) <= 0 {
		return false
	}
	return c.progress.unit() != numbered || shape(c.name) == shape(other.name)
}

func (c *candidate) describe() string {
	switch c.progress.unit() {
	case steps:
		return fmt.Sprintf("%s (step %d)", c.path(), c.progress.count())
	case epochs:
		return fmt.Sprintf("%s (epoch %d)", c.path(), c.progress.count())
	}
	return c.path()
}
