package testenv

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
)

// Released returns the path of the last release's command. It skips the test in a clone
// that lacks that history. Copy the command to run it as another user.
func Released(t testing.TB) string {
	t.Helper()
	return filepath.Join(releaseDir(t), "berth")
}

// ReleasedSource returns the top folder of the last release's source.
func ReleasedSource(t testing.TB) string {
	t.Helper()
	return filepath.Join(releaseDir(t), "src")
}

func releaseDir(t testing.TB) string {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("the release is built on Linux only")
	}
	const noHistory = 3
	dir, err := buildRelease()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == noHistory {
		t.Skip(err)
	}
	Need(t, err == nil, fmt.Sprintf("the release cannot be built: %v", err))
	return dir
}

var buildRelease = sync.OnceValues(func() (string, error) {
	return inRoot("bash", "tools/released")
})
