package ort

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Variable names the setting that holds the library's path, or its folder.
const Variable = "BERTH_ONNXRUNTIME"

// InstallHint says how to get the library.
const InstallHint = "install it with `conda install -c conda-forge onnxruntime-cpp`, `brew install onnxruntime` " +
	"or `pip install onnxruntime` in an active environment, or unpack a release from " +
	"https://github.com/microsoft/onnxruntime/releases and set " + Variable + " to its folder"

// A finder lists where the library may be. Its inputs are values so that tests
// can supply them.
type finder struct {
	getenv     func(string) string
	darwin     bool
	executable string   // the folder of the running program
	system     []string // patterns of folders
}

var systemFolders = []string{
	"/usr/local/lib", "/usr/local/lib64", "/usr/lib/*-linux-gnu", "/usr/lib64", "/usr/lib",
	"/opt/homebrew/lib", "/opt/onnxruntime*/lib",
}

// candidates returns what to open, best first: the active Python or conda
// environment, the program's own folder, the loader's path, the system's folders.
// If the user named a place, only that counts. The working directory never does.
func (f finder) candidates() (names []string, setting string) {
	if setting = strings.TrimSpace(f.getenv(Variable)); setting != "" {
		path := setting
		if rest, ok := strings.CutPrefix(path, "~/"); ok {
			path = filepath.Join(f.getenv("HOME"), rest)
		}
		path, _ = filepath.Abs(path) // on failure, the Stat below fails too
		switch info, err := os.Stat(path); {
		case err != nil:
			return nil, setting
		case info.IsDir():
			return append(f.inFolder(path), f.inPrefix(path)...), setting
		}
		return []string{path}, setting
	}
	for _, name := range []string{"VIRTUAL_ENV", "CONDA_PREFIX"} {
		if prefix := f.getenv(name); filepath.IsAbs(prefix) {
			names = append(names, f.inPrefix(prefix)...)
		}
	}
	if f.executable != "" {
		names = append(names, f.inFolder(f.executable)...)
	}
	if f.darwin {
		// Given a bare name, dyld also looks in the working directory.
		for _, dir := range filepath.SplitList(f.getenv("DYLD_LIBRARY_PATH")) {
			if filepath.IsAbs(dir) {
				names = append(names, f.inFolder(dir)...)
			}
		}
	} else {
		names = append(names, "libonnxruntime.so.1", "libonnxruntime.so")
	}
	for _, pattern := range f.system {
		dirs, _ := filepath.Glob(pattern) // the patterns are well formed
		for _, dir := range dirs {
			names = append(names, f.inFolder(dir)...)
		}
	}
	return names, ""
}

// inPrefix looks where conda, a release archive and pip put the library.
func (f finder) inPrefix(prefix string) []string {
	lib := filepath.Join(prefix, "lib")
	names := f.inFolder(lib)
	entries, _ := os.ReadDir(lib) // no folder, no library
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), "python3") {
			names = append(names, f.inFolder(filepath.Join(lib, e.Name(), "site-packages", "onnxruntime", "capi"))...)
		}
	}
	return names
}

// inFolder returns the newest library in dir, or nothing.
func (f finder) inFolder(dir string) []string {
	entries, _ := os.ReadDir(dir) // no folder, no library
	var found []string
	for _, e := range entries {
		if f.isLibrary(e.Name()) {
			found = append(found, e.Name())
		}
	}
	if len(found) == 0 {
		return nil
	}
	newest := slices.MaxFunc(found, func(a, b string) int {
		return cmp.Or(slices.Compare(versionIn(a), versionIn(b)), cmp.Compare(len(b), len(a)))
	})
	return []string{filepath.Join(dir, newest)}
}

func (f finder) isLibrary(name string) bool {
	if f.darwin {
		return strings.HasPrefix(name, "libonnxruntime.") && strings.HasSuffix(name, ".dylib")
	}
	return strings.HasPrefix(name, "libonnxruntime.so")
}

// versionIn returns the numbers in a name such as libonnxruntime.so.1.24.2.
func versionIn(name string) []int {
	var version []int
	for part := range strings.SplitSeq(name, ".") {
		if n, err := strconv.Atoi(part); err == nil {
			version = append(version, n)
		}
	}
	return version
}
