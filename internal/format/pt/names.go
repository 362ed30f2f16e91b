package pt

import (
	"fmt"
	"strconv"

	"github.com/berth/berth/internal/format/pickle"
	"github.com/berth/berth/internal/format/stored"
)

// A tensor is named by the keys, indices and attributes that lead to it, joined
// with dots, and has one name for each way to reach it. Two rules keep the names
// of objects close to what Python shows:
//
//   - A module's parameters, buffers and children count as its attributes, so
//     the names are those of its state_dict.
//   - An object often pickles a tensor twice, as an item and as an attribute.
//     Its parts are searched in order of preference, and a later part does not
//     name again what an earlier one has.
//
// The value is a graph. A way back to a container that is being searched is not
// followed, and a container that had no tensor is not searched again. Shared
// containers can still double the ways at each level, so the search has a budget
// in proportion to the size of the pickle.

const maxDepth = 1000

type mark uint8

const (
	inProgress mark = iota + 1 // being searched
	noTensors                  // searched, and leads to no tensor
)

// A span is the names with numbers in (from, to].
type span struct{ from, to int }

type lister struct {
	stored.Contents
	arrays bool // list NumPy's arrays instead of tensors
	path   []byte
	depth  int // of containers
	parts  int // in path
	marks  map[any]mark
	named  []span // tensors last named in these are not named again
	count  int    // names given
	found  int    // tensors reached, named or not
	budget int64  // a step costs 1, and a name about its memory
	err    error
}

func list(root any, pickleSize int64, arrays bool) (*stored.Contents, error) {
	l := lister{arrays: arrays, marks: map[any]mark{}, budget: 16<<20 + 16*pickleSize}
	l.visit(root)
	return &stored.Contents{Tensors: l.Tensors, Unsupported: l.Unsupported}, l.err
}

// spend reports whether the search may go on.
func (l *lister) spend(n int) bool {
	l.budget -= int64(n)
	if l.budget < 0 && l.err == nil {
		l.err = fmt.Errorf("its shared references multiply: %w", pickle.ErrTooLarge)
	}
	return l.err == nil
}

func searchable(v any) bool {
	switch v := v.(type) {
	case *pickle.List:
		return len(v.Items) > 0
	case *pickle.Tuple:
		return len(v.Items) > 0
	case *pickle.Dict:
		return len(v.Pairs) > 0
	case *pickle.Object:
		return v.State != nil || len(v.Args)+len(v.Named)+len(v.Items)+len(v.Pairs) > 0
	}
	return isListed(v)
}

// isListed reports whether v gets a name.
func isListed(v any) bool {
	switch v.(type) {
	case *leaf, *storage:
		return true
	}
	return false
}

// positions returns how many items of its container v stands for.
func positions(v any) int {
	if gap, ok := v.(pickle.Gap); ok {
		return gap.Len
	}
	return 1
}

func (l *lister) visit(v any) {
	if !l.spend(8) || !searchable(v) {
		return
	}
	switch v := v.(type) {
	case *storage:
		l.name(&leaf{what: "a storage without a shape"})
		return
	case *leaf:
		l.name(v)
		if v.inside == nil {
			return
		}
	}
	if l.marks[v] != 0 {
		return
	}
	l.depth++
	if l.depth > maxDepth {
		l.err = fmt.Errorf("it is nested more than %d levels deep: %w", maxDepth, pickle.ErrTooLarge)
	}
	l.marks[v] = inProgress
	before := l.found
	switch v := v.(type) {
	case *pickle.List:
		l.items(v.Items)
	case *pickle.Tuple:
		l.items(v.Items)
	case *pickle.Dict:
		l.pairs(v.Pairs)
	case *pickle.Object:
		l.object(v)
	case *leaf:
		l.state(v.inside)
	}
	l.depth--
	if l.found == before {
		l.marks[v] = noTensors
	} else {
		delete(l.marks, v)
	}
}

func (l *lister) name(v *leaf) {
	l.found++
	l.spend(len(l.named))
	for _, s := range l.named {
		if v.listed > s.from && v.listed <= s.to {
			return
		}
	}
	if !l.spend(128 + len(l.path)) {
		return
	}
	l.count++
	t := v.tensor
	switch {
	case v.isArray != l.arrays:
	case t == nil:
		l.Unsupported = append(l.Unsupported, stored.Unsupported{Name: string(l.path), What: v.what})
	case v.listed != 0:
		again := *t
		t = &again
		fallthrough
	default:
		t.Name = string(l.path)
		l.Tensors = append(l.Tensors, t)
	}
	v.listed = l.count
}

