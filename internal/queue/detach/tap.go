package detach

// To tell why an attached job failed, its wrapper must see the end of its errors. Where those go
// to a pipe or a socket, the job writes to a pipe of the wrapper's, which copies it on. A standby
// process holds the same two ends and sleeps. It takes over when the wrapper stops copying, so a
// killed wrapper does not give the job SIGPIPE, and processes that are left behind can still write.
// If the reader goes, the standby dies of SIGPIPE, and then the job does, as it would have.

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// standby is the script of that process. A line on descriptor 3 dismisses it.
const standby = outlastSignals + `; read -r dismissed <&3 || exec cat`

// A Tap copies what a command writes to this process's standard error, and keeps the end of it.
type Tap struct {
	Input *os.File // for the command

	output  int      // the other end of Input
	control *os.File // of the standby
	stop    *os.File // closing it ends the copying
	stopped chan struct{}

	keep    int
	end     []byte
	emptied bool // everyone has closed Input, and all of it has been copied
}

// TapStderr starts a tap that keeps the last keep bytes.
func TapStderr(keep int) (*Tap, error) {
	t := &Tap{keep: keep, stopped: make(chan struct{})}
	output, input, outputErr := os.Pipe()
	orders, control, controlErr := os.Pipe()
	stopped, stop, stopErr := os.Pipe()
	defer orders.Close()
	err := errors.Join(outputErr, controlErr, stopErr)
	if err == nil {
		err = startScript(standby, "berth-stderr", output, os.Stderr, nil, orders)
	}
	if err != nil {
		for _, file := range []*os.File{output, input, control, stopped, stop} {
			_ = file.Close() // some are nil
		}
		return nil, err
	}
	t.Input, t.control, t.stop = input, control, stop
	t.output = int(output.Fd())
	go func() {
		defer close(t.stopped)
		defer stopped.Close()
		defer output.Close()
		t.copyUntil(int(stopped.Fd()))
		t.handOver()
	}()
	return t, nil
}

// Finish copies what the command has written so far, leaves the rest to the standby, and returns the
// end of what it has seen. Like the command's own writing, it waits for a reader that is slow.
func (t *Tap) Finish() []byte {
	_ = t.Input.Close()
	_ = t.stop.Close()
	<-t.stopped
	return t.end[max(0, len(t.end)-t.keep):]
}

// copyUntil copies until the pipe stop is closed, and then what is in the tap at that moment.
func (t *Tap) copyUntil(stop int) {
	buffer := make([]byte, 32<<10)
	for waitFor(unix.POLLIN, stop, t.output) == t.output {
		if t.copyOnce(buffer) == 0 {
			return
		}
	}
	left, _ := unix.IoctlGetInt(t.output, bytesInPipe)
	for left > 0 {
		n := t.copyOnce(buffer)
		if n == 0 {
			return
		}
		left -= n
	}
	state := []unix.PollFd{{Fd: int32(t.output), Events: unix.POLLIN}}
	_, _ = unix.Poll(state, 0) // if that fails, the standby finds out
	t.emptied = state[0].Revents == unix.POLLHUP
}

// copyOnce returns how many bytes it copied: 0 if no more can be.
func (t *Tap) copyOnce(buffer []byte) int {
	n, err := unix.Read(t.output, buffer)
	if err != nil || n == 0 {
		return 0
	}
	if len(t.end) > 2*t.keep {
		t.end = append(t.end[:0], t.end[len(t.end)-t.keep:]...)
	}
	t.end = append(t.end, buffer[:n]...)
	for rest := buffer[:n]; len(rest) > 0; {
		written, err := unix.Write(unix.Stderr, rest)
		switch {
		case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR): // Node.js gives its children such sockets
			waitFor(unix.POLLOUT, unix.Stderr)
		case err != nil:
			return 0
		default:
			rest = rest[written:]
		}
	}
	return n
}

func (t *Tap) handOver() {
	if t.emptied {
		_, _ = t.control.WriteString("\n") // or else it finds nothing to copy
	}
	_ = t.control.Close()
}

// waitFor returns the first of fds that is ready for events, or closed at its other end.
func waitFor(events int16, fds ...int) int {
	polled := make([]unix.PollFd, len(fds))
	for i, fd := range fds {
		polled[i] = unix.PollFd{Fd: int32(fd), Events: events}
	}
	for {
		_, _ = unix.Poll(polled, -1) // an interruption leaves all of them unready
		for _, fd := range polled {
			if fd.Revents != 0 {
				return int(fd.Fd)
			}
		}
	}
}
