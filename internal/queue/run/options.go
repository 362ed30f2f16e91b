package run

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/sweep"
	"github.com/berth/berth/internal/queue/torchenv"
	"github.com/berth/berth/internal/text/size"
)

// The limits on what the flags take.
const (
	maxName     = 200 // bytes, of a job's name or a group's
	maxRetries  = 1000
	maxPriority = 1_000_000
)

// Options are the flags of berth run. A nil pointer is a flag that was not given.
// A job stores those that have a name in JSON, which they therefore keep for good.
type Options struct {
	Args   []string `json:"-"` // the command
	Dashed bool     `json:"-"` // it came after --
	Name   string   `json:"-"`

	Mem      *int64         `json:"mem,omitempty"`
	MemAuto  bool           `json:"mem_auto,omitempty"` // --mem auto; Mem is then nil
	Enforce  string         `json:"enforce,omitempty"`  // empty for the administrator's default
	RAM      *int64         `json:"ram,omitempty"`
	GPUs     *int           `json:"gpus,omitempty"`
	Devices  *string        `json:"devices,omitempty"`
	Pack     bool           `json:"pack,omitempty"`
	Disperse bool           `json:"disperse,omitempty"`
	Headroom float64        `json:"headroom,omitempty"`
	Priority int            `json:"priority,omitempty"`
	Timeout  *time.Duration `json:"timeout,omitempty"` // 0 is no waiting at all
	Time     *time.Duration `json:"time,omitempty"`

	Preemptible bool `json:"preemptible,omitempty"`
	Retries     int  `json:"retries,omitempty"`

	Indices    bool  `json:"indices,omitempty"`
	Expandable *bool `json:"expandable,omitempty"`
	Cap        bool  `json:"cap,omitempty"`

	Submitting `json:"-"`
}

// Submitting is the flags that say which jobs to make, and how they stand to others.
type Submitting struct {
	Detach     bool
	DryRun     bool
	Group      *string
	MaxRunning *int
	Params     []string
	From       *string
	After      []string // ids and groups
	AfterAny   []string
}

// IsSweep reports whether the flags may make several jobs.
func (s *Submitting) IsSweep() bool { return s.Params != nil || s.From != nil }

// Detaches reports whether --detach is given or implied.
func (s *Submitting) Detaches() bool {
	return s.Detach || s.IsSweep() || s.Group != nil || s.MaxRunning != nil
}

func (s *Submitting) hasDependencies() bool { return s.After != nil || s.AfterAny != nil }

// check finds the mistakes that need no look at the machine.
func (o *Options) check() error {
	switch {
	case len(o.Args) == 0 && o.From == nil:
		return errors.New("no command to run; write it after --, as in: berth run --mem 8GiB -- python train.py")
	case len(o.Args) > 0 && o.From != nil:
		return fmt.Errorf("--from gives the commands, so %q cannot be one too; drop one of them", o.Args[0])
	case len(o.Args) > 0 && o.straySwitchValue():
		return fmt.Errorf("%q would be run as the command; a switch takes its value after =, as in --expandable-segments=false",
			o.Args[0])
	case o.Retries < 0 || o.Retries > maxRetries:
		return fmt.Errorf("--retries is %d; it must be from 0 to %d", o.Retries, maxRetries)
	case o.Preemptible && !o.Detaches():
		return errors.New("--preemptible needs --detach, since the job may be stopped and started again later")
	}
	if err := o.checkAsk(); err != nil {
		return err
	}
	return o.checkSubmitting()
}

// checkAsk checks the flags that ask for room.
func (o *Options) checkAsk() error {
	switch {
	case o.Mem != nil && *o.Mem < size.MiB:
		return tooSmall("--mem", *o.Mem)
	case o.RAM != nil && *o.RAM < size.MiB:
		return tooSmall("--ram", *o.RAM)
	case o.GPUs != nil && *o.GPUs < 1:
		return fmt.Errorf("--gpus is %d; it must be 1 or more, and --devices cpu runs without a GPU", *o.GPUs)
	case !(o.Headroom >= 0 && o.Headroom < 1):
		return fmt.Errorf("--headroom is %v; it is a fraction of each device, at least 0 and under 1, such as 0.1", o.Headroom)
	case o.Pack && o.Disperse:
		return errors.New("--pack takes the fullest GPU and --disperse the emptiest; drop one of them")
	case o.Priority < -maxPriority || o.Priority > maxPriority:
		return fmt.Errorf("--priority is %d; it must be from -%d to %[2]d", o.Priority, maxPriority)
	case o.Timeout != nil && *o.Timeout < 0:
		return fmt.Errorf("--timeout is %v; it cannot be negative", *o.Timeout)
	case o.Time != nil && *o.Time <= 0:
		return fmt.Errorf("--time is %v; give the longest that the job may run, such as 2h, or leave it out", *o.Time)
	case len(o.Name) > maxName:
		return fmt.Errorf("--name has %d bytes; the limit is %d", len(o.Name), maxName)
	case o.Cap && o.Mem == nil:
		return errors.New("--cap holds a job to its claim, so it needs --mem with a size")
	case o.Cap && o.mem() <= torchenv.ContextBytes:
		return fmt.Errorf("--cap leaves 1 GiB of the claim for the CUDA context, so --mem must be more than that, not %s",
			size.Format(o.mem()))
	}
	return nil
}

