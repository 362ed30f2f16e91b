package tensorfile_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/tensorfile"
)

func wantError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) || !strings.HasPrefix(err.Error(), "tensorfile: ") {
		t.Errorf("got %v, want %v with %q", err, kind, text)
	}
}

func floats(values ...float32) berth.Array { return testenv.Must(berth.ArrayOf(values)) }

// saved writes v to a new file with that name.
func saved(t *testing.T, name string, v any) string {
	path := t.TempDir() + "/" + name
	check(tensorfile.Save(path, v, nil))
	return path
}

func TestTiedWeightsLoadOnce(t *testing.T) {
	f := open(t, samples+"/tied.pt")
	cpu, gpu := handles(t)
	for _, h := range []*berth.Handle{cpu, gpu} {
		var done berth.Size
		ctx := tensorfile.WithProgress(t.Context(), func(n berth.Size) { done += n })
		tensors := testenv.Must(f.Load(ctx, h, "head.weight", "embed.weight", "head.weight"))
		if size := berth.SizeOf(tensors); done != 96 || size != 96 || tensors["head.weight"].Name() != "head.weight" {
			t.Errorf("read %v into %v, want 96 B once", done, size)
		}
		facts := factsOf(tensors)
		if facts[0].SHA256 != facts[1].SHA256 {
			t.Error("freeing one name changed the other")
		}
	}
}

func TestLargeTensorsAreReadInPieces(t *testing.T) {
	values := make([]int32, 5<<20+3)
	for i := range values {
		values[i] = int32(i)
	}
	f := open(t, saved(t, "a.npy", testenv.Must(berth.ArrayOf(values))))
	want := streamed(f)
	cpu, gpu := handles(t)
	var wg sync.WaitGroup
	got := make([][]fact, 2)
	for i, h := range []*berth.Handle{cpu, gpu} {
		wg.Go(func() { got[i] = factsOf(testenv.Must(f.Load(t.Context(), h))) })
	}
	wg.Wait()
	sameFacts(t, "host", got[0], want)
	sameFacts(t, "GPU", got[1], want)
}

// The machine's own check fails each of these if a tensor is left behind.
func TestFailedLoadFreesEverything(t *testing.T) {
	big := berth.Array{DType: berth.Uint8, Shape: []int{5 << 20}, Data: make([]byte, 5<<20)}
	path := saved(t, "a.safetensors", []berth.Array{big, big, big})
	f := open(t, path)
	t.Run("no room", func(t *testing.T) {
		_, gpu := handles(t)
		check(gpu.SetLimit(12 * berth.MiB))
		_, err := f.Load(t.Context(), gpu)
		wantError(t, err, berth.ErrOutOfMemory, `tensor "`)
	})
	t.Run("driver", func(t *testing.T) {
		broken := errors.New("broken")
		for calls := range 24 {
			machine := berthtest.New(t, berth.GiB)
			gpu := testenv.Must(machine.Manager().Handle(berth.CUDA(0)))
			machine.FailAfter(berth.CUDA(0), calls, broken)
			tensors, err := f.Load(t.Context(), gpu)
			machine.FailAfter(berth.CUDA(0), 0, nil)
			if err != nil {
				wantError(t, err, nil, "broken")
			}
			check(berth.Free(tensors))
		}
	})
	t.Run("cancelled", func(t *testing.T) {
		cpu, gpu := handles(t)
		for _, h := range []*berth.Handle{cpu, gpu} {
			ctx, cancel := context.WithCancel(t.Context())
			_, err := f.Load(tensorfile.WithProgress(ctx, func(berth.Size) { cancel() }), h)
			wantError(t, err, context.Canceled, "")
		}
	})
	t.Run("shrunk", func(t *testing.T) {
		cpu, gpu := handles(t)
		check(os.Truncate(path, 12<<20))
		for _, h := range []*berth.Handle{cpu, gpu} {
			_, err := f.Load(t.Context(), h)
			wantError(t, err, tensorfile.ErrTruncated, "shrunk")
		}
		for _, size := range []int64{12 << 20, 0} {
			check(os.Truncate(path, size))
			_, err := f.Map(t.Context(), cpu)
			wantError(t, err, tensorfile.ErrTruncated, "shrunk")
		}
	})
}

