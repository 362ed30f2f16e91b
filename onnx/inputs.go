package onnx

import (
	"fmt"
	"slices"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

// An operand is an input or output of a run.
type operand struct {
	port   int
	tensor *berth.Tensor // for an output, one that the run has made
	buffer *berth.Buffer // of the memory that the runtime is given
	shape  []int

	// The rest is for outputs.
	destination   *berth.Tensor // the caller's, if any
	isBound       bool          // the runtime is given its memory: the destination's, or tensor's
	isForeseen    bool          // it is bound to a tensor that is made before the run
	foreseenBytes int64
	isInScope     bool // the caller's scope owns tensor
}

// addOperand appends an operand for a port, reusing the memory of an earlier one's shape.
func addOperand(list *[]operand, port int) *operand {
	n := len(*list)
	*list = slices.Grow(*list, 1)[:n+1]
	o := &(*list)[n]
	*o = operand{port: port, shape: o.shape[:0]}
	return o
}

// forget ends the operands' borrows, and lets go of the caller's tensors.
func forget(list []operand) {
	for i := range list {
		list[i].release()
		list[i].tensor, list[i].destination = nil, nil
	}
}

func (o *operand) release() {
	if o.buffer != nil {
		_ = o.buffer.Release() // it fails only if the Manager was closed
		o.buffer = nil
	}
}

func (o *operand) memory(p *port) ort.Tensor {
	return ort.Tensor{Type: p.element, Shape: o.shape, Addr: o.buffer.Addr(), Bytes: int64(o.buffer.NBytes())}
}

// takeInputs checks the inputs, brings them to the model's device and borrows them. In
// r.in, those without a default come first, each at the index of its port.
func (r *run) takeInputs(given tensors) error {
	for i := range r.inputs {
		p := &r.inputs[i]
		t, isGiven := given[p.Name]
		if !isGiven && i >= r.required {
			continue
		}
		if t.DType() == 0 {
			return r.nameError(given, p)
		}
		o := addOperand(&r.in, i)
		o.tensor = t
		o.shape = append(o.shape, t.Shape()...)
	}
	if len(given) > len(r.in) {
		return r.nameError(given, nil)
	}
	for i := range r.in {
		if err := r.checkInput(&r.in[i]); err != nil {
			return err
		}
	}
	return r.borrowInputs()
}

// nameError blames an unknown name if there is one, since a misspelling also
// leaves an input missing.
func (s *signature) nameError(given tensors, missing *port) error {
	var unknown []string
	for name := range given {
		if indexOf(s.inputs, name) < 0 {
			unknown = append(unknown, name)
		}
	}
	if unknown != nil {
		return fmt.Errorf("there is no input %q; the inputs are %s", slices.Min(unknown), names(s.inputs))
	}
	return fmt.Errorf("input %q is missing; give it a %v tensor", missing.Name, missing.DType)
}

func (r *run) checkInput(o *operand) error {
	p := &r.inputs[o.port]
	if dt := o.tensor.DType(); dt != p.DType {
		return errtext.Newf(berth.ErrDType, "input %q is %v, but the model takes %v", p.Name, dt, p.DType)
	}
	if p.Shape == nil {
		return nil
	}
	if !slices.EqualFunc(p.Shape, o.shape, func(want, got int) bool { return want < 0 || want == got }) {
		return errtext.Newf(berth.ErrShape, "input %q has shape %s, but the model takes %s", p.Name, text.Shape(o.shape), p.pattern())
	}
	for dim, first := range p.sameAs {
		if first == noAxis {
			continue
		}
		if size := r.in[first.input].shape[first.dim]; size != o.shape[dim] {
			return errtext.Newf(berth.ErrShape, "dimension %q is %d in input %q but %d in input %q; "+
				"make them equal, or set Options.IgnoreDimNames if they may differ",
				p.Dims[dim], size, r.inputs[first.input].Name, o.shape[dim], p.Name)
		}
	}
	return nil
}

func (r *run) borrowInputs() (err error) {
	device := r.handle.Device()
	if r.onGPU && len(r.in) > 0 {
		inputs := make([]*berth.Tensor, len(r.in))
		for i := range r.in {
			inputs[i] = r.in[i].tensor
		}
		if _, err := r.manager.Send(r.ctx, inputs, berth.Request{Device: device}); err != nil {
			return err
		}
	}
	for i := range r.in {
		o := &r.in[i]
		name := r.inputs[o.port].Name
		if o.buffer, err = o.tensor.Borrow(); err != nil {
			return fmt.Errorf("input %q: %w", name, err)
		}
		if on := o.buffer.Device(); on != device {
			return fmt.Errorf("input %q is on %v, but the model is on %v; move it with Manager.Send", name, on, device)
		}
	}
	return nil
}

// addOperands tells the runtime of the run's inputs and outputs.
func (r *run) addOperands() error {
	for i := range r.in {
		o := &r.in[i]
		if err := r.call.AddInput(o.port, o.memory(&r.inputs[o.port])); err != nil {
			return err
		}
	}
	for i := range r.out {
		o := &r.out[i]
		var memory *ort.Tensor
		if o.isBound {
			memory = new(o.memory(&r.outputs[o.port]))
		}
		if err := r.call.AddOutput(o.port, memory); err != nil {
			return err
		}
	}
	return nil
}
