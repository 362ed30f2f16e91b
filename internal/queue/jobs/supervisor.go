package jobs

// A job is submitted by starting berth again, in a session of its own, with the
// same arguments. That supervisor's standard output is the log, and its standard
// error is a pipe to the submitter until the job is in line. So the submitter
// returns only once the job has its place, and reports any refusal itself.

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// envJob gives a supervisor its job's id.
const envJob = "BERTH_SUPERVISE"

// A RefusedError is the status of a supervisor that gave up before its job was in
// line. It has said why.
type RefusedError struct{ Status int }

func (e *RefusedError) Error() string {
	return fmt.Sprintf("the job was refused with status %d", e.Status)
}

// Submit starts this program again with args, as the supervisor of the job id,
// and returns once that job is in line or running. Until then the supervisor's
// warnings and errors are copied to messages.
func (s Store) Submit(id string, args []string, messages io.Writer) error {
	log, err := s.create(id)
	if err != nil {
		return fmt.Errorf("cannot make the job's log: %w; set XDG_STATE_HOME to a folder of yours with room", err)
	}
	defer log.Close()
	if err = s.supervise(id, args, log, messages); err != nil {
		s.remove(id)
		return err
	}
	s.prune(time.Now())
	return nil
}

func (s Store) create(id string) (*os.File, error) {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	if err := os.Mkdir(s.path(id, ""), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(s.path(id, logName), os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
}

func (s Store) supervise(id string, args []string, log *os.File, messages io.Writer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(self, args...)
	cmd.Env, cmd.Stdout = append(os.Environ(), envJob+"="+id), log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	pipe, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return fmt.Errorf("cannot start the job's supervisor: %w", err)
	}
	said, _ := io.ReadAll(pipe)
	_, _ = messages.Write(said) // the job does not depend on it
	if _, err := (&Job{s, id}).stored(); err == nil {
		return errors.Join(pipe.Close(), cmd.Process.Release())
	}
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() > 0 && strings.TrimSpace(string(said)) != "" {
		return &RefusedError{cmd.ProcessState.ExitCode()}
	}
	return fmt.Errorf("the job's supervisor ended early: %v", cmd.ProcessState)
}

// A Supervisor records the life of the job that this process was started for.
type Supervisor struct {
	record    Record
	state     *os.File
	submitter *os.File // nil once the job is in line
}

// Supervise returns this process's Supervisor, or nil if [Store.Submit] did not
// start it. Standard error is the log from here on.
func Supervise(name string) (*Supervisor, error) {
	id := os.Getenv(envJob)
	if id == "" {
		return nil, nil
	}
	if err := os.Unsetenv(envJob); err != nil {
		return nil, err
	}
	store, err := DefaultStore()
	if err != nil {
		return nil, err
	}
	state, err := os.OpenFile(store.path(id, stateName), os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	_ = flock(state, syscall.LOCK_EX) // without locks, readers look for the process
	pipe, err := unix.FcntlInt(2, unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		err = unix.Dup2(1, 2)
	}
	if err != nil {
		return nil, err
	}
	host, _ := os.Hostname()
	return &Supervisor{
		record: Record{
			Version: version, ID: id, Name: name,
			Host: host, Boot: bootID(), Supervisor: proc.Self(), Submitted: time.Now().UTC(),
		},
		state:     state,
		submitter: os.NewFile(uintptr(pipe), "submitter"),
	}, nil
}

// ID returns the job's id.
func (s *Supervisor) ID() string { return s.record.ID }

// Submitter is where to write what the submitter should show, until the job is in line.
func (s *Supervisor) Submitter() io.Writer {
	if s.submitter == nil {
		return io.Discard
	}
	return s.submitter
}

// Accept records that the job is in line or has its devices. It must succeed
// before the command starts, or the job would have no status. A second call does nothing.
func (s *Supervisor) Accept() error {
	if s.record.State != "" {
		return nil
	}
	if err := s.write(Waiting); err != nil {
		s.record.State = ""
		return fmt.Errorf("%w; set XDG_STATE_HOME to a folder with room", err)
	}
	return nil
}

// Dismiss lets the submitter return.
func (s *Supervisor) Dismiss() {
	if s.submitter != nil {
		_ = s.submitter.Close()
		s.submitter = nil
	}
}

// Started records the command, which must not have been waited for.
func (s *Supervisor) Started(pid int, devices []string) error {
	s.record.Child, s.record.Devices, s.record.Started = proc.Identify(pid), devices, time.Now().UTC()
	return s.write(Running)
}

// End records the status of a job that was accepted.
func (s *Supervisor) End(status int) error {
	if s.record.State == "" {
		return nil
	}
	s.record.Status, s.record.Ended = status, time.Now().UTC()
	return s.write(Ended)
}

func (s *Supervisor) write(state string) error {
	s.record.State = state
	line, err := json.Marshal(s.record)
	if err == nil {
		_, err = s.state.Write(append(line, '\n'))
	}
	if err != nil {
		return fmt.Errorf("cannot record the job's state: %w", err)
	}
	return nil
}
