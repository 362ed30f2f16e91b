package berth

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/memory/alloc"
	"github.com/berth/berth/internal/memory/transfer"
)

// This file is what happens after the pool has refused: collect dropped tensors, spill
// idle ones, and only then fail.

const (
	// collectEvery spaces out collections while spilling works, since a spilling
	// program comes here on most allocations.
	collectEvery = time.Second

	// busyTries is how often, a millisecond apart, the spiller comes back for storages
	// that were locked or being copied.
	busyTries = 100
)

var lastCollection atomic.Pointer[time.Time]

func collectedLately() bool {
	at := lastCollection.Load()
	return at != nil && time.Since(*at) < collectEvery
}

// allocateUnderPressure tries to get the n bytes that the pool refused with err.
func (h *Handle) allocateUnderPressure(n int64, err error) (b alloc.Block, _ error) {
	pool := h.opened.Load().pool
	full := func() bool { return errors.Is(err, driver.ErrOutOfMemory) }
	if !full() || h.neverFits(n) {
		return b, h.allocationError(n, err)
	}
	collected := false
	collect := func() {
		collectGarbage()
		collected = true
		b, err = pool.Alloc(n)
	}
	spill := h.spills(h.m.settings.Load())
	if !spill || !collectedLately() {
		collect()
	}
	for waits := 0; spill && full(); b, err = pool.Alloc(n) {
		spilled, busy := h.spillOne()
		if spilled {
			continue
		}
		if waits++; !busy || waits > busyTries {
			break
		}
		time.Sleep(time.Millisecond)
	}
	if full() && !collected {
		collect()
	}
	if err != nil {
		return b, h.allocationError(n, err)
	}
	return b, nil
}

func (h *Handle) neverFits(n int64) bool {
	if limit := h.limit.Load(); limit > 0 && n > limit {
		return true
	}
	total, _, err := h.dev.Memory()
	return err == nil && n > total
}

// spills reports whether moving the device's tensors to the host is allowed and helps.
func (h *Handle) spills(s *settings) bool { return s.Spill && !h.isHost() && !h.info.Unified }

// spillOne moves the least recently used idle storage to the host. If there is none,
// busy says whether one may soon be idle.
func (h *Handle) spillOne() (spilled, busy bool) {
	st, busy := h.lockVictim()
	if st == nil {
		return false, busy
	}
	defer st.mu.Unlock()
	if err := st.spill(); err != nil {
		h.m.Logger().Warn("berth: cannot spill to the host", "device", h.device, "error", err)
		return false, false
	}
	return true, false
}

// lockVictim returns the storage to spill next, with its mu held.
func (h *Handle) lockVictim() (victim *storage, busy bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for st := h.present.head; st != nil; st = st.next {
		if st.nbytes == 0 {
			continue
		}
		if !st.mu.TryLock() {
			busy = true
			continue
		}
		if !st.pinned && !st.inUse() && !st.wrapped() && !st.gone {
			return st, false
		}
		busy = busy || st.copies > 0 || st.gone
		st.mu.Unlock()
	}
	return nil, busy
}

// spill moves the bytes to the host, of which the storage becomes a user. st.mu must
// be held.
func (st *storage) spill() error {
	h := st.home.Load()
	host, err := h.m.host()
	if err == nil {
		err = host.enter()
	}
	if err != nil {
		return err
	}
	h.m.spillTarget.Store(host)
	if err := st.shift(host); err != nil {
		return errors.Join(err, host.leave())
	}
	h.relist(st, true)
	return nil
}

// bringBack makes the storage present and the most recently used. st.mu must be held.
func (st *storage) bringBack() error {
	h := st.home.Load()
	if !st.spilled {
		if h.m.settings.Load().Spill {
			h.relist(st, false)
		}
		return nil
	}
	host := st.holder()
	if err := st.shift(h); err != nil {
		return err
	}
	h.relist(st, false)
	return host.leave()
}

// shift puts the bytes in a new block of to and frees the old one, or else changes
// nothing. The caller holds st.mu, and marks the storage spilled or present.
func (st *storage) shift(to *Handle) error {
	if _, err := to.open(); err != nil {
		return err
	}
	b, err := to.allocate(st.nbytes)
	if err != nil {
		return err
	}
	if err := st.copyTo(to, b); err != nil {
		to.giveBack(b, st.nbytes)
		return err
	}
	st.holder().giveBack(st.block, st.nbytes)
	st.block = b
	return nil
}

// copyTo copies the bytes to a block of another device. st.mu must be held, and the
// storage not be in use.
func (st *storage) copyTo(to *Handle, b alloc.Block) error {
	if err := st.settle(nil); err != nil {
		return err
	}
	return to.failed("copy from "+st.holder().device.String()+" to", transfer.Copy(to.span(b, st.nbytes), st.span()))
}
