package walk

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// Mirroring builds a value of one type from a value of another, with each leaf
// converted on the way. It takes two passes, both driven by queues so that depth is
// no concern. The first marks the parts of the source that hold a leaf. The second
// rebuilds those, and hands every other part over as it is wherever the types allow.

// A Convert fills dst, which is settable, from src. One of the two has a leaf type.
// src is neither nil nor an interface, and must not be changed.
type Convert func(dst, src reflect.Value) error

// mostNesting bounds the one recursion left: through values that are not references.
const mostNesting = 10000

// Mirror fills *dst, which is zero, from src. Structs and maps stand in for each
// other by name, and slices and arrays by index. Where dst has an empty interface, a
// struct that holds leaves becomes a map[string]any, a map a map to any, and a slice
// or array a []any. What is shared or cyclic in src is so in dst.
//
// It is an error if a part of src that holds a leaf has no place in dst, or if a leaf
// field of dst has no counterpart and is not optional. Errors start with the path.
func (w *Walker[T]) Mirror(dst, src any, convert Convert) error {
	m := &mirror[T]{
		w: w, convert: convert,
		holds: map[value]bool{}, copies: map[value]value{}, maps: map[ref][]entry{}, made: map[counterpart]reflect.Value{},
	}
	from := w.copyOf(src)
	to := reflect.ValueOf(dst)
	m.mark(from)
	err := m.fill(value{w.planOf(to.Type().Elem()), to.UnsafePointer()}, from, nil)
	for err == nil && len(m.queue) > 0 {
		next := m.queue[0]
		m.queue = m.queue[1:]
		err = next()
	}
	return err
}

type mirror[T any] struct {
	w       *Walker[T]
	convert Convert
	holds   map[value]bool // the parts of the source that hold a leaf

	// What interfaces, synced values and maps hold is copied out once, so that it keeps
	// its address from the first pass to the second.
	copies map[value]value
	maps   map[ref][]entry

	made    map[counterpart]reflect.Value
	queue   []func() error
	nesting int
}

// A counterpart names the pointer, map or slice of one type made for a part of the source.
type counterpart struct {
	of ref
	as *plan
}

// A trail is a path, innermost step first.
type trail struct {
	outer *trail
	step  string
}

func (t *trail) errorf(format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	var steps []string
	for ; t != nil && len(steps) < namedDepth; t = t.outer {
		steps = append(steps, t.step)
	}
	if len(steps) == 0 {
		return err
	}
	slices.Reverse(steps)
	return fmt.Errorf("at %q: %w", strings.Join(steps, "."), err)
}

func (m *mirror[T]) entries(v value) []entry {
	r := refTo(v.pointer(), v.plan, 0)
	if _, ok := m.maps[r]; !ok {
		m.maps[r] = m.w.entries(v)
	}
	return m.maps[r]
}

// follow returns what a pointer, interface or synced value leads to. Its plan is nil for nil.
func (m *mirror[T]) follow(v value) value {
	if v.plan.kind == kindPointer {
		if v.pointer() == nil {
			return value{}
		}
		return value{v.plan.elem, v.pointer()}
	}
	content, ok := m.copies[v]
	switch {
	case ok:
		return content
	case v.plan.kind == kindSynced:
		content = v.load()
	default:
		content = m.w.copyOf(v.dynamic())
	}
	m.copies[v] = content
	return content
}

// mark records which parts under root hold a leaf.
func (m *mirror[T]) mark(root value) {
	parents := map[value][]value{}
	var todo, holding []value
	reach := func(parent, v value) {
		if v.plan == nil || !v.plan.searched {
			return
		}
		if parents[v] == nil {
			todo = append(todo, v)
		}
		parents[v] = append(parents[v], parent)
	}
	reach(root, root)
	for len(todo) > 0 {
		v := todo[len(todo)-1]
		todo = todo[:len(todo)-1]
		switch v.plan.kind {
		case kindLeaf, kindOther:
			if v.plan.kind == kindOther || v.pointer() != nil {
				holding = append(holding, v)
			}
		case kindPointer, kindInterface, kindSynced:
			reach(v, m.follow(v))
		case kindStruct:
			for _, f := range v.plan.entered {
				reach(v, v.field(&f))
			}
		case kindArray, kindSlice:
			first, n := v.elements()
			for i := range n {
				reach(v, first.next(i))
			}
		case kindMap:
			for _, e := range m.entries(v) {
				reach(v, value{v.plan.elem, e.elem})
			}
		}
	}
	m.markAncestors(holding, parents)
}

// markAncestors marks the values in holding, and all that leads to them.
func (m *mirror[T]) markAncestors(holding []value, parents map[value][]value) {
	for len(holding) > 0 {
		v := holding[len(holding)-1]
		holding = holding[:len(holding)-1]
		if !m.holds[v] {
			m.holds[v] = true
			holding = append(holding, parents[v]...)
		}
	}
}

