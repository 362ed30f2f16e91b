package walk

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// Filling is the inverse of Places: given paths, it finds or makes the place of each.
// The paths are split at their dots into a tree, which is laid over the destination.
// Match and Fill run the same code; Match only leaves out the stores.

// A Match says how a list of paths fits a destination. Used and Unused keep the
// order of the list.
type Match struct {
	Used   []string // paths that have a place
	Unused []string // paths that have none

	// Types holds the type of each place in Used that takes no *T, but numbers or an Other.
	Types map[string]reflect.Type

	// Missing names the places that are not optional and that nothing fills: a nil *T, an
	// empty slice or map of what holds them, or a nil interface that paths lead into.
	// While any path is unused, which may be a misspelling, it also names the other slices
	// and maps of leaves that get nothing.
	Missing []string
}

// Match reports what Fill would do, and changes nothing.
func (w *Walker[T]) Match(dst any, paths []string) (Match, error) {
	f, err := w.fill(dst, paths, nil)
	if err != nil {
		return Match{}, err
	}
	m := Match{Types: f.types}
	for _, path := range paths {
		if f.used[path] {
			m.Used = append(m.Used, path)
		} else {
			m.Unused = append(m.Unused, path)
		}
	}
	for _, gap := range f.gaps {
		if gap.required || len(m.Unused) > 0 {
			m.Missing = append(m.Missing, gap.path)
		}
	}
	return m, nil
}

// Fill stores get(path) at each path that has a place in dst, a non-nil pointer or
// map. That must be a *T, or of the type that [Match.Types] gives.
//
// Fill allocates nil pointers and maps and lengthens slices on the way, and
// replaces any leaf already there. A field takes the path with its own name, or
// failing that the only one that differs from it in case and underscores alone. A map
// of leaves or of interfaces takes all that is left of a path as its key.
func (w *Walker[T]) Fill(dst any, paths []string, get func(path string) any) error {
	_, err := w.fill(dst, paths, get)
	return err
}

// mostSteps is the longest path that Places gives and Fill takes. It bounds the
// recursion here, whose depth the paths choose.
const mostSteps = 1000

// A node stands for the paths that share a prefix.
type node struct {
	children map[string]*node
	order    []string
	path     string // if isPath
	isPath   bool
	taken    bool // a field has this node by its exact name
}

func (n *node) child(step string) *node {
	if n == nil {
		return nil
	}
	return n.children[step]
}

func (n *node) steps() []string {
	if n == nil {
		return nil
	}
	return n.order
}

// find follows a name, which may have dots. If loose, a step may differ in case and
// underscores from a child that no field has taken.
func (n *node) find(name string, loose bool) *node {
	for step := range strings.SplitSeq(name, ".") {
		next := n.child(step)
		if next == nil && loose {
			for _, other := range n.steps() {
				if c := n.children[other]; !c.taken && sameLoosely(other, step) {
					if next != nil {
						return nil
					}
					next = c
				}
			}
		}
		n = next
	}
	return n
}

func sameLoosely(a, b string) bool {
	return strings.EqualFold(strings.ReplaceAll(a, "_", ""), strings.ReplaceAll(b, "_", ""))
}

// below calls fn with each path under n, and what is left of it after n.
func (n *node) below(prefix string, fn func(rest string, n *node)) {
	for _, step := range n.steps() {
		c := n.children[step]
		if c.isPath {
			fn(prefix+step, c)
		}
		c.below(prefix+step+".", fn)
	}
}

// newTree splits paths at their dots. It leaves out those of more than mostSteps.
func newTree(paths []string) *node {
	root := new(node)
	for _, path := range paths {
		if strings.Count(path, ".") >= mostSteps {
			continue
		}
		n := root
		for step := range strings.SplitSeq(path, ".") {
			if n.children == nil {
				n.children = map[string]*node{}
			}
			if n.children[step] == nil {
				n.children[step] = new(node)
				n.order = append(n.order, step)
			}
			n = n.children[step]
		}
		n.path, n.isPath = path, true
	}
	return root
}

func (n *node) endsAPath() bool { return n != nil && n.isPath }

// A gap is a place that got nothing. One that is not required counts only if a path is
// left over.
type gap struct {
	path     string
	required bool
}

type filler[T any] struct {
	w       *Walker[T]
	get     func(string) any // nil to store nothing
	used    map[string]bool
	types   map[string]reflect.Type
	gaps    []gap
	kept    int          // how many *T were passed that stay as they are
	inside  []*plan      // the structs being filled
	checked map[ref]bool // references followed with no paths left, to look for nil places
}

