package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/format"
	"github.com/berth/berth/internal/memory/load"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/shard"
	"github.com/berth/berth/tensorfile"
)

type loadJSON struct {
	Fits      bool                        `json:"fits"`
	Tensors   int                         `json:"tensors"`
	Bytes     berth.Size                  `json:"bytes"`
	Mem       berth.Size                  `json:"mem_bytes"`
	GPUs      int                         `json:"gpus"`
	Seconds   *float64                    `json:"seconds"`
	Devices   map[berth.Device]berth.Size `json:"devices"`
	Verified  *bool                       `json:"verified"`
	LeftAlone []typedName                 `json:"left_alone"`
	Plan      shard.Map                   `json:"plan"`
	Simulated bool                        `json:"simulated"`
}

// A loadCommand is the flags of berth load.
type loadCommand struct {
	*app
	load.Options
	listAll, asJSON bool
}

func newLoad(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "load FILE",
		Short: "Load a model, say where it went and how fast, and free it",
		Long: `Load a model, say where it went and how fast, and free it again.

FILE is anything that 'berth inspect' reads. It goes to the first GPU that holds it. A model
that no one GPU holds is spread over the GPUs and then the host in whole layers, leaving a
tenth of each GPU free. With --device it fits there or fails.

A dry run reads headers only and opens no GPU. It says whether the model fits, where, and
what --mem its weights need, and exits 1 if it does not fit.`,
		Example: `  berth load model.safetensors
  berth load --device 1 --verify model.safetensors
  berth load --dry-run --dtype bfloat16 org/model`,
		Args: cobra.ExactArgs(1),
	}
	c := loadCommand{app: a}
	var types format.Options
	device := cmd.Flags().String("device", "", "load onto this `DEVICE` alone, or these: cpu, mps, 1, cuda:1, 0,1 or a UUID")
	addDTypeFlags(cmd, &types)
	cmd.Flags().BoolVar(&c.Verify, "verify", false, "read every tensor back and compare it with the file")
	cmd.Flags().BoolVar(&c.DryRun, "dry-run", false, "say whether and where it fits, and load nothing")
	cmd.Flags().BoolVarP(&c.listAll, "all", "a", false, "list every tensor with its device")
	cmd.Flags().BoolVar(&c.Map, "mmap", false, "map the file on the CPU, copy-on-write, instead of reading it")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if c.DryRun && c.Verify {
			return usageError(cmd, errors.New("--dry-run loads nothing for --verify to check"))
		}
		if c.Devices, err = devicesToLoadOn(cmd, *device); err != nil {
			return err
		}
		c.asJSON = *asJSON
		c.File = tensorfile.Options{
			DType:       berth.DType(types.DType),
			Overflow:    tensorfile.Overflow(types.Overflow),
			StoredDType: berth.DType(types.StoredDType),
		}
		keepHeapTight()
		return a.withManager(func(m *berth.Manager) error { return c.run(cmd.Context(), m, args[0]) })
	}
	return cmd
}

// devicesToLoadOn returns the devices that --device names. A bare kind is one device, as in PyTorch.
func devicesToLoadOn(cmd *cobra.Command, typed string) ([]berth.Device, error) {
	if strings.TrimSpace(typed) == "" {
		return nil, nil
	}
	if d, err := berth.ParseDevice(typed); err == nil {
		return []berth.Device{d}, nil
	}
	if _, err := platform.Parse(typed); err != nil {
		return nil, usageError(cmd, err)
	}
	picked, err := platform.Pick(platform.Real(), typed)
	if err != nil {
		return nil, err
	}
	devices := make([]berth.Device, len(picked))
	for i, name := range platform.Names(picked) {
		if devices[i], err = berth.ParseDevice(name); err != nil {
			return nil, err
		}
	}
	return devices, nil
}

func (c *loadCommand) run(ctx context.Context, m *berth.Manager, path string) error {
	bar := progressBar{w: c.err}
	if isTerminal(c.err) {
		c.Progress = bar.update
	}
	r, err := load.Run(ctx, m, path, c.Options)
	bar.clear()
	if r == nil {
		return withOverflowRemedy(err)
	}
	// With both, this is a dry run of a model that does not fit. The error says why.
	return errors.Join(c.report(m, r), err)
}

