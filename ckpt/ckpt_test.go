package ckpt_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/ckpt"
	"github.com/berth/berth/internal/testenv"
)

func TestFind(t *testing.T) {
	const hf900 = "r/checkpoint-900/model.safetensors; r/checkpoint-900/trainer_state.json 5 {\"a\":NaN,\"b\":\"{\\\"\"};"
	const tags = "r/latest 2000000000 global_step2; r/global_step1/a_model_states.pt; r/global_step3/a_model_states.pt;"
	runCases(t, []searchCase{
		{name: "nothing yet", tree: "r/log.txt; r/sub/", want: "none"},
		{name: "any depth", tree: "r/a.ckpt 1; r/x/y/z/b.ckpt 2; r/c.txt 3", want: "r/x/y/z/b.ckpt"},
		{name: "only broken", tree: "r/a.ckpt 2 EMPTY; r/b.ckpt 1 CUTZIP", want: "broken", skipped: "r/a.ckpt:empty r/b.ckpt:truncated"},
		{name: "cut files", tree: "r/a.ckpt 1 TORCH:1; r/b.ckpt 2 CUTZIP; r/c.ckpt 3 CUTSAFETENSORS", want: "r/a.ckpt", skipped: "r/c.ckpt:truncated r/b.ckpt:truncated"},
		{name: "a pipe", tree: "r/a.ckpt; r/b.ckpt 1 PIPE; r/latest 1 PIPE", want: "r/a.ckpt", skipped: "r/b.ckpt:unreadable"},
		{name: "macOS litter", tree: "r/a.ckpt 1; r/._a.ckpt 2", want: "r/a.ckpt"},

		{name: "a dangling link", tree: "r/a.ckpt; r/last.ckpt -> r/a.ckpt", want: "r/a.ckpt", skipped: "r/last.ckpt:dangling"},
		{name: "only a dangling link", tree: "r/last.ckpt -> gone", want: "broken", skipped: "r/last.ckpt:dangling"},
		{name: "a looping link", tree: "r/a.ckpt; r/b.ckpt -> b.ckpt", want: "r/a.ckpt", skipped: "r/b.ckpt:looping"},
		{name: "somebody else's bad links", tree: "r/loop -> loop; r/debug.log -> gone", want: "none", warns: "r/loop"},
		{name: "a link to a lost folder", tree: "r/checkpoints -> ../scratch", want: "broken", skipped: "r/checkpoints:dangling"},
		{name: "a link to lost data", tree: "r/data -> ../scratch", want: "none", warns: "r/data: dangling link to ../scratch"},
		{name: "a link to another name", tree: "r/a.ckpt 1; r/blob 2; r/last.ckpt -> blob", want: "r/blob"},
		{name: "a link has its target's time", tree: "r/a.ckpt 1; r/b.ckpt 2; r/last.ckpt -> a.ckpt", want: "r/b.ckpt"},
		{name: "two ways to one file", tree: "r/a.ckpt 1 EMPTY; r/last.ckpt -> $PWD/r/a.ckpt; r/x -> sub; r/sub/b.ckpt", want: "r/sub/b.ckpt", skipped: "r/a.ckpt:empty"},
		{name: "a linked folder", tree: "r/a.ckpt 1; scratch/b.ckpt 2; r/more -> ../scratch; scratch/back -> ../r", want: "scratch/b.ckpt", warns: "scratch/back"},
		{name: "a linked root", tree: "real/a.ckpt; r -> real", want: "real/a.ckpt"},
		{name: "a link to the neighbours", tree: "r/a.ckpt 1; other/b.ckpt 2; r/up -> ..", want: "r/a.ckpt", warns: "r/up"},

		{name: "one time after tar", tree: "r/epoch=7.ckpt; r/epoch=10.ckpt; r/epoch=9.ckpt; r/last.ckpt", want: "r/epoch=10.ckpt"},
		{name: "tied versions", tree: "r/last.ckpt; r/last-v2.ckpt; r/last-v10.ckpt", want: "r/last-v10.ckpt"},
		{name: "tied folders", tree: "r/version_9/a.ckpt; r/version_10/a.ckpt", want: "r/version_10/a.ckpt"},
		{name: "tied metrics", tree: "r/loss=0.9-7.ckpt; r/loss=0.1-12.ckpt", want: "r/loss=0.1-12.ckpt"},
		{name: "huge numbers", tree: "r/a_99999999999999999999.ckpt; r/a_100000000000000000000.ckpt", want: "r/a_100000000000000000000.ckpt"},
		{name: "times after cp", tree: "r/epoch=10.ckpt 1; r/epoch=9.ckpt 2", want: "r/epoch=9.ckpt", warns: "epoch=9.ckpt (epoch 9)|epoch=10.ckpt"},
		{name: "by step", tree: "r/m_10.ckpt 1; r/m_9.ckpt 2; r/best.ckpt 3", by: ckpt.ByStep, want: "r/m_10.ckpt", warns: "m_9|m_10"},
		{name: "a restart from zero", tree: "r/epoch=3-step=60071.ckpt 1; r/epoch=0-step=528.ckpt 2; r/last-v1.ckpt 3", want: "r/last-v1.ckpt", warns: "528|60071"},
		{name: "steps inside the files", tree: "r/last.ckpt 1 TORCH:60071; r/last-v1.ckpt 2 TORCH:528", want: "r/last-v1.ckpt", warns: "last-v1.ckpt (step 528)|last.ckpt (step 60071)"},
		{name: "by the steps inside", tree: "r/last.ckpt 1 TORCH:60071; r/step=600.ckpt 2", by: ckpt.ByStep, want: "r/last.ckpt", warns: "600|60071"},
		{name: "a slash in a metric", tree: "r/step=40-val/loss=0.2.ckpt 1; r/step=8-val/loss=0.9.ckpt 2", by: ckpt.ByStep, want: "r/step=40-val/loss=0.2.ckpt", warns: "step 8|step 40"},
		{name: "other experiments", tree: "r/a/step=9.ckpt 1; r/b/step=1.ckpt 2", want: "r/b/step=1.ckpt"},
		{name: "unrelated numbers", tree: "r/resnet50.ckpt 1; r/vgg16.ckpt 2", want: "r/vgg16.ckpt"},
		{name: "a broken one is not further on", tree: "r/step=9.ckpt 1 CUTZIP; r/step=1.ckpt 2", want: "r/step=1.ckpt"},

		{name: "Trainer, half written", tree: hf900 + "r/checkpoint-1000/optimizer.pt 9; r/trainer_state.json 9 {}", want: "r/checkpoint-900", skipped: "r/checkpoint-1000:incomplete"},
		{name: "Trainer, empty", tree: "r/checkpoint-1/", want: "broken", skipped: "r/checkpoint-1:incomplete"},
		{name: "Trainer, a cut marker", tree: hf900 + `r/checkpoint-1000/trainer_state.json 9 {"a":[{}`, want: "r/checkpoint-900", skipped: "r/checkpoint-1000:incomplete"},
		{name: "Trainer, a cut copy", tree: hf900 + "r/checkpoint-1000/trainer_state.json 9 {}; r/checkpoint-1000/model.safetensors 9 CUTSAFETENSORS", want: "r/checkpoint-900", skipped: "r/checkpoint-1000:incomplete"},
		{name: "Trainer, a missing shard", tree: hf900 + "r/checkpoint-1000/trainer_state.json 9 {}; r/checkpoint-1000/m-00002-of-00002.bin", want: "r/checkpoint-900", skipped: "r/checkpoint-1000:incomplete"},
		{name: "Trainer over DeepSpeed", tree: hf900 + "r/checkpoint-950/latest 9 global_step950; r/checkpoint-950/global_step950/a_model_states.pt", want: "r/checkpoint-900", skipped: "r/checkpoint-950:incomplete"},
		{name: "one candidate", tree: hf900 + "r/checkpoint-900/inner.ckpt 9", want: "r/checkpoint-900"},
		{name: "only named like Trainer's", tree: "r/checkpoint-5/model.ckpt", want: "r/checkpoint-5/model.ckpt"},
		{name: "DeepSpeed", tree: "r/ds/latest 3 tag; r/ds/tag/mp_rank_00_model_states.pt; r/a.ckpt 2", want: "r/ds"},
		{name: "DeepSpeed in the root", tree: "r/latest 3 global_step2; r/global_step2/a_model_states.pt; r/global_step1/a_model_states.pt; r/a.ckpt 2", want: "r"},
		{name: "DeepSpeed, unfinished", tree: "r/global_step2/a_model_states.pt", want: "broken", skipped: "r/global_step2:incomplete"},
		{name: "DeepSpeed, a lost tag", tree: "r/ds/latest 1 global_step2", want: "broken", skipped: "r/ds:incomplete"},
		{name: "somebody else's latest", tree: "r/x/latest 3 sub; r/x/sub/a.ckpt", want: "r/x/sub/a.ckpt"},
		{name: "the marker has the time", tree: "r/last.ckpt/latest 3 checkpoint; r/last.ckpt/checkpoint/a_model_states.pt; r/a.ckpt 2; r/old.ckpt/meta.pt 1", want: "r/last.ckpt"},
		{name: "Lightning, unfinished", tree: "r/a.ckpt; r/b.ckpt/checkpoint/a_model_states.pt 2", want: "r/a.ckpt", skipped: "r/b.ckpt:incomplete"},
		{name: "only named like a checkpoint", tree: "r/all.ckpt/version_0/a.ckpt; r/b.ckpt/", want: "r/all.ckpt/version_0/a.ckpt", skipped: "r/b.ckpt:incomplete"},
		{name: "a root that is named like one", tree: "run.ckpt/; r -> run.ckpt", want: "none"},
		{name: "DCP", tree: "r/a/__0_0.distcp 1 WEIGHTS; r/a/.metadata 2 METADATA; r/b/__0_0.distcp 3", want: "r/a", skipped: "r/b:incomplete"},
		{name: "somebody else's .metadata", tree: "r/.metadata 2; r/a.ckpt", want: "r/a.ckpt"},

		{name: "a pattern replaces the default", tree: hf900 + "r/checkpoint-900/optimizer.pt 9; r/a.ckpt 9; r/m.pt 1", pattern: "**/*.pt", want: "r/m.pt"},
		{name: "a pattern names folders", tree: hf900 + "r/a.ckpt 9", pattern: "checkpoint-*", want: "r/checkpoint-900"},
		{name: "a pattern names a link to one", tree: hf900 + "r/best -> checkpoint-900", pattern: "best", want: "r/checkpoint-900"},
		{name: "a pattern reaches in", tree: hf900 + "r/model.safetensors 9", pattern: "checkpoint-*/model.safetensors", want: "r/checkpoint-900/model.safetensors"},
		{name: "a pattern in folders named like Trainer's", tree: "r/checkpoint-5/m.pt 1; r/checkpoint-10/m.pt 2", pattern: "*.pt", want: "r/checkpoint-10/m.pt"},
		{name: "a pattern in Trainer's unfinished folder", tree: "r/m.pt 1; r/checkpoint-5/config.json; r/checkpoint-5/optimizer.pt 2", pattern: "*.pt", want: "r/m.pt"},
		{name: "a pattern in Trainer's first file", tree: hf900 + "r/checkpoint-1000/model.safetensors 9", pattern: "*.safetensors", want: "none", warns: "no pattern names"},
		{name: "a pattern names DeepSpeed's tags", tree: tags + "r/global_step2/a_model_states.pt", pattern: "global_step*", by: ckpt.ByStep, want: "r/global_step2", skipped: "r/global_step3:incomplete"},
		{name: "an older tag stands in", tree: tags + "r/global_step2/a_model_states.pt 1 CUTZIP", pattern: "global_step*", by: ckpt.ByStep, want: "r/global_step1", skipped: "r/global_step3:incomplete r/global_step2:incomplete"},
		{name: "a tag as the root", tree: "latest 1 r; r/a_model_states.pt", want: "r"},
		{name: "a pattern misses", tree: hf900, pattern: "*.safetensors", want: "none", warns: "no pattern names"},
	})
}

