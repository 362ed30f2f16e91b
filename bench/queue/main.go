// Queue measures berth's queue beside its last release, task-spooler and pueue; start it through ./run.
//
// Each serves one slot: berth a simulated GPU that each job takes whole, and the others their
// default of one job at a time.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/berth/berth/internal/text"
)

type bench struct {
	sizes
	berths    []program // today's first
	sim, work string
}

type program struct{ name, path string }

type sizes struct {
	runs, handovers int
	rounds          int // of attached jobs
	attached        int // waiting at once
	sweep           int // detached jobs of today's berth
	oneByOne        int // detached jobs of the others, which take one command for each
	drained         int
	records         int
	idle            time.Duration
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("queue: ")
	berth := flag.String("berth", "", "the command")
	released := flag.String("released", "", "the last release's command, if there is one")
	sim := flag.String("cudasim", "", "the folder of the simulated driver")
	work := flag.String("work", "", "a scratch folder")
	small := flag.Bool("small", false, "only check that it works")
	only := flag.String("only", "", "run one part: attached, detached or listing")
	flag.Parse()
	b := &bench{berths: []program{{"berth", *berth}}, sim: *sim, work: *work}
	if *released != "" {
		b.berths = append(b.berths, program{"release", *released})
	}
	b.sizes = sizes{
		runs: 200, handovers: 60, rounds: 3, attached: 250, sweep: 10_000, oneByOne: 200, drained: 2000, records: 100_000,
		idle: 5 * time.Second,
	}
	if *small {
		b.sizes = sizes{
			runs: 3, handovers: 2, rounds: 1, attached: 4, sweep: 50, oneByOne: 2, drained: 8, records: 50, idle: 50 * time.Millisecond,
		}
	}
	for _, part := range []struct {
		name    string
		compare func() error
	}{{"attached", b.compareAttached}, {"detached", b.compareDetached}, {"listing", b.timeListing}} {
		if *only != "" && *only != part.name {
			continue
		}
		if err := part.compare(); err != nil {
			log.Fatal(err)
		}
	}
}

// environ returns an environment in which a queue has a new folder, and a GPU, to itself.
func (b *bench) environ(name string) []string {
	home := filepath.Join(b.work, name)
	if err := os.MkdirAll(filepath.Join(home, "gpus"), 0o700); err != nil {
		log.Fatal(err)
	}
	return []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + home, "TMPDIR=" + home, "XDG_RUNTIME_DIR=" + home, "TS_SOCKET=" + home + "/tsp",
		"BERTH_LEDGER_DIR=" + home + "/ledger", "LD_LIBRARY_PATH=" + b.sim, "CUDASIM_DEVICES=24GiB", "CUDASIM_STATE=" + home + "/gpus",
	}
}

// A report is a table that is filled in a column at a time.
type report struct {
	columns []string
	table   text.Table
}

func newReport(title string) *report { return &report{table: text.Table{Header: []string{title}}} }

func (r *report) add(measure, format string, figures ...any) {
	i := slices.IndexFunc(r.table.Rows, func(row []string) bool { return row[0] == measure })
	if i < 0 {
		i = len(r.table.Rows)
		r.table.Add(measure)
	}
	r.table.Rows[i] = append(r.table.Rows[i], fmt.Sprintf(format, figures...))
}

func (r *report) print() {
	for i, name := range r.columns {
		r.table.Header = append(r.table.Header, name)
		r.table.Right = append(r.table.Right, i+1)
	}
	fmt.Println(r.table.String())
}
