//go:build !linux || !amd64

package dirscan

import "golang.org/x/sys/unix"

func lstatAt(dir int, e Entry, st *unix.Stat_t) error {
	return unix.Fstatat(dir, e.Name(), st, unix.AT_SYMLINK_NOFOLLOW)
}
