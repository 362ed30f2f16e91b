//go:build !berth_static

package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/testenv"
)

func TestMatchesTransformers(t *testing.T) {
	t.Setenv(ort.Variable, testenv.Peers(t))
	dir := t.TempDir()
	export := exec.Command(testenv.Python(t), "export.py", filepath.Join(dir, "float32.onnx"), filepath.Join(dir, "float16.onnx"),
		"--dtype", "float32", "float16", "--references")
	if out, err := export.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	for _, dtype := range []string{"float32", "float16"} {
		t.Run(dtype, func(t *testing.T) { checkModel(t, filepath.Join(dir, dtype)) })
	}
	t.Run("reservations fill the limit", func(t *testing.T) { checkFullLimit(t, filepath.Join(dir, "float32.onnx")) })
}

// Late in a text, a step needs more than its own reservation has left. The Manager's retries
// never end, so a step that waited for the room of the texts behind it would wait for ever.
func checkFullLimit(t *testing.T, path string) {
	m := berthtest.New(t).Manager()
	config := m.Config()
	config.Retries, config.RetryWait, config.Sleep = 1, time.Hour, nil
	g := testenv.Must(newGenerator(m, "cpu", berth.GiB, path))
	defer g.model.Close()
	g.count, g.stop = 128, -1
	prompts := [][]int64{{3}, {4}}
	limit := g.model.MemoryHeld() + 2*g.roomFor(prompts[0]) + 64*berth.KiB
	if err := errors.Join(m.SetConfig(config), g.handle.SetLimit(limit)); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	if _, err := g.generateAll(ctx, prompts); err != nil {
		t.Error(err)
	}
}

func checkModel(t *testing.T, stem string) {
	var references []struct{ Prompt, Tokens []int64 }
	if err := json.Unmarshal(testenv.Must(os.ReadFile(stem+".json")), &references); err != nil || len(references) != 8 {
		t.Fatalf("%d references: %v", len(references), err)
	}
	var prompts [][]int64
	for _, r := range references {
		prompts = append(prompts, r.Prompt)
	}
	g := testenv.Must(newGenerator(berthtest.New(t).Manager(), "cpu", berth.GiB, stem+".onnx"))
	defer g.model.Close()
	g.count, g.stop = len(references[0].Tokens), -1
	generate := func() berth.Stats {
		g.handle.ResetPeaks()
		for i, got := range testenv.Must(g.generateAll(t.Context(), prompts)) {
			if want := references[i].Tokens; !slices.Equal(got, want) {
				t.Errorf("after %d tokens:\ngot  %v\nwant %v", len(prompts[i]), got, want)
			}
		}
		return g.handle.Stats()
	}
	generate()

	// The reservations alone do not fit together.
	var reservations berth.Size
	for _, prompt := range prompts {
		reservations += g.roomFor(prompt)
	}
	limit := g.model.MemoryHeld() + reservations*3/4
	if err := g.handle.SetLimit(limit); err != nil {
		t.Fatal(err)
	}
	stats := generate()
	t.Logf("under a limit of %v: %+v", limit, stats)
	if stats.PeakLive > limit {
		t.Fail()
	}

	g.count = 1 << 20
	if _, err := g.generate(t.Context(), prompts[0]); !errors.Is(err, berth.ErrOutOfMemory) {
		t.Errorf("a text too long for the limit gave %v", err)
	}
}
