package cli

import (
	"errors"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/berth/berth/internal/queue/run"
)

// askFlags adds to cmd the flags that ask for room. Once they have been parsed, the
// function that it returns completes o.
func askFlags(cmd *cobra.Command, o *run.Options) (read func() error) {
	var mem claimValue
	var ram sizeValue
	var timeout, limit durationValue
	gpus := gpuCount(1)
	f := cmd.Flags()
	f.SortFlags = false
	f.Var(&mem, "mem", "memory to claim on each GPU, such as 20GiB, or auto for berth run (default: whole idle GPUs)")
	f.Var(&mem, "gpu-mem", "the same as --mem")
	f.Var(&ram, "ram", "host memory to claim with the GPUs, both or neither")
	f.Var(&gpus, "gpus", "take `N` GPUs, all at once or none")
	devices := f.String("devices", "", "choose only from this `LIST`, in order of preference: 0,1,3 or UUIDs, or cpu")
	f.SetNormalizeFunc(deviceAsDevices)
	f.BoolVar(&o.Pack, "pack", false, "take the fullest GPU with room (default: an idle one first)")
	f.BoolVar(&o.Disperse, "disperse", false, "take the emptiest GPU")
	f.Var((*fractionValue)(&o.Headroom), "headroom", "leave this `FRACTION` of each device free, such as 0.1 or 10%")
	f.StringVar(&o.Name, "name", "", "the `NAME` that berth top shows to all users (default: the script's)")
	f.IntVar(&o.Priority, "priority", 0, "go before your own jobs with a lower `N`; other users' are not passed")
	f.Var(&limit, "time", "run for at most this long, such as 2h, which may let the job start sooner")
	f.Var(&timeout, "timeout", "give up after waiting this long, such as 90s, 2h or 1d")
	noWait := f.Bool("no-wait", false, "give up unless there is room now")

	return func() error {
		if *noWait && f.Changed("timeout") {
			return errors.New("--no-wait gives up at once and --timeout after a while; drop one of them")
		}
		if mem.auto && cmd.Name() != "run" {
			return errors.New("--mem auto learns from a command's earlier runs, so it is for berth run; give a size")
		}
		o.MemAuto = mem.auto
		o.Mem = given(int64(mem.sizeValue), !mem.auto && (f.Changed("mem") || f.Changed("gpu-mem")))
		o.RAM = given(int64(ram), f.Changed("ram"))
		o.Time = given(time.Duration(limit), f.Changed("time"))
		o.GPUs = given(int(gpus), f.Changed("gpus"))
		o.Devices = given(*devices, f.Changed("devices"))
		o.Timeout = given(time.Duration(timeout), f.Changed("timeout") || *noWait)
		return nil
	}
}

// deviceAsDevices lets --devices be spelt as berth load and berth doctor spell it.
func deviceAsDevices(_ *pflag.FlagSet, name string) pflag.NormalizedName {
	if name == "device" {
		return "devices"
	}
	return pflag.NormalizedName(name)
}
