package ort

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/berth/berth/internal/driver/dl"
)

// A Call runs a session, one run at a time, and is made to be used again. It
// remembers the OrtValue that wrapped each operand. A pool tends to hand out the
// same addresses run after run, and then a run is a single C call.
//
// Only Stop may be called concurrently with another method.
type Call struct {
	s       *Session
	device  *allocator
	options uintptr

	slot  *slot // of the script in progress
	steps []Step

	inputs, outputs []wrapped // by port

	// The arrays that Run passes. They hold the operands that were added, in order.
	inNames, outNames   []*byte
	inValues, outValues []uintptr
	args                []uintptr
	madeOn              []*allocator // where the runtime makes each output, which we must then release; nil for ours
}

// wrapped is an OrtValue that does not own its memory, and what it describes.
type wrapped struct {
	value uintptr
	Tensor
}

// NewCall returns a Call that must be closed.
func (s *Session) NewCall() (*Call, error) {
	c := &Call{
		s:       s,
		device:  cmp.Or(s.gpu, s.host),
		inputs:  make([]wrapped, len(s.Inputs)),
		outputs: make([]wrapped, len(s.Outputs)),
	}
	if err := s.r.try(fnCreateRunOptions, uintptr(unsafe.Pointer(&c.options))); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *Call) wrap(w *wrapped, t Tensor) (uintptr, error) {
	if w.value != 0 && w.Addr == t.Addr && slices.Equal(w.Shape, t.Shape) {
		return w.value, nil
	}
	c.s.r.release(fnReleaseValue, w.value)
	w.value = 0
	w.Addr = t.Addr
	w.Shape = append(w.Shape[:0], t.Shape...)
	q := sequence{r: c.s.r}
	q.newValue(c.device, t, &w.value)
	return w.value, q.err
}

// AddInput gives an input its memory, which is on the session's device and has the
// port's type. Every input without a default must be added before each run.
func (c *Call) AddInput(port int, t Tensor) error {
	value, err := c.wrap(&c.inputs[port], t)
	if err != nil {
		return err
	}
	c.inNames = append(c.inNames, c.s.Inputs[port].cName)
	c.inValues = append(c.inValues, value)
	return nil
}

// AddOutput asks for an output. The runtime writes it to t, which must have the
// right shape, or allocates it if t is nil.
func (c *Call) AddOutput(port int, t *Tensor) (err error) {
	var value uintptr
	var madeOn *allocator
	switch {
	case t != nil:
		if value, err = c.wrap(&c.outputs[port], *t); err != nil {
			return err
		}
	case c.s.Outputs[port].Type == String:
		madeOn = c.s.host
	default:
		madeOn = c.device
	}
	c.outNames = append(c.outNames, c.s.Outputs[port].cName)
	c.outValues = append(c.outValues, value)
	c.madeOn = append(c.madeOn, madeOn)
	return nil
}

// Run runs the model on the calling thread. On success the outputs are complete.
func (c *Call) Run() error {
	if c.s.gpu != nil {
		return c.runBound()
	}
	// The arrays are on the heap and c keeps them alive, so their addresses hold.
	c.args = append(c.args[:0], c.s.handle, c.options,
		addressOf(c.inNames), addressOf(c.inValues), uintptr(len(c.inValues)),
		addressOf(c.outNames), uintptr(len(c.outValues)), addressOf(c.outValues))
	return c.s.r.try(fnRun, c.args...)
}

// addressOf returns where a slice's elements are. They must be on the heap, and be kept alive.
func addressOf[T any](s []T) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(s))) }

// runBound runs through an OrtIoBinding, since plain Run brings the outputs that it
// allocates to the host. A run ends by waiting for its own stream, so there is no call
// of SynchronizeBoundOutputs, which would wait for every stream of the device.
func (c *Call) runBound() error {
	r := c.s.r
	q := sequence{r: r}
	var binding, values, n uintptr
	q.call(fnCreateIoBinding, c.s.handle, uintptr(unsafe.Pointer(&binding)))
	defer r.release(fnReleaseIoBinding, binding)
	for i, name := range c.inNames {
		q.call(fnBindInput, binding, uintptr(unsafe.Pointer(name)), c.inValues[i])
	}
	for i, name := range c.outNames {
		if c.madeOn[i] != nil {
			q.call(fnBindOutputToDevice, binding, uintptr(unsafe.Pointer(name)), c.madeOn[i].memoryInfo)
		} else {
			q.call(fnBindOutput, binding, uintptr(unsafe.Pointer(name)), c.outValues[i])
		}
	}
	q.call(fnRunWithBinding, c.s.handle, c.options, binding)
	q.call(fnGetBoundOutputValues, binding, r.builtin, uintptr(unsafe.Pointer(&values)), uintptr(unsafe.Pointer(&n)))
	for i, value := range unsafe.Slice((*uintptr)(dl.Pointer(values)), n) {
		if c.madeOn[i] != nil {
			c.outValues[i] = value
		} else {
			r.release(fnReleaseValue, value)
		}
	}
	q.call(fnAllocatorFree, r.builtin, values)
	return q.err
}

// Output returns the address and shape of the i-th output asked for, which the
// runtime allocated. The address holds until Reset.
func (c *Call) Output(i int) (addr uintptr, shape []int, err error) {
	q := sequence{r: c.s.r}
	var info uintptr
	q.call(fnGetTensorTypeAndShape, c.outValues[i], uintptr(unsafe.Pointer(&info)))
	shape = q.shape(info)
	c.s.r.release(fnReleaseTensorTypeAndShapeInfo, info)
	q.call(fnGetTensorMutableData, c.outValues[i], uintptr(unsafe.Pointer(&addr)))
	return addr, shape, q.err
}

// Strings returns the n elements of the i-th output asked for, which holds strings.
func (c *Call) Strings(i, n int) ([]string, error) {
	q := sequence{r: c.s.r}
	var size uintptr
	q.call(fnGetStringTensorDataLength, c.outValues[i], uintptr(unsafe.Pointer(&size)))
	data := make([]byte, size+1) // never empty, so that it has an address
	starts := make([]uintptr, n+1)
	q.call(fnGetStringTensorContent, c.outValues[i], uintptr(unsafe.Pointer(&data[0])), size,
		uintptr(unsafe.Pointer(&starts[0])), uintptr(n))
	if q.err != nil {
		return nil, q.err
	}
	starts[n] = size
	list := make([]string, n)
	for j := range list {
		list[j] = string(data[starts[j]:starts[j+1]])
	}
	return list, nil
}

// Reset releases the outputs that the runtime allocated, and forgets the operands.
func (c *Call) Reset() {
	for i, on := range c.madeOn {
		if on != nil {
			c.s.r.release(fnReleaseValue, c.outValues[i])
		}
	}
	c.inNames, c.inValues = c.inNames[:0], c.inValues[:0]
	c.outNames, c.outValues, c.madeOn = c.outNames[:0], c.outValues[:0], c.madeOn[:0]
}

// Stop makes the current run, and all until Resume, fail before the next operator.
func (c *Call) Stop() { _ = c.s.r.try(fnRunOptionsSetTerminate, c.options) } // it sets a flag and cannot fail

// Resume undoes Stop.
func (c *Call) Resume() { _ = c.s.r.try(fnRunOptionsUnsetTerminate, c.options) }

// Close frees the Call.
func (c *Call) Close() {
	c.Reset()
	for _, w := range slices.Concat(c.inputs, c.outputs) {
		c.s.r.release(fnReleaseValue, w.value)
	}
	c.s.r.release(fnReleaseRunOptions, c.options)
}
