package berth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"

	"github.com/berth/berth/internal/driver"
)

// Send, Place and FindDevice share their steps. A placement gathers the storages in a value,
// sees whether the request or a pin leaves any choice, and otherwise tries the GPUs in some
// order, with the CPU last. Each try is a move, which either succeeds or changes nothing.

// A Request says where tensors may go and how much room they need.
type Request struct {
	// Device is the one device to use; without room there, the request fails. The zero
	// Device lets the Manager choose.
	Device Device

	// Bytes is the room needed in all, for the tensors themselves and for results yet to
	// be made. Less than the tensors' size means their size. The extra room is checked,
	// not held: to hold room, see Handle.Reserve and Manager.Acquire.
	Bytes Size

	// Disperse favours the emptier GPUs in FindDevice and Place, instead of the fuller.
	Disperse bool

	// RequireGPU makes it an error to end up on the CPU.
	RequireGPU bool
}

func (r Request) check() error {
	switch {
	case r.Bytes < 0:
		return fmt.Errorf("berth: Request.Bytes is %d; it cannot be negative", r.Bytes)
	case r.RequireGPU && r.Device.kind == KindCPU:
		return errors.New("berth: the request names the CPU and requires a GPU; drop one of the two")
	}
	return nil
}

// isMetOn reports whether tensors that are all on h have all that r asks for.
func (r Request) isMetOn(h *Handle) bool {
	isAllowed := !r.RequireGPU || !h.isHost()
	return isAllowed && r.Bytes == 0 && (r.Device.IsZero() || r.Device == h.device)
}

// Send brings the tensors in v to one device, moving as little as it can, and returns
// that device. The tensors change device in place, with all their views; see [Tensors]
// for what v may be. The device is the first of these that applies:
//
//  1. r.Device;
//  2. the device of a tensor that is pinned, borrowed or wrapped;
//  3. the CPU, if all the tensors are there and no GPU is required;
//  4. a GPU with room, in falling order of the bytes already there, with retries;
//  5. the CPU, with a warning in the log, unless a GPU is required.
//
// Tensors that are already together and need no more room stay, and no driver is asked.
// Lack of room on the one device that is left, the CPU included, is an
// [*OutOfMemoryError], after the retries. Pins on two devices, or against r.Device, give
// [ErrPinned]; a borrow that outlasts the retries gives [ErrBorrowed], and a freed tensor [ErrFreed].
//
// The copies are complete on return. A move that fails or is cancelled leaves every
// tensor where it was. A ctx that has already ended gives its error, whether or not
// anything would have moved.
func (m *Manager) Send(ctx context.Context, v any, r Request) (Device, error) {
	if h := m.together(v, r); h != nil && ctx != nil && ctx.Err() == nil {
		if m.settings.Load().logsDecisions() {
			m.Log("berth: chose a device", "device", h.device, "because", alreadyThere)
		}
		return h.device, nil
	}
	defer runtime.KeepAlive(v) // or a backstop could free a tensor while it moves
	p, err := m.newPlacement(ctx, v, r)
	if err != nil {
		return Device{}, err
	}
	if d, decided, err := p.forced(ctx); decided {
		return d, err
	}
	if !r.RequireGPU && p.allOnHost() {
		return p.toHost(ctx, alreadyThere)
	}
	if p.stays(ctx) {
		return p.logChoice(p.only().device, alreadyThere), nil
	}
	return p.search(ctx, "it has room and the most bytes are there already", func(gpus []*Handle) []*Handle {
		ordered := leasedFirst(gpus)
		slices.SortStableFunc(ordered, func(a, b *Handle) int { return cmp.Compare(p.there[b], p.there[a]) })
		return ordered
	})
}

const alreadyThere = "the tensors are there already"

// together is Send's common case, which takes no lock and allocates little. It returns
// the device that all of v is on if r asks for nothing more, and else nil.
func (m *Manager) together(v any, r Request) (h *Handle) {
	err := eachTensor(v, func(t *Tensor) bool {
		if t.isFreed() || (h != nil && h != t.st.home.Load()) {
			h = nil
		} else {
			h = t.st.home.Load()
		}
		return h != nil
	})
	if err != nil || h == nil || h.m != m || h.isClosed() || !r.isMetOn(h) {
		return nil
	}
	return h
}

// Place moves the tensors in v to a GPU with room, chosen as by [Manager.FindDevice], and
// returns it. Finding, claiming and moving are one step, so two jobs cannot both take
// the same room. A value that is all on one GPU stays there if r.Bytes allows. In all
// else, named devices, pins and the fallback to the CPU included, it is [Manager.Send],
// except that a value without tensors gives [ErrNoTensors].
func (m *Manager) Place(ctx context.Context, v any, r Request) (Device, error) {
	defer runtime.KeepAlive(v) // as in Send
	p, err := m.newPlacement(ctx, v, r)
	if err != nil {
		return Device{}, err
	}
	if len(p.storages) == 0 {
		return DeviceOf(v)
	}
	return p.onGPU(ctx)
}

