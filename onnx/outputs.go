package onnx

// An output gets its memory in one of three ways.
//
// It is bound to the caller's tensor, its destination, which the runtime then writes.
//
// It is foreseen: its shape follows from the inputs' shapes, so the run makes a tensor
// before it starts and binds the output to that.
//
// The runtime allocates it, through the heap, and the run then makes a view of that block.
//
// In the last two cases the tensor goes to the caller's scope, or is copied to the
// destination if there is one.

import (
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/errtext"
)

// askFor adds the named outputs to the run, or all if none is named.
func (r *run) askFor(wanted []string) error {
	for _, name := range wanted {
		i := indexOf(r.outputs, name)
		if i < 0 {
			return r.noSuchOutput(name)
		}
		if !slices.ContainsFunc(r.out, func(o operand) bool { return o.port == i }) {
			addOperand(&r.out, i)
		}
	}
	if len(wanted) == 0 {
		for i := range r.outputs {
			addOperand(&r.out, i)
		}
	}
	return r.checkOutputs()
}

// askInto adds the outputs that the map names to the run, with their destinations.
func (r *run) askInto(destinations tensors) error {
	if len(destinations) == 0 {
		return fmt.Errorf("no output is named; the outputs are %s", names(r.outputs))
	}
	for i := range r.outputs {
		if t, ok := destinations[r.outputs[i].Name]; ok {
			addOperand(&r.out, i).destination = t
		}
	}
	if len(r.out) < len(destinations) {
		for name := range destinations {
			if indexOf(r.outputs, name) < 0 {
				return r.noSuchOutput(name)
			}
		}
	}
	return r.checkOutputs()
}

func (s *signature) noSuchOutput(name string) error {
	return fmt.Errorf("there is no output %q; the outputs are %s", name, names(s.outputs))
}

func (r *run) checkOutputs() error {
	for i := range r.out {
		o := &r.out[i]
		p := &r.outputs[o.port]
		switch {
		case p.DType == 0:
			return errtext.Newf(berth.ErrDType, "output %q is not a tensor of a type that berth has; "+
				"name the outputs that you want, leaving it out", p.Name)
		case o.destination == nil && r.scope == nil:
			return errors.New("the outputs need a scope; make one with berth.NewScope")
		case o.destination != nil && o.destination.DType() != p.DType:
			return errtext.Newf(berth.ErrDType, "output %q is %v, but the tensor for it is %v", p.Name, p.DType, o.destination.DType())
		}
	}
	return nil
}

// borrowDestinations leaves borrowed those that the runtime can write in place.
func (r *run) borrowDestinations() (err error) {
	for i := range r.out {
		o := &r.out[i]
		if o.destination == nil {
			continue
		}
		name := r.outputs[o.port].Name
		if o.buffer, err = o.destination.Borrow(); err != nil {
			return fmt.Errorf("output %q: %w", name, err)
		}
		if j := slices.IndexFunc(r.out[:i], o.overlaps); j >= 0 {
			return fmt.Errorf("outputs %q and %q share memory; give each a tensor of its own", r.outputs[r.out[j].port].Name, name)
		}
	}
	for i := range r.out {
		o := &r.out[i]
		if o.buffer != nil && !r.canWriteInPlace(o) {
			o.release()
		}
	}
	return nil
}

func (r *run) canWriteInPlace(o *operand) bool {
	return r.outputs[o.port].isBindable && o.buffer.Device() == r.handle.Device() && !slices.ContainsFunc(r.in, o.overlaps)
}

// overlaps reports whether o, which is borrowed, shares memory with other.
func (o *operand) overlaps(other operand) bool {
	a, b := o.buffer, other.buffer
	if b == nil || a.Device() != b.Device() {
		return false
	}
	start := max(a.Addr(), b.Addr())
	end := min(a.Addr()+uintptr(a.NBytes()), b.Addr()+uintptr(b.NBytes()))
	return start < end
}

// bindOutputs decides which outputs have their memory before the run.
func (r *run) bindOutputs() {
	mayForesee := !r.misdeclared.Load()
	for i := range r.out {
		o := &r.out[i]
		p := &r.outputs[o.port]
		switch {
		case o.buffer != nil:
			o.isBound = true
			o.shape = append(o.shape, o.destination.Shape()...)
		case mayForesee && p.isForeseeable:
			o.isBound, o.isForeseen = true, true
			o.shape = p.foresee(o.shape, r.in)
			o.foreseenBytes = sizeOf(p.DType, o.shape)
		}
	}
}

// unbindOutputs leaves all outputs to the runtime, and reports whether any was bound.
func (r *run) unbindOutputs() (changed bool) {
	for i := range r.out {
		o := &r.out[i]
		changed = changed || o.isBound
		o.release()
		*o = operand{port: o.port, destination: o.destination, shape: o.shape[:0]}
	}
	return changed
}

// makeForeseenOutputs allocates and borrows them.
func (r *run) makeForeseenOutputs(a berth.Allocator) (err error) {
	_, isScope := a.(*berth.Scope)
	for i := range r.out {
		o := &r.out[i]
		if !o.isForeseen {
			continue
		}
		if o.tensor, err = a.Empty(r.outputs[o.port].DType, o.shape...); err != nil {
			return err
		}
		o.isInScope = isScope
		if o.buffer, err = o.tensor.Borrow(); err != nil {
			return err
		}
	}
	return nil
}

