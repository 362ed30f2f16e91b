package jobs

// A dispatcher lives long and must stay small, whatever the store holds. So its view
// forgets each job that is over, but for how it ended. When such a job is retried, the
// view is out of date and must be loaded again.

import (
	"slices"
	"strings"
)

// lean is the part of a view that forgets. Its methods do nothing on nil.
type lean struct {
	ended     map[string]ending
	changes   []*Job
	outOfDate bool
}

type ending struct {
	number int32 // of the last revision
	done   bool
}

// LoadLean is [Store.Load] for a dispatcher. The view offers no [View.Jobs], and reports
// its changes through [View.TakeChanges].
func (s Store) LoadLean() (*View, error) {
	v, err := s.Load()
	if err != nil {
		return nil, err
	}
	v.lean = &lean{ended: map[string]ending{}, changes: v.order}
	v.order = nil
	return v, nil
}

// TakeChanges returns the jobs that are new or have changed since the last call, and
// forgets those that are over. The view must come from [Store.LoadLean].
func (v *View) TakeChanges() []*Job {
	changes := v.lean.changes
	v.lean.changes = nil
	forgotten := 0
	for _, j := range changes {
		if j.stored.Over() && v.jobs[j.ID] == j {
			v.lean.ended[strings.Clone(j.ID)] = ending{int32(j.Number), j.stored == Done}
			delete(v.jobs, j.ID)
			forgotten++
		}
	}
	if forgotten > max(1000, len(v.jobs)) { // a map keeps its size after deletions
		v.jobs = shrunk(v.jobs)
		v.unfinished = shrunk(v.unfinished)
	}
	return slices.Compact(changes)
}

func shrunk(jobs map[string]*Job) map[string]*Job {
	small := make(map[string]*Job, len(jobs))
	for id, j := range jobs {
		small[id] = j
	}
	return small
}

// OutOfDate reports whether a job that the view has forgotten has changed since.
func (v *View) OutOfDate() bool { return v.lean != nil && v.lean.outOfDate }

func (l *lean) noteChange(j *Job) {
	if l != nil {
		l.changes = append(l.changes, j)
	}
}

func (l *lean) hasForgotten(id string) bool {
	if l == nil {
		return false
	}
	_, forgotten := l.ended[id]
	return forgotten
}

// noteRevision takes a revision of a job that the view lacks, and reports whether it has
// forgotten that job.
func (l *lean) noteRevision(h heading) (forgotten bool) {
	if !l.hasForgotten(h.id) {
		return false
	}
	if h.number > int(l.ended[h.id].number) {
		l.outOfDate = true
	}
	return true
}

// stateOf returns a job's state, or "" if it has expired. A forgotten job is Done or Failed.
func (v *View) stateOf(id string) State {
	switch j := v.jobs[id]; {
	case j != nil:
		return j.State
	case !v.lean.hasForgotten(id):
		return ""
	case v.lean.ended[id].done:
		return Done
	}
	return Failed
}
