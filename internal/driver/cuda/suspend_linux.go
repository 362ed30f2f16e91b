package cuda

import (
	"time"

	"golang.org/x/sys/unix"
)

// timeSuspended returns how long the machine has slept since it booted.
func timeSuspended() time.Duration {
	var sinceBoot, awake unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &awake) // both clocks always exist
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &sinceBoot)
	return time.Duration(sinceBoot.Nano() - awake.Nano())
}
