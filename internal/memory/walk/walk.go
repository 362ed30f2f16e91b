package walk

import (
	"errors"
	"fmt"
	"strconv"
	"sync"
	"unsafe"
)

// Each calls fn with each distinct non-nil *T in v, until fn returns false. If it passes
// a channel with leaves in it, it goes on, and then returns an error that names it.
func (w *Walker[T]) Each(v any, fn func(*T) bool) error { return w.EachWithHolders(v, fn, nil) }

// EachWithHolders is Each, and also calls holder, unless that is nil, with each distinct
// value that implements [Options.Holder], before the leaves inside it.
func (w *Walker[T]) EachWithHolders(v any, fn func(*T) bool, holder func(any)) error {
	if t, ok := v.(*T); ok {
		if t != nil {
			fn(t)
		}
		return nil
	}
	s := newState()
	defer s.release()
	metChannel := false
	w.run(s, v, fn, func(other value) bool {
		if other.plan.holder && holder != nil {
			holder(other.reflect().Addr().Interface())
		}
		metChannel = metChannel || other.plan.kind == kindChannel
		return true
	})
	if metChannel {
		return w.findChannel(v)
	}
	return nil
}

// findChannel returns the error of the first channel in v that has leaves in it.
func (w *Walker[T]) findChannel(v any) (err error) {
	s := newState()
	defer s.release()
	s.pathDepth = namedDepth
	w.run(s, v, func(*T) bool { return true }, func(other value) bool {
		if other.plan.kind == kindChannel {
			err = s.channelError()
		}
		return err == nil
	})
	return err
}

func (s *state) channelError() error {
	return fmt.Errorf("the tensors in the channel %q cannot be reached; receive them first, or tag the field `berth:\"-\"`", s.path)
}

// namedDepth is how many steps of a path Named spells out.
const namedDepth = 256

// Named is Each with the first path that leads to each leaf. The paths along a chain
// would take quadratic space, so one of more than 256 steps is cut there and ends in
// "#" and the leaf's number in the walk. It passes over channels.
func (w *Walker[T]) Named(v any, fn func(path string, t *T) bool) {
	s := newState()
	defer s.release()
	s.pathDepth = namedDepth
	count := 0
	w.run(s, v, func(t *T) bool {
		path := string(s.path)
		if s.depth > namedDepth {
			path += ".#" + strconv.Itoa(count)
		}
		count++
		return fn(path, t)
	}, func(value) bool { return true })
}

// ErrTooManyPaths is what Places gives for a web of pointers, which has exponentially
// many paths, and for a long chain, whose paths take quadratic space.
var ErrTooManyPaths = errors.New("its parts point at each other in too many ways, or too deeply, to name them all; " +
	"tag the fields that point back or sideways with `berth:\"-\"`")

// Places calls fn for every path that leads to a leaf of any of the Walker's types,
// so a shared leaf comes once under each of its names. It does not follow a reference
// to something that it is already inside. It stops at fn's first error and returns it.
func (w *Walker[T]) Places(v any, fn func(path string, leaf any) error) (err error) {
	s := newState()
	defer s.release()
	s.pathDepth = mostSteps
	s.inside = map[ref]bool{}
	report := func(leaf any) bool {
		if s.depth > mostSteps {
			err = ErrTooManyPaths
		} else {
			err = fn(string(s.path), leaf)
		}
		return err == nil
	}
	w.run(s, v, func(t *T) bool { return report(t) }, func(other value) bool {
		if other.plan.kind == kindChannel {
			err = s.channelError()
			return false
		}
		return !other.plan.isLeaf() || report(other.reflect().Interface())
	})
	if s.goesInCircles() {
		return ErrTooManyPaths
	}
	return err
}

// A frame is a container with children still to visit. One with no plan marks where
// Places leaves a reference.
type frame struct {
	value       // the struct or map, or the first element
	next, n int // children
	indexed bool
	entries []entry
	leaving ref

	pathLen, depth int // of the container
}

// A state is the memory of one walk. States are pooled.
type state struct {
	stack []frame
	seen  refSet

	pathDepth int // steps to record; 0 for no paths
	path      []byte
	depth     int

	inside   map[ref]bool // for Places: the references on the current path
	revisits int
}

var states = sync.Pool{New: func() any { return new(state) }}

func newState() *state { return states.Get().(*state) }

// release returns s to the pool, holding on to nothing of the caller's.
func (s *state) release() {
	clear(s.stack)
	s.stack = s.stack[:0]
	s.seen.reset()
	s.path, s.inside = s.path[:0], nil
	s.pathDepth, s.depth, s.revisits = 0, 0, 0
	states.Put(s)
}

