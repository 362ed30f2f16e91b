package testenv

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// ONNXRuntimeCUDA returns the prefix of ONNX Runtime's real CUDA build, and the folder of
// the stand-ins for NVIDIA's libraries with which it runs on [CUDASim].
func ONNXRuntimeCUDA(t testing.TB) (prefix, standIns string) {
	t.Helper()
	CUDASim(t)
	Peers(t) // whoever has not installed those has not asked for a download of 200 MB either
	var errors strings.Builder
	build := exec.Command(filepath.Join(Root(t), "tools", "ortcuda", "build"))
	build.Stderr = &errors
	out, err := build.Output()
	Need(t, err == nil, fmt.Sprintf("tools/ortcuda/build fails: %v\n%s", err, &errors))
	prefix, standIns, _ = strings.Cut(strings.TrimSpace(string(out)), "\n")
	return prefix, standIns
}
