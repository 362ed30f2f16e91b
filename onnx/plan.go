package onnx

import (
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/berth/berth/internal/ort"
)

// maxPlans bounds what a model remembers, at under 10 MiB.
const maxPlans = 1024

// A plan is the memory that earlier runs took, beyond their inputs and the outputs
// that were allocated for them. It does not change once stored.
type plan struct {
	peak           int64      // the most that was held at once
	workspace      int64      // what all but the outputs take, laid out as chunks
	outputBytes    int64      // of the outputs that the runtime allocated
	outputOrdinals []int      // which allocations those were
	script         []ort.Step // how the last such run began, in the workspace

	// erratic is set if the order of allocations changed between runs of one shape.
	// Outputs then cannot be told from intermediates, so there is no workspace.
	erratic bool
}

// A planKey identifies runs that should allocate alike.
type planKey struct {
	form []byte // the outputs asked for, and the inputs given with their ranks
	dims []int  // the inputs' dimensions, end to end
	full []byte // both
}

func (k *planKey) set(inputs, outputs []operand) {
	k.full, k.dims = k.full[:0], k.dims[:0]
	k.appendNumber(len(outputs))
	for i := range outputs {
		code := outputs[i].port << 1
		if outputs[i].isBound {
			code++
		}
		k.appendNumber(code)
	}
	k.appendNumber(len(inputs))
	for i := range inputs {
		k.appendNumber(inputs[i].port)
		k.appendNumber(len(inputs[i].shape))
		k.dims = append(k.dims, inputs[i].shape...)
	}
	formLength := len(k.full)
	for _, d := range k.dims {
		k.appendNumber(d)
	}
	k.form = k.full[:formLength]
}

func (k *planKey) appendNumber(n int) { k.full = binary.AppendUvarint(k.full, uint64(n)) }

// plans remembers a plan for each key.
type plans struct {
	mu    sync.Mutex
	byKey map[string]*storedPlan

	// Both are set under mu.
	last        atomic.Pointer[storedPlan] // the last one found or learnt
	largestPeak atomic.Int64
}

type storedPlan struct {
	*plan
	form, full string
	dims       []int
}

// covers reports whether s is of inputs that were at least as large as k's in every dimension.
func (s *storedPlan) covers(k *planKey) bool {
	return s.form == string(k.form) && slices.EqualFunc(s.dims, k.dims, func(then, now int) bool { return then >= now })
}

// find returns the plan for k. If there is none and orLarger is set, it returns the
// smallest plan that covers k, or nil.
func (ps *plans) find(k *planKey, orLarger bool) (p *plan, exact bool) {
	if s := ps.last.Load(); s != nil && s.full == string(k.full) {
		return s.plan, true
	}
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if s := ps.byKey[string(k.full)]; s != nil {
		ps.last.Store(s)
		return s.plan, true
	}
	if !orLarger {
		return nil, false
	}
	for _, s := range ps.byKey {
		isSmaller := p == nil || s.peak < p.peak
		if isSmaller && s.covers(k) {
			p = s.plan
		}
	}
	return p, false
}

// learn stores what a run took, keeping the larger figures if its shape has a plan.
func (ps *plans) learn(k *planKey, p plan) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.byKey == nil {
		ps.byKey = map[string]*storedPlan{}
	}
	if old, ok := ps.byKey[string(k.full)]; ok {
		p.peak = max(p.peak, old.peak)
		p.workspace = max(p.workspace, old.workspace)
		p.outputBytes = max(p.outputBytes, old.outputBytes)
		p.erratic = p.erratic || old.erratic || !slices.Equal(p.outputOrdinals, old.outputOrdinals)
	} else if len(ps.byKey) >= maxPlans {
		for key := range ps.byKey { // any one
			delete(ps.byKey, key)
			break
		}
	}
	s := &storedPlan{&p, string(k.form), string(k.full), slices.Clone(k.dims)}
	ps.byKey[s.full] = s
	ps.last.Store(s)
	ps.largestPeak.Store(max(ps.largestPeak.Load(), p.peak))
}

func (r *run) inputBytes() (n int64) {
	for i := range r.in {
		n += roundUp(int64(r.in[i].buffer.NBytes()))
	}
	return n
}

// demand says what the run needs, going by the latest plans.
func (r *run) demand(limited bool) demand {
	d := demand{inputs: r.inputBytes()}
	allBound := true
	for i := range r.out {
		d.outputs = min(d.outputs+roundUp(r.out[i].foreseenBytes), tooLarge)
		allBound = allBound && r.out[i].isBound
	}

	// On a GPU a larger workspace is also better than none, which keeps freed blocks.
	r.plan, r.exact = r.plans.find(&r.key, limited || r.onGPU)
	switch {
	case r.yielded:
		r.exact = false
		d.blocks = tooLarge // so that it is the only unmeasured run
		return d
	case r.plan == nil && limited:
		d.blocks = max(minGuess, 4*r.plans.largestPeak.Load(), 16*d.inputs)
		return d
	case r.plan == nil:
		return d
	}
	d.measured = true
	if r.exact {
		d.peak = r.plan.peak
	}
	// A workspace must not swallow an output, which could only be copied out.
	outputsAreKnown := r.exact || allBound
	if outputsAreKnown && !r.plan.erratic {
		d.workspace, d.blocks = r.plan.workspace, r.plan.outputBytes
	} else {
		d.blocks = r.plan.peak
	}
	return d
}

// remember updates the plan, unless the run went as planned.
func (r *run) remember() {
	u := &r.usage
	if r.exact && !u.overflowed && !r.outputWasChunk && u.peak <= r.plan.peak {
		return
	}
	if r.ticket.limit > 0 { // these very shapes may never come again
		r.gate.keepRoomFor(u.peak - r.ticket.covered)
	}
	p := plan{
		peak:           u.peak,
		outputBytes:    r.outputBytes,
		outputOrdinals: slices.Clone(r.outputOrdinals),
		erratic:        r.outputWasChunk || len(u.trace) == maxTrace,
	}
	if !p.erratic {
		p.workspace, p.script = replay(u.trace, p.outputOrdinals)
	}
	r.plans.learn(&r.key, p)
}
