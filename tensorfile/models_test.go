package tensorfile_test

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/tensorfile"
)

// A modelExpectation is an entry of what testdata/models.py writes.
type modelExpectation struct {
	expectation
	Arrays    []fact
	Metadata  map[string]any
	Quantized map[string]struct {
		Type  string
		Shape []int
	}
	DType, Stored berth.DType
}

func TestModelsThatPeersWrite(t *testing.T) {
	dir := t.TempDir()
	python(t, "testdata/models.py", dir)
	t.Setenv("HF_HUB_CACHE", dir+"/hub")
	var all map[string]modelExpectation
	check(json.Unmarshal(testenv.Must(os.ReadFile(dir+"/expected.json")), &all))
	for name, want := range all {
		path, isID := strings.CutPrefix(name, "id:")
		if !isID {
			path = filepath.Join(dir, name)
		}
		t.Run(name, func(t *testing.T) {
			if want.DType != 0 || want.Stored != 0 {
				checkTyped(t, path, want)
				return
			}
			checkFile(t, path, want.expectation)
			if want.Error == "" {
				checkArrays(t, path, want)
				checkGGUF(t, open(t, path), want)
			}
		})
	}
	t.Run("convert a subtree of shards", func(t *testing.T) {
		var want []fact
		for _, f := range all["step-200"].Tensors {
			if rest, ok := strings.CutPrefix(f.Name, "model."); ok {
				want = append(want, fact{rest, f.DType, f.Shape, f.SHA256})
			}
		}
		sameFacts(t, "convert", streamed(converted(t, dir+"/step-200", "--key", "model")), want)
	})
}

func converted(t *testing.T, path string, flags ...string) *tensorfile.File {
	out := t.TempDir() + "/out.safetensors"
	if text, err := exec.CommandContext(t.Context(), testenv.Berth(t), append([]string{"convert", path, out}, flags...)...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	return open(t, out)
}

func checkTyped(t *testing.T, path string, want modelExpectation) {
	if want.Stored != 0 {
		_, err := tensorfile.Open(path)
		wantError(t, err, errors.ErrUnsupported, "--stored-dtype")
	}
	f := testenv.Must(tensorfile.OpenWith(path, tensorfile.Options{DType: want.DType, StoredDType: want.Stored}))
	defer f.Close()
	cpu, gpu := handles(t)
	sameFacts(t, "Reader", streamed(f), want.Tensors)
	sameFacts(t, "Load on a GPU", factsOf(testenv.Must(f.Load(t.Context(), gpu))), want.Tensors)
	sameFacts(t, "Map", factsOf(testenv.Must(f.Map(t.Context(), cpu))), want.Tensors)
}

func checkArrays(t *testing.T, path string, want modelExpectation) {
	f := open(t, path)
	var names []string
	for _, e := range testenv.Must(f.Arrays()) {
		names = append(names, e.Name)
	}
	if len(names) != len(want.Arrays) {
		t.Fatalf("got the arrays %q, want %v", names, want.Arrays)
	}
	cpu, gpu := handles(t)
	if len(names) > 0 {
		sameFacts(t, "arrays on a GPU", factsOf(testenv.Must(f.Load(t.Context(), gpu, names...))), want.Arrays)
		sameFacts(t, "arrays mapped", factsOf(testenv.Must(f.Map(t.Context(), cpu, names...))), want.Arrays)
	}
	if slices.Contains(names, "mean") {
		var state struct{ Mean []float32 }
		if err := f.LoadInto(t.Context(), cpu, &state); err != nil || len(state.Mean) != 3 {
			t.Errorf("LoadInto gives %v, %v", state, err)
		}
	}
	both := slices.Concat(want.Tensors, want.Arrays)
	slices.SortFunc(both, func(a, b fact) int { return strings.Compare(a.Name, b.Name) })
	sameFacts(t, "convert", streamed(converted(t, path)), both)
}

func checkGGUF(t *testing.T, f *tensorfile.File, want modelExpectation) {
	for _, e := range f.Entries() {
		if q := want.Quantized[e.Name]; e.Quantized != q.Type || !slices.Equal(e.QuantizedShape, q.Shape) {
			t.Errorf("%s is %q%v, want %v", e.Name, e.Quantized, e.QuantizedShape, q)
		}
	}
	if want.Metadata == nil {
		return
	}
	got := map[string]any{}
	for key, text := range f.Metadata() {
		var value any = text
		if _, isText := want.Metadata[key].(string); !isText {
			check(json.Unmarshal([]byte(text), &value))
		}
		got[key] = value
	}
	if !reflect.DeepEqual(got, want.Metadata) {
		t.Errorf("got the metadata %v, want %v", got, want.Metadata)
	}
}
