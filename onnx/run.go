package onnx

// A run goes through these steps. It checks its operands and borrows the inputs. It waits
// at the device's gate, and there takes its workspace and the outputs whose shapes it can
// foresee. It calls the runtime on a locked thread, so that the heap can tell its
// allocations from those of other runs. It makes tensors of the outputs that the runtime
// allocated, stores a plan for the next run of these shapes, and hands the outputs over.

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/ort"
	"github.com/berth/berth/internal/text/errtext"
)

// Run runs the model and returns the named outputs, or all if none is named. They
// are on the model's device, belong to s, and are complete.
//
// There must be a tensor for each of [Model.Inputs], with the port's dtype and shape, and
// there may be one for each of [Model.OptionalInputs]. A model on a GPU first moves the
// inputs there, as [berth.Manager.Send] does; for one on the CPU they must be on the CPU.
// They must not be written during the run.
//
// If the device has a limit, Run waits, in order of arrival, until there is room for what
// earlier runs of such shapes took. It draws on s's reservation, if s has one. A run that
// cannot fit even alone gives [berth.ErrOutOfMemory]. Cancelling ctx ends the wait, or the
// run after its current operator, with ctx's error.
func (m *Model) Run(
	ctx context.Context, s *berth.Scope, inputs map[string]*berth.Tensor, outputs ...string,
) (map[string]*berth.Tensor, error) {
	// This is inlined, so both maps can stay on the caller's stack.
	return m.runNamed(ctx, s, inputs, outputs, tensors{})
}

type tensors = map[string]*berth.Tensor

func (m *Model) runNamed(ctx context.Context, s *berth.Scope, inputs tensors, names []string, results tensors) (tensors, error) {
	r, err := m.startRun(ctx, s)
	if err != nil {
		return nil, err
	}
	defer m.endRun(r)
	if err = r.askFor(names); err == nil {
		err = r.run(inputs, results)
	}
	if err != nil {
		return nil, r.wrap(err)
	}
	return results, nil
}

// RunInto is [Model.Run] for the outputs that the map names, and writes each into the
// caller's tensor, which must have the output's dtype and shape. A nil entry is set to a
// new tensor of s; if there is none, s may be nil. After an error the tensors' contents
// are unspecified.
//
// The runtime writes a tensor in place if it is on the model's device and shares no memory
// with an input. Any other gets a copy.
func (m *Model) RunInto(ctx context.Context, s *berth.Scope, inputs, outputs map[string]*berth.Tensor) error {
	r, err := m.startRun(ctx, s)
	if err != nil {
		return err
	}
	defer m.endRun(r)
	if err = r.askInto(outputs); err == nil {
		err = r.run(inputs, outputs)
	}
	if err != nil {
		return r.wrap(err)
	}
	return nil
}

// A run holds the state of one call of Run. A session reuses them.
type run struct {
	*session
	call *ort.Call

	ctx         context.Context
	scope       *berth.Scope
	scopeIsHere bool // on the model's device
	in, out     []operand

	key      planKey
	plan     *plan
	exact    bool // the plan is of these very shapes
	ticket   ticket
	patience patience
	yielded  bool // it was stopped to let another run finish
	usage    usage

	// stopCause is why the run could not wait for a block. Only its own thread sets it.
	stopCause error

	// Of the outputs that the runtime allocated.
	outputOrdinals []int
	outputBytes    int64
	outputWasChunk bool // one was in the workspace
}

func (s *session) wrap(err error) error { return fmt.Errorf("onnx: %s: %w", s.name, err) }

func (m *Model) startRun(ctx context.Context, scope *berth.Scope) (*run, error) {
	if m == nil || m.session == nil {
		return nil, errtext.Newf(berth.ErrClosed, "onnx: the Model is nil or was not made by Load; check the error of Load")
	}
	r, err := m.session.takeRun()
	if err != nil {
		return nil, m.session.wrap(err)
	}
	r.ctx = ctx
	r.scope = scope
	r.scopeIsHere = scope.Handle() == r.handle
	r.yielded = false
	return r, nil
}

func (s *session) takeRun() (*run, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, errtext.Newf(berth.ErrClosed, "the model is closed")
	}
	if len(s.idleRuns) == 0 {
		call, err := s.runtime.NewCall()
		if err != nil {
			return nil, runtimeError(err)
		}
		s.idleRuns = append(s.idleRuns, &run{session: s, call: call})
	}
	last := len(s.idleRuns) - 1
	r := s.idleRuns[last]
	s.idleRuns = s.idleRuns[:last]
	s.running.Add(1)
	return r, nil
}

// endRun takes the Model, so that it is not reclaimed as a leak during its last run.
func (m *Model) endRun(r *run) {
	forget(r.in)
	forget(r.out)
	r.in, r.out = r.in[:0], r.out[:0]
	r.ctx, r.scope = nil, nil

	s := m.session
	s.mu.Lock()
	s.idleRuns = append(s.idleRuns, r)
	s.mu.Unlock()
	s.running.Done()
	runtime.KeepAlive(m)
}

