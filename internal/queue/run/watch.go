package run

import (
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/internal/text/size"
)

// Sampling starts fast, for short jobs, and slows down. It never takes more than
// a hundredth of the time, however many pages a job has.
const (
	firstSample = 10 * time.Millisecond
	lastSample  = 500 * time.Millisecond
	sampleShare = 100
	longestGap  = 10 * time.Second
)

// A watch follows a job's memory on each of its devices.
type watch struct {
	names []string
	claim int64 // on each, or 0
	warn  func(string)

	peaks   []int64
	unknown bool // the last sample could not tell the job's memory from that of others
}

// run samples until stop is closed.
func (w *watch) run(sample func() []int64, stop <-chan struct{}) {
	timer := time.NewTimer(firstSample)
	defer timer.Stop()
	for pause := firstSample; ; {
		select {
		case <-stop:
			return
		case <-timer.C:
		}
		start := time.Now()
		w.add(sample())
		pause = min(pause*3/2, lastSample)
		timer.Reset(min(max(pause, sampleShare*time.Since(start)), pause*(longestGap/lastSample)))
	}
}

// add takes a sample, in which a negative figure is unknown.
func (w *watch) add(used []int64) {
	if w.peaks == nil {
		w.peaks = make([]int64, len(used))
	}
	w.unknown = slices.Min(used) < 0
	for i, n := range used {
		if w.claim > 0 && n > w.claim && w.peaks[i] <= w.claim {
			w.warn(fmt.Sprintf("warning: the job uses %s on %s, %s more than its claim of %s; it or another job may run out of memory",
				size.Format(n), w.names[i], size.Format(n-w.claim), size.Format(w.claim)))
		}
		w.peaks[i] = max(w.peaks[i], n)
	}
}

// summary words the peak and the claim to make next time. A claim must stay
// under limit, and hold extra bytes beyond what was seen.
func (w *watch) summary(limit, extra int64) string {
	if w.peaks == nil {
		return "too short to sample its memory"
	}
	peak := slices.Max(w.peaks)
	switch {
	case peak == 0 && w.unknown:
		return "no memory was seen to be its own"
	case peak == 0:
		return "no memory in use when sampled"
	}
	s := "sampled peak " + size.Format(peak)
	if w.claim > 0 {
		s += " of " + size.Format(w.claim)
	}
	if len(w.names) > 1 {
		s += " on " + w.names[slices.Index(w.peaks, peak)]
	}
	if next, flag := suggest(peak + extra); next < limit {
		return s + "; next time try --mem " + flag
	}
	return s + ", which is nearly all of the device"
}

// suggest returns a tenth more than peak, rounded up to a figure that is easy to type.
func suggest(peak int64) (n int64, flag string) {
	n = peak + peak/10
	step := int64(size.GiB)
	for step > size.MiB && step > n/4 {
		step /= 4
	}
	if n = (n + step - 1) / step * step; n%size.GiB == 0 {
		return n, fmt.Sprintf("%dGiB", n/size.GiB)
	}
	return n, fmt.Sprintf("%dMiB", n/size.MiB)
}
