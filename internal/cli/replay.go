package cli

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/memory/replay"
	"github.com/berth/berth/internal/memory/trace"
	"github.com/berth/berth/internal/system/atomicfile"
)

const maxReplayThreads = 999

type replayFlags struct {
	replay.Options
	expandable, minCapacity bool
	device, plot            string
	gpu, lines              int
}

func newReplay(a *app) *cobra.Command {
	var f replayFlags
	cmd := &cobra.Command{
		Use:   "replay TRACE",
		Short: "Replay an allocation trace or a PyTorch memory snapshot",
		Long: `Replay runs a history of allocations through berth's allocator, on a device that only
counts bytes, and reports the memory reserved, the driver calls and the time an event.

TRACE is text, with lines of "a ID BYTES" and "f ID", or a snapshot written by PyTorch's
torch.cuda.memory._dump_snapshot. Either may be gzipped; - is standard input. For a
snapshot, replay also says how much was live, how much was lost to fragmentation, and
which lines held the most. Nothing in the file is executed.

Running out of memory is a result, not a failure: "ok" is false and the exit status is 0.`,
		Example: `  berth replay bench/traces/gpt2-train.trace.gz --capacity 80GiB
  berth replay bench/traces/llama-lora.trace.gz --min-capacity --json
  berth replay snapshot.pickle --plot memory.svg`,
		Args: cobra.ExactArgs(1),
	}
	flags := cmd.Flags()
	flags.Var((*sizeValue)(&f.Capacity), "capacity", "the device's memory, or with --device a limit (default unlimited)")
	flags.BoolVar(&f.minCapacity, "min-capacity", false, "also find the least capacity, in steps of 2 MiB, that the trace fits in")
	flags.BoolVar(&f.expandable, "expandable", true, "map pages as needed; =false uses fixed segments")
	flags.IntVar(&f.Threads, "threads", 1, "run `N` copies of the trace at once")
	flags.StringVar(&f.device, "device", "", "make one untimed pass on the real `DEVICE`, such as cuda:0")
	flags.StringVar(&f.plot, "plot", "", "draw live and reserved memory over time in `FILE.svg`")
	flags.IntVar(&f.gpu, "gpu", 0, "read GPU `N` of a snapshot (default the one that held the most)")
	flags.IntVar(&f.lines, "lines", 10, "list the `N` lines of a snapshot that held the most (JSON has all)")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := f.check(cmd); err != nil {
			return usageError(cmd, err)
		}
		t, err := readTrace(args[0], f.gpu)
		if err != nil {
			return err
		}
		if s := t.Snapshot; s != nil && len(s.Others) > 0 && f.gpu == trace.AnyGPU {
			a.notef("showing GPU %d; the snapshot also covers %v, which --gpu chooses from", s.GPU, s.Others)
		}
		report, err := a.replay(t, &f)
		if err != nil {
			return err
		}
		if f.plot != "" {
			draw := func(w *os.File) error { return replay.Plot(w, filepath.Base(args[0]), t, f.Options) }
			if err := atomicfile.Write(f.plot, draw); err != nil {
				return fmt.Errorf("writing the plot: %w", err)
			}
		}
		if *asJSON {
			return a.printJSON(report)
		}
		return a.printReplay(report, f.lines)
	}
	return cmd
}

// check refuses flags that make no sense, and fills in what follows from them.
func (f *replayFlags) check(cmd *cobra.Command) error {
	given := cmd.Flags().Changed
	switch {
	case given("capacity") && f.Capacity <= 0:
		return errors.New("--capacity must be more than 0")
	case f.Threads < 1 || f.Threads > maxReplayThreads:
		return fmt.Errorf("--threads takes a number from 1 to %d", maxReplayThreads)
	case f.gpu < 0 || f.lines < 0:
		return errors.New("--gpu and --lines cannot be negative")
	case given("device") && strings.TrimSpace(f.device) == "":
		return errors.New("--device needs a device, such as cuda:0 or cpu")
	case (f.minCapacity || given("plot")) && f.Threads > 1:
		return errors.New("--min-capacity and --plot are repeatable only with one thread; leave out --threads")
	case (f.minCapacity || given("plot")) && given("device"):
		return errors.New("--min-capacity and --plot use the accounting-only device; leave out --device")
	case given("plot") && !strings.EqualFold(filepath.Ext(f.plot), ".svg"):
		return errors.New("--plot writes SVG, so the file's name must end in .svg")
	}
	if _, err := berth.ParseDevice(f.device); err != nil && given("device") {
		return err
	}
	f.Fixed = !f.expandable
	if !given("gpu") {
		f.gpu = trace.AnyGPU
	}
	return nil
}

func readTrace(path string, gpu int) (*trace.Trace, error) {
	in := os.Stdin
	if path != "-" {
		var err error
		if in, err = os.Open(path); err != nil {
			return nil, err
		}
		defer func() { _ = in.Close() }() // only read
	}
	t, err := trace.Read(in, gpu)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", in.Name(), err)
	}
	return t, nil
}

func (a *app) replay(t *trace.Trace, f *replayFlags) (*replayReport, error) {
	if f.device != "" {
		return a.replayOnDevice(t, f)
	}
	r := replay.New(t, f.Options)
	pass, err := r.First()
	if err != nil {
		return nil, err
	}
	report := newReplayReport(t, f.Options, pass)
	if report.OK {
		ns, err := r.Time()
		if err != nil {
			return nil, err
		}
		report.NsPerEvent = nullIfZero(math.Round(ns*10) / 10)
	}
	if f.minCapacity {
		capacity, pass, err := replay.MinCapacity(t, f.Fixed)
		if err != nil {
			return nil, err
		}
		report.MinCapacity, report.DriverCallsAtMin = &capacity, &pass.DriverCalls
	}
	return report, nil
}

func (a *app) replayOnDevice(t *trace.Trace, f *replayFlags) (*replayReport, error) {
	var h *berth.Handle
	var pass replay.Pass
	err := a.withManager(func(m *berth.Manager) error {
		d, err := m.Ensure(f.device)
		if err != nil {
			return err
		}
		if h, err = m.Handle(d); err != nil {
			return err
		}
		pass, err = replay.OnDevice(h, t, f.Options)
		return err
	})
	if err != nil {
		return nil, err
	}
	report := newReplayReport(t, f.Options, pass)
	report.Device = new(h.Device().String())
	report.DeviceName = new(deviceName(h.Info()))
	report.TeardownCalls = new(h.Stats().DriverCalls - pass.DriverCalls)
	return report, nil
}
