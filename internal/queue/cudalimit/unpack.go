package cudalimit

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/atomicfile"
)

//go:embed lib
var embedded embed.FS

var libraryNames = []string{"audit.so", "libcuda.so.1", "libnvidia-ml.so.1"}

func auditPath(dir string) string { return filepath.Join(dir, libraryNames[0]) }

// libraryFolders returns the places for the libraries, best first. They stay there, since a process
// that outlives its job still loads them.
func libraryFolders() []string {
	var folders []string
	if cache, err := os.UserCacheDir(); err == nil {
		folders = append(folders, filepath.Join(cache, "berth"))
	}
	own := "berth-" + strconv.Itoa(os.Getuid())
	return append(folders, filepath.Join("/var/tmp", own), filepath.Join(os.TempDir(), own))
}

// unpack writes the libraries below the first of the folders from which they can be run.
func unpack(folders []string) (dir string, err error) {
	if runtime.GOOS != "linux" {
		return "", errors.New("CUDA can be limited on Linux only")
	}
	libraries := map[string][]byte{}
	sum := sha256.New()
	for _, name := range libraryNames {
		libraries[name], err = embedded.ReadFile(path.Join("lib", runtime.GOARCH, name))
		if err != nil {
			return "", fmt.Errorf("CUDA can be limited on amd64 and arm64 only, and this is %s", runtime.GOARCH)
		}
		sum.Write(libraries[name])
	}

	var reasons []string
	for _, folder := range folders {
		dir = filepath.Join(folder, fmt.Sprintf("cudalimit-%x", sum.Sum(nil)[:6]))
		if err = install(dir, libraries); err == nil {
			return dir, nil
		}
		reasons = append(reasons, err.Error())
	}
	return "", fmt.Errorf("there is nowhere to put the library that limits CUDA (%s); set XDG_CACHE_HOME to a folder of yours",
		strings.Join(reasons, "; "))
}

func install(dir string, libraries map[string][]byte) error {
	if !filepath.IsAbs(dir) || strings.ContainsAny(dir, ":$") || len(dir) > maxFolderLength {
		return fmt.Errorf("the loader cannot be given the path %s", dir)
	}
	for _, folder := range []string{filepath.Dir(dir), dir} {
		if err := makeOwnFolder(folder); err != nil {
			return err
		}
	}
	for name, content := range libraries {
		if err := writeUnlessSame(filepath.Join(dir, name), content); err != nil {
			return err
		}
	}
	if unix.Access(auditPath(dir), unix.X_OK) != nil {
		return fmt.Errorf("%s is mounted noexec", dir)
	}
	return nil
}

// glibc passes over an entry of LD_AUDIT that has 255 bytes or more.
const maxFolderLength = 240

// makeOwnFolder refuses a folder that another user could have put libraries in.
func makeOwnFolder(folder string) error {
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	info, err := os.Lstat(folder)
	if err != nil {
		return err
	}
	owner := int(info.Sys().(*syscall.Stat_t).Uid)
	if !info.IsDir() || owner != os.Getuid() || info.Mode().Perm()&0o022 != 0 {
		return fmt.Errorf("%s is not a folder that only you can write", folder)
	}
	return nil
}

// writeUnlessSame never writes in place, since a running job may have the file mapped.
func writeUnlessSame(name string, content []byte) error {
	if old, err := os.ReadFile(name); err == nil && bytes.Equal(old, content) {
		return nil
	}
	return atomicfile.Write(name, func(f *os.File) error {
		_, err := f.Write(content)
		return errors.Join(err, f.Chmod(0o700))
	})
}
