package ledger

// The stored form of a request or lease. A file holds
//
//	{"crc32":"89abcdef","record":{...}}
//
// and then spaces, so that one pwrite replaces it whole. The checksum covers the
// bytes of the inner object. Later versions only add fields, and a reader honours
// the claims of any version. Versions differ in their policy, so a waiter of another
// version is served in order of arrival, which all versions can agree on.

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"time"

	"github.com/berth/berth/internal/queue/policy"
	"github.com/berth/berth/internal/system/proc"
)

const (
	version   = 2
	maxRecord = 16 << 10
	maxLabel  = 200     // bytes
	maxBytes  = 1 << 50 // of one claim; far above any device, far below overflow
	maxCount  = 1 << 20 // of devices, or of jobs behind a waiter
	maxOthers = 64      // processes that one record names beside its child
)

// A Source says how a lease's use becomes known.
type Source string

const (
	// Measured use is that of the command given to [Lease.SetChild] and its descendants.
	Measured Source = ""
	// Reported use is what the holder wrote, through an [Account].
	Reported Source = "reported"
	// Loose is Reported, for an [Account]: memory taken outside the queue.
	Loose Source = "loose"
)

// The states of a record. Where its file is linked has the last word.
const (
	stateWaiting = "waiting"
	stateHeld    = "held"
)

type record struct {
	Version   int     `json:"version"`
	ID        string  `json:"id"`
	State     string  `json:"state"`
	Ticket    int64   `json:"ticket"`          // when it was made, in Unix nanoseconds, as are the next two
	Heartbeat int64   `json:"heartbeat"`       // when a waiter last woke
	Since     int64   `json:"since,omitempty"` // when it became held
	Label     string  `json:"label"`
	Owner     proc.ID `json:"owner"`
	Child     proc.ID `json:"child,omitzero"`
	Parent    string  `json:"parent,omitempty"` // the lease that this one draws on
	Source    Source  `json:"source,omitempty"`
	Want      want    `json:"want,omitzero"`
	Claims    []claim `json:"claims,omitempty"`

	// What a waiter last concluded, for those who see fewer devices than it does.
	Reservations []string `json:"earmarks,omitempty"`
	Hopeless     bool     `json:"aside,omitempty"` // it would not fit even if every lease ended

	// The rest is new in version 2.

	HostShort bool `json:"host_short,omitempty"` // a waiter's conclusion too: the host lacks Want.HostBytes

	Arrived Instant `json:"arrived,omitempty"`
	Started Instant `json:"started,omitempty"`
	Charged Instant `json:"charged,omitempty"` // up to when its time is in its user's usage file; 0 if it costs nothing
	Idle    Instant `json:"idle,omitempty"`    // since when its GPUs have done no work for it
	Left    Instant `json:"left,omitempty"`    // when its command ended and left Others behind

	Command     uint16          `json:"command,omitempty"` // a hash, too short to give the command away
	More        int             `json:"more,omitempty"`
	Priority    int             `json:"priority,omitempty"`
	Limit       time.Duration   `json:"limit,omitempty"`
	Estimate    policy.Estimate `json:"estimate,omitzero"`
	Preemptible bool            `json:"preemptible,omitempty"`
	InHostJob   bool            `json:"in_host_job,omitempty"` // it waits inside a job that holds only host memory

	Dispatched bool      `json:"dispatched,omitempty"` // its owner is a dispatcher, which serves other jobs too
	ForPID     bool      `json:"for_pid,omitempty"`    // its child ran before it asked
	Forking    uint64    `json:"forking,omitempty"`    // proc.Now, just before the owner started its child
	Others     []proc.ID `json:"others,omitempty"`     // more processes whose memory is the lease's
}

// A want is a request as others need to know it.
type want struct {
	Among     []string `json:"among"`
	Count     int      `json:"count"`
	Bytes     int64    `json:"bytes"`
	Whole     bool     `json:"whole,omitempty"`
	Order     Order    `json:"order,omitempty"`
	Headroom  float64  `json:"headroom,omitempty"`
	Host      bool     `json:"host,omitempty"`       // it is for host memory, under whichever device's name
	HostBytes int64    `json:"host_bytes,omitempty"` // host memory beside the devices

	// HiddenCount stands for Count in the file of a hopeless waiter. Version 1 knows
	// fewer reasons to pass a waiter over, but does pass one that asks for no device.
	HiddenCount int `json:"hidden_count,omitempty"`
}

