//go:build !berth_static

package onnx

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/testenv"
)

var models struct {
	once sync.Once
	dir  string
	err  error
}

func TestMain(m *testing.M) {
	m.Run()
	if models.dir != "" {
		os.RemoveAll(models.dir)
	}
}

// modelsVariable passes the folder of the models to a child process.
const modelsVariable = "BERTH_TEST_MODELS"

// inChild is testenv.InChild for a test that needs the models.
func inChild(t *testing.T, env ...string) bool {
	t.Helper()
	return testenv.InChild(t, append(env, modelsVariable+"="+filepath.Dir(modelPath(t, "mlp")))...)
}

// modelPath returns a model that testdata/models.py writes.
func modelPath(t testing.TB, name string) string {
	t.Helper()
	if dir := os.Getenv(modelsVariable); dir != "" {
		return filepath.Join(dir, name+".onnx")
	}
	python := testenv.Python(t)
	models.once.Do(func() {
		models.dir = testenv.Must(os.MkdirTemp("", "berth-onnx-"))
		if out, err := exec.Command(python, "testdata/models.py", models.dir).CombinedOutput(); err != nil {
			models.err = fmt.Errorf("%w\n%s", err, out)
		}
	})
	if models.err != nil {
		t.Fatal(models.err)
	}
	return filepath.Join(models.dir, name+".onnx")
}

// A rig is a private machine, which fails the test if anything leaks.
type rig struct {
	testing.TB
	machine *berthtest.Machine
	manager *berth.Manager
	cpu     *berth.Handle
	scope   *berth.Scope
}

func newRig(t testing.TB, gpus ...berth.Size) *rig {
	t.Setenv(ort.Variable, testenv.Peers(t))
	r := &rig{TB: t, machine: berthtest.New(t, gpus...)}
	r.manager = r.machine.Manager()
	r.cpu = testenv.Must(r.manager.Handle(berth.CPU()))
	r.scope = berth.NewScope(r.cpu)
	t.Cleanup(func() { r.ok(r.scope.Close()) })
	return r
}

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) load(name string) *Model {
	r.Helper()
	model, err := Load(r.manager, modelPath(r, name), Options{Threads: 1})
	r.ok(err)
	r.Cleanup(func() { r.ok(model.Close()) })
	return model
}

func (r *rig) run(model *Model, inputs tensors, outputs ...string) tensors {
	r.Helper()
	results, err := model.Run(r.Context(), r.scope, inputs, outputs...)
	r.ok(err)
	return results
}

// runOnes runs a model whose input x is n ones, in a scope of its own, and returns
// the first element of its output y.
func (r *rig) runOnes(ctx context.Context, model *Model, n int) (float32, error) {
	s := berth.NewScope(r.cpu)
	defer s.Close()
	x, err := berth.FromSlice(s, slices.Repeat([]float32{1}, n), n)
	if err != nil {
		return 0, err
	}
	out, err := model.Run(ctx, s, tensors{"x": x})
	if err != nil {
		return 0, err
	}
	return testenv.Must(berth.Values[float32](out["y"]))[0], nil
}

func vector[T berth.Element](r *rig, values ...T) *berth.Tensor {
	return testenv.Must(berth.FromSlice(r.scope, values, len(values)))
}

func scalar[T berth.Element](r *rig, value T) *berth.Tensor {
	return testenv.Must(vector(r, value).Reshape())
}

func expect[T berth.Element](t testing.TB, got *berth.Tensor, shape []int, want ...T) {
	t.Helper()
	if values := testenv.Must(berth.Values[T](got)); !slices.Equal(values, want) || !slices.Equal(got.Shape(), shape) {
		t.Errorf("%s is %v of shape %v, want %v of shape %v", got.Name(), values, got.Shape(), want, shape)
	}
}

// compile builds a shared library from a C file that includes the runtime's header.
func compile(t *testing.T, library, source string, flags ...string) string {
	t.Helper()
	include := filepath.Join(testenv.Peers(t), "include/onnxruntime/core/session")
	_, err := exec.LookPath("cc")
	testenv.Need(t, err == nil, "no C compiler")
	library = filepath.Join(t.TempDir(), library)
	args := append([]string{"-shared", "-fPIC", "-Wall", "-Werror", "-o", library, "-I", include, source}, flags...)
	if out, err := exec.Command("cc", args...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return library
}

// captureLog returns what the Manager logs from now on.
func (r *rig) captureLog() *strings.Builder {
	log := new(strings.Builder)
	config := r.manager.Config()
	config.Logger = slog.New(slog.NewTextHandler(log, nil))
	r.ok(r.manager.SetConfig(config))
	return log
}

func (r *rig) wantError(err, is error, text string) {
	r.Helper()
	if err == nil || !strings.Contains(err.Error(), text) || (is != nil && !errors.Is(err, is)) {
		r.Errorf("got %v, want %q that matches %v", err, text, is)
	}
}
