// Package child runs one command as if this process were not there.
//
// The command shares this process's descriptors and its process group, so it
// reads the terminal, sits in a pipeline and receives Ctrl-C and Ctrl-Z by
// itself. This process stays as its parent and does three things:
//
//   - It passes on each signal that the command did not get as well. A signal
//     from the terminal, or one sent to the whole group, went to both, unless it
//     came before the command existed or the command has left the group.
//   - It stops when the command stops for job control, so that the shell sees it,
//     and only then: a command that ignores Ctrl-Z keeps running.
//   - It reports the command's status as a shell would.
//
// One goroutine both reaps the command and signals it, so no signal can go to a
// process id that has been reused.
package child

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/system/proc"
)

// A Process is a command that has started.
type Process struct {
	PID int

	ID proc.ID

	relay     *Relay
	witness   *witness  // nil if there is none
	witnessed signalSet // sent to the whole group, and yet to arrive here

	status    syscall.WaitStatus
	ended     bool
	stopped   syscall.Signal // what stopped the command, or 0
	stopAsked syscall.Signal // a stop signal that this process got since it was last continued, or 0
	suspended bool           // this process stopped itself for the command's present stop
	resuming  bool           // the next SIGCONT is the one that ends a suspension
}

// beforeFork lets a test put a signal in the last gap before the command exists.
var beforeFork = func() {}

// Start starts the command. It inherits every descriptor that is not closed on exec. A command
// that cannot be run gives a [*StartError], and a signal an [*Interrupt]. Another command may
// start once this one has been waited for.
func (r *Relay) Start(c Command, env []string, given Files) (*Process, error) {
	files, err := given.numbered()
	if err != nil {
		return nil, err
	}
	r.prepareForCommand()
	p := &Process{relay: r}
	var owed []syscall.Signal
	for len(r.arrived) > 0 {
		sig := (<-r.arrived).(syscall.Signal)
		if err := r.interrupt(sig); err != nil {
			return nil, err
		}
		if slices.Contains(stops, sig) {
			owed = append(owed, sig)
		}
	}

	adoptOrphans()
	beforeFork()
	err = c.launch(func(path string, args []string) (err error) {
		p.PID, err = syscall.ForkExec(path, args, &syscall.ProcAttr{Env: env, Files: files})
		return err
	})
	if err != nil {
		return nil, err
	}
	p.ID = proc.Identify(p.PID)

	// What has arrived by now may have come before the fork, so it is passed on
	// whatever its origin. If the command did get it too, it had no handler yet.
	for len(r.arrived) > 0 {
		owed = append(owed, (<-r.arrived).(syscall.Signal))
	}
	for _, sig := range r.traced {
		if unread(sig) && !slices.Contains(owed, sig) {
			owed = append(owed, sig)
		}
	}
	for _, sig := range owed {
		if sig != syscall.SIGCHLD && p.note(sig) != own {
			_ = syscall.Kill(p.PID, sig)
		}
	}
	// The command has inherited these as ignored, but may set a handler.
	for _, sig := range r.ignored {
		r.catch(sig)
	}
	return p, nil
}

// Wait relays signals until the command ends. It returns the status as a shell
// gives it, which is 128+N for signal N, and that signal or 0.
func (p *Process) Wait() (status int, by syscall.Signal) {
	p.witness = startWitness()
	for p.poll(); !p.ended; p.poll() {
		if p.stopped != 0 && !p.suspended && p.followStop() {
			continue
		}
		sig := (<-p.relay.arrived).(syscall.Signal)
		p.poll()
		if !p.ended && sig != syscall.SIGCHLD && !p.relay.alreadyHandled(sig) {
			p.pass(sig)
		}
	}
	if p.witness != nil {
		p.witness.stop()
	}
	// In the background under "stty tostop", a last message would raise it for ever.
	signal.Ignore(syscall.SIGTTOU)
	if !p.status.Signaled() {
		return p.status.ExitStatus(), 0
	}
	by = p.status.Signal()
	return 128 + int(by), by
}

// poll brings the command's state up to date, and reaps adopted orphans.
func (p *Process) poll() {
	for !p.ended {
		pid, err := syscall.Wait4(-1, &p.status, syscall.WNOHANG|syscall.WUNTRACED|syscall.WCONTINUED, nil)
		switch {
		case errors.Is(err, syscall.EINTR):
		case err != nil || pid == 0:
			return
		case pid != p.PID:
			ended := p.status.Exited() || p.status.Signaled()
			if ended && p.witness != nil && pid == p.witness.pid {
				p.witness = nil
			}
		case p.status.Exited() || p.status.Signaled():
			p.ended = true
		case p.status.Stopped():
			p.stopped = p.status.StopSignal()
			p.suspended = false
		default:
			p.stopped, p.suspended = 0, false
		}
	}
}

