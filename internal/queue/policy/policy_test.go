package policy

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"
)

const card = 80

func newState(gpus int) *State {
	s := &State{Users: map[int]User{}}
	for range gpus {
		s.Devices = append(s.Devices, Device{Total: card, Room: card, Potential: card})
	}
	return s
}

// hold adds a running job with a claim on one device.
func (s *State) hold(h Holder, device int, bytes int64) {
	h.Claims = []Claim{{Device: device, Bytes: bytes}}
	s.Holders = append(s.Holders, h)
	s.Devices[device].Room -= bytes
}

// wait adds a waiter for any device. Unless it says otherwise, it needs one and is a class of its own.
func (s *State) wait(w Waiter) {
	for i := range s.Devices {
		w.Among = append(w.Among, i)
	}
	w.Count = max(w.Count, 1)
	if w.Class == 0 {
		w.Class = uint64(1000 + len(s.Waiters))
	}
	s.Waiters = append(s.Waiters, w)
}

// took is the length of a command that has often run for d.
func took(d time.Duration) Length { return Length{Estimate: Estimate{Mean: d, Runs: History}} }

func wantVerdicts(t *testing.T, s *State, want ...Verdict) Plan {
	t.Helper()
	plan := Decide(s)
	var got []Verdict
	for _, d := range plan.Decisions {
		got = append(got, d.Verdict)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("the verdicts are %v; want %v", got, want)
	}
	return plan
}

func TestALighterUserGoesFirst(t *testing.T) {
	s := newState(1)
	s.Users[1] = User{RecentUse: 10 * time.Second}
	s.Users[2] = User{RecentUse: 5 * time.Second}
	s.wait(Waiter{User: 1, Bytes: card, Waited: time.Minute})
	s.wait(Waiter{User: 2, Bytes: card})
	wantVerdicts(t, s, NoRoom, Start)
}

func TestANewcomerPassesASweepOfTinyJobs(t *testing.T) {
	s := newState(1)
	s.Users[1] = User{RecentUse: time.Minute}
	s.wait(Waiter{User: 1, Bytes: 1, Waited: time.Hour, Length: took(time.Second), More: 499})
	s.wait(Waiter{User: 2, Bytes: card})
	wantVerdicts(t, s, NoRoom, Start)
}

func TestShortJobsGoFirstButAClassKeepsItsOrder(t *testing.T) {
	s := newState(1)
	s.wait(Waiter{Bytes: card, Waited: 3 * time.Minute, Length: took(5 * time.Hour), Class: 1})
	s.wait(Waiter{Bytes: card, Waited: 2 * time.Minute, Length: took(time.Second), Class: 1})
	s.wait(Waiter{Bytes: card, Waited: time.Minute, Length: took(time.Hour)})
	wantVerdicts(t, s, NoRoom, InTurn, Start)
}

func TestTheAdministratorsDefaultTimeHidesNoShortJob(t *testing.T) {
	s := newState(1)
	for _, run := range []time.Duration{3 * time.Hour, time.Minute} {
		s.wait(Waiter{Bytes: card, Waited: run, Length: Length{Limit: 48 * time.Hour, Imposed: true, Estimate: took(run).Estimate}})
	}
	wantVerdicts(t, s, NoRoom, Start)
}

func TestPriorityPassesNobodyElse(t *testing.T) {
	s := newState(1)
	s.Users[1] = User{RecentUse: time.Hour}
	s.wait(Waiter{User: 1, Bytes: card, Waited: time.Minute})
	s.wait(Waiter{User: 1, Bytes: card, Priority: 1000})
	s.wait(Waiter{User: 2, Bytes: card})
	if order := wantVerdicts(t, s, NoRoom, NoRoom, Start).Order; !slices.Equal(order, []int{2, 1, 0}) {
		t.Errorf("the order is %v", order)
	}
}