// fill sets dst from src. The contents of the pointers, maps and slices that it makes
// are left to the queue, so dst is ready to be copied when it returns.
func (m *mirror[T]) fill(dst, src value, at *trail) error {
	m.nesting++
	if m.nesting > mostNesting {
		return at.errorf("values are nested more than %d deep with no pointer between them", mostNesting)
	}
	defer func() { m.nesting-- }()

	if src.plan == nil {
		dst.reflect().SetZero()
		return nil
	}
	to, from := dst.plan, src.plan
	switch {
	case from.kind == kindInterface:
		return m.fill(dst, m.follow(src), at)
	case !m.holds[src] && from.typ.AssignableTo(to.typ) && from.kind != kindLeaf:
		dst.reflect().Set(src.reflect())
		return nil
	case from.kind == kindSynced:
		return m.fill(dst, m.follow(src), at)
	case to.kind == kindSynced:
		return m.fillSynced(dst, src, at)
	case isNil(src):
		dst.reflect().SetZero()
		return nil
	case to.kind == kindInterface && !from.isLeaf() && (to.hasMethods() || from.kind != kindPointer):
		return m.fillInterface(dst, src, at)
	case from.kind == kindPointer:
		return m.fill(dst, m.follow(src), at)
	case to.kind == kindPointer:
		m.share(dst, src, func() reflect.Value { return reflect.New(to.elem.typ) }, func(p reflect.Value) error {
			return m.fill(value{to.elem, p.UnsafePointer()}, src, at)
		})
		return nil
	case from.isLeaf() || to.isLeaf():
		if err := m.convert(dst.reflect(), src.reflect()); err != nil {
			return at.errorf("%w", err)
		}
		return nil
	}
	return m.fillContainer(dst, src, at)
}

// fillContainer is fill for two values that are neither leaves nor references to others.
func (m *mirror[T]) fillContainer(dst, src value, at *trail) error {
	to, from := dst.plan, src.plan
	switch {
	case to.kind == kindStruct && to == from:
		return m.fillTwin(dst, src, at)
	case to.kind == kindStruct && (from.kind == kindStruct || from.kind == kindMap):
		return m.fillStruct(dst, src, at)
	case to.kind == kindMap && (from.kind == kindStruct || from.kind == kindMap):
		m.share(dst, src, func() reflect.Value { return reflect.MakeMap(to.typ) }, func(made reflect.Value) error {
			return m.fillMap(made, to.elem, src, at)
		})
		return nil
	case (to.kind == kindSlice || to.kind == kindArray) && (from.kind == kindSlice || from.kind == kindArray):
		return m.fillList(dst, src, at)
	case to.kind == kindPlain && to.typ.Kind() == from.typ.Kind() && from.typ.ConvertibleTo(to.typ):
		dst.reflect().Set(src.reflect().Convert(to.typ))
		return nil
	}
	return at.errorf("the result has %v where the value has %v", to.typ, from.typ)
}

func (m *mirror[T]) fillSynced(dst, src value, at *trail) (err error) {
	content := dst.load()
	hasMembers := src.plan.kind == kindStruct || src.plan.kind == kindMap
	if content.plan.kind == kindMap && hasMembers {
		err = m.fillMap(content.reflect(), content.plan.elem, src, at) // not by the queue, since store copies the pairs
	} else {
		err = m.fill(content, src, at)
	}
	dst.store(content)
	return err
}

func isNil(v value) bool {
	k := v.plan.kind
	return (k == kindLeaf || k == kindPointer || k == kindMap || k == kindSlice) && v.pointer() == nil
}

// share sets dst to the reference of its type that stands for src. The first time,
// it makes one and queues the filling of it.
func (m *mirror[T]) share(dst, src value, create func() reflect.Value, fill func(reflect.Value) error) {
	key := counterpart{refTo(src.at, src.plan, 0), dst.plan}
	switch src.plan.kind {
	case kindMap:
		key.of.at = src.pointer()
	case kindSlice:
		first, n := src.elements()
		key.of = refTo(first.at, src.plan, n)
	}
	made, ok := m.made[key]
	if !ok {
		made = create()
		m.made[key] = made
		m.queue = append(m.queue, func() error { return fill(made) })
	}
	dst.reflect().Set(made)
}

// fillInterface picks the type that dst will hold. Only src's own type can be known
// to have the right methods.
func (m *mirror[T]) fillInterface(dst, src value, at *trail) error {
	t := src.plan.typ
	switch {
	case dst.plan.hasMethods() && !t.AssignableTo(dst.plan.typ):
		return at.errorf("the result has %v, which the value's %v does not implement", dst.plan.typ, t)
	case dst.plan.hasMethods():
	case src.plan.kind == kindStruct:
		t = reflect.TypeFor[map[string]any]()
	case src.plan.kind == kindMap:
		t = reflect.MapOf(t.Key(), reflect.TypeFor[any]())
	default:
		t = reflect.TypeFor[[]any]()
	}
	held := newValue(m.w.planOf(t))
	err := m.fill(held, src, at)
	dst.reflect().Set(held.reflect())
	return err
}

