//go:build !berth_static

package dlpack

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/berth/berth"
	"github.com/berth/berth/berthtest"
	"github.com/berth/berth/internal/testenv"
)

// A python is an interpreter inside this process, on the test's thread.
type python struct {
	t    *testing.T
	exec func(string) int32
}

func startPython(t *testing.T, prefix string) python {
	libs := testenv.Must(filepath.Glob(filepath.Join(prefix, "lib", "libpython3.*.so")))
	testenv.Need(t, len(libs) > 0, "Python has no shared library")
	runtime.LockOSThread()
	lib := testenv.Must(purego.Dlopen(libs[0], purego.RTLD_NOW|purego.RTLD_GLOBAL))
	var initialize func(signals int32)
	p := python{t: t}
	purego.RegisterLibFunc(&initialize, lib, "Py_InitializeEx")
	purego.RegisterLibFunc(&p.exec, lib, "PyRun_SimpleString")
	var finalize func() int32
	purego.RegisterLibFunc(&finalize, lib, "Py_FinalizeEx")
	initialize(0)
	// Under the race detector the process runs C's exit handlers. PyTorch's would
	// wait for ever for the lock of an interpreter that had not been shut down.
	t.Cleanup(func() {
		finalize()
		runtime.UnlockOSThread()
	})
	p.run("%s\nimport sys", testenv.Must(os.ReadFile("testdata/peer.py")))
	return p
}

func (p python) run(format string, args ...any) {
	p.t.Helper()
	if code := fmt.Sprintf(format, args...); p.exec(code) != 0 {
		p.t.Fatalf("Python failed on: %s", code)
	}
}

var slot unsafe.Pointer

// export evaluates an expression and exports it.
func (p python) export(format string, args ...any) unsafe.Pointer {
	p.t.Helper()
	p.run("lend(%s, %d)", fmt.Sprintf(format, args...), uintptr(unsafe.Pointer(&slot)))
	return slot
}

func TestWithPyTorchAndNumpy(t *testing.T) {
	prefix := testenv.Peers(t)
	if !testenv.InChild(t, "PYTHONHOME="+prefix, "LD_LIBRARY_PATH="+filepath.Join(prefix, "lib"), "PYTHONNOUSERSITE=1", "OMP_NUM_THREADS=1") {
		return
	}
	py := startPython(t, prefix)
	m := berthtest.New(t).Manager()
	h := testenv.Must(m.Handle(berth.CPU()))
	for _, lib := range []string{"torch", "np"} {
		checkExport(py, h, lib)
		checkImport(py, m, lib)
		checkTypes(py, m, lib)
	}

	for want, expr := range map[string]string{
		"contiguous": "torch.ones(2, 3).T",
		"row-major":  "np.arange(6)[::-1]",
		"read-only":  "np.frombuffer(bytes(8), 'uint8')",
	} {
		if _, err := Import(m, py.export("%s", expr)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", expr, err, want)
		}
	}
	if live := h.Stats().Live; live != 0 {
		t.Errorf("%v live at the end", live)
	}
}

func checkExport(py python, h *berth.Handle, lib string) {
	x := testenv.Must(berth.FromSlice(h, []float32{1, 2, 3, 4, 5, 6}, 2, 3))
	py.run("a = %s.from_dlpack(Lent(%d)); assert a.tolist() == [[1, 2, 3], [4, 5, 6]]; a *= 2; row = a[1]; del a", lib, uintptr(testenv.Must(Export(x))))
	if got := testenv.Must(berth.Values[float32](x)); !slices.Equal(got, []float32{2, 4, 6, 8, 10, 12}) {
		py.t.Errorf("after %s wrote in place, Go reads %v", lib, got)
	}
	if err := x.Free(); err != nil || h.Stats().Live == 0 {
		py.t.Fatalf("%s still has a view, but: %v, %v live", lib, err, h.Stats().Live)
	}
	py.run("assert row.tolist() == [8, 10, 12]; del row")
	if live := h.Stats().Live; live != 0 {
		py.t.Errorf("%v live after %s dropped its view", live, lib)
	}
}

// checkImport counts references to a numpy array that backs the export: a missed
// deleter leaves one too many, and a repeated one too few.
func checkImport(py python, m *berth.Manager, lib string) {
	py.run("base = np.arange(12); before = sys.getrefcount(base)")
	source := map[string]string{"np": "base", "torch": "torch.from_numpy(base)"}[lib]
	x := testenv.Must(Import(m, py.export("%s.reshape(4, 3)[1:3]", source)))
	err := berth.Access(x, func(values []int64) error {
		if !slices.Equal(values, []int64{3, 4, 5, 6, 7, 8}) || !slices.Equal(x.Shape(), []int{2, 3}) {
			py.t.Errorf("from %s: %v, shape %v", lib, values, x.Shape())
		}
		values[0] = -1
		return nil
	})
	py.run("assert base[3] == -1 and sys.getrefcount(base) > before")
	if err != nil || x.Free() != nil || x.Free() == nil {
		py.t.Errorf("access or free failed: %v", err)
	}
	py.run("assert sys.getrefcount(base) == before")
}

// checkTypes sends each dtype and odd shape out and back.
func checkTypes(py python, m *berth.Manager, lib string) {
	h := testenv.Must(m.Handle(berth.CPU()))
	for i := 1; i < len(dataTypes); i++ {
		dt := berth.DType(i)
		if lib == "np" && (dataTypes[i].code > codeBool || dt == berth.BFloat16 || dt == berth.Complex32) {
			continue
		}
		for _, shape := range [][]int{{}, {0}, {2, 0, 3}, {1, 4, 1}} {
			x := testenv.Must(berth.Zeros(h, dt, shape...))
			py.run("a = %s.from_dlpack(Lent(%d)); assert str(a.dtype).removeprefix('torch.') == '%v', a.dtype; assert list(a.shape) == %s",
				lib, uintptr(testenv.Must(Export(x))), dt, strings.ReplaceAll(fmt.Sprint(shape), " ", ","))
			back := testenv.Must(Import(m, py.export("a")))
			py.run("del a")
			if back.DType() != dt || !slices.Equal(back.Shape(), shape) {
				py.t.Errorf("%v%v came back from %s as %v%v", dt, shape, lib, back.DType(), back.Shape())
			}
			if err := berth.Free(x, back); err != nil {
				py.t.Fatal(err)
			}
		}
	}
}