// note records the arrival of sig and returns its origin.
func (p *Process) note(sig syscall.Signal) origin {
	from := p.relay.origin(sig)
	switch {
	case slices.Contains(stops, sig):
		p.stopAsked = sig
	case sig == syscall.SIGCONT:
		p.stopAsked = 0
	}
	return from
}

// pass sends sig on unless the command has had it.
func (p *Process) pass(sig syscall.Signal) {
	sender := lastSender(sig)
	from := p.note(sig)
	group, err := syscall.Getpgid(p.PID)
	ownGroup := err == nil && group == p.PID // it has made a group of its own, as timeout(1) does
	target := p.PID
	if from == terminal {
		p.sentToGroup(sig, 0) // so that the witness is clear for the next one
	}
	switch {
	case from == own:
		return
	case from == sent && p.reachedCommand(sig, sender, ownGroup):
		return
	case from == terminal && !ownGroup:
		return
	case from == terminal:
		target = -group
	case sig == syscall.SIGCONT && p.resuming:
		p.resuming = false
		if !p.suspended {
			return // fg or bg continued the whole group
		}
		if ownGroup {
			target = -group
		}
	}
	_ = syscall.Kill(target, sig)
}

// How long a sender may take between signalling this process and the witness. SLURM's daemon
// signals the processes of a task one by one.
const (
	senderTime = 20 * time.Millisecond
	slurmTime  = time.Second
)

// reachedCommand reports whether the process sender, which sent sig here, sent it to the command too.
func (p *Process) reachedCommand(sig syscall.Signal, sender int, ownGroup bool) bool {
	if info, _ := proc.Stat(sender); info.Name == "slurmstepd" {
		return p.sentToGroup(sig, slurmTime)
	}
	return p.sentToGroup(sig, senderTime) && !ownGroup
}

// sentToGroup reports whether the witness got sig too, or gets it within patience. Stopping and
// continuing twice does no harm, so it is asked about fatal signals only.
func (p *Process) sentToGroup(sig syscall.Signal, patience time.Duration) bool {
	if p.witness == nil || !isFatal(sig) {
		return false
	}
	deadline := time.Now().Add(patience)
	for !p.witnessed.has(sig) && !p.witness.pending().has(sig) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(time.Millisecond)
	}
	if old := p.witness; old.pending().has(sig) {
		p.witness = startWitness()
		p.witnessed |= old.pending()
		old.stop()
	}
	p.witnessed &^= setOf(sig)
	return true
}

// Leftovers returns the processes that the command started and that still run, oldest first.
// Call it after [Process.Wait]. Helpers that end with their parent get a moment to do so.
func (p *Process) Leftovers() []proc.Info {
	const moment = 100 * time.Millisecond
	if isChildless() { // the orphans of the command would have been adopted
		return nil
	}
	f := Target{Owner: proc.Self(), Child: p.ID}.family()
	for deadline := time.Now().Add(moment); len(f.others()) > 0 && time.Now().Before(deadline); f.update() {
		time.Sleep(moment / 20)
	}
	return f.others()
}

// followStop suspends this process if job control stopped the command, and
// reports whether it did. Whoever pauses the command alone will continue it
// alone, and this process must then be awake to give its memory back.
func (p *Process) followStop() bool {
	sig := p.stopAsked
	if sig == 0 && slices.Contains(stops, p.stopped) && inForeground() {
		sig = p.stopped // an editor that reads Ctrl-Z as a key and stops itself
	}
	if sig == 0 {
		return false
	}
	for _, stop := range stops {
		if unread(stop) { // passed on after the suspension, it would stop the command again
			p.note(stop)
		}
	}
	if p.resuming && unread(syscall.SIGCONT) { // it ended the suspension before this one
		p.note(syscall.SIGCONT)
	}
	p.suspended, p.stopAsked = true, 0
	raiseIf(sig, func() bool {
		p.poll()
		p.resuming = p.suspended && !p.ended
		return p.resuming && !unread(syscall.SIGCONT)
	})
	return true
}

// inForeground reports whether this process's group has the terminal.
func inForeground() bool {
	fd, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	group, err := unix.IoctlGetInt(fd, unix.TIOCGPGRP)
	return err == nil && int(int32(group)) == syscall.Getpgrp()
}

func sessionLeader() bool {
	session, err := unix.Getsid(0)
	return err == nil && session == os.Getpid()
}

// SignalName returns a name such as "SIGTERM".
func SignalName(sig syscall.Signal) string {
	if name := unix.SignalName(sig); name != "" {
		return name
	}
	return fmt.Sprintf("signal %d", int(sig))
}
