package run

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/testenv"
)

func TestMain(m *testing.M) {
	// Children get the default action for a caught signal, however the tests were started.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGINT)
	m.Run()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A machine is a private ledger and private simulated GPUs, used through the built command.
type machine struct {
	t      *testing.T
	dir    string
	env    []string
	cgroup string // which every shell joins, if not empty
	made   int
}

// newMachine takes the sizes of the GPUs, or "" for none. With shared, other users can use it.
func newMachine(t *testing.T, gpus string, shared ...bool) *machine {
	m := &machine{t: t}
	berth, sim := testenv.Berth(t), ""
	if gpus != "" {
		sim = testenv.CUDASim(t)
	}
	place := os.Symlink
	if len(shared) == 0 {
		m.dir = t.TempDir()
	} else {
		if os.Geteuid() != 0 {
			t.Skip("only root can act as other users")
		}
		var err error
		m.dir, err = os.MkdirTemp("/tmp", "berth-users-") // $TMPDIR may be private
		check(t, err)
		t.Cleanup(func() { _ = os.RemoveAll(m.dir) })
		check(t, os.Chmod(m.dir, 0o777|os.ModeSticky))
		place = copyProgram
	}
	bin := m.mkdir("bin", 0o755)
	check(t, place(berth, filepath.Join(bin, "berth")))
	m.env = []string{"PATH=" + bin + ":/usr/bin:/bin", ledger.EnvDir + "=" + m.path("ledger")}
	if gpus == "" {
		m.env = append(m.env, "CUDA_VISIBLE_DEVICES=")
	} else {
		files, err := os.ReadDir(sim)
		check(t, err)
		for _, f := range files {
			check(t, place(filepath.Join(sim, f.Name()), filepath.Join(bin, f.Name())))
		}
		m.env = append(m.env, "LD_LIBRARY_PATH="+bin, "CUDASIM_DEVICES="+gpus, "CUDA_DEVICE_ORDER=PCI_BUS_ID",
			"CUDASIM_STATE="+m.mkdir("gpus", 0o777))
		if len(shared) > 0 {
			m.sh("hog 1MiB 0").exits(0) // makes the shared state
		}
	}
	t.Cleanup(m.powerOff)
	return m
}

// processes returns those that the machine's shells have started, directly or not.
func (m *machine) processes() (pids []int) {
	for _, members := range sessions() {
		for _, pid := range members {
			env, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
			if strings.Contains(string(env), m.path("bin")+":") && alive(pid) { // in PATH
				pids = append(pids, pid)
			}
		}
	}
	slices.Sort(pids)
	return pids
}

// helpers returns the machine's dispatchers or its wrappers of detached jobs, or for "" both.
func (m *machine) helpers(command string) []int {
	return slices.DeleteFunc(m.processes(), func(pid int) bool {
		if isBareFork(pid) {
			return true
		}
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		args := append(strings.Split(string(line), "\x00"), "")
		isHelper := args[1] == DispatchCommand || args[1] == WrapCommand
		return !isHelper || (command != "" && args[1] != command)
	})
}

// isBareFork reports whether a process has yet to run its own program, and so still looks like its parent.
func isBareFork(pid int) bool {
	const flagsField, forkedWithoutExec = 6, 0x40
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	return len(fields) > flagsField && testenv.Must(strconv.Atoi(fields[flagsField]))&forkedWithoutExec != 0
}

// powerOff kills everything at once, detached jobs too, so that none can record another's end.
func (m *machine) powerOff() {
	testenv.Eventually(m.t, "the machine's processes to end", func() bool {
		pids := m.processes()
		for _, pid := range slices.Concat(m.helpers(""), pids) {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
		return len(pids) == 0 && len(m.jobs()) == 0
	})
}

// copyProgram leaves the copying to another process: a descriptor open for writing here could
// be inherited for a moment by another test's child, and make the file busy.
func copyProgram(from, to string) error { return exec.Command("install", "-m755", from, to).Run() }

func (m *machine) path(name string) string { return filepath.Join(m.dir, name) }

func (m *machine) mkdir(name string, mode os.FileMode) string {
	check(m.t, os.Mkdir(m.path(name), mode))
	check(m.t, os.Chmod(m.path(name), mode))
	return m.path(name)
}

func (m *machine) jobs() []ledger.Job {
	jobs, err := ledger.New(m.path("ledger"), nil).Jobs()
	check(m.t, err)
	return jobs
}

// await returns the job with a name once it is waiting, or running its command.
func (m *machine) await(name string, state ledger.State) (found ledger.Job) {
	m.t.Helper()
	testenv.Eventually(m.t, fmt.Sprintf("%s to be %s", name, state), func() bool {
		return slices.ContainsFunc(m.jobs(), func(j ledger.Job) bool {
			found = j
			return j.Name == name && j.State == state && (state == ledger.Waiting || j.PID != 0)
		})
	})
	return found
}

// A gpu is a device as berth top --json lists it.
type gpu struct {
	Device, UUID string
	Used         int64 `json:"used_bytes"`
}

func (m *machine) gpus() []gpu {
	var top struct{ Devices []gpu }
	check(m.t, json.Unmarshal([]byte(m.sh("berth top --json").exits(0).stdout()), &top))
	return slices.DeleteFunc(top.Devices, func(d gpu) bool { return d.Device == "cpu" })
}

// A user is a Unix user without an account.
type user struct {
	uid   uint32
	umask string
}

var labUsers = []user{{61001, "022"}, {61002, "077"}, {61003, "007"}}

// A shell is a line of sh in a session of its own, which lasts until the test ends.
type shell struct {
	t     *testing.T
	line  string
	pid   int
	stdin io.WriteCloser
	out   string // the stem of the files that take its output
	cmd   *exec.Cmd
}

func (m *machine) sh(format string, args ...any) *shell { return m.as(nil, format, args...) }

func (m *machine) as(u *user, format string, args ...any) *shell {
	m.made++
	s := &shell{t: m.t, line: fmt.Sprintf(format, args...), out: m.path(fmt.Sprintf("out%d", m.made))}
	prefix, home := "", m.path("home")
	attr := &syscall.SysProcAttr{Setsid: true}
	if m.cgroup != "" {
		prefix = "read joined; "
	}
	if u != nil {
		attr.Credential = &syscall.Credential{Uid: u.uid, Gid: u.uid}
		prefix, home = prefix+"umask "+u.umask+"; ", m.path(fmt.Sprint("home", u.uid))
	}
	s.cmd = exec.Command("/bin/sh", "-c", prefix+s.line)
	s.cmd.Dir, s.cmd.Env, s.cmd.SysProcAttr = m.dir, append(slices.Clone(m.env), "HOME="+home), attr
	var err error
	s.stdin, err = s.cmd.StdinPipe()
	check(m.t, err)
	for suffix, w := range map[string]*io.Writer{".1": &s.cmd.Stdout, ".2": &s.cmd.Stderr} {
		f, err := os.Create(s.out + suffix)
		check(m.t, err)
		defer f.Close()
		*w = f
	}
	check(m.t, s.cmd.Start())
	s.pid = s.cmd.Process.Pid
	// The shell is reaped only here, so its pid names its session until then.
	m.t.Cleanup(func() {
		if m.t.Failed() && m.made < 30 {
			m.t.Logf("$ %s\n%s%s", s.line, s.stdout(), s.stderr())
		}
		killSession(s.pid)
		_ = s.cmd.Wait()
	})
	if m.cgroup != "" {
		check(m.t, os.WriteFile(filepath.Join(m.cgroup, "cgroup.procs"), []byte(strconv.Itoa(s.pid)), 0))
		s.send()
	}
	return s
}

// sessions returns the live processes of the machine by session.
func sessions() map[int][]int {
	members := map[int][]int{}
	dir, _ := os.Open("/proc")
	defer dir.Close()
	names, _ := dir.Readdirnames(-1)
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			if sid, err := unix.Getsid(pid); err == nil {
				members[sid] = append(members[sid], pid)
			}
		}
	}
	return members
}

