package tensorfile_test

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/tensorfile"
)

const samples = "testdata/samples"

// A fact is what a format's own library says of a tensor.
type fact struct {
	Name, DType string
	Shape       []int
	SHA256      string
}

type expectation struct {
	Tensors     []fact
	Error       string
	Unsupported []string
	Tied        map[string]string
}

// check stops a test at a failure of its own set-up.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func expectations(data []byte) (all map[string]expectation) {
	check(json.Unmarshal(data, &all))
	return all
}

func open(t *testing.T, path string) *tensorfile.File {
	t.Helper()
	f, err := tensorfile.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = f.Close() })
	return f
}

// handles returns the host and a virtual GPU. The test fails if it leaks a tensor.
func handles(t *testing.T) (cpu, gpu *berth.Handle) {
	m := berthtest.New(t, berth.GiB).Manager()
	return testenv.Must(m.Handle(berth.CPU())), testenv.Must(m.Handle(berth.CUDA(0)))
}

// factsOf describes tensors, and frees them.
func factsOf(tensors map[string]*berth.Tensor) []fact {
	facts := []fact{}
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		x, h := tensors[name], sha256.New()
		testenv.Must(x.WriteTo(h))
		facts = append(facts, fact{name, x.DType().String(), append([]int{}, x.Shape()...), fmt.Sprintf("%x", h.Sum(nil))})
		check(x.Free())
	}
	return facts
}

func streamed(f *tensorfile.File) []fact {
	facts := []fact{}
	for _, e := range f.Entries() {
		h := sha256.New()
		testenv.Must(io.Copy(h, testenv.Must(f.Reader(e.Name))))
		facts = append(facts, fact{e.Name, e.DType.String(), append([]int{}, e.Shape...), fmt.Sprintf("%x", h.Sum(nil))})
	}
	return facts
}

func sameFacts(t *testing.T, how string, got, want []fact) {
	t.Helper()
	for i := range max(len(got), len(want)) {
		if i >= len(got) || i >= len(want) || !reflect.DeepEqual(got[i], want[i]) {
			t.Fatalf("%s: tensor %d is %v, want %v", how, i, got[i:min(i+1, len(got))], want[i:min(i+1, len(want))])
		}
	}
}

// checkFile reads a file in every way there is.
func checkFile(t *testing.T, path string, want expectation) {
	if want.Error != "" {
		if _, err := tensorfile.Open(path); err == nil || !strings.Contains(err.Error(), want.Error) || !strings.Contains(err.Error(), path) {
			t.Fatalf("got %v, want an error with the path and %q", err, want.Error)
		}
		return
	}
	f := open(t, path)
	sameFacts(t, "Reader", streamed(f), want.Tensors)
	var names, unsupported []string
	tied := map[string]string{}
	for _, e := range f.Entries() {
		if names = append(names, e.Name); e.TiedTo != "" {
			tied[e.Name] = e.TiedTo
		}
	}
	for _, u := range f.Unsupported() {
		unsupported = append(unsupported, u.Name)
	}
	if !slices.Equal(unsupported, want.Unsupported) || want.Tied != nil && !maps.Equal(tied, want.Tied) {
		t.Errorf("unsupported %q and tied %q, want %q and %q", unsupported, tied, want.Unsupported, want.Tied)
	}
	if _, err := f.Verify(t.Context()); err != nil {
		t.Error(err)
	}
	cpu, gpu := handles(t)
	sameFacts(t, "Load on the host", factsOf(testenv.Must(f.Load(t.Context(), cpu, names...))), want.Tensors)
	sameFacts(t, "Load on a GPU", factsOf(testenv.Must(f.Load(t.Context(), gpu, names...))), want.Tensors)
	sameFacts(t, "Map", factsOf(testenv.Must(f.Map(t.Context(), cpu, names...))), want.Tensors)
}

func TestSamples(t *testing.T) {
	for name, want := range expectations(testenv.Must(os.ReadFile(samples + "/expected.json"))) {
		for _, cause := range []string{"truncated: ", "Git LFS pointer", "HTML", "pickled Python objects"} {
			if strings.Contains(want.Error, cause) {
				want.Error = cause
			}
		}
		t.Run(name, func(t *testing.T) { checkFile(t, filepath.Join(samples, name), want) })
	}
}

func python(t *testing.T, args ...string) []byte {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), testenv.Python(t), args...)
	var messages strings.Builder
	cmd.Stderr = &messages
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, &messages)
	}
	return out
}

func TestVariantsThatPeersWrite(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	python(t, "testdata/variants.py", dir)
	for name, want := range expectations(testenv.Must(os.ReadFile(dir + "/expected.json"))) {
		t.Run(name, func(t *testing.T) { checkFile(t, filepath.Join(dir, name), want) })
	}
	if _, err := os.Stat(dir + "/executed"); err == nil {
		t.Error("a call in a pickle was made")
	}
}

