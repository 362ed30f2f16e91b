package jobs

// A view is the journal folded into jobs. Of a job's revisions the one with the highest
// number counts, and of two with the same number, the earlier in the file.
//
// That rule is also how a job is changed without a lock, which a suspended process could
// keep and which some network file systems lack. A writer appends the revision after the
// one that it saw, and reads on. If another with that number came first, its own is void,
// and it decides again. So of a cancel and a start, or of two starts, exactly one happens.

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"time"
)

// remoteEvery is how often a view reads what other machines have written.
const remoteEvery = 2 * time.Second

// A View is the jobs of a store as last read. It is not safe for concurrent use.
type View struct {
	store  Store
	author string // marks this view's own revisions

	jobs       map[string]*Job
	unfinished map[string]*Job // by their stored state
	order      []*Job          // as submitted
	sorted     bool

	offsets    map[journal]int64 // how far each file has been read
	readRemote time.Time
	only       *Job // if not nil, the view follows this job alone

	users  map[string]int // how many jobs keep each environment
	unused []string       // the environments that have lost their last job

	lean *lean // nil unless the view forgets the jobs that are over
}

func (s Store) newView() *View {
	return &View{
		store:      s,
		author:     rand.Text()[:8],
		jobs:       map[string]*Job{},
		unfinished: map[string]*Job{},
		offsets:    map[journal]int64{},
		users:      map[string]int{},
	}
}

// Load reads the whole store. One that does not exist is empty.
func (s Store) Load() (*View, error) {
	v := s.newView()
	for _, j := range s.version1Jobs() {
		v.add(j)
	}
	return v, v.Refresh()
}

// Store returns the store that the view reads.
func (v *View) Store() Store { return v.store }

// Job returns the job with an id, or nil.
func (v *View) Job(id string) *Job {
	j := v.jobs[id]
	if j == nil || j.hasExpired(time.Now()) {
		return nil
	}
	return j
}

// Jobs returns the jobs that have not expired, in the order of submission.
func (v *View) Jobs() []*Job {
	if !v.sorted {
		slices.SortStableFunc(v.order, func(a, b *Job) int { return a.Submitted.Compare(b.Submitted) })
		v.sorted = true
	}
	expiry := time.Now().Add(-Keep)
	return slices.DeleteFunc(slices.Clone(v.order), func(j *Job) bool { return j.endedBefore(expiry) })
}

// Unfinished returns the jobs that are not over, in no order.
func (v *View) Unfinished() []*Job {
	return slices.DeleteFunc(slices.Collect(maps.Values(v.unfinished)), func(j *Job) bool { return j.State.Over() })
}

// Read takes in what has been stored since the last time. Unlike [View.Refresh] it costs
// nothing for the jobs that have not changed, and does not notice a wrapper's death.
func (v *View) Read() error {
	journals, err := v.journals()
	if err == nil {
		err = v.readJournals(journals)
	}
	if err != nil {
		return fmt.Errorf("cannot read your jobs: %w", err)
	}
	return nil
}

// journals lists the files that are due to be read.
func (v *View) journals() ([]journal, error) {
	if v.only != nil {
		return []journal{ownJournal(v.only.day)}, nil
	}
	days, err := v.store.days()
	if err != nil {
		return nil, err
	}
	if time.Since(v.readRemote) >= remoteEvery {
		v.readRemote = time.Now()
		return v.store.journalsOf(days)
	}
	var journals []journal
	for _, day := range days {
		journals = append(journals, ownJournal(day))
	}
	return journals, nil
}

func (s Store) journalsOf(days []string) ([]journal, error) {
	var journals []journal
	for _, day := range days {
		boots, err := s.names(journalFolder, day)
		if err != nil {
			return nil, err
		}
		for _, boot := range boots {
			journals = append(journals, journal{day, boot})
		}
	}
	return journals, nil
}

// A reading is one pass over new lines. It first finds each job's newest revision, and
// then decodes only those.
type reading struct {
	*View
	touched []*Job   // the jobs that are new, or have an unread revision
	early   []string // revisions that came before their submission, which another file holds
}

