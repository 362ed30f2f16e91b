package berth

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/place"
)

// A placement is one call of Send, Place or FindDevice: the steps that they share.
type placement struct {
	*operands
	m        *Manager
	settings *settings
	request  Request
	refusal  error // from the GPU that came closest to having room
}

func (m *Manager) newPlacement(ctx context.Context, v any, r Request) (*placement, error) {
	if err := cmp.Or(r.check(), ended(ctx, "before choosing a device")); err != nil {
		return nil, err
	}
	if _, err := m.host(); err != nil {
		return nil, err
	}
	o, err := m.gather(v, r.Bytes)
	return &placement{operands: o, m: m, settings: m.settings.Load(), request: r}, err
}

func (p *placement) chose(d Device, because string) Device {
	p.m.Log("berth: chose a device", "device", d, "because", because, "bytes", Size(p.total))
	return d
}

func (p *placement) passOver(h *Handle, because error) {
	p.m.Log("berth: passed over a device", "device", h.device, "because", because)
	var closest, this *OutOfMemoryError
	if !errors.As(p.refusal, &closest) || errors.As(because, &this) && shortfall(this) <= shortfall(closest) {
		p.refusal = because
	}
}

func shortfall(e *OutOfMemoryError) Size {
	return e.Requested - (e.Free + e.Cached - e.Leased - e.Headroom)
}

func (p *placement) try(ctx context.Context, h *Handle, chosen bool) error {
	return (&move{operands: p.operands, to: h, settings: p.settings, chosen: chosen}).run(ctx)
}

// passing reports whether a later try might not get err.
func passing(err error) bool { return errors.Is(err, ErrOutOfMemory) || errors.Is(err, ErrBorrowed) }

// insist moves the operands to h, retrying while it is full or they are borrowed.
func (p *placement) insist(ctx context.Context, h *Handle, because string) (Device, error) {
	var err error
	if stopped := p.settings.retry(ctx, func() bool {
		err = p.try(ctx, h, false)
		return !passing(err)
	}); stopped != nil {
		return Device{}, stopped
	}
	if err != nil {
		return Device{}, err
	}
	return p.chose(h.device, because), nil
}

// forced handles a request that leaves no choice, and reports whether this is one.
func (p *placement) forced(ctx context.Context) (d Device, decided bool, err error) {
	switch {
	case !p.request.Device.IsZero():
		h, err := p.named()
		if err == nil {
			d, err = p.insist(ctx, h, "it was asked for")
		}
		return d, true, err
	case p.conflict != nil:
		return d, true, p.conflict
	case p.fixed == nil:
		return d, false, nil
	case p.fixed.isHost() && p.request.RequireGPU:
		return d, true, errorf(errors.Join(ErrPinned, p.why), "a GPU is required, but a tensor is pinned, borrowed or wrapped on the CPU; unpin, release or clone it")
	}
	d, err = p.insist(ctx, p.fixed, "a tensor is pinned, borrowed or wrapped there")
	return d, true, err
}

// named returns the device that the request names. A bare "cuda" is satisfied by the CUDA
// device that the operands are held on or all lie on.
func (p *placement) named() (*Handle, error) {
	if p.request.Device == (Device{kind: KindCUDA}) {
		for _, h := range []*Handle{p.fixed, p.only()} {
			if h != nil && h.device.kind == KindCUDA {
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
			if err = p.try(ctx, h, true); !errors.Is(err, ErrOutOfMemory) && !errors.Is(err, ErrUnavailable) {
				found = h
				return !passing(err)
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
		return p.chose(found.device, because), nil
	case p.request.RequireGPU:
		return Device{}, p.refusal
	}
	p.m.Logger().Warn("berth: no GPU has room, so falling back to the CPU", "bytes", Size(p.total), "closest", p.refusal)
	return p.toHost(ctx, "no GPU has room")
}

// withoutGPUs places on a machine that has none to choose, which is worth a warning only
// if a driver is broken.
func (p *placement) withoutGPUs(ctx context.Context) (Device, error) {
	why := p.m.Probe(KindCUDA)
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

// toHost is the last resort, so it asks for no more room than the operands take.
func (p *placement) toHost(ctx context.Context, because string) (Device, error) {
	host, err := p.m.host()
	if err != nil {
		return Device{}, err
	}
	p.total = 0
	for _, n := range p.there {
		p.total += n
	}
	return p.insist(ctx, host, because)
}

// draw returns the GPUs that have room, in the order of repeated weighted draws, but with
// those first on which the Manager has some of a lease left.
func (p *placement) draw(gpus []*Handle) []*Handle {
	var candidates, drawn []*Handle
	var available []int64
	for _, h := range gpus {
		r, err := h.roomFor(p.settings, p.total-p.there[h], true)
		if err != nil {
			p.passOver(h, err)
			continue
		}
		candidates, available = append(candidates, h), append(available, r.unqueued)
	}
	for len(candidates) > 0 {
		i := place.Draw(available, p.request.Disperse, rand.Float64())
		drawn = append(drawn, candidates[i])
		candidates, available = slices.Delete(candidates, i, i+1), slices.Delete(available, i, i+1)
	}
	return p.m.leasedFirst(drawn)
}
