package jobs

import (
	"math/rand/v2"
	"time"

	"github.com/berth/berth/internal/system/proc"
)

// A State says where a job is in its life.
type State string

// The states of a job. The last four are ends, from which only a retry leads on.
const (
	Held      State = "held"    // it waits for berth release
	Blocked   State = "blocked" // it waits for another job to end
	Waiting   State = "waiting" // it waits for room
	Running   State = "running"
	Done      State = "done"
	Failed    State = "failed"
	Cancelled State = "cancelled"
	Lost      State = "lost" // it is over, but its wrapper died before it could say how
)

// States lists every state, in the order of a job's life.
var States = []State{Held, Blocked, Waiting, Running, Done, Failed, Cancelled, Lost}

// Over reports whether the state is an end.
func (s State) Over() bool { return s == Done || s == Failed || s == Cancelled || s == Lost }

// Queued reports whether a job in this state will start by itself.
func (s State) Queued() bool { return s == Waiting || s == Blocked }

// NoStatus is the status of a job or an attempt that has none, or none yet.
const NoStatus = -1

// A Job is one command of a submission, and its present state.
type Job struct {
	ID     string
	Name   string   // what other users see
	Script string   // the base name of what it runs
	Args   []string // nil for a job stored in version 1
	*Submission
	Revision

	stored  State  // what the journal says, which judge may overrule
	unread  string // the line of a newer revision, between the two steps of a read
	touched bool   // the present read has met it
	changed bool   // this view's own change took effect
}

// A Submission is what the jobs of one berth run have in common. It never changes.
type Submission struct {
	Submitted  time.Time
	Dir        string
	Group      string
	Sweep      string   // the first job's id if there are several jobs, else ""
	MaxRunning int      // for the group; 0 if not given
	After      []string // the ids of jobs that must have succeeded
	AfterAny   []string // and of those that must have ended

	day          string // its folder in the journal; "" in version 1
	firstRequest string // a revision stores its request only if that differs
	endedAfter   int    // so many of After and AfterAny were over when last asked
}

// A Revision is all of a job that changes. Each change stores it whole, under the next number.
type Revision struct {
	Number int
	At     time.Time // when it was stored
	State  State
	Status int   // of a job that is over, or NoStatus
	Cause  Cause // why it is over or held

	Site        Site
	Request     string  // what it asks of the ledger, in a form that is the caller's
	Environment string  // the key of its stored environment, or ""
	Attached    bool    // its wrapper is the user's own berth run, and it has no log
	Wrapper     proc.ID // the process that waits for it or runs it
	Cancelling  bool    // berth cancel has been told to end it

	Arrived int64 // when it joined the line, on the ledger's clock
	Claim   int64 // what its next attempt asks for
	Raised  bool  // Claim follows from a failure, and overrules the request
	Retried int   // how many of its --retries it has used

	Attempts int     // how many have begun
	Last     Attempt // the latest of them
}

// An Attempt is one run of a job's command. It has no end while it runs, or if it was lost.
type Attempt struct {
	Host string
	Outcome
}

// CommandKey returns the key of the job's history.
func (j *Job) CommandKey() string { return CommandKey(j.Dir, j.Script) }

// Latest returns the attempt that runs or that ran last. It is empty while the job waits.
func (j *Job) Latest() Attempt {
	if j.State == Running || j.State.Over() {
		return j.Last
	}
	return Attempt{}
}

// Ended returns when the job ended, or zero if it has not or that is not known.
func (j *Job) Ended() time.Time {
	switch {
	case !j.stored.Over():
		return time.Time{}
	case j.State == Lost || (j.Status == j.Last.Status && j.Cause == j.Last.Cause && !j.Last.Ended.IsZero()):
		return j.Last.Ended
	}
	return j.At // it ended while it waited
}

// IsVersion1 reports whether the job was stored in the first format, which lacks its command.
func (j *Job) IsVersion1() bool { return j.day == "" }

// IsStranded reports whether the job is held only because nothing is left to start it: its
// machine has restarted, or its allocation or container has ended.
func (j *Job) IsStranded() bool { return j.State == Held && (j.stored != Held || j.Cause != "") }

// NewIDs returns n different ids, each of eight characters that are easy to type.
//
// They are n steps of one long stride from a random start. So two large sweeps share an
// id only if their stretches overlap, which is far less likely than among random ids.
func NewIDs(n int) []string {
	const (
		alphabet = "abcdefghjkmnpqrstuvwxyz23456789"
		base     = uint64(len(alphabet))
		all      = base * base * base * base * base * base * base * base
		stride   = 527_115_649_837 // no multiple of base, which is prime
	)
	ids := make([]string, n)
	next := rand.Uint64N(all)
	for i := range ids {
		var id [8]byte
		rest := next
		for place := range id {
			id[place] = alphabet[rest%base]
			rest /= base
		}
		ids[i] = string(id[:])
		next = (next + stride) % all
	}
	return ids
}