func tooSmall(flag string, bytes int64) error {
	example := "8GiB or " + flag + " 512MiB"
	if bytes > 0 && bytes <= 256 {
		example = fmt.Sprintf("%dGiB", bytes)
	} else if bytes > 0 {
		example = fmt.Sprintf("%dMiB", bytes)
	}
	return fmt.Errorf("%s is %s, under the least claim of 1 MiB; a bare number is bytes, so give a unit, as in %[1]s %[3]s",
		flag, size.Format(bytes), example)
}

func (o *Options) checkSubmitting() error {
	switch {
	case o.Group != nil && o.group() == "":
		return errors.New("--group is empty; give a name, such as --group sweep-1")
	case len(o.group()) > maxName:
		return fmt.Errorf("--group has %d bytes; the limit is %d", len(o.group()), maxName)
	case o.MaxRunning != nil && *o.MaxRunning < 1:
		return fmt.Errorf("--max-running is %d; it must be 1 or more, and 'berth hold' keeps jobs from starting", *o.MaxRunning)
	case o.MaxRunning != nil && o.Group == nil && !o.IsSweep():
		return errors.New("--max-running limits a group; add --group NAME")
	case o.noWait() && (o.IsSweep() || o.MaxRunning != nil || o.hasDependencies()):
		return errors.New("--no-wait is for one job that can start now, not with --param, --from, --max-running or --after")
	}
	return nil
}

// straySwitchValue catches "--expandable-segments true -- python train.py", which
// would succeed without having trained.
func (o *Options) straySwitchValue() bool {
	word := strings.ToLower(o.Args[0])
	isValue := word == "true" || word == "false"
	return isValue && !o.Dashed && len(o.Args) > 1 && (o.Expandable != nil || o.Args[1] == "--")
}

// find looks a command up. A word before -- that is no command is a mistake in the flags.
func (o *Options) find(args []string) (child.Command, error) {
	command, err := child.Find(args)
	failure, failed := errors.AsType[*child.StartError](err)
	if failed && failure.Status == child.StatusNotFound && !o.Dashed && slices.Contains(args, "--") {
		err = fmt.Errorf("%q stands before --, and is neither a flag nor a command; "+
			"look for a flag without its value, or a value with a space and no quotes", args[0])
	}
	return command, err
}

// valueOf returns the value of a flag, or zero if it was not given.
func valueOf[T any](flag *T) (value T) {
	if flag == nil {
		return value
	}
	return *flag
}

// mem returns the size after --mem, or 0.
func (o *Options) mem() int64 { return valueOf(o.Mem) }

func (o *Options) count() int { return max(1, valueOf(o.GPUs)) }

func (o *Options) noWait() bool { return o.Timeout != nil && *o.Timeout == 0 }

func (s *Submitting) group() string { return strings.TrimSpace(valueOf(s.Group)) }

// needsWrapper reports whether a flag asks for something that only a wrapper can do.
func (o *Options) needsWrapper() bool {
	return o.Mem != nil || o.MemAuto || o.RAM != nil || o.Time != nil || o.Retries > 0 || o.hasDependencies()
}

// name is what all users see of the job, so it never holds the command's arguments.
func (o *Options) name() string {
	if len(o.Args) == 0 {
		return publicName(o.Name, "")
	}
	return publicName(o.Name, new(sweep.Namer).Script(o.Args))
}

func publicName(given, script string) string {
	name := strings.TrimSpace(given)
	if name == "" {
		name = script
	}
	return strings.ToValidUTF8(name[:min(len(name), maxName)], "")
}
