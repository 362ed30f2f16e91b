package berth

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/berth/berth/internal/memory/place"
)

// A Request says where tensors may go and how much room they need.
type Request struct {
	// Device is the one device to use; without room there, the request fails. The zero
	// Device lets the Manager choose.
	Device Device

	// Bytes is the room needed in all, for the tensors themselves and for results yet to
	// be made. Less than the tensors' size means their size. The extra room is checked,
	// not held: to hold room, see Manager.Acquire.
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
// Lack of room in the first two cases is an [*OutOfMemoryError], after the retries. Pins
// on two devices, or against r.Device, give [ErrPinned]; a borrow that outlasts the
// retries gives [ErrBorrowed], and a freed tensor [ErrFreed].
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
	if h := p.only(); !r.RequireGPU && (len(p.storages) == 0 || h != nil && h.isHost()) {
		return p.chose(CPU(), alreadyThere), nil
	}
	if p.stays(ctx) {
		return p.chose(p.only().device, alreadyThere), nil
	}
	return p.search(ctx, "it has room and the most bytes are there already", func(gpus []*Handle) []*Handle {
		return place.ByCoverage(m.leasedFirst(gpus), p.there)
	})
}

const alreadyThere = "the tensors are there already"

// together is Send's common case, which takes no lock and allocates little. It returns
// the device that all of v is on if r asks for nothing more, and else nil.
func (m *Manager) together(v any, r Request) (h *Handle) {
	eachTensor(v, func(t *Tensor) bool {
		if t.gone() || h != nil && h != t.st.home.Load() {
			h = nil
		} else {
			h = t.st.home.Load()
		}
		return h != nil
	})
	if h == nil || h.m != m || r.Bytes != 0 || r.RequireGPU && h.isHost() || !r.Device.IsZero() && r.Device != h.device || h.isClosed() {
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
		return p.chose(p.only().device, alreadyThere), nil
	}
	return p.search(ctx, "it won the draw among the GPUs with room", p.draw)
}

// FindDevice returns a GPU with room for r.Bytes. It is advice, and holds nothing.
//
// It draws among those with room. A GPU's weight is its available bytes to disperse, and
// otherwise the sum of the others', which packs jobs together. GPUs on which the Manager
// has some of a lease left come before the rest. If none has room after the configured
// retries, it returns the CPU and logs a warning, or with r.RequireGPU an
// [*OutOfMemoryError]. With r.Device it only checks that one.
func (m *Manager) FindDevice(ctx context.Context, r Request) (Device, error) {
	p, err := m.newPlacement(ctx, nil, r)
	if err != nil {
		return Device{}, err
	}
	return p.onGPU(ctx)
}