func (p *placement) onGPU(ctx context.Context) (Device, error) {
	if d, decided, err := p.forced(ctx); decided {
		return d, err
	}
	if p.stays(ctx) {
		return p.logChoice(p.only().device, alreadyThere), nil
	}
	return p.search(ctx, "it won the draw among the GPUs with room", p.drawOrder)
}

// FindDevice returns a GPU with room for r.Bytes. It is advice, and holds nothing.
//
// It draws among those with room. A GPU's weight is its available bytes to disperse, and
// otherwise the sum of the others', which packs jobs together. GPUs on which the Manager
// has some of a lease left come before the rest. If none has room after the configured
// retries, it returns the CPU and logs a warning, but an [*OutOfMemoryError] if the host has
// no room either, or with r.RequireGPU. With r.Device it only checks that one.
func (m *Manager) FindDevice(ctx context.Context, r Request) (Device, error) {
	p, err := m.newPlacement(ctx, nil, r)
	if err != nil {
		return Device{}, err
	}
	return p.onGPU(ctx)
}

// A placement is one call of Send, Place or FindDevice: the steps that they share.
type placement struct {
	*operands
	m        *Manager
	settings *settings
	request  Request
	refusal  error // from the GPU that came closest to having room
}

func (m *Manager) newPlacement(ctx context.Context, v any, r Request) (*placement, error) {
	if err := cmp.Or(r.check(), checkContext(ctx, "before choosing a device")); err != nil {
		return nil, err
	}
	if _, err := m.host(); err != nil {
		return nil, err
	}
	o, err := gather(m, v, r.Bytes)
	return &placement{operands: o, m: m, settings: m.settings.Load(), request: r}, err
}

func (p *placement) logChoice(d Device, because string) Device {
	p.m.Log("berth: chose a device", "device", d, "because", because, "bytes", Size(p.total))
	return d
}

func (p *placement) passOver(h *Handle, because error) {
	p.m.Log("berth: passed over a device", "device", h.device, "because", because)
	if shortfall(because) <= shortfall(p.refusal) {
		p.refusal = because
	}
}

// shortfall returns how much room was lacking, or the most there is for any other error.
func shortfall(err error) Size {
	e, ok := errors.AsType[*OutOfMemoryError](err)
	if !ok {
		return math.MaxInt64
	}
	return e.Requested - (e.Free + e.Cached - e.Leased - e.Headroom)
}

func (p *placement) try(ctx context.Context, h *Handle, chosen bool) error {
	return (&move{operands: p.operands, to: h, settings: p.settings, chosen: chosen}).run(ctx)
}

// isTemporary reports whether a later try might not get err.
func isTemporary(err error) bool {
	return errors.Is(err, ErrOutOfMemory) || errors.Is(err, ErrBorrowed)
}

// moveWithRetries moves the operands to h, retrying while it is full or they are borrowed.
func (p *placement) moveWithRetries(ctx context.Context, h *Handle, because string) (Device, error) {
	var err error
	stopped := p.settings.retry(ctx, func() bool {
		err = p.try(ctx, h, false)
		return !isTemporary(err)
	})
	if stopped != nil {
		return Device{}, stopped
	}
	if err != nil {
		return Device{}, err
	}
	return p.logChoice(h.device, because), nil
}

// forced handles a request that leaves no choice, and reports whether this is one.
func (p *placement) forced(ctx context.Context) (d Device, decided bool, err error) {
	switch {
	case !p.request.Device.IsZero():
		h, err := p.named()
		if err == nil {
			d, err = p.moveWithRetries(ctx, h, "it was asked for")
		}
		return d, true, err
	case p.conflict != nil:
		return d, true, p.conflict
	case p.fixed == nil:
		return d, false, nil
	case p.fixed.isHost() && p.request.RequireGPU:
		return d, true, errorf(errors.Join(ErrPinned, p.whyFixed),
			"a GPU is required, but a tensor is pinned, borrowed or wrapped on the CPU; unpin, release or clone it")
	}
	d, err = p.moveWithRetries(ctx, p.fixed, "a tensor is pinned, borrowed or wrapped there")
	return d, true, err
}

// named returns the device that the request names. A bare "cuda" is satisfied by the CUDA
// device that the operands are held on or all lie on.
func (p *placement) named() (*Handle, error) {
	if p.request.Device.isBare() {
		for _, h := range []*Handle{p.fixed, p.only()} {
			if h != nil && h.device.kind == p.request.Device.kind {
				return h, nil
			}
		}
	}
	return p.m.Handle(p.request.Device)
}

