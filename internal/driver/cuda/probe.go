package cuda

// Starting CUDA takes about half a second, costs host memory, and holds the driver open
// until the process ends. A program that only queues or watches should pay none of that.
// So it runs a copy of itself, the probe, which starts CUDA, answers one question and exits.
//
// Only a program that calls [UseProbe] does so. A library cannot know that its program
// may be run a second time, and will open a device anyway, so it starts CUDA itself.

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/berth/berth/internal/text"
)

const (
	// probeFlag is a probe's first argument. A UUID may follow, to ask for that card's memory.
	probeFlag = "--ask-cuda"
	// probeFD carries the reply, since drivers write to standard output.
	probeFD = 3
	// probeTimeout allows for eight cards that each take seconds to wake.
	probeTimeout = 2 * time.Minute
)

var probeEnabled atomic.Bool

// UseProbe keeps this process from starting CUDA until it opens a device. It must be the
// first thing that main does: if this process is a probe, it answers and exits.
func UseProbe() {
	if len(os.Args) > 1 && os.Args[1] == probeFlag {
		os.Exit(serveProbe(os.Args[2:]))
	}
	probeEnabled.Store(true)
}

func usesProbe() bool { return probeEnabled.Load() && !startedHere.Load() }

// A memoryReply is a probe's answer about one card's memory.
type memoryReply struct {
	Total, Free int64
	Failure     string
}

func serveProbe(args []string) (exitStatus int) {
	// Standard input ends with the parent, and a hung probe must not outlive that.
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	out := json.NewEncoder(os.NewFile(probeFD, "reply"))
	_, a := startHere()
	var err error
	if len(args) == 0 {
		err = out.Encode(a)
	} else {
		err = out.Encode(readMemoryHere(args[0]))
	}
	if err != nil {
		return 1
	}
	return 0
}

func readMemoryHere(uuid string) memoryReply {
	p, err := findPrimary(uuid)
	var reply memoryReply
	if err == nil {
		reply.Total, reply.Free, err = p.memory()
	}
	if err != nil {
		reply.Failure = err.Error()
	}
	return reply
}

// runProbe starts a probe and returns its reply. An error means that it gave none.
func runProbe[Reply answer | memoryReply](ctx context.Context, args ...string) (reply Reply, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, probeTimeout,
		fmt.Errorf("the NVIDIA driver gave no answer in %s; dmesg usually says why", text.Duration(probeTimeout)))
	defer cancel()
	replies, w, err := os.Pipe()
	if err != nil {
		return reply, fmt.Errorf("cannot start a process to ask the NVIDIA driver: %w", err)
	}
	defer replies.Close()

	// This path stays good when an upgrade replaces the program's file.
	cmd := exec.CommandContext(ctx, "/proc/self/exe", append([]string{probeFlag}, args...)...)
	var printed bytes.Buffer
	cmd.Args[0] = os.Args[0]
	cmd.Stderr = &printed
	cmd.ExtraFiles = []*os.File{w}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // signals for the job's group are not for it
	_, err = cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	_ = w.Close()
	if err != nil {
		return reply, fmt.Errorf("cannot start a process to ask the NVIDIA driver: %w", err)
	}

	var received Reply
	done := make(chan error, 1)
	go func() {
		unread := json.NewDecoder(replies).Decode(&received)
		_ = cmd.Wait() // with a reply its status does not matter, and the caller may have reaped it
		if unread != nil {
			firstLine, _, _ := strings.Cut(strings.TrimSpace(printed.String()), "\n")
			unread = fmt.Errorf("the NVIDIA driver crashed as it started: %s (%s)", text.Truncate(firstLine, 200), cmd.ProcessState)
		}
		done <- unread
	}()
	select {
	case err = <-done:
	case <-ctx.Done():
		select {
		case <-done:
		case <-time.After(time.Second): // a process that is stuck in the kernel does not die
		}
	}
	if ctx.Err() != nil {
		return reply, context.Cause(ctx)
	}
	return received, err
}
