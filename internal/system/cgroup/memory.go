package cgroup

import (
	"errors"
	"path"
	"strings"
)

// unlimited is below cgroup v1's "no limit" for every page size, and above any
// real limit.
const unlimited = 1 << 62

// A limit bounds the memory charged to the group in dir.
type limit struct {
	dir, name string
	bytes     int64
}

// MemoryLimit returns the tightest memory limit in bytes and the file that
// sets it. Without a limit it returns 0 and "".
func (g *Group) MemoryLimit() (bytes int64, file string) {
	for _, l := range g.limits() {
		if file == "" || l.bytes < bytes {
			bytes = l.bytes
			file = path.Join("/", l.dir, l.name)
		}
	}
	return bytes, file
}

// MachineMemory returns the machine's memory and how much of it could be
// allocated now, whatever the limits. It fails where there is no /proc/meminfo.
func (g *Group) MachineMemory() (total, available int64, err error) {
	info := g.read("proc", "meminfo")
	total, ok := field(info, "MemTotal:")
	if !ok || total == 0 || total >= unlimited>>10 {
		return 0, 0, errors.New("cgroup: cannot read the machine's memory from /proc/meminfo; is /proc mounted?")
	}
	available, ok = field(info, "MemAvailable:")
	if !ok {
		available = sum(info, "MemFree:", "Active(file):", "Inactive(file):")
	}
	return total << 10, min(available, total) << 10, nil
}

// Memory returns the most memory that the process may ever use and how much
// more it could take now: the least that the machine and each limited ancestor
// have left. Page cache that the kernel can reclaim counts as available; tmpfs
// and shared memory do not.
func (g *Group) Memory() (total, available int64, err error) {
	machine, available, err := g.MachineMemory()
	if err != nil {
		return 0, 0, err
	}
	total = machine
	for _, l := range g.limits() {
		if l.bytes < machine {
			total = min(total, l.bytes)
			available = min(available, max(0, l.bytes-g.used(l.dir)))
		}
	}
	return total, available, nil
}

// OOMKills returns a count that rises each time the kernel kills a process of this group for
// lack of memory. Without a memory controller it counts those of the whole machine.
func (g *Group) OOMKills() int64 {
	name := "memory.events"
	if g.memory.v1 {
		name = "memory.oom_control"
	}
	for _, dir := range g.memory.dirs {
		if kills, ok := field(g.read(dir, name), "oom_kill"); ok {
			return kills
		}
	}
	kills, _ := field(g.read("proc", "vmstat"), "oom_kill")
	return kills
}

// limits returns the memory limit of each group in the chain that has one.
func (g *Group) limits() []limit {
	names := []string{"memory.max", "memory.high"}
	if g.memory.v1 {
		names = []string{"memory.limit_in_bytes"}
	}
	var limits []limit
	tightest := int64(unlimited)
	for _, dir := range g.memory.dirs {
		l := limit{dir: dir, bytes: unlimited}
		for _, name := range names {
			if n, ok := number(g.read(dir, name)); ok && n > 0 && n < l.bytes {
				l.name, l.bytes = name, n
			}
		}
		if l.name != "" {
			limits = append(limits, l)
			tightest = min(tightest, l.bytes)
		}
	}
	// v1 also reports the limit of ancestors that a container cannot see.
	if dirs := g.memory.dirs; g.memory.v1 && len(dirs) > 0 {
		if n, ok := field(g.read(dirs[0], "memory.stat"), "hierarchical_memory_limit"); ok && n > 0 && n < tightest {
			limits = append(limits, limit{dirs[0], "memory.stat", n})
		}
	}
	return limits
}

// used returns the memory charged to the group in dir that cannot be reclaimed.
func (g *Group) used(dir string) int64 {
	name, active, inactive := "memory.current", "active_file", "inactive_file"
	if g.memory.v1 {
		name, active, inactive = "memory.usage_in_bytes", "total_active_file", "total_inactive_file"
	}
	usage, _ := number(g.read(dir, name))
	return max(0, usage-sum(g.read(dir, "memory.stat"), active, inactive))
}

// field returns the number after key in a file of "key number" lines.
func field(content, key string) (int64, bool) {
	for line := range strings.Lines(content) {
		if rest, ok := strings.CutPrefix(line, key); ok && strings.HasPrefix(rest, " ") {
			value, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			return number(value)
		}
	}
	return 0, false
}

// sum adds up fields, without overflow; a missing one counts as 0.
func sum(content string, keys ...string) (total int64) {
	for _, key := range keys {
		n, _ := field(content, key)
		total += min(n, unlimited-total)
	}
	return total
}