// goesInCircles reports whether Places has come back to references far more often than
// sharing a layer, even throughout a deep model, would explain.
func (s *state) goesInCircles() bool { return s.revisits > 1<<16+16*s.seen.count }

// run walks root depth first, until a callback returns false. It calls leaf with each *T,
// and other with each other leaf, holder and channel that has leaves in it.
func (w *Walker[T]) run(s *state, root any, leaf func(*T) bool, other func(value) bool) {
	for v := w.copyOf(root); w.visit(s, v, leaf, other); v = s.nextChild() {
		if len(s.stack) == 0 || s.goesInCircles() {
			return
		}
	}
}

// visit follows v through pointers and interfaces. It reports what it ends at, or pushes
// a frame for its children. It returns false to end the walk.
func (w *Walker[T]) visit(s *state, v value, leaf func(*T) bool, other func(value) bool) bool {
	for v.plan != nil && v.plan.searched {
		if v.plan.holder && s.seen.add(refTo(v.at, v.plan, -1)) && !other(v) {
			return false
		}
		switch v.plan.kind {
		case kindInterface:
			held := v.dynamic()
			if t, ok := held.(*T); ok { // the usual case needs no copy
				return !s.isNewLeaf(unsafe.Pointer(t)) || leaf(t)
			}
			v = w.copyOf(held)
		case kindSynced:
			v = v.load()
		case kindPointer:
			if v.pointer() == nil || !s.enter(refTo(v.pointer(), v.plan, 0)) {
				return true
			}
			v = value{v.plan.elem, v.pointer()}
		case kindLeaf:
			return !s.isNewLeaf(v.pointer()) || leaf((*T)(v.pointer()))
		case kindOther, kindNumbers:
			return other(v)
		case kindChannel:
			return v.reflect().Len() == 0 || other(v)
		default:
			w.pushChildren(s, v)
			return true
		}
	}
	return true
}

func (s *state) isNewLeaf(at unsafe.Pointer) bool {
	wantsEveryPath := s.inside != nil
	return at != nil && (wantsEveryPath || s.seen.add(ref{at: at}))
}

func (w *Walker[T]) pushChildren(s *state, v value) {
	switch v.plan.kind {
	case kindStruct:
		if n := len(v.plan.entered); n > 0 {
			s.push(v, n)
		}
	case kindArray, kindSlice:
		first, n := v.elements()
		if n > 0 && (v.plan.kind == kindArray || s.enter(refTo(first.at, v.plan, n))) {
			s.push(first, n).indexed = true
		}
	case kindMap:
		if v.pointer() == nil || !s.enter(refTo(v.pointer(), v.plan, 0)) {
			return
		}
		if entries := w.entries(v); len(entries) > 0 {
			s.push(v, len(entries)).entries = entries
		}
	}
}

// enter reports whether the walk should follow r.
func (s *state) enter(r ref) bool {
	first := s.seen.add(r)
	if s.inside == nil {
		return first
	}
	if s.inside[r] {
		return false
	}
	if !first {
		s.revisits++
	}
	s.inside[r] = true
	s.push(value{}, 1).leaving = r
	return true
}

// push adds a frame with n > 0 children.
func (s *state) push(v value, n int) *frame {
	s.stack = append(s.stack, frame{value: v, n: n, pathLen: len(s.path), depth: s.depth})
	return &s.stack[len(s.stack)-1]
}

// nextChild advances the top frame. It drops the frame before the last child is
// visited, so a linked list needs one frame and not one for each link.
func (s *state) nextChild() (child value) {
	f := &s.stack[len(s.stack)-1]
	switch {
	case f.plan == nil:
		delete(s.inside, f.leaving)
	case f.indexed:
		child = f.value.next(f.next)
	case f.entries != nil:
		child = value{f.plan.elem, f.entries[f.next].elem}
	default:
		child = f.field(&f.plan.entered[f.next])
	}
	if s.pathDepth > 0 && f.plan != nil {
		s.nameChild(f)
	}
	f.next++
	if f.next == f.n {
		*f = frame{}
		s.stack = s.stack[:len(s.stack)-1]
	}
	return child
}

// nameChild sets the path to that of f's next child.
func (s *state) nameChild(f *frame) {
	s.path, s.depth = s.path[:f.pathLen], f.depth
	isStruct := !f.indexed && f.entries == nil
	if isStruct && f.plan.entered[f.next].inline {
		return
	}
	s.depth++
	if s.depth > s.pathDepth {
		return
	}
	if s.depth > 1 {
		s.path = append(s.path, '.')
	}
	switch {
	case isStruct:
		s.path = append(s.path, f.plan.entered[f.next].name...)
	case f.indexed:
		s.path = strconv.AppendInt(s.path, int64(f.next), 10)
	default:
		s.path = append(s.path, f.entries[f.next].label...)
	}
}