// fillTwin copies a struct to another of its type, hidden fields included.
func (m *mirror[T]) fillTwin(dst, src value, at *trail) error {
	dst.reflect().Set(src.reflect())
	for _, f := range src.plan.entered {
		inner := at
		if !f.inline {
			inner = &trail{at, f.name}
		}
		if from := src.field(&f); m.holds[from] {
			to := dst.field(&f)
			to.reflect().SetZero()
			if err := m.fill(to, from, inner); err != nil {
				return err
			}
		}
	}
	return nil
}

// A member is a field of a struct or a pair of a map.
type member struct {
	value
	name, goName string
	key          reflect.Value // of a pair
	used         bool
}

// members lists a struct or map. The fields of embedded structs count as its own.
func (m *mirror[T]) members(v value, outer ...*plan) (all []member) {
	if v.plan.kind == kindMap {
		for _, e := range m.entries(v) {
			all = append(all, member{value: value{v.plan.elem, e.elem}, name: e.label, key: e.keyValue(v.plan.typ.Key())})
		}
		return all
	}
	outer = append(outer, v.plan)
	for _, f := range v.plan.fields {
		inner := v.field(&f)
		if !f.isEvident() && !m.holds[inner] {
			continue // a context or a logger, say
		}
		if !f.flattens(outer) {
			all = append(all, member{value: inner, name: f.name, goName: f.goName})
			continue
		}
		if inner.plan.kind == kindPointer {
			inner = m.follow(inner)
		}
		if inner.plan != nil {
			all = append(all, m.members(inner, outer...)...)
		}
	}
	return all
}

// flattens reports whether f's fields stand in its place. An embedded struct with
// none to show, such as a time.Time, is kept whole.
func (f *field) flattens(outer []*plan) bool {
	inner := f.plan.target()
	return f.inline && len(inner.fields) > 0 && !slices.Contains(outer, inner)
}

func (m *mirror[T]) fillStruct(dst, src value, at *trail) error {
	members := m.members(src)
	if err := m.fillFields(dst, members, at); err != nil {
		return err
	}
	for _, from := range members {
		if !from.used && m.holds[from.value] {
			return at.errorf("%v has no field for %q; add one, or tag the value's field `berth:\"-\"`", dst.plan.typ, from.name)
		}
	}
	return nil
}

func (m *mirror[T]) fillFields(dst value, members []member, at *trail, outer ...*plan) error {
	outer = append(outer, dst.plan)
	for _, f := range dst.plan.fields {
		to := dst.field(&f)
		var err error
		if f.flattens(outer) {
			if to.plan.kind == kindPointer {
				made := newValue(to.plan.elem)
				to.reflect().Set(made.reflect().Addr())
				to = made
			}
			err = m.fillFields(to, members, at, outer...)
		} else if from := memberFor(&f, dst.plan, members); from != nil {
			from.used = true
			err = m.fill(to, from.value, &trail{at, from.name})
		} else if to.plan.target().isLeaf() && !f.optional {
			err = at.errorf("the value has nothing for the field %s of %v; tag it `berth:\",optional\"` if it may be absent",
				f.goName, dst.plan.typ)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// memberFor matches a field of the struct in by the name in paths, then by Go's name,
// and last ignoring case and underscores. A member that has a field of exactly its
// name goes to no other.
func memberFor(f *field, in *plan, members []member) *member {
	for i := range members {
		if from := &members[i]; !from.used && from.name == f.name {
			return from
		}
	}
	var loose *member
	for i := range members {
		from := &members[i]
		switch {
		case from.used || slices.ContainsFunc(in.fields, func(g field) bool { return g.name == from.name }):
		case from.goName == f.goName:
			return from
		case loose == nil && sameLoosely(from.name, f.name):
			loose = from
		}
	}
	return loose
}

func (m *mirror[T]) fillMap(dst reflect.Value, elem *plan, src value, at *trail) error {
	keyType := dst.Type().Key()
	for _, from := range m.members(src) {
		key := from.key
		ok := key.IsValid() && key.Type().AssignableTo(keyType)
		if !ok {
			key, ok = parseKey(from.name, keyType)
		}
		if !ok {
			return at.errorf("%q cannot be a key of %v", from.name, dst.Type())
		}
		if dst.MapIndex(key).IsValid() {
			if !m.holds[from.value] {
				continue
			}
			return at.errorf("two parts of the value are named %q", from.name)
		}
		to := newValue(elem)
		if err := m.fill(to, from.value, &trail{at, from.name}); err != nil {
			return err
		}
		dst.SetMapIndex(key, to.reflect())
	}
	return nil
}

func (m *mirror[T]) fillList(dst, src value, at *trail) error {
	from, n := src.elements()
	fill := func(to value) error {
		for i := range n {
			if err := m.fill(to.next(i), from.next(i), &trail{at, strconv.Itoa(i)}); err != nil {
				return err
			}
		}
		return nil
	}
	if dst.plan.kind == kindSlice {
		m.share(dst, src, func() reflect.Value { return reflect.MakeSlice(dst.plan.typ, n, n) }, func(made reflect.Value) error {
			return fill(value{dst.plan.elem, made.UnsafePointer()})
		})
		return nil
	}
	to, length := dst.elements()
	if length != n {
		return at.errorf("the result has %v where the value has %d elements", dst.plan.typ, n)
	}
	return fill(to)
}
