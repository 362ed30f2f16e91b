package detach

// A job writes to a pipe and not to its log, because a program that opens /dev/stderr to
// write to it would empty a file. A process of its own copies the pipe to the log, so the job
// goes on if its wrapper is killed, and processes that it leaves behind can still write.

import (
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// outlastSignals begins a script that outlasts the signals which a scheduler sends to a whole
// job, since the job may yet have last words.
const outlastSignals = `trap '' HUP INT QUIT TERM USR1 USR2 XCPU XFSZ`

// copier is the script of that process. When the disk is full, cat fails and what it had read is
// dropped, but the job neither blocks nor gets SIGPIPE.
const copier = outlastSignals + `; until cat; do [ $? -lt 126 ] || sleep 1; done`

// leftoverPatience is how long to wait for the copier when something else keeps the pipe open.
const leftoverPatience = 250 * time.Millisecond

// CopyToLog starts a copier. What is written to input goes to log. Reading from finished
// gives the end of the file once input has been closed everywhere and all of it is copied.
func CopyToLog(log *os.File) (input, finished *os.File, err error) {
	output, input, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	defer output.Close()
	finished, working, err := os.Pipe()
	if err != nil {
		return nil, nil, errors.Join(err, input.Close())
	}
	defer working.Close()
	err = startScript(copier, "berth-log", output, log, nil, working)
	if errors.Is(err, fs.ErrNotExist) { // a container with no shell: the job writes the file itself
		err = unix.Dup2(int(log.Fd()), int(input.Fd()))
		unix.CloseOnExec(int(input.Fd()))
	}
	if err != nil {
		return nil, nil, errors.Join(err, input.Close(), finished.Close())
	}
	return input, finished, nil
}

// WriteTo makes input this process's standard output and error, and closes it.
func WriteTo(input *os.File) error {
	fd := int(input.Fd())
	return errors.Join(unix.Dup2(fd, 1), unix.Dup2(fd, 2), input.Close())
}

// Drain waits until the copier has taken all that is in the pipe of standard output.
func Drain() {
	for deadline := time.Now().Add(leftoverPatience); time.Now().Before(deadline); {
		unread, err := unix.IoctlGetInt(1, bytesInPipe)
		time.Sleep(2 * time.Millisecond) // it writes a moment after it has read
		if err != nil || unread == 0 {
			return
		}
	}
}

// Flush gives up this process's standard output and error, and waits until all is in the log.
func Flush(finished *os.File) {
	defer finished.Close()
	pipe := []unix.PollFd{{Fd: int32(finished.Fd()), Events: unix.POLLIN}}
	if null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0); err == nil {
		_ = WriteTo(null)
	}
	for deadline := time.Now().Add(leftoverPatience); time.Now().Before(deadline); {
		_, err := unix.Poll(pipe, int(time.Until(deadline).Milliseconds())+1)
		if !errors.Is(err, unix.EINTR) {
			return
		}
	}
}
