package berth

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/memory/brief"
)

// A Scope is an [Allocator] that owns its tensors and frees them together:
//
//	s := berth.NewScope(h)
//	defer s.Close()
//
// Its tensors may be freed early, and may be sent to any device. A scope that is
// dropped without Close is reclaimed once none of its tensors is reachable, and they
// count as leaks.
type Scope struct {
	parent Allocator
	handle *Handle // where its tensors come from, unless that is someone else's Allocator
	held   *holdings
	guard  *backstop[holdings] // guarded by held.mu
}

// NewScope returns a scope whose tensors come from parent. If that is a scope, the new
// one nests inside it, and is closed with it at the latest.
func NewScope(parent Allocator) *Scope {
	s := &Scope{parent: parent, held: &holdings{}}
	switch p := parent.(type) {
	case *Handle:
		s.handle = p
	case *Scope:
		if p == nil || p.held == nil {
			s.parent = nil
			break
		}
		s.handle = p.handle
		if !p.held.addChild(s.held) {
			s.held.closed.Store(true)
		}
	}
	s.guard = scopeWatcher.watch(s.held)
	return s
}

var errScopeClosed = errorf(ErrClosed, "the Scope is closed or was not made by NewScope; make a new one")

func (s *Scope) isOpen() bool { return s != nil && s.held != nil && !s.held.closed.Load() }

// lock takes held.mu, unless the scope is closed.
func (s *Scope) lock() error {
	if !s.isOpen() {
		return errScopeClosed
	}
	s.held.mu.Lock()
	if s.held.closed.Load() {
		s.held.mu.Unlock()
		return errScopeClosed
	}
	return nil
}

func (s *Scope) unlock() {
	s.held.mu.Unlock()
	runtime.KeepAlive(s) // or the backstop could close it meanwhile
}

// Empty is [Handle.Empty] for a tensor that the scope owns.
func (s *Scope) Empty(dt DType, shape ...int) (*Tensor, error) {
	if !s.isOpen() {
		return nil, errScopeClosed
	}
	if s.handle == nil {
		return filled(s.parent, dt, shape, s.adopt)
	}
	st, err := s.handle.newStorage(dt, shape, (*Handle).allocate)
	if err != nil {
		return nil, err
	}
	return s.own(&st.first)
}

// own returns the tensor of a new reference, or ends it if the scope has closed.
func (s *Scope) own(r *ref) (*Tensor, error) {
	s.held.mu.Enter()
	open := !s.held.closed.Load()
	if open {
		s.held.add(entry{ref: r})
	}
	s.held.mu.Leave()
	if !open {
		_, err := entry{ref: r}.free()
		return nil, also(errScopeClosed, err)
	}
	return &Tensor{ref: r, scope: s}, nil
}

// adopt takes a tensor from its owner.
func (s *Scope) adopt(t *Tensor) error {
	if err := s.lock(); err != nil {
		return err
	}
	defer s.unlock()
	_, err := t.changeOwner(s, nil)
	return err
}

// firstFreed returns the error of the first freed tensor in v, if there is one.
func firstFreed(v any) (err error) {
	eachTensor(v, func(t *Tensor) bool {
		if err = t.lock(); err == nil {
			t.st.mu.Unlock()
		}
		return err == nil
	})
	return err
}

// Track makes the scope the owner of every tensor in v, and names each by its path below
// name, as in "model.Layers.0.W"; see [Tensors]. A tensor that would get the name ""
// keeps the one it has. If one is already freed, the error is [ErrFreed] and nothing
// changes.
func (s *Scope) Track(name string, v any) error {
	if err := firstFreed(v); err != nil {
		return err
	}
	if err := s.lock(); err != nil {
		return err
	}
	defer s.unlock()
	s.held.remember(name, entry{})
	named := map[*Tensor]bool{}
	for _, p := range placesIn(v) {
		e, err := p.tensor.changeOwner(s, nil)
		if err != nil {
			return err
		}
		path := joinPath(name, p.path)
		if path == "" {
			continue
		}
		s.held.remember(path, e)
		if !named[p.tensor] {
			named[p.tensor] = true
			p.tensor.SetName(path)
		}
	}
	return nil
}

func joinPath(name, path string) string {
	if name == "" || path == "" {
		return name + path
	}
	return name + "." + path
}

// Keep passes the scope's tensors in v to its parent scope, or to the caller if it has
// none, so that they outlive it. Tensors that have another owner stay as they are. If one
// is already freed, the error is [ErrFreed] and nothing changes.
func (s *Scope) Keep(v any) error {
	if !s.isOpen() {
		return errScopeClosed
	}
	if err := firstFreed(v); err != nil {
		return err
	}
	parent, _ := s.parent.(*Scope)
	if parent != nil {
		if err := parent.lock(); err != nil {
			return err
		}
		defer parent.unlock()
	}
	var err error
	eachTensor(v, func(t *Tensor) bool {
		_, err = t.changeOwner(parent, s)
		return err == nil
	})
	return err
}