func TestMisuse(t *testing.T) {
	cpu, gpu := handles(t)
	f := open(t, samples+"/training.pt")
	_, err := f.Load(t.Context(), cpu, "model.0.bias", "0.weight")
	wantError(t, err, fs.ErrNotExist, `nearest name is "model.0.weight"`)
	_, err = f.Load(t.Context(), nil)
	wantError(t, err, nil, "no allocator")
	_, err = f.Map(t.Context(), gpu)
	wantError(t, err, berth.ErrNotHost, "use Load")
	r := testenv.Must(f.Reader("model.0.bias"))
	check(f.Close())
	_, err = io.ReadAll(r)
	wantError(t, err, fs.ErrClosed, "model.0.bias")
	_, err = f.Load(t.Context(), cpu)
	wantError(t, err, fs.ErrClosed, "")
	wantError(t, f.Close(), fs.ErrClosed, "")
	f, err = tensorfile.Open(samples + "/none")
	wantError(t, err, fs.ErrNotExist, "none")
	for _, f := range []*tensorfile.File{f, {}} {
		_, err = f.Map(t.Context(), gpu)
		wantError(t, err, fs.ErrInvalid, "not made by Open")
		wantError(t, f.Close(), fs.ErrInvalid, "not made by Open")
	}
	wantError(t, tensorfile.Save(t.TempDir()+"/a.safetensors", floats(1), map[string]string{"a": "\xff"}), nil, "not valid UTF-8")
}

func TestUnsupportedIsNeverDroppedSilently(t *testing.T) {
	header := `{"odd":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]},"w":{"dtype":"U8","shape":[],"data_offsets":[3,4]}}`
	path := t.TempDir() + "/a.safetensors"
	check(os.WriteFile(path, append([]byte{byte(len(header)), 7: 0}, header+"1234"...), 0o600))
	f := open(t, path)
	cpu, _ := handles(t)
	_, err := f.Load(t.Context(), cpu)
	wantError(t, err, errors.ErrUnsupported, `"odd" is a tensor of type "F6_E2M3"`)
	wantError(t, f.LoadInto(t.Context(), cpu, map[string]*berth.Tensor{}), errors.ErrUnsupported, `"odd"`)
	var only struct{ W *berth.Tensor }
	check(f.LoadInto(t.Context(), cpu, &only))
	check(only.W.Free())
}

func TestReaderTakesAnyReadSize(t *testing.T) {
	for _, name := range []string{"v3-big-endian-int32.npy", "views.pt", "deflated.npz"} {
		f := open(t, samples+"/"+name)
		for _, e := range f.Entries() {
			if err := iotest.TestReader(testenv.Must(f.Reader(e.Name)), testenv.Must(io.ReadAll(testenv.Must(f.Reader(e.Name))))); err != nil {
				t.Errorf("%s, %q: %v", name, e.Name, err)
			}
		}
	}
}

func TestVerifyFindsAChangedByte(t *testing.T) {
	for _, name := range []string{"state-dict.pt", "stored.npz"} {
		f := open(t, samples+"/"+name)
		first := f.Entries()[0].Name
		data := testenv.Must(os.ReadFile(samples + "/" + name))
		data[bytes.Index(data, testenv.Must(io.ReadAll(testenv.Must(f.Reader(first)))))] ^= 1
		path := t.TempDir() + "/" + name
		check(os.WriteFile(path, data, 0o600))
		_, err := open(t, path).Verify(t.Context())
		wantError(t, err, tensorfile.ErrChecksum, `"`+first+`"`)
	}
	if n := testenv.Must(open(t, samples+"/no-checksums.pt").Verify(t.Context())); n != 0 {
		t.Errorf("verified %d checksums in a file without any", n)
	}
}

func TestMapIsCopyOnWrite(t *testing.T) {
	cpu, _ := handles(t)
	for _, name := range []string{"a.safetensors", "a.npz"} {
		path := saved(t, name, map[string]berth.Array{"a": testenv.Must(berth.ArrayOf([]uint8{1})), "w": floats(1, 2, 3)})
		f := open(t, path)
		mine, other := testenv.Must(f.Map(t.Context(), cpu)), testenv.Must(f.Map(t.Context(), cpu))
		if live := cpu.Stats().Live; live != 0 {
			t.Errorf("%s: mapping copied %v", name, live)
		}
		var kept []float32
		check(berth.Access(mine["w"], func(w []float32) error { w[0], kept = 9, w; return nil }))
		sameFacts(t, "the file", streamed(f), factsOf(other))

		// Closing the file, replacing it and freeing a neighbour change nothing.
		check(errors.Join(f.Close(), tensorfile.Save(path, floats(7), nil), mine["a"].Free()))
		if got := testenv.Must(berth.Values[float32](mine["w"])); !slices.Equal(got, []float32{9, 2, 3}) {
			t.Errorf("%s: the mapped tensor holds %v", name, got)
		}
		check(mine["w"].Free())
		kept[1] = kept[2] // wrong numbers, but no fault
	}
}

