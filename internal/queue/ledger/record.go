package ledger

// The stored format. A file holds
//
//	{"crc32":"89abcdef","record":{...}}
//
// and then spaces, so that one pwrite replaces it whole. The checksum covers the
// bytes of the inner object. Later versions only add fields, to the record and to
// the end of a name, and a reader honours the claims of any version.

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"hash/fnv"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/system/proc"
)

const (
	version   = 1
	maxRecord = 16 << 10
	maxLabel  = 200     // bytes
	maxBytes  = 1 << 50 // of one claim; far above any device, far below overflow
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

// An Order says which of the devices with room a request takes. Ties go by the
// order of [Request.Devices].
type Order string

const (
	// Pack takes the fullest, which keeps the others free for large jobs.
	Pack Order = ""
	// Disperse takes the emptiest.
	Disperse Order = "disperse"
	// Listed takes the first.
	Listed Order = "listed"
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
	Ticket    int64   `json:"ticket"`          // arrival, in Unix nanoseconds, as are the next two
	Heartbeat int64   `json:"heartbeat"`       // when a waiter last woke
	Since     int64   `json:"since,omitempty"` // when it became held
	Label     string  `json:"label"`
	Owner     proc.ID `json:"owner"`
	Child     proc.ID `json:"child,omitzero"`
	Parent    string  `json:"parent,omitempty"` // the lease that this one draws on
	Source    Source  `json:"source,omitempty"`
	Want      want    `json:"want,omitzero"`
	Claims    []claim `json:"claims,omitempty"`

	Earmarks []string `json:"earmarks,omitempty"`
	Aside    bool     `json:"aside,omitempty"` // it would not fit even if every lease ended
}

// A want is a request as others need to know it.
type want struct {
	Among    []string `json:"among"`
	Count    int      `json:"count"`
	Bytes    int64    `json:"bytes"`
	Whole    bool     `json:"whole,omitempty"`
	Order    Order    `json:"order,omitempty"`
	Headroom float64  `json:"headroom,omitempty"`
	Host     bool     `json:"host,omitempty"` // of host memory, under whichever device's name
}

type claim struct {
	UUID    string `json:"uuid"`
	Bytes   int64  `json:"bytes"`
	Used    int64  `json:"used"`
	Whole   bool   `json:"whole,omitempty"`
	Host    bool   `json:"host,omitempty"`    // of host memory
	Unified bool   `json:"unified,omitempty"` // and taken through a GPU
}

func (d Device) claim(bytes, used int64) claim {
	return claim{UUID: d.UUID, Bytes: bytes, Used: used, Host: d.inHostMemory(), Unified: d.Unified}
}

const (
	recordHead = `{"crc32":"`
	recordMid  = `","record":`
)

var errChecksum = errors.New("its checksum is wrong")

// encode returns the file's contents, padded to at least n bytes.
func (r *record) encode(n int) ([]byte, error) {
	body, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	data := fmt.Appendf(nil, "%s%08x%s%s}", recordHead, crc32.ChecksumIEEE(body), recordMid, body)
	if len(data) >= maxRecord {
		return nil, fmt.Errorf("a record of %d bytes is above the limit of %d; ask among fewer devices", len(data), maxRecord)
	}
	// Rounding up leaves room to grow in blocks that a disk which fills has already given.
	n = max(n, (len(data)/1024+1)*1024)
	return append(append(data, bytes.Repeat([]byte{' '}, n-len(data)-1)...), '\n'), nil
}

func decode(data []byte) (record, error) {
	rest, head := bytes.CutPrefix(bytes.TrimRight(data, " \n"), []byte(recordHead))
	sum, rest, mid := bytes.Cut(rest, []byte(recordMid))
	if !head || !mid {
		return record{}, errors.New("it is not a lease")
	}
	body := bytes.TrimSuffix(rest, []byte("}"))
	if n, err := strconv.ParseUint(string(sum), 16, 32); err != nil || uint32(n) != crc32.ChecksumIEEE(body) {
		return record{}, errChecksum
	}
	var r record
	if err := json.Unmarshal(body, &r); err != nil {
		return record{}, err
	}
	sane := r.Want.Bytes >= 0 && r.Want.Bytes <= maxBytes && r.Want.Count >= 0 && r.Want.Headroom >= 0 && r.Want.Headroom <= 1
	for _, c := range r.Claims {
		sane = sane && c.Bytes >= 0 && c.Bytes <= maxBytes && c.Used >= 0 && c.Used <= maxBytes
	}
	if !sane {
		return record{}, errors.New("its figures are out of range")
	}
	return r, nil
}

// The first letter of a name says what the entry is.
const (
	kindHeld    = 'h' // h.TICKET.ID
	kindNew     = 't' // t.TICKET.ID, a record not yet locked and filled
	kindFolder  = 'q' // q.TICKET.ID, a stretch of the queue
	kindWaiting = 'w' // w.TICKET.ID.MASK.BYTES, in a folder
	kindBell    = 'b' // b.TICKET.ID, the waiter's FIFO
)

// An entry is a parsed name. A waiter's name says enough for most readers to
// leave its file unopened.
type entry struct {
	name   string
	kind   byte
	ticket int64
	id     string
	mask   mask
	bytes  int64 // 0 for whole devices
}

func entryName(kind byte, ticket int64, id string) string {
	return fmt.Sprintf("%c.%016x.%s", kind, ticket, id)
}

func (r *record) name(kind byte) string {
	name := entryName(kind, r.Ticket, r.ID)
	if kind != kindWaiting {
		return name
	}
	m := maskOf(r.Want.Among...)
	if r.Want.Host {
		m |= maskOf(hostMemory)
	}
	if r.Parent != "" {
		m = maskOf(r.Parent) // it is in that lease's line, and no device's
	}
	return fmt.Sprintf("%s.%x.%x", name, uint64(m), r.Want.Bytes)
}

func parseEntry(name string) (entry, bool) {
	var f [5]string
	rest := name
	for i := range f {
		f[i], rest, _ = strings.Cut(rest, ".")
	}
	ticket, err := strconv.ParseUint(f[1], 16, 63)
	if len(f[0]) != 1 || len(f[1]) != 16 || err != nil || !validID(f[2]) {
		return entry{}, false
	}
	e := entry{name: name, kind: name[0], ticket: int64(ticket), id: f[2]}
	if e.kind == kindWaiting {
		m, err1 := strconv.ParseUint(f[3], 16, 64)
		n, err2 := strconv.ParseUint(f[4], 16, 63)
		e.mask, e.bytes = mask(m), int64(n)
		return e, err1 == nil && err2 == nil
	}
	return e, true
}

func validID(id string) bool {
	return id != "" && len(id) <= 32 && !strings.ContainsFunc(id, func(c rune) bool {
		return (c < 'a' || c > 'z') && (c < '0' || c > '9')
	})
}

// A mask is a Bloom filter of UUIDs, with three bits for each.
type mask uint64

// hostMemory stands in a mask for every device whose memory is the host's.
const hostMemory = "host memory"

func maskOf(uuids ...string) (m mask) {
	for _, uuid := range uuids {
		h := fnv.New64a()
		h.Write([]byte(uuid))
		x := h.Sum64() * 0x9e3779b97f4a7c15
		m |= 1<<(x>>58) | 1<<(x>>52&63) | 1<<(x>>46&63)
	}
	return m
}

func (m mask) covers(other mask) bool { return m&other == other }

func (d Device) mask() mask {
	if d.inHostMemory() {
		return maskOf(hostMemory)
	}
	return maskOf(d.UUID)
}

// includes reports whether w competes for d's memory.
func (w *want) includes(d Device) bool {
	return slices.Contains(w.Among, d.UUID) || w.Host && !w.Whole && d.inHostMemory()
}

// on reports whether c takes from d's memory. Taking a unified GPU whole keeps
// others off that GPU, and does not close the host.
func (c claim) on(d Device) bool {
	return c.UUID == d.UUID || c.Host && !c.Whole && d.inHostMemory()
}
