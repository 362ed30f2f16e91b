// Package extent indexes the ranges of an address space. It deals in numbers
// only: it touches no memory, calls nothing and takes no lock.
//
// An [Index] holds regions, each cut without gaps into extents that are free or
// used. Two free extents are never neighbours, and nothing merges across regions.
//
// A free extent also knows how many of its first bytes are ready, which to a pool
// means mapped. Used extents are ready throughout, so splitting and merging keep
// the figure in constant time. Readiness has no say in which extent is chosen:
// preferring ready ones scatters long-lived blocks, and each stray block pins the
// pages at both its ends.
//
// Extents are nodes in one slice, linked by index, so the collector has nothing
// to scan. Each is linked to its neighbours by address and, while free, into a
// bin of extents of about its size.
package extent

// Step is the unit of sizes.
const Step = 512

// A Ref names an extent; zero names none. That of a used extent holds until its
// Release, and that of a free one until the next Take or Release.
type Ref uint32

// An Extent is a range of addresses with its neighbours, which are zero at the
// ends of a region.
type Extent struct {
	Addr, Size, Ready int64
	Prev, Next        Ref
	Free              bool
}

// End returns the first address past e.
func (e Extent) End() int64 { return e.Addr + e.Size }

type node struct {
	addr, size int64
	ready      int64 // meaningless while used
	prev, next Ref   // by address
	up, down   Ref   // in the bin; down also links the spare nodes
	bin        uint16
	free       bool
}

// An Index is a set of regions. The zero value is empty and ready to use.
type Index struct {
	nodes []node // nodes[0] stands for "none": never free, its links written and never read
	spare Ref
	bins
}

// At describes an extent.
func (x *Index) At(r Ref) Extent {
	n := &x.nodes[r]
	return Extent{n.addr, n.size, n.ready, n.prev, n.next, n.free}
}

// SetReady records how many of a free extent's first bytes are ready.
func (x *Index) SetReady(r Ref, ready int64) { x.nodes[r].ready = ready }

// AddRegion adds a region, and returns it as one free extent.
func (x *Index) AddRegion(addr, size, ready int64) Ref {
	if x.nodes == nil {
		x.nodes = make([]node, 1, 64)
	}
	r := x.newNode()
	x.nodes[r] = node{addr: addr, size: size, ready: ready, free: true}
	x.push(x.nodes, r, binOf(size))
	return r
}

// RemoveRegion forgets a region that is one free extent.
func (x *Index) RemoveRegion(r Ref) {
	x.remove(x.nodes, r)
	x.dropNode(r)
}

// Fit returns the smallest free extent that holds size, and of equal ones the
// lowest, among the first few of size's own bin or else of the next. It returns
// zero if it finds none.
func (x *Index) Fit(size int64) Ref {
	b := binOf(size)
	if r := closest(x.nodes, x.heads[b%binCount], size); r != 0 {
		return r
	}
	return closest(x.nodes, x.above(b), size)
}

// Take marks the first size bytes of the free extent r as used, and returns them
// and their address. It returns a zero Ref if r is zero or they are not ready.
func (x *Index) Take(r Ref, size int64) (Ref, int64) {
	if r == 0 {
		return 0, 0
	}
	n := &x.nodes[r]
	if n.ready < size {
		return 0, 0
	}
	if n.size == size {
		x.remove(x.nodes, r)
		n.free = false
		return r, n.addr
	}
	// The rest keeps the node, which often stays in its bin.
	u := x.newNode()
	nodes := x.nodes
	rest, used := &nodes[r], &nodes[u]
	used.addr, used.size, used.prev, used.next = rest.addr, size, rest.prev, r
	nodes[rest.prev].next = u
	rest.prev = u
	rest.addr += size
	rest.size -= size
	rest.ready -= size
	if b := binOf(rest.size); b != rest.bin {
		x.remove(nodes, r)
		x.push(nodes, r, b)
	}
	return u, used.addr
}

// Release frees a used extent.
func (x *Index) Release(r Ref) {
	nodes := x.nodes
	n := &nodes[r]
	prev, next := &nodes[n.prev], &nodes[n.next]
	var keep Ref
	switch {
	case next.free:
		keep = n.next
		next.addr, next.prev = n.addr, n.prev
		next.size += n.size
		next.ready += n.size
		if prev.free {
			x.remove(nodes, n.prev)
			next.addr, next.prev = prev.addr, prev.prev
			next.size += prev.size
			next.ready = joinReady(prev, next.ready)
			x.dropNode(n.prev)
		}
		nodes[next.prev].next = keep
	case prev.free:
		keep = n.prev
		prev.ready = joinReady(prev, n.size)
		prev.size += n.size
		prev.next, next.prev = n.next, keep
	default:
		n.free, n.ready = true, n.size
		x.push(nodes, r, binOf(n.size))
		return
	}
	n.down, x.spare = x.spare, r
	k := &nodes[keep]
	if b := binOf(k.size); b != k.bin {
		x.remove(nodes, keep)
		x.push(nodes, keep, b)
	}
}

// joinReady returns the readiness of n followed by an extent with more bytes ready.
func joinReady(n *node, more int64) int64 {
	if n.ready < n.size {
		return n.ready
	}
	return n.ready + more
}

// newNode returns a node that is not free.
func (x *Index) newNode() Ref {
	r := x.spare
	if r == 0 {
		x.nodes = append(x.nodes, node{})
		return Ref(len(x.nodes) - 1)
	}
	x.spare = x.nodes[r].down
	return r
}

func (x *Index) dropNode(r Ref) {
	n := &x.nodes[r]
	n.free, n.down, x.spare = false, x.spare, r
}
