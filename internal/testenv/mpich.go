package testenv

import (
	"os"
	"path/filepath"
	"testing"
)

// MPIExec returns the path of MPICH's mpiexec.
func MPIExec(t testing.TB) string {
	t.Helper()
	path := filepath.Join(cacheDir, "berth-dev", "mpich", "bin", "mpiexec")
	_, err := os.Stat(path)
	Need(t, err == nil, "MPICH is not installed; run tools/mpich")
	return path
}
