package tensorfile_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/tensorfile"
)

// ways returns every way to get at the bytes of some tensors.
func ways(t *testing.T) map[string]func(f *tensorfile.File, names ...string) ([]fact, error) {
	cpu, gpu := handles(t)
	use := func(tensors map[string]*berth.Tensor, err error) ([]fact, error) {
		for _, x := range tensors {
			if _, writeErr := x.WriteTo(io.Discard); writeErr != nil {
				return nil, errors.Join(writeErr, berth.Free(tensors))
			}
		}
		return factsOf(tensors), err
	}
	return map[string]func(*tensorfile.File, ...string) ([]fact, error){
		"host": func(f *tensorfile.File, names ...string) ([]fact, error) {
			return use(f.Load(t.Context(), cpu, names...))
		},
		"GPU": func(f *tensorfile.File, names ...string) ([]fact, error) {
			return use(f.Load(t.Context(), gpu, names...))
		},
		"Map": func(f *tensorfile.File, names ...string) ([]fact, error) {
			return use(f.Map(t.Context(), cpu, names...))
		},
		"Reader": func(f *tensorfile.File, _ ...string) ([]fact, error) {
			for _, e := range f.Entries() {
				r, err := f.Reader(e.Name)
				if err == nil {
					_, err = io.ReadFull(r, make([]byte, e.Bytes)) // it never asks for the end of the stream
				}
				if err != nil {
					return nil, err
				}
			}
			return streamed(f), nil
		},
	}
}

// Wherever a bit flips in a file with checksums, the result is the same or an error.
func TestNoFlippedBitGoesUnnoticed(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	all := ways(t)
	for _, name := range []string{"state-dict.pt", "views.pt", "stored.npz", "deflated.npz"} {
		whole := testenv.Must(os.ReadFile(samples + "/" + name))
		want := streamed(open(t, samples+"/"+name))
		directory := bytes.Index(whole, []byte("PK\x01\x02")) // a zip archive has no checksum of its own names
		path := t.TempDir() + "/" + name
		noticed := 0
		for at := 0; at < directory; at += 1 + rng.IntN(directory/100) {
			data := slices.Clone(whole)
			data[at] ^= 1 << rng.IntN(8)
			check(os.WriteFile(path, data, 0o600))
			for way, read := range all {
				f, err := tensorfile.Open(path)
				if err != nil {
					break
				}
				if got, err := read(f); err == nil {
					sameFacts(t, way+" of "+name, got, want)
				} else if errors.Is(err, tensorfile.ErrChecksum) {
					noticed++
				}
				check(f.Close())
			}
		}
		if noticed == 0 && name != "deflated.npz" {
			t.Errorf("%s: no flip was in the data", name)
		}
	}
}

func noise(n int) berth.Array {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(data)
	return berth.Array{DType: berth.Uint8, Shape: []int{n}, Data: data}
}

func TestChecksumOfATensorReadInPieces(t *testing.T) {
	path := saved(t, "a.npz", map[string]berth.Array{"big": noise(7<<20 + 5), "small": noise(9)})
	file := testenv.Must(os.OpenFile(path, os.O_WRONLY, 0))
	testenv.Must(file.WriteAt([]byte("damage"), 3<<20))
	check(file.Close())
	for way, read := range ways(t) {
		if _, err := read(open(t, path)); !errors.Is(err, tensorfile.ErrChecksum) || !strings.Contains(err.Error(), `"big"`) {
			t.Errorf("%s: got %v", way, err)
		}
		if _, err := read(open(t, path), "small"); err != nil && way != "Reader" {
			t.Errorf("%s of the sound tensor: %v", way, err)
		}
	}
}

// old writes a file that was last changed a while ago, as on any file system's clock.
func old(t *testing.T, v any) string {
	path := saved(t, "a.safetensors", v)
	check(os.Chtimes(path, time.Time{}, time.Now().Add(-time.Minute)))
	return path
}

func TestFileOverwrittenAfterOpen(t *testing.T) {
	path := old(t, floats(1, 2, 3))
	f := open(t, path)
	check(os.WriteFile(path, testenv.Must(os.ReadFile(saved(t, "b.safetensors", floats(4, 5, 6)))), 0o600))
	for way, read := range ways(t) {
		if _, err := read(f); !errors.Is(err, tensorfile.ErrChanged) {
			t.Errorf("%s: got %v", way, err)
		}
	}
}

