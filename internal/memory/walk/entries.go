package walk

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unsafe"
)

// An entry is one pair of a map. The element is a copy.
type entry struct {
	rank  uint64 // orders numbers; equal ranks go by label
	label string
	key   unsafe.Pointer // nil where the label is the key
	elem  unsafe.Pointer
}

// entries returns the pairs of the map m, sorted by key.
func (w *Walker[T]) entries(m value) []entry {
	var all []entry
	switch m.plan.typ {
	case reflect.TypeFor[map[string]*T]():
		all = stringEntries(*(*map[string]*T)(m.at))
	case reflect.TypeFor[map[string]any]():
		all = stringEntries(*(*map[string]any)(m.at))
	default:
		all = anyEntries(m.reflect())
	}
	slices.SortFunc(all, func(a, b entry) int {
		if a.rank != b.rank {
			return cmp.Compare(a.rank, b.rank)
		}
		return strings.Compare(a.label, b.label)
	})
	return all
}

// stringEntries spares the two commonest maps the cost of reflection.
func stringEntries[V any](m map[string]V) []entry {
	all := make([]entry, 0, len(m))
	elems := make([]V, 0, len(m))
	for k, v := range m {
		elems = append(elems, v)
		all = append(all, entry{label: k, elem: unsafe.Pointer(&elems[len(elems)-1])})
	}
	return all
}

func anyEntries(m reflect.Value) []entry {
	n := m.Len()
	all := make([]entry, 0, n)
	keys := reflect.MakeSlice(reflect.SliceOf(m.Type().Key()), n, n)
	elems := reflect.MakeSlice(reflect.SliceOf(m.Type().Elem()), n, n)
	for it := m.MapRange(); it.Next(); {
		key := keys.Index(len(all))
		elem := elems.Index(len(all))
		key.SetIterKey(it)
		elem.SetIterValue(it)
		rank, label := describeKey(key)
		all = append(all, entry{rank, label, key.Addr().UnsafePointer(), elem.Addr().UnsafePointer()})
	}
	return all
}

// describeKey returns a key's place in the order and its name in a path.
func describeKey(key reflect.Value) (rank uint64, label string) {
	if key.Kind() == reflect.Interface && !key.IsNil() {
		key = key.Elem()
	}
	switch {
	case key.Kind() == reflect.String:
		return 0, key.String()
	case key.CanInt():
		return uint64(key.Int()) ^ 1<<63, strconv.FormatInt(key.Int(), 10)
	case key.CanUint():
		return key.Uint(), strconv.FormatUint(key.Uint(), 10)
	case key.CanFloat():
		bits := math.Float64bits(key.Float())
		return bits ^ (uint64(int64(bits)>>63) | 1<<63), strconv.FormatFloat(key.Float(), 'g', -1, key.Type().Bits())
	case key.Kind() == reflect.Pointer:
		return uint64(key.Pointer()), fmt.Sprintf("%#x", key.Pointer())
	}
	return 0, fmt.Sprint(key.Interface())
}

// keyValue returns e's key, which has the type t.
func (e *entry) keyValue(t reflect.Type) reflect.Value {
	if e.key == nil {
		return reflect.ValueOf(e.label)
	}
	return reflect.NewAt(t, e.key).Elem()
}

// parseKey is the inverse of describeKey, for strings and integers.
func parseKey(label string, t reflect.Type) (key reflect.Value, ok bool) {
	key = reflect.New(t).Elem()
	switch {
	case key.Kind() == reflect.String:
		key.SetString(label)
	case key.Kind() == reflect.Interface && t.NumMethod() == 0:
		key.Set(reflect.ValueOf(label))
	case key.CanInt():
		n, _ := strconv.ParseInt(label, 10, t.Bits()) // a failure fails the comparison below
		key.SetInt(n)
	case key.CanUint():
		n, _ := strconv.ParseUint(label, 10, t.Bits())
		key.SetUint(n)
	default:
		return key, false
	}
	_, again := describeKey(key)
	return key, again == label
}
