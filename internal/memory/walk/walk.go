package walk

import (
	"errors"
	"strconv"
	"sync"
	"unsafe"
)

// Each calls fn with each distinct non-nil *T in v, until fn returns false. It
// allocates only to sort a map and to remember more than a few pointers.
func (w *Walker[T]) Each(v any, fn func(*T) bool) {
	if t, ok := v.(*T); ok {
		if t != nil {
			fn(t)
		}
		return
	}
	s := begin(v)
	w.run(s, func(leaf value) bool { return leaf.plan.kind != kindLeaf || fn((*T)(leaf.word())) })
	s.end()
}

// namedDepth is how many steps of a path Named spells out.
const namedDepth = 256

// Named is Each with the first path that leads to each leaf. The paths along a chain
// would take quadratic space, so one of more than 256 steps is cut there and ends in
// "#" and the leaf's number in the walk.
func (w *Walker[T]) Named(v any, fn func(path string, t *T) bool) {
	s := begin(v)
	s.pathDepth = namedDepth
	count := 0
	w.run(s, func(leaf value) bool {
		if leaf.plan.kind != kindLeaf {
			return true
		}
		path := string(s.path)
		if s.depth > namedDepth {
			path += ".#" + strconv.Itoa(count)
		}
		count++
		return fn(path, (*T)(leaf.word()))
	})
	s.end()
}

// ErrTooManyPaths is what Places gives for a web of pointers, which has exponentially
// many paths, and for a long chain, whose paths take quadratic space.
var ErrTooManyPaths = errors.New("its parts point at each other in too many ways, or too deeply, to name them all; " +
	"tag the fields that point back or sideways with `berth:\"-\"`")

// Places calls fn for every path that leads to a leaf of any of the Walker's types,
// so a shared leaf comes once under each of its names. It does not follow a reference
// to something that it is already inside. It stops at fn's first error and returns it.
func (w *Walker[T]) Places(v any, fn func(path string, leaf any) error) (err error) {
	s := begin(v)
	s.pathDepth, s.inside = mostSteps, map[ref]bool{}
	w.run(s, func(leaf value) bool {
		switch {
		case s.depth > mostSteps:
			err = ErrTooManyPaths
		case leaf.plan.kind == kindLeaf:
			err = fn(string(s.path), (*T)(leaf.word()))
		default:
			err = fn(string(s.path), leaf.reflect().Interface())
		}
		return err == nil
	})
	if s.goesInCircles() {
		err = ErrTooManyPaths
	}
	s.end()
	return err
}

// goesInCircles reports whether Places has come back to references far more often than
// sharing a layer, even throughout a deep model, would explain.
func (s *state) goesInCircles() bool { return s.revisits > 1<<16+16*s.seen.n }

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
	root  any
	stack []frame
	seen  refSet

	pathDepth int // steps to record; 0 for no paths
	path      []byte
	depth     int

	inside   map[ref]bool // for Places: the references on the current path
	revisits int

	firstFrames [6]frame
}

var states = sync.Pool{New: func() any {
	s := new(state)
	s.stack = s.firstFrames[:0]
	return s
}}

func begin(v any) *state {
	s := states.Get().(*state)
	s.root = v
	return s
}

// end returns s to the pool, holding on to nothing of the caller's.
func (s *state) end() {
	if cap(s.stack) > len(s.firstFrames) {
		clear(s.firstFrames[:])
	}
	clear(s.stack)
	s.seen.reset()
	s.root, s.stack, s.path, s.inside = nil, s.stack[:0], s.path[:0], nil
	s.pathDepth, s.depth, s.revisits = 0, 0, 0
	states.Put(s)
}

// run visits the leaves under s.root, depth first, until visit returns false.
func (w *Walker[T]) run(s *state, visit func(leaf value) bool) {
	v := w.dynamic(unsafe.Pointer(&s.root), false)
	for {
		for v.plan != nil && v.plan.live {
			switch v.plan.kind {
			case kindInterface:
				v = w.dynamic(v.at, v.plan.methods)
				continue
			case kindPointer:
				if to := v.word(); to != nil && s.enter(refTo(to, v.plan, 0)) {
					v = value{v.plan.elem, to}
					continue
				}
			case kindLeaf:
				if t := v.word(); t != nil && (s.inside != nil || s.seen.add(ref{at: t})) && !visit(v) {
					return
				}
			case kindOtherLeaf:
				if !visit(v) {
					return
				}
			case kindStruct:
				s.push(v, len(v.plan.entered))
			case kindArray, kindSlice:
				if first, n := v.elements(); n > 0 && (v.plan.kind == kindArray || s.enter(refTo(first.at, v.plan, n))) {
					if n > len(s.seen.few) && first.plan.kind == kindLeaf {
						s.seen.reserve(n)
					}
					s.push(first, n).indexed = true
				}
			case kindMap:
				if m := v.word(); m != nil && s.enter(refTo(m, v.plan, 0)) {
					if entries := w.entries(v); len(entries) > 0 {
						s.push(v, len(entries)).entries = entries
					}
				}
			}
			break
		}
		if len(s.stack) == 0 || s.goesInCircles() {
			return
		}
		v = s.nextChild()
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

// push adds a frame with n > 0 children. Frames beyond the stack's length are zero.
func (s *state) push(v value, n int) *frame {
	top := len(s.stack)
	if top == cap(s.stack) {
		s.stack = append(make([]frame, 0, 2*top), s.stack...)
	}
	s.stack = s.stack[:top+1]
	f := &s.stack[top]
	f.value, f.n, f.pathLen, f.depth = v, n, len(s.path), s.depth
	return f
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
	if f.next++; f.next == f.n {
		*f = frame{}
		s.stack = s.stack[:len(s.stack)-1]
	}
	return child
}

// nameChild sets the path to that of f's next child.
func (s *state) nameChild(f *frame) {
	s.path, s.depth = s.path[:f.pathLen], f.depth
	if !f.indexed && f.entries == nil && f.plan.entered[f.next].inline {
		return
	}
	if s.depth++; s.depth > s.pathDepth {
		return
	}
	if s.depth > 1 {
		s.path = append(s.path, '.')
	}
	switch {
	case f.indexed:
		s.path = strconv.AppendInt(s.path, int64(f.next), 10)
	case f.entries != nil:
		s.path = append(s.path, f.entries[f.next].label...)
	default:
		s.path = append(s.path, f.plan.entered[f.next].name...)
	}
}
