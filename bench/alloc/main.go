// Command alloc replays traces through berth's allocator and through PyTorch's,
// with expandable segments, and prints both. Start it with ./run.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

const roomy = 80 * size.GiB

// A result is what both replayers print.
type result struct {
	PeakLive     int64   `json:"peak_live"`
	PeakReserved int64   `json:"peak_reserved"`
	Calls        int64   `json:"driver_calls"`
	Ns           float64 `json:"ns_per_event"`
	OK           bool    `json:"ok"`
	MinCapacity  int64   `json:"min_capacity"`
	CallsAtMin   int64   `json:"driver_calls_at_min"`
}

func (r result) over(n int64) float64 { return 100 * float64(n-r.PeakLive) / float64(r.PeakLive) }

// A comparison is one trace on the roomy device, and berth again in PyTorch's
// least capacity.
type comparison struct {
	name                string
	ours, theirs, tight result
}

func main() {
	log.SetFlags(0)
	command := flag.String("berth", "berth", "the berth command")
	bench := flag.String("bench", "..", "the bench folder")
	small := flag.Bool("small", false, "one trace and one round: only check that it works")
	flag.Parse()
	traces := flag.Args()
	rounds := 5
	if len(traces) == 0 {
		traces, _ = filepath.Glob(filepath.Join(*bench, "traces", "*.trace.gz")) // the pattern is valid
	}
	if len(traces) == 0 {
		log.Fatalf("alloc: no traces in %s", *bench)
	}
	if *small {
		traces, rounds = traces[len(traces)-1:], 1
	}
	ours := []string{*command, "replay", "--json"}
	theirs := []string{filepath.Join(*bench, "torch-peer", "run"), "--expandable"}
	var all []comparison
	for _, trace := range traces {
		c, err := compare(ours, theirs, trace, rounds)
		if err != nil {
			log.Fatalf("alloc: %s: %v", trace, err)
		}
		all = append(all, c)
	}
	fmt.Printf("Each cell is berth / PyTorch. Tight is PyTorch's least capacity; roomy is %s.\n\n%s",
		size.Format(roomy), byTrace(all))
	if !*small { // the summary is of all the traces
		fmt.Printf("\n%s", summary(all))
	}
}

func replay(command []string, trace string, capacity int64, flags ...string) (r result, err error) {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Args = append(append(cmd.Args, flags...), "--capacity", strconv.FormatInt(capacity, 10), trace)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return r, err
	}
	err = json.Unmarshal(out, &r)
	return r, err
}

// compare takes turns between the two, and keeps the best time of each.
func compare(ours, theirs []string, trace string, rounds int) (comparison, error) {
	c := comparison{name: strings.TrimSuffix(strings.TrimSuffix(filepath.Base(trace), ".gz"), ".trace")}
	for round := range rounds {
		for i, best := range []*result{&c.ours, &c.theirs} {
			var flags []string
			if round == 0 {
				flags = []string{"--min-capacity"}
			}
			r, err := replay([][]string{ours, theirs}[i], trace, roomy, flags...)
			switch {
			case err != nil:
				return c, err
			case !r.OK:
				return c, errors.New("it does not fit on the roomy device")
			case round == 0:
				*best = r
			}
			best.Ns = min(best.Ns, r.Ns)
		}
	}
	var err error
	c.tight, err = replay(ours, trace, c.theirs.MinCapacity)
	return c, err
}

func byTrace(all []comparison) text.Table {
	t := text.Table{
		Header: []string{"TRACE", "LIVE PEAK", "NS AN EVENT", "LEAST CAPACITY", "PEAK RESERVED", "CALLS, ROOMY", "CALLS, TIGHT"},
		Right:  []int{1, 2, 3, 4, 5, 6},
	}
	for _, c := range all {
		o, p := c.ours, c.theirs
		tight := strconv.FormatInt(c.tight.Calls, 10)
		if !c.tight.OK {
			tight = "does not fit"
		}
		t.Add(c.name, size.Format(o.PeakLive), fmt.Sprintf("%.1f / %.0f", o.Ns, p.Ns),
			fmt.Sprintf("+%.2f%% / +%.2f%%", o.over(o.MinCapacity), p.over(p.MinCapacity)),
			fmt.Sprintf("+%.1f%% / +%.1f%%", o.over(o.PeakReserved), p.over(p.PeakReserved)),
			fmt.Sprintf("%d / %d", o.Calls, p.Calls), fmt.Sprintf("%s / %d", tight, p.CallsAtMin))
	}
	return t
}

// totals sums up one side over the traces.
type totals struct {
	ns, meanMin, worstReserved float64
	calls, tightCalls          int64
}

func (t *totals) add(r result, tightCalls int64, n int) {
	t.ns *= math.Pow(r.Ns, 1/float64(n))
	t.meanMin += r.over(r.MinCapacity) / float64(n)
	t.worstReserved = max(t.worstReserved, r.over(r.PeakReserved))
	t.calls += r.Calls
	t.tightCalls += tightCalls
}

func summary(all []comparison) text.Table {
	o, p, fits := totals{ns: 1}, totals{ns: 1}, 0
	for _, c := range all {
		o.add(c.ours, c.tight.Calls, len(all))
		p.add(c.theirs, c.theirs.CallsAtMin, len(all))
		if c.tight.OK && c.ours.MinCapacity <= c.theirs.MinCapacity {
			fits++
		}
	}
	t := text.Table{Header: []string{"MEASURE", "BERTH", "PYTORCH"}, Right: []int{1, 2}}
	row := func(name, format string, ours, theirs float64) {
		t.Add(name, fmt.Sprintf(format, ours), fmt.Sprintf(format, theirs))
	}
	row("time an event, geometric mean", "%.1f ns", o.ns, p.ns)
	row("least capacity over the live peak, mean", "%.2f%%", o.meanMin, p.meanMin)
	row("traces that fit in PyTorch's least capacity", "%.0f", float64(fits), float64(len(all)))
	row("peak reserved over the live peak, worst", "%.1f%%", o.worstReserved, p.worstReserved)
	row("driver calls, roomy", "%.0f", float64(o.calls), float64(p.calls))
	row("driver calls, tight", "%.0f", float64(o.tightCalls), float64(p.tightCalls))
	return t
}
