package onnx

import (
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth"
	"github.com/berth/berth/allot"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/text/errtext"
)

const maxThreads = 4096

// Options adjust [Load]. The zero value suits most programs.
type Options struct {
	// Device is the CPU or a CUDA device. The zero value means the Manager's current
	// device if the runtime can use it, and otherwise the CPU, with a warning in the log.
	Device berth.Device

	// Threads gives the model that many CPU threads of its own. With zero, it shares
	// one pool with all other such models, of the job's cores: [allot.Cores].
	Threads int

	// IgnoreDimNames lets input dimensions that share a name differ in size. It is
	// for models whose exporter used one name for unrelated dimensions.
	IgnoreDimNames bool

	// Optimization is how much the runtime rewrites the graph as it loads.
	Optimization Optimization

	// Settings are the runtime's session configuration entries, such as
	// "session.disable_prepacking": "1".
	Settings map[string]string

	// Providers are execution providers, in order of preference. CUDA follows them on a
	// CUDA device, unless it is listed, and the CPU comes last.
	Providers []Provider

	// CustomOps are the paths of shared libraries that hold custom operators.
	CustomOps []string
}

// An Optimization is one of the runtime's levels of graph optimization.
type Optimization int

// The levels, from the most to the least.
const (
	OptimizeAll      Optimization = iota // also changes the layout of convolutions
	OptimizeExtended                     // also fuses operators such as attention
	OptimizeBasic                        // folds constants and removes redundant nodes
	OptimizeNone
)

var optimizations = map[Optimization]ort.Optimization{
	OptimizeAll:      ort.EnableAll,
	OptimizeExtended: ort.EnableExtended,
	OptimizeBasic:    ort.EnableBasic,
	OptimizeNone:     ort.DisableAll,
}

// A Provider is an execution provider that the installed runtime was built with.
type Provider struct {
	// Name is such as "TensorRT", "OpenVINO", "CoreML", "XNNPACK" or "CUDA", in any letter
	// case, with or without "ExecutionProvider".
	Name string

	// Options are those that the provider's page of the runtime's manual lists.
	Options map[string]string
}

// sessionConfig checks the options and translates them.
func (o Options) sessionConfig(rt *ort.Runtime) (ort.Config, error) {
	c := ort.Config{Threads: o.Threads, Cores: allot.Cores(), Settings: o.Settings, CustomOps: o.CustomOps}
	if o.Threads < 0 || o.Threads > maxThreads {
		return c, fmt.Errorf("onnx: Threads is %d; use 1 to %d, or 0 to share the job's cores", o.Threads, maxThreads)
	}
	level, ok := optimizations[o.Optimization]
	if !ok {
		return c, fmt.Errorf("onnx: Optimization is %d; use a constant such as OptimizeBasic", o.Optimization)
	}
	c.Optimization = level
	for key := range o.Settings {
		if ort.IsReservedSetting(key) {
			return c, fmt.Errorf("onnx: berth needs the setting %q for itself, to manage the model's memory; leave it out", key)
		}
	}
	if slices.Contains(o.CustomOps, "") {
		return c, fmt.Errorf("onnx: CustomOps has an empty path; give that of a shared library")
	}
	for _, p := range o.Providers {
		name, ok := rt.FindProvider(strings.TrimSpace(p.Name))
		if !ok {
			return c, errtext.Newf(berth.ErrUnavailable, "onnx: %s has no provider %q, only %s; set %s to a build that has it",
				rt.Path, p.Name, strings.Join(rt.Providers, ", "), ort.Variable)
		}
		provider := ort.Provider{Name: name, Options: p.Options}
		if err := checkProviderOptions(provider); err != nil {
			return c, err
		}
		c.Providers = append(c.Providers, provider)
	}
	return c, nil
}

func checkProviderOptions(p ort.Provider) error {
	if !p.UsesCUDA() {
		return nil
	}
	for key, value := range p.Options {
		isOff := value == "0" || strings.EqualFold(value, "false")
		switch {
		case key == "device_id":
			return fmt.Errorf("onnx: %s has the option %q; choose the device with Options.Device instead", p.Name, key)
		case strings.Contains(key, "cuda_graph") && !isOff:
			return fmt.Errorf("onnx: %s has the option %q, but a CUDA graph would go on reading the first run's tensors; leave it out",
				p.Name, key)
		}
	}
	return nil
}
