package host

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/text/size"
)

// The kernel grants memory that it does not have, and kills the process when too much of it is
// touched. Its figure for free memory also ignores what it has granted and nobody has touched
// yet. So a device lists the huge pages that it has handed out, asks the kernel which of them
// are resident, and counts the rest as used. A page that was once resident leaves the list.
//
// Measuring reads several files. One measurement therefore stands for a moment, less what is
// granted meanwhile, as long as that leaves most of the free memory. A refusal always measures
// anew, and where memory cannot be measured nothing is refused.

// readingLifetime is how long a measurement may stand.
const readingLifetime = 20 * time.Millisecond

// A room is the host's memory, as all contexts of a device share it.
type room struct {
	memory func() (total, free int64, err error)
	now    func() time.Time

	mu          sync.Mutex
	untouched   map[driver.Addr]struct{} // huge pages that were granted, and not yet seen resident
	total, free int64                    // as last measured
	granted     int64                    // since then
	measuredAt  time.Time
}

func newRoom(memory func() (total, free int64, err error)) *room {
	return &room{memory: memory, now: time.Now, untouched: map[driver.Addr]struct{}{}}
}

// measure returns the memory that the process may use, and how much more it can touch.
func (r *room) measure() (total, free int64, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	err = r.measureLocked()
	return r.total, r.free, err
}

func (r *room) measureLocked() error {
	// In this order, a page that is touched meanwhile counts twice and not never.
	untouched := r.untouchedLocked()
	total, free, err := r.memory()
	if err != nil {
		return err
	}
	r.total = total
	r.free = max(0, free-untouched)
	r.granted = 0
	r.measuredAt = r.now()
	return nil
}

// untouchedLocked returns the granted bytes that are not resident.
func (r *room) untouchedLocked() (n int64) {
	pages := slices.Sorted(maps.Keys(r.untouched))
	for len(pages) > 0 {
		run := span{pages[0], 0}
		for len(pages) > 0 && pages[0] == run.end() && run.size < 256*hugePage {
			run.size += hugePage
			pages = pages[1:]
		}
		for i, absent := range absentBytes(run) {
			n += absent
			if absent == 0 {
				delete(r.untouched, run.addr+driver.Addr(i)*hugePage)
			}
		}
	}
	return n
}

// refreshLocked measures, unless the last measurement is good enough to grant n more bytes.
func (r *room) refreshLocked(n int64) error {
	if r.now().Sub(r.measuredAt) < readingLifetime && n <= r.free/8-r.granted {
		return nil
	}
	return r.measureLocked()
}

// estimate is measure, from the last measurement if that is good enough.
func (r *room) estimate() (total, free int64, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	err = r.refreshLocked(0)
	return r.total, r.free - r.granted, err
}

// checkTotal returns an error unless n bytes could ever be touched along with those held.
func (r *room) checkTotal(n, held int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if n <= r.total-held {
		return nil
	}
	if r.measureLocked() == nil && n > r.total-held {
		return fmt.Errorf("host: %s on top of %s is more than the %s that this process may use: %w",
			size.Format(n), size.Format(held), size.Format(r.total), driver.ErrOutOfMemory)
	}
	return nil
}

// grant counts s as used, or returns an error if it cannot all be touched now.
func (r *room) grant(s span) error {
	if !freeIsBinding {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.refreshLocked(s.size) == nil && s.size > r.free-r.granted {
		return fmt.Errorf("host: %s is more than the %s available: %w", size.Format(s.size), size.Format(r.free), driver.ErrOutOfMemory)
	}
	r.granted += s.size
	for a := s.addr; a < s.end(); a += hugePage {
		r.untouched[a] = struct{}{}
	}
	return nil
}

// forget stops counting s, whose RAM has gone back to the system.
func (r *room) forget(s span) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s.size/hugePage > int64(len(r.untouched)) { // as a whole reserved range is
		maps.DeleteFunc(r.untouched, func(a driver.Addr, _ struct{}) bool { return s.addr <= a && a < s.end() })
		return
	}
	for a := s.addr; a < s.end(); a += hugePage {
		delete(r.untouched, a)
	}
}