// freeOutputs frees the tensors that the run has made.
func (r *run) freeOutputs() {
	for i := range r.out {
		o := &r.out[i]
		if o.tensor != nil {
			o.release()
			freeTensor(o.tensor)
			o.tensor = nil
		}
	}
}

// collectOutputs makes a tensor of each output that the runtime allocated.
func (r *run) collectOutputs() error {
	r.outputOrdinals = r.outputOrdinals[:0]
	r.outputBytes, r.outputWasChunk = 0, false
	for i := range r.out {
		o := &r.out[i]
		if o.isBound {
			continue
		}
		addr, shape, err := r.call.Output(i)
		if err != nil {
			return runtimeError(err)
		}
		p := &r.outputs[o.port]
		if p.element == ort.String {
			o.tensor, err = r.labelIndices(i, p, shape)
		} else {
			o.tensor, err = r.adopt(addr, p.DType, shape)
		}
		if err != nil {
			return fmt.Errorf("output %q: %w", p.Name, err)
		}
	}
	return nil
}

// adopt returns a view of the runtime's block at addr, which keeps the memory when the
// runtime frees that.
func (r *run) adopt(addr uintptr, dt berth.DType, shape []int) (*berth.Tensor, error) {
	n := sizeOf(dt, shape)
	if n == 0 {
		return r.handle.Empty(dt, shape...)
	}
	b, inWorkspace := r.heap.claimOutput(&r.usage, addr)
	if b != nil {
		r.outputOrdinals = append(r.outputOrdinals, b.ordinal)
		r.outputBytes += b.size
		return view(b.tensor, n, dt, shape)
	}

	// The output is an input or a weight, or was taken for an intermediate.
	r.outputWasChunk = r.outputWasChunk || inWorkspace
	r.outputBytes += roundUp(n)
	wrapped, err := r.handle.UnsafeWrap(addr, nil, dt, shape...)
	if err != nil {
		return nil, err
	}
	defer freeTensor(wrapped)
	return wrapped.Clone(r.overdraft())
}

// view returns the first n bytes of raw as a tensor.
func view(raw *berth.Tensor, n int64, dt berth.DType, shape []int) (*berth.Tensor, error) {
	bytes, err := raw.Rows(0, int(n))
	if err != nil {
		return nil, err
	}
	defer freeTensor(bytes)
	flat, err := bytes.Bitcast(dt)
	if err != nil {
		return nil, err
	}
	defer freeTensor(flat)
	return flat.Reshape(shape...)
}

// labelIndices turns the i-th output, a classifier's strings, into their places in p.Labels.
func (r *run) labelIndices(i int, p *port, shape []int) (*berth.Tensor, error) {
	labels, err := r.call.Strings(i, int(sizeOf(berth.Uint8, shape)))
	if err != nil {
		return nil, runtimeError(err)
	}
	indices := make([]int64, len(labels))
	for j, label := range labels {
		index, ok := p.labelIndex[label]
		if !ok {
			return nil, errtext.Newf(berth.ErrDType, "it holds the string %q, which is none of the classes; "+
				"name the outputs that you want, leaving it out", label)
		}
		indices[j] = index
	}
	flat, err := berth.FromSlice(r.overdraft(), indices, len(indices))
	if err != nil {
		return nil, err
	}
	defer freeTensor(flat)
	return flat.Reshape(shape...)
}

// checkDestinations says if an output that is to be copied has another shape than its destination.
func (r *run) checkDestinations() error {
	for i := range r.out {
		o := &r.out[i]
		if o.destination != nil && o.tensor != nil && !slices.Equal(o.tensor.Shape(), o.destination.Shape()) {
			return errtext.Newf(berth.ErrShape, "output %q has shape %s, but the tensor for it has %s",
				r.outputs[o.port].Name, text.Shape(o.tensor.Shape()), text.Shape(o.destination.Shape()))
		}
	}
	return nil
}

// handOver copies outputs to their destinations, and gives the others to the caller's
// scope and to results. If it fails, it frees them.
func (r *run) handOver(results tensors) error {
	err := r.checkDestinations()
	for i := range r.out {
		if err == nil {
			err = r.deliver(&r.out[i])
		}
	}
	if err != nil {
		r.freeOutputs()
		return err
	}
	for i := range r.out {
		if o := &r.out[i]; o.destination == nil {
			results[r.outputs[o.port].Name] = o.tensor
		}
	}
	return nil
}

func (r *run) deliver(o *operand) error {
	name := r.outputs[o.port].Name
	switch {
	case o.tensor == nil: // the runtime wrote the destination
		return nil
	case o.destination != nil:
		err := o.destination.CopyFrom(o.tensor)
		o.release()
		freeTensor(o.tensor)
		o.tensor = nil
		return err
	case o.isInScope:
		o.tensor.SetName(name)
		return nil
	}
	return r.scope.Track(name, o.tensor)
}
