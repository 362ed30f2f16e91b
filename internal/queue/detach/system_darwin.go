package detach

import "golang.org/x/sys/unix"

const bytesInPipe = 0x4004667f // FIONREAD

func niceness() int {
	nice, _ := unix.Getpriority(unix.PRIO_PROCESS, 0)
	return nice
}

func affinity() []int { return nil }

func setAffinity([]int) {}

// CheckRoom returns nil: threads do not count toward ulimit -u here, and a refused fork is an ordinary error.
func CheckRoom() error { return nil }