func TestFileReplacedAfterOpen(t *testing.T) {
	path := old(t, floats(1, 2, 3))
	f := open(t, path)
	want := streamed(f)
	check(tensorfile.Save(path, floats(4, 5, 6), nil))
	for way, read := range ways(t) {
		sameFacts(t, way, testenv.Must(read(f)), want)
	}
}

func TestMappedFileThatIsCut(t *testing.T) {
	cpu, gpu := handles(t)
	path := old(t, noise(1<<20))
	f := open(t, path)
	x := testenv.Must(f.Map(t.Context(), cpu))[""]
	defer func() { check(x.Free()) }()
	check(f.Close())
	onGPU := testenv.Must(gpu.Empty(berth.Uint8, 1<<20))
	defer func() { check(onGPU.Free()) }()

	var last byte
	cutMeanwhile := berth.Access(x, func(b []byte) error {
		check(os.Truncate(path, 10))
		last = b[len(b)-1]
		return nil
	})
	_, values := berth.Values[uint8](x)
	_, borrow := x.Borrow()
	_, write := x.WriteTo(io.Discard)
	for what, err := range map[string]error{
		"Access": cutMeanwhile, "Values": values, "Borrow": borrow, "WriteTo": write,
		"to a GPU": onGPU.CopyFrom(x), "from a GPU": x.CopyFrom(onGPU),
	} {
		if !errors.Is(err, tensorfile.ErrChanged) || !errors.Is(err, tensorfile.ErrTruncated) || last != 0 {
			t.Errorf("%s: got %v", what, err)
		}
	}
}

func TestNilContext(t *testing.T) {
	cpu, _ := handles(t)
	f := open(t, samples+"/tied.pt")
	var none context.Context
	_, load := f.Load(tensorfile.WithProgress(none, nil), cpu)
	_, mapping := f.Map(none, cpu)
	_, verify := f.Verify(none)
	for _, err := range []error{load, mapping, verify, f.LoadInto(none, cpu, map[string]*berth.Tensor{})} {
		wantError(t, err, nil, "nil")
	}
}

func TestLoadAsAnotherType(t *testing.T) {
	ramp := make([]float32, 3<<19+1)
	for i := range ramp {
		ramp[i] = float32(i%60000) / 3
	}
	steps := testenv.Must(berth.ArrayOf([]int64{1 << 40}))
	for _, name := range []string{"a.safetensors", "a.npz"} {
		path := saved(t, name, map[string]berth.Array{"ramp": floats(ramp...), "steps": steps})
		for _, d := range []berth.DType{berth.Float16, berth.Float64} {
			want := streamed(open(t, saved(t, "want.safetensors", map[string]berth.Array{"ramp": testenv.Must(floats(ramp...).Convert(d)), "steps": steps})))
			f := testenv.Must(tensorfile.OpenWith(path, tensorfile.Options{DType: d}))
			for way, read := range ways(t) {
				sameFacts(t, way, testenv.Must(read(f)), want)
			}
			if f.Size() != berth.Size(len(ramp))*d.ItemSize()+8 {
				t.Errorf("the size is %d", f.Size())
			}
			check(f.Close())
		}
	}
	_, err := tensorfile.OpenWith(samples+"/tied.pt", tensorfile.Options{DType: berth.Int8})
	wantError(t, err, nil, "floating type")
}

func TestOverflowWhileLoading(t *testing.T) {
	path := saved(t, "a.safetensors", map[string]berth.Array{"a": floats(1, 70000), "fine": floats(2), "z": floats(-1e9)})
	cpu, _ := handles(t)
	for overflow, want := range map[tensorfile.Overflow]float64{
		tensorfile.RefuseOverflow: 0, tensorfile.SaturateOverflow: 65504, tensorfile.AllowOverflow: math.Inf(1),
	} {
		f := testenv.Must(tensorfile.OpenWith(path, tensorfile.Options{DType: berth.Float16, Overflow: overflow}))
		tensors, err := f.Load(t.Context(), cpu)
		if overflow == tensorfile.RefuseOverflow {
			wantError(t, err, tensorfile.ErrOverflow, `2 tensors overflow: "a", "z"`)
		} else if got := testenv.Must(berth.Elements[float64](testenv.Must(testenv.Must(tensors["a"].ToArray()).Convert(berth.Float64)))); !slices.Equal(got, []float64{1, want}) {
			t.Errorf("way %d gives %v", overflow, got)
		}
		check(errors.Join(berth.Free(tensors), f.Close()))
	}
}
