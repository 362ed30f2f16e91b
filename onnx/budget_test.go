//go:build !berth_static

package onnx

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth"
	"github.com/berth/berth/internal/testenv"
)

// onSleep has fn called in place of each wait for memory outside runs, of which a
// run may make the given number.
func (r *rig) onSleep(times int, fn func()) {
	config := r.manager.Config()
	config.Retries, config.RetryWait = times, poll
	config.Sleep = func(ctx context.Context, _ time.Duration) error {
		fn()
		return ctx.Err()
	}
	r.ok(r.manager.SetConfig(config))
}

// Two models share the limit. Unchecked, these runs would take about 300 MiB.
func TestBurstStaysWithinTheLimit(t *testing.T) {
	const limit = 32 * berth.MiB
	r := newRig(t)
	r.ok(r.cpu.SetLimit(limit))
	both := []*Model{r.load("outer"), r.load("outer_unique")}
	each := 6
	if testenv.Long() {
		each = 100
	}
	var wg sync.WaitGroup
	for client := range uint64(64) {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(2, client))
			for range each {
				n := 1 + random.IntN(40)*60 // up to 21 MiB
				if got, err := r.runOnes(t.Context(), both[random.IntN(2)], n); err != nil || got != float32(n) {
					t.Errorf("%d: %v, %v", n, got, err)
				}
			}
		})
	}
	wg.Wait()
	if s := r.cpu.Stats(); s.PeakReserved > limit || s.Overdrafts > 0 {
		t.Errorf("%+v", s)
	}
}

// The endless run is the first of its shape, and so is each of the others.
func TestFarLimitStallsNobody(t *testing.T) {
	r := newRig(t)
	r.ok(r.cpu.SetLimit(16 * berth.GiB))
	loop, outer := r.load("loop"), r.load("outer")
	stop := startEndless(r, loop)
	for n := 100; n <= 1000; n += 100 {
		testenv.Must(r.runOnes(t.Context(), outer, n))
	}
	r.wantError(stop(), context.Canceled, "")
}

// start runs outer in the background.
func (r *rig) start(ctx context.Context, outer *Model, n int) <-chan error {
	done := make(chan error, 1)
	go func() {
		got, err := r.runOnes(ctx, outer, n)
		if err == nil && got != float32(n) {
			err = fmt.Errorf("got %v, want %d", got, n)
		}
		done <- err
	}()
	return done
}

func TestNearTheLimitOneUnmeasuredRunGoesAtATime(t *testing.T) {
	r := newRig(t)
	r.ok(r.cpu.SetLimit(48 * berth.MiB))
	loop, outer := r.load("loop"), r.load("outer")
	g := outer.session.gate
	testenv.Must(r.runOnes(t.Context(), outer, 1000))

	stop := startEndless(r, loop)
	for _, n := range []int{1000, 900} { // the same shape, and a smaller one
		testenv.Must(r.runOnes(t.Context(), outer, n))
	}
	isWaiting := func() bool { return len(g.head) == 1 }
	ctx, cancel := context.WithCancel(t.Context())
	done := r.start(ctx, outer, 1100)
	testenv.Eventually(t, "the run to reach the gate", isWaiting)
	cancel()
	r.wantError(<-done, context.Canceled, "")

	done = r.start(t.Context(), outer, 1100)
	testenv.Eventually(t, "the run to reach the gate", isWaiting)
	if n := g.state().running; n != 1 {
		t.Errorf("%d runs at once", n)
	}
	r.wantError(stop(), context.Canceled, "")
	r.ok(<-done)
}

func TestRunThatOutgrowsItsRoomWaitsForOthers(t *testing.T) {
	const limit = 48 * berth.MiB
	r := newRig(t)
	r.ok(r.cpu.SetLimit(limit))
	loop, outer := r.load("loop"), r.load("outer")
	r.run(loop, tensors{"trips": scalar[int64](r, 5), "x": vector[float32](r, 0)})
	stop := startEndless(r, loop)
	isBlocked := func() bool { return outer.session.gate.state().blocked == 1 }

	ctx, cancel := context.WithCancel(t.Context())
	done := r.start(ctx, outer, 3200) // 39 MiB, which leaves too little slack
	testenv.Eventually(t, "the run to be blocked", isBlocked)
	cancel()
	r.wantError(<-done, context.Canceled, "")

	done = r.start(t.Context(), outer, 3200)
	testenv.Eventually(t, "the run to be blocked", isBlocked)
	r.wantError(stop(), context.Canceled, "")
	r.ok(<-done)
	if s := r.cpu.Stats(); s.PeakReserved > limit || s.Overdrafts > 0 {
		t.Errorf("%+v", s)
	}
}

