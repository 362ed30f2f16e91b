package oom

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

func describe(output string) string {
	switch report, found := Find([]byte(output)); {
	case !found:
		return "no"
	case report.Host:
		return fmt.Sprint("host ", report.Asked>>20)
	default:
		return fmt.Sprint("gpu ", report.Asked>>20)
	}
}

func TestFind(t *testing.T) {
	const torch = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 23.6 GiB\n"
	const traceback = "Traceback (most recent call last):\n  File \"train.py\", line 3, in <module>\n"
	for _, c := range []struct{ want, output string }{
		{"gpu 2048", traceback + torch},
		{"gpu 2048", "epoch 1: 10%\r\x1b[1;35m" + strings.Replace(torch, ":", "\x1b[0m:", 1)},
		{"gpu 2048", "[rank0]: " + torch + "[rank1]: RuntimeError: Connection closed by peer\n" + traceback + "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"},
		{"gpu 2048", torch + "\nDuring handling of the above exception, another exception occurred:\n" + traceback + "KeyError: 'loss'\n"},
		{"gpu 0", "RuntimeError: CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported\n"},
		{"gpu 0", "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"},
		{"gpu 512", "RuntimeError: MPS backend out of memory (MPS allocated: 9.00 GB). Tried to allocate 512.00 MB on private pool."},
		{"gpu 1024", "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes."},
		{"gpu 0", "tensorflow.python.framework.errors_impl.ResourceExhaustedError: Graph execution error:\nOOM when allocating tensor with shape[64,3]\n"},
		{"gpu 1024", "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 1,073,741,824 bytes (allocated so far: 0 bytes)."},
		{"gpu 4", "[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Failed to allocate memory for requested buffer of size 4194304"},
		{"gpu 0", "ValueError: No available memory for the cache blocks.\nRuntimeError: Engine core initialization failed.\n"},
		{"gpu 4096", "berth: cuda:0 is out of memory: asked for 4.0 GiB, 2.0 GiB free"},
		{"gpu 0", "hog: CUDA out of memory while allocating"},
		{"host 0", traceback + "MemoryError\n"},
		{"host 0", "terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc\n"},
		{"host 0", "OSError: [Errno 12] Cannot allocate memory\n"},
		{"host 0", "java.lang.OutOfMemoryError: Java heap space"},

		{"no", ""},
		{"no", traceback + "ValueError: no room in the zoom\n"},
		{"no", "ImportError: libgomp.so: cannot allocate memory in static TLS block\n"},
		{"no", "google.api_core.exceptions.ResourceExhausted: 429 Quota exceeded\n"},
		{"no", torch + "trying a smaller batch\n" + traceback + "FileNotFoundError: val.txt\n"},
		{"no", torch + strings.Repeat("loss 0.1\n", 500)},
		{"no", "2026-01-02 10:00:00.1: I cuda_driver.cc:753] failed to allocate 2G: CUDA_ERROR_OUT_OF_MEMORY: out of memory\n"},
		{"no", "    except torch.OutOfMemoryError:\nAttributeError: module 'torch' has no attribute 'foo'\n"},
	} {
		if got := describe(c.output); got != c.want {
			t.Errorf("got %q; want %q for\n%.300s", got, c.want, c.output)
		}
	}
}

func TestRealErrors(t *testing.T) {
	const script = `
import numpy, torch, traceback
for make in bytearray, lambda n: numpy.empty(n, "u1"), lambda n: torch.empty(n, dtype=torch.uint8):
    try:
        make(1 << 50)
    except Exception:
        print(traceback.format_exc(), end="\0")`
	out := testenv.Must(exec.Command(testenv.Python(t), "-c", script).Output())
	errors := strings.Split(strings.TrimSuffix(string(out), "\x00"), "\x00")
	for _, output := range errors {
		if got := describe(output); !strings.HasPrefix(got, "host") || len(errors) != 3 {
			t.Errorf("got %q for\n%s", got, output)
		}
	}
}

func FuzzFind(f *testing.F) {
	f.Add("CUDA out of memory. Tried to allocate 1,0.5 GiB\nValueError: x")
	f.Fuzz(func(t *testing.T, output string) {
		if report, _ := Find([]byte(output)); report.Asked < 0 {
			t.Errorf("%+v", report)
		}
	})
}
