package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/memory/load"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/shard"
)

type loadJSON struct {
	Tensors   int                         `json:"tensors"`
	Bytes     berth.Size                  `json:"bytes"`
	Seconds   *float64                    `json:"seconds"`
	Devices   map[berth.Device]berth.Size `json:"devices"`
	Verified  *bool                       `json:"verified"`
	Plan      shard.Map                   `json:"plan"`
	Simulated bool                        `json:"simulated"`
}

func newLoad(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "load FILE",
		Short: "Load a model, say where it went and how fast, and free it",
		Long: `Load a model, say where it went and how fast, and free it again.

FILE is a .safetensors, .npy, .npz or PyTorch file, or a sharded model's index or folder.
It goes to the first GPU that holds it. A model that no one GPU holds is spread over the
GPUs and then the host in whole layers, leaving a tenth of each GPU free. With --device it
fits there or fails. A dry run opens no GPU, so it cannot count the memory of a context.`,
		Example: `  berth load model.safetensors
  berth load --device cuda:1 --verify model.safetensors
  berth load --dry-run --json Llama-3-70B/`,
		Args: cobra.ExactArgs(1),
	}
	var o load.Options
	device := cmd.Flags().String("device", "", "load onto this `DEVICE` alone: cpu, mps, cuda or cuda:N")
	cmd.Flags().BoolVar(&o.Verify, "verify", false, "read every tensor back and compare it with the file")
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "show the plan and load nothing")
	cmd.Flags().BoolVar(&o.Map, "mmap", false, "map the file on the CPU, copy-on-write, instead of reading it")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if o.DryRun && o.Verify {
			return usageError(cmd, errors.New("--dry-run loads nothing for --verify to check"))
		}
		if err := o.Device.UnmarshalText([]byte(*device)); err != nil {
			return usageError(cmd, err)
		}
		keepHeapTight()
		return a.withManager(func(m *berth.Manager) error { return a.load(cmd.Context(), m, args[0], o, *asJSON) })
	}
	return cmd
}

func (a *app) load(ctx context.Context, m *berth.Manager, path string, o load.Options, asJSON bool) error {
	bar := progressBar{w: a.err}
	if isTerminal(a.err) {
		o.Progress = bar.update
	}
	r, err := load.Run(ctx, m, path, o)
	bar.clear()
	if err != nil {
		return err
	}
	out := loadJSON{
		Tensors: r.Tensors, Bytes: r.Bytes, Seconds: nullIfZero(r.Elapsed.Seconds()),
		Devices: map[berth.Device]berth.Size{}, Verified: nullIfZero(o.Verify),
	}
	table := text.Table{Header: []string{"DEVICE", "NAME", "TENSORS", "SIZE"}, Right: []int{2, 3}}
	var names []string
	for _, s := range r.Shares {
		h, err := m.Handle(s.Device)
		if err != nil {
			return err
		}
		out.Devices[s.Device], out.Simulated = s.Bytes, out.Simulated || h.Info().Simulated
		table.Add(s.Device.String(), deviceName(h.Info()), strconv.Itoa(s.Tensors), s.Bytes.String())
		names = append(names, s.Device.String())
	}
	switch {
	case len(names) > 1:
		a.notef("no one GPU has room for %s, so the model is spread over %s", r.Bytes, strings.Join(names, ", "))
	case o.Device.IsZero() && !o.Map && out.Devices[berth.CPU()] > 0 && m.Select() != berth.CPU():
		a.notef("no GPU has room for any layer, so the model goes to the CPU")
	}
	if o.DryRun {
		out.Plan = r.Plan
	}
	if asJSON {
		return a.printJSON(out)
	}
	if o.DryRun {
		plan := text.Table{Header: []string{"TENSOR", "DEVICE"}}
		for _, name := range slices.Sorted(maps.Keys(r.Plan)) {
			plan.Add(name, r.Plan[name].String())
		}
		err = errors.Join(a.printTable(plan), a.printf("\n"))
	}
	return errors.Join(err, a.printf("%s\n\n", loadHeadline(r, o)), a.printTable(table))
}

func loadHeadline(r *load.Result, o load.Options) string {
	what := fmt.Sprintf("%s, %s", text.Count(r.Tensors, "tensor"), r.Bytes)
	var line string
	switch {
	case o.DryRun:
		line = "would load " + what
	case o.Map:
		line = fmt.Sprintf("mapped %s in %s", what, text.Duration(r.Elapsed))
	default:
		rate := berth.Size(float64(r.Bytes) / max(r.Elapsed.Seconds(), 1e-6))
		line = fmt.Sprintf("loaded %s in %s (%s/s)", what, text.Duration(r.Elapsed), rate)
	}
	if o.Verify {
		line += "; verified"
	}
	return line
}
