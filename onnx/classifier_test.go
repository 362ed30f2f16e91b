//go:build !berth_static

package onnx

import (
	"encoding/json"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

func TestClassifiersMatchScikitLearn(t *testing.T) {
	r := newRig(t)
	dir := t.TempDir()
	python := exec.Command(testenv.Python(t), "testdata/classifiers.py", dir)
	python.Stderr = os.Stderr
	var cases map[string]struct {
		X, Scores       []float32
		Classes, Labels []string
	}
	r.ok(json.Unmarshal(testenv.Must(python.Output()), &cases))
	if len(cases) == 0 {
		t.Fatal("no cases")
	}
	for name, want := range cases {
		model := testenv.Must(Load(r.manager, filepath.Join(dir, name+".onnx"), Options{}))
		defer model.Close()
		for range 3 {
			out := r.run(model, tensors{"X": testenv.Must(berth.FromSlice(r.scope, want.X, 5, 4))})
			for _, p := range model.Outputs() {
				if p.Name == "output_label" {
					if got := labelsIn(out[p.Name], p); !slices.Equal(got, want.Labels) {
						t.Errorf("%s: labels %q, want %q", name, got, want.Labels)
					}
					continue
				}
				scores := testenv.Must(berth.Values[float32](out[p.Name]))
				isClose := slices.EqualFunc(scores, want.Scores, func(a, b float32) bool { return math.Abs(float64(a-b)) < 1e-5 })
				if !isClose || !slices.Equal(p.Labels, want.Classes) || !slices.Equal(out[p.Name].Shape(), []int{5, len(p.Labels)}) {
					t.Errorf("%s: scores %v for %q, want %v for %q", name, scores, p.Labels, want.Scores, want.Classes)
				}
			}
		}
	}
}

func labelsIn(output *berth.Tensor, p Port) (labels []string) {
	for _, n := range testenv.Must(berth.Values[int64](output)) {
		if p.Labels != nil {
			labels = append(labels, p.Labels[n])
		} else {
			labels = append(labels, strconv.FormatInt(n, 10))
		}
	}
	return labels
}
