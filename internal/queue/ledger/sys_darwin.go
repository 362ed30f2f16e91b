package ledger

import (
	"errors"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// bootClock counts from the start of the machine, time asleep included.
const bootClock = unix.CLOCK_MONOTONIC

// ioctlUnread is FIONREAD. Where it says 0 for the writing end of a FIFO, only a
// stopped waiter is passed over, and macOS hides no process from that test.
const ioctlUnread = 0x4004667f

// flock stands in for Linux's locks on open file descriptions. A child inherits it too.

func lock(fd int) error { return unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) }

func unlock(fd int) error { return unix.Flock(fd, unix.LOCK_UN) }

// locked takes a shared lock until fd is closed, which other readers do not notice.
func locked(fd int) (bool, error) {
	err := unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB)
	if err == unix.EWOULDBLOCK {
		return true, nil
	}
	return false, err
}

func renameNoReplace(from, to string) error { return unix.RenamexNp(from, to, unix.RENAME_EXCL) }

func makeFIFO(folder dir, folderName, name string) error {
	return unix.Mkfifo(filepath.Join(folder.l.path, folderName, name), 0o600)
}

// remote reports whether other machines may see the file system that holds fd.
func remote(fd int) bool {
	var st unix.Statfs_t
	return unix.Fstatfs(fd, &st) == nil && st.Flags&unix.MNT_LOCAL == 0
}

// macOS has no public locks on ranges that outlast the closing of another descriptor, so
// leases cast no shadow there.

func lockRange(int, int64, int64) error { return errors.ErrUnsupported }

func findLock(int, int64, int64) (lockStart, length int64, found bool) { return 0, 0, false }
