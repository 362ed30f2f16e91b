// Package ledger lets the processes of one machine share device memory through a
// directory, with no daemon and no global lock. It coordinates; it does not enforce.
//
// A lease is one file with one writer, and lives while that file is locked, so
// the kernel ends the lease of a dead process. It is in one of two states:
//
//	waiting   linked into a folder of the queue, beside a FIFO that wakes it
//	held      linked into the directory itself
//
// To take a lease, a process looks; if the request fits, it links its file as
// held and looks again; if it no longer fits, it takes that link away. Of two
// racers at least one sees the other, and a process stopped between any two
// steps stops nobody else.
//
// record.go and dir.go are the stored format, count.go counts memory, plan.go
// is the policy, line.go and wait.go are the queue, survey.go reports, and
// account.go serves programs that allocate for themselves.
package ledger

import (
	"errors"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/system/proc"
)

// The environment variables that concern the ledger.
const (
	EnvDir   = "BERTH_LEDGER_DIR"
	EnvLease = "BERTH_LEASE" // the id of the lease that a process runs inside
)

// ChildFD is the number at which a job inherits [Lease.File]. Shells leave it alone.
const ChildFD = 200

var (
	// ErrBusy matches a refusal for lack of room now. The error is a [*BusyError].
	ErrBusy = errors.New("no room now")
	// ErrTooLarge matches a request that the devices could not serve even if empty.
	ErrTooLarge = errors.New("the request can never fit")
	// ErrReleased is the result of using a lease that has ended.
	ErrReleased = errors.New("the lease has been released")
)

// DefaultDir returns $BERTH_LEDGER_DIR, or else the one path that all users
// agree on. $TMPDIR differs between them, and logind clears /dev/shm.
func DefaultDir() string {
	if dir := os.Getenv(EnvDir); dir != "" {
		return dir
	}
	return "/tmp/berth-ledger"
}

// A Ledger is a view of one directory, safe for concurrent use. It keeps nothing open.
type Ledger struct {
	path   string
	warn   func(string)
	warned sync.Map // names already reported

	// Tests change these.
	now            func() time.Time
	stall          func()        // runs between the steps of a claim
	minSleep       time.Duration // turns polling off
	skipSecondScan bool
}

// New returns the ledger in dir without touching it; the first lease makes the
// directory. Warn, which may be nil, hears once of each file that is skipped.
func New(dir string, warn func(message string)) *Ledger {
	return &Ledger{path: dir, warn: warn, now: time.Now, stall: func() {}}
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

// A Device is all that the ledger knows of something with memory.
type Device struct {
	UUID     string
	Name     string // for messages, such as "cuda:0"
	Host     bool   // it is the host itself: use is read from the process table
	Unified  bool   // a GPU whose memory is the host's
	Reserved int64  // the part of the total that the driver keeps

	Memory func() (total, free int64, err error)
	// Processes may be nil. A PID is 0 where it means nothing in this namespace.
	Processes func() ([]driver.Process, error)
}

func (d Device) inHostMemory() bool { return d.Host || d.Unified }

// Devices describes drivers' devices to the ledger. Nothing that the ledger does
// with them opens a context.
func Devices(devices ...driver.Device) []Device {
	out := make([]Device, len(devices))
	for i, d := range devices {
		info := d.Info()
		name := string(info.Kind)
		if info.Kind == driver.CUDA {
			name += ":" + strconv.Itoa(info.Index)
		}
		out[i] = Device{
			UUID:     info.UUID,
			Name:     name,
			Host:     info.Kind == driver.CPU,
			Unified:  info.Kind != driver.CPU && info.Unified,
			Reserved: info.Reserved,
			Memory:   d.Memory,
		}
		if w, ok := d.(driver.Watcher); ok {
			out[i].Processes = func() ([]driver.Process, error) {
				list, err := w.Processes()
				if !proc.OnHost() {
					list = withoutForeignPIDs(list)
				}
				return list, err
			}
		}
	}
	return out
}

// withoutForeignPIDs serves a container, where the driver may give the host's
// pids. One that happened to equal a job's would credit that job with memory it
// has yet to take. So a pid stands only if its process has loaded the driver,
// or, where that is private, if nothing in the list is amiss.
func withoutForeignPIDs(list []driver.Process) []driver.Process {
	out, amiss := make([]driver.Process, len(list)), false
	var unproven []int
	for i, p := range list {
		out[i] = p
		_, exists := proc.Stat(p.PID)
		switch mapped, known := proc.Maps(p.PID, "libcuda"); {
		case !exists, known && !mapped && !p.Graphics:
			out[i].PID, amiss = 0, true
		case !mapped:
			unproven = append(unproven, i)
		}
	}
	if amiss {
		for _, i := range unproven {
			out[i].PID = 0
		}
	}
	return out
}