func TestCheckpointOver4GiB(t *testing.T) {
	if !testenv.Long() {
		t.Skip("set BERTH_TEST_LONG=1; strides-zip64.pt among the variants has the same records")
	}
	path := t.TempDir() + "/a.pt"
	for _, zip := range []string{"True", "False"} {
		python(t, "-c", `import sys, torch
big = torch.empty(2**32 + 2**20, dtype=torch.uint8)
big[-2:] = 7
torch.save({"big": big, "end": big[-2:], "later": torch.full([2], 7, dtype=torch.uint8)}, sys.argv[1], _use_new_zipfile_serialization=`+zip+")", path)
		f := open(t, path)
		testenv.Must(f.Verify(t.Context()))
		for _, name := range []string{"end", "later"} {
			if got := testenv.Must(io.ReadAll(testenv.Must(f.Reader(name)))); string(got) != "\a\a" || f.Entries()[0].Bytes != 4*berth.GiB+berth.MiB {
				t.Errorf("%s is %v among %v", name, got, f.Entries())
			}
		}
	}
}

// everyValue returns arrays of every type that safetensors and NumPy share a form
// of, with every bit pattern of the narrow floats that is not a NaN.
func everyValue() map[string]berth.Array {
	arrays := map[string]berth.Array{
		"scalar":   {DType: berth.Int64, Data: make([]byte, 8)},
		"empty":    {DType: berth.Float32, Shape: []int{0, 3}, Data: []byte{}},
		"größe/重み": testenv.Must(berth.ArrayOf([]bool{true, false, true})),
	}
	for _, d := range []berth.DType{
		berth.Uint8, berth.Uint16, berth.Uint32, berth.Uint64, berth.Int8, berth.Int16, berth.Int32, berth.Int64,
		berth.Float16, berth.BFloat16, berth.Float32, berth.Float64, berth.Complex64,
		berth.Float8E4M3FN, berth.Float8E4M3FNUZ, berth.Float8E5M2, berth.Float8E5M2FNUZ,
	} {
		size := int(d.ItemSize())
		a := berth.Array{DType: d, Shape: []int{2, 1 << (min(size, 2)*8 - 1)}}
		for i := range 2 * a.Shape[1] {
			for j := range size {
				a.Data = append(a.Data, byte(i>>(j%2*8)))
			}
		}
		if strings.Contains(d.String(), "float") {
			for i, v := range testenv.Must(berth.Elements[float32](testenv.Must(a.Convert(berth.Float32)))) {
				if math.IsNaN(float64(v)) {
					clear(a.Data[i*size : (i+1)*size])
				}
			}
		}
		arrays[d.String()] = a
	}
	return arrays
}

func TestPeersReadWhatIsWritten(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	_, gpu := handles(t)
	tensors := testenv.Must(berth.FromArrays[map[string]*berth.Tensor](gpu, everyValue()))
	paths := []string{dir + "/a.safetensors", dir + "/a.npz"}
	for _, path := range paths {
		check(tensorfile.Save(path, tensors, map[string]string{"note": "naïve <b>"}))
	}
	for _, name := range []string{"scalar", "empty", "bfloat16", "complex64"} {
		paths = append(paths, dir+"/"+name+".npy")
		check(tensorfile.Save(paths[len(paths)-1], tensors[name], nil))
	}
	sameFacts(t, "safetensors", streamed(open(t, paths[0])), factsOf(tensors))

	converted := map[string]string{} // what PyTorch is asked for, and what berth made
	for _, to := range []string{"bfloat16", "float16", "float32"} {
		converted[paths[0]+":"+to] = dir + "/" + to + ".safetensors"
		testenv.Must(exec.CommandContext(t.Context(), testenv.Berth(t), "convert", paths[0], converted[paths[0]+":"+to], "--dtype", to, "--overflow=allow").Output())
	}
	args := slices.Concat([]string{"testdata/readback.py"}, paths, slices.Collect(maps.Keys(converted)))
	read := expectations(python(t, args...))
	for _, path := range args[1:] {
		sameFacts(t, path, streamed(open(t, cmp.Or(converted[path], path))), read[path].Tensors)
	}

	// In NumPy's formats a type is kept, or else widened as PyTorch widens it.
	want := slices.Clone(read[paths[0]].Tensors)
	for i, f := range want {
		if f.DType == "bfloat16" || strings.HasPrefix(f.DType, "float8") {
			want[i] = read[paths[0]+":float32"].Tensors[i]
		}
	}
	sameFacts(t, "npz", read[paths[1]].Tensors, want)
}