func TestJobsThatStartTogetherSpreadUnlessTheyPack(t *testing.T) {
	for order, want := range map[Order][]int{Spread: {0, 1, 2, 0}, Pack: {0, 0, 0, 0}} {
		s := newState(3)
		for range want {
			s.wait(Waiter{Bytes: 10, Order: order})
		}
		var got []int
		for _, d := range Decide(s).Decisions {
			got = append(got, d.Devices...)
		}
		if !slices.Equal(got, want) {
			t.Errorf("with the order %q they start on %v; want %v", order, got, want)
		}
	}
}

func TestLending(t *testing.T) {
	anHourLeft := Length{Limit: 50 * time.Hour, Estimate: took(50 * time.Hour).Estimate}
	for _, c := range []struct {
		name     string
		waited   time.Duration // by the wide job
		borrower Waiter
		want     Verdict
	}{
		{"at first, to a job of unknown length", time.Minute, Waiter{}, Start},
		{"but not to one known to be far longer", time.Minute, Waiter{Length: took(40 * time.Hour)}, Behind},
		{"later, not to one of unknown length", 48 * time.Hour, Waiter{}, Behind},
		{"to one whose limit ends in time", 160 * time.Hour, Waiter{Length: Length{Limit: 50 * time.Minute}}, Start},
		{"to one whose earlier runs were short", 48 * time.Hour, Waiter{Length: took(5 * time.Minute)}, Start},
		{"to a preemptible one", 160 * time.Hour, Waiter{Preemptible: true}, Start},
		{"to nobody once it is overdue", DefaultMaxWait, Waiter{Length: Length{Limit: time.Second}}, Behind},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newState(8)
			s.hold(Holder{Ran: 49 * time.Hour, Length: anHourLeft}, 0, card)
			s.wait(Waiter{Count: 8, Bytes: card, Waited: c.waited})
			c.borrower.Bytes = 1
			s.wait(c.borrower)
			wantVerdicts(t, s, NoRoom, c.want)
		})
	}
}

func TestAReservationStaysOnAHalfDrainedDevice(t *testing.T) {
	s := newState(2)
	s.hold(Holder{Length: took(time.Hour)}, 0, 40)
	s.hold(Holder{Length: took(55 * time.Minute)}, 1, 40)
	s.hold(Holder{Length: took(55 * time.Minute)}, 1, 40)
	s.wait(Waiter{Bytes: 60})
	if reserved := wantVerdicts(t, s, NoRoom).Decisions[0].Devices; !slices.Equal(reserved, []int{0}) {
		t.Errorf("it reserves %v", reserved)
	}
	s.Holders = s.Holders[:2]
	s.Devices[1].Room += 40
	s.Waiters[0].Reserved = []int{0}
	if reserved := wantVerdicts(t, s, NoRoom).Decisions[0].Devices; !slices.Equal(reserved, []int{0}) {
		t.Errorf("for five minutes' gain it moves to %v", reserved)
	}
}

func TestTheLatestPreemptibleJobYields(t *testing.T) {
	s := newState(1)
	s.hold(Holder{Ran: time.Hour, Preemptible: true}, 0, 40)
	s.hold(Holder{Ran: time.Minute, Preemptible: true}, 0, 40)
	s.wait(Waiter{Bytes: 30})
	if victims := wantVerdicts(t, s, Evict).Decisions[0].Evict; !slices.Equal(victims, []int{1}) {
		t.Errorf("the holders %v must yield", victims)
	}
}

func TestLearnPrefersLikeRunsThatSucceeded(t *testing.T) {
	failed := Run{Took: time.Second, SameArgs: true, Failed: true}
	other := Run{Took: time.Minute}
	same := Run{Took: time.Hour, SameArgs: true}
	for _, c := range []struct {
		runs []Run
		want Estimate
	}{
		{nil, Estimate{}},
		{[]Run{failed}, Estimate{time.Second, 1}},
		{[]Run{failed, other, other}, Estimate{time.Minute, 2}},
		{[]Run{same, failed, other}, Estimate{time.Hour, 1}},
		{append([]Run{{Took: 1000 * time.Hour}}, slices.Repeat([]Run{other}, History)...), Estimate{time.Minute, History}},
	} {
		if got := Learn(c.runs); got != c.want {
			t.Errorf("Learn(%v) = %v; want %v", c.runs, got, c.want)
		}
	}
}

