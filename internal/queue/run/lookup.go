package run

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
)

func openDetached(id string) (*jobs.Job, error) {
	store, err := jobs.DefaultStore()
	if err != nil {
		return nil, err
	}
	return store.Open(id)
}

// liveJob looks a job up in the ledger, to explain a refusal.
func liveJob(id string) (ledger.Job, bool) {
	live, _ := ledger.New(ledger.DefaultDir(), nil).Jobs()
	if i := slices.IndexFunc(live, func(j ledger.Job) bool { return j.ID == id }); i >= 0 {
		return live[i], true
	}
	return ledger.Job{}, false
}

// IDs returns the ids as they were printed, from what was typed or pasted. A list in
// one variable comes as one word from zsh.
func IDs(args []string) []string {
	return strings.Fields(strings.ToLower(strings.ReplaceAll(strings.Join(args, " "), ",", " ")))
}

// A Known job is one of this user's, as it is offered to someone who has lost its id.
type Known struct{ ID, Name string }

// DetachedJobs returns this user's detached jobs, newest first.
func DetachedJobs() (known []Known) {
	if store, err := jobs.DefaultStore(); err == nil {
		for _, r := range store.Records() {
			known = append(known, Known{r.ID, r.Name})
		}
	}
	return known
}

// LiveJobs returns this user's running and waiting jobs, newest first.
func LiveJobs() (known []Known) {
	live, _ := ledger.New(ledger.DefaultDir(), nil).Jobs()
	slices.SortFunc(live, func(a, b ledger.Job) int { return b.Since.Compare(a.Since) })
	for _, j := range live {
		if j.UID == os.Geteuid() {
			known = append(known, Known{j.ID, j.Name})
		}
	}
	return known
}

// Offer returns the end of an error's message: the jobs that typed may have meant,
// by their name or the start of their id, or else the newest.
func Offer(jobs []Known, typed string) string {
	const most = 5
	lead, like := "did you mean", slices.DeleteFunc(slices.Clone(jobs), func(j Known) bool {
		return typed == "" || !strings.EqualFold(j.Name, typed) && !strings.HasPrefix(j.ID, typed)
	})
	if len(jobs) == 0 {
		return ""
	} else if len(like) == 0 {
		lead, like = "your latest", jobs
	}
	var names []string
	for _, j := range like[:min(len(like), most)] {
		names = append(names, fmt.Sprintf("%s (%s)", j.ID, text.Truncate(j.Name, 32)))
	}
	return "; " + lead + ": " + strings.Join(names, ", ")
}

// Detached finds one of this user's detached jobs, by an id from [IDs].
func Detached(id string) (*jobs.Job, error) {
	j, err := openDetached(id)
	if !errors.Is(err, jobs.ErrUnknown) {
		return j, err
	}
	switch live, listed := liveJob(id); {
	case !listed:
		return nil, fmt.Errorf("%w%s", err, Offer(DetachedJobs(), id))
	case live.UID != os.Geteuid():
		return nil, fmt.Errorf("job %s belongs to another user (uid %d), and its log and status are private", id, live.UID)
	}
	return nil, fmt.Errorf("job %s has no log or status here: it was started without --detach, or with another XDG_STATE_HOME", id)
}