func TestListJudgesEveryCandidate(t *testing.T) {
	t.Chdir(t.TempDir())
	build(t, "step=1.ckpt 1 CUTZIP; step=2.ckpt 2; checkpoint-3/model.safetensors; checkpoint-3/trainer_state.json 3 {}; last.ckpt -> step=2.ckpt")
	r, err := ckpt.List(".", ckpt.Options{})
	got := ""
	for _, c := range r.Checkpoints {
		got += fmt.Sprintln(c.Path, c.Layout, c.State, c.Step, c.Time.Unix()-1e9)
	}
	if want := "checkpoint-3 huggingface complete 3 3\nstep=2.ckpt file complete 2 2\nstep=1.ckpt file truncated 1 1\n"; err != nil || got != want {
		t.Errorf("got %v and\n%s", err, got)
	}
}

// The file was written by Lightning 2.6.
func TestRealCheckpointAtEveryLength(t *testing.T) {
	whole, err := os.ReadFile("testdata/lightning.ckpt")
	must(t, err)
	dir := t.TempDir()
	path := filepath.Join(dir, "last.ckpt")
	must(t, os.WriteFile(path, whole, 0o666))
	if r, err := ckpt.Find(dir, ckpt.Options{}); err != nil || r.Last.Step != 4 {
		t.Errorf("got %+v, %v", r.Last, err)
	}
	for n := len(whole) - 1; n >= 0; n-- {
		must(t, os.Truncate(path, int64(n)))
		if _, err := ckpt.Find(dir, ckpt.Options{}); !errors.Is(err, ckpt.ErrBroken) {
			t.Fatalf("cut to %d of %d bytes: got %v", n, len(whole), err)
		}
		if n > 100 && n < len(whole)-200 {
			n -= 16
		}
	}
}

