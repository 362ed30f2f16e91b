//go:build !(linux && (amd64 || arm64))

package child

// Without the siginfo, a signal that a terminal can send is taken to come from
// it whenever this process is in its foreground.

import (
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"
)

var platformFatal []syscall.Signal

func trace(syscall.Signal) bool { return false }

func originOf(sig syscall.Signal) origin {
	switch {
	case sig == syscall.SIGPIPE:
		return own
	case sig == syscall.SIGTTIN, sig == syscall.SIGTTOU, byTerminal(sig) && inForeground():
		return terminal
	}
	return sent
}

func lastSender(syscall.Signal) int { return 0 }

func unread(syscall.Signal) bool { return false }

func isIgnored(sig syscall.Signal) bool { return signal.Ignored(sig) }

// raise ends this process by sig, for which os/signal must have been reset.
func raise(sig syscall.Signal) {
	_ = syscall.Kill(os.Getpid(), sig)
	time.Sleep(time.Second) // another thread may be the one to take it
}

// raiseIf stops this process. The runtime does not give a stop signal its
// default action back, so SIGSTOP stands in.
func raiseIf(sig syscall.Signal, still func() bool) {
	if slices.Contains(stops, sig) && !sessionLeader() && still() {
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	}
}