type linear struct {
	Weight *berth.Tensor
	Bias   *berth.Tensor `berth:",optional"`
}

type network struct {
	Embed     *berth.Tensor `berth:"wte.weight"`
	Layers    []linear
	LayerNorm *linear
	Head      *berth.Tensor
	Label     string
}

func TestSaveAndLoadIntoAStruct(t *testing.T) {
	cpu, gpu := handles(t)
	s := berth.NewScope(gpu)
	defer func() { check(s.Close()) }()
	x := func(v float32) *berth.Tensor { return testenv.Must(berth.FromSlice(s, []float32{v, -v})) }
	embed := x(1)
	net := network{Embed: embed, Head: embed, Layers: []linear{{x(2), x(3)}, {Weight: x(4)}}, LayerNorm: &linear{Weight: x(5)}}
	for _, name := range []string{"a.safetensors", "a.NPZ"} {
		f := open(t, saved(t, name, net))
		var got network
		check(f.LoadInto(t.Context(), cpu, &got))
		sameFacts(t, name, factsOf(maps.Collect(berth.Tensors(got))), streamed(f))

		var more struct{ Head, Tail *berth.Tensor }
		wantError(t, f.LoadInto(t.Context(), cpu, &more), fs.ErrNotExist, `no tensor for "Tail"`)
		wantError(t, f.LoadInto(t.Context(), cpu, &struct{ Tail []linear }{}), fs.ErrNotExist, "has a place")
		wantError(t, f.LoadInto(t.Context(), cpu, got), nil, "pointer")
		if more.Head != nil {
			t.Error("a failed LoadInto changed its destination")
		}
	}
}

func TestBFloat16IsWidenedExactly(t *testing.T) {
	want := []float32{1, float32(math.Copysign(0, -1)), 0x1p100, float32(math.NaN())}
	cpu, _ := handles(t)
	var x *berth.Tensor
	check(open(t, saved(t, "a.npy", testenv.Must(floats(want...).Convert(berth.BFloat16)))).LoadInto(t.Context(), cpu, &x))
	for i, v := range testenv.Must(berth.Values[float32](x)) {
		if math.Float32bits(v) != math.Float32bits(want[i]) && (i != 3 || !math.IsNaN(float64(v))) {
			t.Errorf("element %d is %v, want %v", i, v, want[i])
		}
	}
	check(x.Free())
}

func TestFailedSaveLeavesTheOldFile(t *testing.T) {
	cpu, _ := handles(t)
	freed := testenv.Must(berth.Zeros(cpu, berth.Float32, 2))
	check(freed.Free())
	one := floats(1)
	for _, c := range []struct {
		name string
		v    any
		kind error
		text string
	}{
		{"a.safetensors", []any{one, freed}, berth.ErrFreed, `"1"`},
		{"a.safetensors", []float32{1}, berth.ErrNoTensors, "ArrayOf"},
		{"a.safetensors", map[string]any{"__metadata__": one}, nil, "reserves"},
		{"a.safetensors", testenv.Must(berth.ArrayOf([]complex128{1})), nil, "write .npz"},
		{"a.safetensors", map[string]any{"\xff": one}, nil, "UTF-8"},
		{"a.npz", map[string]any{"a.b": one, "a": map[string]any{"b": one}}, nil, `two tensors are named "a.b"`},
		{"a.npz", berth.Array{DType: berth.Float32, Shape: []int{2}, Data: one.Data}, nil, "need 8"},
		{"a.npz", berth.Array{DType: berth.BFloat16, Shape: []int{1}, Data: one.Data[:3]}, nil, "has 3 bytes"},
		{"a.npy", []any{one, one}, nil, "one tensor, not 2"},
		{"a.pt", one, nil, "must end in"},
	} {
		dir := t.TempDir()
		path := dir + "/" + c.name
		check(os.WriteFile(path, []byte("old"), 0o600))
		wantError(t, tensorfile.Save(path, c.v, nil), c.kind, c.text)
		if string(testenv.Must(os.ReadFile(path))) != "old" || len(testenv.Must(os.ReadDir(dir))) != 1 {
			t.Errorf("%s: the folder has changed", c.text)
		}
	}
}
