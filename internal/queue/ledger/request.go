package ledger

// What a caller asks for, and how that is checked and turned into a record.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/text/errtext"
)

// An Order says which of the devices with room a request takes. Ties go by the
// order of [Request.Devices].
type Order = policy.Order

// The orders. Package policy describes them.
const (
	Spread   = policy.Spread
	Pack     = policy.Pack
	Disperse = policy.Disperse
	Listed   = policy.Listed
)

// A Request asks for the same amount on each of Count devices, all or none.
type Request struct {
	Devices  []Device // the candidates
	Count    int      // 0 means 1
	Bytes    int64    // with 0 and no Whole, the lease claims nothing and is granted at once
	Whole    bool     // take idle devices and exclude all others; Bytes is ignored
	Order    Order
	Headroom float64 // the fraction of each device to leave alone, if more than the administrator's

	// HostBytes is host memory to claim together with the devices, on HostDevice.
	HostBytes  int64
	HostDevice Device

	ID     string // from NewID, or empty for a new one
	Name   string // shown to every user, so never a command's arguments
	Source Source // Measured or Reported

	// Arrived is when the job was submitted. Zero means now.
	Arrived Instant
	// Command is any text that is equal for runs of the same command. Only 16 bits of its hash
	// are published. One user's requests with equal Command, size and Priority start in order.
	Command     string
	Limit       time.Duration // the declared time, which the caller enforces
	Estimate    policy.Estimate
	Priority    int  // higher goes first, among this user's requests
	Preemptible bool // it takes any idle room, and heeds [Lease.MustYield]
	More        int  // how many like jobs wait behind this one and are not in line

	// PID, if not 0, is a running process of this user to hold the lease for, as if it had been
	// given to [Lease.SetChild]. What it and its descendants use already counts toward the claim.
	PID int

	// Parent is the value of $BERTH_LEASE. If it names a live lease of this user that claims
	// anything, the request draws on that: it waits only for other leases inside the same parent,
	// and otherwise fails with ErrBusy. But a request for GPUs stands in the ordinary line if the
	// parent has none.
	Parent string
	// Independent says that the job may outlive Parent. It stands in the ordinary line, and
	// draws on Parent whenever that can serve it sooner.
	Independent bool

	// Waiting, if not nil, is called once the request is in line, and again whenever it is found
	// that its place or reason has changed. The goroutine that waits calls it.
	Waiting func(Status)
}

// record checks the request and returns it in its stored form.
func (r *Request) record() (record, error) {
	w := want{Count: max(r.Count, 1), Bytes: r.Bytes, Whole: r.Whole, Order: r.Order, Headroom: r.Headroom, HostBytes: r.HostBytes}
	if w.Whole {
		w.Bytes = 0
	}
	for _, d := range r.Devices {
		if slices.Contains(w.Among, d.UUID) {
			return record{}, fmt.Errorf("%s is listed twice", d.Name)
		}
		w.Among = append(w.Among, d.UUID)
		w.Host = w.Host || d.inHostMemory()
	}
	out := record{
		ID: cmp.Or(r.ID, NewID()), Label: label(r.Name), Source: r.Source, Want: w,
		Arrived: r.Arrived, Limit: r.Limit, Preemptible: r.Preemptible, ForPID: r.PID != 0,
	}
	if r.Command != "" {
		out.Command = uint16(hash(r.Command) >> 48)
	}
	out.updateFrom(r)
	if r.PID != 0 {
		out.Child = proc.Identify(r.PID)
	}
	return out, r.check(&out)
}

// updateFrom takes over what may change while a request waits.
func (r *record) updateFrom(request *Request) {
	r.More = min(max(request.More, 0), maxCount)
	r.Priority = request.Priority
	r.Estimate = policy.Estimate{Mean: max(request.Estimate.Mean, 0), Runs: min(max(request.Estimate.Runs, 0), maxCount)}
}

func (r *Request) check(stored *record) error {
	w := &stored.Want
	switch {
	case r.Bytes < 0 || r.Count < 0 || r.HostBytes < 0 || r.Limit < 0:
		return errors.New("a request's size, count and time cannot be negative")
	case !(r.Headroom >= 0 && r.Headroom <= 1):
		return fmt.Errorf("headroom is %v; want a fraction from 0 to 1", r.Headroom)
	case !validID(stored.ID):
		return fmt.Errorf("%q is not a lease's id", stored.ID)
	case w.Count > len(w.Among):
		return errtext.Newf(ErrTooLarge, "need %d devices, which can never fit: there are only %d to choose from",
			w.Count, len(w.Among))
	case r.HostBytes > 0 && (!r.HostDevice.Host || slices.Contains(w.Among, r.HostDevice.UUID)):
		return errors.New("host memory can be claimed only beside a GPU; claim it alone with --devices cpu --mem")
	case r.PID != 0 && !stored.anyProcessRuns():
		return fmt.Errorf("there is no process %d to hold the claim for", r.PID)
	}
	return nil
}

// allDevices returns the candidates, and then the host if its memory is needed too.
func (r *Request) allDevices() []Device {
	if r.HostBytes == 0 {
		return r.Devices
	}
	return append(slices.Clone(r.Devices), r.HostDevice)
}

func label(name string) string { return strings.ToValidUTF8(name[:min(len(name), maxLabel)], "") }

// Vet returns the error with which r would be refused whatever the room. It takes nothing.
func (l *Ledger) Vet(r Request) error {
	stored, err := r.record()
	if err != nil {
		return err
	}
	if _, err := l.loadSettings(); err != nil {
		return err
	}
	if err := l.checkWritable(); err != nil {
		return err
	}
	s, err := l.scan(r.allDevices(), scanOptions{})
	if err != nil {
		return err
	}
	defer s.close()
	return s.checkPossible(&stored.Want)
}