// run computes the outputs that were asked for, and adds the new ones to results.
func (r *run) run(inputs, results tensors) error {
	if r.ctx == nil {
		return errors.New("the context is nil; pass one")
	}
	if err := r.ctx.Err(); err != nil {
		return err
	}
	if err := r.takeInputs(inputs); err != nil {
		return err
	}
	if err := r.borrowDestinations(); err != nil {
		return err
	}

	// Exporters often declare output shapes that do not hold. The runtime then
	// refuses our tensor, in words that differ between releases, so any failure is
	// tried once more with the runtime choosing the shapes.
	r.bindOutputs()
	err := r.attemptUntilDone()
	if _, isRuntimes := errors.AsType[runtimeFailure](err); isRuntimes && r.unbindOutputs() {
		if err = r.attemptUntilDone(); err == nil && r.checkDestinations() == nil {
			r.misdeclared.Store(true)
		}
	}
	if err != nil {
		return err
	}
	return r.handOver(results)
}

// A runtimeFailure is an error of the runtime's that nothing of ours explains.
type runtimeFailure struct{ error }

// attemptUntilDone starts the run again for as long as it yields to others.
func (r *run) attemptUntilDone() error {
	r.key.set(r.in, r.out)
	for {
		err := r.attempt()
		if !errors.Is(err, errYielded) {
			return err
		}
		r.yielded = true
	}
}

// attempt waits for room and runs the model. On success r.out holds the outputs.
func (r *run) attempt() error {
	if err := r.admit(r.ctx); err != nil {
		return err
	}
	defer r.gate.leave(&r.ticket)
	err := r.execute()
	if err == nil {
		r.remember()
		return nil
	}
	r.freeOutputs()
	switch u := &r.usage; {
	case r.ctx.Err() != nil:
		return r.ctx.Err()
	case u.wanted.Load() > 0:
		return r.overBudget(u.wanted.Load())
	case r.stopCause != nil:
		return r.stopCause
	case u.err != nil:
		return u.err
	}
	return err
}

// setAside is what is unused of the reservation that the run may draw on.
func (r *run) setAside() int64 {
	if !r.scopeIsHere {
		return 0
	}
	return int64(r.scope.SetAside())
}

// allocator makes the run's tensors within the limit.
func (r *run) allocator() berth.Allocator {
	if r.scopeIsHere {
		return r.scope
	}
	return r.handle
}

// overdraft makes the run's tensors even beyond the limit.
func (r *run) overdraft() berth.Allocator {
	if r.scopeIsHere {
		return r.scope.Overdraft()
	}
	return r.handle.Overdraft()
}

// takeMemory allocates the foreseen outputs and a workspace, all or none, in such a way
// that a block of proof bytes still fits.
func (r *run) takeMemory(a berth.Allocator, workspace, proof int64) error {
	if proof > 0 {
		t, err := a.Empty(berth.Uint8, int(proof))
		if err != nil {
			return err
		}
		defer freeTensor(t)
	}
	err := r.makeForeseenOutputs(a)
	if err == nil && workspace > 0 {
		r.usage.space.block, err = r.heap.newWorkspace(a, workspace)
	}
	if err != nil {
		r.freeOutputs()
	}
	return err
}

// newBlock serves an allocation of the runtime's that is not in the workspace.
//
// The runtime notices that it is to stop only between operators. An error here ends the run
// at once, but through a C++ exception, which its helper threads cannot take and not every
// operator is ready for. So a run that is being stopped gets an error only where it would
// otherwise take enough to harm the process, and overdraws until its operator ends.
func (r *run) newBlock(n int64) (*block, error) {
	u := &r.usage
	onOwnThread := u.thread == ort.Thread()
	if onOwnThread && r.ticket.limit > 0 && !u.stopped.Load() {
		b, err := r.blockWithinLimit(n)
		if b != nil {
			return b, nil
		}
		if err != nil {
			r.stopCause = err
			u.stop()
		}
	}
	isHarmful := n > max(r.ticket.allowance/8, 1<<20)
	if onOwnThread && u.stopped.Load() && isHarmful {
		return nil, berth.ErrOutOfMemory
	}

	b, err := newBlock(r.overdraft(), r.heap.intermediate, berth.Uint8, int(n))
	if err != nil && r.heap.hasFreedBlocks(u) {
		if err := r.heap.returnFreedBlocks(u); err != nil {
			return nil, err
		}
		return r.newBlock(n)
	}
	return b, err
}

// execute calls the runtime, and collects the outputs that it allocated.
func (r *run) execute() error {
	u := &r.usage
	*u = usage{run: r, space: u.space, trace: u.trace[:0]}
	r.stopCause = nil
	var script []ort.Step
	if r.ticket.measured && r.exact {
		u.outputOrdinals, script = r.plan.outputOrdinals, r.plan.script
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r.heap.begin(u, script)
	defer r.heap.end(u)
	defer r.call.Reset()

	if err := r.addOperands(); err != nil {
		return runtimeError(err)
	}
	if err := r.callRuntime(); err != nil {
		if r.onGPU { // a failed run may leave kernels queued
			if err := r.handle.Synchronize(); err != nil {
				return err
			}
		}
		return runtimeFailure{runtimeError(err)}
	}
	return r.collectOutputs()
}

// callRuntime runs the model, and stops it if the context ends.
func (r *run) callRuntime() error {
	if r.ctx.Done() != nil {
		stopped := make(chan struct{})
		cancel := context.AfterFunc(r.ctx, func() {
			r.call.Stop()
			close(stopped)
		})
		defer func() {
			if !cancel() {
				<-stopped
				r.call.Resume()
			}
		}()
	}
	err := r.call.Run()
	if r.usage.stopped.Load() {
		r.call.Resume()
		if err == nil && r.usage.wanted.Load() > 0 { // it was the last operator that went over
			return berth.ErrOutOfMemory
		}
	}
	return err
}