func alive(pid int) bool {
	info, ok := proc.Stat(pid)
	return ok && !info.Zombie
}

// kill returns once a process has let go of its locks, which the last of its threads does.
func kill(t *testing.T, pid int) {
	t.Helper()
	check(t, syscall.Kill(pid, syscall.SIGKILL))
	testenv.Eventually(t, "a killed process to end", func() bool {
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		return !alive(pid) && len(threads) <= 1
	})
}

// killSession ends a session that a test started, whose processes share one group.
func killSession(leader int) { _ = syscall.Kill(-leader, syscall.SIGKILL) }

func (s *shell) read(suffix string) string {
	data, _ := os.ReadFile(s.out + suffix)
	return string(data)
}

func (s *shell) stdout() string { return s.read(".1") }
func (s *shell) stderr() string { return s.read(".2") }
func (s *shell) word() string   { return strings.TrimSpace(s.stdout()) }

// send gives the shell an empty line, for which a job may be waiting.
func (s *shell) send() *shell {
	_, err := io.WriteString(s.stdin, "\n")
	check(s.t, err)
	return s
}

func (s *shell) signal(sig syscall.Signal) *shell {
	check(s.t, syscall.Kill(s.pid, sig))
	return s
}

// says waits for text on standard output or error.
func (s *shell) says(text string) *shell {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprintf("%q from: %s", text, s.line), func() bool {
		over := !alive(s.pid) && !slices.ContainsFunc(sessions()[s.pid], alive)
		said := strings.Contains(s.stdout()+s.stderr(), text)
		if over && !said {
			s.t.Fatalf("%s\nended without saying %q:\n%s%s", s.line, text, s.stdout(), s.stderr())
		}
		return said
	})
	return s
}

