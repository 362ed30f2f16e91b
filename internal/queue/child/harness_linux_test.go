package child

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/testenv"
)

// The test binary plays three parts, chosen by its first argument.
func TestMain(m *testing.M) {
	switch os.Args[min(1, len(os.Args)-1)] {
	case "wrap":
		os.Exit(wrap(os.Args[2:]))
	case "probe":
		probe(os.Args[2:])
	default:
		// Children get the default action for a caught signal, however the tests were started.
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGINT, syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU)
		m.Run()
	}
}

func wrap(args []string) int {
	relay := NewRelay()
	if os.Getenv("PAUSE_BEFORE_FORK") != "" {
		beforeFork = func() {
			fmt.Println("[about to fork]")
			for !unread(syscall.SIGINT) {
				time.Sleep(time.Millisecond)
			}
		}
	}
	c, err := Find(args)
	if how := os.Getenv("WAIT"); err == nil && how != "" {
		_, err = Await(relay, func(ctx context.Context) (int, error) {
			fmt.Println("[waiting]")
			if <-ctx.Done(); how == "hung" {
				select {}
			}
			return 0, nil
		})
	}
	var p *Process
	if err == nil {
		p, err = relay.Start(c, os.Environ(), Files{})
	}
	if i, ok := errors.AsType[*Interrupt](err); ok {
		relay.Mirror(i.Signal)
		return 128 + int(i.Signal)
	}
	if e, ok := errors.AsType[*StartError](err); ok {
		fmt.Println(e)
		return e.Status
	}
	fmt.Printf("[job %d] [wrapper %d]\n", p.PID, os.Getpid())
	status, by := p.Wait()
	for _, left := range p.Leftovers() {
		fmt.Printf("[left %s]\n", left.Name)
	}
	if os.Getenv("AGAIN") != "" {
		p = testenv.Must(relay.Start(c, os.Environ(), Files{}))
		status, by = p.Wait()
	}
	relay.Mirror(by)
	return status
}

// probe prints each of the numbered signals as it arrives, and each line it reads.
func probe(numbers []string) {
	arrived := make(chan os.Signal, 100)
	for _, word := range numbers {
		if n, err := strconv.Atoi(word); err == nil {
			signal.Notify(arrived, syscall.Signal(n))
		} else {
			_ = syscall.Setpgid(0, 0)
		}
	}
	go func() {
		for sig := range arrived {
			fmt.Printf("[got %d]\n", sig)
		}
	}()
	fmt.Println("[ready]")
	if syscall.Getpgrp() == os.Getpid() {
		select {} // in the background, where reading would stop it
	}
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		switch line := in.Text(); line {
		case "exit":
			os.Exit(7)
		case "suspend self":
			raise(syscall.SIGTSTP)
			fmt.Println("[resumed]")
		default:
			fmt.Printf("[read %s]\n", line)
		}
	}
}

// A session is a program in a session of its own, on a terminal or on pipes.
type session struct {
	t      *testing.T
	cmd    *exec.Cmd
	in     *os.File
	mu     sync.Mutex
	output bytes.Buffer
}

func (s *session) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.output.Write(p)
}

func (s *session) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.output.String()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func self(t *testing.T) string {
	path, err := os.Executable()
	check(t, err)
	return path
}

const onTerminal, onPipes = true, false

