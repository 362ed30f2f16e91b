// Package policy decides which waiting jobs start. It opens no file and reads no
// clock: [Decide] is a pure function of a [State], so every waiter, berth top and
// the simulator reach the same [Plan] from the same facts.
//
// The rules, in the order in which they apply:
//
//  1. A job that has waited for Settings.MaxWait is overdue. Overdue jobs go first,
//     oldest first, and nothing else starts on a device that one of them could use.
//  2. The other jobs are ranked: users with less recent use first, and shorter and
//     smaller jobs first (rank.go, length.go). Jobs of one Class keep their order.
//  3. The most urgent jobs reserve the devices on which they should fit soonest. The
//     reserved room is lent to a job that is unlikely to delay them (reserve.go).
//  4. In order of rank, each job that fits starts, on an idle GPU if there is one
//     (machine.go).
//  5. Preemptible jobs take whatever room is left, reserved or not, and give it back
//     when another job can start in it.
//
// decide.go applies the rules, and says whether a job may start at all. forecast.go says about
// when each waiter will start, and use.go how a user's past use fades. Package simulate plays
// workloads through all of it.
//
// Safety does not rest on this package. Whatever it decides, the ledger checks each
// claim again before it is granted.
package policy

import "time"

// DefaultMaxWait is how long a job waits before it is overdue, unless the
// administrator sets less.
const DefaultMaxWait = 7 * 24 * time.Hour

// Settings are the administrator's limits. Zero means the default, which for a count
// is no limit.
type Settings struct {
	GPUsPerUser int
	JobsPerGPU  int
	MaxWait     time.Duration
}

// A State is everything that a decision depends on. Devices are named by their index.
type State struct {
	Settings Settings
	Devices  []Device
	Holders  []Holder
	Waiters  []Waiter
	Users    map[int]User // by uid; a user who is missing has used nothing
}

// A Device is a GPU, or the host's memory.
type Device struct {
	Total     int64
	Room      int64 // free and promised to nobody; negative if more is promised than is free
	Potential int64 // what Room would be if every holder ended

	Host      bool // it is the host itself
	Unified   bool // it is a GPU whose memory is the host's
	Busy      bool // something outside the queue computes on it
	Exclusive bool // its driver admits one process, so it is always taken whole
	Closed    bool // it is drained or unreadable, and takes no new job
}

func (d Device) inHostMemory() bool { return d.Host || d.Unified }

// A User is what the policy knows of a user beyond their jobs.
type User struct {
	// RecentUse is the time for which the user has held devices, counted in whole
	// devices and halved for every [HalfLife] that has passed since.
	RecentUse time.Duration
	// UnseenGPUs is the number of GPUs that they hold and State.Devices lacks.
	UnseenGPUs int
}

// HalfLife is how fast a user's past use is forgotten.
const HalfLife = 24 * time.Hour

// A Holder is a running job.
type Holder struct {
	User        int
	Command     uint64        // equal for one user's jobs of the same command
	Ran         time.Duration // so far
	Length      Length
	Preemptible bool
	Claims      []Claim
}

// A Claim is the part of one device that a holder gives back when it ends.
type Claim struct {
	Device   int
	Bytes    int64
	Whole    bool // it keeps all other jobs off the device
	Indirect bool // the job is on another device, which shares this one's memory
}

// An Order says which of the devices with room a job takes. Ties go by the order of
// Waiter.Among.
type Order string

const (
	// Spread takes an idle device if there is one, and else the fullest.
	Spread Order = ""
	// Pack takes the fullest, which keeps the others free for large jobs.
	Pack Order = "pack"
	// Disperse takes the emptiest.
	Disperse Order = "disperse"
	// Listed takes the first.
	Listed Order = "listed"
)

// A Waiter is a job in line. It asks for Bytes, or the whole, of each of Count devices.
type Waiter struct {
	User     int
	Waited   time.Duration
	Command  uint64 // as a holder's
	Class    uint64 // equal for one user's jobs of the same command, size and priority
	More     int    // how many jobs of its class wait behind it and are not in State.Waiters
	Priority int    // higher goes first, among its user's jobs
	Length   Length

	Among     []int
	Count     int
	Bytes     int64
	Whole     bool
	HostBytes int64   // host memory that it needs as well
	Headroom  float64 // the fraction of each device that it leaves alone
	Order     Order

	Preemptible bool
	// InOrder puts it before all others, in the order of State.Waiters, as if overdue.
	InOrder bool
	// InsideHostJob says that it runs inside a job that holds host memory, which
	// therefore cannot come back before this job has started.
	InsideHostJob bool

	// The rest is what the waiter last concluded itself, since it may see devices
	// that State.Devices lacks.

	Reserved  []int // devices that it had reserved, and that still count as usable
	Unseen    int   // how many of its candidates are missing from Among
	HostShort bool  // the host lacks HostBytes; ignored if the host is among State.Devices
}

// A Verdict is what a waiter does now.
type Verdict int

// The verdicts.
const (
	NoRoom     Verdict = iota // it will fit when enough holders have ended
	Start                     // it starts now
	Evict                     // it starts once the holders in Decision.Evict have yielded
	Behind                    // there is room, but it is kept for another job
	InTurn                    // an earlier job of its class has yet to start
	NoHostRoom                // its devices have room, and the host has not
	UserLimit                 // its user holds as many GPUs as the administrator allows
	Hopeless                  // it would not fit even if every holder ended
)

// A Decision is the verdict on one waiter.
type Decision struct {
	Verdict Verdict
	Devices []int // those it starts on, or else those reserved for it, if any
	Evict   []int // indices into State.Holders
	KeptFor int   // with Behind, an index into State.Waiters
	Overdue bool
}

// Starts reports whether the waiter has been given its devices.
func (d Decision) Starts() bool { return d.Verdict == Start || d.Verdict == Evict }

// A Plan says what every waiter does now.
type Plan struct {
	Decisions []Decision // one for each of State.Waiters
	Order     []int      // the waiters, first in line first
	Room      []int64    // of each device, once those that start have done so
	Reserved  []bool     // of each device: it is kept for a waiter
}
