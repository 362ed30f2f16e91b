package run

// Finding the jobs that a command names.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/users"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

// Jobs is the user's jobs, as the commands that list them and act on them see them.
type Jobs struct {
	*jobs.View
	note    func(string)
	revived time.Time
}

// Open reads the user's jobs, and starts a dispatcher if some wait for one that was killed.
// Remarks for the user go to note.
func Open(note func(string)) (*Jobs, error) {
	store, err := jobs.DefaultStore()
	if err != nil {
		return nil, err
	}
	view, err := store.Load()
	if err != nil {
		return nil, err
	}
	js := &Jobs{View: view, note: note}
	js.revive()
	return js, nil
}

func (js *Jobs) revive() {
	js.revived = time.Now()
	seen := map[jobs.Site]bool{}
	for _, j := range js.Unfinished() {
		if !j.State.Queued() || j.Attached || j.IsVersion1() || seen[j.Site] {
			continue
		}
		seen[j.Site] = true
		if !j.Site.IsHere() || js.Store().Dispatcher(j.Site).IsAlive() {
			continue
		}
		if _, err := startDispatcherFor(js.Store(), j); err != nil {
			js.note(err.Error())
		}
	}
}

// poll keeps the view up to date until done says so or ctx ends.
func (js *Jobs) poll(ctx context.Context, done func() (bool, error)) error {
	const shortest, longest = 2 * time.Millisecond, 100 * time.Millisecond
	for pause := shortest; ; pause = min(pause*5/4, longest) {
		if finished, err := done(); finished || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
		began := time.Now()
		if err := js.Refresh(); err != nil {
			return err
		}
		if time.Since(js.revived) > tick {
			js.revive()
		}
		time.Sleep(min(20*time.Since(began), tick)) // so that a large store takes little of a core
	}
}

// IDs returns the ids as they were printed, from what was typed or pasted. A list in
// one variable comes as one word from zsh.
func IDs(args []string) []string {
	return strings.Fields(strings.ToLower(strings.ReplaceAll(strings.Join(args, " "), ",", " ")))
}

// Find returns one of this user's jobs, by an id from [IDs].
func (js *Jobs) Find(id string) (*jobs.Job, error) {
	if j := js.Job(id); j != nil {
		return j, nil
	}
	if j := js.isGroup(id); j != nil {
		return nil, fmt.Errorf("%s is a group, not a job; 'berth ls --group %[1]s' lists its ids, and wait and retry take --group too",
			ShellWord(j.Group))
	}
	switch live, listed := liveLease(id); {
	case !listed:
		return nil, fmt.Errorf("no such job: %q is not in %s, where yours are kept for %d days after they end%s",
			id, js.Store().Dir(), jobs.Keep/(24*time.Hour), Offer(js.Known(), id))
	case live.UID != os.Geteuid():
		return nil, fmt.Errorf("job %s belongs to another user (%s), and its log and status are private", id, users.Name(live.UID))
	}
	return nil, fmt.Errorf("%s has no record here: it is a program's own claim, or a job with another XDG_STATE_HOME", id)
}

// isGroup returns a job whose group has a name, or nil.
func (js *Jobs) isGroup(name string) *jobs.Job {
	for _, j := range js.Jobs() {
		if j.Group != "" && strings.EqualFold(j.Group, name) {
			return j
		}
	}
	return nil
}

// FindAll is [Jobs.Find] for several ids, each once.
func (js *Jobs) FindAll(ids []string) ([]*jobs.Job, error) {
	var found []*jobs.Job
	seen := map[string]bool{}
	for _, id := range ids {
		j, err := js.Find(id)
		if err != nil {
			return nil, err
		}
		if !seen[id] {
			found = append(found, j)
		}
		seen[id] = true
	}
	return found, nil
}

// Group returns the jobs of a group, oldest first. It is an error if there are none.
func (js *Jobs) Group(name string) ([]*jobs.Job, error) {
	name = strings.TrimSpace(name)
	members := slices.DeleteFunc(js.Jobs(), func(j *jobs.Job) bool { return j.Group != name || name == "" })
	if len(members) > 0 {
		return members, nil
	}
	return nil, fmt.Errorf("you have no group %q%s", name, js.offerGroups())
}

// Groups returns the names of the user's groups, newest first.
func (js *Jobs) Groups() (names []string) {
	seen := map[string]bool{"": true}
	for _, j := range slices.Backward(js.Jobs()) {
		if !seen[j.Group] {
			names = append(names, j.Group)
		}
		seen[j.Group] = true
	}
	return names
}

func (js *Jobs) offerGroups() string {
	names := js.Groups()
	if len(names) == 0 {
		return ""
	}
	return "; your latest groups: " + strings.Join(names[:min(len(names), mostOffered)], ", ")
}

