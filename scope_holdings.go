package berth

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/memory/brief"
)

// holdings is what a Scope owns. It leads to no Scope and no Tensor, so a backstop can
// free it after they are dropped.
//
// A tensor that is freed or changes owner does not tell its scope. Its entry goes stale
// instead, and stale entries are swept out whenever the list would grow.
type holdings struct {
	reservation *reservation // that ends with the scope, or nil

	mu       brief.Mutex
	closed   atomic.Bool // set under mu
	entries  []entry
	dropped  int // views that freeDropped has freed since it last swept
	children []*holdings
	tracked  map[string][]entry // by each name given to Track, and each path below it
}

// An entry is a reference, as it was owned at one time.
type entry struct {
	ref   *ref
	epoch uint32
}

// isStale reports whether that ownership has ended. Once true it stays so; false holds
// only under the storage's mu.
func (e entry) isStale() bool { return e.ref.freed.Load() || e.ref.epoch.Load() != e.epoch }

// free ends the reference if the ownership lasts, and reports whether that was the
// storage's last.
func (e entry) free() (last bool, err error) {
	if e.isStale() {
		return false, nil
	}
	st := e.ref.st
	st.mu.Lock()
	if !e.isStale() {
		e.ref.dropLocked()
		last = st.refs == 0 && !st.revoked
	}
	return last, st.unlockAndRelease()
}

// appendSwept appends v, first dropping what is stale if the slice is full. It leaves
// half the slice spare, so that sweeping takes constant time for each append.
func appendSwept[T any](list []T, v T, isStale func(T) bool) []T {
	if len(list) == cap(list) {
		list = slices.DeleteFunc(list, isStale)
		list = slices.Grow(list, max(len(list), 8))
	}
	return append(list, v)
}

// An entryList is where a scope's entries start out. A loop that opens a scope for each
// step gets the same list each time, which costs less than growing and collecting one.
type entryList = [64]entry

var entryLists = sync.Pool{New: func() any { return new(entryList) }}

func (h *holdings) addLocked(e entry) {
	if h.entries == nil {
		h.entries = entryLists.Get().(*entryList)[:0]
	}
	h.entries = appendSwept(h.entries, e, entry.isStale)
}

func (h *holdings) addIfOpen(e entry) bool {
	h.mu.Enter()
	isOpen := !h.closed.Load()
	if isOpen {
		h.addLocked(e)
	}
	h.mu.Leave()
	return isOpen
}

// recycle offers a list that nothing refers to any more to the next scope.
func recycle(entries []entry) {
	if cap(entries) == len(entryList{}) {
		clear(entries)
		entryLists.Put((*entryList)(entries[:cap(entries)]))
	}
}

// freeDropped frees a view that the program can no longer reach. A collection finds such
// views in great numbers, and their entries must not wait for the list to grow.
func (h *holdings) freeDropped(e entry) {
	_, _ = e.free() // only closing a device can fail, and nobody is left to tell
	h.mu.Lock()
	defer h.mu.Unlock()
	h.dropped++
	if h.dropped > len(h.entries)/4 {
		h.entries = slices.Clone(slices.DeleteFunc(h.entries, entry.isStale))
		h.dropped = 0
	}
}

// addChild reports whether h is still open.
func (h *holdings) addChild(child *holdings) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed.Load() {
		return false
	}
	h.children = appendSwept(h.children, child, func(c *holdings) bool { return c.closed.Load() })
	return true
}

// closeAndTake closes h and returns what it held.
func (h *holdings) closeAndTake() (entries []entry, children []*holdings) {
	h.mu.Enter()
	defer h.mu.Leave()
	h.closed.Store(true)
	entries, children = h.entries, h.children
	h.entries, h.children, h.tracked = nil, nil, nil
	return entries, children
}

// closeAndFree frees all that h and the scopes inside it hold.
func (h *holdings) closeAndFree() (err error) {
	entries, children := h.closeAndTake()
	for _, child := range children {
		err = appendError(err, child.closeAndFree())
	}
	for _, e := range entries {
		_, freeErr := e.free()
		err = appendError(err, freeErr)
	}
	recycle(entries)
	h.reservation.end()
	return err
}

// rememberLocked records a name from Track, with the entry that has it, if any. A tied
// tensor is known by all its names.
func (h *holdings) rememberLocked(name string, e entry) {
	if h.tracked == nil {
		h.tracked = map[string][]entry{}
	}
	list := h.tracked[name]
	switch {
	case e.ref == nil:
	case len(list) == 0:
		list = []entry{e} // most names are given once, and need no room to spare
	case list[len(list)-1] != e:
		list = appendSwept(list, e, entry.isStale)
	}
	h.tracked[name] = list
}

// exclusions holds the names given to Scope.Cleanup, and whether each has matched.
type exclusions map[string]bool

// match reports whether name is excluded, or lies below a name that is.
func (x exclusions) match(name string) (excluded bool) {
	for name != "" {
		if _, ok := x[name]; ok {
			x[name] = true
			excluded = true
		}
		name = name[:max(0, strings.LastIndexByte(name, '.'))]
	}
	return excluded
}

// takeAllButLocked removes and returns the entries that are not excluded.
func (h *holdings) takeAllButLocked(exclude []string) ([]entry, error) {
	excluded := exclusions{}
	for _, name := range exclude {
		excluded[name] = false
	}
	spared := map[entry]bool{}
	tracked := map[string][]entry{}
	for name, entries := range h.tracked {
		if excluded.match(name) {
			tracked[name] = entries
			for _, e := range entries {
				spared[e] = true
			}
		}
	}
	var kept, taken []entry
	for _, e := range h.entries {
		switch {
		case e.isStale():
		case excluded.match(e.ref.label()) || spared[e]:
			kept = append(kept, e)
		default:
			taken = append(taken, e)
		}
	}
	for _, name := range exclude {
		if !excluded[name] {
			return nil, fmt.Errorf("berth: nothing was freed, because the scope has nothing named %q to exclude; "+
				"check the spelling, or name it with Track", name)
		}
	}
	h.entries, h.tracked = kept, tracked
	return taken, nil
}