// Close frees the scope's tensors that are not freed yet, and closes the scopes inside
// it. The memory stays in the device's cache. A second Close does nothing.
func (s *Scope) Close() error {
	if s == nil || s.held == nil {
		return nil
	}
	s.held.mu.Enter()
	scopeWatcher.stop(&s.guard)
	s.held.mu.Leave()
	return s.held.close()
}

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

// RetryBatch calls step with the batch size given, and again with half of it, rounded
// down, each time that step's error matches [ErrOutOfMemory]. It returns the size that
// succeeded, which is the one to start the next step with.
//
// Each attempt gets a new scope on a, closed when the attempt ends, so a failed one
// leaves nothing behind. Use [Scope.Keep] for results, once nothing more can fail.
//
// Any other error ends the attempts and is returned as it is. If a batch of one does
// not fit, the error matches ErrOutOfMemory. With any error the size is 0.
func RetryBatch(ctx context.Context, a Allocator, batch int, step func(s *Scope, batch int) error) (int, error) {
	if batch < 1 {
		return 0, fmt.Errorf("berth: the batch size is %d; it must be at least 1", batch)
	}
	if step == nil {
		return 0, nilArgument("function")
	}
	for n := batch; ; n /= 2 {
		if err := ended(ctx, "before a batch of "+strconv.Itoa(n)); err != nil {
			return 0, err
		}
		s := NewScope(a)
		switch err := finally(func() error { return step(s, n) }, s.Close); {
		case err == nil:
			return n, nil
		case !errors.Is(err, ErrOutOfMemory):
			return 0, err
		case n == 1:
			return 0, fmt.Errorf("%w (no batch size from %d down to 1 fits)", err, batch)
		}
	}
}

// Cleanup frees the scope's tensors, except those that have one of the given names or
// lie below one, as "model.w" lies below "model". It then collects garbage and empties
// the cache of each device they were on. The scope stays open and keeps what was
// excluded; scopes inside it are left alone.
//
// A name that [Scope.Track] did not give and no tensor of the scope has is an error, and
// nothing is freed.
func (s *Scope) Cleanup(exclude ...string) (Report, error) {
	if err := s.lock(); err != nil {
		return Report{}, err
	}
	doomed, err := s.held.takeAllBut(exclude)
	s.unlock()
	if err != nil {
		return Report{}, err
	}
	c := cleaning{report: Report{Excluded: slices.Clone(exclude)}}
	if s.handle != nil {
		c.handles = []*Handle{s.handle}
	}
	for _, e := range doomed {
		last, err := e.free()
		c.note(e.ref, "", last, err)
	}
	return c.finish()
}

// remember records a name from Track, with the entry that has it, if any. A tied tensor
// is known by all its names. h.mu must be held.
func (h *holdings) remember(name string, e entry) {
	if h.tracked == nil {
		h.tracked = map[string][]entry{}
	}
	list := h.tracked[name]
	if e.ref != nil && (len(list) == 0 || list[len(list)-1] != e) {
		if len(list) == 0 { // most names are given once, and need no room to spare
			list = []entry{e}
		} else {
			list = appendSwept(list, e, stale)
		}
	}
	h.tracked[name] = list
}

// takeAllBut removes and returns the entries that are not excluded. h.mu must be held.
func (h *holdings) takeAllBut(exclude []string) ([]entry, error) {
	matched := make(map[string]bool, len(exclude))
	for _, name := range exclude {
		matched[name] = false
	}
	excluded := func(name string) (yes bool) {
		for ; name != ""; name = name[:max(0, strings.LastIndexByte(name, '.'))] {
			if _, ok := matched[name]; ok {
				matched[name], yes = true, true
			}
		}
		return yes
	}
	spared, tracked := map[entry]bool{}, map[string][]entry{}
	for name, entries := range h.tracked {
		if excluded(name) {
			tracked[name] = entries
			for _, e := range entries {
				spared[e] = true
			}
		}
	}
	var kept, doomed []entry
	for _, e := range h.entries {
		switch {
		case stale(e):
		case excluded(e.ref.label()) || spared[e]:
			kept = append(kept, e)
		default:
			doomed = append(doomed, e)
		}
	}
	for _, name := range exclude {
		if !matched[name] {
			return nil, fmt.Errorf("berth: nothing was freed, because the scope has nothing named %q to exclude; check the spelling, or name it with Track", name)
		}
	}
	h.entries, h.tracked = kept, tracked
	return doomed, nil
}

// reclaim frees a reference that its owner dropped.
func (e entry) reclaim(what string) {
	st := e.ref.st
	st.mu.Lock()
	if e.current() {
		if !st.revoked {
			e.ref.reportLeak(what)
		}
		e.ref.drop()
	}
	if err := st.unlock(); err != nil {
		st.home.Load().m.Logger().Warn("berth: cannot reclaim a leaked tensor", "error", err)
	}
}
