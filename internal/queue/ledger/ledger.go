// Package ledger lets the processes of one machine share device memory through a
// directory, with no daemon and no global lock.
//
// A request is one file with one writer, and lives while that file is locked, so the
// kernel ends the request of a dead process. It is in one of two states:
//
//	waiting   linked into a folder of the line, beside a FIFO that wakes it
//	held      linked into the directory itself; it is then a lease
//
// To take a lease, a process scans the directory and the devices, and asks package
// policy whether it may start. If so, it links its file as held and scans again; if the
// claim no longer fits, it takes that link away. Of two racers at least one sees the
// other, and a process stopped between any two steps stops nobody else.
//
// The files of this package, from the bottom up:
//
//	record, names, dir, read, file       what is stored, and how it is read and written
//	device, clock, sys_*                 what the ledger needs of the machine
//	line, bell                           the folders of waiters, and how they are woken
//	shadow, notice, drain, usage         the other things kept in or beside the directory
//	scan, owners, tally, outsiders       who holds how much of each device
//	plan, nested, status                 a scan put to the policy, and its answer in words
//	request, queue, look, grant, sleep   from a request to a lease
//	lease, lease_use, lease_idle         what a holder can do and learn
//	account, account_grow                for programs that allocate for themselves
//	survey, check                        for berth top and berth doctor
package ledger

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/berth/berth/internal/queue/settings"
)

// The environment variables that concern the ledger.
const (
	EnvDir   = "BERTH_LEDGER_DIR"
	EnvLease = "BERTH_LEASE" // the id of the lease that a process runs inside
)

var (
	// ErrBusy matches a refusal for lack of room now. The error is a [*BusyError].
	ErrBusy = errors.New("no room now")
	// ErrTooLarge matches a request that the devices could not serve even if empty.
	ErrTooLarge = errors.New("the request can never fit")
	// ErrReleased is the result of using a lease that has ended.
	ErrReleased = errors.New("the lease has been released")
	// ErrCancelled ends the wait of a request that was given to [Ledger.Cancel].
	ErrCancelled = errors.New("the job was cancelled")
)

// DefaultDir returns $BERTH_LEDGER_DIR, or else the administrator's choice, or else the
// one path that all users agree on. $TMPDIR differs between them, and logind clears /dev/shm.
func DefaultDir() string {
	if dir := os.Getenv(EnvDir); dir != "" {
		return dir
	}
	s, _ := settings.Load() // a mistake in the file fails the first request
	return cmp.Or(s.Ledger, "/tmp/berth-ledger")
}

// A Ledger is a view of one directory, safe for concurrent use. It keeps nothing open.
type Ledger struct {
	typed  string // the path as given
	path   string // in full, so that a change of directory does not move it
	warn   func(string)
	warned sync.Map // the keys given to warnOnce

	settingsMu   sync.Mutex
	settings     settings.Settings
	settingsRead Instant // when; 0 until they have been read without error

	// Tests change these.
	now            func() time.Time
	instant        func() Instant
	uid            int // whose requests these are
	staleAfter     time.Duration
	stall          func()        // runs between the steps of a claim
	minSleep       time.Duration // turns polling off
	skipSecondScan bool
}

// New returns the ledger in dir without touching it; the first lease makes the
// directory. Warn, which may be nil, hears once of each file that is skipped.
func New(dir string, warn func(message string)) *Ledger {
	path, err := filepath.Abs(dir) // which also drops a trailing slash, that would follow a link
	if err != nil {
		path = filepath.Clean(dir)
	}
	return &Ledger{
		typed: dir, path: path, warn: warn,
		now: time.Now, instant: Now, uid: os.Geteuid(), staleAfter: staleAfter, stall: func() {},
	}
}

// loadSettings returns the administrator's settings. It reads them again every second,
// so that all who wait go by the same. A mistake made later does not end a wait.
func (l *Ledger) loadSettings() (settings.Settings, error) {
	l.settingsMu.Lock()
	defer l.settingsMu.Unlock()
	now := Now()
	if l.settingsRead != 0 && now.Sub(l.settingsRead) < time.Second {
		return l.settings, nil
	}
	s, err := settings.Load()
	switch {
	case err == nil:
		l.settings = s
	case l.settingsRead == 0:
		return s, err
	default:
		l.warnOnce(err.Error(), "going on with the earlier settings: "+err.Error())
	}
	l.settingsRead = now
	return l.settings, nil
}

func (l *Ledger) warnOnce(key, message string) {
	if _, again := l.warned.LoadOrStore(key, true); !again && l.warn != nil {
		l.warn(message)
	}
}

// NewID returns an id for a lease: eight characters that are easy to type, with
// enough randomness that no two jobs of a machine share one.
func NewID() string {
	const alphabet = "abcdefghjkmnpqrstuvwxyz23456789"
	id := make([]byte, 8)
	for i := range id {
		id[i] = alphabet[rand.IntN(len(alphabet))]
	}
	return string(id)
}
