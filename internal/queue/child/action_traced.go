//go:build linux && (amd64 || arm64)

package child

import (
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// sigaction is the kernel's struct, which is not libc's.
type sigaction struct {
	handler  uintptr
	flags    uint64
	restorer uintptr
	mask     uint64
}

const (
	handlerDefault = 0
	handlerIgnore  = 1
)

// swapAction returns the action for sig, and sets it unless next is nil.
func swapAction(sig syscall.Signal, next *sigaction) (old sigaction) {
	// It fails only for a signal that cannot be caught.
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig),
		uintptr(unsafe.Pointer(next)), uintptr(unsafe.Pointer(&old)), unsafe.Sizeof(old.mask), 0, 0)
	return old
}

func isIgnored(sig syscall.Signal) bool { return swapAction(sig, nil).handler == handlerIgnore }

// raise takes the default action of sig, and returns if the process survives.
func raise(sig syscall.Signal) { raiseIf(sig, func() bool { return true }) }

// raiseIf is raise, with a last check made while the signal is already pending.
// SIGCONT discards a pending stop, so one that comes after the check is not missed.
func raiseIf(sig syscall.Signal, still func() bool) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var only, before unix.Sigset_t
	only.Val[0] = 1 << (sig - 1)
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &only, &before)
	old := swapAction(sig, &sigaction{handler: handlerDefault})
	_ = unix.Tgkill(unix.Getpid(), unix.Gettid(), sig)
	if !still() {
		swapAction(sig, &sigaction{handler: handlerIgnore}) // discards it
	}
	_ = unix.PthreadSigmask(unix.SIG_UNBLOCK, &only, nil)
	swapAction(sig, &old)
	_ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil)
}

// platformFatal leaves out signals 32 to 34, which belong to libc.
var platformFatal = []syscall.Signal{
	unix.SIGIO, unix.SIGPWR,
	35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49,
	50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64,
}
