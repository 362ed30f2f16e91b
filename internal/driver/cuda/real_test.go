package cuda

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
	"github.com/berth/berth/internal/testenv"
)

// NVIDIA's own library answers all this before cuInit, and so without a GPU.
func TestAgainstTheRealLibrary(t *testing.T) {
	if !testenv.InChild(t) { // once loaded, it would stand in for every later libcuda.so.1
		return
	}
	lib := library{testenv.Must(dl.Open(filepath.Join(testenv.RealCUDA(t), "libcuda.so.1")))}
	if lib.simulated() {
		t.Error("it counts as simulated")
	}
	for symbol := range binding.Functions {
		if !lib.Has(symbol) {
			t.Errorf("it has no %s", symbol)
		}
	}
	for name, value := range binding.Constants {
		if got := lib.name(status(value)); strings.HasPrefix(name, "CUDA_") && got != name {
			t.Errorf("it calls %d %s; want %s", value, got, name)
		}
	}
	var count int32
	err := lib.call("cuDeviceGetCount", uintptr(unsafe.Pointer(&count)))
	if err == nil || err.Error() != "cuDeviceGetCount: CUDA_ERROR_NOT_INITIALIZED" || errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("before cuInit: %v", err)
	}
	if got := lib.name(12345); got != "CUDA error 12345" {
		t.Errorf("an unknown status is called %q", got)
	}
	if path := mappedPath("libcuda.so"); fileIdentity(path) == "" {
		t.Errorf("its file is said to be %q", path)
	}
}
