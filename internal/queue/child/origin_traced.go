//go:build linux && (amd64 || arm64)

package child

// Ctrl-C reaches the command straight from the terminal and must not be passed
// on, while kill -INT reaches this process alone and must be. Only the siginfo
// tells them apart, and os/signal drops it. So a few instructions are put in
// front of the runtime's handler: they note the sender and jump to it. Delivery
// stays with os/signal.

import (
	"os"
	"sync/atomic"
	"syscall"
)

// senders holds, for each signal, who last raised it: the siginfo's si_code in
// the upper half and si_pid in the lower. The top bit of si_pid, which no
// process id uses, is set until [originOf] is asked about the arrival.
var senders [65]atomic.Uint64

const (
	unreadBit = 1 << 31
	siKernel  = 0x80
)

// runtimeHandler is where the tracer jumps. The runtime has one for all signals.
var runtimeHandler uintptr

// tracerAddress is set in assembly.
var tracerAddress uintptr

// trace starts noting the senders of sig, which os/signal must be catching, and
// reports whether it could.
func trace(sig syscall.Signal) bool {
	action := swapAction(sig, nil)
	if runtimeHandler == 0 && action.handler > handlerIgnore {
		runtimeHandler = action.handler
	}
	if action.handler != runtimeHandler || runtimeHandler == 0 {
		return false
	}
	action.handler = tracerAddress
	swapAction(sig, &action)
	return true
}

// originOf says who last raised sig.
func originOf(sig syscall.Signal) origin {
	sender := senders[sig].And(^uint64(unreadBit))
	code := int32(sender >> 32)
	pid := int(uint32(sender) &^ unreadBit)
	switch {
	case code == siKernel && byTerminal(sig):
		return terminal
	case code == 0 && pid == os.Getpid() && (sig == syscall.SIGPIPE || sig == syscall.SIGXFSZ):
		return own
	}
	return sent
}

// lastSender returns the pid of the process that last raised sig.
func lastSender(sig syscall.Signal) int { return int(uint32(senders[sig].Load()) &^ unreadBit) }

// unread reports whether sig has arrived since [originOf] was last asked about
// it. That is known sooner than os/signal delivers it.
func unread(sig syscall.Signal) bool { return senders[sig].Load()&unreadBit != 0 }