func (v *View) readJournals(journals []journal) error {
	r := reading{View: v}
	var failure error
	for _, file := range journals {
		next, err := v.store.scan(file, v.offsets[file], func(fields []byte) { r.take(fields, file.day) })
		v.offsets[file] = next
		failure = cmp.Or(failure, err)
	}
	for _, fields := range r.early {
		r.offer(fields)
	}
	for _, j := range r.touched {
		if j.unread != "" {
			v.replace(j, readRevision(j.unread, j.Submission))
		}
		v.index(j)
		j.unread = ""
		j.touched = false
	}
	return failure
}

func (r *reading) take(line []byte, day string) {
	if r.only != nil && !bytes.Contains(line[:min(len(line), 64)], []byte(r.only.ID)) {
		return
	}
	fields := string(line)
	c, kind := newReader(fields)
	switch {
	case kind == revisionLine:
		if !r.offer(fields) {
			r.early = append(r.early, fields)
		}
	case kind == submissionLine && r.only == nil:
		for _, j := range readSubmission(&c, day) {
			if r.insert(j) {
				r.touch(j)
			}
		}
	}
}

func (r *reading) touch(j *Job) {
	if !j.touched {
		j.touched = true
		r.touched = append(r.touched, j)
	}
}

// offer keeps a revision if it is the newest of its job, and reports whether that job is known.
func (r *reading) offer(fields string) (known bool) {
	c, _ := newReader(fields)
	var h heading
	h.fields(&c)
	j := r.jobs[h.id]
	if j == nil {
		return r.lean.noteRevision(h)
	}
	if h.number <= j.Number {
		return true
	}
	r.touch(j)
	j.Number = h.number
	j.unread = fields
	if h.author == r.author {
		j.changed = true
	}
	return true
}

func (v *View) add(j *Job) {
	if v.insert(j) {
		v.index(j)
	}
}

// insert reports whether the job is new. If so, the caller must index it.
func (v *View) insert(j *Job) (isNew bool) {
	if v.jobs[j.ID] != nil || v.lean.hasForgotten(j.ID) {
		return false // its line was read again
	}
	v.jobs[j.ID] = j
	v.countUser(j.Environment, 1)
	if v.lean == nil {
		v.order = append(v.order, j)
		v.sorted = false
	}
	return true
}

func (v *View) countUser(environment string, change int) {
	if environment == "" {
		return
	}
	v.users[environment] += change
	if v.users[environment] == 0 {
		delete(v.users, environment)
		v.unused = append(v.unused, environment)
	}
}

// replace gives a job a newer revision. The caller must then index it.
func (v *View) replace(j *Job, r Revision) {
	if r.Environment != j.Environment {
		v.countUser(r.Environment, 1)
		v.countUser(j.Environment, -1)
	}
	j.Revision = r
	j.stored = r.State
}

func (v *View) index(j *Job) {
	if j.stored.Over() {
		delete(v.unfinished, j.ID)
	} else {
		v.unfinished[j.ID] = j
	}
	v.lean.noteChange(j)
}

// Submit stores jobs, all or none, under one submission and with first as their state. It
// returns a view that follows the first of them.
func (s Store) Submit(submission Submission, jobs []*Job, first Revision) (*View, error) {
	submission.Submitted = time.Now()
	submission.day = dayOf(submission.Submitted)
	submission.firstRequest = first.Request
	first.At = submission.Submitted
	for _, j := range jobs {
		j.Submission = &submission
		j.Revision = first
		j.stored = first.State
	}
	offset, err := s.appendNew(submission.day, appendSubmission(nil, jobs), !first.Attached)
	if err != nil {
		return nil, err
	}
	return s.follow(jobs[0], offset), nil
}

func (s Store) follow(j *Job, offset int64) *View {
	v := s.newView()
	v.add(j)
	v.only = j
	v.offsets[ownJournal(j.day)] = offset
	return v
}

