package alloc

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/testenv"
)

var errInjected = errors.New("injected failure")

// A model runs a seeded program against a pool. It is a list of live blocks, each
// marked with its own number at both ends and in every page between.
type model struct {
	*rig
	random *rand.Rand
	scale  int64 // the largest request
	live   []Block
	marks  map[driver.Addr]byte
	allocs int64

	failAt  int64 // the device call to fail, among those that the pool makes; negative for none
	failure error
	calls   int64 // made by the pool so far
}

func newModel(seed uint64, failAt int64, failure error) *model {
	random := rand.New(rand.NewPCG(seed, 1))
	scale := []int64{6 * mib, 40 * mib, 3 * gib}[seed%3]
	kind := []string{"mapper", "mapper", "mapper", "blind", "plain", "noranges", "mapper"}[seed%7]
	return &model{rig: newRig(6*scale, kind), random: random, scale: scale, marks: map[driver.Addr]byte{}, failAt: failAt, failure: failure}
}

// call runs f, in which the chosen device call fails. The model's own calls do not count.
func (m *model) call(f func() error) error {
	if m.failAt >= m.calls {
		m.device.FailAfter(int(m.failAt-m.calls), m.failure)
	}
	before, asked := m.device.Calls(), int64(0)
	if memory := m.cfg.Memory; memory != nil {
		m.cfg.Memory = func() (int64, int64, error) { asked++; return memory() }
		defer func() { m.cfg.Memory = memory }()
	}
	err := f()
	m.calls += m.device.Calls() - before - asked
	m.device.FailAfter(0, nil)
	if m.failure != nil && errors.Is(err, m.failure) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

func (m *model) spots(b Block) []driver.Addr {
	spots := []driver.Addr{b.Addr + driver.Addr(b.size-1)}
	for at := int64(0); at < b.size; at += max(2*mib, b.size/8) {
		spots = append(spots, b.Addr+driver.Addr(at))
	}
	return spots
}

func (m *model) alloc(overdraw bool) error {
	n := 1 + m.random.Int64N([]int64{4 * kib, mib, m.scale / 4, m.scale}[m.random.IntN(4)])
	var b Block
	before := m.Stats()
	err := m.call(func() (err error) {
		if overdraw {
			b, _, err = m.Overdraw(n)
		} else {
			b, err = m.Alloc(n)
		}
		return err
	})
	if oom := (*OutOfMemory)(nil); errors.As(err, &oom) {
		if oom.Requested != n || oom.Live != before.Live || oom.LargestGap > oom.Reserved-oom.Live {
			return fmt.Errorf("asked for %d with %+v, and got %+v", n, before, *oom)
		}
		return nil
	}
	if err != nil || b.ref == 0 {
		return err
	}
	if s := m.Stats(); !overdraw && (s.Limit > 0 && s.Live > s.Limit || s.Reserved > max(before.Reserved, min(m.limit(), m.gate.bound))) {
		return fmt.Errorf("%+v passes the limit, or the Gate's %d", s, m.gate.bound)
	}
	m.allocs++
	m.live, m.marks[b.Addr] = append(m.live, b), byte(m.allocs%100)
	for _, at := range m.spots(b) {
		if err := m.ctx.Write(at, []byte{m.marks[b.Addr]}); err != nil {
			return err
		}
	}
	return nil
}

func (m *model) verify(b Block) error {
	got := make([]byte, 1)
	for _, at := range m.spots(b) {
		if err := m.ctx.Read(got, at); err != nil || !bytes.Equal(got, []byte{m.marks[b.Addr]}) {
			return fmt.Errorf("%+v holds %v at %#x, not %d (%w)", b, got, at, m.marks[b.Addr], err)
		}
	}
	return nil
}

func (m *model) free(park bool) error {
	if len(m.live) == 0 {
		return nil
	}
	i := m.random.IntN(len(m.live))
	b := m.live[i]
	m.live = slices.Delete(m.live, i, i+1)
	if err := m.verify(b); err != nil {
		return err
	}
	var events []driver.Event
	for park && len(events) < 2 {
		e, err := m.fencer().Record(driver.Stream(1 + len(events)))
		if err != nil {
			return err
		}
		events = append(events, e)
	}
	return m.call(func() error { m.Park(b, events); return nil })
}

func (m *model) step() error {
	bound := m.scale + m.random.Int64N(6*m.scale)
	switch dice := m.random.IntN(100); {
	case dice < 52:
		return m.alloc(dice < 3)
	case dice < 92:
		return m.free(dice < 60)
	case dice < 94:
		return m.call(m.Trim)
	case dice < 96:
		return m.call(func() error { return m.SetLimit(bound * int64(dice%2)) })
	case dice < 98:
		m.gate.bound = bound
		return nil
	default:
		return m.call(func() error { return m.SetExpandable(m.random.IntN(3) > 0) })
	}
}

func (m *model) run(steps int) error {
	for i := range steps {
		if err := errors.Join(m.step(), m.check(m.live)); err != nil {
			return fmt.Errorf("step %d: %w", i, err)
		}
	}
	if got := m.Stats().Allocs; got != m.allocs {
		return fmt.Errorf("%d allocations counted as %d", m.allocs, got)
	}
	// Half of the programs end by freeing all, and half by closing over live blocks.
	if m.random.IntN(2) == 0 {
		for len(m.live) > 0 {
			if err := m.free(false); err != nil {
				return err
			}
		}
		if err := errors.Join(m.call(m.Trim), m.Trim()); err != nil || m.Stats().Reserved != 0 {
			return fmt.Errorf("after Trim: %+v (%w)", m.Stats(), err)
		}
	}
	if err := m.call(m.Close); err != nil {
		return err
	}
	return m.finish()
}

func TestAgainstModel(t *testing.T) {
	seeds := uint64(21)
	if testenv.Long() {
		seeds = 2100
	}
	var moves int64
	for seed := range seeds {
		m := newModel(seed, -1, nil)
		if err := m.run(250); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		moves += m.Stats().PageMoves
	}
	if moves == 0 {
		t.Error("no program moved a page")
	}
}

func TestFailureAtEveryCallLosesNothing(t *testing.T) {
	seeds, steps := []uint64{0, 3, 4, 12}, 40
	if testenv.Long() {
		seeds, steps = []uint64{0, 1, 3, 4, 6, 7, 9, 10, 12, 13, 15, 16, 18, 19}, 150
	}
	for _, seed := range seeds {
		clean := newModel(seed, -1, nil)
		if err := clean.run(steps); err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		for call := range clean.calls {
			for _, failure := range []error{errInjected, driver.ErrOutOfMemory} {
				if err := newModel(seed, call, failure).run(steps); err != nil {
					t.Fatalf("seed %d, %q at call %d: %v", seed, failure, call, err)
				}
			}
		}
	}
}
