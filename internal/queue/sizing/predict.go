package sizing

// The runs of a sweep differ in a few words of their commands, and only some of those matter to
// memory: the batch size does, and the seed does not. A model is a guess at which do: none, one
// word or two. It predicts a peak from the runs that agree on those words or, if one is a number
// that no run had, from the runs with the nearest numbers. Each model is tried on the latest
// runs, each predicted from the others, and the one that does best is used.

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/berth/berth/internal/text/size"
)

const (
	maxVarying = 8  // words that are tried in models
	trials     = 24 // runs on which each model is tried
	// A model with more words must do this much better, lest chance choose it.
	clearGain = 0.8
)

// A sample is a run's command, split into words, and its peak.
type sample struct {
	words   []string
	numbers []float64 // the value of each word, or NaN
	peak    float64
}

func sampleOf(args []string, peak int64) sample {
	words := strings.FieldsFunc(strings.Join(args, " "), func(r rune) bool { return unicode.IsSpace(r) || r == '=' })
	s := sample{words: words, peak: float64(peak)}
	for _, word := range words {
		s.numbers = append(s.numbers, numberIn(word))
	}
	return s
}

func numberIn(word string) float64 {
	if n, err := strconv.ParseFloat(word, 64); err == nil && math.Abs(n) < 1e18 {
		return math.Round(n*1e12) / 1e12 // so that no slope overflows
	}
	if n, err := size.Parse(word); err == nil {
		return float64(n)
	}
	return math.NaN()
}

// A model is the places of the words that matter.
type model []int

// predict returns the peak that is expected of the command args. There is at least one run.
func predict(args []string, runs []Run) int64 {
	job := sampleOf(args, 0)
	var samples []sample
	for _, run := range runs {
		if s := sampleOf(run.Args, run.Peak); len(s.words) == len(job.words) {
			samples = append(samples, s)
		}
	}
	if len(samples) < 2 {
		return highestPeak(runs)
	}
	var best model
	bestError := best.meanError(samples)
	for _, m := range modelsFor(samples) {
		bar := bestError
		if len(m) > len(best) {
			bar *= clearGain
		}
		if e := m.meanError(samples); e < bar {
			best, bestError = m, e
		}
	}
	return int64(best.predict(job, samples))
}

// modelsFor returns the models of one word and then those of two, among the words that vary.
func modelsFor(samples []sample) []model {
	var varying []int
	for place, first := range samples[0].words {
		varies := slices.ContainsFunc(samples, func(s sample) bool { return s.words[place] != first })
		if varies && len(varying) < maxVarying {
			varying = append(varying, place)
		}
	}
	var singles, pairs []model
	for _, a := range varying {
		singles = append(singles, model{a})
		for _, b := range varying {
			if a != b {
				pairs = append(pairs, model{a, b})
			}
		}
	}
	return append(singles, pairs...)
}

// meanError returns how far off the model is on the latest samples, as a logarithm of the
// ratio. Too little costs a second attempt, and so counts four times as much as too much.
func (m model) meanError(samples []sample) float64 {
	first := max(0, len(samples)-trials)
	others := make([]sample, 0, len(samples))
	var sum float64
	for i := first; i < len(samples); i++ {
		others = append(append(others[:0], samples[:i]...), samples[i+1:]...)
		excess := math.Log(m.predict(samples[i], others) / samples[i].peak)
		sum += max(excess, -4*excess)
	}
	return sum / float64(len(samples)-first)
}

// predict falls back on fewer words where no sample agrees with the job.
func (m model) predict(job sample, samples []sample) float64 {
	var highest float64
	for _, s := range samples {
		if m.agree(s, job) {
			highest = max(highest, s.peak)
		}
	}
	if highest > 0 || len(m) == 0 {
		return highest
	}
	if peak, ok := m.interpolate(job, samples); ok {
		return peak
	}
	return m[:len(m)-1].predict(job, samples)
}

func (m model) agree(a, b sample) bool {
	for _, place := range m {
		if a.words[place] != b.words[place] {
			return false
		}
	}
	return true
}

// A point is a sample's peak against one of its numbers.
type point struct{ x, peak float64 }

// interpolate reads the model's last word as a number, and draws a line through the samples
// that agree on the others. Beyond them, it never goes below the nearest.
func (m model) interpolate(job sample, samples []sample) (peak float64, ok bool) {
	rest := m[:len(m)-1]
	place := m[len(m)-1]
	x := job.numbers[place]
	lowest, above := point{x: math.Inf(1)}, point{x: math.Inf(1)}
	highest, below := point{x: math.Inf(-1)}, point{x: math.Inf(-1)}
	for _, s := range samples {
		p := point{s.numbers[place], s.peak}
		if math.IsNaN(p.x) || !rest.agree(s, job) {
			continue
		}
		if p.x <= lowest.x {
			lowest = p
		}
		if p.x >= highest.x {
			highest = p
		}
		if p.x <= x && p.x >= below.x {
			below = p
		}
		if p.x > x && p.x <= above.x {
			above = p
		}
	}
	switch {
	case math.IsNaN(x) || lowest.x >= highest.x:
		return 0, false
	case x < lowest.x:
		return beyond(lowest, highest, x), true
	case x >= highest.x:
		return beyond(highest, lowest, x), true
	}
	return onLine(below, above, x), true
}

// beyond follows the line from far through near, up to ten times near's peak.
func beyond(near, far point, x float64) float64 {
	return min(max(onLine(near, far, x), near.peak), 10*near.peak)
}

func onLine(a, b point, x float64) float64 { return a.peak + (b.peak-a.peak)*((x-a.x)/(b.x-a.x)) }
