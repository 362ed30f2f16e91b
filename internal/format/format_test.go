package format

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/format/stored"
	"github.com/berth/berth/internal/memory/dtype"
	"github.com/berth/berth/internal/testenv"
)

const samples = "../../tensorfile/testdata/samples/"

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func sample(name string) string { return string(testenv.Must(os.ReadFile(samples + name))) }

func parseString(s string) (*File, error) { return parse(strings.NewReader(s), int64(len(s))) }

func wantError(t *testing.T, what string, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) || len(err.Error()) > 600 {
		t.Errorf("%s: got %.700v, want a short error with %q", what, err, text)
	}
}

func names(f *File) (out []string) {
	for _, t := range f.Tensors {
		out = append(out, t.Name)
	}
	return out
}

// zipped makes an archive of name, content, name, content...
func zipped(method uint16, parts ...string) string {
	var b bytes.Buffer
	z := zip.NewWriter(&b)
	for ; len(parts) > 0; parts = parts[2:] {
		testenv.Must(io.WriteString(testenv.Must(z.CreateHeader(&zip.FileHeader{Name: parts[0], Method: method})), parts[1]))
	}
	check(z.Close())
	return b.String()
}

// checkpoint makes a .pt file of a pickle and one storage of four floats.
func checkpoint(pickle string) string {
	return zipped(zip.Store, "a/data.pkl", pickle, "a/data/0", "0123456789abcdef")
}

const pickledStorage = "(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x04tQ"

// pickledTensor takes the opcodes of the dimensions and of the strides.
func pickledTensor(shape, strides string) string {
	return "ctorch._utils\n_rebuild_tensor_v2\n(" + pickledStorage + "K\x00(" + shape + "t(" + strides + "t\x89}tR"
}

func safetensorsFile(header, data string) string {
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header + data
}

func npyFile(header, data string) string {
	return "\x93NUMPY\x02\x00" + string(binary.LittleEndian.AppendUint32(nil, uint32(len(header)))) + header + data
}

func TestEveryCutIsSeen(t *testing.T) {
	for name, from := range map[string]int{"state-dict.pt": 2, "legacy.pth": 2, "deflated.npz": 2, "v1-float32.npy": 2, "mixed.safetensors": 8} {
		data := sample(name)
		for n := from; n <= len(data); n++ {
			_, err := parseString(data[:n])
			complete := CheckComplete(strings.NewReader(data[:n]), int64(n))
			if n == len(data) && (err != nil || complete != nil) || n < len(data) && (!errors.Is(err, ErrTruncated) || !errors.Is(complete, ErrTruncated)) {
				t.Fatalf("%d of the %d bytes of %s: opening gives %v, and the check %v", n, len(data), name, err, complete)
			}
		}
	}
	inner := zipped(zip.Store, "x", "y")
	outer := zipped(zip.Store, "a/data/0", inner, "a/data.pkl", "N.")
	cut := outer[:strings.Index(outer, inner)+len(inner)]
	if err := CheckComplete(strings.NewReader(cut), int64(len(cut))); !errors.Is(err, ErrTruncated) {
		t.Errorf("cut just after an archive inside it: %v", err)
	}
	for _, other := range []string{"x", "weights\n", "12345678{", `{"step": 1}`, "\x80\x04}.", inner, inner + "\x00\x00"} {
		if err := CheckComplete(strings.NewReader(other), int64(len(other))); err != nil {
			t.Errorf("%.20q: %v", other, err)
		}
	}
}

