package walk

import (
	"reflect"
	"sync"
	"unsafe"
)

// A value is a place in memory and the plan of what is there. It is an address, and not
// a reflect.Value, because reflection can neither copy nor set an unexported field. The
// zero value stands for a nil interface.
type value struct {
	plan *plan
	at   unsafe.Pointer
}

func newValue(p *plan) value { return value{p, reflect.New(p.typ).UnsafePointer()} }

// reflect returns v as a settable reflect.Value, even if an unexported field holds it.
func (v value) reflect() reflect.Value { return reflect.NewAt(v.plan.typ, v.at).Elem() }

// pointer returns the address that a pointer, slice or map refers to.
func (v value) pointer() unsafe.Pointer { return *(*unsafe.Pointer)(v.at) }

func (v value) field(f *field) value { return value{f.plan, unsafe.Add(v.at, f.offset)} }

// elements returns the first element of a slice or array, and how many there are.
func (v value) elements() (first value, n int) {
	if v.plan.kind == kindArray {
		return value{v.plan.elem, v.at}, v.plan.typ.Len()
	}
	return value{v.plan.elem, v.pointer()}, len(*(*[]struct{})(v.at))
}

// next returns the element i places after v.
func (v value) next(i int) value { return value{v.plan, unsafe.Add(v.at, uintptr(i)*v.plan.size)} }

// dynamic returns what the interface v holds.
func (v value) dynamic() any {
	if v.plan.typ == reflect.TypeFor[any]() {
		return *(*any)(v.at)
	}
	return v.reflect().Interface()
}

// copyOf returns a shallow copy of x.
func (w *Walker[T]) copyOf(x any) value {
	if x == nil {
		return value{}
	}
	t := reflect.TypeOf(x)
	made := reflect.New(t)
	made.Elem().Set(reflect.ValueOf(x))
	return value{w.planOf(t), made.UnsafePointer()}
}

// load returns a copy of what the synced value v holds.
func (v value) load() value {
	content := newValue(v.plan.elem)
	synced := v.reflect().Addr()
	m, isMap := synced.Interface().(*sync.Map)
	if !isMap {
		content.reflect().Set(synced.MethodByName("Load").Call(nil)[0])
		return content
	}
	pairs := map[any]any{}
	for key, elem := range m.Range {
		pairs[key] = elem
	}
	content.reflect().Set(reflect.ValueOf(pairs))
	return content
}

// store puts content in the synced value v.
func (v value) store(content value) {
	synced := v.reflect().Addr()
	if m, isMap := synced.Interface().(*sync.Map); isMap {
		for key, elem := range content.reflect().Interface().(map[any]any) {
			m.Store(key, elem)
		}
	} else if content.plan.kind != kindInterface || content.dynamic() != nil { // an atomic.Value refuses nil
		synced.MethodByName("Store").Call([]reflect.Value{content.reflect()})
	}
}

// A ref identifies what a pointer, slice or map refers to. The address is not
// enough: a struct shares its own with its first field, and a slice with its prefixes.
type ref struct {
	at  unsafe.Pointer
	tag uint64 // the plan's id and the slice's length; 0 for a leaf
}

func refTo(at unsafe.Pointer, p *plan, length int) ref {
	return ref{at, uint64(length)<<24 ^ uint64(p.id)}
}

// A refSet keeps its first few members in a list, so that a short walk needs no map.
type refSet struct {
	count int
	few   [16]ref
	more  map[ref]struct{}
}

// add puts r in the set and reports whether it was new.
func (s *refSet) add(r ref) bool {
	for _, old := range s.few[:min(s.count, len(s.few))] {
		if old.at == r.at && old.tag == r.tag {
			return false
		}
	}
	if s.count < len(s.few) {
		s.few[s.count] = r
		s.count++
		return true
	}
	if s.more == nil {
		s.more = map[ref]struct{}{}
	}
	s.more[r] = struct{}{}
	before := s.count
	s.count = len(s.few) + len(s.more)
	return s.count > before
}

// reset empties the set. It keeps its map for the next walk, unless the map is so large
// that clearing it would slow a short one.
func (s *refSet) reset() {
	const largestKept = 1 << 15
	clear(s.few[:min(s.count, len(s.few))])
	if len(s.more) > largestKept {
		s.more = nil
	}
	clear(s.more)
	s.count = 0
}
