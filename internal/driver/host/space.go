package host

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/driver"
)

// A span is a range of addresses, aligned to hugePage at both ends.
type span struct {
	addr driver.Addr
	size int64
}

func (s span) end() driver.Addr { return s.addr + driver.Addr(s.size) }

// A space hands out spans. It maps them readable and writable and never unmaps
// one, so a slice that outlives its memory cannot fault. A returned span holds no
// RAM and goes to the next caller that it fits.
type space struct {
	mu   sync.Mutex
	idle []span // in address order, neighbours merged
}

// addresses serves every context of the process.
var addresses space

// take returns a span of at least n bytes.
func (s *space) take(n int64) (span, error) {
	if n <= 0 {
		return span{}, fmt.Errorf("host: cannot allocate %d bytes", n)
	}
	if n > math.MaxInt64-2*hugePage {
		return span{}, fmt.Errorf("host: no address range of %d bytes: %w", n, driver.ErrOutOfMemory)
	}
	n = (n + hugePage - 1) &^ (hugePage - 1)
	if got, ok := s.reuse(n); ok {
		// This drops what stale slices wrote. On macOS it also makes merged spans
		// one region again, which Metal needs in order to wrap them.
		return got, discard(got)
	}
	return mapSpan(n)
}

// reuse cuts n bytes from the smallest idle span that has them.
func (s *space) reuse(n int64) (span, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	best := -1
	for i, c := range s.idle {
		if c.size >= n && (best < 0 || c.size < s.idle[best].size) {
			best = i
		}
	}
	if best < 0 {
		return span{}, false
	}
	got := span{s.idle[best].addr, n}
	s.idle[best] = span{got.end(), s.idle[best].size - n}
	if s.idle[best].size == 0 {
		s.idle = slices.Delete(s.idle, best, best+1)
	}
	return got, true
}

// put gives a span's RAM to the system and keeps its addresses for reuse.
func (s *space) put(r span) error {
	if err := discard(r); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	i, _ := slices.BinarySearchFunc(s.idle, r.addr, func(c span, a driver.Addr) int { return cmp.Compare(c.addr, a) })
	if i < len(s.idle) && r.end() == s.idle[i].addr {
		r.size += s.idle[i].size
		s.idle = slices.Delete(s.idle, i, i+1)
	}
	if i > 0 && s.idle[i-1].end() == r.addr {
		s.idle[i-1].size += r.size
		return nil
	}
	s.idle = slices.Insert(s.idle, i, r)
	return nil
}

// mapSpan takes n new bytes of address space from the system.
func mapSpan(n int64) (span, error) {
	p, err := unix.MmapPtr(-1, 0, nil, uintptr(n+hugePage), readWrite, anonymous)
	if err != nil {
		return span{}, fmt.Errorf("host: mapping %d bytes: %w: %w", n, err, driver.ErrOutOfMemory)
	}
	// The slack on either side was never handed out, so it may be unmapped. That
	// lets the next span lie against this one and merge with it.
	raw := span{driver.Addr(p), n + hugePage}
	got := span{raw.end()&^(hugePage-1) - driver.Addr(n), n}
	for _, slack := range []span{{raw.addr, int64(got.addr - raw.addr)}, {got.end(), int64(raw.end() - got.end())}} {
		if slack.size > 0 {
			_ = unix.MunmapPtr(pointer(slack.addr), uintptr(slack.size)) // failing only wastes addresses
		}
	}
	preferHugePages(got)
	return got, nil
}

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_NORESERVE
)

// addressLimit returns the tighter of `ulimit -v` and `ulimit -d`, which both
// count addresses that hold no RAM.
func addressLimit() int64 {
	limit := uint64(math.MaxInt64)
	for _, resource := range []int{unix.RLIMIT_AS, unix.RLIMIT_DATA} {
		var r unix.Rlimit
		if unix.Getrlimit(resource, &r) == nil {
			limit = min(limit, r.Cur)
		}
	}
	return int64(limit)
}
