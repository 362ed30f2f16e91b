package child

import "golang.org/x/sys/unix"

// adoptOrphans keeps the command's descendants below this process when their
// parents end, so that their memory still counts as the job's and Terminate finds them.
func adoptOrphans() { _ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) }