// child visits v under one more part of the path.
func (l *lister) child(part string, v any) {
	n := len(l.path)
	if l.parts > 0 {
		l.path = append(l.path, '.')
	}
	l.path = append(l.path, part...)
	l.parts++
	if l.spend(len(part)) {
		l.visit(v)
	}
	l.parts--
	l.path = l.path[:n]
}

func (l *lister) items(items []any) {
	for i, at := 0, 0; i < len(items) && l.spend(1); i++ {
		if searchable(items[i]) {
			l.child(strconv.Itoa(at), items[i])
		}
		at += positions(items[i])
	}
}

func (l *lister) pairs(pairs []pickle.Pair) {
	for i, at := 0, 0; i < len(pairs) && l.spend(1); i++ {
		if searchable(pairs[i].Value) {
			l.child(l.keyName(pairs[i].Key, at), pairs[i].Value)
		}
		at += positions(pairs[i].Value)
	}
}

// inOrder searches the parts of one object, keeping each from naming again what
// those before it have named.
func (l *lister) inOrder(parts ...func()) {
	start := l.count
	n := len(l.named)
	for _, part := range parts {
		l.named = l.named[:n]
		if l.count > start {
			l.named = append(l.named, span{start, l.count})
		}
		part()
	}
	l.named = l.named[:n]
}

func (l *lister) object(o *pickle.Object) {
	l.inOrder(
		func() {
			l.pairs(o.Pairs)
			l.items(o.Items)
		},
		func() { l.state(o.State) },
		func() {
			l.arguments(o)
			l.pairs(o.Named)
		},
	)
}

// state searches what __setstate__ would get: usually the attributes, or a pair
// of the attributes and the slots.
func (l *lister) state(state any) {
	if pair, ok := state.(*pickle.Tuple); ok && len(pair.Items) == 2 {
		attributes, isDict := pair.Items[0].(*pickle.Dict)
		if slots, ok := pair.Items[1].(*pickle.Dict); ok && (isDict || pair.Items[0] == nil) {
			l.inOrder(func() { l.attributes(attributes) }, func() { l.attributes(slots) })
			return
		}
	}
	if d, ok := state.(*pickle.Dict); ok {
		l.attributes(d)
	} else {
		l.visit(state)
	}
}

func (l *lister) attributes(d *pickle.Dict) {
	if d == nil || !l.spend(len(d.Pairs)) {
		return
	}
	parameters := d.Get("_parameters")
	if parameters == nil || d.Get("_modules") == nil {
		l.visit(d)
		return
	}
	l.inOrder(
		func() {
			l.visit(parameters)
			l.visit(d.Get("_buffers"))
			l.visit(d.Get("_modules"))
		},
		func() {
			for i, p := range d.Pairs {
				if searchable(p.Value) && p.Key != "_parameters" && p.Key != "_buffers" && p.Key != "_modules" {
					l.child(l.keyName(p.Key, i), p.Value)
				}
			}
		},
	)
}

// arguments searches the arguments of a call. One container among plain values
// is taken for the object's content, as in set([...]) and Counter({...}).
func (l *lister) arguments(o *pickle.Object) {
	if !l.spend(len(o.Args)) {
		return
	}
	if o.Class == (pickle.Global{Module: "torch._dynamo.eval_frame", Name: "OptimizedModule"}) {
		l.child("_orig_mod", first(o.Args)) // torch.compile's wrapper pickles no attributes
		return
	}
	var content any
	n := 0
	for _, arg := range o.Args {
		if searchable(arg) {
			content = arg
			n++
		}
	}
	if n == 1 && !o.New {
		switch content := content.(type) {
		case *pickle.List:
			if o.Class == (pickle.Global{Module: "collections", Name: "OrderedDict"}) {
				l.listOfPairs(content.Items)
			} else {
				l.visit(content)
			}
			return
		case *pickle.Tuple:
			l.visit(content)
			return
		case *pickle.Dict:
			l.attributes(content) // a torch.fx module's are passed this way
			return
		}
	}
	l.items(o.Args)
}

// listOfPairs searches an OrderedDict as Python 2 pickled it.
func (l *lister) listOfPairs(items []any) {
	for i := 0; i < len(items) && l.spend(1); i++ {
		var pair []any
		switch item := items[i].(type) {
		case *pickle.List:
			pair = item.Items
		case *pickle.Tuple:
			pair = item.Items
		}
		if len(pair) == 2 {
			l.child(l.keyName(pair[0], i), pair[1])
		}
	}
}
