package testenv

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
)

// RealCUDA returns the folder that holds NVIDIA's own libcuda.so.1, which loads without a
// GPU. Call its cuInit only as an ordinary user: as root it makes device nodes.
func RealCUDA(t testing.TB) string {
	t.Helper()
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		t.Skip("the real libcuda is tested on linux/amd64 only")
	}
	installed, _ := filepath.Glob(filepath.Join(cacheDir, "berth-dev", "libcuda-*", "complete"))
	Need(t, len(installed) > 0, "NVIDIA's libcuda is not installed; run tools/libcuda")
	if _, err := os.Stat("/dev/nvidiactl"); err == nil {
		t.Skip("this machine has a GPU, and the test is of one without")
	}
	return filepath.Join(filepath.Dir(installed[len(installed)-1]), "cuda-compat")
}