// status waits for the shell to end. Death by signal N is -N.
func (s *shell) status() int {
	s.t.Helper()
	testenv.Eventually(s.t, "the end of: "+s.line, func() bool { return !alive(s.pid) })
	// It is left unreaped, and x/sys does not name the fields of a child's siginfo.
	var info struct {
		_, _, code, _ int32
		_, _, status  int32
		_             [100]byte
	}
	check(s.t, unix.Waitid(unix.P_PID, s.pid, (*unix.Siginfo)(unsafe.Pointer(&info)), unix.WEXITED|unix.WNOWAIT, nil))
	const exited = 1
	if info.code != exited {
		return -int(info.status)
	}
	return int(info.status)
}

func (s *shell) exits(want int) *shell {
	s.t.Helper()
	if got := s.status(); got != want {
		s.t.Fatalf("%s\nended with %d; want %d:\n%s%s", s.line, got, want, s.stdout(), s.stderr())
	}
	return s
}

func (s *shell) prints(want string) *shell {
	s.t.Helper()
	if got := s.exits(0).word(); got != want {
		s.t.Fatalf("%s\nprinted %q; want %q", s.line, got, want)
	}
	return s
}

// hold starts a job that takes no memory and ends on a line of input.
func (m *machine) hold(name, flags string) *shell {
	return m.sh("exec berth run --name %s %s -- sh -c 'read line'", name, flags)
}

// limit puts all later shells in a new cgroup with so many MiB, and returns a
// function that counts the processes that the kernel has killed there.
func (m *machine) limit(mib int) (kills func() int) {
	own, err := os.ReadFile("/proc/self/cgroup")
	check(m.t, err)
	parent, limitFile, eventFile := "/sys/fs/cgroup", "memory.max", "memory.events"
	if _, rest, v1 := strings.Cut(string(own), ":memory:"); v1 {
		path, _, _ := strings.Cut(rest, "\n")
		parent, limitFile, eventFile = filepath.Join(parent, "memory", path), "memory.limit_in_bytes", "memory.oom_control"
	}
	dir, err := os.MkdirTemp(parent, "berth-test-")
	if err != nil {
		m.t.Skipf("cannot make a cgroup: %v", err)
	}
	m.t.Cleanup(func() {
		testenv.Eventually(m.t, "the cgroup to empty", func() bool { return os.Remove(dir) == nil })
	})
	check(m.t, os.Chmod(dir, 0o755))
	f, err := os.OpenFile(filepath.Join(dir, limitFile), os.O_WRONLY, 0)
	if err != nil {
		m.t.Skipf("cannot limit a cgroup's memory: %v", err)
	}
	defer f.Close()
	_, err = fmt.Fprint(f, mib<<20)
	check(m.t, err)
	m.cgroup = dir
	return func() (n int) {
		events, err := os.ReadFile(filepath.Join(dir, eventFile))
		check(m.t, err)
		_, rest, _ := strings.Cut(string(events), "oom_kill ")
		_, err = fmt.Sscan(rest, &n)
		check(m.t, err)
		return n
	}
}