func TestForgivingHeaders(t *testing.T) {
	for what, data := range map[string]string{
		"keys in another order":  npyFile(`{"shape": (2L,), "fortran_order": False, "descr": "=u1"}`, "ab"),
		"a second array follows": npyFile("{'descr': '|u1', 'fortran_order': True, 'shape': (2,), }\r\n", "ab\x93NUMPY"),
		"a member's other name":  zipped(zip.Store, "a", npyFile("{'descr': '|u1', 'fortran_order': True, 'shape': (2,)}", "ab"), "__MACOSX/._b.npy", "\x00\x05", "notes", "", "b.npy", sample("empty.npy")),
		"spaces and null":        safetensorsFile(` {"__metadata__": null, "": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2], "x": 1}}  `, "ab"),
		"a length like a pickle": safetensorsFile(fmt.Sprintf("%-640s", `{"":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}`), "ab"),
		"a length like a brace":  safetensorsFile(fmt.Sprintf("%-123s", `{"":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}`), "ab"),
	} {
		f, err := parseString(data)
		if err != nil || string(testenv.Must(io.ReadAll(f.Tensors[0].Reader(t.Context())))) != "ab" {
			t.Errorf("%s: %v", what, err)
		}
	}
	python2 := "ccollections\nOrderedDict\n(](](U\x01w" + pickledTensor("K\x04", "K\x01") + "eetR."
	if got := names(testenv.Must(parseString(checkpoint(python2)))); !slices.Equal(got, []string{"w"}) {
		t.Errorf("an OrderedDict of Python 2 has %q", got)
	}
}

// doubling returns a pickle of 2^levels ways to reach a value.
func doubling(value string, levels int) string {
	return value + strings.Repeat("2\x86", levels) + "."
}

