// Package walk finds values of chosen types, the leaves, inside nested Go values:
// structs, pointers, maps, slices, arrays and interfaces.
//
// Reflection runs once for each type and leaves a plan, which says where in a value
// of that type a leaf can be. A type that can hold none, such as []float32, is
// passed over whatever its size. Walking is then pointer arithmetic over plans, with
// an explicit stack, so neither depth nor cycles can exhaust the goroutine's.
//
// The rules are the same for every operation:
//
//   - Struct fields come in order and map keys sorted. Keys are names; they are not
//     searched for leaves. Channels and functions are not entered.
//   - An unexported field is entered if its static type leads to a leaf or it has a
//     berth tag. So the insides of a context or a logger stay closed, and so do the
//     unexported fields of this module's own exported types.
//   - A path joins field names, keys and indices with dots. The tag `berth:"name"`
//     renames a field, `berth:"-"` hides it, and `berth:"name,optional"` lets it stay
//     nil when a value is filled. An embedded struct with no name in its tag adds
//     nothing to the path, unless that would give two fields one name.
package walk

import (
	"go/token"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"
)

// A Walker finds pointers to T. It is safe for concurrent use, but as with any
// reader, nobody may change a value while it is being walked.
type Walker[T any] struct {
	others []reflect.Type

	// byWord is read without a lock and replaced whole. Its key is the word by
	// which an interface value names its dynamic type.
	byWord atomic.Pointer[map[unsafe.Pointer]*plan]

	mu    sync.Mutex
	plans map[reflect.Type]*plan
}

// New returns a Walker whose leaves are *T and the other types given, which must not
// be pointers. It does no work until it is used.
func New[T any](others ...reflect.Type) *Walker[T] { return &Walker[T]{others: others} }

type kind uint8

const (
	kindPlain kind = iota // holds no other value
	kindLeaf              // *T
	kindOtherLeaf
	kindPointer
	kindInterface
	kindStruct
	kindArray
	kindSlice
	kindMap
)

// A plan describes one type. It does not change once published.
type plan struct {
	kind    kind
	live    bool // a value can hold a leaf
	static  bool // a leaf, or a tagged field, is reachable without passing an interface
	direct  bool // an interface holds the value itself, not a pointer to it
	methods bool // an interface type that is not empty
	id      uint32
	size    uintptr
	length  int     // of an array
	elem    *plan   // of a pointer, array, slice or map
	fields  []field // exported or entered, and not hidden
	entered []field // the live ones among fields
	typ     reflect.Type
}

type field struct {
	plan     *plan
	offset   uintptr
	name     string // as in a path
	goName   string
	exported bool
	tagged   bool
	optional bool
	inline   bool // embedded, and adds nothing to the path
}

func (p *plan) isLeaf() bool { return p.kind == kindLeaf || p.kind == kindOtherLeaf }

// target returns the plan at the end of p's pointers, or of the first few if they
// go round in a circle.
func (p *plan) target() *plan {
	for i := 0; p.kind == kindPointer && i < 8; i++ {
		p = p.elem
	}
	return p
}

// planOf returns the plan of t, making it and all that it refers to if need be.
func (w *Walker[T]) planOf(t reflect.Type) *plan {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.plans == nil {
		w.plans = map[reflect.Type]*plan{}
	}
	var fresh []*plan
	p := w.describe(t, &fresh)

	// Types can be recursive, so both properties are least fixed points.
	spread(fresh, func(p *plan) *bool { return &p.static })
	for _, p := range fresh {
		p.fields = slices.DeleteFunc(p.fields, func(f field) bool {
			return !f.exported && !f.tagged && !f.inline && !f.plan.static
		})
	}
	spread(fresh, func(p *plan) *bool { return &p.live })
	for _, p := range fresh {
		nameShadowed(p)
	}
	for _, p := range fresh {
		for _, f := range p.fields {
			if f.plan.live {
				p.entered = append(p.entered, f)
			}
		}
	}
	return p
}

// describe records the shape of t. w.mu must be held.
func (w *Walker[T]) describe(t reflect.Type, fresh *[]*plan) *plan {
	if p := w.plans[t]; p != nil {
		return p
	}
	p := &plan{typ: t, size: t.Size(), id: uint32(len(w.plans) + 1), direct: isDirect(t)}
	w.plans[t] = p
	*fresh = append(*fresh, p)
	switch k := t.Kind(); {
	case k == reflect.Pointer && t.Elem() == reflect.TypeFor[T]():
		p.kind, p.live, p.static = kindLeaf, true, true
	case slices.Contains(w.others, t):
		p.kind, p.live, p.static = kindOtherLeaf, true, true
	case k == reflect.Interface:
		p.kind, p.live, p.methods = kindInterface, true, t.NumMethod() > 0
	case k == reflect.Pointer:
		p.kind, p.elem = kindPointer, w.describe(t.Elem(), fresh)
	case k == reflect.Slice:
		p.kind, p.elem = kindSlice, w.describe(t.Elem(), fresh)
	case k == reflect.Map:
		p.kind, p.elem = kindMap, w.describe(t.Elem(), fresh)
	case k == reflect.Array && t.Len() > 0:
		p.kind, p.elem, p.length = kindArray, w.describe(t.Elem(), fresh), t.Len()
	case k == reflect.Struct:
		p.kind = kindStruct
		for sf := range t.Fields() {
			tag, tagged := sf.Tag.Lookup("berth")
			if tag == "-" || sf.Name == "_" || !sf.IsExported() && isOwn(t) {
				continue
			}
			name, options, _ := strings.Cut(tag, ",")
			f := field{
				plan: w.describe(sf.Type, fresh), offset: sf.Offset,
				name: strings.TrimSpace(name), goName: sf.Name, exported: sf.IsExported(), tagged: tagged,
			}
			for option := range strings.SplitSeq(options, ",") {
				f.optional = f.optional || strings.TrimSpace(option) == "optional"
			}
			if f.name == "" {
				f.name, f.inline = sf.Name, sf.Anonymous && w.isPlainStruct(sf.Type)
			}
			p.static = p.static || tagged
			p.fields = append(p.fields, f)
		}
	}
	return p
}

