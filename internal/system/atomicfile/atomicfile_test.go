package atomicfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

type saver func(path string, write func(*os.File) error, replace bool) error

// eachKind runs a test with both kinds of draft, on a path that holds "old".
func eachKind(t *testing.T, test func(t *testing.T, save saver, path string)) {
	for name, create := range map[string]func(dir, path string) (*draft, error){"best": newDraft, "named": newNamedDraft} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "file")
			must(t, os.WriteFile(path, []byte("old"), 0o600))
			test(t, func(path string, write func(*os.File) error, replace bool) error {
				return save(path, write, replace, create)
			}, path)
			if slices.ContainsFunc(names(t, filepath.Dir(path)), IsDraft) {
				t.Error("a draft was left")
			}
		})
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func names(t *testing.T, dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	must(t, err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func holds(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q, %v; want %q", path, got, err, want)
	}
}

func writeNew(f *os.File) error {
	_, err := f.WriteString("new")
	return err
}

func TestReplaces(t *testing.T) {
	eachKind(t, func(t *testing.T, save saver, path string) {
		must(t, save(path, func(f *os.File) error {
			defer holds(t, path, "old")
			return writeNew(f)
		}, true))
		holds(t, path, "new")
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
			t.Errorf("the permissions changed: %v, %v", info, err)
		}
	})
}

func TestFailureKeepsTheOldFile(t *testing.T) {
	eachKind(t, func(t *testing.T, save saver, path string) {
		cause := errors.New("no")
		if err := save(path, func(f *os.File) error { return errors.Join(writeNew(f), cause) }, true); !errors.Is(err, cause) {
			t.Errorf("got %v", err)
		}
		func() {
			defer func() { _ = recover() }()
			t.Error("no panic, but", save(path, func(*os.File) error { panic("no") }, true))
		}()
		holds(t, path, "old")
	})
}

func TestNeverOverwrites(t *testing.T) {
	eachKind(t, func(t *testing.T, save saver, path string) {
		before := save(path, writeNew, false)
		during := save(path+"2", func(*os.File) error { return os.WriteFile(path+"2", []byte("rival"), 0o666) }, false)
		if !errors.Is(before, fs.ErrExist) || !errors.Is(during, fs.ErrExist) {
			t.Errorf("got %v and %v", before, during)
		}
		must(t, save(path+"3", writeNew, false))
		holds(t, path, "old")
		holds(t, path+"2", "rival")
		holds(t, path+"3", "new")
	})
}

func TestAwkwardTargets(t *testing.T) {
	eachKind(t, func(t *testing.T, save saver, path string) {
		dir := filepath.Dir(path)
		must(t, os.Symlink("file", dir+"/link"))
		must(t, save(dir+"/link", writeNew, true))
		must(t, save(dir+"/"+strings.Repeat("x", 255), writeNew, true))
		holds(t, dir+"/link", "new")
		holds(t, path, "old")
		must(t, unix.Mkfifo(dir+"/pipe", 0o666))
		for target, want := range map[string]string{
			"": "empty name", dir: "is a directory", dir + "/a/b": "create " + dir + "/a/", path + "/b": "not a directory", dir + "/pipe": "not a file",
		} {
			if err := save(target, writeNew, true); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%q: got %v; want %q", target, err, want)
			}
		}
	})
}

func TestSweepsOnlyAbandonedDrafts(t *testing.T) {
	dir := t.TempDir() + "/"
	held, err := newNamedDraft(dir, "held")
	must(t, err)
	defer held.discard()
	abandoned, recent, other := draftName(dir), draftName(dir), dir+"other.tmp"
	for _, path := range []string{abandoned, recent, other} {
		must(t, os.WriteFile(path, nil, 0o666))
	}
	for _, path := range []string{abandoned, held.name, other} {
		must(t, os.Chtimes(path, time.Time{}, time.Now().Add(-2*staleAfter)))
	}
	must(t, Write(dir+"file", writeNew))
	if left := names(t, dir); len(left) != 4 || slices.Contains(left, filepath.Base(abandoned)) {
		t.Errorf("left %q", left)
	}
}
