package berth

import (
	"errors"

	"github.com/berth/berth/internal/queue/ledger"
)

// A room is what a device has for the Manager at one moment, in bytes.
type room struct {
	total, free  int64
	live, cached int64 // in the Manager's pool
	headroom     int64
	leased       int64 // to others, and not yet used by them
	available    int64
	unqueued     int64 // the part of available that no waiting job has earmarked
}

func (h *Handle) headroom(s *settings) float64 {
	if h.isHost() {
		return 0
	}
	return s.Headroom
}

// deviceRoom asks the driver and the ledger. It takes no account of the Manager's own
// limit and reservations.
func (h *Handle) deviceRoom(headroom float64) (room, error) {
	pool := h.poolStats()
	r := room{live: pool.Live, cached: pool.Reserved - pool.Live}
	var seen ledger.Room
	var err error
	if h.m.account != nil {
		seen, err = h.m.account.Room(h.shared, headroom, r.cached)
	} else {
		seen, err = ledger.Alone(h.shared, headroom, r.cached)
	}
	if err != nil {
		return r, h.failed("read the memory figures of", err)
	}
	r.total, r.free, r.leased = seen.Total, seen.Free, seen.Promised
	r.headroom = int64(headroom * float64(r.total))
	r.available = seen.Available + seen.Reusable
	r.unqueued = seen.Unqueued + seen.Reusable
	return r, nil
}

// placementRoom is what Send and Place may use.
func (h *Handle) placementRoom(s *settings) (room, error) {
	r, err := h.deviceRoom(h.headroom(s))
	if limit := h.limit.Load(); limit > 0 {
		r.available = min(r.available, limit-r.live)
	}
	r.available = max(0, r.available-h.budget.setAside.Load())
	r.unqueued = min(r.unqueued, r.available)
	return r, err
}

// outOfMemory returns the error for n bytes that r does not have.
func (h *Handle) outOfMemory(n int64, r room) *OutOfMemoryError {
	return &OutOfMemoryError{
		Device: h.device, Requested: Size(n), Total: Size(r.total), Free: Size(r.free),
		Live: Size(r.live), Cached: Size(r.cached), Others: Size(max(0, r.total-r.free-r.live-r.cached)),
		Leased: Size(r.leased), Headroom: Size(r.headroom), Limit: Size(h.limit.Load()),
		SetAside: Size(h.budget.setAside.Load()),
	}
}

// roomFor returns the device's room, and an *OutOfMemoryError if that is less than n
// bytes. With yieldToWaiters, what waiting jobs have earmarked does not count as room.
func (h *Handle) roomFor(s *settings, n int64, yieldToWaiters bool) (room, error) {
	r, err := h.placementRoom(s)
	if err != nil {
		return r, err
	}
	usable := r.available
	if yieldToWaiters {
		usable = r.unqueued
	}
	if n > usable {
		return r, h.outOfMemory(n, r)
	}
	return r, nil
}

// claim is roomFor, and keeps other placements, in any process, from taking the bytes
// until release is called.
func (h *Handle) claim(s *settings, n int64, yieldToWaiters bool) (release func(), err error) {
	h.placing.Lock()
	defer func() {
		if err != nil {
			h.placing.Unlock()
		}
	}()
	r, err := h.roomFor(s, n, yieldToWaiters)
	if err != nil {
		return nil, err
	}
	if h.m.account == nil || n <= r.cached {
		return h.placing.Unlock, nil
	}
	endClaim, err := h.m.account.Claim(h.shared, n-r.cached, h.headroom(s), yieldToWaiters)
	if errors.Is(err, ledger.ErrBusy) {
		r, _ = h.placementRoom(s) // it was read a moment ago, and now only words the error
		return nil, h.outOfMemory(n, r)
	}
	if err != nil {
		return nil, h.failed("claim memory on", err)
	}
	return func() {
		endClaim()
		h.placing.Unlock()
	}, nil
}

// hasUnusedLease reports whether the Manager has some of a lease left on the device.
func (h *Handle) hasUnusedLease() bool { return h.m.account != nil && h.m.account.Unused(h.shared) > 0 }