func TestForecast(t *testing.T) {
	s := newState(1)
	s.hold(Holder{Ran: time.Hour, Length: Length{Limit: 3 * time.Hour}}, 0, card)
	s.wait(Waiter{Bytes: card, Class: 1, Length: took(time.Hour)})
	s.wait(Waiter{Bytes: card, Class: 1})
	s.wait(Waiter{Bytes: card, Class: 1})
	s.wait(Waiter{Bytes: card + 1})
	want := []Prediction{{In: 2 * time.Hour}, {In: 3 * time.Hour}, {In: 4 * time.Hour, Guess: true}, {In: -1}}
	if got := Forecast(s, Decide(s)); !slices.Equal(got, want) {
		t.Errorf("the forecast is %v; want %v", got, want)
	}
}

func randomState(random *rand.Rand) *State {
	hours := func(n int64) time.Duration { return time.Duration(random.Int64N(n * int64(time.Hour))) }
	length := func() Length {
		return []Length{{}, {Limit: 1 + hours(10)}, took(hours(10))}[random.IntN(3)]
	}
	s := newState(1 + random.IntN(4))
	for range random.IntN(8) {
		device := random.IntN(len(s.Devices))
		h := Holder{User: random.IntN(3), Ran: hours(20), Length: length(), Preemptible: random.IntN(5) == 0}
		s.hold(h, device, random.Int64N(s.Devices[device].Room+1))
	}
	for range random.IntN(8) {
		s.wait(Waiter{
			User: random.IntN(3), Waited: hours(200), Length: length(), Priority: random.IntN(2),
			Count: 1 + random.IntN(len(s.Devices)), Bytes: 1 + random.Int64N(card),
		})
	}
	for user := range 3 {
		s.Users[user] = User{RecentUse: hours(10)}
	}
	return s
}

func TestAnyPlanIsSound(t *testing.T) {
	for seed := range uint64(3000) {
		s := randomState(rand.New(rand.NewPCG(seed, 0)))
		plan := Decide(s)
		if same := randomState(rand.New(rand.NewPCG(seed, 0))); !reflect.DeepEqual(s, same) || !reflect.DeepEqual(plan, Decide(same)) {
			t.Fatalf("seed %d: Decide is not pure", seed)
		}
		var room []int64
		for _, d := range s.Devices {
			room = append(room, d.Room)
		}
		oldest, starts := 0, 0
		for i, d := range plan.Decisions {
			if s.Waiters[i].Waited > s.Waiters[oldest].Waited {
				oldest = i
			}
			if !d.Starts() {
				continue
			}
			starts++
			if distinct := slices.Compact(slices.Sorted(slices.Values(d.Devices))); len(distinct) != s.Waiters[i].Count {
				t.Fatalf("seed %d: waiter %d starts on %v", seed, i, d.Devices)
			}
			for _, device := range d.Devices {
				room[device] -= s.Waiters[i].Bytes
			}
			for _, victim := range d.Evict {
				if !s.Holders[victim].Preemptible {
					t.Fatalf("seed %d: holder %d must yield, and is not preemptible", seed, victim)
				}
				room[s.Holders[victim].Claims[0].Device] += s.Holders[victim].Claims[0].Bytes
			}
		}
		switch {
		case slices.Min(room) < 0:
			t.Fatalf("seed %d: the plan over-commits: %v", seed, room)
		case len(s.Waiters) == 0:
		case len(s.Holders) == 0 && starts == 0:
			t.Fatalf("seed %d: nothing starts on an empty machine", seed)
		case s.Waiters[oldest].Waited >= DefaultMaxWait && !plan.Decisions[oldest].Starts() && starts > 0:
			t.Fatalf("seed %d: an overdue job is passed", seed)
		}
	}
}
