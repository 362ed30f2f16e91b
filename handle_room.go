package berth

import (
	"errors"

	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/queue/ledger"
)

// gate returns what has a say in the growth of the device's pool, or nil.
func (h *Handle) gate() alloc.Gate {
	if h.m.account == nil {
		return nil
	}
	return h.m.account.Gate(h.shared)
}

// room is what a device has for placement, in bytes.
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

func (h *Handle) room(s *settings) (room, error) {
	stats := h.Stats()
	r := room{live: int64(stats.Live), cached: int64(stats.Reserved - stats.Live)}
	var seen ledger.Room
	var err error
	if h.m.account != nil {
		seen, err = h.m.account.Room(h.shared, h.headroom(s), r.cached)
	} else {
		seen, err = ledger.Alone(h.shared, h.headroom(s), r.cached)
	}
	if err != nil {
		return r, h.failed("read the memory figures of", err)
	}
	r.total, r.free, r.leased = seen.Total, seen.Free, seen.Promised
	r.headroom = int64(h.headroom(s) * float64(r.total))
	r.available, r.unqueued = seen.Available+seen.Reusable, seen.Unqueued+seen.Reusable
	if stats.Limit > 0 {
		left := max(0, int64(stats.Limit-stats.Live))
		r.available, r.unqueued = min(r.available, left), min(r.unqueued, left)
	}
	return r, nil
}

// noRoom returns the error for n bytes that r does not have.
func (h *Handle) noRoom(n int64, r room) *OutOfMemoryError {
	return &OutOfMemoryError{
		Device: h.device, Requested: Size(n), Total: Size(r.total), Free: Size(r.free),
		Live: Size(r.live), Cached: Size(r.cached), Others: Size(max(0, r.total-r.free-r.live-r.cached)),
		Leased: Size(r.leased), Headroom: Size(r.headroom), Limit: Size(h.limit.Load()),
	}
}

// roomFor returns the device's room, and an *OutOfMemoryError if that is less than n
// bytes. If polite, it leaves alone what waiting jobs have earmarked.
func (h *Handle) roomFor(s *settings, n int64, polite bool) (room, error) {
	r, err := h.room(s)
	if err == nil && (n > r.available || polite && n > r.unqueued) {
		err = h.noRoom(n, r)
	}
	return r, err
}

// claim is roomFor, and sets the bytes aside against other goroutines and processes
// until release is called.
func (h *Handle) claim(s *settings, n int64, polite bool) (release func(), err error) {
	h.placing.Lock()
	defer func() {
		if err != nil {
			h.placing.Unlock()
		}
	}()
	r, err := h.roomFor(s, n, polite)
	if err != nil {
		return nil, err
	}
	if h.m.account == nil || n <= r.cached {
		return h.placing.Unlock, nil
	}
	end, err := h.m.account.Claim(h.shared, n-r.cached, h.headroom(s), polite)
	if errors.Is(err, ledger.ErrBusy) {
		r, _ = h.room(s) // it was read a moment ago, and now only words the error
		return nil, h.noRoom(n, r)
	}
	if err != nil {
		return nil, h.failed("claim memory on", err)
	}
	return func() { end(); h.placing.Unlock() }, nil
}