// resolveDependencies turns --after and --after-any into ids. A group stands for the jobs that
// it has now, so no job can come to wait for itself.
func (js *Jobs) resolveDependencies(flags *Submitting, s *jobs.Submission) (err error) {
	s.After, err = js.resolve("--after", flags.After)
	if err != nil {
		return err
	}
	s.AfterAny, err = js.resolve("--after-any", flags.AfterAny)
	if err != nil {
		return err
	}
	enclosing := os.Getenv(ledger.EnvLease)
	if !flags.Detaches() && slices.Contains(slices.Concat(s.After, s.AfterAny), enclosing) {
		return fmt.Errorf("this runs inside job %s, which cannot end before it does; add --detach", enclosing)
	}
	return nil
}

func (js *Jobs) resolve(flag string, values []string) (ids []string, err error) {
	for _, value := range values {
		names := []string{value}
		if _, err := js.Group(value); err != nil {
			names = strings.Fields(strings.ReplaceAll(value, ",", " "))
		}
		if len(names) == 0 {
			return nil, fmt.Errorf("%s is empty; give a job's id or a group", flag)
		}
		for _, name := range names {
			if j := js.Job(strings.ToLower(name)); j != nil {
				ids = append(ids, j.ID)
				continue
			}
			members, err := js.Group(name)
			if err != nil {
				return nil, fmt.Errorf("%s: you have no job or group %q%s%s", flag, name, Offer(js.Known(), name), js.offerGroups())
			}
			for _, j := range members {
				ids = append(ids, j.ID)
			}
		}
	}
	return ids, nil
}

// describe gives "k3xw7mpa (train.py)".
func (js *Jobs) describe(id string) string {
	if j := js.Job(id); j != nil {
		return fmt.Sprintf("%s (%s)", id, j.Name)
	}
	return id
}

func (js *Jobs) dependencyError(id string) error { return dependencyError(id, js.describe(id)) }

func dependencyError(id, described string) error {
	return errtext.Newf(errDependency, "this job does not start, because job %s did not succeed; see 'berth show %s'", described, id)
}

// liveLease looks an id up in the ledger.
func liveLease(id string) (ledger.Job, bool) {
	live, _ := ledger.New(ledger.DefaultDir(), nil).Jobs()
	if i := slices.IndexFunc(live, func(j ledger.Job) bool { return j.ID == id }); i >= 0 {
		return live[i], true
	}
	return ledger.Job{}, false
}

// A Known job is one of this user's, as it is offered to someone who has lost its id.
type Known struct {
	ID, Name string
	Over     bool
}

// Known returns the user's jobs, newest first.
func (js *Jobs) Known() (known []Known) {
	for _, j := range slices.Backward(js.Jobs()) {
		known = append(known, Known{j.ID, j.Name, j.State.Over()})
	}
	return known
}

const mostOffered = 5

// Offer returns the end of an error's message: the jobs that typed may have meant,
// by their name or the start of their id, or else the newest.
func Offer(known []Known, typed string) string {
	if len(known) == 0 {
		return ""
	}
	lead := "did you mean"
	like := slices.DeleteFunc(slices.Clone(known), func(j Known) bool {
		isMeant := strings.EqualFold(j.Name, typed) || strings.HasPrefix(j.ID, typed)
		return typed == "" || !isMeant
	})
	if len(like) == 0 {
		lead, like = "your latest", known
	}
	var names []string
	for _, j := range like[:min(len(like), mostOffered)] {
		names = append(names, fmt.Sprintf("%s (%s)", j.ID, text.Truncate(j.Name, 32)))
	}
	return "; " + lead + ": " + strings.Join(names, ", ")
}

// IsWithinReach reports whether --all includes a job. It leaves out the job that this command
// runs inside, and the jobs of other machines and of allocations that are still going.
func IsWithinReach(j *jobs.Job) bool {
	switch {
	case j.ID == os.Getenv(ledger.EnvLease):
		return false
	case j.Site.IsHere():
		return true
	case j.IsVersion1():
		return j.Site.OnThisMachine()
	case j.State.Over() || j.State == jobs.Held:
		return j.Site.OnThisMachine() || j.Site.Scope != ""
	}
	return false
}

// A refusals collects what a command could not do to some of its jobs.
type refusals []error

// err returns the first few in one error, or nil.
func (r refusals) err() error {
	if len(r) == 0 {
		return nil
	}
	var messages []string
	for _, err := range r[:min(len(r), mostOffered)] {
		messages = append(messages, err.Error())
	}
	if len(r) > mostOffered {
		messages = append(messages, fmt.Sprintf("and %d more", len(r)-mostOffered))
	}
	return errors.New(strings.Join(messages, "; "))
}