func TestBadSearches(t *testing.T) {
	t.Chdir(t.TempDir())
	build(t, "a.ckpt; loop -> loop; runs -> scratch")
	if _, err := ckpt.Last("runs/a"); err == nil || errors.Is(err, ckpt.ErrNone) || !strings.Contains(err.Error(), "link to scratch") {
		t.Errorf("a dangling link: got %v", err)
	}
	if _, err := ckpt.Last("misspelt"); !errors.Is(err, ckpt.ErrNone) || !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing folder: got %v", err)
	}
	for _, c := range [][3]string{{"", "*", "empty"}, {"a.ckpt", "*", "is a file"}, {"loop", "*", "links"}, {".", "[", "bad pattern"}, {".", "", "bad pattern"}, {".", "/x/*", "bad pattern"}} {
		if _, err := ckpt.Last(c[0], c[1]); err == nil || errors.Is(err, ckpt.ErrNone) || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%q: got %v", c, err)
		}
	}
	if _, err := ckpt.Find(".", ckpt.Options{By: 9}); err == nil {
		t.Error("an unknown order was accepted")
	}
}

func TestLastLogsWhatItSkips(t *testing.T) {
	t.Chdir(t.TempDir())
	build(t, "a.ckpt 1; b.ckpt 2 EMPTY")
	var log bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	if path, err := ckpt.Last("."); path != "a.ckpt" || err != nil || !strings.Contains(log.String(), "path=b.ckpt reason=empty") {
		t.Errorf("got %q, %v and the log %q", path, err, &log)
	}
}

