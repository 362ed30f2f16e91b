package run

// A dispatcher may have a hundred thousand waiting jobs, and must not look at each of them
// whenever one starts. So it sorts them into lanes of jobs that differ only in their
// arguments. A lane is first in, first out, and only its first two jobs can be in line.
//
// With more lanes than places in line, the oldest might all wait for one busy GPU while a later
// one could start. So each kind of request gets a place before any gets a second, and the last
// few places go round the lanes that are left.

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
)

const (
	inLinePerLane  = 2
	inLineAtMost   = 32
	visitingPlaces = 4 // of those, when there are more lanes than that
)

// A laneKey is all that decides when and where a job can start.
type laneKey struct {
	request, dir, script, group string
	isSweep                     bool
	claim                       int64
	raised                      bool
	after                       *jobs.Submission // nil unless it has dependencies
}

func laneKeyOf(j *jobs.Job) laneKey {
	key := laneKey{j.Request, j.Dir, j.Script, j.Group, j.Sweep != "", j.Claim, j.Raised, nil}
	if len(j.After)+len(j.AfterAny) > 0 {
		key.after = j.Submission
	}
	return key
}

type lane struct {
	key     laneKey
	asked   *request
	waiting []entry // oldest first

	devices   []ledger.Device // nil until they are found
	unblocked time.Time       // when its dependencies were seen to be met; zero before
	notBefore time.Time       // after trouble that may pass
	trouble   string          // the last that was written to a log
}

// An entry keeps a job's arrival as it was when the job joined its lane.
type entry struct {
	job     *jobs.Job
	arrived int64
}

func compareEntries(a, b entry) int {
	return cmp.Or(cmp.Compare(a.arrived, b.arrived), cmp.Compare(a.job.ID, b.job.ID))
}

func (l *lane) jobs() []*jobs.Job {
	all := make([]*jobs.Job, len(l.waiting))
	for i, e := range l.waiting {
		all[i] = e.job
	}
	return all
}

// lanes holds a dispatcher's waiting jobs.
type lanes struct {
	byKey map[laneKey]*lane
	byJob map[string]position
}

type position struct {
	lane    *lane
	arrived int64
}

func newLanes() *lanes { return &lanes{byKey: map[laneKey]*lane{}, byJob: map[string]position{}} }

func (ls *lanes) add(j *jobs.Job) error {
	key := laneKeyOf(j)
	l := ls.byKey[key]
	if l == nil {
		asked, err := decodeRequest(j)
		if err != nil {
			return err
		}
		l = &lane{key: key, asked: asked}
		ls.byKey[key] = l
	}
	e := entry{j, j.Arrived}
	i, _ := slices.BinarySearchFunc(l.waiting, e, compareEntries)
	l.waiting = slices.Insert(l.waiting, i, e)
	ls.byJob[j.ID] = position{l, j.Arrived}
	return nil
}

// remove does nothing for a job that is in no lane.
func (ls *lanes) remove(j *jobs.Job) {
	at, found := ls.byJob[j.ID]
	if !found {
		return
	}
	delete(ls.byJob, j.ID)
	l := at.lane
	i, _ := slices.BinarySearchFunc(l.waiting, entry{j, at.arrived}, compareEntries)
	if i < len(l.waiting)/2 { // move the shorter side, which is mostly nothing
		copy(l.waiting[1:], l.waiting[:i])
		l.waiting[0] = entry{}
		l.waiting = l.waiting[1:]
	} else {
		l.waiting = slices.Delete(l.waiting, i, i+1)
	}
	if len(l.waiting) == 0 {
		delete(ls.byKey, l.key)
	}
}

// byTurn orders lanes by priority, and then by their oldest job.
func byTurn(a, b *lane) int {
	return cmp.Or(cmp.Compare(b.asked.Priority, a.asked.Priority), compareEntries(a.waiting[0], b.waiting[0]))
}

// shareOut returns the lanes that get a place in line on a turn, of which the first few keep theirs
// from turn to turn. The ready lanes are in the order of byTurn.
func shareOut(ready []*lane, turn int) (placed []*lane, lasting int) {
	if len(ready) <= inLineAtMost {
		return ready, len(ready)
	}
	type kind struct {
		request string
		claim   int64
	}
	counts := map[kind]int{}
	likeBefore := map[*lane]int{}
	for _, l := range ready {
		k := kind{l.key.request, l.key.claim}
		likeBefore[l] = counts[k]
		counts[k]++
	}
	ordered := slices.Clone(ready)
	slices.SortStableFunc(ordered, func(a, b *lane) int { return cmp.Compare(likeBefore[a], likeBefore[b]) })
	lasting = inLineAtMost - visitingPlaces
	placed = slices.Clone(ordered[:lasting])
	rest := ordered[lasting:]
	for i := range visitingPlaces {
		placed = append(placed, rest[(turn*visitingPlaces+i)%len(rest)])
	}
	return placed, lasting
}

// A pick is a job that should be in line.
type pick struct {
	job    *jobs.Job
	lane   *lane
	more   int  // how many wait behind it that are not in line
	visits bool // it is in line for this turn only
}

// pickForLine chooses among lanes that are in the order of byTurn. Each lane's first job comes
// before any lane's second. Calling room tells how many more jobs of a lane's group may run.
func pickForLine(ready []*lane, room func(*lane) int, turn int) []pick {
	ready = slices.DeleteFunc(slices.Clone(ready), func(l *lane) bool { return room(l) <= 0 })
	ready, lasting := shareOut(ready, turn)
	var picks []pick
	taken := map[string]int{} // by group
	last := map[*lane]int{}   // the index of each lane's last pick
	for depth := range inLinePerLane {
		for i, l := range ready {
			if len(picks) == inLineAtMost {
				return picks
			}
			before, hasFirst := last[l]
			if depth >= len(l.waiting) || (depth > 0 && !hasFirst) || taken[l.key.group] >= room(l) {
				continue
			}
			if hasFirst {
				picks[before].more = 0
			}
			taken[l.key.group]++
			last[l] = len(picks)
			picks = append(picks, pick{l.waiting[depth].job, l, len(l.waiting) - depth - 1, i >= lasting})
		}
	}
	return picks
}
