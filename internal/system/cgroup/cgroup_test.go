package cgroup

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/rogpeppe/go-internal/txtar"
)

const gib = 1 << 30

// tree returns a file system from testdata, with some files changed.
func tree(t testing.TB, name string, changes ...string) fs.FS {
	t.Helper()
	archive, err := txtar.ParseFile(filepath.Join("testdata", name+".txtar"))
	if err != nil {
		t.Fatal(err)
	}
	files := fstest.MapFS{"proc/meminfo": {Data: []byte("MemTotal:       268435456 kB\nMemFree:  1048576 kB\nMemAvailable:   209715200 kB\n")}}
	for _, f := range archive.Files {
		files[f.Name] = &fstest.MapFile{Data: f.Data}
	}
	for _, change := range changes {
		name, content, _ := strings.Cut(change, "=")
		if !strings.HasPrefix(name, "proc/") {
			name = "sys/fs/cgroup/" + name
		}
		files[name] = &fstest.MapFile{Data: []byte(content)}
	}
	return files
}

func TestCPUQuota(t *testing.T) {
	for _, c := range []struct {
		name, tree string
		changes    []string
		cpus       float64
		file       string
	}{
		{"a parent's limit binds an unlimited leaf", "v2", nil, 2, "job/cpu.max"},
		{"a leaf asks for more than its parent has", "v2", []string{"job/step/cpu.max=800000 100000"}, 2, "job/cpu.max"},
		{"a tighter leaf", "v2", []string{"job/step/cpu.max=25000 50000"}, 0.5, "job/step/cpu.max"},
		{"no quota", "v2", []string{"job/cpu.max=max 100000"}, 0, ""},
		{"a period of zero", "v2", []string{"job/cpu.max=1 0"}, 0, ""},
		{"junk", "v2", []string{"job/cpu.max=\x00"}, 0, ""},
		{"a container's own namespace", "v2", []string{"proc/self/cgroup=0::/", "cpu.max=250000 100000"}, 2.5, "cpu.max"},
		{"a group outside the namespace", "v2", []string{"proc/self/cgroup=0::/../job", "cpu.max=100000 100000"}, 0, ""},
		{"a colon in the name", "v2", []string{"proc/self/cgroup=0::/a:b", "a:b/cpu.max=300000 100000"}, 3, "a:b/cpu.max"},
		{"a space in the mount point", "v2", []string{`proc/self/mountinfo=1 0 0:1 / /sys/fs/cgroup/a\040b rw - cgroup2 none rw`, "a b/job/cpu.max=400000 100000"}, 4, "a b/job/cpu.max"},
		{"a mount of a namesake", "v2", []string{"proc/self/mountinfo=1 0 0:1 /jo /sys/fs/cgroup rw - cgroup2 none rw", "cpu.max=1 1"}, 0, ""},
		{"no mounts", "v2", []string{"proc/self/mountinfo="}, 0, ""},
		{"v1 in a container, beside cpuset", "v1", nil, 1.5, "cpu,cpuacct/cpu.cfs_quota_us"},
		{"v1 without a quota", "v1", []string{"cpu,cpuacct/cpu.cfs_quota_us=-1"}, 0, ""},
		{"hybrid with cpu on v1", "hybrid", nil, 3, "cpu/job/cpu.cfs_quota_us"},
		{"hybrid with cpu on v2", "hybrid", []string{"proc/self/cgroup=4:memory:/job/step\n0::/job"}, 1, "unified/job/cpu.max"},
	} {
		cpus, file := Open(tree(t, c.tree, c.changes...)).CPUQuota()
		if cpus != c.cpus || strings.TrimPrefix(file, "/sys/fs/cgroup/") != c.file {
			t.Errorf("%s: got %v from %q; want %v from %q", c.name, cpus, file, c.cpus, c.file)
		}
	}
}

func TestMemory(t *testing.T) {
	for _, c := range []struct {
		name, tree       string
		changes          []string
		total, available int64
		file             string
	}{
		{"page cache is available, tmpfs is not", "v2", nil, 32, 23, "job/memory.max"},
		{"cache that was read twice", "v2", []string{"job/memory.stat=inactive_file 0\nactive_file 22548578304"}, 32, 23, "job/memory.max"},
		{"high below max", "v2", []string{"job/memory.high=17179869184"}, 16, 7, "job/memory.high"},
		{"usage above high", "v2", []string{"job/memory.high=1073741824"}, 1, 0, "job/memory.high"},
		{"siblings have filled the parent", "v2", []string{"job/step/memory.max=30064771072"}, 28, 23, "job/step/memory.max"},
		{"the machine is fuller than the group", "v2", []string{"proc/meminfo=MemTotal: 268435456 kB\nMemAvailable: 2097152 kB"}, 32, 2, "job/memory.max"},
		{"no limit", "v2", []string{"job/memory.max=max"}, 256, 200, ""},
		{"no MemAvailable", "v2", []string{"job/memory.max=max", "proc/meminfo=MemTotal: 8388608 kB\nMemFree: 1048576 kB\nInactive(file): 2097152 kB"}, 8, 3, ""},
		{"v1 counts the whole subtree's cache", "v1", nil, 8, 5, "memory/memory.limit_in_bytes"},
		{"v1 under a parent that it cannot see", "v1", []string{"memory/memory.limit_in_bytes=9223372036854771712"}, 8, 5, "memory/memory.stat"},
		{"hybrid", "hybrid", nil, 4, 3, "memory/job/memory.limit_in_bytes"},
	} {
		g := Open(tree(t, c.tree, c.changes...))
		total, available, err := g.Memory()
		_, file := g.MemoryLimit()
		if err != nil || total != c.total*gib || available != c.available*gib || strings.TrimPrefix(file, "/sys/fs/cgroup/") != c.file {
			t.Errorf("%s: got %d of %d from %q, %v; want %d of %d GiB from %q", c.name, available, total, file, err, c.available, c.total, c.file)
		}
	}
}

func TestRecordedTrees(t *testing.T) {
	for _, name := range []string{"linux6.1-v1", "linux6.1-v2"} {
		g := Open(tree(t, name))
		cpus, _ := g.CPUQuota()
		total, available, err := g.Memory()
		// The tmpfs and a few small processes are in use; the page cache is not.
		if cpus != 2.5 || total != 256<<20 || available < 184<<20 || available > 192<<20 || err != nil {
			t.Errorf("%s: %v CPUs, %d of %d bytes, %v", name, cpus, available, total, err)
		}
	}
}

func TestWithoutProc(t *testing.T) {
	g := Open(os.DirFS(t.TempDir()))
	if cpus, _ := g.CPUQuota(); cpus != 0 {
		t.Errorf("quota %v", cpus)
	}
	if _, _, err := g.Memory(); err == nil || !strings.Contains(err.Error(), "/proc/meminfo") {
		t.Errorf("got %v; want an error that names the file", err)
	}
}

func FuzzFiles(f *testing.F) {
	f.Add("0::/job/step", "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 none rw", "1 2", "active_file 9223372036854775807\ninactive_file 5")
	f.Fuzz(func(t *testing.T, membership, mounts, limit, stat string) {
		g := Open(tree(t, "v2", "proc/self/cgroup="+membership, "proc/self/mountinfo="+mounts,
			"job/cpu.max="+limit, "job/memory.high="+limit, "job/memory.stat="+stat))
		cpus, _ := g.CPUQuota()
		total, available, err := g.Memory()
		if cpus < 0 || err != nil || total <= 0 || available < 0 || available > total {
			t.Errorf("%v CPUs, %d of %d bytes, %v", cpus, available, total, err)
		}
	})
}
