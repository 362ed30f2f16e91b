package cudalimit

import (
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
)

func TestEnvironKeepsTheUsersOwn(t *testing.T) {
	outer := &Limit{dir: "/a", uuids: []string{"GPU-1", "GPU-2"}, bytes: 10, file: "/f"}
	inner := &Limit{dir: "/b", uuids: []string{"GPU-2"}, bytes: 5, file: "/g"}
	for _, own := range [][]string{
		{"HOME=/h"},
		{"GLIBC_TUNABLES=glibc.malloc.check=1", "LD_AUDIT=/profiler.so"},
		{"GLIBC_TUNABLES=" + tlsTunable + "99999"},
	} {
		nested := inner.Environ(outer.Environ(own))
		if !sameSet(nested, inner.Environ(own)) || !slices.Contains(nested, "BERTH_CUDA_LIMIT=5") {
			t.Errorf("a job inside another gets %q", nested)
		}
		if got := Without(nested); !sameSet(got, own) {
			t.Errorf("without the limit, %q became %q", own, got)
		}
	}
}

func sameSet(a, b []string) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

func TestUnpackPassesOverUnsafeFolders(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the libraries are for Linux")
	}
	top := t.TempDir()
	open, link, good := filepath.Join(top, "open"), filepath.Join(top, "link"), filepath.Join(top, "good")
	if os.Mkdir(open, 0o700) != nil || os.Chmod(open, 0o777) != nil || os.Symlink(top, link) != nil {
		t.Fatal("cannot make the folders")
	}
	bad := []string{open, link, filepath.Join(top, "a:b"), "relative"}
	if _, err := unpack(bad); err == nil || !strings.Contains(err.Error(), "set XDG_CACHE_HOME") {
		t.Errorf("with no safe folder: %v", err)
	}
	for range 2 {
		dir, err := unpack(append(bad, good))
		if err != nil || filepath.Dir(dir) != good {
			t.Fatalf("unpacked into %q: %v", dir, err)
		}
		if content, _ := os.ReadFile(auditPath(dir)); !strings.HasPrefix(string(content), "\x7fELF") {
			t.Errorf("the library begins with %.4q", content)
		}
		if err := os.WriteFile(auditPath(dir), []byte("cut"), 0o700); err != nil { // the next round mends it
			t.Fatal(err)
		}
	}
}
