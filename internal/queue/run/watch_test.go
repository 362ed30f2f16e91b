package run

import (
	"strings"
	"testing"

	"github.com/berth/berth/internal/text/size"
)

func TestSummary(t *testing.T) {
	const gib, mib = size.GiB, size.MiB
	for _, c := range []struct {
		claim, extra int64
		samples      [][]int64
		want         string
		warnings     int
	}{
		{20 * gib, 0, [][]int64{{gib}, {12700 * mib}, {0}}, "sampled peak 12.4 GiB of 20.0 GiB; next time try --mem 14GiB", 0},
		{20 * gib, gib, [][]int64{{12700 * mib}}, "sampled peak 12.4 GiB of 20.0 GiB; next time try --mem 15GiB", 0},
		{gib, 0, [][]int64{{2 * gib, 0}, {gib, 3 * gib}, {2 * gib, -1}}, "sampled peak 3.0 GiB of 1.0 GiB on cuda:1; next time try --mem 3584MiB", 2},
		{0, 0, [][]int64{{100 * mib}}, "sampled peak 100.0 MiB; next time try --mem 112MiB", 0},
		{0, 0, [][]int64{{1}}, "sampled peak 1 B; next time try --mem 1MiB", 0},
		{0, 0, [][]int64{{23 * gib}}, "sampled peak 23.0 GiB, which is nearly all of the device", 0},
		{gib, 0, nil, "too short to sample its memory", 0},
		{gib, 0, [][]int64{{0}}, "no memory in use when sampled", 0},
		{gib, 0, [][]int64{{-1}}, "no memory was seen to be its own", 0},
	} {
		var warnings []string
		w := &watch{names: []string{"cuda:0"}, claim: c.claim, warn: func(s string) { warnings = append(warnings, s) }}
		if len(c.samples) > 0 && len(c.samples[0]) == 2 {
			w.names = append(w.names, "cuda:1")
		}
		for _, sample := range c.samples {
			w.add(sample)
		}
		if got := w.summary(24*gib, c.extra); got != c.want || len(warnings) != c.warnings {
			t.Errorf("%v: %q with warnings [%s]; want %q with %d", c.samples, got, strings.Join(warnings, "; "), c.want, c.warnings)
		}
	}
}
