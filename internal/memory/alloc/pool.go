// Package alloc is the caching allocator of one device.
//
// Addresses and memory are separate problems. A [Pool] reserves large ranges of
// addresses and maps pages, of any multiple of the driver's granularity, into
// the parts that it uses. A request goes to the free addresses that fit it best.
// If they are mapped it is a hit, which takes one lock, calls no driver and
// allocates nothing. Otherwise it is a miss, which fills the holes with new pages,
// or with idle ones moved from elsewhere. Live bytes never change address.
//
// Where pages cannot be mapped, or when asked, the same index runs over fixed
// segments, each of which goes back to the driver only when wholly free.
//
//	pool.go      the hit, settings and statistics
//	miss.go      the order of a miss's steps, and the bounds on growth
//	pages.go     mapping, moving and releasing pages
//	policy.go    how large pages are, and when to move rather than grow
//	segments.go  fixed segments
//	parked.go    freed blocks that a stream may still be using
//
// Unexported methods of Pool need p.mu held, unless they say otherwise.
package alloc

import (
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc/extent"
	"github.com/berth/berth/internal/memory/brief"
)

const (
	// smallMax is the largest block that counts as small. Small blocks are kept
	// apart, so that they do not cut up the space of large ones.
	smallMax = 1 << 20

	// unbounded stands for "no bound". Sums of a few of it do not overflow.
	unbounded = math.MaxInt64 >> 4
)

// Config is what a Pool stands on.
type Config struct {
	Context driver.Context
	// Memory reports the device's memory. It is asked on a miss. If it is nil
	// or fails, the pool learns of a full device from the driver's refusal.
	Memory func() (total, free int64, err error)
	Gate   Gate // may be nil
}

// A Gate has a say in a pool's growth. It is called with the pool's lock held,
// so it must not call the pool.
type Gate interface {
	// Admit is asked before n more bytes are taken from the driver. On a
	// refusal the pool asks for the least that would do, then moves idle pages.
	Admit(n int64) error
	// Holding is told the reserved bytes after every admitted growth, failed or
	// not, and before memory is given back.
	Holding(reserved int64)
}

// A BoundedGate is a Gate that can say how far it would let the pool grow, so
// that pages get smaller before the first refusal and not only after it.
type BoundedGate interface {
	Gate
	// Room estimates the most that Admit would accept now, or is negative if
	// that is unknown. It is asked on every miss.
	Room() int64
}

// A Block is a piece of device memory, aligned to 256 bytes or better.
type Block struct {
	Addr  driver.Addr
	size  int64 // as requested
	ref   extent.Ref
	arena uint8
}

// Stats describes a pool. Live counts bytes as requested; Reserved counts all
// that the pool holds of the device.
type Stats struct {
	Live, PeakLive         int64
	Reserved, PeakReserved int64
	Limit                  int64 // 0 is none
	Allocs                 int64
	DriverCalls            int64 // memory calls as CUDA counts them, refusals included
	PageMoves              int64
}

// An arena is the space for one class of block.
type arena struct {
	index    extent.Index
	pages    []mapping     // by address
	ranges   []driver.Addr // reserved for pages
	segments map[driver.Addr]int64
	held     int64 // bytes in pages or segments
}

// An arena's number is a sum of these.
const (
	large      = 1
	fixed      = 2
	arenaCount = 4
)

// A Pool hands out the memory of one device. It is safe for concurrent use.
type Pool struct {
	mu brief.Mutex
	// ceiling is the most live bytes that a hit may lead to. It is zero while
	// every request has to take the slow path.
	ceiling int64
	mode    uint8 // fixed or 0, for new blocks
	stats   Stats
	record  int64 // no more than stats.PeakLive or demand, which spares a hit from checking both

	cfg        Config
	mapper     driver.Mapper // nil without virtual memory
	granule    int64
	expandable bool // the caller's wish
	noRanges   bool // the driver refused to reserve addresses
	closed     bool
	hasFreed   bool          // any block, ever
	demand     int64         // the most live bytes asked for since the last Trim
	refusedAt  int64         // reserved bytes at the Gate's last refusal, or unbounded
	loose      []driver.Page // reserved and not mapped; empty between calls unless the driver failed

	parked  []parkedBlock
	waiters int // calls waiting, unlocked, for a parked block
	waited  sync.Cond

	arenas [arenaCount]arena
}

