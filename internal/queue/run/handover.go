package run

// A detached job's wrapper is started before it is needed, and talks to its starter over a
// socket. It is sent the job at once, and the lease when there is one. It answers when the
// command has started.
//
// It is the wrapper that records the start, and only once it has the lease. So if either
// side dies before that, the lease ends with its last descriptor and the job still waits.

import (
	"encoding/json"
	"errors"
	"os"
	"time"

	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/sizing"
)

// The hidden subcommands by which berth starts itself.
const (
	WrapCommand     = "wrap"
	DispatchCommand = "dispatch"
)

// The files that a wrapper inherits.
const (
	socketFile = detach.FirstFile + iota
	logInputFile
	logFinishedFile
)

// wrapperPatience is how long a starter waits for a wrapper, which may be stuck on a dead
// network file system. It then goes on, and the wrapper does too if it can.
const wrapperPatience = 10 * time.Second

// A handover goes with a lease.
type handover struct {
	Claim  int64
	Why    string
	Trim   sizing.Trim
	Waited time.Duration
}

// A wrapperProcess is a wrapper as its starter knows it, until it has been given a lease.
type wrapperProcess struct {
	pid      int
	jobID    string
	revision int // of the job, as it was sent
	socket   *os.File
}

// startWrapper starts the wrapper of a waiting job, in the job's own environment.
func startWrapper(view *jobs.View, j *jobs.Job) (*wrapperProcess, error) {
	store := view.Store()
	env, err := store.Environment(j.Environment)
	if err != nil {
		return nil, errors.Join(errNoEnvironment, err)
	}
	if err := detach.CheckRoom(); err != nil {
		return nil, err
	}
	log, err := store.OpenLog(j)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	logInput, logFinished, err := detach.CopyToLog(log)
	if err != nil {
		return nil, err
	}
	defer logInput.Close()
	defer logFinished.Close()
	ours, theirs, err := detach.SocketPair(wrapperPatience)
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	w := &wrapperProcess{jobID: j.ID, revision: j.Number, socket: ours}
	w.pid, err = detach.Self([]string{WrapCommand, store.Dir(), j.ID}, env.Variables, theirs, logInput, logFinished)
	if err == nil {
		err = detach.Send(ours, view.Export(j), nil)
	}
	if err != nil {
		w.dismiss()
		return nil, err
	}
	return w, nil
}

var errNoEnvironment = errors.New("the job's environment is no longer stored")

// handOver gives the wrapper a lease, and reports whether the command then started.
func (w *wrapperProcess) handOver(lease *ledger.Lease, h handover) (started bool) {
	defer w.dismiss()
	file, err := lease.File()
	if err == nil {
		message, _ := json.Marshal(h)
		err = errors.Join(detach.Send(w.socket, message, file), file.Close())
	}
	if err != nil {
		lease.Release()
		return false
	}
	lease.Forget()
	_, _, err = detach.Receive(w.socket)
	return err == nil
}

// dismiss makes a wrapper that has no lease leave.
func (w *wrapperProcess) dismiss() { _ = w.socket.Close() }
