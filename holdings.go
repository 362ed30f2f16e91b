package berth

import (
	"slices"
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
	mu       brief.Mutex
	closed   atomic.Bool // set under mu
	entries  []entry
	children []*holdings
	tracked  map[string][]entry // by each name given to Track, and each path below it
}

// An entry is a reference, as it was owned at one time.
type entry struct {
	ref   *ref
	epoch uint32
}

// current reports whether that ownership lasts. Once false it stays so; true holds only
// under the storage's mu.
func (e entry) current() bool { return !e.ref.freed.Load() && e.ref.epoch.Load() == e.epoch }

// free ends the reference if the ownership lasts, and reports whether that was the
// storage's last.
func (e entry) free() (last bool, err error) {
	if !e.current() {
		return false, nil
	}
	st := e.ref.st
	st.mu.Lock()
	if e.current() {
		e.ref.drop()
		last = st.refs == 0 && !st.revoked
	}
	return last, st.unlock()
}

// retire is free for the usual case, the only reference to an idle storage on h, but
// leaves the block and the list to [Handle.release]. In any other case it does nothing.
func (e entry) retire(h *Handle) bool {
	st := e.ref.st
	st.mu.Lock()
	usual := e.current() && st.refs == 1 && !st.gone && !st.inUse() && !st.spilled && st.extra == nil && st.home.Load() == h
	if usual {
		e.ref.drop()
		st.gone = true
	}
	st.mu.Unlock()
	return usual
}

// freeAll frees the entries, and overwrites the list.
func freeAll(entries []entry) (err error) {
	var h *Handle
	retired := entries[:0]
	for _, e := range entries {
		if stale(e) {
			continue
		}
		if len(retired) == 0 {
			h = e.ref.st.home.Load()
		}
		if e.retire(h) {
			retired = append(retired, e)
		} else if _, freeErr := e.free(); freeErr != nil {
			err = also(err, freeErr)
		}
	}
	if len(retired) == 0 {
		return err
	}
	return also(err, h.release(retired))
}

// appendSwept appends v, first dropping what is stale if the slice is full. It leaves
// half the slice spare, so that sweeping takes constant time for each append.
func appendSwept[T any](list []T, v T, stale func(T) bool) []T {
	if len(list) == cap(list) {
		list = slices.DeleteFunc(list, stale)
		list = slices.Grow(list, max(len(list), 8))
	}
	return append(list, v)
}

func stale(e entry) bool { return !e.current() }

// An entryList is where a scope's entries start out. A loop that opens a scope for each
// step gets the same list each time, which costs less than growing and collecting one.
type entryList = [64]entry

var entryLists = sync.Pool{New: func() any { return new(entryList) }}

// add needs h.mu held.
func (h *holdings) add(e entry) {
	if h.entries == nil {
		h.entries = entryLists.Get().(*entryList)[:0]
	}
	h.entries = appendSwept(h.entries, e, stale)
}

// addChild reports whether h is still open.
func (h *holdings) addChild(child *holdings) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.closed.Load() {
		h.children = appendSwept(h.children, child, func(c *holdings) bool { return c.closed.Load() })
	}
	return !h.closed.Load()
}

// take closes h and returns what it held.
func (h *holdings) take() (entries []entry, children []*holdings) {
	h.mu.Enter()
	defer h.mu.Leave()
	h.closed.Store(true)
	entries, children = h.entries, h.children
	h.entries, h.children, h.tracked = nil, nil, nil
	return entries, children
}

// close frees all that h and the scopes inside it hold.
func (h *holdings) close() (err error) {
	entries, children := h.take()
	for _, child := range children {
		err = also(err, child.close())
	}
	for some := range slices.Chunk(entries, len(entryList{})) { // so that no lock is held for long
		err = also(err, freeAll(some))
	}
	if cap(entries) == len(entryList{}) {
		clear(entries)
		entryLists.Put((*entryList)(entries[:cap(entries)]))
	}
	return err
}

// reclaim frees what a dropped scope held. The scopes inside it were dropped too, since
// each keeps its parent reachable, and have their own backstops.
func (h *holdings) reclaim() {
	entries, _ := h.take()
	for _, e := range entries {
		e.reclaim("a Scope was dropped without Close")
	}
}
