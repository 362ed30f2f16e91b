package ledger

import "golang.org/x/sys/unix"

// bootClock counts from the start of the machine, time asleep included.
const bootClock = unix.CLOCK_BOOTTIME

const ioctlUnread = unix.TIOCINQ // FIONREAD

// The lock belongs to the open file description, so a child inherits it, and only
// a process that may write the file can take it.

func lock(fd int) error {
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
}

func unlock(fd int) error {
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK})
}

// locked takes nothing. It asks about a read lock, so readers' locks do not count.
func locked(fd int) (bool, error) {
	query := unix.Flock_t{Type: unix.F_RDLCK}
	err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &query)
	return query.Type != unix.F_UNLCK, err
}

func renameNoReplace(from, to string) error {
	err := unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, unix.RENAME_NOREPLACE)
	if err == unix.EINVAL || err == unix.ENOSYS {
		return unix.Rename(from, to) // which can replace a directory only while it is empty
	}
	return err
}

func makeFIFO(folder dir, _, name string) error { return unix.Mkfifoat(folder.fd, name, 0o600) }

// remote reports whether other machines may see the file system that holds fd.
func remote(fd int) bool {
	const lustre, gpfs, beegfs = 0x0bd00bd0, 0x47504653, 0x19830326
	var st unix.Statfs_t
	if unix.Fstatfs(fd, &st) != nil {
		return false
	}
	switch uint32(st.Type) {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, lustre, gpfs, beegfs:
		return true
	}
	return false
}

// lockRange takes a shared lock on some bytes, which need not exist.
func lockRange(fd int, start, length int64) error {
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK, Start: start, Len: length})
}

// findLock returns one of the locks that others hold on the bytes from start to end.
func findLock(fd int, start, end int64) (lockStart, length int64, found bool) {
	query := unix.Flock_t{Type: unix.F_WRLCK, Start: start, Len: end - start}
	err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, &query)
	return query.Start, query.Len, err == nil && query.Type != unix.F_UNLCK
}
