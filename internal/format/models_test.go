package format

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/testenv"
)

func put(path, content string) {
	check(errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)))
}

func utf16File(text string) string {
	var b []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		b = binary.LittleEndian.AppendUint16(b, unit)
	}
	return string(b)
}

// ggufFile takes uint64, uint32 and string values.
func ggufFile(values ...any) string {
	b := []byte("GGUF\x03\x00\x00\x00")
	for _, v := range values {
		if s, ok := v.(string); ok {
			b = append(binary.LittleEndian.AppendUint64(b, uint64(len(s))), s...)
		} else {
			b = testenv.Must(binary.Append(b, binary.LittleEndian, v))
		}
	}
	return string(b) + strings.Repeat("\x00", 256)
}

func TestGGUFRefusals(t *testing.T) {
	type w = uint32
	type q = uint64
	for _, c := range []struct{ data, want string }{
		{"GGUF\x01\x00\x00\x00" + strings.Repeat("\x00", 16), "version 1"},
		{"GGUF\x04\x00\x00\x00" + strings.Repeat("\x00", 16), "version 4"},
		{"tjgg\x03\x00\x00\x00\x00\x00", "GGML"},
		{ggufFile(q(1<<62), q(0)), "limits"},
		{ggufFile(q(0), q(1), q(1<<63)), "truncated"},
		{ggufFile(q(0), q(1), "k", w(9), w(0), q(1<<63)), "truncated"},
		{ggufFile(q(0), q(1), "k", w(13)), "unknown type 13"},
		{ggufFile(slices.Concat([]any{q(0), q(1), "k", w(9)}, slices.Repeat([]any{w(9), q(1)}, 20))...), "nested"},
		{ggufFile(q(0), q(1), "general.alignment", w(4), w(0)), "alignment"},
		{ggufFile(q(1), q(0), "t", w(65)), "65 dimensions"},
		{ggufFile(q(1), q(0), "t", w(2), q(1<<40), q(1<<40), w(0), q(0)), "overflows"},
		{ggufFile(q(1), q(0), "t", w(1), q(33), w(2), q(0)), "blocks of 32"},
		{ggufFile(q(1), q(0), "t", w(1), q(1), w(0), q(1<<63)), "truncated"},
		{ggufFile(q(2), q(0), "a", w(1), q(9), w(0), q(0), "b", w(1), q(1), w(0), q(32)), "overlaps"},
		{"\x08\x08\x12\x07pytorch\x1a\x052.1.0", "an ONNX model"},
		{"\x08\x0a\x3a\xb4\x01\x0a\x10\x0a\x01x", "an ONNX model"},
	} {
		_, err := parseString(c.data)
		wantError(t, c.want, err, c.want)
	}
	f, err := parseString(ggufFile(q(1), q(0), "t", w(1), q(32), w(999), q(0)))
	if err != nil || len(f.Unsupported) != 1 {
		t.Errorf("an unknown type gives %v", err)
	}
	whole := sample("../models/v3.gguf")
	for n := 2; n < len(whole)-32; n += 7 { // the last tensor is padded
		if _, err := parseString(whole[:n]); !errors.Is(err, ErrTruncated) {
			t.Fatalf("%d of %d bytes give %v", n, len(whole), err)
		}
	}
}

func TestSplitGGUF(t *testing.T) {
	part := func(index, tensors uint32, name string) string {
		return ggufFile(uint64(1), uint64(3), "split.no", uint32(4), index, "split.count", uint32(4), uint32(2),
			"split.tensors.count", uint32(4), tensors, name, uint32(0), uint32(0), uint64(0))
	}
	for second, want := range map[string]string{
		"": "missing 1 of 2", part(0, 2, "b"): "says that it is part 1 of 2", part(1, 3, "b"): "promise 3",
	} {
		dir := t.TempDir()
		put(dir+"/m-00001-of-00002.gguf", part(0, 2, "a"))
		if second != "" {
			put(dir+"/m-00002-of-00002.gguf", second)
		}
		_, err := Open(dir + "/m-00001-of-00002.gguf")
		wantError(t, want, err, want)
	}
	renamed := t.TempDir() + "/m.gguf"
	put(renamed, part(0, 2, "a"))
	_, err := Open(renamed)
	wantError(t, "a renamed part", err, "ends in -00001-of-00002.gguf")
}