// isPlainStruct reports whether t is a struct, or points to one, that is no leaf.
func (w *Walker[T]) isPlainStruct(t reflect.Type) bool {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t.Kind() == reflect.Struct && t != reflect.TypeFor[T]() && !slices.Contains(w.others, t)
}

// isOwn reports whether t is an exported type of this module, such as a scope or an
// open file. The leaves that it keeps to itself are not the caller's.
func isOwn(t reflect.Type) bool {
	module := strings.TrimSuffix(reflect.TypeFor[plan]().PkgPath(), "internal/memory/walk")
	pkg := t.PkgPath()
	return token.IsExported(t.Name()) && strings.HasPrefix(pkg+"/", module) && !strings.HasSuffix(pkg, "_test")
}

// spread sets a flag on every plan that contains one with the flag.
func spread(plans []*plan, flag func(*plan) *bool) {
	for changed := true; changed; {
		changed = false
		for _, p := range slices.Backward(plans) {
			if !*flag(p) && (p.elem != nil && *flag(p.elem) ||
				slices.ContainsFunc(p.fields, func(f field) bool { return *flag(f.plan) })) {
				*flag(p), changed = true, true
			}
		}
	}
}

// nameShadowed gives an embedded struct its name back where leaving it out would
// make a path ambiguous.
func nameShadowed(p *plan) {
	uses := map[string]int{}
	for _, f := range p.fields {
		for _, name := range f.names([]*plan{p}) {
			uses[name]++
		}
	}
	for i, f := range p.fields {
		if f.inline && slices.ContainsFunc(f.names([]*plan{p}), func(name string) bool { return uses[name] > 1 || name == "" }) {
			p.fields[i].inline = false
		}
	}
}

// names returns the names of the live fields that f puts in the struct that has it.
// A struct that embeds itself yields the empty name.
func (f field) names(outer []*plan) []string {
	inner := f.plan.target()
	switch {
	case !f.plan.live:
		return nil
	case !f.inline:
		return []string{f.name}
	case slices.Contains(outer, inner):
		return []string{""}
	}
	var names []string
	for _, g := range inner.fields {
		names = append(names, g.names(append(outer, inner))...)
	}
	return names
}

// words is the layout of an interface value.
type words struct{ typ, data unsafe.Pointer }

// isDirect asks the runtime how it stores t in an interface: only a value stored in
// the data word itself can leave that word nil.
func isDirect(t reflect.Type) bool {
	if t.Kind() == reflect.Interface || t.Size() != unsafe.Sizeof(uintptr(0)) {
		return false
	}
	zero := reflect.Zero(t).Interface()
	return (*words)(unsafe.Pointer(&zero)).data == nil
}

// A value is a place in memory and the plan of what is there.
type value struct {
	plan *plan
	at   unsafe.Pointer
}

// reflect returns v as an addressable reflect.Value, even if an unexported field
// holds it.
func (v value) reflect() reflect.Value { return reflect.NewAt(v.plan.typ, v.at).Elem() }

// word returns the pointer that v is, or that it starts with.
func (v value) word() unsafe.Pointer { return *(*unsafe.Pointer)(v.at) }

func (v value) field(f *field) value { return value{f.plan, unsafe.Add(v.at, f.offset)} }

// elements returns the first element of a slice or array, and how many there are.
func (v value) elements() (first value, n int) {
	if v.plan.kind == kindArray {
		return value{v.plan.elem, v.at}, v.plan.length
	}
	return value{v.plan.elem, v.word()}, len(*(*[]struct{})(v.at))
}

// next returns the element i places after v.
func (v value) next(i int) value { return value{v.plan, unsafe.Add(v.at, uintptr(i)*v.plan.size)} }

// dynamic returns what the interface at slot holds, which must not be written to.
// Its plan is nil if the interface is.
func (w *Walker[T]) dynamic(slot unsafe.Pointer, methods bool) value {
	var x any
	if methods {
		x = *(*interface{ method() })(slot) // all interfaces with methods have one layout
	} else {
		x = *(*any)(slot)
	}
	if x == nil {
		return value{}
	}
	word := (*words)(unsafe.Pointer(&x)).typ
	var p *plan
	if known := w.byWord.Load(); known != nil {
		p = (*known)[word]
	}
	if p == nil {
		p = w.learn(word, reflect.TypeOf(x))
	}
	if p.direct {
		return value{p, unsafe.Pointer(&(*words)(slot).data)}
	}
	return value{p, (*words)(slot).data}
}

func (w *Walker[T]) learn(word unsafe.Pointer, t reflect.Type) *plan {
	p := w.planOf(t)
	w.mu.Lock()
	defer w.mu.Unlock()
	known := map[unsafe.Pointer]*plan{word: p}
	if old := w.byWord.Load(); old != nil {
		maps.Copy(known, *old)
	}
	w.byWord.Store(&known)
	return p
}
