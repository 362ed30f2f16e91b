package main

import (
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/internal/queue/run"
)

// A spooler is a queue of detached jobs, as its commands.
type spooler struct {
	name    string
	env     []string
	server  []string // started first and left running, or nil
	ready   []string // succeeds once the queue can be used
	add     []string // followed by a job's command
	addMany []string // takes a line of sh for each job, or nil
	list    []string
	stop    []string // ends the server or the jobs, or nil

	process *exec.Cmd // the server
}

func (b *bench) spoolers() []*spooler {
	var all []*spooler
	for i, berth := range b.berths {
		s := &spooler{name: berth.name, add: []string{berth.path, "run", "--detach", "--"}, list: []string{berth.path, "top"}}
		if i == 0 {
			s.addMany = []string{berth.path, "run", "--from", "-"}
			s.list = []string{berth.path, "ls"}
			s.stop = []string{berth.path, "cancel", "--all"}
		}
		all = append(all, s)
	}
	all = append(all,
		&spooler{
			name: "task-spooler", ready: []string{"tsp", "-S", "1"}, add: []string{"tsp"},
			list: []string{"tsp"}, stop: []string{"tsp", "-K"},
		},
		&spooler{
			name: "pueue", server: []string{"pueued"}, ready: []string{"pueue", "status"}, add: []string{"pueue", "add", "--escape", "--"},
			list: []string{"pueue", "status"}, stop: []string{"pueue", "shutdown"},
		})
	for _, s := range all {
		s.env = b.environ("detached-" + s.name)
	}
	return all
}

func (s *spooler) command(args []string) *exec.Cmd {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = s.env
	return cmd
}

// do runs a command with an input. It does nothing for nil.
func (s *spooler) do(args []string, input string) error {
	if args == nil {
		return nil
	}
	cmd := s.command(args)
	if input != "" {
		cmd.Stdin = strings.NewReader(input)
	}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w", cmd, err)
	}
	return nil
}

func (s *spooler) start() error {
	if s.server != nil {
		s.process = s.command(s.server)
		if err := s.process.Start(); err != nil {
			return err
		}
	}
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		if err := s.do(s.ready, ""); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

func (s *spooler) close() error {
	err := s.do(s.stop, "")
	if s.process != nil && err != nil {
		err = errors.Join(err, s.process.Process.Kill())
	}
	if s.process != nil {
		_ = s.process.Wait() // it was told to end
	}
	return err
}

func (s *spooler) submit(job ...string) error { return s.do(slices.Concat(s.add, job), "") }

// submitMany submits n copies of a job in the quickest way that the queue has.
func (s *spooler) submitMany(n int, job ...string) error {
	if s.addMany == nil {
		for range n {
			if err := s.submit(job...); err != nil {
				return err
			}
		}
		return nil
	}
	line := run.ShellLine(job)
	if job[0] == "sh" {
		line = job[2] // the queue gives it to sh itself
	}
	return s.do(s.addMany, strings.Repeat(line+"\n", n))
}
