package berth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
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
	parent      Allocator
	handle      *Handle // where its tensors come from, unless that is someone else's Allocator
	held        *holdings
	reservation *reservation        // that its tensors draw on: its own, an outer scope's, or nil
	guard       *backstop[holdings] // guarded by held.mu
}

// NewScope returns a scope whose tensors come from parent. If that is a scope, the new
// one nests inside it, and is closed with it at the latest.
func NewScope(parent Allocator) *Scope { return newScope(parent, &holdings{}) }

func newScope(parent Allocator, held *holdings) *Scope {
	s := &Scope{parent: parent, held: held}
	switch p := parent.(type) {
	case *Handle:
		s.handle = p
	case *Scope:
		if p == nil || p.held == nil {
			s.parent = nil
			break
		}
		s.handle, s.reservation = p.handle, p.reservation
		if !p.held.addChild(held) {
			held.closed.Store(true)
		}
	}
	s.guard = scopeWatcher.watch(held)
	return s
}

// Handle returns the handle that the scope's tensors come from, or nil if they come from
// an [Allocator] of your own.
func (s *Scope) Handle() *Handle {
	if s == nil {
		return nil
	}
	return s.handle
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
		return newFilled(s.parent, dt, shape, s.adopt)
	}
	st, err := s.handle.newStorage(dt, shape, s.reservation, (*Handle).allocate)
	if err != nil {
		return nil, err
	}
	return s.own(&st.first)
}

// View returns a view of all of t that the scope owns, whoever owns t. Further views of it
// are the scope's too. This is how a request takes a part of a long-lived tensor.
func (s *Scope) View(t *Tensor) (*Tensor, error) {
	if !s.isOpen() {
		return nil, errScopeClosed
	}
	if t.isFreed() {
		return nil, t.freedOrNilError()
	}
	return t.viewOwnedBy(s, t.dtype, t.shape(), 0, t.nbytes)
}

// Charge counts n bytes that another library holds on the device, such as a model of
// llama.cpp's, as if they were a tensor of the scope with that name. They count against
// the limit and draw on the scope's reservation, until release is called or the scope closes.
//
// The memory is taken already, so Charge neither waits nor refuses: cached memory makes way,
// and going past the limit counts in [Stats.Overdrafts]. To wait for room, make the scope
// with [Handle.Reserve] before loading.
func (s *Scope) Charge(name string, n Size) (release func(), err error) {
	if !s.isOpen() {
		return nil, errScopeClosed
	}
	h := s.handle
	if err := h.checkReservation(n); err != nil {
		return nil, err
	}
	st, err := h.describeStorage(Uint8, []int{int(n)})
	if err != nil {
		return nil, err
	}
	st.first.name.Store(&name)
	st.extra = &storageExtra{wrapped: true, reservation: s.reservation, release: func() {
		_ = h.charge(-int64(n), nil) // nothing is given to the driver, so nothing can fail
	}}
	err = h.charge(int64(n), s.reservation)
	if err == nil && !h.register(st) {
		err = errManagerClosed
	}
	if err != nil {
		st.refundLocked() // nobody else has st
		st.extra.release()
		return nil, err
	}
	t, err := s.own(&st.first)
	if err != nil {
		return nil, err
	}
	return func() { _ = Free(t) }, nil
}

// SetAside returns what is unused of the reservation that the scope's tensors draw on.
func (s *Scope) SetAside() Size {
	if s == nil || s.reservation == nil {
		return 0
	}
	s.handle.budget.mu.Lock()
	defer s.handle.budget.mu.Unlock()
	return Size(s.reservation.unusedLocked())
}

// Unreserve ends the reservation of a scope from [Handle.Reserve], and leaves the scope open
// with its tensors and charges. On any other scope it does nothing.
func (s *Scope) Unreserve() {
	if s != nil && s.held != nil {
		s.held.reservation.end()
	}
}

// Overdraft is [Handle.Overdraft] for tensors that draw on the scope's reservation. The
// caller frees them, not the scope.
func (s *Scope) Overdraft() Allocator {
	if s == nil {
		return overdraft{}
	}
	return overdraft{s.handle, s.reservation}
}

// own returns the tensor of a new reference, or ends it if the scope has closed.
func (s *Scope) own(r *ref) (*Tensor, error) {
	if !s.held.addIfOpen(entry{ref: r}) {
		_, freeErr := entry{ref: r}.free()
		return nil, appendError(errScopeClosed, freeErr)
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

// checkTensors returns an error unless every tensor in v can be reached and used.
func checkTensors(v any) (err error) {
	walkErr := eachTensor(v, func(t *Tensor) bool {
		err = t.lock()
		if err == nil {
			t.st.mu.Unlock()
		}
		return err == nil
	})
	return cmp.Or(err, walkErr)
}

// Track makes the scope the owner of every tensor in v, and names each by its path below
// name, as in "model.Layers.0.W"; see [Tensors]. A tensor that would get the name ""
// keeps the one it has. If one is already freed, the error is [ErrFreed] and nothing
// changes.
func (s *Scope) Track(name string, v any) error {
	if err := checkTensors(v); err != nil {
		return err
	}
	if err := s.lock(); err != nil {
		return err
	}
	defer s.unlock()
	s.held.rememberLocked(name, entry{})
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
		s.held.rememberLocked(path, e)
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
	if err := checkTensors(v); err != nil {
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
	walkErr := eachTensor(v, func(t *Tensor) bool {
		_, err = t.changeOwner(parent, s)
		return err == nil
	})
	return cmp.Or(err, walkErr)
}

// Close frees the scope's tensors that are not freed yet, closes the scopes inside
// it and ends its reservation. The memory stays in the device's cache. A second Close does nothing.
func (s *Scope) Close() error {
	if s == nil || s.held == nil {
		return nil
	}
	s.held.mu.Lock()
	scopeWatcher.stop(&s.guard)
	s.held.mu.Unlock()
	return s.held.closeAndFree()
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
		if err := checkContext(ctx, "before a batch of "+strconv.Itoa(n)); err != nil {
			return 0, err
		}
		s := NewScope(a)
		err := finally(func() error { return step(s, n) }, s.Close)
		switch {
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
	taken, err := s.held.takeAllButLocked(exclude)
	s.unlock()
	if err != nil {
		return Report{}, err
	}
	c := cleaning{report: Report{Excluded: slices.Clone(exclude)}}
	if s.handle != nil {
		c.handles = []*Handle{s.handle}
	}
	for _, e := range taken {
		last, err := e.free()
		c.note(e.ref, "", last, err)
	}
	return c.finish()
}
