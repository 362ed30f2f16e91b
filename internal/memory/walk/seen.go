package walk

import (
	"math/bits"
	"unsafe"
)

// A ref identifies what a pointer, slice or map refers to. The address is not
// enough: a struct shares its own with its first field, and a slice with its prefixes.
type ref struct {
	at  unsafe.Pointer
	tag uint64 // the plan's id and the slice's length; 0 for a leaf
}

func refTo(at unsafe.Pointer, p *plan, length int) ref {
	return ref{at, uint64(length)<<24 ^ uint64(p.id)}
}

// A refSet is a list while it is short, and then a hash table with linear probing.
// Unlike a Go map, it costs nothing to set up and can be cleared to the size used.
type refSet struct {
	n     int
	few   [16]ref
	table []ref // empty, or a power of two long and at most half full
	spare []ref // an earlier walk's table, cleared
}

// add puts r, whose address is not nil, in the set and reports whether it was new.
func (s *refSet) add(r ref) bool {
	if len(s.table) == 0 {
		for _, old := range s.few[:s.n] {
			if old == r {
				return false
			}
		}
		if s.n < len(s.few) {
			s.few[s.n] = r
			s.n++
			return true
		}
	}
	if 2*s.n >= len(s.table) {
		s.reserve(s.n)
	}
	slot := s.find(r)
	if slot.at != nil {
		return false
	}
	*slot = r
	s.n++
	return true
}

// find returns the slot that holds r, or the empty one where it belongs.
func (s *refSet) find(r ref) *ref {
	mask := uint64(len(s.table) - 1)
	i := (uint64(uintptr(r.at)) + r.tag) * 0x9e3779b97f4a7c15
	i = (i ^ i>>32) * 0x9e3779b97f4a7c15 >> bits.LeadingZeros64(mask)
	for ; ; i = (i + 1) & mask {
		if slot := &s.table[i]; slot.at == nil || *slot == r {
			return slot
		}
	}
}

// reserve makes room for more refs.
func (s *refSet) reserve(more int) {
	need := 2 * (s.n + more)
	if need <= len(s.table) {
		return
	}
	old := s.table
	if len(old) == 0 {
		old = s.few[:s.n]
	}
	if size := 1 << bits.Len(uint(need-1)); size <= cap(s.spare) {
		s.table, s.spare = s.spare[:size], nil
	} else {
		s.table = make([]ref, size)
	}
	for _, r := range old {
		if r.at != nil {
			*s.find(r) = r
		}
	}
}

// reset empties the set, which then keeps nothing alive.
func (s *refSet) reset() {
	clear(s.few[:min(s.n, len(s.few))])
	if s.table != nil {
		if cap(s.table) > cap(s.spare) {
			clear(s.table)
			s.spare = s.table
		}
		s.table = nil
	}
	s.n = 0
}
