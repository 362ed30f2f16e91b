package berth

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/berth/berth/internal/memory/alloc"
)

// operands are the storages of one value, and where they were when last looked at.
type operands struct {
	storages []*storage // in locking order
	total    int64      // the bytes that the target must hold, the caller's estimate included
	there    map[*Handle]int64
	fixed    *Handle // the device that a pin, a borrow or a wrap holds some of them on
	whyFixed error   // that hold, as an error
	conflict error   // a hold on a second device
}

// gather looks at the tensors in v.
func gather(m *Manager, v any, estimate Size) (o *operands, err error) {
	o = &operands{there: map[*Handle]int64{}}
	walkErr := eachTensor(v, func(t *Tensor) bool {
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
		o.noteFixed(h, t.st.whyFixedLocked())
		return true
	})
	o.storages = sortStorages(o.storages)
	for _, st := range o.storages {
		o.there[st.home.Load()] += st.nbytes
		o.total += st.nbytes
	}
	o.total = max(o.total, int64(estimate))
	return o, cmp.Or(err, walkErr)
}

// noteFixed records that a storage cannot leave h, unless why is nil.
func (o *operands) noteFixed(h *Handle, why error) {
	switch {
	case why == nil:
	case o.fixed == nil:
		o.fixed, o.whyFixed = h, why
	case o.fixed != h:
		o.conflict = errorf(errors.Join(ErrPinned, o.whyFixed, why),
			"tensors are pinned, borrowed or wrapped on both %s and %s, so they cannot be brought together; "+
				"unpin or release those on one", o.fixed.device, h.device)
	}
}

// allOnHost reports whether none of the operands is on a GPU.
func (o *operands) allOnHost() bool {
	for h := range o.there {
		if !h.isHost() {
			return false
		}
	}
	return true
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
	if err := mv.to.addUser(); err != nil {
		return err
	}
	defer func() { err = appendError(err, mv.to.removeUser()) }()
	for _, st := range mv.storages {
		st.mu.Lock()
	}
	defer func() {
		// Manager.Close may have missed a storage that was changing devices.
		closed := mv.to.isClosed()
		for _, st := range mv.storages {
			st.revoked = st.revoked || closed
			err = appendError(err, st.unlockAndRelease())
		}
	}()
	err = mv.allocate()
	if err == nil {
		err = mv.copy(ctx)
	}
	if err != nil {
		for i, b := range mv.blocks {
			mv.to.freeBlock(b, mv.moving[i].nbytes)
		}
		return err
	}
	for i, st := range mv.moving {
		err = appendError(err, st.freeBlockLocked())
		err = appendError(err, mv.to.adopt(st))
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
			return 0, errorf(ErrPinned, "%s is pinned on %s and cannot go to %s; Unpin it, or name no device",
				st.first.describe(), from.device, mv.to.device)
		case st.isWrappedLocked():
			return 0, errorf(ErrPinned, "%s wraps memory on %s that berth does not own, and cannot go to %s; Clone it there",
				st.first.describe(), from.device, mv.to.device)
		case st.isInUseLocked():
			return 0, errorf(ErrBorrowed, "%s is borrowed on %s and cannot go to %s; Release it first",
				st.first.describe(), from.device, mv.to.device)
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
		b, err := mv.to.allocateForMove(st.nbytes)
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
		if err := st.copyToLocked(mv.to, mv.blocks[i]); err != nil {
			return err
		}
	}
	return nil
}
