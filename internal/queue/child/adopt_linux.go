package child

import (
	"errors"

	"golang.org/x/sys/unix"
)

// adoptOrphans keeps the command's descendants below this process when their
// parents end, so that their memory still counts as the job's and Terminate finds them.
func adoptOrphans() { _ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) }

// isChildless reports whether this process is known to have no child, adopted or its own.
func isChildless() bool {
	var info unix.Siginfo
	return errors.Is(unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil), unix.ECHILD)
}
