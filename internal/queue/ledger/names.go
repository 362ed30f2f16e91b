package ledger

// The names in the directory. Each starts with a letter for its kind, a time and an id.
// Numbers are hexadecimal. Later versions may add kinds, and fields at the end of a name.

import (
	"fmt"
	"hash/fnv"
	"strconv"
	"strings"
)

const (
	kindHeld    = 'h' // h.TICKET.ID, a lease
	kindNew     = 't' // t.TICKET.ID, a record not yet locked and filled
	kindFolder  = 'q' // q.TICKET.ID, a stretch of the line
	kindWaiting = 'w' // w.TICKET.ID.MASK.BYTES.CLASS.ARRIVED, in a folder
	kindBell    = 'b' // b.TICKET.ID, the waiter's FIFO, beside it
	kindYield   = 'y' // y.TICKET.ID.ASKER.ASKED, which asks that lease to yield
	kindOverrun = 'o' // o.TIME.ID, a note that a lease took room promised to others
	kindDrain   = 'd' // d.0.HASH, a drained device
	kindUsage   = 'u' // u.N.UID, a user's past use
)

// A key names one record. An id alone does not, since every attempt of a job has the same.
type key struct {
	ticket int64
	id     string
}

func (r *record) key() key { return key{r.Ticket, r.ID} }

func (k key) name(kind byte) string { return fmt.Sprintf("%c.%016x.%s", kind, k.ticket, k.id) }

// An entry is a parsed name.
type entry struct {
	key
	filename string
	kind     byte

	// A waiter's name says enough for most readers to leave its file unopened.
	mask    mask
	class   uint64  // 0 in version 1
	instant Instant // when a waiter arrived, or a lease was asked to yield
}

func (r *record) waitingName(uid int) string {
	return fmt.Sprintf("%s.%x.%x.%x.%x", r.key().name(kindWaiting), uint64(r.mask()), r.Want.Bytes, r.class(uid), int64(r.Arrived))
}

func parseEntry(name string) (entry, bool) {
	var fields [7]string
	rest := name
	for i := range fields {
		fields[i], rest, _ = strings.Cut(rest, ".")
	}
	ticket, err := strconv.ParseUint(fields[1], 16, 63)
	if len(fields[0]) != 1 || len(fields[1]) != 16 || err != nil || !validID(fields[2]) {
		return entry{}, false
	}
	e := entry{key: key{int64(ticket), fields[2]}, filename: name, kind: name[0]}
	switch e.kind {
	case kindWaiting:
		e.mask = mask(hexOrZero(fields[3], 64))
		e.class = hexOrZero(fields[5], 64)
		e.instant = Instant(hexOrZero(fields[6], 63))
	case kindYield:
		e.instant = Instant(hexOrZero(fields[4], 63))
	}
	return e, true
}

func hexOrZero(field string, bits int) uint64 {
	if n, err := strconv.ParseUint(field, 16, bits); err == nil {
		return n
	}
	return 0
}

func validID(id string) bool {
	for i := range len(id) {
		isLetter := id[i] >= 'a' && id[i] <= 'z'
		isDigit := id[i] >= '0' && id[i] <= '9'
		if !isLetter && !isDigit {
			return false
		}
	}
	return id != "" && len(id) <= 32
}

// hash spreads text over 64 bits. It is part of the stored format.
func hash(text string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(text))
	return h.Sum64() * 0x9e3779b97f4a7c15
}

// class is equal for the waiters that must start in order: one user's, with the same
// command, size, devices and priority. It is never 0.
func (r *record) class(uid int) uint64 {
	return hash(fmt.Sprintln(uid, r.Command, r.Want, r.Priority, r.Preemptible, r.Parent, r.InHostJob)) | 1
}

// A mask is a Bloom filter of UUIDs, with three bits for each.
type mask uint64

// hostMemory stands in a mask for every device whose memory is the host's.
const hostMemory = "host memory"

func maskOf(uuids ...string) (m mask) {
	for _, uuid := range uuids {
		h := hash(uuid)
		m |= 1<<(h>>58) | 1<<(h>>52&63) | 1<<(h>>46&63)
	}
	return m
}

func (m mask) covers(other mask) bool { return m&other == other }

// memoryName is equal for devices that share their memory.
func (d Device) memoryName() string {
	if d.inHostMemory() {
		return hostMemory
	}
	return d.UUID
}

// mask covers the devices that the waiter r competes for.
func (r *record) mask() mask {
	if r.Parent != "" {
		return maskOf(r.Parent) // it is in that lease's line, and no device's
	}
	m := maskOf(r.Want.Among...)
	if r.Want.Host || r.Want.HostBytes > 0 {
		m |= maskOf(hostMemory)
	}
	return m
}