// Each run holds two blocks of 20 MiB or more at its peak, and its plan says that it needs next to nothing.
func TestRunsThatBlockEachOtherTakeTurns(t *testing.T) {
	const limit = 64 * berth.MiB
	r := newRig(t)
	r.ok(r.cpu.SetLimit(limit))
	for range 3 {
		model := r.load("ones_twice")
		r.run(model, tensors{"count": vector[int64](r, 1)})
		var wg sync.WaitGroup
		for range 8 {
			inputs := tensors{"count": vector[int64](r, 5<<20)}
			wg.Go(func() {
				out, err := model.Run(t.Context(), r.scope, inputs)
				if err != nil {
					t.Error(err)
					return
				}
				expect[float32](t, out["total"], nil, 10<<20)
			})
		}
		wg.Wait()
	}
	if s := r.cpu.Stats(); s.PeakReserved > limit || s.Overdrafts > 0 {
		t.Errorf("%+v", s)
	}
}

// Requests reserve only their operands, and would fill the limit with those.
func TestReservationsLeaveRoomForRuns(t *testing.T) {
	const limit = 32 * berth.MiB
	r := newRig(t)
	r.ok(r.cpu.SetLimit(limit))
	outer := r.load("outer")
	testenv.Must(r.runOnes(t.Context(), outer, 2000))
	var wg sync.WaitGroup
	for range 32 {
		wg.Go(func() {
			s := testenv.Must(r.cpu.Reserve(t.Context(), 2*berth.MiB))
			defer s.Close()
			x := testenv.Must(berth.Zeros(s, berth.Float32, 2000))
			if _, err := outer.Run(t.Context(), s, tensors{"x": x}); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if s := r.cpu.Stats(); s.PeakReserved > limit || s.Overdrafts > 0 {
		t.Errorf("%+v", s)
	}
}

func TestRoomIsKeptAfterAShapesFirstRun(t *testing.T) {
	r := newRig(t)
	r.ok(r.cpu.SetLimit(32 * berth.MiB))
	testenv.Must(r.runOnes(t.Context(), r.load("outer"), 2000))
	if kept := r.cpu.Stats().KeptFree; kept < 2000*2000*4 {
		t.Errorf("%v is kept free", kept)
	}
}

// The reservations were made before any run said how much room to leave, and fill the limit.
func TestRunBorrowsTheReservationsOfThoseBehindIt(t *testing.T) {
	const limit = 32 * berth.MiB
	r := newRig(t)
	r.ok(r.cpu.SetLimit(limit))
	outer := r.load("outer")
	r.onSleep(math.MaxInt, runtime.Gosched)
	var scopes []*berth.Scope
	for range 3 {
		s := testenv.Must(r.cpu.Reserve(t.Context(), 10*berth.MiB))
		defer s.Close()
		scopes = append(scopes, s)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var wg sync.WaitGroup
	for _, s := range scopes {
		wg.Go(func() {
			defer s.Close()
			x := testenv.Must(berth.Zeros(s, berth.Float32, 2000)) // for 15 MiB
			if _, err := outer.Run(ctx, s, tensors{"x": x}); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if s := r.cpu.Stats(); s.PeakReserved > limit || s.Overdrafts > 0 {
		t.Errorf("%+v", s)
	}
}

func TestRunDrawsOnItsReservation(t *testing.T) {
	r := newRig(t)
	r.ok(r.cpu.SetLimit(32 * berth.MiB))
	outer := r.load("outer")
	r.onSleep(1, func() { t.Error("it waited for room") })
	s := testenv.Must(r.cpu.Reserve(t.Context(), 31*berth.MiB))
	defer s.Close()
	for range 3 {
		testenv.Must(outer.Run(t.Context(), s, tensors{"x": testenv.Must(berth.Zeros(s, berth.Float32, 2000))}))
	}
}

func TestRunThatCannotFit(t *testing.T) {
	const limit = 16 * berth.MiB
	r := newRig(t)
	r.ok(r.cpu.SetLimit(limit))
	ones, big := r.load("ones"), r.load("big")
	for range 2 {
		// The shapes are the same, so the failure must not be held against the small run.
		_, err := ones.Run(t.Context(), r.scope, tensors{"count": vector[int64](r, 1<<28)})
		if !errors.Is(err, berth.ErrOutOfMemory) || !strings.Contains(err.Error(), "at least 1.0 GiB on cpu") || !strings.Contains(err.Error(), "limit is 16.0 MiB") {
			t.Errorf("1 GiB of scratch gave %v", err)
		}
		expect[float32](t, r.run(ones, tensors{"count": vector[int64](r, 1000)})["total"], nil, 1000)
	}
	if _, err := big.Run(t.Context(), r.scope, tensors{"x": testenv.Must(berth.Zeros(r.scope, berth.Float32, 2048, 1))}); !errors.Is(err, berth.ErrOutOfMemory) {
		t.Errorf("an output of 32 MiB gave %v", err)
	}
	if s := r.cpu.Stats(); s.PeakReserved > limit {
		t.Errorf("%+v", s)
	}
}

func TestRunLargerThanTheDeviceFailsAtOnce(t *testing.T) {
	r := newRig(t)
	r.onSleep(3, func() { t.Error("it waited for room") })
	column := testenv.Must(r.scope.Empty(berth.Float32, 1))
	addr := testenv.Must(column.Borrow())
	huge := testenv.Must(r.cpu.UnsafeWrap(addr.Addr(), nil, berth.Float32, 1<<36, 1)) // refused before it is read
	defer func() { r.ok(errors.Join(huge.Free(), addr.Release())) }()
	if _, err := r.load("big").Run(t.Context(), r.scope, tensors{"x": huge}); !errors.Is(err, berth.ErrOutOfMemory) {
		t.Errorf("an output of 1 PiB gave %v", err)
	}
	_, err := r.load("ones").Run(t.Context(), r.scope, tensors{"count": vector[int64](r, 1<<58)})
	if !errors.Is(err, berth.ErrOutOfMemory) || strings.Contains(err.Error(), "limit") {
		t.Errorf("1 EiB of scratch, with no limit set, gave %v", err)
	}
}

// What a run needs can depend on values, so it can outgrow its plan.
func TestOvershootIsCounted(t *testing.T) {
	r := newRig(t)
	r.ok(r.cpu.SetLimit(32 * berth.MiB))
	ones := r.load("ones")
	r.onSleep(3, func() {})
	r.run(ones, tensors{"count": vector[int64](r, 1)})
	testenv.Must(r.scope.Empty(berth.Uint8, 24<<20))
	expect[float32](t, r.run(ones, tensors{"count": vector[int64](r, 1<<22)})["total"], nil, 1<<22)
	if s := r.cpu.Stats(); s.Overdrafts == 0 {
		t.Errorf("%+v", s)
	}
}

func TestWaitingForTensorsOutsideRuns(t *testing.T) {
	r := newRig(t)
	r.ok(r.cpu.SetLimit(32 * berth.MiB))
	outer := r.load("outer")
	testenv.Must(r.runOnes(t.Context(), outer, 2000))
	hog := testenv.Must(r.scope.Empty(berth.Uint8, 24<<20))

	sleeps := 0
	r.onSleep(3, func() { sleeps++ })
	if _, err := r.runOnes(t.Context(), outer, 2000); !errors.Is(err, berth.ErrOutOfMemory) || !strings.Contains(err.Error(), "free tensors") || sleeps != 3 {
		t.Errorf("after %d waits: %v", sleeps, err)
	}
	r.onSleep(math.MaxInt, func() { r.ok(hog.Free()) })
	testenv.Must(r.runOnes(t.Context(), outer, 2000))
	if s := r.cpu.Stats(); s.Overdrafts > 0 {
		t.Errorf("%+v", s)
	}
}

func TestPlannedRunTakesTwoBlocks(t *testing.T) {
	r := newRig(t)
	const want = 2 // the workspace and the output
	for _, name := range []string{"outer", "outer_unique"} {
		model := r.load(name)
		inputs := tensors{"x": testenv.Must(berth.Zeros(r.scope, berth.Float32, 500))}
		r.run(model, inputs)
		before := r.cpu.Stats().Allocs
		r.run(model, inputs)
		if got := r.cpu.Stats().Allocs - before; got != want {
			t.Errorf("%s took %d blocks, want %d", name, got, want)
		}
	}
}

func TestPlansAreBounded(t *testing.T) {
	var ps plans
	var k planKey
	for n := range 2 * maxPlans {
		k.set([]operand{{shape: []int{n}}}, nil)
		ps.learn(&k, plan{peak: int64(n)})
	}
	if p, exact := ps.find(&k, false); len(ps.byKey) != maxPlans || !exact || p.peak != 2*maxPlans-1 {
		t.Errorf("%d plans; the last is %+v", len(ps.byKey), p)
	}
}

// A workspace of the size that replay gives serves the trace, with no two chunks overlapping.
func TestReplayServesItsTrace(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(3, seed))
		var trace []event
		var live []int
		for ordinal := range 60 {
			trace, live = append(trace, event{ordinal, 1 + random.Int64N(9)}), append(live, ordinal)
			for len(live) > 0 && random.IntN(2) == 0 {
				i := random.IntN(len(live))
				trace, live = append(trace, event{ordinal: live[i]}), slices.Delete(live, i, i+1)
			}
		}
		size, script := replay(trace, nil)
		owners := make([]int, size)
		offsets := map[int]int64{}
		var l layout
		for i, e := range trace {
			if e.size == 0 {
				c := l.remove(offsets[e.ordinal])
				clear(owners[c.offset:][:c.size])
				continue
			}
			offset, ok := l.place(e.ordinal, e.size, int64(len(owners)))
			if !ok || offset != script[i].Offset || slices.Max(owners[offset:][:e.size]) != 0 {
				t.Fatalf("seed %d: allocation %d got offset %d, %v", seed, e.ordinal, offset, ok)
			}
			offsets[e.ordinal] = offset
			copy(owners[offset:], slices.Repeat([]int{e.ordinal + 1}, int(e.size)))
		}
	}
}
