package walk

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

type (
	leaf  struct{ id int }
	other struct{ id int }

	layer interface{ forward() }
	dense struct{ W, B *leaf }
	lone  struct{ W *leaf }
	link  struct {
		Next *link
		W    *leaf
	}
	base struct{ Inner any }

	// Private is an exported type of this module.
	Private struct {
		Shown  *leaf
		hidden *leaf
	}
)

func (dense) forward() {}
func (lone) forward()  {}

var walker = New[leaf](Options{Other: reflect.TypeFor[other]()})

func named(v any) string {
	var all []string
	var withPaths, without []*leaf
	walker.Named(v, func(path string, l *leaf) bool {
		all, withPaths = append(all, fmt.Sprintf("%s=%d", path, l.id)), append(withPaths, l)
		return true
	})
	_ = walker.Each(v, func(l *leaf) bool { without = append(without, l); return true })
	if !slices.Equal(withPaths, without) {
		return "Each and Named disagree"
	}
	return strings.Join(all, " ")
}

func places(v any) string {
	var all []string
	err := walker.Places(v, func(path string, l any) error {
		all = append(all, path+"="+strings.Trim(fmt.Sprint(l), "&{}"))
		return nil
	})
	if err != nil {
		return err.Error()
	}
	return strings.Join(all, " ")
}

