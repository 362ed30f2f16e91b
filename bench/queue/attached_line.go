package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"time"
)

// A queue is a way to run a command in its turn. The zero queue runs it at once.
type queue struct {
	prefix, env []string
	hasServer   bool // it is task-spooler
}

func (q *queue) command(args ...string) *exec.Cmd {
	args = slices.Concat(q.prefix, args)
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = q.env
	return cmd
}

// control is a command to task-spooler's server.
func (q *queue) control(args ...string) *exec.Cmd {
	cmd := exec.Command(q.prefix[0], args...)
	cmd.Env = q.env
	return cmd
}

// A line is jobs that wait behind one which ends when its gate is closed.
type line struct {
	gate io.Closer
	jobs []*exec.Cmd // the first holds the gate
}

// fill returns once n copies of a command are waiting.
func (q *queue) fill(n int, args ...string) (_ *line, err error) {
	holder := q.command("sh", "-c", "echo; read line; true")
	gate, err1 := holder.StdinPipe()
	out, err2 := holder.StdoutPipe()
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	if err := holder.Start(); err != nil {
		return nil, err
	}
	l := &line{gate: gate, jobs: []*exec.Cmd{holder}}
	defer func() {
		if err != nil {
			_ = l.drain() // so that nothing is left running
		}
	}()
	if _, err := bufio.NewReader(out).ReadString('\n'); err != nil {
		return nil, fmt.Errorf("%s did not start: %w", holder, err)
	}
	for range n {
		cmd := q.command(args...)
		if err := q.enqueue(cmd); err != nil {
			return nil, fmt.Errorf("%s: %w", cmd, err)
		}
		l.jobs = append(l.jobs, cmd)
	}
	for tries := 0; q.hasServer; tries++ {
		list, err := q.control("-l").Output()
		if err != nil || tries == 1000 {
			return nil, errors.Join(errors.New("task-spooler did not take every job"), err)
		}
		if strings.Count(string(list), " queued ") >= n {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	return l, nil
}

// enqueue starts cmd, and waits for berth to say that it is in line.
func (q *queue) enqueue(cmd *exec.Cmd) error {
	if q.hasServer {
		return cmd.Start()
	}
	said, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	defer said.Close()
	if first, _ := bufio.NewReader(said).ReadString('\n'); !strings.Contains(first, "waiting") {
		return errors.Join(fmt.Errorf("it did not wait: %q", first), cmd.Wait())
	}
	return nil
}

func (l *line) drain() error {
	errs := []error{l.gate.Close()}
	for _, cmd := range l.jobs {
		errs = append(errs, cmd.Wait())
	}
	return errors.Join(errs...)
}

// waiters leaves out task-spooler's server.
func (l *line) waiters() (pids []int) {
	for _, cmd := range l.jobs[1:] {
		pids = append(pids, cmd.Process.Pid)
	}
	return pids
}
