// Package detach starts the processes that outlive a terminal: dispatchers, the wrappers of
// detached jobs, and the copiers of jobs' output.
package detach

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// EnvMark is set for each process that this package starts, and for no job's command. A job
// from inside which one was started may adopt it, and can tell by this that it is not its own.
const EnvMark = "BERTH_DETACHED"

// FirstFile is the number of the first of the files that [Self] passes on.
const FirstFile = 3

// ErrNoProcesses matches the error for a user who is at or near the limit on processes.
var ErrNoProcesses = errors.New("too many processes are running")

// Self starts this program again in a session of its own, with no input or output.
func Self(args, env []string, files ...*os.File) (pid int, err error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	args = append([]string{self}, args...)
	files = append([]*os.File{nil, nil, nil}, files...)
	pid, err = start(self, args, env, files)
	if errors.Is(err, syscall.ENOENT) {
		// An upgrade has taken the file away, as pip's does. Linux still has it for those who run it.
		return start("/proc/self/exe", args, env, files)
	}
	return pid, err
}

// Marked returns env with [EnvMark] set.
func Marked(env []string) []string {
	isMark := func(entry string) bool { return strings.HasPrefix(entry, EnvMark+"=") }
	return append(slices.DeleteFunc(slices.Clone(env), isMark), EnvMark+"=1")
}

// startScript starts a line of sh, which ps shows with a name.
func startScript(script, name string, files ...*os.File) error {
	env := []string{"PATH=/usr/bin:/bin:" + os.Getenv("PATH")}
	_, err := start("/bin/sh", []string{"sh", "-c", script, name}, env, files)
	return err
}

// start gives the new process the null device in place of each nil file.
func start(path string, args, env []string, files []*os.File) (pid int, err error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return 0, err
	}
	defer null.Close()
	numbers := make([]uintptr, len(files))
	for i, file := range files {
		numbers[i] = null.Fd()
		if file != nil {
			numbers[i] = file.Fd()
		}
	}
	attributes := &syscall.ProcAttr{Dir: "/", Env: Marked(env), Files: numbers, Sys: &syscall.SysProcAttr{Setsid: true}}
	pid, err = syscall.ForkExec(path, args, attributes)
	switch {
	case errors.Is(err, syscall.EAGAIN):
		return 0, fmt.Errorf("%w; end some, or raise ulimit -u", ErrNoProcesses)
	case err != nil:
		return 0, fmt.Errorf("cannot start %s: %w", path, err)
	}
	return pid, nil
}

// KeepFilesBack stops this process from passing on the files that it inherited. A detached
// process that kept one would hold up the pipe, the lock or the lease behind it.
func KeepFilesBack() {
	inherited, _ := proc.InheritedFiles() // without the list, there is no cheap way to tell which are open
	for _, fd := range inherited {
		if fd >= FirstFile {
			unix.CloseOnExec(fd)
		}
	}
}
