package allotment

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/system/cgroup"
)

// A System is all that a [Job] is worked out from.
type System struct {
	Env      Env
	Hostname string
	Files    fs.FS // the whole file system, for a scheduler's list of hosts; may be nil
	CPUs     int   // online in the machine
	Affinity int   // CPUs in the process's mask
	Memory   int64 // installed in the machine; 0 if unknown
	Cgroup   *cgroup.Group
}

// Host returns the System of this process, but with the given environment.
func Host(env []string) System {
	s := System{Env: env, Affinity: affinity(), Cgroup: cgroup.Self(), Files: os.DirFS("/")}
	s.Hostname, _ = os.Hostname() // a host with no name is taken for the job's first
	s.CPUs = max(s.Affinity, onlineCPUs(s.Files))
	s.Memory = machineMemory(s.Cgroup)
	return s
}

// maxHostFile bounds a scheduler's list of hosts, in bytes. It holds a million lines.
const maxHostFile = 64 << 20

// readFile returns the text of the regular file at an absolute path, or "" if there is none.
func (s System) readFile(name string) string {
	name, absolute := strings.CutPrefix(path.Clean(name), "/")
	if !absolute || s.Files == nil {
		return ""
	}
	info, err := fs.Stat(s.Files, name)
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxHostFile {
		return ""
	}
	content, _ := fs.ReadFile(s.Files, name) // the scheduler's plain count serves instead
	return string(content)
}

// onlineCPUs counts Linux's list of CPUs, such as "0-3,8-11".
func onlineCPUs(root fs.FS) int {
	list, err := fs.ReadFile(root, "sys/devices/system/cpu/online")
	if err != nil {
		// Some sandboxes have no /sys.
		info, _ := fs.ReadFile(root, "proc/cpuinfo")
		return max(runtime.NumCPU(), strings.Count("\n"+string(info), "\nprocessor"))
	}
	n := 0
	for r := range strings.SplitSeq(strings.TrimSpace(string(list)), ",") {
		from, to, isRange := strings.Cut(r, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.ParseUint(from, 10, 16)
		last, err2 := strconv.ParseUint(to, 10, 16)
		if err1 == nil && err2 == nil && first <= last {
			n += int(last-first) + 1
		}
	}
	return n
}

func (s System) affinityLimit() Limit {
	if s.Affinity >= s.CPUs {
		return Limit{FromAffinity, 0, "the mask has every CPU"}
	}
	return Limit{FromAffinity, int64(s.Affinity), "CPUs in this process's mask"}
}

// quotaLimit rounds down: a thread more than the quota gets them all throttled.
func (s System) quotaLimit() Limit {
	cpus, file := s.Cgroup.CPUQuota()
	if file == "" {
		return Limit{FromCgroup, 0, "no quota"}
	}
	return Limit{FromCgroup, max(1, int64(min(cpus, math.MaxInt32))), fmt.Sprintf("quota of %.4g in %s", cpus, file)}
}

func (s System) memoryLimit() Limit {
	bytes, file := s.Cgroup.MemoryLimit()
	if file == "" {
		return Limit{FromCgroup, 0, "no limit"}
	}
	return Limit{FromCgroup, bytes, file}
}
