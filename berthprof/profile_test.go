package berthprof_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/pprof/profile"

	"github.com/berth/berth"
	"github.com/berth/berth/berthprof"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/testenv"
)

func loadWeights(a berth.Allocator) {
	for range 3 {
		w := testenv.Must(berth.Zeros(a, berth.Float16, 1024, 1024))
		testenv.Must(w.Reshape(-1)) // a view adds nothing
	}
}

func makeCache(a berth.Allocator) {
	testenv.Must(a.Empty(berth.Float32, 1024, 256)).SetName("kv\x1b[2J")
}

func profileOf(t *testing.T) []byte {
	m := berthtest.New(t, berth.GiB).Manager()
	gpu, host := berth.NewScope(testenv.Must(m.Handle(berth.CUDA(0)))), berth.NewScope(testenv.Must(m.Handle(berth.CPU())))
	loadWeights(gpu)
	makeCache(host)
	c := m.Config()
	c.RecordStacks = false
	err := errors.Join(testenv.Must(gpu.Empty(berth.Uint8, 999)).Free(), m.SetConfig(c))
	testenv.Must(gpu.Empty(berth.Uint8, 10))
	var out bytes.Buffer
	if err := errors.Join(err, berthprof.Write(&out, m), gpu.Close(), host.Close()); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

func TestSamples(t *testing.T) {
	var got []string
	for _, s := range testenv.Must(profile.ParseData(profileOf(t))).Sample {
		name := s.Location[0].Line[0].Function.Name
		got = append(got, fmt.Sprint(strings.TrimPrefix(filepath.Base(name), "berthprof_test."), s.Value, s.Label))
	}
	if want := []string{
		"loadWeights[3 6291456] map[device:[cuda:0] dtype:[float16]]",
		`makeCache[1 1048576] map[device:[cpu] dtype:[float32] name:[kv\x1b[2J]]`,
		"[made while Config.RecordStacks was off][1 10] map[device:[cuda:0] dtype:[uint8]]",
	}; !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestGoToolPprofOpensIt(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "tensors.pb.gz")
	if err := os.WriteFile(path, profileOf(t), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), "go", "tool", "pprof", "-top", "-tagfocus=device=cuda:0", path)
	cmd.Env = append(os.Environ(), "PPROF_TMPDIR="+dir)
	out, err := cmd.CombinedOutput()
	if err != nil || !regexp.MustCompile(`(?m)^ *(6MB|6144kB) .*loadWeights`).Match(out) || bytes.Contains(out, []byte("makeCache")) {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestNoTensorsAndFailingWriter(t *testing.T) {
	m := berthtest.New(t).Manager()
	var out bytes.Buffer
	if err := berthprof.Write(&out, m); err != nil || len(testenv.Must(profile.Parse(&out)).Sample) != 0 {
		t.Errorf("with no tensors: %v", err)
	}
	closed := testenv.Must(os.Create(filepath.Join(t.TempDir(), "closed")))
	if err := errors.Join(closed.Close(), berthprof.Write(closed, m)); !errors.Is(err, os.ErrClosed) {
		t.Errorf("to a closed file: %v", err)
	}
}