func (w *Walker[T]) fill(dst any, paths []string, get func(string) any) (*filler[T], error) {
	rv := reflect.ValueOf(dst)
	if k := rv.Kind(); (k != reflect.Pointer && k != reflect.Map) || rv.IsNil() {
		return nil, fmt.Errorf("cannot fill %s; pass a pointer to a struct, map or slice", describeDestination(rv))
	}
	v := w.copyOf(dst)
	if !v.plan.searched || v.plan.isLeaf() {
		return nil, fmt.Errorf("cannot fill a %T, which has no field or element for a %v", dst, reflect.TypeFor[*T]())
	}
	root := newTree(paths)
	if len(paths) == 1 && v.plan.target().isLeaf() {
		root.path, root.isPath = paths[0], true // a lone leaf needs no name
	}
	f := &filler[T]{w: w, get: get, used: map[string]bool{}, types: map[string]reflect.Type{}, checked: map[ref]bool{}}
	f.value(v, root, "", false)
	return f, nil
}

func describeDestination(rv reflect.Value) string {
	switch rv.Kind() {
	case reflect.Invalid:
		return "nil"
	case reflect.Pointer, reflect.Map:
		return "a nil " + rv.Type().String()
	}
	return "a " + rv.Type().String()
}

func join(path, step string) string {
	if path == "" {
		return step
	}
	return path + "." + step
}

// value fills v from n, which may be nil, and reports whether any path was used.
func (f *filler[T]) value(v value, n *node, path string, optional bool) (filled bool) {
	if !v.plan.searched || (n == nil && optional) || len(f.inside) > mostSteps {
		return false
	}
	if v.plan.isLeaf() && n.endsAPath() {
		if v.plan.kind != kindLeaf {
			f.types[n.path] = v.plan.typ
		}
		f.store(v.reflect(), n)
		return true
	}
	switch v.plan.kind {
	case kindLeaf:
		if v.pointer() != nil {
			f.kept++
		} else if !optional {
			f.gaps = append(f.gaps, gap{path, true})
		}
	case kindSynced:
		content := v.load()
		filled = f.value(content, n, path, optional)
		if filled && f.get != nil {
			v.store(content)
		}
		return filled
	case kindPointer:
		return f.pointer(v, n, path, optional)
	case kindInterface:
		return f.dynamic(v, n, path, optional)
	case kindStruct:
		return f.fields(v, n, path)
	case kindArray, kindSlice:
		return f.elements(v, n, path)
	case kindMap:
		return f.pairs(v, n, path)
	}
	return false
}

func (f *filler[T]) store(place reflect.Value, n *node) {
	f.used[n.path] = true
	if f.get != nil {
		place.Set(reflect.ValueOf(f.get(n.path)))
	}
}

func (f *filler[T]) set(v value, to reflect.Value) {
	if f.get != nil {
		v.reflect().Set(to)
	}
}

// skip reports whether r has nothing to give: no path leads into it, and it has been
// looked at before. This is what ends cycles.
func (f *filler[T]) skip(r ref, n *node) bool {
	again := f.checked[r]
	f.checked[r] = true
	return again && n == nil
}

func (f *filler[T]) pointer(v value, n *node, path string, optional bool) bool {
	if to := v.pointer(); to != nil {
		return !f.skip(refTo(to, v.plan, 0), n) && f.value(value{v.plan.elem, to}, n, path, optional)
	}
	if n == nil && slices.Contains(f.inside, v.plan.target()) {
		return false // the end of a list or tree, or a pointer to a parent
	}
	fresh := newValue(v.plan.elem)
	gaps := len(f.gaps)
	if f.value(fresh, n, path, optional) {
		f.set(v, fresh.reflect().Addr())
		return true
	}
	if optional {
		f.gaps = f.gaps[:gaps]
	}
	return false
}

// dynamic fills what an interface holds. An empty interface that holds nothing gets
// a leaf, or a map of the leaves below it.
func (f *filler[T]) dynamic(v value, n *node, path string, optional bool) bool {
	held := f.w.copyOf(v.dynamic())
	takesLeaf := reflect.TypeFor[*T]().AssignableTo(v.plan.typ) && (held.plan == nil || held.plan.kind == kindLeaf)
	switch {
	case takesLeaf && n.endsAPath():
		f.store(v.reflect(), n)
		return true
	case held.plan != nil:
		if held.plan.typ == reflect.PointerTo(v.plan.typ) {
			return false // it may point at itself
		}
	case v.plan.hasMethods():
		if len(n.steps()) > 0 && !optional {
			f.gaps = append(f.gaps, gap{path, true}) // nothing says which type to make
		}
		return false
	default:
		held = newValue(f.w.planOf(reflect.TypeFor[map[string]*T]()))
	}
	filled := f.value(held, n, path, false)
	if filled {
		f.set(v, held.reflect())
	}
	return filled
}

