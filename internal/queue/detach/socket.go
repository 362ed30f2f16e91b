package detach

// Messages, each with at most one open file, between a detached process and its starter.

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// SocketPair returns two connected sockets, of which the first gives up after patience.
func SocketPair(patience time.Duration) (ours, theirs *os.File, err error) {
	syscall.ForkLock.RLock() // macOS cannot make them closed on exec in one step
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err == nil {
		unix.CloseOnExec(fds[0])
		unix.CloseOnExec(fds[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	limit := unix.NsecToTimeval(int64(patience))
	_ = unix.SetsockoptTimeval(fds[0], unix.SOL_SOCKET, unix.SO_RCVTIMEO, &limit)
	_ = unix.SetsockoptTimeval(fds[0], unix.SOL_SOCKET, unix.SO_SNDTIMEO, &limit)
	return os.NewFile(uintptr(fds[0]), "wrapper"), os.NewFile(uintptr(fds[1]), "starter"), nil
}

const lengthBytes = 4

// Send writes a message after its length, and with file unless that is nil.
func Send(socket *os.File, message []byte, file *os.File) error {
	data := append(binary.BigEndian.AppendUint32(nil, uint32(len(message))), message...)
	var rights []byte
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	for len(data) > 0 {
		n, err := unix.SendmsgN(int(socket.Fd()), data, rights, nil, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return os.NewSyscallError("sendmsg", err)
		}
		data, rights = data[n:], nil
	}
	return nil
}

// Receive reads what Send wrote.
func Receive(socket *os.File) (message []byte, file *os.File, err error) {
	length := make([]byte, lengthBytes)
	control := make([]byte, unix.CmsgSpace(4))
	var n, controlLength int
	for {
		n, controlLength, _, _, err = unix.Recvmsg(int(socket.Fd()), length, control, 0)
		if !errors.Is(err, unix.EINTR) {
			break
		}
	}
	if err != nil {
		return nil, nil, os.NewSyscallError("recvmsg", err)
	}
	if _, err := io.ReadFull(socket, length[n:]); err != nil {
		return nil, nil, err
	}
	message = make([]byte, binary.BigEndian.Uint32(length))
	_, err = io.ReadFull(socket, message)
	return message, receivedFile(control[:controlLength]), err
}

func receivedFile(control []byte) *os.File {
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil || len(messages) == 0 {
		return nil
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil || len(fds) == 0 {
		return nil
	}
	unix.CloseOnExec(fds[0])
	return os.NewFile(uintptr(fds[0]), "lease")
}
