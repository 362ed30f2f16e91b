package onnx

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
	"github.com/berth/berth/onnx/internal/onnxfile"
)

// A Port is an input or output of a model.
type Port struct {
	Name string

	// DType is zero for an output that berth cannot hold, such as a sequence.
	DType berth.DType

	// Shape has -1 for each dynamic dimension. It is empty for a scalar, and nil if
	// the model leaves the rank open.
	Shape []int

	// Dims has each dimension's name, such as "batch", or "". It is nil if none has one.
	Dims []string

	// Labels holds a classifier's classes, for two kinds of output. One that the model
	// declares as a map from class to score for each row is a Float32 matrix, with a column
	// for each label. One that it declares as strings is Int64, and holds indices of labels.
	Labels []string
}

var dtypes = map[ort.ElementType]berth.DType{
	ort.Bool:           berth.Bool,
	ort.Uint8:          berth.Uint8,
	ort.Uint16:         berth.Uint16,
	ort.Uint32:         berth.Uint32,
	ort.Uint64:         berth.Uint64,
	ort.Int8:           berth.Int8,
	ort.Int16:          berth.Int16,
	ort.Int32:          berth.Int32,
	ort.Int64:          berth.Int64,
	ort.Float16:        berth.Float16,
	ort.BFloat16:       berth.BFloat16,
	ort.Float:          berth.Float32,
	ort.Double:         berth.Float64,
	ort.Complex64:      berth.Complex64,
	ort.Complex128:     berth.Complex128,
	ort.Float8E4M3FN:   berth.Float8E4M3FN,
	ort.Float8E4M3FNUZ: berth.Float8E4M3FNUZ,
	ort.Float8E5M2:     berth.Float8E5M2,
	ort.Float8E5M2FNUZ: berth.Float8E5M2FNUZ,
}

// A signature is what a model declares about its ports.
type signature struct {
	inputs   []port
	required int // how many inputs have no default; those come first
	outputs  []port
}

type port struct {
	Port
	element    ort.ElementType
	labelIndex map[string]int64 // for an output of strings

	// sameAs gives, for each dimension, the first input dimension of the same name.
	sameAs []axis

	// isBindable marks an output that the runtime can write to memory of ours.
	isBindable bool

	// isForeseeable marks a bindable output whose shape follows from the inputs' shapes,
	// so that it can be allocated before the run.
	isForeseeable bool
}

// An axis is one dimension of one input that has no default.
type axis struct{ input, dim int }

var noAxis = axis{-1, -1}

func newSignature(s *ort.Session, graph onnxfile.Graph, ignoreNames bool) (signature, error) {
	var sig signature
	var axes map[string]axis
	if !ignoreNames {
		axes = namedAxes(s.Inputs)
	}
	for _, p := range s.Inputs {
		in := newPort(p, graph, axes)
		if !p.HasDefault {
			sig.required++
		}
		if in.DType == 0 && !p.HasDefault {
			return sig, errtext.Newf(berth.ErrDType, "input %q is not a tensor of a type that berth has; "+
				"export the model with numeric inputs", p.Name)
		}
		sig.inputs = append(sig.inputs, in)
	}
	for _, p := range s.Outputs {
		out := newPort(p, graph, axes)
		out.Labels = graph.Maps[p.Name]
		if p.Type == ort.String && len(graph.Classes) > 0 {
			out.holdIndicesOf(graph.Classes)
		}
		// The runtime does not fill an output that is itself an input.
		out.isBindable = p.Type != ort.String && indexOf(sig.inputs, p.Name) < 0
		out.isForeseeable = out.isBindable && out.followsFromInputs()
		sig.outputs = append(sig.outputs, out)
	}
	return sig, nil
}

// namedAxes finds the first use of each dimension's name.
func namedAxes(inputs []ort.Port) map[string]axis {
	axes := map[string]axis{}
	for i, p := range inputs {
		for dim, name := range p.Dims {
			if _, seen := axes[name]; !seen && !p.HasDefault && !isPlaceholder(name) {
				axes[name] = axis{i, dim}
			}
		}
	}
	return axes
}

func newPort(p ort.Port, graph onnxfile.Graph, axes map[string]axis) port {
	q := port{Port: Port{Name: p.Name, DType: dtypes[p.Type], Shape: p.Shape}, element: p.Type}
	if len(p.Shape) == 0 && !graph.Ranked[p.Name] {
		q.Shape = nil // the runtime reports an open rank as a scalar
	}
	for _, name := range p.Dims {
		if name != "" {
			q.Dims = p.Dims
		}
		first, ok := axes[name]
		if !ok {
			first = noAxis
		}
		q.sameAs = append(q.sameAs, first)
	}
	return q
}

func (p *port) holdIndicesOf(labels []string) {
	p.DType = berth.Int64
	p.Labels = labels
	p.labelIndex = map[string]int64{}
	for i, label := range labels {
		p.labelIndex[label] = int64(i)
	}
}

// followsFromInputs reports whether each dimension is fixed or is an input's.
func (p *port) followsFromInputs() bool {
	for dim, n := range p.Shape {
		if n < 0 && p.sameAs[dim] == noAxis {
			return false
		}
	}
	return p.Shape != nil
}

// isPlaceholder reports whether exporters use the name to mean "any size".
func isPlaceholder(name string) bool {
	return slices.Contains([]string{"", "?", "*", "-1", "none", "unk", "unknown", "dynamic"}, strings.ToLower(name))
}

func indexOf(ports []port, name string) int {
	for i := range ports {
		if ports[i].Name == name {
			return i
		}
	}
	return -1
}

func describe(ports []port) []Port {
	list := make([]Port, len(ports))
	for i, p := range ports {
		list[i] = Port{p.Name, p.DType, slices.Clone(p.Shape), slices.Clone(p.Dims), slices.Clone(p.Labels)}
	}
	return list
}

// names lists the first few ports for a message.
func names(ports []port) string {
	const most = 12
	var list []string
	for _, p := range ports[:min(len(ports), most)] {
		list = append(list, strconv.Quote(p.Name))
	}
	if len(ports) > most {
		list = append(list, fmt.Sprintf("and %d more", len(ports)-most))
	}
	if list == nil {
		return "none"
	}
	return strings.Join(list, ", ")
}

// pattern writes a declared shape, such as [batch,3,?].
func (p *port) pattern() string {
	parts := make([]string, len(p.Shape))
	for i, n := range p.Shape {
		switch {
		case n >= 0:
			parts[i] = strconv.Itoa(n)
		case p.Dims != nil && p.Dims[i] != "":
			parts[i] = text.Safe(p.Dims[i])
		default:
			parts[i] = "?"
		}
	}
	return "[" + strings.Join(parts, ",") + "]"
}

// foresee appends a foreseeable output's shape to shape.
func (p *port) foresee(shape []int, inputs []operand) []int {
	for dim, n := range p.Shape {
		if a := p.sameAs[dim]; n < 0 {
			n = inputs[a.input].shape[a.dim]
		}
		shape = append(shape, n)
	}
	return shape
}