func (f *filler[T]) fields(v value, n *node, path string) (filled bool) {
	f.inside = append(f.inside, v.plan)
	defer func() { f.inside = f.inside[:len(f.inside)-1] }()
	for _, fd := range v.plan.entered {
		for _, name := range append(fd.names(nil), fd.name) {
			if c := n.find(name, false); c != nil {
				c.taken = true
			}
		}
	}
	for _, fd := range v.plan.entered {
		child, childPath := n, path
		if !fd.inline {
			// A number that the program keeps to itself must not take a tensor of a like name.
			child = n.find(fd.name, fd.plan.possible || fd.isEvident())
			childPath = join(path, fd.name)
		}
		gaps := len(f.gaps)
		kept := f.kept
		if f.value(v.field(&fd), child, childPath, fd.optional) {
			filled = true
		} else if !fd.optional && len(f.gaps) == gaps && (v.plan.isModel() || len(f.inside) == 1) {
			f.noteUnfilled(v.field(&fd), &fd, childPath, f.kept > kept)
		}
	}
	return filled
}

// noteUnfilled records a gap if a field that got nothing is a slice or map that is meant
// for leaves. holdsLeaves says that it has some from before.
func (f *filler[T]) noteUnfilled(v value, fd *field, path string, holdsLeaves bool) {
	if v.plan.kind == kindSynced {
		v = v.load()
	}
	k := v.plan.typ.Kind()
	switch {
	case v.plan.kind == kindOther:
		if v.reflect().IsZero() {
			f.gaps = append(f.gaps, gap{path, false})
		}
	case k != reflect.Slice && k != reflect.Map:
	case holdsLeaves:
		f.gaps = append(f.gaps, gap{path, false})
	case v.reflect().Len() > 0 || !fd.isEvident():
	case v.plan.elem != nil && slices.Contains(f.inside, v.plan.elem.target()): // the children of a tree's leaf
	default:
		f.gaps = append(f.gaps, gap{path, v.plan.declared})
	}
}

func (f *filler[T]) elements(v value, n *node, path string) (filled bool) {
	first, have := v.elements()
	if v.plan.kind == kindSlice && have > 0 && f.skip(refTo(first.at, v.plan, have), n) {
		return false
	}
	for i := range have {
		step := strconv.Itoa(i)
		filled = f.value(first.next(i), n.child(step), join(path, step), false) || filled
	}
	if v.plan.kind == kindArray {
		return filled
	}
	// Layers without weights leave gaps in the numbering, but a lone huge index must
	// not size the slice.
	limit := have + 64 + 16*len(n.steps())
	longer := v.reflect().Slice3(0, have, have)
	for _, step := range n.steps() {
		i, err := strconv.Atoi(step)
		if err != nil || i < have || i >= limit || strconv.Itoa(i) != step {
			continue
		}
		if fresh := newValue(v.plan.elem); f.value(fresh, n.child(step), join(path, step), false) {
			for longer.Len() <= i {
				longer = reflect.Append(longer, reflect.Zero(fresh.plan.typ))
			}
			longer.Index(i).Set(fresh.reflect())
			f.set(v, longer)
			filled = true
		}
	}
	return filled
}

func (f *filler[T]) pairs(v value, n *node, path string) (filled bool) {
	if v.pointer() != nil && f.skip(refTo(v.pointer(), v.plan, 0), n) {
		return false
	}
	m := v.reflect()
	keyType := v.plan.typ.Key()
	try := func(key reflect.Value, elem value, n *node, label string) {
		if !f.value(elem, n, join(path, label), false) {
			return
		}
		filled = true
		if f.get != nil {
			if m.IsNil() {
				m.Set(reflect.MakeMap(m.Type()))
			}
			m.SetMapIndex(key, elem.reflect())
		}
	}

	// What is there already is filled in place, and has first claim on the paths.
	present := map[string]bool{}
	for _, e := range f.w.entries(v) {
		present[e.label] = true
		try(e.keyValue(keyType), value{v.plan.elem, e.elem}, n.find(e.label, false), e.label)
	}
	add := func(label string, n *node) {
		if key, ok := parseKey(label, keyType); ok && !present[label] {
			try(key, newValue(v.plan.elem), n, label)
		}
	}
	if v.plan.elem.isLeaf() || v.plan.elem.kind == kindInterface {
		n.below("", func(rest string, n *node) {
			if !f.used[n.path] {
				add(rest, n)
			}
		})
		return filled
	}
	for _, step := range n.steps() {
		add(step, n.child(step))
	}
	return filled
}