func (c *loadCommand) report(m *berth.Manager, r *load.Result) error {
	out := loadJSON{
		Fits: r.Plan != nil, Tensors: r.Tensors, Bytes: r.Bytes, Mem: r.Claim.Mem, GPUs: r.Claim.GPUs,
		Seconds: nullIfZero(r.Elapsed.Seconds()), Verified: nullIfZero(c.Verify),
		Devices: map[berth.Device]berth.Size{}, LeftAlone: []typedName{},
	}
	for _, e := range r.LeftAlone {
		out.LeftAlone = append(out.LeftAlone, typedName{e.Name, cmp.Or(e.Quantized, e.DType.String())})
	}
	c.noteLeftAlone(out.LeftAlone)
	shares := text.Table{Header: []string{"DEVICE", "NAME", "TENSORS", "SIZE"}, Right: []int{2, 3}}
	for _, s := range r.Shares {
		h, err := m.Handle(s.Device)
		if err != nil {
			return err
		}
		if c.DryRun {
			c.noteTightFit(h, s.Bytes)
		}
		out.Devices[s.Device] = s.Bytes
		out.Simulated = out.Simulated || h.Info().Simulated
		shares.Add(s.Device.String(), deviceName(h.Info()), strconv.Itoa(s.Tensors), s.Bytes.String())
	}
	if !c.DryRun {
		c.noteSpread(m, r)
	}
	if c.DryRun || c.listAll {
		out.Plan = r.Plan
	}
	if c.asJSON {
		return c.printJSON(out)
	}
	err := c.printf("%s\n", c.headline(r))
	if len(r.Shares) > 0 {
		err = errors.Join(err, c.printf("\n"), c.printTable(shares))
	}
	if c.listAll && len(r.Plan) > 0 {
		tensors := text.Table{Header: []string{"TENSOR", "DEVICE"}}
		for _, name := range slices.Sorted(maps.Keys(r.Plan)) {
			tensors.Add(name, r.Plan[name].String())
		}
		err = errors.Join(err, c.printf("\n"), c.printTable(tensors))
	}
	return err
}

// noteTightFit says so if a plan leaves a GPU less than a context may take. Only opening
// the GPU would show how much that is.
func (c *loadCommand) noteTightFit(h *berth.Handle, planned berth.Size) {
	if h.Device().Kind() == berth.KindCPU || h.Info().Unified {
		return
	}
	if memory, err := h.Memory(); err == nil && memory.Free-planned < load.ContextSize {
		c.notef("that leaves %s of %s for the GPU's context, which may need more; only a real load can tell",
			memory.Free-planned, h.Device())
	}
}

// noteSpread says so if a model did not go to one GPU on a machine that has any.
func (c *loadCommand) noteSpread(m *berth.Manager, r *load.Result) {
	isGPU := func(d berth.Device) bool { return d.Kind() != berth.KindCPU }
	wantedGPU := len(c.Devices) == 0 && !c.Map && slices.ContainsFunc(m.Devices(), isGPU)
	switch {
	case len(r.Shares) > 1:
		c.notef("no one GPU has room for %s, so the model is spread over %s", r.Bytes, sharesInWords(r))
	case len(r.Shares) == 1 && wantedGPU && !isGPU(r.Shares[0].Device):
		c.notef("no GPU has room for any layer, so the model goes to the CPU")
	}
}

func sharesInWords(r *load.Result) string {
	var names []string
	for _, s := range r.Shares {
		names = append(names, s.Device.String())
	}
	return strings.Join(names, ", ")
}

func (c *loadCommand) headline(r *load.Result) string {
	what := fmt.Sprintf("%s, %s", text.Count(r.Tensors, "tensor"), r.Bytes)
	var line string
	switch {
	case c.DryRun:
		return fmt.Sprintf("%s: %s\nits weights need %s, with %s for the GPU's context and nothing for activations",
			verdict(r), what, r.Claim.Flags(), load.ContextSize)
	case c.Map:
		line = fmt.Sprintf("mapped %s in %s", what, text.Duration(r.Elapsed))
	default:
		rate := berth.Size(float64(r.Bytes) / max(r.Elapsed.Seconds(), 1e-6))
		line = fmt.Sprintf("loaded %s in %s (%s/s)", what, text.Duration(r.Elapsed), rate)
	}
	if c.Verify {
		line += "; verified"
	}
	return line
}

// verdict says whether and where a model fits.
func verdict(r *load.Result) string {
	switch {
	case r.Plan == nil:
		return "does not fit"
	case len(r.Shares) == 0:
		return "fits"
	case len(r.Shares) == 1:
		return "fits on " + sharesInWords(r)
	}
	return "fits, spread over " + sharesInWords(r)
}
