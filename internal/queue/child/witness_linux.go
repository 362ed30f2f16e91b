package child

// A signal that is sent to a process group, or to every process of a task as SLURM does, reaches
// the command by itself, and passing it on would deliver it twice. Many programs take a second
// SIGTERM or SIGINT to mean "stop saving and exit". Nothing in a signal says who else got it. So
// an idle process, the witness, sits in the group with all signals blocked: what is pending for
// the witness went to everyone. A pending signal cannot be cleared from outside, so a witness
// that has one is replaced.

import (
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// A witness is cat, reading a pipe that this process never writes. It ends when this process does.
type witness struct {
	pid  int
	pipe *os.File
}

// startWitness returns nil if it cannot, and every signal is then passed on.
func startWitness() *witness {
	path, err := search("cat")
	if err != nil {
		path = "/bin/cat"
	}
	theirs, ours, err := os.Pipe()
	if err != nil {
		return nil
	}
	defer theirs.Close()

	// A child inherits the mask of the thread that starts it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, before unix.Sigset_t
	for i := range all.Val {
		all.Val[i] = ^all.Val[i]
	}
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &all, &before)
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }()

	fd := theirs.Fd()
	// With no environment at all, it could be taken for the command of a wrapper that was killed at the fork.
	env := []string{"LC_ALL=C"}
	pid, err := syscall.ForkExec(path, []string{"cat"}, &syscall.ProcAttr{Dir: "/", Env: env, Files: []uintptr{fd, fd, fd}})
	if err != nil {
		_ = ours.Close()
		return nil
	}
	return &witness{pid, ours}
}

// pending returns the signals that the witness has been sent.
func (w *witness) pending() signalSet { return signalSet(proc.PendingSignals(w.pid)) }

// stop ends the witness, which must not have been waited for.
func (w *witness) stop() {
	_ = w.pipe.Close()
	_ = syscall.Kill(w.pid, syscall.SIGKILL)
	_, _ = syscall.Wait4(w.pid, nil, 0, nil)
}