func TestNamed(t *testing.T) {
	a, b, c := &leaf{1}, &leaf{2}, &leaf{3}
	ring := &link{W: a}
	ring.Next = &link{Next: ring, W: b}
	selfSlice := []any{nil, a}
	selfSlice[0] = selfSlice
	selfMap := map[string]any{"w": a}
	selfMap["me"] = selfMap
	var selfPointer any
	selfPointer = &selfPointer
	row := []*leaf{a, b, c}
	outer := &struct {
		First lone
		W     *leaf
	}{lone{a}, b}
	type key struct{}
	type opted struct {
		inner any `berth:""`
	}
	type recursive struct {
		*recursive
		W *leaf
	}

	for name, c := range map[string]struct {
		v    any
		want string
	}{
		"nil":               {nil, ""},
		"nil leaf":          {(*leaf)(nil), ""},
		"bare leaf":         {a, "=1"},
		"pointer to leaf":   {&a, "=1"},
		"no leaves":         {[]any{1, "x", 2.5, []float32{1}, make(chan *leaf), func() {}, leaf{9}, other{9}}, ""},
		"nils":              {[]any{nil, (*dense)(nil), []*leaf(nil), map[string]*leaf(nil), []any{}, map[int]any{}, dense{B: b}}, "6.B=2"},
		"fields in order":   {dense{b, a}, "W=2 B=1"},
		"shared leaf":       {[]*leaf{a, b, a}, "0=1 1=2"},
		"one-word values":   {[]any{lone{a}, [1]*leaf{b}, [1]lone{{c}}}, "0.W=1 1.0=2 2.0.W=3"},
		"methods":           {[]layer{dense{W: a}, lone{b}, &dense{B: c}, nil}, "0.W=1 1.W=2 2.B=3"},
		"string keys":       {map[string]*leaf{"b": b, "a.x": a, "": c}, "=3 a.x=1 b=2"},
		"integer keys":      {map[int]*leaf{10: a, 9: b, -1: c}, "-1=3 9=2 10=1"},
		"float keys":        {map[float64]lone{0.5: {a}, -2: {b}, -1: {c}}, "-2.W=2 -1.W=3 0.5.W=1"},
		"mixed keys":        {map[any]any{2: a, "k": b, true: c}, "k=2 true=3 2=1"},
		"keys are names":    {map[*leaf]int{a: 1}, ""},
		"ring":              {ring, "Next.W=2 W=1"},
		"slice in itself":   {selfSlice, "1=1"},
		"map in itself":     {selfMap, "w=1"},
		"pointer to itself": {selfPointer, ""},
		"prefix of a slice": {[][]*leaf{row[:1], row}, "0.0=1 1.1=2 1.2=3"},
		"first field":       {[]any{&outer.First, outer}, "0.W=1 1.W=2"},
		"tags": {struct {
			A *leaf `berth:"x.y,optional"`
			B *leaf `berth:"-"`
			C *leaf `berth:",optional"`
		}{a, b, c}, "x.y=1 C=3"},
		"unexported": {struct {
			rows   map[string][]dense
			inner  any
			opened layer `berth:"head"`
		}{map[string][]dense{"k": {{W: a}}}, b, lone{c}}, "rows.k.0.W=1 inner=2 head.W=3"},
		"tag below unexported": {struct{ blocks []opted }{[]opted{{a}}}, "blocks.0.inner=1"},
		"context":              {struct{ C context.Context }{context.WithValue(t.Context(), key{}, a)}, ""},
		"own type":             {Private{a, b}, "Shown=1"},
		"embedded": {struct {
			base
			*lone
			*leaf
		}{base{a}, &lone{b}, c}, "Inner=1 W=2 leaf=3"},
		"shadowed": {struct {
			lone
			W *leaf
		}{lone{a}, b}, "lone.W=1 W=2"},
		"embeds itself": {recursive{&recursive{W: a}, b}, "recursive.W=1 W=2"},
	} {
		if got := named(c.v); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestStopsEarlyAndStartsAfresh(t *testing.T) {
	row := leaves(100)
	v := [][]any{{row, row}, {row}}
	for _, stop := range []int{1, 50, 100, 3} {
		n := 0
		_ = walker.Each(v, func(*leaf) bool { n++; return n < stop })
		if n != stop {
			t.Errorf("visited %d leaves, want %d", n, stop)
		}
	}
}

func TestPlaces(t *testing.T) {
	a := &leaf{1}
	tied := &lone{a}
	ring := &link{W: a}
	ring.Next = &link{Next: ring, W: a}
	for want, v := range map[string]any{
		"embed.W=1 head.W=1 raw=7": map[string]any{"embed": tied, "head": tied, "raw": &other{7}},
		"Next.W=1 W=1":             ring,
		"=1":                       a,
	} {
		if got := places(v); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	stop := errors.New("stop")
	if err := walker.Places(ring, func(string, any) error { return stop }); !errors.Is(err, stop) {
		t.Errorf("got %v, want the callback's error", err)
	}
}

func TestExponentiallyManyPaths(t *testing.T) {
	var v any = &leaf{1}
	for range 100 {
		v = []any{v, v}
	}
	if got, want := named(v), strings.Repeat("0.", 99)+"0=1"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	for _, v := range []any{v, chain(2 * mostSteps)} {
		if err := walker.Places(v, func(string, any) error { return nil }); !errors.Is(err, ErrTooManyPaths) {
			t.Errorf("Places in a %T: %v", v, err)
		}
	}
}

func leaves(n int) []*leaf {
	all := make([]*leaf, n)
	for i := range all {
		all[i] = &leaf{i}
	}
	return all
}

func chain(n int) (head *link) {
	for _, l := range leaves(n) {
		head = &link{head, l}
	}
	return head
}

func longRun() int {
	if testenv.Long() {
		return 1_000_000
	}
	return 20_000
}

func TestLongChain(t *testing.T) {
	n, seen := longRun(), map[string]bool{}
	walker.Named(chain(n), func(path string, l *leaf) bool {
		if l.id != len(seen) || len(path) > 5*namedDepth+10 {
			t.Fatalf("leaf %d came at place %d with a path of %d bytes", l.id, len(seen), len(path))
		}
		seen[path] = true
		return true
	})
	if len(seen) != n {
		t.Errorf("%d distinct paths for %d leaves", len(seen), n)
	}
}

// Random graphs, walked from several goroutines by a Walker that knows no type yet,
// against a recursive walk that knows these types only.
func TestAgreesWithModel(t *testing.T) {
	w := New[leaf](Options{})
	var wg sync.WaitGroup
	for seed := range uint64(4) {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 100 {
				root := randomGraph(random)
				var got, want []*leaf
				_ = w.Each(root, func(l *leaf) bool { got = append(got, l); return true })
				if modelWalk(root, map[any]bool{}, &want); !slices.Equal(got, want) {
					t.Errorf("seed %d: found %d leaves, want %d", seed, len(got), len(want))
				}
			}
		})
	}
	wg.Wait()
}

type vertex struct {
	List  []any
	Table map[int]any
	W     *leaf
}

func randomGraph(random *rand.Rand) *vertex {
	vertices, pool := make([]vertex, 1+random.IntN(60)), leaves(1+random.IntN(200))
	pick := func() any {
		return []any{&vertices[random.IntN(len(vertices))], pool[random.IntN(len(pool))], nil}[random.IntN(3)]
	}
	for i := range vertices {
		v := &vertices[i]
		v.W, v.Table = pool[random.IntN(len(pool))], map[int]any{}
		for j := range random.IntN(6) {
			v.List, v.Table[j] = append(v.List, pick()), pick()
		}
	}
	return &vertices[0]
}

func modelWalk(v any, seen map[any]bool, found *[]*leaf) {
	if seen[v] {
		return
	}
	seen[v] = true
	switch v := v.(type) {
	case *leaf:
		*found = append(*found, v)
	case *vertex:
		for _, child := range v.List {
			modelWalk(child, seen, found)
		}
		for j := range len(v.Table) {
			modelWalk(v.Table[j], seen, found)
		}
		modelWalk(v.W, seen, found)
	}
}

func BenchmarkEach(b *testing.B) {
	x, y := &leaf{1}, &leaf{2}
	for _, c := range []struct {
		name string
		v    any
	}{
		{"pair", []any{x, y}},
		{"struct", &dense{x, y}},
		{"map", map[string]*leaf{"x": x, "y": y}},
		{"numbers", []any{x, make([]float32, 1<<24)}},
		{"slice-1e3", leaves(1e3)}, {"slice-1e5", leaves(1e5)}, {"slice-1e6", leaves(1e6)},
		{"chain-1e3", chain(1e3)}, {"chain-1e5", chain(1e5)}, {"chain-1e6", chain(1e6)},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.ReportAllocs()
			n := 0
			for b.Loop() {
				_ = walker.Each(c.v, func(*leaf) bool { n++; return true })
			}
			b.ReportMetric(float64(b.Elapsed())/float64(n), "ns/leaf")
		})
	}
}
