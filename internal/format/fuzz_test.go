package format

import (
	"archive/zip"
	"encoding/json"
	"io"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/format/dcp"
	"github.com/berth/berth/internal/format/safetensors"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/internal/text/textfile"
)

// readAll checks that whatever opens can be read without a panic, and to its size.
func readAll(t *testing.T, data string) {
	_ = CheckComplete(strings.NewReader(data), int64(len(data)))
	if f, err := parseString(data); err == nil {
		readTensors(t, f)
	}
}

func readTensors(t *testing.T, f *File) {
	tensors := f.Tensors[:min(len(f.Tensors), 50)]
	if arrays, err := f.Arrays(); err == nil {
		tensors = slices.Concat(tensors, arrays.Tensors[:min(len(arrays.Tensors), 50)])
	}
	for _, x := range tensors {
		if x.Bytes() > 1<<20 {
			continue
		}
		if n, err := io.Copy(io.Discard, x.Reader(t.Context())); n != x.Bytes() && err == nil {
			t.Fatalf("%q gave %d of %d bytes", x.Name, n, x.Bytes())
		}
	}
	f.Groups()
	_, _ = f.Verify(t.Context())
}

func fuzzFiles(f *testing.F, names ...string) {
	for _, name := range names {
		f.Add(sample(name))
	}
	f.Fuzz(readAll)
}

func FuzzNpy(f *testing.F) {
	fuzzFiles(f, "v1-float32.npy", "v2-fortran-float16.npy", "v3-big-endian-int32.npy", "object.npy")
}

func FuzzZip(f *testing.F) { fuzzFiles(f, "stored.npz", "deflated.npz", "tied.pt") }

func FuzzLegacy(f *testing.F) { fuzzFiles(f, "legacy.pth") }

func FuzzSafetensors(f *testing.F) {
	f.Add(`{"__metadata__":{"a":"b"},"w":{"dtype":"F4","shape":[2,2],"data_offsets":[0,2]}}`, "12")
	f.Add(`{"a":{"dtype":"I16","shape":[],"data_offsets":[0,2]},"b":{"dtype":"F32","shape":[0],"data_offsets":[2,2]}}`, "12")
	f.Fuzz(func(t *testing.T, header, data string) { readAll(t, safetensorsFile(header, data)) })
}

// FuzzCheckpoint changes the pickle alone, so that the archive stays sound.
func FuzzCheckpoint(f *testing.F) {
	f.Add(doubling(pickledTensor("K\x02K\x02", "K\x01K\x02"), 2))
	for _, name := range []string{"views.pt", "extras.pt", "protocol5-dtypes.pt"} {
		data := sample(name)
		z := testenv.Must(zip.NewReader(strings.NewReader(data), int64(len(data))))
		f.Add(string(testenv.Must(io.ReadAll(testenv.Must(z.File[0].Open())))))
	}
	f.Fuzz(func(t *testing.T, pickle string) {
		parts := []string{"a/data.pkl", pickle}
		for _, key := range "0123456789" {
			parts = append(parts, "a/data/"+string(key), strings.Repeat("x", 128))
		}
		readAll(t, zipped(zip.Store, parts...))
	})
}

func FuzzIndex(f *testing.F) {
	f.Add(`{"metadata": {"total_size": 1}, "weight_map": {"a": "b"}}`)
	f.Fuzz(func(t *testing.T, data string) {
		err := safetensors.ReadIndex(strings.NewReader(data), int64(len(data)), func(_, _ string) error { return nil })
		if err == nil && !json.Valid(testenv.Must(io.ReadAll(textfile.NewReader(strings.NewReader(data))))) {
			t.Fatal("malformed JSON was accepted")
		}
	})
}

// TestDamagedSamples is a quick, seeded stand-in for the fuzzers.
func TestDamagedSamples(t *testing.T) {
	rounds := 300
	if testenv.Long() {
		rounds = 20_000
	}
	rng := rand.New(rand.NewPCG(1, 2))
	for _, name := range []string{"views.pt", "extras.pt", "legacy.pth", "deflated.npz", "v2-fortran-float16.npy", "mixed.safetensors", "../models/v3.gguf"} {
		whole := sample(name)
		for range rounds {
			data := []byte(whole)
			for range 1 + rng.IntN(3) {
				i := rng.IntN(len(data))
				data[i] = []byte{data[i] + 1, data[i] - 1, data[rng.IntN(len(data))], 0, 0xff}[rng.IntN(5)]
			}
			readAll(t, string(data))
		}
	}
}

func FuzzGGUF(f *testing.F) { fuzzFiles(f, "../models/v3.gguf") }

func FuzzPipelineIndex(f *testing.F) {
	f.Add(`{"_class_name": "P", "unet": ["diffusers", "UNet"], "checker": [null, null]}`)
	f.Fuzz(func(t *testing.T, data string) {
		classes, _ := parsePipelineIndex(strings.NewReader(data))
		for name := range classes {
			if !filepath.IsLocal(name) {
				t.Fatalf("%q was accepted", name)
			}
		}
	})
}

// FuzzDistributed changes the metadata alone.
func FuzzDistributed(f *testing.F) {
	f.Add(sample("../models/step-200/.metadata"))
	shards := strings.NewReader(sample("../models/step-200/__0_0.distcp"))
	f.Fuzz(func(t *testing.T, data string) {
		metadata, err := dcp.ReadMetadata(strings.NewReader(data), int64(len(data)))
		if err != nil {
			return
		}
		checkpoint := &dcp.Checkpoint{Metadata: metadata, Files: map[string]io.ReaderAt{}}
		for name := range metadata.Lengths() {
			checkpoint.Files[name] = shards
		}
		if contents, err := checkpoint.Contents(); err == nil {
			readTensors(t, &File{Contents: *contents, distributed: checkpoint})
		}
	})
}
