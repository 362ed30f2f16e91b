package jobs

import (
	"os"

	"golang.org/x/sys/unix"
)

func bootID() string {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return hostAsBoot()
	}
	return shortBoot(string(id))
}

// setAside has the disk set n bytes aside from offset on, without making the file longer.
func setAside(file *os.File, offset, n int64) error {
	return os.NewSyscallError("fallocate", unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, offset, n))
}
