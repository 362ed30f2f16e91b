package library

import (
	"bytes"
	"errors"
	"log/slog"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/berth/berth"
)

func TestFindDeviceDrawsByWeight(t *testing.T) {
	r := newRig(t, 100*berth.MiB, 100*berth.MiB, 100*berth.MiB, 100*berth.MiB)
	r.configure(func(c *berth.Config) { c.Logger = slog.New(slog.DiscardHandler) })
	for i, available := range []berth.Size{10, 30, 60, 2} { // the last has no room
		r.Occupy(berth.CUDA(i), (90-available)*berth.MiB)
	}
	// The Manager's draws cannot be seeded from outside. By Hoeffding's inequality a
	// right one misses this tolerance less than once in 10^11 runs.
	const draws, tolerance = 6000, 0.05
	for disperse, want := range map[bool][]float64{true: {0.1, 0.3, 0.6, 0}, false: {0.45, 0.35, 0.2, 0}} {
		counts := map[berth.Device]float64{}
		for range draws {
			d, err := r.m.FindDevice(t.Context(), berth.Request{Bytes: 4 * berth.MiB, Disperse: disperse, RequireGPU: true})
			r.ok(err)
			counts[d]++
		}
		for i, share := range want {
			if got := counts[berth.CUDA(i)] / draws; math.Abs(got-share) > tolerance || share == 0 && got != 0 {
				t.Errorf("disperse %v: cuda:%d won %.3f of the draws, want %.3f", disperse, i, got, share)
			}
		}
	}
}

// Fail each driver call of a move in turn, on the source and on the target.
func TestFailedMoveLeavesEverythingWhereItWas(t *testing.T) {
	for _, failing := range []berth.Device{berth.CUDA(0), berth.CUDA(1)} {
		failures := 0
		for call := range 40 {
			r := newRig(t, 16*berth.MiB, 16*berth.MiB)
			r.configure(func(c *berth.Config) { c.Retries = 0 })
			homes, random := []berth.Device{berth.CUDA(0), berth.CPU(), berth.CUDA(1), berth.CUDA(0)}, rand.New(rand.NewPCG(1, 1))
			var operands []marked
			for i, home := range homes {
				x, err := newMarked(r.handle(home), []int{1 << 10, 1<<20 + 1}[i%2], random)
				r.ok(err)
				operands = append(operands, x)
			}
			target := r.handle(berth.CUDA(1))
			before := target.Stats().Live

			r.FailAfter(failing, call, errInjected)
			_, err := r.m.Send(t.Context(), operands, berth.Request{Device: berth.CUDA(1)})
			r.FailAfter(failing, 0, nil)
			if err != nil {
				if failures++; !errors.Is(err, errInjected) || target.Stats().Live != before {
					t.Errorf("call %d on %v: %v, with %v live on the target", call, failing, err, target.Stats().Live)
				}
			}
			for i, x := range operands {
				if err == nil {
					homes[i] = berth.CUDA(1)
				}
				if x.Device() != homes[i] {
					t.Errorf("call %d on %v: operand %d is on %v after the error %v", call, failing, i, x.Device(), err)
				}
				r.ok(errors.Join(x.verify(), x.Free()))
			}
		}
		if failures == 0 && failing == berth.CUDA(1) {
			t.Errorf("no failure on %v reached Send", failing)
		}
	}
}

func TestWorkingSetOfTwiceTheDevice(t *testing.T) {
	const device, size = 16 * berth.MiB, 2 * berth.MiB
	r := newRig(t, device)
	r.configure(func(c *berth.Config) { c.Spill = true })
	s, h, random := r.scope(berth.CUDA(0)), r.handle(berth.CUDA(0)), rand.NewChaCha8([32]byte{})
	tensors, want := make([]*berth.Tensor, 2*device/size), make([][]byte, 2*device/size)
	for i := range tensors {
		want[i] = make([]byte, size)
		_, _ = random.Read(want[i])
		var err error
		tensors[i], err = berth.FromSlice(s, want[i], int(size))
		r.ok(err)
	}
	for i := range 2 * len(tensors) { // each step uses two tensors on the device, and changes one
		from, to := i%len(tensors), (5*i+3)%len(tensors)
		in, err := tensors[from].Borrow()
		r.ok(err)
		out, err := tensors[to].Borrow()
		r.ok(err)
		if in.Device() != berth.CUDA(0) || out.Device() != berth.CUDA(0) {
			t.Fatalf("borrowed on %v and %v", in.Device(), out.Device())
		}
		_, _ = random.Read(want[to][:1000])
		head, err := tensors[to].Rows(0, 1000)
		r.ok(err)
		_, err = head.ReadFrom(bytes.NewReader(want[to][:1000]))
		r.ok(errors.Join(err, head.Free(), in.Release(), out.Release()))
	}
	if stats := h.Stats(); stats.Live+stats.Spilled != 2*device || stats.PeakReserved > device || stats.OOMs != 0 {
		t.Errorf("got %+v", stats)
	}
	for i, x := range tensors {
		if got, err := berth.Values[uint8](x); !bytes.Equal(got, want[i]) {
			t.Errorf("tensor %d has the wrong bytes (%v)", i, err)
		}
	}
}

func TestLeastRecentlyUsedIsSpilled(t *testing.T) {
	r := newRig(t, 32*berth.MiB)
	r.configure(func(c *berth.Config) { c.Spill = true })
	s := r.scope(berth.CUDA(0))
	var tensors []*berth.Tensor
	for _, mib := range []int{8, 10, 12} {
		x, err := s.Empty(berth.Uint8, mib<<20)
		r.ok(err)
		tensors = append(tensors, x)
	}
	b, err := tensors[0].Borrow()
	r.ok(err)
	r.ok(b.Release())
	_, err = s.Empty(berth.Uint8, 6<<20)
	r.ok(err)
	if got := r.handle(berth.CUDA(0)).Stats().Spilled; got != 10*berth.MiB {
		t.Errorf("spilled %v, want the tensor of 10 MiB alone", got)
	}
}
