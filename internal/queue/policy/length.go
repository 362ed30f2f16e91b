package policy

// How long jobs take. Run times have a heavy tail: most runs of a command are short,
// a few last for days, and the longer one has lasted the longer it is likely to go on.
// So a guess is a mean, and everything that rests on one allows for that tail. A guess
// only ever orders jobs. It never ends one.

import (
	"slices"
	"time"
)

// History is how many of a command's latest runs [Learn] looks at.
const History = 100

const (
	// unknownLength is how many seconds a command that has never run is expected to take.
	unknownLength = 2 * 3600
	// priorRuns is how many runs that expectation counts for, beside the real ones.
	priorRuns = 1
	// People declare more time than they need. A job is expected to use between these parts of its limit.
	leastOfLimit = 1.0 / 4
	mostOfLimit  = 1.0 / 3
)

// A Run is an ended attempt of the same command: the same user, folder and script.
type Run struct {
	Took     time.Duration
	SameArgs bool // its arguments match too
	Failed   bool
}

// An Estimate is what earlier runs say about the next. The zero value says nothing.
type Estimate struct {
	Mean time.Duration `json:"mean"`
	Runs int           `json:"runs"`
}

// Learn returns the estimate that runs, oldest first, give. It prefers those that
// succeeded, and of those the ones with the same arguments.
func Learn(runs []Run) Estimate {
	runs = prefer(runs, func(r Run) bool { return !r.Failed })
	runs = prefer(runs, func(r Run) bool { return r.SameArgs })
	runs = runs[max(0, len(runs)-History):]
	if len(runs) == 0 {
		return Estimate{}
	}
	var sum float64
	for _, r := range runs {
		sum += float64(max(r.Took, 0))
	}
	return Estimate{Mean: time.Duration(sum / float64(len(runs))), Runs: len(runs)}
}

// prefer returns the runs that are wanted, or all of them if none is.
func prefer(runs []Run, wanted func(Run) bool) []Run {
	unwanted := func(r Run) bool { return !wanted(r) }
	if !slices.ContainsFunc(runs, wanted) || !slices.ContainsFunc(runs, unwanted) {
		return runs
	}
	return slices.DeleteFunc(slices.Clone(runs), unwanted)
}

// A Length is what is known of how long a job takes.
type Length struct {
	Limit    time.Duration // enforced; 0 if none
	Imposed  bool          // the limit is the administrator's default, and says nothing of this job
	Estimate Estimate
}

// Known reports whether anything is.
func (l Length) Known() bool { return l.isDeclared() || l.Estimate.Runs > 0 }

func (l Length) isDeclared() bool { return l.Limit > 0 && !l.Imposed }

// guess returns the expected run time in seconds. A few runs prove little, so their
// mean is drawn toward that of a command never seen.
func (l Length) guess() float64 {
	runs := float64(l.Estimate.Runs)
	mean := (runs*l.Estimate.Mean.Seconds() + priorRuns*unknownLength) / (runs + priorRuns)
	limit := l.Limit.Seconds()
	switch {
	case limit == 0:
		return mean
	case l.Imposed:
		return min(mean, limit)
	}
	return max(min(mean, limit*mostOfLimit), limit*leastOfLimit)
}

// remaining returns how many more seconds a job that has run for ran is expected to take:
// the rest of its guess, and as long again as it has run.
func (l Length) remaining(ran time.Duration) float64 {
	age := ran.Seconds()
	left := max(l.guess(), age)
	if l.Limit > 0 {
		return min(left, max(l.Limit.Seconds()-age, 0))
	}
	return left
}

// overrun returns by how many seconds a job that starts now is expected to outlast
// the next seconds.
func (l Length) overrun(seconds float64) float64 {
	mean := l.guess()
	beyond := func(t float64) float64 { // for a Pareto distribution with that mean
		part := mean / (mean + t)
		return mean * part * part
	}
	if l.Limit > 0 {
		return max(0, beyond(seconds)-beyond(l.Limit.Seconds()))
	}
	return beyond(seconds)
}

// likelyRemaining is remaining without its allowance for the tail: what a person would
// expect. A job that has outlasted its estimate should go on for as long again.
func (l Length) likelyRemaining(ran time.Duration) float64 {
	length := time.Hour
	switch {
	case l.Estimate.Runs > 0:
		length = l.Estimate.Mean
	case l.isDeclared():
		length = l.Limit
	}
	left := length - ran
	if left <= 0 {
		left = ran
	}
	if l.Limit > 0 {
		left = min(left, max(l.Limit-ran, 0))
	}
	return left.Seconds()
}