// New returns an empty pool, with expandable segments on where the driver has
// virtual memory.
func New(cfg Config) *Pool {
	p := &Pool{cfg: cfg, granule: segmentStep, expandable: true, refusedAt: unbounded}
	p.waited.L = &p.mu
	if m, ok := cfg.Context.(driver.Mapper); ok {
		p.mapper = m
		p.granule = m.Granularity()
	}
	p.refresh()
	return p
}

// Alloc returns a block of n bytes, n > 0, with unspecified contents. It may
// wait for parked blocks. If there is no room, the error is an [*OutOfMemory].
func (p *Pool) Alloc(n int64) (Block, error) {
	p.mu.Enter()
	if n > 0 && n <= p.ceiling-p.stats.Live {
		a := p.mode | classOf(n)
		x := &p.arenas[a%arenaCount].index
		size := (n + extent.Step - 1) &^ (extent.Step - 1)
		if ref, addr := x.Take(x.Fit(size), size); ref != 0 {
			p.count(n)
			p.mu.Leave()
			return Block{driver.Addr(addr), n, ref, a}, nil
		}
	}
	p.mu.Leave()
	return p.allocSlow(n)
}

// Free takes a block back. Freeing one twice corrupts the pool. After Close it
// does nothing.
func (p *Pool) Free(b Block) {
	p.mu.Enter()
	if !p.closed && b.ref != 0 {
		p.stats.Live -= b.size
		p.hasFreed = true
		p.arenas[b.arena%arenaCount].index.Release(b.ref)
	}
	p.mu.Leave()
}

func (p *Pool) count(n int64) {
	p.stats.Allocs++
	p.stats.Live += n
	if p.stats.Live > p.record {
		p.stats.PeakLive = max(p.stats.PeakLive, p.stats.Live)
		p.demand = max(p.demand, p.stats.Live)
		p.record = min(p.stats.PeakLive, p.demand)
	}
}

func classOf(n int64) uint8 {
	if n > smallMax {
		return large
	}
	return 0
}

func roundUp(n, step int64) int64 { return (n + step - 1) / step * step }

// refresh works out what the fast path reads.
func (p *Pool) refresh() {
	p.mode = fixed
	if p.mapper != nil && p.expandable && !p.noRanges {
		p.mode = 0
	}
	p.ceiling = p.limit()
	if p.closed || p.stats.Reserved > p.ceiling {
		p.ceiling = 0
	}
}

func (p *Pool) limit() int64 {
	if p.stats.Limit == 0 {
		return unbounded
	}
	return min(p.stats.Limit, unbounded)
}

// Trim waits for parked blocks, then gives the driver every idle page and every
// free segment.
func (p *Pool) Trim() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.refresh()
	err := p.drain()
	p.demand = p.stats.Live
	p.record = 0
	p.noRanges = false
	p.refusedAt = unbounded
	return errors.Join(err, p.shrink(0))
}

// SetLimit bounds the reserved bytes; 0 removes the bound. Cached memory above a
// new limit goes back at once. Live blocks stay, and Alloc fails until enough of
// them are freed.
func (p *Pool) SetLimit(limit int64) error {
	if limit < 0 {
		return fmt.Errorf("alloc: the limit %d is negative; use 0 for no limit", limit)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.refresh()
	if p.closed {
		return ErrClosed
	}
	p.stats.Limit = limit
	return p.shrink(p.limit())
}

// SetExpandable chooses between mapped pages and fixed segments for new blocks.
// Turning it on fails with [errors.ErrUnsupported] where the driver has no
// virtual memory.
func (p *Pool) SetExpandable(on bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		return ErrClosed
	case on && p.mapper == nil:
		return fmt.Errorf("alloc: expandable segments need virtual memory, which this device's driver lacks: %w", errors.ErrUnsupported)
	}
	p.expandable, p.noRanges = on, false
	p.refresh()
	return nil
}

// Stats returns the current figures.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

// ResetPeaks lowers both peaks to the current figures.
func (p *Pool) ResetPeaks() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stats.PeakLive, p.stats.PeakReserved, p.record = p.stats.Live, p.stats.Reserved, 0
}

// Close gives everything back, live blocks included, and leaves the Context
// open. If the driver fails, calling it again retries what is left.
func (p *Pool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.refresh()
	errs := []error{p.drain()}
	for p.waiters > 0 {
		p.waited.Wait()
	}
	for _, b := range p.parked {
		p.freeEvents(b.events)
	}
	p.parked, p.stats.Live = nil, 0
	for i := range p.arenas {
		a := &p.arenas[i]
		a.index = extent.Index{}
		errs = append(errs, p.closeSegments(a), p.closePages(a))
	}
	return errors.Join(append(errs, p.releaseLoose())...)
}
