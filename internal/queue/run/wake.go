package run

// Whoever stores something that a dispatcher should act on then looks for it, and rings it
// or starts it. A dispatcher that leaves first gives up its presence and then reads once
// more. So either it sees the change, or the one who made it sees that it has gone.

import (
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/berth/berth/internal/queue/detach"
	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/system/proc"
)

// The signals that ring a dispatcher. It also looks once a second by itself.
const (
	signalChanged = syscall.SIGUSR2 // the store has changed
	signalAnswer  = syscall.SIGUSR1 // the same, and say when that has been dealt with
)

// answerPatience is how long a command waits for the dispatcher. The jobs are stored either way.
const answerPatience = 15 * time.Second

// ring sends the dispatcher of a site a signal, and reports whether it could.
func ring(store jobs.Store, site jobs.Site, sig syscall.Signal) bool {
	dispatcher, found := proc.Find(store.Dispatcher(site).Process)
	return found && site.OnThisKernel() && syscall.Kill(dispatcher.PID, sig) == nil
}

// wakeAfterEnd is for a wrapper. It replaces a dispatcher that was killed, and with needed
// also one that has left.
func wakeAfterEnd(store jobs.Store, site jobs.Site, needed bool) {
	switch dispatcher := store.Dispatcher(site); {
	case dispatcher.IsAlive():
		ring(store, site, signalChanged)
	case needed || !dispatcher.HasLeft():
		_, _ = startDispatcher(store, site, os.Environ()) // or else the user's next command does
	}
}

func startDispatcher(store jobs.Store, site jobs.Site, env []string) (proc.ID, error) {
	detach.KeepFilesBack()
	pid, err := detach.Self([]string{DispatchCommand, store.Dir(), site.Ledger}, env)
	if err != nil {
		return proc.ID{}, fmt.Errorf("cannot start the dispatcher: %w", err)
	}
	return proc.Identify(pid), nil
}

// startDispatcherFor gives the dispatcher a waiting job's environment, in which its driver is known to be found.
func startDispatcherFor(store jobs.Store, j *jobs.Job) (proc.ID, error) {
	if err := detach.CheckRoom(); err != nil {
		return proc.ID{}, fmt.Errorf("cannot start the dispatcher: %w", err)
	}
	env, err := store.Environment(j.Environment)
	if err != nil {
		env.Variables = os.Environ()
	}
	return startDispatcher(store, j.Site, env.Variables)
}

// summon makes sure that a waiting job has a dispatcher, and waits until that has dealt with
// all that is stored so far.
func summon(store jobs.Store, j *jobs.Job) error {
	return awaitAnswer(store, j.Site, func() (proc.ID, error) { return startDispatcherFor(store, j) })
}

// inform is summon for a change that needs no dispatcher if there is none.
func inform(store jobs.Store, site jobs.Site) {
	if site.IsHere() {
		_ = awaitAnswer(store, site, func() (proc.ID, error) { return proc.ID{}, nil })
	}
}

func awaitAnswer(store jobs.Store, site jobs.Site, start func() (proc.ID, error)) (err error) {
	asked := time.Now()
	var started proc.ID
	rang, tried := false, false
	for time.Since(asked) < answerPatience {
		dispatcher := store.Dispatcher(site)
		_, isStarting := proc.Find(started)
		switch {
		case !dispatcher.IsAlive() && !tried:
			tried = true
			started, err = start()
			if err != nil {
				return err
			}
		case !dispatcher.IsAlive() && !isStarting:
			return nil // it has started all that there was
		case !dispatcher.IsAlive():
		case dispatcher.Looked.After(asked):
			return nil
		case dispatcher.Process == proc.ID{} && time.Since(asked) > time.Second:
			return nil // the disk is full, so it cannot answer
		case !rang:
			rang = ring(store, site, signalAnswer)
		}
		time.Sleep(500*time.Microsecond + time.Since(asked)/10)
	}
	return nil
}