func TestRefusals(t *testing.T) {
	tensor := pickledTensor("K\x04", "K\x01")
	entry := func(shape string, from, to int) string {
		return fmt.Sprintf(`{"dtype":"F32","shape":%s,"data_offsets":[%d,%d]}`, shape, from, to)
	}
	array := func(shape string) string { return "{'descr': '<f4', 'fortran_order': False, 'shape': " + shape + "}" }
	inflated := []byte(zipped(zip.Deflate, "a.npy", npyFile(array("(1,)"), "1234")))
	binary.LittleEndian.PutUint32(inflated[bytes.Index(inflated, []byte("PK\x01\x02"))+24:], 1<<31)
	for _, c := range []struct{ data, want string }{
		{"", "empty"},
		{strings.Repeat("\x00", 100), "zeros"},
		{"\ufeff\r\n<HTML><body>", "HTML"},
		{`<?xml version="1.0"?><Error>AccessDenied</Error>`, "XML"},
		{"Invalid username or password.\n", `text, which starts "Invalid username or password."`},
		{"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03", "unpack"},
		{zipped(zip.Store, "model/weights.pt", "x"), "unpack"},
		{"\xff\xff\xff\xff\xff\xff\xff\x7f{}", "too large"},
		{"\xff\xff\xff\x7f\x00\x00\x00\x00{}", "limit"},
		{safetensorsFile(`{"a":`+strings.Repeat("[", 1<<20), ""), "malformed"},
		{safetensorsFile(`{"a":`+entry("["+strings.Repeat("1,", 1<<20)+"1]", 0, 4)+"}", "1234"), "too long"},
		{safetensorsFile(`{"a":`+entry("[4294967296,4294967296]", 0, 0)+"}", ""), `tensor "a"`},
		{safetensorsFile(`{"a":`+entry("[1099511627776]", 0, 1<<42)+"}", ""), "truncated"},
		{safetensorsFile(`{"a":`+entry("[2]", 0, 4)+"}", "1234"), "need 8 bytes"},
		{safetensorsFile(`{"a":`+entry("[-1]", 0, 4)+"}", "1234"), "negative"},
		{safetensorsFile(`{"a":`+entry("[1]", 0, 4)+`,"b":`+entry("[1]", 0, 4)+"}", "1234"), "overlap"},
		{safetensorsFile(`{"a":`+entry("[1]", 0, 4)+"}", "12345"), "follow the last tensor"},
		{safetensorsFile(`{"__metadata__":{"a":1}}`, ""), `metadata "a"`},
		{safetensorsFile(`{}x`, ""), "text follows"},
		{"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "limit"},
		{npyFile(array("(268435456,)"), ""), "truncated"},
		{npyFile(array("(4294967296, 4294967296)"), ""), "overflows"},
		{npyFile(array(strings.Repeat("(", 100_000)), ""), "too deeply"},
		{npyFile(array("("+strings.Repeat("1,", 65)+")"), "1234"), "65 dimensions"},
		{npyFile("{'descr': '<f4'}", ""), "needs"},
		{string(inflated), "cannot hold"},
		{checkpoint(doubling(tensor, 60)), "multiply"},
		{checkpoint(strings.Repeat("]", 100_000) + tensor + strings.Repeat("a", 100_000) + "."), "levels deep"},
		{checkpoint(strings.Repeat("(", 100_000) + "."), "too large"},
		{checkpoint("B\xff\xff\xff\x7f."), "unexpected EOF"},
		{checkpoint(pickledTensor("K\x05", "K\x01") + "."), "does not fit"},
		{checkpoint(pickledTensor("I1099511627776\n", "K\x00") + "."), "too large"},
		{checkpoint(strings.Replace(tensor, "V0", "V1", 1) + "."), "missing"},
		{checkpoint(strings.Replace(tensor, "K\x04tQ", "I1099511627776\ntQ", 1) + "."), "claims"},
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := parseString(c.data)
		runtime.ReadMemStats(&after)
		wantError(t, fmt.Sprintf("%.60q", c.data), err, c.want)
		if n := after.TotalAlloc - before.TotalAlloc; n > 64<<20 {
			t.Errorf("%q: refusing took %d bytes", c.want, n)
		}
	}
	if f, err := parseString(checkpoint(doubling("]", 60))); err != nil || len(f.Tensors) != 0 {
		t.Errorf("shared references without a tensor: %v", err)
	}
}

func TestShards(t *testing.T) {
	const index, second = "/model.safetensors.index.json", "/model-00002-of-00004.safetensors"
	want := names(testenv.Must(Open(samples + "sharded")))
	edit := func(name string, change func(string) string) func(string) {
		return func(dir string) {
			check(os.WriteFile(dir+name, []byte(change(sample("sharded"+name))), 0o600))
		}
	}
	replace := func(old, with string) func(string) {
		return edit(index, func(s string) string { return strings.ReplaceAll(s, old, with) })
	}
	for what, c := range map[string]struct {
		change func(dir string)
		want   string
	}{
		"CRLF and blank lines": {replace("\n", "\r\n\r\n"), ""},
		"a BOM":                {edit(index, func(s string) string { return "\ufeff\r\n" + s }), ""},
		"UTF-16":               {edit(index, utf16File), ""},
		"many blank lines":     {edit(index, func(s string) string { return strings.Repeat("\n", 999) + s }), ""},
		"no index":             {func(dir string) { check(os.Remove(dir + index)) }, ""},
		"links": {func(dir string) {
			check(errors.Join(os.Remove(dir+second), os.Symlink(testenv.Must(filepath.Abs(samples+"sharded"+second)), dir+second)))
		}, ""},
		"a missing shard":      {func(dir string) { check(os.Remove(dir + second)) }, `missing 1 of 4 shards: "` + second[1:]},
		"no index nor a shard": {func(dir string) { check(errors.Join(os.Remove(dir+index), os.Remove(dir+second))) }, "missing 1 of 4"},
		"a cut shard":          {edit(second, func(s string) string { return s[:len(s)-1] }), second + ": truncated"},
		"a pointer":            {edit(second, func(string) string { return sample("lfs-pointer.safetensors") }), second + ": a Git LFS"},
		"a cut index":          {edit(index, func(s string) string { return s[:300] }), "truncated"},
		"a way out":            {replace(`"model-`, `"../model-`), "outside"},
		"itself":               {replace(second[1:], index[1:]), "not a shard"},
		"another tensor":       {replace("ln_f", "ln_g"), "lacks it"},
		"other JSON":           {replace("weight_map", "x"), "weight_map"},
	} {
		dir := t.TempDir()
		check(os.CopyFS(dir, os.DirFS(samples+"sharded")))
		c.change(dir)
		f, err := Open(dir)
		switch {
		case c.want != "":
			wantError(t, what, err, c.want)
			if strings.HasPrefix(c.want, "missing") != errors.Is(err, fs.ErrNotExist) {
				t.Errorf("%s: %v is of the wrong kind", what, err)
			}
		case err != nil || !slices.Equal(names(f), want) || f.Close() != nil:
			t.Errorf("%s: %v", what, err)
		}
	}
}

func TestWhatIsNoFile(t *testing.T) {
	dir := t.TempDir()
	_, err := Open(dir)
	wantError(t, "an empty folder", err, "no tensor file")
	check(syscall.Mkfifo(dir+"/pipe.pt", 0o600))
	_, err = Open(dir + "/pipe.pt")
	wantError(t, "a pipe", err, "not a regular file")
	_, err = Open(samples)
	wantError(t, "a folder of files", err, "name one")
}

type counting struct {
	io.ReaderAt
	n int
}

func (c *counting) ReadAt(p []byte, off int64) (int, error) {
	c.n += len(p)
	return c.ReaderAt.ReadAt(p, off)
}

// zeros returns n bytes that end in "tail".
func zeros(name string, n int) stored.Output {
	return stored.Output{Name: name, DType: dtype.Uint8, Shape: []int{n}, Write: func(w io.Writer) error {
		piece := make([]byte, 1<<20)
		for left := n - 4; left > 0; left -= len(piece) {
			testenv.Must(w.Write(piece[:min(left, len(piece))]))
		}
		_, err := io.WriteString(w, "tail")
		return err
	}}
}

func TestLargeFilesOpenByTheirHeaders(t *testing.T) {
	n := 4<<20 + 1
	if testenv.Long() {
		n = 4<<30 + 1
	}
	for _, name := range []string{"a.safetensors", "a.npz"} {
		path := filepath.Join(t.TempDir(), name)
		check(Write(path, []stored.Output{zeros("a", n), zeros("b", 5)}, nil, false))
		file := testenv.Must(os.Open(path))
		r := &counting{ReaderAt: file}
		f := testenv.Must(parse(r, testenv.Must(file.Stat()).Size()))
		if r.n > 8<<10 {
			t.Errorf("%s: opening read %d bytes", name, r.n)
		}
		for _, x := range f.Tensors {
			tail := make([]byte, 4)
			extent := testenv.Must(x.Extents())[0]
			check(extent.Record.ReadAt(tail, extent.Offset+extent.Size-4))
			if at, _ := x.Position(); string(tail) != "tail" || f.Format == "npz" && at%64 != 0 {
				t.Errorf("%s: %s lies at %d and ends in %q", name, x.Name, at, tail)
			}
		}
		check(errors.Join(file.Close(), os.Remove(path)))
	}
}

func TestConvertChecksWhatItCopies(t *testing.T) {
	array := npyFile("{'descr': '|u1', 'fortran_order': False, 'shape': (4,)}", "good")
	for _, method := range []uint16{zip.Store, zip.Deflate} {
		data := []byte(zipped(method, "a.npy", array))
		data[bytes.Index(data, []byte("PK\x01\x02"))+16]++ // the checksum
		f, err := parseString(string(data))
		dir := t.TempDir()
		if err == nil {
			_, err = f.Convert(t.Context(), dir+"/a.npy", Conversion{})
		}
		if !errors.Is(err, stored.ErrChecksum) || strings.Contains(err.Error(), "cannot write") || len(testenv.Must(os.ReadDir(dir))) != 0 {
			t.Errorf("method %d: %v", method, err)
		}
	}
}

func TestDamagedHeadersAreCalledThat(t *testing.T) {
	for _, c := range []struct{ name, old, with string }{
		{"state-dict.pt", "running_var", "running_vas"}, // still a sound pickle
		{"state-dict.pt", "FloatStorage", "FloatStorade"},
		{"state-dict.pt", "\x80\x02c", "\x80\x02\xff"},
		{"stored.npz", "'descr'", "'descs'"},
	} {
		f, err := parseString(strings.Replace(sample(c.name), c.old, c.with, 1))
		if err == nil {
			_, err = f.Convert(t.Context(), t.TempDir()+"/a.npz", Conversion{})
		}
		if !errors.Is(err, stored.ErrChecksum) {
			t.Errorf("%s with %q: %v", c.name, c.with, err)
		}
	}
}

func TestDroppedValuesKeepTheirPlaces(t *testing.T) {
	batch := "(" + strings.Repeat("]", 1000) + "e"
	f, err := parseString(checkpoint("]" + strings.Repeat(batch, 50) + pickledTensor("K\x04", "K\x01") + "a."))
	if err != nil || !slices.Equal(names(f), []string{"50000"}) {
		t.Errorf("got %v, %v", f, err)
	}
}