func TestDamagedDistributedCheckpoint(t *testing.T) {
	const shard = "/__1_0.distcp"
	whole := sample("../models/step-200" + shard)
	f := testenv.Must(Open(samples + "../models/step-200"))
	rows := testenv.Must(testenv.Must(f.Find("model.rows")).Extents())[1]
	flipped := []byte(whole)
	flipped[rows.Record.Offset]++
	check(f.Close())
	for what, c := range map[string]struct {
		name, content string
		kind          error
		want          string
	}{
		"no metadata":   {"/.metadata", "", fs.ErrNotExist, "without its .metadata"},
		"cut metadata":  {"/.metadata", sample("../models/step-200/.metadata")[:900], ErrTruncated, ".metadata"},
		"other pickle":  {"/.metadata", "\x80\x04}.", nil, "not the metadata"},
		"no shard":      {shard, "", fs.ErrNotExist, shard[1:]},
		"cut shard":     {shard, whole[:len(whole)-1], ErrTruncated, shard[1:]},
		"zeroed shard":  {shard, strings.Repeat("\x00", len(whole)), ErrTruncated, shard[1:]},
		"a flipped bit": {shard, string(flipped), stored.ErrChecksum, `"model.rows"`},
	} {
		dir := t.TempDir()
		check(errors.Join(os.CopyFS(dir, os.DirFS(samples+"../models/step-200")), os.Remove(dir+c.name)))
		if c.content != "" {
			put(dir+c.name, c.content)
		}
		f, err := Open(dir)
		if err == nil {
			if _, verifyErr := f.Verify(t.Context()); !errors.Is(verifyErr, c.kind) {
				t.Errorf("%s: Verify gives %v", what, verifyErr)
			}
			_, err = f.Convert(t.Context(), t.TempDir()+"/a.npz", Conversion{})
			check(f.Close())
		}
		wantError(t, what, err, c.want)
		if c.kind != nil && !errors.Is(err, c.kind) {
			t.Errorf("%s: %v is of the wrong kind", what, err)
		}
	}
}

func TestWhereTheHubCacheIs(t *testing.T) {
	weights := sample("mixed.safetensors")
	home := t.TempDir()
	t.Setenv("HOME", home)
	t.Setenv("PLACE", home+"/place")
	settings := [][3]string{ // each overrides those before it
		{"XDG_CACHE_HOME", "", "/.cache/huggingface/hub"},
		{"XDG_CACHE_HOME", home + "/xdg", "/xdg/huggingface/hub"},
		{"HF_HOME", "~/hf", "/hf/hub"},
		{"HUGGINGFACE_HUB_CACHE", "$PLACE", "/place"},
		{"HF_HUB_CACHE", home + "/new", "/new"},
	}
	for _, s := range settings {
		t.Setenv(s[0], "")
	}
	for _, s := range settings {
		t.Setenv(s[0], s[1])
		repo := home + s[2] + "/models--org--name"
		_, err := Open("org/name")
		if wantError(t, s[0], err, repo); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%v is of the wrong kind", err)
		}
		put(repo+"/snapshots/0123456789/model.safetensors", weights)
		put(repo+"/snapshots/abcdefabcd/config.json", "{}")
		put(repo+"/refs/main", "\ufeff0123456789\r\n")
		for _, name := range []string{"org/name", "org/name@0123456", repo, repo + "/"} {
			check(testenv.Must(Open(name)).Close())
		}
	}
	for name, want := range map[string]string{
		"org/name@v2":         "`hf download org/name --revision v2`, or name one that it has, such as org/name@0123456789",
		"org/name@abcdefabcd": "fetch what is missing with `hf download org/name --revision abcdefabcd`",
	} {
		_, err := Open(name)
		wantError(t, name, err, want)
	}
	for _, name := range []string{"runs/model.safetensors", "pickle/model", "org/name@../../x"} {
		if _, err := Open(name); !errors.Is(err, fs.ErrNotExist) || strings.Contains(err.Error(), "download") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestPipelineFolders(t *testing.T) {
	const index = `{"_class_name": "P", "flag": true, "unet": ["diffusers", "UNet"], "text": ["transformers", "Text"],
		"checker": [null, null], "scheduler": ["diffusers", "DDIMScheduler"], "tokenizer": ["transformers", "CLIPTokenizer"]}`
	dir := t.TempDir()
	put(dir+"/whole.safetensors", sample("mixed.safetensors"))
	put(dir+"/model_index.json", index)
	check(testenv.Must(Open(dir)).Close()) // with no component, the one file

	put(dir+"/unet/diffusion_pytorch_model.bin", sample("tied.pt"))
	put(dir+"/tokenizer/vocab.json", "{}")
	for _, step := range []string{"no folder", "no weights"} {
		_, err := Open(dir)
		wantError(t, step, err, `lacks the weights of "text"`)
		put(dir+"/text/config.json", "{}")
	}
	put(dir+"/text/pytorch_model.bin", sample("bare-parameter.pt"))
	for _, content := range []string{index, "\ufeff" + index, utf16File(index)} {
		put(dir+"/model_index.json", content)
		f := testenv.Must(Open(dir))
		if got := names(f); !slices.Equal(got, []string{"text", "unet.embed.weight", "unet.head.weight"}) || len(f.Ties) != 1 {
			t.Errorf("got %q with %d ties", got, len(f.Ties))
		}
		check(f.Close())
	}
	for content, want := range map[string]string{index[:40]: "truncated", `{"../x": ["a", "B"]}`: "outside", "[]": "malformed"} {
		put(dir+"/model_index.json", content)
		_, err := Open(dir)
		wantError(t, content, err, want)
	}
}
