// Package walk finds values of chosen types, the leaves, inside nested Go values:
// structs, pointers, maps, slices, arrays and interfaces.
//
// Reflection runs once for each type and leaves a plan, which says where in a value
// of that type a leaf can be. A type that can hold none, such as []float32, is
// passed over whatever its size. A walk follows the plans with a stack of its own,
// so neither depth nor cycles can exhaust the goroutine's.
//
// The rules are the same for every operation:
//
//   - Struct fields come in order and map keys sorted. Keys are names; they are not
//     searched for leaves. Functions are not entered.
//   - The types of sync/atomic and a sync.Map stand for what they hold.
//   - Unexported fields are entered too, except in the structs that isSealed names.
//   - A channel cannot be read without changing it, so one with leaves in it is an error.
//   - A path joins field names, keys and indices with dots. The tag `berth:"name"`
//     renames a field, `berth:"-"` hides it, and `berth:"name,optional"` lets it stay
//     empty when a value is filled. An embedded struct with no name in its tag adds
//     nothing to the path, unless that would give two fields one name.
package walk

import (
	"reflect"
	"slices"
	"strings"
	"sync"
)

// Options name the leaves that a Walker finds beside pointers to T.
type Options struct {
	// Other is one more type of leaf, and not a pointer. It may be nil.
	Other reflect.Type

	// Numbers makes a leaf of every number or bool, and of every slice or array of them.
	Numbers bool

	// Holder is the interface of the values that [Walker.EachWithHolders] reports. It
	// may be nil. A holder is no leaf: the walk goes on inside it.
	Holder reflect.Type
}

// A Walker finds pointers to T. It is safe for concurrent use, but as with any
// reader, nobody may change a value while it is being walked.
type Walker[T any] struct {
	options  Options
	finished sync.Map // from a reflect.Type to its *plan

	mu    sync.Mutex // held while plans are made
	plans map[reflect.Type]*plan
}

// New returns a Walker. It does no work until it is used.
func New[T any](options Options) *Walker[T] {
	return &Walker[T]{options: options, plans: map[reflect.Type]*plan{}}
}

type kind uint8

const (
	kindPlain kind = iota // holds no other value
	kindLeaf              // *T
	kindOther             // Options.Other
	kindNumbers
	kindPointer
	kindInterface
	kindStruct
	kindArray
	kindSlice
	kindMap
	kindChannel
	kindSynced // a type of sync/atomic, or a sync.Map
)