func TestWithoutPermission(t *testing.T) {
	if !testenv.InChild(t) {
		return
	}
	t.Chdir(t.TempDir())
	build(t, "a.ckpt 1; b.ckpt 2; lost+found/; checkpoint-9/")
	must(t, errors.Join(os.Chmod(".", 0o755), os.Chmod("a.ckpt", 0o644), os.Chmod("b.ckpt", 0), os.Chmod("lost+found", 0), os.Chmod("checkpoint-9", 0)))
	if os.Geteuid() == 0 {
		if err := unix.Setreuid(-1, 65534); err != nil {
			t.Skip(err)
		}
		defer func() { must(t, unix.Setreuid(-1, 0)) }()
	}
	r, err := ckpt.Find(".", ckpt.Options{})
	if err != nil || r.Last.Path != "a.ckpt" || len(r.Checkpoints) != 3 || len(r.Warnings) != 1 {
		t.Errorf("got %+v, %v", r, err)
	}
	if _, err := ckpt.Last("lost+found"); !errors.Is(err, fs.ErrPermission) {
		t.Errorf("got %v", err)
	}
}

// One large folder and many small ones, so that both ways of sharing work run.
func TestManyFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	n := 3000
	if testenv.Long() {
		n = 100_000
	}
	for i := range n {
		dir := "large"
		if i%5 == 0 {
			dir = fmt.Sprintf("small/%d/%d", i%7, i%31)
		}
		build(t, fmt.Sprintf("%s/step=%d.ckpt %d", dir, i, i/100))
	}
	r, err := ckpt.List(".", ckpt.Options{})
	if err != nil || len(r.Checkpoints) != n || r.Warnings != nil {
		t.Fatalf("got %d of %d, %v, %q", len(r.Checkpoints), n, err, r.Warnings)
	}
	for i, c := range r.Checkpoints {
		if c.Step != int64(n-1-i) {
			t.Fatalf("entry %d is %+v", i, c)
		}
	}
}
