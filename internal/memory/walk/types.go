package walk

import (
	"go/token"
	"reflect"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// isSealed reports whether the interfaces in a struct's unexported fields are left alone.
//
// A model often keeps a context, a logger or a connection beside its layers. Other
// goroutines change the insides of those, so reading them would be a data race, and what
// they lead to is no part of the model. Such types come from the standard library, or
// from a dependency; there they have a lock, and no field that is about leaves.
func isSealed(t reflect.Type, namesLeaf bool) bool {
	if isOwn(t) || isStandard(t.PkgPath()) {
		return true
	}
	return !namesLeaf && hasLock(t) && isDependency(t.PkgPath())
}

// isOwn reports whether t is an exported type of this module, such as a scope or an
// open file. The leaves that it keeps to itself are not the caller's.
func isOwn(t reflect.Type) bool {
	module := strings.TrimSuffix(reflect.TypeFor[plan]().PkgPath(), "internal/memory/walk")
	pkg := t.PkgPath()
	isClient := strings.HasSuffix(pkg, "_test") || strings.HasPrefix(pkg, module+"tests/")
	return token.IsExported(t.Name()) && strings.HasPrefix(pkg+"/", module) && !isClient
}

// standardFolders are those of the standard library whose structs have fields. The lack
// of a dot would not tell, since a program's own module need not have one. "container"
// is left out: a list's elements are the caller's.
var standardFolders = strings.Fields(`archive bufio bytes compress context crypto database debug embed encoding errors
	expvar flag fmt go hash html image index internal io log math mime net os plugin reflect regexp runtime strconv
	strings sync syscall testing text time unicode unique vendor weak`)

func isStandard(pkg string) bool {
	folder, _, _ := strings.Cut(pkg, "/")
	return slices.Contains(standardFolders, folder)
}

var dependencies = sync.OnceValue(func() []*debug.Module {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Deps
	}
	return nil
})

func isDependency(pkg string) bool {
	return slices.ContainsFunc(dependencies(), func(m *debug.Module) bool { return strings.HasPrefix(pkg+"/", m.Path+"/") })
}

func hasLock(t reflect.Type) bool {
	locker := reflect.TypeFor[sync.Locker]()
	for f := range t.Fields() {
		if f.Type.Implements(locker) || reflect.PointerTo(f.Type).Implements(locker) {
			return true
		}
	}
	return false
}

// innermost returns the type of the elements in t's pointers, slices, arrays and maps.
func innermost(t reflect.Type) reflect.Type {
	for range 8 { // a type can be its own element
		switch t.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
			t = t.Elem()
		}
	}
	return t
}

// mentions reports whether t is made of the type leaf, or of an interface with a method
// that takes or returns it.
func mentions(t, leaf reflect.Type) bool {
	t = innermost(t)
	if t.Kind() != reflect.Interface {
		return t == leaf
	}
	isLeaf := func(t reflect.Type) bool { return innermost(t) == leaf }
	for i := range t.NumMethod() {
		signature := t.Method(i).Type
		if slices.ContainsFunc(slices.AppendSeq(slices.Collect(signature.Ins()), signature.Outs()), isLeaf) {
			return true
		}
	}
	return false
}

// isHolder reports whether a pointer to t implements holder. A struct that embeds a
// holder is none itself, or the embedded one would count twice.
func isHolder(t, holder reflect.Type) bool {
	if holder == nil || !reflect.PointerTo(t).Implements(holder) {
		return false
	}
	if t.Kind() != reflect.Struct {
		return true
	}
	for f := range t.Fields() {
		if f.Anonymous && (f.Type.Implements(holder) || reflect.PointerTo(f.Type).Implements(holder)) {
			return false
		}
	}
	return true
}

// isNumbers reports whether t is a number or bool, or a slice or array of them.
func isNumbers(t reflect.Type) bool {
	if t.Kind() == reflect.Slice || t.Kind() == reflect.Array {
		t = t.Elem()
	}
	return reflect.Bool <= t.Kind() && t.Kind() <= reflect.Complex128 && t.Kind() != reflect.Uintptr
}

// syncedContent returns the type that t stands for, if t is a sync.Map or a type of
// sync/atomic, and otherwise nil.
func syncedContent(t reflect.Type) reflect.Type {
	if t == reflect.TypeFor[sync.Map]() {
		return reflect.TypeFor[map[any]any]()
	}
	if t.PkgPath() != "sync/atomic" {
		return nil
	}
	if load, ok := reflect.PointerTo(t).MethodByName("Load"); ok {
		return load.Type.Out(0)
	}
	return nil
}