// A plan describes one type. It does not change once it is finished.
type plan struct {
	typ     reflect.Type
	id      int
	kind    kind
	size    uintptr
	elem    *plan   // what a pointer, array, slice, map, channel or synced type holds
	fields  []field // of a struct: those that the rules let the walk see
	entered []field // those of fields that are searched

	// Each of these three implies the next.
	declared bool // the type leads to a *T, an Other, a holder or a tagged field
	possible bool // or it leads to an interface, outside sealed structs
	searched bool // or it leads to any interface, or to numbers that are leaves

	holder    bool // a pointer to it implements Options.Holder
	sealed    bool // see isSealed
	namesLeaf bool // a field is a *T, or an interface whose methods take or return one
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

func (p *plan) isLeaf() bool {
	return p.kind == kindLeaf || p.kind == kindOther || p.kind == kindNumbers
}

func (p *plan) hasMethods() bool { return p.kind == kindInterface && p.typ.NumMethod() > 0 }

// isModel reports whether p is a struct that is evidently about leaves, so that the
// numbers beside them belong with them.
func (p *plan) isModel() bool { return !p.sealed && (p.declared || p.namesLeaf) }

// isEvident reports whether the type or its author says that the field is to be walked.
func (f *field) isEvident() bool { return f.exported || f.tagged || f.inline || f.plan.declared }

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
	if p, ok := w.finished.Load(t); ok {
		return p.(*plan)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	var fresh []*plan
	p := w.describeLocked(t, &fresh)
	finish(fresh)
	w.finished.Store(t, p)
	return p
}

// describeLocked records the shape of t, and adds every plan that it makes to fresh.
func (w *Walker[T]) describeLocked(t reflect.Type, fresh *[]*plan) *plan {
	if p := w.plans[t]; p != nil {
		return p
	}
	p := &plan{typ: t, id: len(w.plans) + 1, kind: w.kindOf(t), size: t.Size(), holder: isHolder(t, w.options.Holder)}
	w.plans[t] = p
	*fresh = append(*fresh, p)
	p.declared = p.holder
	switch p.kind {
	case kindLeaf, kindOther:
		p.declared = true
	case kindNumbers:
		p.searched = true
	case kindInterface:
		p.possible = true
	case kindPointer, kindArray, kindSlice, kindMap, kindChannel:
		p.elem = w.describeLocked(t.Elem(), fresh)
	case kindSynced:
		p.elem = w.describeLocked(syncedContent(t), fresh)
	case kindStruct:
		w.describeFieldsLocked(p, fresh)
	}
	return p
}

func (w *Walker[T]) kindOf(t reflect.Type) kind {
	switch {
	case t.Kind() == reflect.Pointer && t.Elem() == reflect.TypeFor[T]():
		return kindLeaf
	case t == w.options.Other:
		return kindOther
	case w.options.Numbers && isNumbers(t):
		return kindNumbers
	case syncedContent(t) != nil:
		return kindSynced
	}
	return containerKinds[t.Kind()]
}

var containerKinds = map[reflect.Kind]kind{
	reflect.Pointer: kindPointer, reflect.Interface: kindInterface, reflect.Struct: kindStruct, reflect.Array: kindArray,
	reflect.Slice: kindSlice, reflect.Map: kindMap, reflect.Chan: kindChannel,
}

func (w *Walker[T]) describeFieldsLocked(p *plan, fresh *[]*plan) {
	for sf := range p.typ.Fields() {
		tag, tagged := sf.Tag.Lookup("berth")
		if tag == "-" || sf.Name == "_" || (!sf.IsExported() && isOwn(p.typ)) {
			continue
		}
		name, options, _ := strings.Cut(tag, ",")
		f := field{
			plan: w.describeLocked(sf.Type, fresh), offset: sf.Offset,
			name: strings.TrimSpace(name), goName: sf.Name, exported: sf.IsExported(), tagged: tagged,
		}
		for option := range strings.SplitSeq(options, ",") {
			f.optional = f.optional || strings.TrimSpace(option) == "optional"
		}
		if f.name == "" {
			f.name = sf.Name
			f.inline = sf.Anonymous && w.isPlainStruct(sf.Type)
		}
		p.declared = p.declared || tagged
		p.namesLeaf = p.namesLeaf || mentions(sf.Type, reflect.TypeFor[T]())
		p.fields = append(p.fields, f)
	}
	p.sealed = isSealed(p.typ, p.namesLeaf)
}

// isPlainStruct reports whether t is a struct, or points to one, that is no leaf.
func (w *Walker[T]) isPlainStruct(t reflect.Type) bool {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t != reflect.TypeFor[T]() && w.kindOf(t) == kindStruct
}

// finish works out the flags of new plans, and which fields the walk enters.
func finish(plans []*plan) {
	spread(plans, func(p *plan) *bool { return &p.declared }, func(*plan) bool { return true })
	for _, p := range plans {
		p.possible = p.possible || p.declared
	}
	spread(plans, func(p *plan) *bool { return &p.possible }, func(p *plan) bool { return !p.sealed && p.kind != kindChannel })
	for _, p := range plans {
		p.searched = p.searched || p.possible
		p.fields = slices.DeleteFunc(p.fields, func(f field) bool { return !p.shows(&f) })
	}
	spread(plans, func(p *plan) *bool { return &p.searched }, func(p *plan) bool { return p.kind != kindChannel })
	for _, p := range plans {
		p.fields = slices.DeleteFunc(p.fields, func(f field) bool { return !f.isEvident() && !f.plan.searched })
	}
	for _, p := range plans {
		nameShadowed(p)
	}
	for _, p := range plans {
		p.entered = slices.DeleteFunc(slices.Clone(p.fields), func(f field) bool { return !f.plan.searched })
	}
}

// shows reports whether the walk may look at a field of the struct p.
func (p *plan) shows(f *field) bool {
	switch {
	case p.sealed:
		return f.isEvident() && f.plan.kind != kindNumbers
	case f.isEvident() || f.plan.possible:
		return true
	}
	return p.isModel() && !f.plan.target().sealed // it can only hold numbers
}

// spread sets a flag on every plan that inherits it and contains one with the flag.
// Types can be recursive, so it goes on until nothing changes.
func spread(plans []*plan, flag func(*plan) *bool, inherits func(*plan) bool) {
	containsFlagged := func(p *plan) bool {
		if p.elem != nil {
			return *flag(p.elem)
		}
		return slices.ContainsFunc(p.fields, func(f field) bool { return *flag(f.plan) })
	}
	for changed := true; changed; {
		changed = false
		for _, p := range slices.Backward(plans) {
			if !*flag(p) && inherits(p) && containsFlagged(p) {
				*flag(p) = true
				changed = true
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
	isAmbiguous := func(name string) bool { return uses[name] > 1 || name == "" }
	for i, f := range p.fields {
		if f.inline && slices.ContainsFunc(f.names([]*plan{p}), isAmbiguous) {
			p.fields[i].inline = false
		}
	}
}

// names returns the names that f puts in the paths of the struct that has it. A struct
// that embeds itself yields the empty name.
//
// Only fields that are evident and can hold more than numbers count. A name must not
// depend on what else a struct keeps, or on which Walker gives it.
func (f *field) names(outer []*plan) []string {
	inner := f.plan.target()
	switch {
	case !f.plan.possible || !f.isEvident():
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