// stays reports whether the operands are all on one GPU that has room for the rest.
func (p *placement) stays(ctx context.Context) bool {
	h := p.only()
	if h == nil || h.isHost() {
		return false
	}
	err := p.try(ctx, h, false)
	if err != nil {
		p.passOver(h, err)
	}
	return err == nil
}

// search tries the GPUs in the order that each round is given, and then the CPU.
func (p *placement) search(ctx context.Context, because string, order func([]*Handle) []*Handle) (Device, error) {
	gpus := p.m.gpus(p.settings)
	if len(gpus) == 0 {
		return p.withoutGPUs(ctx)
	}
	var found *Handle
	var err error
	stopped := p.settings.retry(ctx, func() bool {
		err = nil
		for _, h := range order(gpus) {
			err = p.try(ctx, h, true)
			if !errors.Is(err, ErrOutOfMemory) && !errors.Is(err, ErrUnavailable) {
				found = h
				return !isTemporary(err)
			}
			p.passOver(h, err)
		}
		found = nil
		return false
	})
	switch {
	case stopped != nil:
		return Device{}, stopped
	case found != nil && err != nil:
		return Device{}, err
	case found != nil:
		return p.logChoice(found.device, because), nil
	case p.request.RequireGPU:
		return Device{}, p.refusal
	}
	d, err := p.toHost(ctx, "no GPU has room")
	if errors.Is(err, ErrOutOfMemory) {
		return Device{}, fmt.Errorf("%w (no GPU has room either)", err)
	}
	if err == nil {
		p.m.Logger().Warn("berth: no GPU has room, so falling back to the CPU", "bytes", Size(p.total), "closest", p.refusal)
	}
	return d, err
}

// withoutGPUs places on a machine that has none to choose, which is worth a warning only
// if a driver is broken.
func (p *placement) withoutGPUs(ctx context.Context) (Device, error) {
	why := p.m.whyNoGPU()
	switch {
	case p.request.RequireGPU && p.settings.Devices != nil:
		return Device{}, errorf(ErrUnavailable, "a GPU is required, but Config.Devices lists none")
	case p.request.RequireGPU:
		return Device{}, why
	case p.settings.Devices == nil && !errors.Is(why, driver.ErrAbsent):
		p.m.Logger().Warn("berth: no GPU works, so falling back to the CPU", "error", why)
	}
	return p.toHost(ctx, "there is no GPU")
}

func (p *placement) toHost(ctx context.Context, because string) (Device, error) {
	host, err := p.m.host()
	if err != nil {
		return Device{}, err
	}
	return p.moveWithRetries(ctx, host, because)
}

// drawOrder returns the GPUs that have room, in the order of repeated weighted draws, but with
// those first on which the Manager has some of a lease left.
func (p *placement) drawOrder(gpus []*Handle) []*Handle {
	var candidates, drawn []*Handle
	var available []int64
	for _, h := range gpus {
		r, err := h.roomFor(p.settings, p.total-p.there[h], true)
		if err != nil {
			p.passOver(h, err)
			continue
		}
		candidates = append(candidates, h)
		available = append(available, r.unqueued)
	}
	for len(candidates) > 0 {
		i := weightedDraw(available, p.request.Disperse, rand.Float64())
		drawn = append(drawn, candidates[i])
		candidates = slices.Delete(candidates, i, i+1)
		available = slices.Delete(available, i, i+1)
	}
	return leasedFirst(drawn)
}

// weightedDraw returns an index into available, which is not empty, for a roll in [0, 1).
// To disperse, a device's weight is its available bytes; to pack, it is the sum of
// all the others'. Without any weight, every device is as likely as the next.
func weightedDraw(available []int64, disperse bool, roll float64) int {
	var sum, total float64
	for _, a := range available {
		sum += float64(a)
	}
	weights := make([]float64, len(available))
	for i, a := range available {
		weights[i] = sum - float64(a)
		if disperse {
			weights[i] = float64(a)
		}
		total += weights[i]
	}
	if total == 0 {
		return int(roll * float64(len(available)))
	}
	left := roll * total
	for i, w := range weights {
		left -= w
		if left < 0 {
			return i
		}
	}
	return len(available) - 1 // by rounding
}

// leasedFirst returns a copy of gpus with those in front on which the Manager has some of
// a lease left.
func leasedFirst(gpus []*Handle) []*Handle {
	var leased, rest []*Handle
	for _, h := range gpus {
		if h.hasUnusedLease() {
			leased = append(leased, h)
		} else {
			rest = append(rest, h)
		}
	}
	return append(leased, rest...)
}
