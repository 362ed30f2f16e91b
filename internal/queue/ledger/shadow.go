package ledger

// Whoever owns the directory can delete it, and so can a cleaner of /tmp. Holders then put
// their records back, but a newcomer could be given their room first. So each claim also
// casts a shadow that nobody can delete: a shared lock on a range of the directory's
// parent. The range says what a reader needs to know:
//
//	start    a hash of the ledger's name, one of the device, and one of the lease
//	length   the claim's size
//
// A reader that finds a shadow with no record counts its claim in full.

import (
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// The 62 bits of a shadow's start, from the top, and the unit of its length.
const (
	shadowLedgerBits = 22
	shadowDeviceBits = 10
	shadowLeaseBits  = 12
	shadowSizeBits   = 18
	shadowUnit       = 16 << 20
)

// A shadow is a holder's descriptor of the parent directory, or -1.
type shadow int

// openShadows returns -1 where the parent cannot be read. Leases then cast no shadow.
func (l *Ledger) openShadows() shadow {
	fd, err := unix.Open(filepath.Dir(l.path), unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1
	}
	return shadow(fd)
}

// shadowRange returns where the shadows of claims on some memory lie.
func (l *Ledger) shadowRange(memoryName string) (start, end int64) {
	ledger := hash(filepath.Base(l.path)) >> (64 - shadowLedgerBits)
	device := hash(memoryName) >> (64 - shadowDeviceBits)
	start = int64(ledger<<shadowDeviceBits|device) << (shadowLeaseBits + shadowSizeBits)
	return start, start + 1<<(shadowLeaseBits+shadowSizeBits)
}

// shadowOffset returns where in such a range the shadow of the lease k starts.
func shadowOffset(k key) int64 {
	return int64(hash(k.name(kindHeld))>>(64-shadowLeaseBits)) << shadowSizeBits
}

// cast makes the shadow that of r's claims. Growth leaves no moment without one.
func (s shadow) cast(l *Ledger, r *record) {
	for _, c := range r.Claims {
		memoryName := c.UUID
		if c.Host {
			memoryName = hostMemory
		}
		if s < 0 || c.Bytes == 0 || (c.Host && c.Whole) {
			continue
		}
		start, _ := l.shadowRange(memoryName)
		length := min((c.Bytes+shadowUnit-1)/shadowUnit, 1<<shadowSizeBits-1)
		_ = lockRange(int(s), start+shadowOffset(r.key()), length) // at worst the claim rests on its record alone
	}
}

// close lifts the shadow. It unlocks explicitly, since a child that is being started has
// a copy of the descriptor.
func (s shadow) close() {
	if s >= 0 {
		_ = unlock(int(s))
		closeFD(int(s))
	}
}

// unrecorded returns the sizes of the claims on d that have a shadow and none of the records.
func (s shadow) unrecorded(l *Ledger, d Device, records []key) (sizes []int64) {
	if s < 0 {
		return nil
	}
	first, last := l.shadowRange(d.memoryName())
	type span struct{ start, end int64 }
	for todo := []span{{first, last}}; len(todo) > 0; {
		next := todo[0]
		todo = todo[1:]
		if next.start >= next.end {
			continue
		}
		start, length, found := findLock(int(s), next.start, next.end)
		if !found || length == 0 || length >= 1<<shadowSizeBits {
			continue // there is none, or some other program has locked the directory
		}
		todo = append(todo, span{next.start, start}, span{start + length, next.end})
		if !slices.ContainsFunc(records, func(k key) bool { return first+shadowOffset(k) == start }) {
			sizes = append(sizes, length*shadowUnit)
		}
	}
	return sizes
}
