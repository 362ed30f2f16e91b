package ledger

import (
	"time"

	"golang.org/x/sys/unix"
)

// An Instant is a time in nanoseconds since the machine started. All its processes agree
// on it and nobody can set it, so places in line go by it. Zero means no time.
type Instant int64

// Now returns the present instant.
func Now() Instant {
	var now unix.Timespec
	_ = unix.ClockGettime(bootClock, &now) // every kernel that runs Go has this clock
	return Instant(now.Nano())
}

// Sub returns the time since earlier, or 0 if that is later, as it can be after a restart.
func (i Instant) Sub(earlier Instant) time.Duration { return time.Duration(max(i-earlier, 0)) }
