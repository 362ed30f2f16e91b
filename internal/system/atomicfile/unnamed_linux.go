package atomicfile

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// createUnnamed returns a file in dir that has no name yet and calls itself
// label, or nil where such a file cannot be made or could not be named later.
func createUnnamed(dir, label string) *os.File {
	fd, err := unix.Open(dir, unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC, 0o666)
	if err != nil {
		return nil
	}
	f := os.NewFile(uintptr(fd), label)
	if _, err := os.Stat(procPath(f)); err != nil {
		_ = f.Close()
		return nil
	}
	return f
}

// linkUnnamed names a file from createUnnamed. It fails if path exists.
func linkUnnamed(f *os.File, path string) error {
	return unix.Linkat(unix.AT_FDCWD, procPath(f), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
}

func procPath(f *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) }
