package berth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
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

// operands are the storages of one value, and where they were when last looked at.
type operands struct {
	storages []*storage // in locking order
	total    int64      // the bytes that the target must hold, the caller's estimate included
	there    map[*Handle]int64
	fixed    *Handle // the device that a pin, a borrow or a wrap holds some of them on
	why      error   // that hold, as an error
	conflict error   // a hold on a second device
}

// gather looks at the tensors in v.
func (m *Manager) gather(v any, estimate Size) (o *operands, err error) {
	o = &operands{there: map[*Handle]int64{}}
	eachTensor(v, func(t *Tensor) bool {
		if err = t.lock(); err != nil {
			return false
		}
		defer t.st.mu.Unlock()
		h := t.st.home.Load()
		if h.m != m {
			err = fmt.Errorf("berth: %s belongs to another Manager; use that one, or copy the tensor with Clone", t.describe())
			return false
		}
		o.storages = append(o.storages, t.st)
		if hold := t.st.hold(); hold != nil && o.fixed == nil {
			o.fixed, o.why = h, hold
		} else if hold != nil && h != o.fixed {
			o.conflict = errorf(errors.Join(ErrPinned, o.why, hold), "tensors are pinned, borrowed or wrapped on both %s and %s, so they cannot be brought together; unpin or release those on one", o.fixed.device, h.device)
		}
		return true
	})
	o.storages = sortStorages(o.storages)
	for _, st := range o.storages {
		o.there[st.home.Load()] += st.nbytes
		o.total += st.nbytes
	}
	o.total = max(o.total, int64(estimate))
	return o, err
}

// only returns the device that all the operands are on, or nil.
func (o *operands) only() *Handle {
	for h := range o.there {
		if len(o.there) == 1 {
			return h
		}
	}
	return nil
}

// A move is one try at bringing operands to a device: lock them all, allocate every new
// block, copy, and only then swap. So a failure leaves everything where it was.
type move struct {
	*operands
	to       *Handle
	settings *settings
	chosen   bool // by the Manager, not by the caller or a pin

	moving []*storage
	blocks []alloc.Block // for moving, as far as they are allocated
}

func (mv *move) run(ctx context.Context) (err error) {
	if err := mv.to.enter(); err != nil {
		return err
	}
	defer func() { err = also(err, mv.to.leave()) }()
	for _, st := range mv.storages {
		st.mu.Lock()
	}
	defer func() {
		// Manager.Close may have missed a storage that was changing devices.
		closed := mv.to.isClosed()
		for _, st := range mv.storages {
			st.revoked = st.revoked || closed
			err = also(err, st.unlock())
		}
	}()
	if err = mv.allocate(); err == nil {
		err = mv.copy(ctx)
	}
	if err != nil {
		for i, b := range mv.blocks {
			mv.to.giveBack(b, mv.moving[i].nbytes)
		}
		return err
	}
	for i, st := range mv.moving {
		err = also(err, also(st.dropBlock(), mv.to.adopt(st)))
		st.block = mv.blocks[i]
	}
	return err
}

// plan lists what has to move, and returns the bytes that the target must find.
func (mv *move) plan() (need int64, err error) {
	need = mv.total
	for _, st := range mv.storages {
		from := st.home.Load()
		switch {
		case st.refs == 0 || st.revoked:
			return 0, errorf(ErrFreed, "%s was freed while it was being moved", st.first.describe())
		case from == mv.to:
			need -= st.nbytes
		case st.pinned:
			return 0, errorf(ErrPinned, "%s is pinned on %s and cannot go to %s; Unpin it, or name no device", st.first.describe(), from.device, mv.to.device)
		case st.wrapped():
			return 0, errorf(ErrPinned, "%s wraps memory on %s that berth does not own, and cannot go to %s; Clone it there", st.first.describe(), from.device, mv.to.device)
		case st.inUse():
			return 0, errorf(ErrBorrowed, "%s is borrowed on %s and cannot go to %s; Release it first", st.first.describe(), from.device, mv.to.device)
		default:
			mv.moving = append(mv.moving, st)
		}
	}
	return need, nil
}

func (mv *move) allocate() error {
	need, err := mv.plan()
	if err != nil {
		return err
	}
	switch {
	case need == 0:
	case len(mv.moving) == 0:
		_, err = mv.to.roomFor(mv.settings, need, mv.chosen)
	default:
		var release func()
		if release, err = mv.to.claim(mv.settings, need, mv.chosen); err == nil {
			defer release()
		}
	}
	if err != nil && !mv.maySpill(err) {
		return err
	}
	for _, st := range mv.moving {
		var b alloc.Block
		if _, err = mv.to.open(); err == nil && st.nbytes > 0 {
			b, err = mv.to.allocate(st.nbytes)
		}
		if err != nil {
			return err
		}
		mv.blocks = append(mv.blocks, b)
	}
	return nil
}

// maySpill reports whether a device that must be used would have the room that err says
// it lacks, once its other tensors were spilled.
func (mv *move) maySpill(err error) bool {
	var full *OutOfMemoryError
	if mv.chosen || !mv.to.spills(mv.settings) || !errors.As(err, &full) {
		return false
	}
	room := full.Free + full.Cached + full.Live - full.Leased - full.Headroom
	return Size(mv.total) <= room && (full.Limit == 0 || Size(mv.total) <= full.Limit)
}

func (mv *move) copy(ctx context.Context) error {
	for i, st := range mv.moving {
		if err := ctx.Err(); err != nil {
			return fmt.Errorf("berth: the move to %s was called off: %w", mv.to.device, err)
		}
		if err := st.copyTo(mv.to, mv.blocks[i]); err != nil {
			return err
		}
	}
	return nil
}
