package extent

import (
	"iter"
	"math"
	"math/bits"
)

const (
	binCount = 1024 // 16 to each power of two, with room for any int64

	// searchDepth is how many extents of a request's own bin are compared.
	// Models repeat exact sizes, so starting one bin up, as textbooks do, would
	// skip the block that was just freed.
	searchDepth = 8
)

// bins sorts extents into lists by size. Two levels of bitmap find the next list
// that is not empty.
type bins struct {
	top   uint64
	words [binCount / 64]uint64
	heads [binCount]Ref
}

// binOf gives each size under 32 steps its own bin, and larger sizes one by
// their first five bits.
func binOf(size int64) uint16 {
	steps := uint64(size) / Step
	shift := uint(bits.Len64(steps|16)-5) & 63
	return uint16(uint64(shift)*16 + steps>>shift)
}

func (bs *bins) push(nodes []node, r Ref, bin uint16) {
	b := bin % binCount
	n, head := &nodes[r], bs.heads[b]
	n.bin, n.up, n.down = b, 0, head
	nodes[head].up = r
	bs.heads[b] = r
	bs.words[b/64] |= 1 << (b % 64)
	bs.top |= 1 << (b / 64)
}

func (bs *bins) remove(nodes []node, r Ref) {
	n := &nodes[r]
	nodes[n.down].up = n.up
	if n.up != 0 {
		nodes[n.up].down = n.down
		return
	}
	b := n.bin % binCount
	bs.heads[b] = n.down
	if n.down == 0 {
		bs.words[b/64] &^= 1 << (b % 64)
		if bs.words[b/64] == 0 {
			bs.top &^= 1 << (b / 64)
		}
	}
}

// above returns the first extent of the lowest bin past b that has one.
func (bs *bins) above(b uint16) Ref {
	w := uint(b) / 64 % (binCount / 64)
	word := bs.words[w] & (^uint64(1) << (b % 64))
	if word == 0 {
		top := bs.top & (^uint64(1) << w)
		if top == 0 {
			return 0
		}
		w = uint(bits.TrailingZeros64(top)) % (binCount / 64)
		word = bs.words[w]
	}
	return bs.heads[(w*64+uint(bits.TrailingZeros64(word)))%binCount]
}

// closest returns the best fit among the first few of the list that starts at r.
func closest(nodes []node, r Ref, size int64) (best Ref) {
	var least, lowest int64 = math.MaxInt64, 0
	for left := searchDepth; r != 0 && left > 0; left-- {
		n := &nodes[r]
		if n.size >= size && (n.size < least || (n.size == least && n.addr < lowest)) {
			best, least, lowest = r, n.size, n.addr
		}
		r = n.down
	}
	return best
}

// Ascending yields the free extents of at least size bytes, roughly from the
// smallest up. The index must not change meanwhile.
func (x *Index) Ascending(size int64) iter.Seq[Ref] {
	return func(yield func(Ref) bool) {
		b := binOf(size)
		r := x.heads[b]
		for {
			if r == 0 {
				if r = x.above(b); r == 0 {
					return
				}
				b = x.nodes[r].bin
			}
			if x.nodes[r].size >= size && !yield(r) {
				return
			}
			r = x.nodes[r].down
		}
	}
}

// Descending yields the free extents, roughly from the largest down. The index
// must not change meanwhile.
func (x *Index) Descending() iter.Seq[Ref] {
	return func(yield func(Ref) bool) {
		for w := bits.Len64(x.top) - 1; w >= 0; w-- {
			for word := x.words[w]; word != 0; {
				bit := bits.Len64(word) - 1
				word &^= 1 << bit
				for r := x.heads[w*64+bit]; r != 0; r = x.nodes[r].down {
					if !yield(r) {
						return
					}
				}
			}
		}
	}
}
