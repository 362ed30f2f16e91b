package torchenv

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/internal/text/size"
)

type environment map[string]string

func (e environment) lookup(name string) (string, bool) {
	value, ok := e[name]
	return value, ok
}

var (
	on       = Settings{Expandable: new(true)}
	off      = Settings{Expandable: new(false)}
	capped   = Settings{Claim: 8 * size.GiB, Total: 16 * size.GiB}
	combined = Settings{Expandable: new(true), Claim: 8 * size.GiB, Total: 24 * size.GiB}
)

func TestAssignment(t *testing.T) {
	for _, c := range []struct {
		settings Settings
		env      environment
		want     string
	}{
		{Settings{}, environment{cudaVariable: "a:b", generalVariable: "c:d"}, "="},
		{on, nil, cudaVariable + "=expandable_segments:True"},
		{off, environment{cudaVariable: "expandable_segments : True, max_split_size_mb:64,"}, cudaVariable + "=max_split_size_mb:64,expandable_segments:False"},
		{on, environment{generalVariable: "roundup_power2_divisions:[256:1, >:4]"}, cudaVariable + "=roundup_power2_divisions:[256:1,>:4],expandable_segments:True"},
		{on, environment{cudaVariable: "", generalVariable: "a:b"}, cudaVariable + "=expandable_segments:True"},
		{on, environment{generalVariable: ""}, cudaVariable + "=expandable_segments:True"},
		{capped, nil, cudaVariable + "=per_process_memory_fraction:0.4375"},
		{capped, environment{cudaVariable: "per_process_memory_fraction:0.9"}, cudaVariable + "=per_process_memory_fraction:0.4375"},
		{capped, environment{cudaVariable: "per_process_memory_fraction:0.25"}, cudaVariable + "=per_process_memory_fraction:0.25"},
		{combined, nil, cudaVariable + "=expandable_segments:True,per_process_memory_fraction:0.291666666"},
	} {
		if name, value := c.settings.Assignment(c.env.lookup); name+"="+value != c.want {
			t.Errorf("%+v in %v: %s=%s; want %s", c.settings, c.env, name, value, c.want)
		}
	}
}

func FuzzAssignment(f *testing.F) {
	f.Add("roundup_power2_divisions:[256:1,>:4], expandable_segments:False")
	f.Fuzz(func(t *testing.T, theirs string) {
		_, value := on.Assignment(environment{cudaVariable: theirs}.lookup)
		if !strings.HasSuffix(value, "expandable_segments:True") {
			t.Errorf("%q became %q", theirs, value)
		}
	})
}

// PyTorch's CPU build ignores these keys, so only its CUDA allocator can show that they work.
func TestAgainstPyTorch(t *testing.T) {
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		t.Skip("torch-peer runs on linux/amd64 only")
	}
	cache, err := os.UserCacheDir()
	installed, _ := filepath.Glob(filepath.Join(cache, "torch-peer", "libtorch-*"))
	testenv.Need(t, err == nil && len(installed) > 0, "PyTorch's CUDA allocator is not installed; run bench/torch-peer/run once")

	// replay allocates blocks on a device of 24 GiB, and frees those of negative size first.
	replay := func(s Settings, env environment, blocks ...int64) (result struct {
		OK       bool
		Reserved int64 `json:"peak_reserved"`
	}) {
		t.Helper()
		var trace string
		for i, n := range blocks {
			if trace += fmt.Sprintf("a %d %d\n", i, max(n, -n)); n < 0 {
				trace += fmt.Sprintf("f %d\n", i)
			}
		}
		path := filepath.Join(t.TempDir(), "trace")
		if err := os.WriteFile(path, []byte(trace), 0o600); err != nil {
			t.Fatal(err)
		}
		cmd := exec.Command("bash", filepath.Join(testenv.Root(t), "bench", "torch-peer", "run"),
			"--caller-settings", "--capacity", fmt.Sprint(24*size.GiB), path)
		for _, v := range os.Environ() {
			if !strings.HasPrefix(v, "PYTORCH_") {
				cmd.Env = append(cmd.Env, v)
			}
		}
		for name, value := range env {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
		name, value := s.Assignment(env.lookup)
		cmd.Env, cmd.Stderr = append(cmd.Env, name+"="+value), t.Output()
		out, err := cmd.Output()
		if err == nil {
			err = json.Unmarshal(out, &result)
		}
		if err != nil {
			t.Fatalf("%s=%s: %v", name, value, err)
		}
		return result
	}

	for _, env := range []environment{
		nil,
		{generalVariable: "roundup_power2_divisions:[256:1, >:1024]"},
		{cudaVariable: "", generalVariable: "per_process_memory_fraction:1"},
	} {
		for _, s := range []Settings{{Claim: 8 * size.GiB, Total: 24 * size.GiB}, combined} {
			if !replay(s, env, 7*size.GiB-40*size.MiB).OK {
				t.Errorf("%v: a claim of 8 GiB does not allow nearly 7", env)
			}
			if replay(s, env, 7*size.GiB+2*size.MiB).OK {
				t.Errorf("%v: a claim of 8 GiB allows more than 7", env)
			}
		}
	}
	// An expandable segment grows over a freed block, and a fixed one lies beside it.
	if got := replay(on, nil, -size.GiB, 2*size.GiB).Reserved; got >= 3*size.GiB {
		t.Errorf("with expandable segments, %d bytes were reserved", got)
	}
	if got := replay(off, environment{cudaVariable: "expandable_segments:True"}, -size.GiB, 2*size.GiB).Reserved; got != 3*size.GiB {
		t.Errorf("without expandable segments, %d bytes were reserved", got)
	}
}
