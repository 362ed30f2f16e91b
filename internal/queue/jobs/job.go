package jobs

import (
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/berth/berth/internal/system/proc"
)

// poll is how often a log, or a job without a supervisor, is looked at.
const poll = 50 * time.Millisecond

// A Job is a detached job as its owner's other commands see it.
type Job struct {
	store Store
	id    string
}

// LogPath returns the file that holds the job's output.
func (j *Job) LogPath() string { return j.store.path(j.id, logName) }

func (j *Job) stored() (Record, error) {
	r, _, err := j.read(0)
	return r, err
}

// read asks for the lock on the state as how says, unless how is 0, and then
// reads it. It reports whether the supervisor holds the lock.
func (j *Job) read(how int) (r Record, locked bool, err error) {
	f, err := os.Open(j.store.path(j.id, stateName))
	if err != nil {
		return Record{}, false, err
	}
	defer f.Close()
	locked = how != 0 && errors.Is(flock(f, how), syscall.EWOULDBLOCK)
	if r, err = lastRecord(f); err != nil {
		return Record{}, false, fmt.Errorf("cannot read %s: %w", f.Name(), err)
	}
	return r, locked, nil
}

func flock(f *os.File, how int) error {
	for {
		if err := syscall.Flock(int(f.Fd()), how); !errors.Is(err, syscall.EINTR) {
			return err
		}
	}
}

// Record returns the job's state now.
func (j *Job) Record() (Record, error) { return j.record(syscall.LOCK_SH | syscall.LOCK_NB) }

// Wait returns the job's state once it is [Ended] or [Lost].
func (j *Job) Wait() (Record, error) {
	for ; ; time.Sleep(poll) {
		if r, err := j.record(syscall.LOCK_SH); err != nil || r.Over() {
			return r, err
		}
	}
}

// Over reports whether the job has neither a process nor a place in line.
func (r *Record) Over() bool { return r.State == Ended || r.State == Lost }

func (j *Job) record(how int) (Record, error) {
	r, locked, err := j.read(how)
	if err != nil || locked || r.State == Ended {
		return r, err
	}
	// Some network file systems have no locks, so the processes have the last word.
	if r.Here() {
		_, supervised := proc.Find(r.Supervisor)
		if _, running := proc.Find(r.Child); supervised || running {
			return r, nil
		}
	}
	if r, err = j.stored(); r.State != Ended { // it may have ended since it was read
		r.State = Lost
	}
	return r, err
}

// CopyLog writes the job's output so far to w. With follow it goes on until the job is over.
func (j *Job) CopyLog(w io.Writer, follow bool) error {
	log, err := os.Open(j.LogPath())
	if err != nil {
		return err
	}
	defer log.Close()
	for offset := int64(0); ; time.Sleep(poll) {
		// The state is read first, so that the last copy has all of the output.
		r, err := j.Record()
		if err != nil {
			return err
		}
		info, err := log.Stat()
		if err != nil {
			return err
		}
		if info.Size() < offset { // it has been emptied, as by a script's >/dev/stderr
			offset = 0
		}
		n, err := io.Copy(w, io.NewSectionReader(log, offset, info.Size()-offset))
		if offset += n; err != nil || !follow || r.Over() {
			return err
		}
	}
}

// LogEnd returns up to the last n bytes of the job's output so far, and the size of all of it.
func (j *Job) LogEnd(n int64) (end []byte, size int64, err error) {
	log, err := os.Open(j.LogPath())
	if err != nil {
		return nil, 0, err
	}
	defer log.Close()
	if size, err = log.Seek(0, io.SeekEnd); err != nil {
		return nil, 0, err
	}
	n = min(n, size)
	end, err = io.ReadAll(io.NewSectionReader(log, size-n, n))
	return end, size, err
}