func (w *want) claimsNothing() bool { return w.Bytes == 0 && !w.Whole && w.HostBytes == 0 }

// competesFor reports whether w may take some of d's memory.
func (w *want) competesFor(d Device) bool {
	wantsHostMemory := w.HostBytes > 0 || (w.Host && !w.Whole)
	return slices.Contains(w.Among, d.UUID) || (wantsHostMemory && d.inHostMemory())
}

type claim struct {
	UUID    string `json:"uuid"`
	Bytes   int64  `json:"bytes"`
	Used    int64  `json:"used"`
	Whole   bool   `json:"whole,omitempty"`
	Host    bool   `json:"host,omitempty"`    // of host memory
	Unified bool   `json:"unified,omitempty"` // and taken through a GPU
	Total   int64  `json:"total,omitempty"`   // the device's size, as the holder saw it
}

func newClaim(d Device, bytes int64) claim {
	return claim{UUID: d.UUID, Bytes: bytes, Host: d.inHostMemory(), Unified: d.Unified}
}

// takesFrom reports whether c takes from d's memory. Taking a unified GPU whole keeps
// others off that GPU, and does not close the host.
func (c claim) takesFrom(d Device) bool {
	return c.UUID == d.UUID || (c.Host && !c.Whole && d.inHostMemory())
}

func (c claim) onGPU() bool { return !c.Host || c.Unified }

// fraction returns n as a part of the claim's device.
func (c claim) fraction(n int64) float64 { return min(1, float64(n)/float64(max(c.Total, c.Bytes, 1))) }

const (
	recordHead = `{"crc32":"`
	recordMid  = `","record":`
)

var (
	errChecksum = errors.New("its checksum is wrong")
	errNoRecord = errors.New("it is not a lease")
)

// encode returns the file's contents, padded to at least n bytes.
func (r *record) encode(n int) ([]byte, error) {
	stored := *r
	if r.Hopeless && r.Version > 1 {
		stored.Want.Count, stored.Want.HiddenCount = 0, r.Want.Count
	}
	body, err := json.Marshal(&stored)
	if err != nil {
		return nil, err
	}
	data := fmt.Appendf(nil, "%s%08x%s%s}", recordHead, crc32.ChecksumIEEE(body), recordMid, body)
	if len(data) >= maxRecord {
		return nil, fmt.Errorf("a record of %d bytes is above the limit of %d; ask among fewer devices", len(data), maxRecord)
	}
	// Rounding up leaves room to grow in blocks that a disk which fills has already given.
	n = max(n, (len(data)/1024+1)*1024)
	data = append(data, bytes.Repeat([]byte{' '}, n-len(data)-1)...)
	return append(data, '\n'), nil
}

func decode(data []byte) (record, error) {
	rest, hasHead := bytes.CutPrefix(bytes.TrimRight(data, " \n"), []byte(recordHead))
	sum, rest, hasMid := bytes.Cut(rest, []byte(recordMid))
	if !hasHead || !hasMid {
		return record{}, errNoRecord
	}
	body := bytes.TrimSuffix(rest, []byte("}"))
	if n, err := strconv.ParseUint(string(sum), 16, 32); err != nil || uint32(n) != crc32.ChecksumIEEE(body) {
		return record{}, errChecksum
	}
	var r record
	err := json.Unmarshal(body, &r)
	if _, wrongType := errors.AsType[*json.UnmarshalTypeError](err); wrongType && r.Version > version {
		err = nil // the other fields have been read, and its claims must count
	}
	if err != nil {
		return record{}, err
	}
	if r.Want.HiddenCount != 0 {
		r.Want.Count, r.Want.HiddenCount = r.Want.HiddenCount, 0
	}
	if !r.inRange() {
		return record{}, errors.New("its figures are out of range")
	}
	return r, nil
}

func (r *record) inRange() bool {
	sizes := []int64{r.Want.Bytes, r.Want.HostBytes}
	for _, c := range r.Claims {
		sizes = append(sizes, c.Bytes, c.Used, c.Total)
	}
	counts := []int{r.Want.Count, r.More, r.Estimate.Runs}
	return slices.Min(sizes) >= 0 && slices.Max(sizes) <= maxBytes &&
		slices.Min(counts) >= 0 && slices.Max(counts) <= maxCount &&
		r.Want.Headroom >= 0 && r.Want.Headroom <= 1 && r.Estimate.Mean >= 0
}
