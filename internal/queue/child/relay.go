package child

import (
	"cmp"
	"context"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"
)

var (
	// fatal signals would end a command that set no handler.
	fatal = append([]syscall.Signal{
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGABRT, syscall.SIGUSR1,
		syscall.SIGUSR2, syscall.SIGPIPE, syscall.SIGALRM, syscall.SIGTERM, syscall.SIGXCPU,
		syscall.SIGXFSZ, syscall.SIGVTALRM,
	}, platformFatal...)

	// faults are fatal too, but Go reports them only when another process sends them.
	faults = []syscall.Signal{
		syscall.SIGILL, syscall.SIGTRAP, syscall.SIGBUS, syscall.SIGFPE, syscall.SIGSEGV, syscall.SIGSYS,
	}

	// stops suspend a command that set no handler.
	stops = []syscall.Signal{syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU}
)

// byTerminal reports whether a terminal sends sig, which it does to a whole
// process group.
func byTerminal(sig syscall.Signal) bool {
	return sig == syscall.SIGINT || sig == syscall.SIGQUIT || sig == syscall.SIGWINCH || slices.Contains(stops, sig)
}

// isFatal reports whether sig would end a command that set no handler.
func isFatal(sig syscall.Signal) bool {
	return slices.Contains(fatal, sig) || slices.Contains(faults, sig)
}

// A signalSet has bit N-1 for signal N, as the kernel's has.
type signalSet uint64

func setOf(sig syscall.Signal) signalSet { return 1 << (sig - 1) }

func (s signalSet) has(sig syscall.Signal) bool { return s&setOf(sig) != 0 }

// An origin says who raised a signal.
type origin int

const (
	sent     origin = iota // another process, or the kernel for this process alone
	terminal               // the terminal, for the whole process group
	own                    // this process, by a write to a closed pipe or past a size limit
)

// A Relay catches this process's signals for one command at a time. Before the command
// starts, a fatal signal cancels it; afterwards, signals are passed on.
type Relay struct {
	arrived chan os.Signal
	traced  []syscall.Signal // those for which [unread] works
	ignored []syscall.Signal // inherited so, and left alone until the command has inherited them too
	started bool             // a command has been started before
	sentINT bool             // the last SIGINT came from a process, not from Ctrl-C

	catchesJobControl bool
}

// NewRelay starts catching fatal signals. A process makes at most one.
func NewRelay() *Relay {
	r := &Relay{arrived: make(chan os.Signal, 256)}
	r.catchUnlessIgnored(fatal...)
	for _, sig := range faults {
		signal.Notify(r.arrived, sig)
	}
	return r
}

// CatchJobControl catches the signals of job control too. [Relay.Start] does that if need be, but
// it takes a while, so a process with no terminal can do it ahead.
func (r *Relay) CatchJobControl() {
	if r.catchesJobControl {
		return
	}
	r.catchesJobControl = true
	signal.Notify(r.arrived, syscall.SIGCHLD)
	r.catchUnlessIgnored(stops...)
	r.catchUnlessIgnored(syscall.SIGCONT, syscall.SIGWINCH)
}

// prepareForCommand leaves ignored, for the command to inherit, the signals that this process inherited so.
func (r *Relay) prepareForCommand() {
	r.CatchJobControl()
	if !r.started {
		r.started = true
		return
	}
	r.catch(syscall.SIGTTOU) // ignored since the last command ended
	for _, sig := range r.ignored {
		signal.Ignore(sig)
	}
}

func (r *Relay) catchUnlessIgnored(sigs ...syscall.Signal) {
	for _, sig := range sigs {
		if isIgnored(sig) {
			r.ignored = append(r.ignored, sig)
		} else {
			r.catch(sig)
		}
	}
}

func (r *Relay) catch(sig syscall.Signal) {
	signal.Notify(r.arrived, sig)
	if trace(sig) && !slices.Contains(r.traced, sig) {
		r.traced = append(r.traced, sig)
	}
}

// alreadyHandled reports whether os/signal has delivered sig for an arrival that was
// noticed sooner.
func (r *Relay) alreadyHandled(sig syscall.Signal) bool {
	return slices.Contains(r.traced, sig) && !unread(sig)
}

// An Interrupt is the error of a command that a signal cancelled before it started.
type Interrupt struct{ Signal syscall.Signal }

func (i *Interrupt) Error() string {
	return "cancelled by " + SignalName(i.Signal) + " before the job started"
}

// interrupt returns an [*Interrupt] if the arrival of sig cancels the command.
func (r *Relay) interrupt(sig syscall.Signal) error {
	if r.origin(sig) == own || !isFatal(sig) {
		return nil
	}
	return &Interrupt{sig}
}

func (r *Relay) origin(sig syscall.Signal) origin {
	from := originOf(sig)
	if sig == syscall.SIGINT {
		r.sentINT = from == sent
	}
	return from
}

// Await returns the result of work, which is done before the command starts. A
// fatal signal cancels work's context and makes the error an [*Interrupt]. Work
// that then does not return, as inside a hung driver, is left behind.
func Await[T any](r *Relay, work func(context.Context) (T, error)) (T, error) {
	type outcome struct {
		value T
		err   error
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	done := make(chan outcome, 1)
	go func() {
		value, err := work(ctx)
		done <- outcome{value, err}
	}()
	var interrupt error
	var patience <-chan time.Time
	for {
		select {
		case o := <-done:
			return o.value, cmp.Or(interrupt, o.err)
		case <-patience:
			return *new(T), interrupt
		case arrival := <-r.arrived:
			sig := arrival.(syscall.Signal)
			if err := r.interrupt(sig); err != nil && interrupt == nil {
				interrupt = err
				patience = time.After(time.Second)
				cancel()
			}
			if slices.Contains(stops, sig) { // caught since an earlier command
				raiseIf(sig, func() bool { return true })
			}
		}
	}
}

// Mirror takes the signal that ended or cancelled the command. If that was
// Ctrl-C it ends this process the same way, and otherwise it returns. A shell
// stops a loop or a script only for a child that died of the signal, not for one
// that exited with 130. A session's leader has no such shell above it.
func (r *Relay) Mirror(by syscall.Signal) {
	if by != syscall.SIGINT || r.sentINT || !inForeground() || sessionLeader() {
		return
	}
	signal.Reset(syscall.SIGINT)
	raise(syscall.SIGINT)
}
