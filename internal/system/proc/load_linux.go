package proc

import (
	"bytes"
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime returns the time for which all threads of a process have run.
func CPUTime(pid int) (time.Duration, bool) {
	var buf [512]byte
	line := read(pid, "stat", buf[:])
	fields := bytes.Fields(line[bytes.LastIndexByte(line, ')')+1:])
	if len(fields) < 13 {
		return 0, false
	}
	return time.Duration(number(fields[11])+number(fields[12])) * startUnit, true
}

// LoadAverage returns how many processes wanted to run, on average over the last minute.
func LoadAverage() (float64, bool) {
	var info unix.Sysinfo_t
	err := unix.Sysinfo(&info)
	return float64(info.Loads[0]) / (1 << unix.SI_LOAD_SHIFT), err == nil
}
