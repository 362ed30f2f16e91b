package run

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/internal/queue/child"
	"github.com/berth/berth/internal/queue/torchenv"
	"github.com/berth/berth/internal/text/size"
)

// maxName bounds a job's name, in bytes.
const maxName = 200

// Options are the flags of berth run. A nil pointer is a flag that was not given.
// A detached job stores them as JSON, so a field keeps its name for good.
type Options struct {
	Args   []string // the command
	Dashed bool     // it came after --

	Mem      *int64
	MemAuto  bool   // --mem auto; Mem is then nil
	Enforce  string // empty for the administrator's default
	GPUs     *int
	Devices  *string
	Disperse bool
	Headroom float64
	Name     string
	Timeout  *time.Duration // 0 is no waiting at all

	Indices    bool
	Expandable *bool
	Cap        bool
	Detach     bool
}

// check finds the mistakes that need no look at the machine.
func (o *Options) check() error {
	mem := o.mem()
	switch {
	case len(o.Args) == 0:
		return errors.New("no command to run; write it after --, as in: berth run --mem 8GiB -- python train.py")
	case o.Mem != nil && mem < size.MiB:
		example := "8GiB or --mem 512MiB"
		if mem > 0 && mem <= 256 {
			example = fmt.Sprintf("%dGiB", mem)
		} else if mem > 0 {
			example = fmt.Sprintf("%dMiB", mem)
		}
		return fmt.Errorf("--mem is %s, under the least claim of 1 MiB; a bare number is bytes, so give a unit, as in --mem %s", size.Format(mem), example)
	case o.straySwitchValue():
		return fmt.Errorf("%q would be run as the command; a switch takes its value after =, as in --expandable-segments=false", o.Args[0])
	case o.GPUs != nil && *o.GPUs < 1:
		return fmt.Errorf("--gpus is %d; it must be 1 or more, and --devices cpu runs without a GPU", *o.GPUs)
	case !(o.Headroom >= 0 && o.Headroom < 1):
		return fmt.Errorf("--headroom is %v; it is a fraction of each device, at least 0 and under 1, such as 0.1", o.Headroom)
	case o.Timeout != nil && *o.Timeout < 0:
		return fmt.Errorf("--timeout is %v; it cannot be negative", *o.Timeout)
	case len(o.Name) > maxName:
		return fmt.Errorf("--name has %d bytes; the limit is %d", len(o.Name), maxName)
	case o.Cap && o.Mem == nil:
		return errors.New("--cap holds a job to its claim, so it needs --mem")
	case o.Cap && mem <= torchenv.ContextBytes:
		return fmt.Errorf("--cap leaves 1 GiB of the claim for the CUDA context, so --mem must be more than that, not %s", size.Format(mem))
	}
	return nil
}

// straySwitchValue catches "--expandable-segments true -- python train.py", which
// would succeed without having trained.
func (o *Options) straySwitchValue() bool {
	word := strings.ToLower(o.Args[0])
	return !o.Dashed && len(o.Args) > 1 && (word == "true" || word == "false") && (o.Expandable != nil || o.Args[1] == "--")
}

// find looks the command up. A word before -- that is no command is a mistake in the flags.
func (o *Options) find() (child.Command, error) {
	c, err := child.Find(o.Args)
	if e, ok := errors.AsType[*child.StartError](err); ok && e.Status == child.StatusNotFound && !o.Dashed && slices.Contains(o.Args, "--") {
		err = fmt.Errorf("%q stands before --, and is neither a flag nor a command; look for a flag without its value, or a value with a space and no quotes", o.Args[0])
	}
	return c, err
}

// mem returns the size after --mem, or 0.
func (o *Options) mem() int64 {
	if o.Mem == nil {
		return 0
	}
	return *o.Mem
}

func (o *Options) count() int {
	if o.GPUs == nil {
		return 1
	}
	return *o.GPUs
}

// name is what all users see of the job, so it never holds the command's arguments.
func (o *Options) name() string {
	if name := strings.TrimSpace(o.Name); name != "" {
		return name
	}
	base := filepath.Base(o.Args[0])
	return strings.ToValidUTF8(base[:min(len(base), maxName)], "")
}