// start runs a line of sh, in which $T is the test binary.
func start(t *testing.T, tty bool, line string) *session {
	s := &session{t: t, cmd: exec.Command("/bin/sh", "-c", line)}
	s.cmd.Dir = t.TempDir()
	s.cmd.Env = []string{"T=" + self(t), "PATH=" + os.Getenv("PATH"), "GORACE=atexit_sleep_ms=0", "TERM=dumb", "HISTFILE=/dev/null", "GOCOVERDIR=" + s.cmd.Dir}
	s.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: tty}
	var out, theirIn, theirOut *os.File
	if tty {
		s.in, theirIn = openTerminal(t)
		out, theirOut = s.in, theirIn
	} else {
		var err error
		theirIn, s.in, err = os.Pipe()
		check(t, err)
		out, theirOut, err = os.Pipe()
		check(t, err)
	}
	s.cmd.Stdin, s.cmd.Stdout, s.cmd.Stderr = theirIn, theirOut, theirOut
	check(t, s.cmd.Start())
	_, _ = theirIn.Close(), theirOut.Close()
	go func() { _, _ = io.Copy(s, out) }()
	t.Cleanup(func() {
		entries, _ := os.ReadDir("/proc")
		for _, e := range entries {
			if pid, err := strconv.Atoi(e.Name()); err == nil {
				if sid, err := unix.Getsid(pid); err == nil && sid == s.cmd.Process.Pid {
					_ = syscall.Kill(pid, syscall.SIGKILL)
				}
			}
		}
		_, _, _ = s.cmd.Wait(), s.in.Close(), out.Close()
		if t.Failed() {
			t.Logf("output:\n%s", s)
		}
	})
	return s
}

func openTerminal(t *testing.T) (master, slave *os.File) {
	fd, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	testenv.Need(t, err == nil, "this machine has no pseudo-terminals")
	check(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetUint32(fd, unix.TIOCGPTN)
	check(t, err)
	slave, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", n), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	// Ctrl-C would otherwise throw away output that the test has yet to read.
	mode, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	check(t, err)
	mode.Lflag = mode.Lflag&^unix.ECHO | unix.NOFLSH
	check(t, unix.IoctlSetTermios(fd, unix.TCSETS, mode))
	return os.NewFile(uintptr(fd), "pty"), slave
}

// shell starts an interactive bash, which does job control, and types a line.
func shell(t *testing.T, line string) *session {
	_, err := exec.LookPath("bash")
	testenv.Need(t, err == nil, "bash is not installed")
	s := start(t, onTerminal, `PS1='[prompt $?]' exec bash --norc --noprofile --noediting -i`)
	s.expect("[prompt 0]", 1)
	s.send(line + "\n")
	return s
}

func (s *session) send(keys string) {
	_, err := s.in.WriteString(keys)
	check(s.t, err)
}

// expect waits until text has appeared n times, and fails if it appears more often.
func (s *session) expect(text string, n int) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprintf("%d of %q", n, text), func() bool { return strings.Count(s.String(), text) >= n })
	if got := strings.Count(s.String(), text); got != n {
		s.t.Fatalf("%q appeared %d times; want %d", text, got, n)
	}
}

// pids waits for the wrapper to finish starting its job.
func (s *session) pids() (job, wrapper int) {
	s.t.Helper()
	testenv.Eventually(s.t, "the job to start", func() bool {
		_, rest, _ := strings.Cut(s.String(), "[job ")
		_, err := fmt.Sscanf(rest, "%d] [wrapper %d]", &job, &wrapper)
		return err == nil
	})
	return job, wrapper
}

// marker is the last signal that os/signal delivers of those that are pending,
// so once the job has it, the wrapper has dealt with all before it.
const marker = syscall.Signal(64)

// settle returns when the wrapper has passed on all that it is going to.
func (s *session) settle(wrapper int) {
	s.t.Helper()
	n := strings.Count(s.String(), "[got 64]")
	check(s.t, syscall.Kill(wrapper, marker))
	s.expect("[got 64]", n+1)
}

func (s *session) expectStatus(want int) {
	s.t.Helper()
	testenv.Eventually(s.t, "the program to exit", func() bool { return state(s.cmd.Process.Pid) == 'Z' })
	_ = s.cmd.Wait()
	if got := s.cmd.ProcessState.ExitCode(); got != want {
		s.t.Fatalf("%v; want exit status %d", s.cmd.ProcessState, want)
	}
}

// state returns a process's letter in ps, or 0 if it is gone.
func state(pid int) byte {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return 0
	}
	return stat[bytes.LastIndexByte(stat, ')')+2]
}

func expectStopped(t *testing.T, pid int, want bool) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("stopped to be %v for %d", want, pid), func() bool { return (state(pid) == 'T') == want })
}
