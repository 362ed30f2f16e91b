package berth

import (
	"errors"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/transfer"
)

// This file orders a storage's uses with work on the caller's streams. Its methods need
// st.mu held and the storage present, as one with any fence or stream is.

// fenceStream marks the end of the work that s has been given, in place of an earlier
// mark on s. Where no event can be had, it waits for the device instead.
func (st *storage) fenceStream(s Stream) error {
	h := st.home.Load()
	o := h.opened.Load()
	if st.nbytes == 0 {
		return nil
	}
	if o.fencer == nil {
		return h.failed("wait for", o.ctx.Sync())
	}
	event, err := o.fencer.Record(driver.Stream(s))
	if err != nil {
		return h.failed("record an event on a stream of", errors.Join(err, o.ctx.Sync()))
	}
	x := st.extras()
	if i := slices.IndexFunc(x.fences, func(f fence) bool { return f.stream == s }); i >= 0 {
		event, x.fences[i].event = x.fences[i].event, event
		return h.failed("free an event of", o.fencer.FreeEvent(event))
	}
	x.fences = append(x.fences, fence{s, event})
	return nil
}

// settle waits for the fences, except one on the given stream, whose later work is
// ordered after it anyway.
func (st *storage) settle(except *Stream) (err error) {
	if st.extra == nil {
		return nil
	}
	h := st.home.Load()
	st.extra.fences = slices.DeleteFunc(st.extra.fences, func(f fence) bool {
		if except != nil && f.stream == *except {
			return false
		}
		err = errors.Join(err, transfer.Finish(h.opened.Load().ctx, f.event))
		return true
	})
	return h.failed("wait for a stream of", err)
}

// settleAll also waits for the work so far of streams whose borrows are still out.
func (st *storage) settleAll() (err error) {
	if st.extra == nil {
		return nil
	}
	for _, s := range st.extra.streams {
		err = errors.Join(err, st.fenceStream(s))
	}
	return errors.Join(err, st.settle(nil))
}
