package sizing

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
)

const gib = 1 << 30

func ran(command string, state State, peakGiB float64) Run {
	return Run{Args: strings.Fields(command), Sweep: "s", State: state, Peak: int64(peakGiB * gib)}
}

func TestChoose(t *testing.T) {
	short := ran("a 1", RanShort, 4)
	short.Need = 6 * gib
	elsewhere := ran("a 7", Succeeded, 20)
	elsewhere.Sweep = ""
	for _, c := range []struct {
		name, command, sweep string
		history              []Run
		want                 string
		trims                bool
	}{
		{"never seen", "a 1", "", nil, "0GiB: no run", false},
		{"never seen, in a sweep", "a 1", "s", nil, "0GiB: no run", true},
		{"only crashed", "a 1", "", []Run{ran("a 1", Failed, 0.4)}, "0GiB: no run", false},
		{"too short to measure", "a 1", "", []Run{ran("a 1", Succeeded, 0)}, "0GiB: no run", false},
		{"the same command", "a 1", "", []Run{ran("a 1", Succeeded, 10), ran("a 2", Succeeded, 20), ran("a 1", Succeeded, 9)}, "11GiB: the same command peaked at 10.0 GiB in 2 runs", false},
		{"nearly all", "a 1", "", []Run{ran("a 1", Succeeded, 23)}, "0GiB: the same command peaked", false},
		{"it ran short", "a 1", "", []Run{ran("a 1", Succeeded, 2), short}, "6GiB: the same command ran short", false},
		{"and then succeeded", "a 1", "", []Run{short, ran("a 1", Succeeded, 10)}, "11GiB", false},
		{"short of a whole GPU", "a 1", "", []Run{ran("a 1", RanShort, 4)}, "0GiB: the same command ran short", false},
		{"one settled run", "a 50", "s", []Run{elsewhere, ran("a 1", Settled, 10)}, "11GiB: a peak of 10.0 GiB is expected from 1 run of its sweep", true},
		{"other arguments", "a 1 -v", "", []Run{elsewhere, ran("a 1", Succeeded, 1)}, "22GiB: a peak of 20.0 GiB is expected from 2 runs of this script", true},
	} {
		choice := Choose(strings.Fields(c.command), c.sweep, c.history, 23*gib)
		if got := Flag(choice.Bytes) + ": " + choice.Why; !strings.HasPrefix(got, c.want) || choice.Trim.Allowed != c.trims {
			t.Errorf("%s: got %q, %+v; want %q", c.name, got, choice.Trim, c.want)
		}
	}
}

// Each run of a sweep is sized from those that ended before it, with four running at a time.
func TestSweepsAreLearnt(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for name, run := range map[string]func(i int) (command string, peakGiB float64){
		"sizes in turn": func(i int) (string, float64) {
			return fmt.Sprintf("t --seed %d --n=%d", i/10, 1+i%10), float64(1 + i%10)
		},
		"sizes rising": func(i int) (string, float64) {
			return fmt.Sprintf("t --n %d --seed %d", 1+i/20, i%20), float64(1 + i/20)
		},
		"sizes falling": func(i int) (string, float64) {
			return fmt.Sprintf("t --n %d --seed %d", 10-i/20, i%20), float64(10 - i/20)
		},
		"named models": func(i int) (string, float64) {
			return fmt.Sprintf("t %c out/%d", 'a'+i%4, i), []float64{3, 1, 10, 5}[i%4]
		},
		"two that matter": func(i int) (string, float64) {
			return fmt.Sprintf("t %c %d %d", 'a'+i%2, 1+i%5, i), float64((1 + i%2) * (1 + i%5))
		},
		"any size": func(int) (string, float64) {
			mib := 1024 + rng.IntN(9216)
			return fmt.Sprintf("t %dMiB", mib), float64(mib) / 1024
		},
	} {
		var history []Run
		var claims, peaks int64
		tooLow := 0
		for i := range 200 {
			command, peak := run(i)
			r := ran(command, Succeeded, peak)
			if claim := Choose(r.Args, "s", history[:max(0, i-3)], 80*gib).Bytes; claim > 0 {
				claims += claim
				peaks += r.Peak
				if claim < r.Peak {
					tooLow++
				}
			}
			history = append(history, r)
		}
		if ratio := float64(claims) / float64(peaks); ratio > 1.25 || tooLow > 10 {
			t.Errorf("%s: claims are %.2f of peaks, and %d were too low", name, ratio, tooLow)
		}
	}
}

func TestNeedsThatNoWordExplainsGetTheHighestPeak(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	var history []Run
	tooLow := 0
	for i := range 200 {
		r := ran(fmt.Sprint("t ", i), Succeeded, 1+9*rng.Float64())
		if claim := Choose(r.Args, "s", history, 80*gib).Bytes; claim > 0 && claim < r.Peak {
			tooLow++
		}
		history = append(history, r)
	}
	if tooLow > 10 {
		t.Errorf("%d claims of 200 were too low", tooLow)
	}
}

func TestSettler(t *testing.T) {
	const second = time.Second
	type step struct {
		from time.Duration
		gib  float64
		busy bool
	}
	for _, c := range []struct {
		name  string
		after time.Duration
		steps []step
		want  string
	}{
		{"a context, then work", 0, []step{{second, 0.4, false}, {40 * second, 9, true}}, "[1m20s]"},
		{"weights, then a long wait for data", 0, []step{{20 * second, 2, false}, {200 * second, 9, true}}, "[6m40s]"},
		{"creeping", 0, []step{{2 * second, 9, true}, {3 * second, 9.1, true}}, "[4s]"},
		{"growing later", 0, []step{{2 * second, 4, true}, {100 * second, 9, true}}, "[4s 3m20s]"},
		{"like runs that peak late", 150 * second, []step{{2 * second, 4, true}, {100 * second, 9, true}}, "[2m30s]"},
		{"holding and idle", 0, []step{{0, 4, false}}, "[3s]"},
		{"nothing", 0, nil, "[]"},
	} {
		s := Settler{After: c.after}
		var settled []time.Duration
		for at := time.Duration(0); at < time.Hour; at += second {
			var now step
			for _, next := range c.steps {
				if next.from <= at {
					now = next
				}
			}
			if s.Add(at, int64(now.gib*gib), now.busy) {
				settled = append(settled, at)
			}
		}
		if got := fmt.Sprint(settled); got != c.want {
			t.Errorf("%s: settled at %s; want %s", c.name, got, c.want)
		}
	}
}

func FuzzChoose(f *testing.F) {
	f.Add("t 1 a;t 2 b;t 1e17 a;t -0 NaN;t 5e-324 1G;t 0 a", uint64(1))
	f.Fuzz(func(t *testing.T, commands string, seed uint64) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var history []Run
		for command := range strings.SplitSeq(commands[:min(len(commands), 300)], ";") {
			r := ran(command, Succeeded, 1+9*rng.Float64())
			if claim := Choose(r.Args, "s", history, 200*gib).Bytes; len(history) > 0 && claim < gib {
				t.Fatalf("%q gets %d bytes", command, claim)
			}
			history = append(history, r)
		}
	})
}