// Change lets edit turn a copy of each job's revision into the next one, or decline by
// returning false. If another process changes the job first, edit is asked again. Change
// returns the jobs that it changed.
func (v *View) Change(jobs []*Job, edit func(j *Job, next *Revision) bool) (changed []*Job, err error) {
	for len(jobs) > 0 {
		tried, err := v.propose(jobs, edit)
		err = cmp.Or(err, v.Read())
		jobs = nil
		for _, attempt := range tried {
			switch j := attempt.job; {
			case j.changed:
				changed = append(changed, j)
			case j.Number >= attempt.number:
				jobs = append(jobs, j)
			case err == nil:
				err = fmt.Errorf("the record of job %s has been deleted: %w", j.ID, fs.ErrNotExist)
			}
		}
		if err != nil {
			return changed, err
		}
	}
	return changed, nil
}

// A proposal is a revision that was appended, and may have come too late.
type proposal struct {
	job    *Job
	number int
}

func (v *View) propose(jobs []*Job, edit func(*Job, *Revision) bool) (tried []proposal, err error) {
	lines := map[string][]byte{} // by day
	now := time.Now()
	for _, j := range jobs {
		next := j.Revision
		if j.IsVersion1() || !edit(j, &next) {
			continue
		}
		next.Number = j.Number + 1
		next.At = now
		if next.State == Blocked {
			next.State = Waiting
		}
		j.changed = false
		lines[j.day] = appendRevision(lines[j.day], j, next, v.author)
		tried = append(tried, proposal{j, next.Number})
	}
	for day, data := range lines {
		err = errors.Join(err, v.store.appendChanges(day, data))
	}
	return tried, err
}

// Export returns a job in the form that [Store.Import] takes, for its wrapper.
func (v *View) Export(j *Job) []byte {
	alone := *j
	alone.State = j.stored
	submission := *j.Submission
	submission.After = nil // they are met, and may be very many
	submission.AfterAny = nil
	alone.Submission = &submission
	head := fmt.Appendf(nil, "%s %d %d\n", j.day, v.offsets[ownJournal(j.day)], j.Number)
	return appendSubmission(head, []*Job{&alone})
}

// Import returns a view that follows an exported job, without reading the rest of the store.
func (s Store) Import(exported []byte) (*View, *Job, error) {
	head, line, _ := bytes.Cut(exported, []byte("\n"))
	var day string
	var offset int64
	var revision int
	_, err := fmt.Sscan(string(head), &day, &offset, &revision)
	fields, ok := checked(line)
	c, _ := newReader(string(fields))
	jobs := readSubmission(&c, day)
	if err != nil || !ok || len(jobs) != 1 {
		return nil, nil, errors.New("the dispatcher sent no job")
	}
	jobs[0].Number = revision
	return s.follow(jobs[0], offset), jobs[0], nil
}

// Attempts returns every attempt of a job, oldest first.
func (v *View) Attempts(j *Job) ([]Attempt, error) {
	latest := make([]Revision, j.Attempts) // the last revision that speaks of each
	keep := func(r Revision) {
		if i := r.Attempts - 1; i >= 0 && i < len(latest) && r.Number >= latest[i].Number {
			latest[i] = r
		}
	}
	keep(j.Revision)
	if j.Attempts > 1 {
		journals, err := v.store.journalsOf([]string{j.day})
		start := []byte(strings.Join([]string{"", revisionLine, j.ID, ""}, "\t"))
		for _, file := range journals {
			_, failure := v.store.scan(file, 0, func(fields []byte) {
				if bytes.Index(fields, start) == bytes.IndexByte(fields, '\t') {
					keep(readRevision(string(fields), j.Submission))
				}
			})
			err = cmp.Or(err, failure)
		}
		if err != nil {
			return nil, err
		}
	}
	attempts := make([]Attempt, len(latest))
	for i, r := range latest {
		attempts[i] = r.Last
	}
	return attempts, nil
}
