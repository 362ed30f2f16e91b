package jobs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

func bootID() string {
	id, err := unix.Sysctl("kern.bootsessionuuid")
	if err != nil {
		return hostAsBoot()
	}
	return shortBoot(id)
}

func setAside(*os.File, int64, int64) error { return errors.ErrUnsupported }
