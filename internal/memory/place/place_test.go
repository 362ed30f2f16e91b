package place

import (
	"slices"
	"testing"
)

func TestDrawFollowsTheWeights(t *testing.T) {
	for _, c := range []struct {
		available []int64
		disperse  bool
		want      []int // of 1,200 evenly spaced rolls
	}{
		{[]int64{10, 20, 30}, true, []int{200, 400, 600}},
		{[]int64{10, 20, 30}, false, []int{500, 400, 300}},
		{[]int64{7}, false, []int{1200}},
		{[]int64{0, 0}, true, []int{600, 600}},
		{[]int64{0, 5}, true, []int{0, 1200}},
	} {
		got := make([]int, len(c.available))
		for i := range 1200 {
			got[Draw(c.available, c.disperse, (float64(i)+0.5)/1200)]++
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("Draw(%v, disperse=%v) gave %v; want %v", c.available, c.disperse, got, c.want)
		}
	}
}

func TestByCoverage(t *testing.T) {
	got := ByCoverage([]string{"a", "b", "c", "d"}, map[string]int64{"c": 9, "d": 1})
	if want := []string{"c", "d", "a", "b"}; !slices.Equal(got, want) {
		t.Errorf("got %v; want %v", got, want)
	}
}
