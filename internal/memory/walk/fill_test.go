package walk

import (
	"slices"
	"strings"
	"testing"
)

func TestFill(t *testing.T) {
	type attention struct {
		QProj *leaf
		Bias  *leaf `berth:"bias,optional"`
	}
	type net struct {
		Embed  *leaf `berth:"wte.weight"`
		Layers []struct{ SelfAttn *attention }
		Head   *lone `berth:"head,optional"`
		Parent *net
	}
	type cased struct{ W, w *leaf }
	type tree struct {
		W        *leaf
		Children []*tree
	}
	ring := &link{}
	ring.Next = ring
	_ = cased{}.w

	for name, c := range map[string]struct {
		dst                   any
		paths                 string
		want, unused, missing string
	}{
		"flat map":         {map[string]*leaf{}, "a.b a c", "a=1 a.b=0 c=2", "", ""},
		"nil map":          {new(map[string]any), "a.b c", "a.b=0 c=1", "", ""},
		"empty interface":  {new(any), "a.b c", "a.b=0 c=1", "", ""},
		"lone leaf":        {new(*leaf), "arr", "=0", "", ""},
		"map of structs":   {new(map[int]dense), "2.W 2.B 07.W x.W", "2.W=0 2.B=1", "07.W x.W", ""},
		"wanted keys":      {map[string]*leaf{"a.b": nil, "z": nil}, "a.b", "a.b=0", "", "z"},
		"value in any":     {map[string]any{"d": dense{}, "n": 5}, "d.W d.B n", "d.W=0 d.B=1", "n", ""},
		"behind methods":   {&[]layer{&dense{}, lone{}, nil}, "0.W 1.W 2.W", "0.W=0 1.W=1", "2.W", "0.B 2"},
		"array":            {new([2]*leaf), "1 2", "1=0", "2", "0"},
		"gaps":             {new([]lone), "3.W 0.W 999999999.W -1.W", "0.W=1 3.W=0", "999999999.W -1.W", ""},
		"keeps what is in": {&dense{B: &leaf{9}}, "W", "W=0 B=9", "", ""},
		"exact name first": {&cased{}, "w", "w=0", "", "W"},
		"ambiguous":        {&struct{ AB *leaf }{}, "a_b ab", "", "a_b ab", "AB"},
		"embedded":         {&struct{ *dense }{}, "W", "W=0", "", "B"},
		"list":             {&link{}, "W Next.W", "Next.W=1 W=0", "", ""},
		"misspelt slice": {&struct {
			W      *leaf
			Layres []lone
		}{}, "W layers.0.W", "W=0", "layers.0.W", "Layres"},
		"empty map": {&struct {
			W     *leaf
			Heads map[string]*leaf
		}{}, "W", "W=0", "", "Heads"},
		"optional slice": {&struct {
			W    *leaf
			More []lone `berth:",optional"`
		}{}, "W x", "W=0", "x", ""},
		"misspelt and full": {&struct {
			W      *leaf
			layres []layer
		}{nil, []layer{lone{&leaf{9}}}}, "W layers.0.W", "W=0 layres.0.W=9", "layers.0.W", "layres"},
		"second file": {&struct {
			W      *leaf
			Layers []lone
		}{nil, []lone{{&leaf{9}}}}, "W", "W=0 Layers.0.W=9", "", ""},
		"tree":        {&tree{}, "W Children.0.W x", "W=0 Children.0.W=1", "x", ""},
		"ring":        {ring, "W", "W=0", "", ""},
		"absent part": {&struct{ D *dense }{}, "x", "", "x", "D.W D.B"},
		"state dict": {
			&net{}, "wte.weight layers.0.self_attn.q_proj layers.1.self_attn.bias step",
			"wte.weight=0 Layers.0.SelfAttn.QProj=1 Layers.1.SelfAttn.bias=2", "step", "Layers.1.SelfAttn.QProj",
		},
	} {
		paths, before := strings.Fields(c.paths), places(c.dst)
		m, err := walker.Match(c.dst, paths)
		if err != nil || places(c.dst) != before {
			t.Errorf("%s: Match failed or changed the value: %v", name, err)
		}
		if unused, missing := strings.Join(m.Unused, " "), strings.Join(m.Missing, " "); unused != c.unused || missing != c.missing {
			t.Errorf("%s: unused %q and missing %q, want %q and %q", name, unused, missing, c.unused, c.missing)
		}
		var asked []string
		err = walker.Fill(c.dst, paths, func(path string) any {
			asked = append(asked, path)
			return &leaf{slices.Index(paths, path)}
		})
		if got := places(c.dst); got != c.want || err != nil {
			t.Errorf("%s: got %q, %v; want %q", name, got, err, c.want)
		}
		slices.Sort(asked)
		if slices.Sort(m.Used); !slices.Equal(asked, m.Used) {
			t.Errorf("%s: Fill took %q, but Match said %q", name, asked, m.Used)
		}
	}
}

func TestFillRefusesWhatItCannotChange(t *testing.T) {
	for _, dst := range []any{nil, dense{}, []*leaf{nil}, (*dense)(nil), map[string]*leaf(nil), new(int), &leaf{}} {
		if _, err := walker.Match(dst, []string{"W"}); err == nil || !strings.Contains(err.Error(), "cannot fill") {
			t.Errorf("%T: %v", dst, err)
		}
	}
}

// Paths come from files, so any text must be safe, and Fill must do as Match said.
func FuzzFill(f *testing.F) {
	f.Add("List.0 List.1.x Table.-3.y W")
	f.Add(". .. List..0 Table.1 Table.1.2 " + strings.Repeat("Next.", 2000) + "W")
	f.Fuzz(func(t *testing.T, text string) {
		paths := slices.Compact(slices.Sorted(strings.FieldsSeq(text)))
		for _, dst := range []any{new(vertex), new(link), new(any), new([][]lone), new(map[string]map[uint8]*link)} {
			m, err := walker.Match(dst, paths)
			if err == nil {
				err = walker.Fill(dst, paths, func(string) any { return new(leaf) })
			}
			stored := 0
			_ = walker.Each(dst, func(*leaf) bool { stored++; return true })
			if err != nil || stored != len(m.Used) {
				t.Fatalf("%T holds %d leaves for the paths %q (%v)", dst, stored, m.Used, err)
			}
		}
	})
}
