package proc

import (
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime is unknown on macOS.
func CPUTime(int) (time.Duration, bool) { return 0, false }

// LoadAverage returns how many processes wanted to run, on average over the last minute.
func LoadAverage() (float64, bool) {
	// A struct loadavg: three 32-bit averages, padding, and their 64-bit scale.
	raw, err := unix.SysctlRaw("vm.loadavg")
	if err != nil || len(raw) < 24 {
		return 0, false
	}
	return float64(binary.NativeEndian.Uint32(raw)) / float64(max(1, binary.NativeEndian.Uint64(raw[16:]))), true
}
