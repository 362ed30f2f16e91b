package berth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/queue/ledger"
)

// A LeaseRequest asks for memory that other processes will leave alone.
type LeaseRequest struct {
	// Bytes is the amount on each device, beyond what the Manager holds there
	// already. It must be positive.
	Bytes Size

	// Count is how many devices to take, all at once or none. Zero means one.
	Count int

	// Among lists the devices to choose from, in order of preference: either GPUs, or
	// the CPU alone. If it is empty, they are those of [Config.Devices], and the CPU
	// where that leaves no GPU.
	Among []Device

	// Disperse takes the devices with the most room. Otherwise a lease takes the
	// first that fit where a list was given, and the fullest that fit where none was.
	Disperse bool

	// Label is the name that "berth top" shows to every user of the machine. Empty
	// means the program's.
	Label string
}

// A Lease is memory set aside for a Manager in the machine's ledger. Jobs of "berth
// run" and other Managers leave it alone, and the Manager's own tensors draw on it
// first. It is a promise and not a limit: see [Handle.SetLimit] for that. It lasts
// until Release, until the Manager is closed, or until the process ends.
type Lease struct {
	account   *ledger.Account
	lease     *ledger.Lease
	devices   []Device
	perDevice Size
}

// Devices returns the devices on which the memory is set aside.
func (l *Lease) Devices() []Device {
	if l == nil {
		return nil
	}
	return slices.Clone(l.devices)
}

// PerDevice returns the amount set aside on each device.
func (l *Lease) PerDevice() Size {
	if l == nil {
		return 0
	}
	return l.perDevice
}

// Release ends the lease and wakes the next job in line. Tensors stay valid and go on
// counting as used memory, so free them and call [Handle.EmptyCache] first. A second
// Release does nothing, and nor does that of a nil Lease.
func (l *Lease) Release() error {
	if l != nil && l.lease != nil {
		l.account.Release(l.lease)
	}
	return nil
}

// Acquire waits until r can be granted, in one line with every job of "berth run" and
// every other Manager of the machine, in order of arrival. It opens no device. If ctx
// ends the wait, the error matches both ctx's and [ErrBusy]. A request that the devices
// could not serve even when empty gives [ErrOutOfMemory] at once.
//
// Nobody may hold while waiting, so a Manager that has a lease gets [ErrBusy] where it
// would have to wait. Inside "berth run", the lease is drawn from that job's claim.
func (m *Manager) Acquire(ctx context.Context, r LeaseRequest) (*Lease, error) {
	if err := checkContext(ctx, "waiting for a lease"); err != nil {
		return nil, err
	}
	return m.acquire(ctx, r, true)
}

// TryAcquire is [Manager.Acquire] without the wait. It gives [ErrBusy] if r does not
// fit now, or would pass a job that is waiting.
func (m *Manager) TryAcquire(r LeaseRequest) (*Lease, error) {
	return m.acquire(context.Background(), r, false)
}

func (m *Manager) acquire(ctx context.Context, r LeaseRequest, wait bool) (*Lease, error) {
	handles, request, err := m.leaseRequest(r)
	if err != nil {
		return nil, err
	}
	held, err := m.account.Acquire(ctx, request, false)
	if errors.Is(err, ledger.ErrBusy) {
		// The Manager's own cache may be what is in the way.
		trimmed := trimAll(handles)
		if trimmed || wait {
			held, err = m.account.Acquire(ctx, request, wait)
		}
	}
	if err != nil {
		return nil, leaseError(ctx, err)
	}
	lease := &Lease{account: m.account, lease: held, perDevice: r.Bytes}
	for _, d := range held.Devices() {
		i := slices.IndexFunc(handles, func(h *Handle) bool { return h.shared.UUID == d.UUID })
		lease.devices = append(lease.devices, handles[i].device)
	}
	m.Log("berth: took a lease", "id", held.ID(), "devices", lease.devices, "bytes", r.Bytes)
	return lease, nil
}

// trimAll empties the caches and reports whether that gave anything back.
func trimAll(handles []*Handle) (trimmed bool) {
	for _, h := range handles {
		before := h.Stats()
		if before.Reserved == before.Live {
			continue
		}
		err := h.EmptyCache()
		if err == nil && h.Stats().Reserved < before.Reserved {
			trimmed = true
		}
	}
	return trimmed
}

func leaseError(ctx context.Context, err error) error {
	var busy *ledger.BusyError
	switch {
	case errors.Is(err, ledger.ErrReleased):
		return errManagerClosed
	case errors.Is(err, ledger.ErrTooLarge):
		return errorf(ErrOutOfMemory, "no lease: %v", err)
	case !errors.As(err, &busy):
		return fmt.Errorf("berth: no lease: %w", err)
	case errors.Is(err, ledger.ErrHolding):
		return errorf(ErrBusy, "no lease: %v; a Manager that holds a lease does not wait for another, "+
			"so release it first or ask for all at once", busy)
	case ctx.Err() != nil:
		return errorf(errors.Join(ErrBusy, ctx.Err()), "stopped waiting for a lease: %w; it was %s",
			context.Cause(ctx), busy.Status)
	}
	return errorf(ErrBusy, "no lease: %v; see berth top, or wait in line with Manager.Acquire", busy)
}

func (m *Manager) leaseRequest(r LeaseRequest) ([]*Handle, ledger.Request, error) {
	s := m.settingsNow()
	request := ledger.Request{Bytes: int64(r.Bytes), Count: r.Count, Name: cmp.Or(r.Label, programName())}
	switch {
	case !m.valid():
		return nil, request, errNoManager
	case r.Bytes <= 0:
		return nil, request, fmt.Errorf("berth: LeaseRequest.Bytes is %d; say how much to lease, such as 8 * berth.GiB", r.Bytes)
	case r.Count < 0:
		return nil, request, fmt.Errorf("berth: LeaseRequest.Count is %d; it cannot be negative", r.Count)
	case m.account == nil:
		return nil, request, errors.New("berth: a lease needs a ledger, but Config.LedgerDir is empty; keep its default")
	}
	handles, err := m.leaseCandidates(s, r.Among)
	if err != nil {
		return nil, request, err
	}
	for _, h := range handles {
		request.Devices = append(request.Devices, h.shared)
	}
	request.Headroom = handles[0].headroom(s)
	if r.Disperse {
		request.Order = ledger.Disperse
	} else if len(r.Among) > 0 || s.Devices != nil {
		request.Order = ledger.Listed
	}
	request.Waiting = func(status ledger.Status) { m.Log("berth: waiting for a lease", "status", status.String()) }
	return handles, request, nil
}

// leaseCandidates returns at least one handle, or an error.
func (m *Manager) leaseCandidates(s *settings, among []Device) ([]*Handle, error) {
	if len(among) == 0 {
		if gpus := m.gpus(s); len(gpus) > 0 {
			return gpus, nil
		}
		if why := m.whyNoGPU(); s.Devices == nil && why != nil && !errors.Is(why, driver.ErrAbsent) {
			return nil, why // a broken driver must not turn into a lease on the CPU
		}
		among = []Device{CPU()}
	}
	var handles []*Handle
	for _, d := range among {
		h, err := m.Handle(d)
		switch {
		case err != nil:
			return nil, err
		case h.isHost() && len(among) > 1:
			return nil, errors.New("berth: LeaseRequest.Among lists the CPU beside other devices; list either GPUs or the CPU alone")
		}
		handles = append(handles, h)
	}
	return handles, nil
}
