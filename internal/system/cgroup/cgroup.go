// Package cgroup reads the CPU and memory limits that Linux control groups
// put on this process.
//
// Each controller belongs to one hierarchy: its own under cgroup v1, the
// unified one under v2, and either on a hybrid system. A limit on any ancestor
// binds the process, so every answer is the tightest one from the process's
// group up to the highest group that is mounted. A file that is missing or
// cannot be understood sets no limit.
package cgroup

import (
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A Group is the place of one process in the cgroup hierarchies. The place is
// found once; limits and usage are read at each call. It is safe for
// concurrent use.
type Group struct {
	root        fs.FS
	cpu, memory chain
}

// A chain is the directories of a group and its visible ancestors, leaf first.
type chain struct {
	dirs []string
	v1   bool
}

// Self returns the Group of this process. Without cgroups it has no limits.
func Self() *Group { return open(os.DirFS("/"), ownMounts) }

// ownMounts are read once, since the list can be long and a process may ask several times as it starts.
var ownMounts = sync.OnceValue(func() []mount { return mountsIn(os.DirFS("/")) })

func mountsIn(root fs.FS) []mount {
	g := Group{root: root}
	return parseMounts(g.read("proc/self", "mountinfo"))
}

// Open returns the Group that proc/self describes in root, which stands for
// the whole file system.
func Open(root fs.FS) *Group {
	return open(root, func() []mount { return mountsIn(root) })
}

func open(root fs.FS, readMounts func() []mount) *Group {
	g := &Group{root: root}
	if membership := g.read("proc/self", "cgroup"); membership != "" {
		mounts := readMounts()
		g.cpu = findChain("cpu", membership, mounts)
		g.memory = findChain("memory", membership, mounts)
	}
	return g
}

// CPUQuota returns the tightest quota, in CPUs, and the file that sets it.
// Without a quota it returns 0 and "".
func (g *Group) CPUQuota() (cpus float64, file string) {
	for _, dir := range g.cpu.dirs {
		var name, quota, period string
		if g.cpu.v1 {
			name = "cpu.cfs_quota_us"
			quota = g.read(dir, name)
			period = g.read(dir, "cpu.cfs_period_us")
		} else {
			name = "cpu.max"
			quota, period, _ = strings.Cut(g.read(dir, name), " ")
		}
		q, _ := number(quota)
		p, _ := number(period)
		if q == 0 || p == 0 {
			continue
		}
		if n := float64(q) / float64(p); file == "" || n < cpus {
			cpus = n
			file = path.Join("/", dir, name)
		}
	}
	return cpus, file
}

// read returns the trimmed content of a file, or "" if it cannot be read.
func (g *Group) read(dir, name string) string {
	b, err := fs.ReadFile(g.root, path.Join(dir, name))
	if err != nil {
		return ""
	}
	return strings.TrimSpace(string(b))
}

// number parses a count. It refuses "max" and -1, which both mean no limit.
func number(s string) (int64, bool) {
	n, err := strconv.ParseInt(s, 10, 64)
	if err != nil || n < 0 {
		return 0, false
	}
	return n, true
}

// A mount shows the subtree root of a hierarchy at the directory point.
type mount struct {
	root, point string
	controllers []string // nil under v2
}

// parseMounts picks the cgroup mounts out of a mountinfo file; see proc(5).
func parseMounts(mountinfo string) []mount {
	var mounts []mount
	for line := range strings.Lines(mountinfo) {
		before, after, ok := strings.Cut(line, " - cgroup")
		if !ok {
			continue
		}
		place := strings.Fields(before)
		kind := strings.Fields("cgroup" + after)
		if len(place) < 5 {
			continue
		}
		m := mount{root: unescape(place[3]), point: unescape(place[4])}
		if kind[0] == "cgroup" {
			m.controllers = strings.Split(kind[len(kind)-1], ",")
		}
		// A later mount hides an earlier one at the same point.
		mounts = slices.DeleteFunc(mounts, func(o mount) bool { return o.point == m.point })
		mounts = append(mounts, m)
	}
	return mounts
}

// unescape undoes the octal escapes of mountinfo.
func unescape(s string) string {
	if !strings.Contains(s, `\`) {
		return s
	}
	return strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace(s)
}

// findChain locates the process's group for one controller, through the mount
// that shows most of its ancestors.
func findChain(controller, membership string, mounts []mount) chain {
	group, v1 := groupOf(controller, membership)
	best := chain{v1: v1}
	if group == "" {
		return best
	}
	for _, m := range mounts {
		if !m.shows(controller, v1) {
			continue
		}
		if dirs := m.ancestry(group); len(dirs) > len(best.dirs) {
			best.dirs = dirs
		}
	}
	return best
}

// shows reports whether m is a mount of the hierarchy that a controller belongs to.
func (m mount) shows(controller string, v1 bool) bool {
	if v1 {
		return slices.Contains(m.controllers, controller)
	}
	return m.controllers == nil
}

// groupOf returns the process's group for a controller, from the content of
// /proc/self/cgroup. A controller bound to v1 is absent from v2.
func groupOf(controller, membership string) (group string, v1 bool) {
	for line := range strings.Lines(membership) {
		f := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		switch {
		case len(f) < 3:
		case slices.Contains(strings.Split(f[1], ","), controller):
			return f[2], true
		case f[0] == "0" && f[1] == "":
			group = f[2]
		}
	}
	return group, false
}

// ancestry returns the directories under which m shows group and its
// ancestors, leaf first, or nil if the group lies outside the mount.
func (m mount) ancestry(group string) []string {
	below, ok := strings.CutPrefix(group+"/", strings.TrimSuffix(m.root, "/")+"/")
	if !ok {
		return nil
	}
	dirs := []string{path.Join(".", m.point)}
	for name := range strings.SplitSeq(below, "/") {
		switch name {
		case "":
		case "..": // outside this process's cgroup namespace
			return nil
		default:
			dirs = append(dirs, path.Join(dirs[len(dirs)-1], name))
		}
	}
	slices.Reverse(dirs)
	return dirs
}
