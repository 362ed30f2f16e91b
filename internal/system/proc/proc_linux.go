package proc

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// hostNamespace is the kernel's PROC_PID_INIT_INO.
const hostNamespace = 0xEFFFFFFC

// namespace is 0 where /proc is missing or belongs to another namespace. Its
// numbers then mean other processes than the caller's do, so none is read.
var namespace = sync.OnceValue(func() uint64 {
	var st unix.Stat_t
	if link, _ := os.Readlink("/proc/self"); link != strconv.Itoa(os.Getpid()) {
		return 0
	}
	if unix.Stat("/proc/self/ns/pid", &st) != nil {
		return hostNamespace // a kernel without namespaces
	}
	return st.Ino
})

// OnHost reports whether the caller is in the machine's first PID namespace,
// whose numbers device drivers use.
func OnHost() bool { return namespace() == hostNamespace }

func path(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }

// read appends a file of /proc to buf[:0] and returns nil if it cannot be read.
func read(pid int, name string, buf []byte) []byte {
	if pid <= 0 || namespace() == 0 {
		return nil
	}
	fd, err := unix.Open(path(pid, name), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	for buf = buf[:0]; ; {
		if len(buf) == cap(buf) {
			buf = append(make([]byte, 0, 2*len(buf)+512), buf...)
		}
		n, err := unix.Read(fd, buf[len(buf):cap(buf)])
		switch {
		case err == unix.EINTR:
		case err != nil:
			return nil
		case n == 0:
			return buf
		default:
			buf = buf[:len(buf)+n]
		}
	}
}

// Stat returns the state of a process.
func Stat(pid int) (Info, bool) {
	var buf [512]byte
	return parseStat(read(pid, "stat", buf[:]))
}

// parseStat reads "pid (name) state ppid ...", where the name may hold anything.
func parseStat(line []byte) (Info, bool) {
	open := bytes.IndexByte(line, '(')
	end := bytes.LastIndexByte(line, ')')
	if open < 0 || end < open {
		return Info{}, false
	}
	f := bytes.Fields(line[end+1:])
	if len(f) < 20 {
		return Info{}, false
	}
	state := f[0][0]
	threads := number(f[17])
	return Info{
		PID:     int(number(line[:open])),
		Parent:  int(number(f[1])),
		Start:   uint64(number(f[19])),
		Name:    string(line[open+1 : end]),
		Stopped: state == 'T',
		Zombie:  (state == 'Z' || state == 'X') && threads <= 1, // threads can outlive the first one
	}, true
}

// number returns the first field of text, or 0.
func number(text []byte) int64 {
	for f := range bytes.FieldsSeq(text) {
		n, _ := strconv.ParseInt(string(f), 10, 64)
		return max(n, 0)
	}
	return 0
}

// field returns what follows "key:" on its line.
func field(text []byte, key string) []byte {
	_, rest, _ := bytes.Cut(text, []byte("\n"+key+":"))
	line, _, _ := bytes.Cut(rest, []byte("\n"))
	return line
}

// startUnit is the unit of a start time: the kernel's USER_HZ is 100 wherever berth runs.
const startUnit = 10 * time.Millisecond

// Now returns the [Info.Start] of a process that starts now.
func Now() uint64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // every kernel that runs Go has this clock
	return uint64(now.Nano() / int64(startUnit))
}

// environment returns the entries with which a process started, or nil if they are private.
func environment(pid int) []string {
	entries := read(pid, "environ", nil)
	if entries == nil {
		return nil
	}
	return strings.Split(string(entries), "\x00")
}

// Owner returns the real user id of a process.
func Owner(pid int) (uid int, ok bool) {
	ids := field(read(pid, "status", nil), "Uid")
	return int(number(ids)), len(ids) > 0
}

// PendingSignals returns the signals that were sent to a process and that it has blocked. Signal
// N is bit N-1.
func PendingSignals(pid int) uint64 {
	mask, _ := strconv.ParseUint(string(bytes.TrimSpace(field(read(pid, "status", nil), "ShdPnd"))), 16, 64)
	return mask
}

func numbered(dir string) []int {
	f, err := os.Open(dir)
	if err != nil {
		return nil
	}
	defer f.Close()
	names, _ := f.Readdirnames(-1) // a process that ends midway leaves a shorter list
	var pids []int
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

func all() []int { return numbered("/proc") }

var listsChildren = sync.OnceValue(func() bool {
	return unix.Access("/proc/thread-self/children", unix.R_OK) == nil
})

func childLister() func(pid int) []int {
	if !listsChildren() {
		return childrenByScan()
	}
	return func(pid int) (children []int) {
		var buf [256]byte
		for _, thread := range numbered(path(pid, "task")) {
			for f := range bytes.FieldsSeq(read(pid, "task/"+strconv.Itoa(thread)+"/children", buf[:])) {
				children = append(children, int(number(f)))
			}
		}
		return children
	}
}

// translated remembers the answers of translate. Neither kind can change: a
// process keeps its pids, and one that is not there now will never be.
var translated struct {
	sync.Mutex
	pids map[ID]int
}

// translate finds a process of another namespace by its innermost pid and its
// start time, and returns 0 unless exactly one matches.
func translate(id ID) int {
	translated.Lock()
	defer translated.Unlock()
	if pid, ok := translated.pids[id]; ok {
		return pid
	}
	found, matches := 0, 0
	for _, pid := range all() {
		if info, ok := Stat(pid); !ok || info.Start != id.Start {
			continue
		}
		var st unix.Stat_t
		if unix.Stat(path(pid, "ns/pid"), &st) == nil && st.Ino != id.NS {
			continue // only its own user may ask, so a refusal proves nothing
		}
		pids := bytes.Fields(field(read(pid, "status", nil), "NSpid"))
		if len(pids) > 1 && number(pids[len(pids)-1]) == int64(id.PID) {
			found, matches = pid, matches+1
		}
	}
	if matches != 1 {
		found = 0
	}
	if translated.pids == nil || len(translated.pids) >= 4096 {
		translated.pids = map[ID]int{}
	}
	translated.pids[id] = found
	return found
}

// Memory bounds the host memory that the processes hold together, leaving out
// file pages, which the kernel can take back. Forked processes share pages, so
// the sum of their sizes is only the upper bound. The lower bound counts each
// page once; for another user's processes it is the size of the largest.
func Memory(pids []int) (least, most int64, ok bool) {
	var buf [2048]byte
	for _, pid := range pids {
		status := read(pid, "status", buf[:])
		n := (number(field(status, "RssAnon")) + number(field(status, "RssShmem"))) << 10
		least = max(least, n)
		most += n
	}
	// Shares cost the kernel a walk of the page tables: ask only when they matter.
	if most-least > max(4<<20, most/32) {
		var shares int64
		for _, pid := range pids {
			rollup := read(pid, "smaps_rollup", buf[:])
			shares += (number(field(rollup, "Pss_Anon")) + number(field(rollup, "Pss_Shmem"))) << 10
		}
		least = min(max(least, shares), most)
	}
	return least, most, namespace() != 0
}

// Maps reports whether a process has mapped a file whose path contains name.
// Only its own user may know.
func Maps(pid int, name string) (mapped, known bool) {
	maps := read(pid, "maps", nil)
	return bytes.Contains(maps, []byte(name)), maps != nil
}
