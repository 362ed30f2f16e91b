package walk

import (
	"errors"
	"io/fs"
	"reflect"
	"strings"
	"testing"
	"time"
)

// toOther turns each leaf into an other, or into a new leaf where only that fits.
func toOther(dst, src reflect.Value) error {
	l, ok := src.Interface().(*leaf)
	switch {
	case !ok:
		return errors.New("not a leaf")
	case dst.Type() == src.Type():
		dst.Set(reflect.ValueOf(&leaf{-l.id}))
	case reflect.TypeFor[other]().AssignableTo(dst.Type()):
		dst.Set(reflect.ValueOf(other{l.id}))
	default:
		return errors.New("no room for a leaf")
	}
	return nil
}

func mirrors[R any](t *testing.T, src any, want R) {
	t.Helper()
	var got R
	if err := walker.Mirror(&got, src, toOther); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %#v, %v\nwant %#v", got, err, want)
	}
}

func refuses[R any](t *testing.T, src any, want string) {
	t.Helper()
	if err := walker.Mirror(new(R), src, toOther); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

func TestMirror(t *testing.T) {
	a, b := &leaf{1}, &leaf{2}
	type label string
	type batch struct {
		Name    string
		x       *leaf
		Skipped *leaf `berth:"-"`
		Layer   layer
		secret  int
	}
	type host struct {
		Name  label
		X     *other
		Layer map[string]other
		Extra other `berth:",optional"`
	}
	src := batch{"n", a, b, lone{b}, 7}
	mirrors(t, src, batch{"n", &leaf{-1}, b, lone{&leaf{-2}}, 7})
	mirrors(t, &src, host{"n", &other{1}, map[string]other{"W": {2}}, other{}})
	mirrors[any](t, &src, map[string]any{"Name": "n", "x": other{1}, "Layer": map[string]any{"W": other{2}}})
	if src != (batch{"n", a, b, lone{b}, 7}) {
		t.Error("the source changed")
	}

	mirrors[any](t, nil, nil)
	mirrors[any](t, a, other{1})
	mirrors[any](t, dense{W: a}, map[string]any{"W": other{1}, "B": nil})
	mirrors[any](t, map[int][2]*leaf{3: {a, b}}, map[int]any{3: []any{other{1}, other{2}}})
	mirrors(t, map[int]*leaf{3: a}, map[string]other{"3": {1}})
	mirrors(t, map[string]any{"input_ids": a, "n": 3, "spare": 1}, struct {
		InputIDs other
		N        int
	}{other{1}, 3})
	mirrors(t, []any{a, nil}, [2]other{{1}, {}})
	mirrors(t, []*leaf{}, []other{})
	mirrors(t, []*leaf(nil), []other(nil))
	mirrors(t, struct{ *lone }{&lone{a}}, struct{ W other }{other{1}})
	mirrors(t, lone{a}, struct{ *lone }{&lone{&leaf{-1}}})
	mirrors(t, struct {
		W *leaf `berth:"weight"`
	}{a}, struct{ W other }{other{1}})

	refuses[struct{ W other }](t, dense{a, b}, `has no field for "B"`)
	refuses[struct{ W, V other }](t, lone{a}, "nothing for the field V")
	refuses[[]map[string]int](t, []lone{{a}}, `at "0.W": no room for a leaf`)
	refuses[[3]other](t, []*leaf{a}, "where the value has 1 elements")
	refuses[struct{ Name int }](t, struct{ Name string }{}, `at "Name": the result has int where the value has string`)
	refuses[map[int]other](t, lone{a}, `"W" cannot be a key`)
	refuses[layer](t, &link{W: a}, "does not implement")
}

func TestMirrorPassesOtherValuesThrough(t *testing.T) {
	numbers, failure, now := []float32{1}, &fs.PathError{Err: fs.ErrNotExist}, time.Now()
	var got []any
	if err := walker.Mirror(&got, []any{&leaf{1}, numbers, failure, now, dense{}}, toOther); err != nil {
		t.Fatal(err)
	}
	if &got[1].([]float32)[0] != &numbers[0] || got[2] != any(failure) || got[3] != any(now) || got[4] != any(dense{}) {
		t.Errorf("got %#v", got)
	}
}

func TestMirrorKeepsCyclesAndSharing(t *testing.T) {
	ring := &link{W: &leaf{1}}
	ring.Next = &link{Next: ring}
	var twins []*link
	if err := walker.Mirror(&twins, []*link{ring, ring}, toOther); err != nil {
		t.Fatal(err)
	}
	if twin := twins[0]; twin == ring || twin != twins[1] || twin.Next.Next != twin || twin.W.id != -1 {
		t.Errorf("got %+v", twin)
	}

	self := map[string]any{"w": &leaf{1}}
	self["in"] = []any{self}
	var got map[string]any
	if err := walker.Mirror(&got, self, toOther); err != nil {
		t.Fatal(err)
	}
	got["mark"] = true
	if inner := got["in"].([]any)[0].(map[string]any); inner["mark"] != true || self["mark"] != nil {
		t.Error("the copy does not contain itself")
	}

	var loop any
	loop = &loop
	refuses[struct{ W other }](t, loop, "nested more than")
}

func TestMirrorLongChain(t *testing.T) {
	n := longRun()
	var got *link
	if err := walker.Mirror(&got, chain(n), toOther); err != nil {
		t.Fatal(err)
	}
	for ; got != nil; got = got.Next {
		if n--; got.W.id != -n {
			t.Fatalf("link %d holds %d", n, got.W.id)
		}
	}
	if n != 0 {
		t.Errorf("%d links are missing", n)
	}
}
