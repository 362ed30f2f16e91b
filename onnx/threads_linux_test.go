//go:build !berth_static

package onnx

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/berth/berth/allot"
	"github.com/berth/berth/internal/testenv"
)

var probes int

// threadsOf counts the threads that loading a model starts, and the caller's. A new thread inherits its
// creator's name, and Go never starts one of its own from a locked thread.
func threadsOf(r *rig, o Options) (n int) {
	path := modelPath(r, "mlp")
	probes++
	name := fmt.Sprintf("probe%d\n", probes)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	comm := "/proc/thread-self/comm"
	old := testenv.Must(os.ReadFile(comm))
	r.ok(os.WriteFile(comm, []byte(name[:len(name)-1]), 0))
	defer func() { r.ok(os.WriteFile(comm, old[:len(old)-1], 0)) }()

	model := testenv.Must(Load(r.manager, path, o))
	defer model.Close()
	for _, task := range testenv.Must(filepath.Glob("/proc/self/task/*/comm")) {
		if got, _ := os.ReadFile(task); string(got) == name {
			n++
		}
	}
	return n
}

func TestModelsShareOnePoolOfThreads(t *testing.T) {
	if !inChild(t) {
		return
	}
	r := newRig(t)
	if got, want := threadsOf(r, Options{}), allot.Cores(); got != want {
		t.Errorf("%d threads on %d cores", got, want)
	}
	if got := threadsOf(r, Options{}); got != 1 {
		t.Errorf("a second model started %d threads", got-1)
	}
	if got := threadsOf(r, Options{Threads: 5}); got != 5 {
		t.Errorf("asked for 5 threads and got %d", got)
	}
}

// ONNX Runtime by itself ignores SLURM, and would start a thread for every core.
func TestThreadsUnderSLURM(t *testing.T) {
	if !inChild(t, "SLURM_JOB_ID=1", "SLURM_CPUS_ON_NODE=1") {
		return
	}
	if got := threadsOf(newRig(t), Options{}); got != 1 {
		t.Errorf("%d threads in a job of one core", got)
	}
}
