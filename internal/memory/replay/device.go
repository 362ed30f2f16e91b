package replay

import (
	"errors"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/memory/trace"
)

// OnDevice makes one pass on a real device, through the public API, so that
// other processes' leases are respected. A capacity becomes the handle's limit.
// It leaves nothing allocated.
func OnDevice(h *berth.Handle, t *trace.Trace, o Options) (Pass, error) {
	if o.Capacity > 0 {
		if err := h.SetLimit(berth.Size(o.Capacity)); err != nil {
			return Pass{}, err
		}
	}
	if o.Fixed {
		if err := h.SetExpandableSegments(false); err != nil {
			return Pass{}, err
		}
	}
	full, err := together(max(o.Threads, 1), func() (*Full, error) { return playOn(h, t) })
	s := h.Stats()
	return Pass{int64(s.PeakReserved), s.DriverCalls, s.PageMoves, full}, err
}

func playOn(h *berth.Handle, t *trace.Trace) (_ *Full, err error) {
	tensors := make([]*berth.Tensor, t.Slots)
	defer func() { err = errors.Join(err, berth.Free(tensors)) }()
	for i, e := range t.Events {
		slot := &tensors[e.Slot]
		if e.Size == trace.Free {
			err = (*slot).Free()
			*slot = nil
		} else {
			*slot, err = h.Empty(berth.Uint8, int(e.Size))
		}
		if err != nil {
			return stopped(i, e, int64(h.Stats().Live), err, berth.ErrOutOfMemory)
		}
	}
	return nil, nil
}
