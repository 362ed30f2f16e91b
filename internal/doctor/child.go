package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/internal/text"
)

// An event is one message from a probe, with one field set. Events travel as JSON
// on eventFD, since drivers write to standard output.
type event struct {
	Step    string   `json:",omitempty"` // what the probe is about to do
	Finding *Finding `json:",omitempty"`
	Device  *Device  `json:",omitempty"`
	Speed   *Speed   `json:",omitempty"`
	Done    bool     `json:",omitempty"`
}

const (
	eventFD = 3
	// childVariable tells a probe that eventFD is its parent's pipe.
	childVariable = "BERTH_DOCTOR_CHILD"
)

// A reporter is a probe's end of the conversation.
type reporter func(event)

func (r reporter) step(what string) { r(event{Step: what}) }

func (r reporter) find(check string, s Status, detail, fix string) {
	r(event{Finding: &Finding{check, s, detail, fix}})
}

// Serve runs the named probe in a process that [Options.Command] started.
func Serve(name string) error {
	var run func(reporter)
	if device, ok := strings.CutPrefix(name, testPrefix); ok {
		run = func(r reporter) { testDevice(r, device) }
	} else if i := slices.IndexFunc(probes(), func(p probe) bool { return p.name == name }); i >= 0 {
		run = probes()[i].run
	} else {
		return fmt.Errorf("there is no probe %q", name)
	}
	return serve(run)
}

func serve(run func(reporter)) error {
	if os.Getenv(childVariable) == "" {
		return errors.New("a probe runs only as a child of berth doctor")
	}
	// Standard input ends with the parent, and a hung probe must not outlive that.
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	out := json.NewEncoder(os.NewFile(eventFD, "events"))
	run(func(e event) { _ = out.Encode(e) }) // a broken pipe fails the last one too
	return out.Encode(event{Done: true})
}

// exitTime bounds the wait for a killed child, since one that is stuck inside
// the kernel does not die.
const exitTime = 2 * time.Second

// run returns the events of one probe. If the probe does not finish, the last is
// a failure of the given check.
func (o Options) run(ctx context.Context, probe, check string) (events []event) {
	report := reporter(func(e event) { events = append(events, e) })
	c, err := start(append(slices.Clone(o.Command), probe))
	if err != nil {
		report.find(check, Fail, "cannot start a probe: "+err.Error(), "")
		return events
	}
	defer c.stop()
	for step := "starting"; ; {
		select {
		case e, ok := <-c.events:
			switch {
			case !ok:
				report.find(check, Fail, fmt.Sprintf("crashed while %s: %s", step, c.howItEnded(o.Timeout)), "")
				return events
			case e.Done:
				c.waitForExit(o.Timeout)
				return events
			case e.Step != "":
				step = e.Step
			default:
				report(e)
			}
		case <-time.After(o.Timeout):
			report.find(check, Fail, fmt.Sprintf("no answer for %s while %s", text.Duration(o.Timeout), step),
				"if the machine is only slow, raise --timeout; if it hangs, dmesg usually says why")
			return events
		case <-ctx.Done():
			report.find(check, Fail, "interrupted while "+step, "")
			return events
		}
	}
}

// A child is a running probe.
type child struct {
	cmd     *exec.Cmd
	pipe    *os.File
	events  chan event    // closed when the pipe ends
	exited  chan struct{} // closed once cmd has been waited for
	stopped chan struct{}
	output  head
}

func start(argv []string) (*child, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer w.Close()
	c := &child{pipe: r, events: make(chan event), exited: make(chan struct{}), stopped: make(chan struct{})}
	c.cmd = exec.Command(argv[0], argv[1:]...)
	c.cmd.Env = append(os.Environ(), childVariable+"=1")
	c.cmd.Stdout, c.cmd.Stderr, c.cmd.ExtraFiles = &c.output, &c.output, []*os.File{w}
	_, err = c.cmd.StdinPipe()
	if err == nil {
		err = c.cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	go func() {
		_ = c.cmd.Wait() // howItEnded reads the state
		close(c.exited)
	}()
	go func() {
		defer close(c.events)
		for in := json.NewDecoder(r); ; {
			var e event
			if in.Decode(&e) != nil {
				return
			}
			select {
			case c.events <- e:
			case <-c.stopped:
				return
			}
		}
	}()
	return c, nil
}

func (c *child) waitForExit(within time.Duration) bool {
	select {
	case <-c.exited:
		return true
	case <-time.After(within):
		return false
	}
}

func (c *child) stop() {
	close(c.stopped)
	_ = c.cmd.Process.Kill() // fails if it has exited
	_ = c.pipe.Close()
	c.waitForExit(exitTime)
}

// howItEnded says how a child ended, with the first thing that it printed.
func (c *child) howItEnded(within time.Duration) string {
	how := "it stopped answering"
	if c.waitForExit(within) {
		how = c.cmd.ProcessState.String()
	}
	if line := c.output.firstLine(); line != "" {
		return line + " (" + how + ")"
	}
	return how
}

// head keeps the start of what is written to it.
type head struct {
	mu   sync.Mutex
	kept []byte
}

func (h *head) Write(p []byte) (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.kept = append(h.kept, p[:min(len(p), 512-len(h.kept))]...)
	return len(p), nil
}

func (h *head) firstLine() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	line, _, _ := strings.Cut(strings.TrimSpace(string(h.kept)), "\n")
	return line
}
