package replay

import (
	"bytes"
	"encoding/csv"
	"encoding/xml"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/internal/memory/trace"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/internal/text/size"
)

func parse(t *testing.T, text string) *trace.Trace {
	t.Helper()
	tr, err := trace.Read(strings.NewReader(text), trace.AnyGPU)
	if err != nil {
		t.Fatal(err)
	}
	return tr
}

func readFile(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(testenv.Root(t), filepath.Join(path...)))
	testenv.Need(t, err == nil, "the checkout's "+filepath.Join(path...))
	return string(data)
}

func first(t *testing.T, tr *trace.Trace, o Options) Pass {
	t.Helper()
	r := New(tr, o)
	pass, err := r.First()
	if s := r.pool.Stats(); err != nil || s.Live != 0 || s.Reserved < r.device.used && !o.Fixed {
		t.Fatalf("%+v after a pass, with %d bytes used: %v", s, r.device.used, err)
	}
	return pass
}

// Two gaps of 2 MiB are left, and then 4 MiB is asked for.
const gaps = "a 0 6291456\nf 0\na 1 2097152\na 2 2097152\na 3 2097152\na 9 0\nf 1\nf 3\nf 9\na 4 4194304\n"

func TestRunningOutIsAResult(t *testing.T) {
	pass := first(t, parse(t, gaps), Options{Capacity: 5 * size.MiB})
	if pass.Full == nil || *pass.Full != (Full{Event: 1, Requested: 6 * size.MiB}) {
		t.Errorf("%+v", pass.Full)
	}
}

func TestMinCapacity(t *testing.T) {
	for fixed, want := range map[bool]int64{false: 6 * size.MiB, true: 10 * size.MiB} {
		tr := parse(t, gaps)
		got, pass, err := MinCapacity(tr, fixed)
		if err != nil || got != want || pass != first(t, tr, Options{Capacity: got, Fixed: fixed}) {
			t.Errorf("fixed=%t: %d, %+v, %v", fixed, got, pass, err)
		}
	}
}

func TestLargestSizesTakeFewCalls(t *testing.T) {
	tr := parse(t, "a 1 17592186044416\na 2 17592186044415\nf 1\na 3 5\n")
	if _, pass, err := MinCapacity(tr, false); err != nil || pass.DriverCalls > 50_000 {
		t.Errorf("%+v, %v", pass, err)
	}
}

func TestThreadsShareOnePool(t *testing.T) {
	r := New(parse(t, gaps), Options{Threads: 4})
	if ns, err := r.Time(); err != nil || ns < 0 || r.pool.Stats().Allocs != warmPasses*4*5 {
		t.Errorf("%v ns, %+v, %v", ns, r.pool.Stats(), err)
	}
}

// Bytes and calls repeat exactly, so PyTorch's recorded figures can be a test.
func TestRealTracesAgainstPyTorch(t *testing.T) {
	table := csv.NewReader(strings.NewReader(readFile(t, "bench", "torch-peer", "peer.tsv")))
	table.Comma = '\t'
	rows, err := table.ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	var spareRoomy, spareTight int64
	traces := 0
	for _, row := range rows {
		if row[1] != "expandable" {
			continue
		}
		column := func(i int) int64 { n, _ := strconv.ParseInt(row[i], 10, 64); return n }
		tr := parse(t, readFile(t, "bench", "traces", row[0]+".trace.gz"))
		roomy, tight := first(t, tr, Options{Capacity: 80 * size.GiB}), first(t, tr, Options{Capacity: column(7)})
		if int64(len(tr.Events)) != column(2) || tr.PeakLive != column(3) {
			t.Errorf("%s: %d events, peak %d", row[0], len(tr.Events), tr.PeakLive)
		}
		if roomy.PeakReserved > tr.PeakLive/100*105 || tight.Full != nil {
			t.Errorf("%s: roomy %+v; in PyTorch's least capacity %+v", row[0], roomy, tight.Full)
		}
		spareRoomy += column(5) - roomy.DriverCalls
		spareTight += column(8) - tight.DriverCalls
		traces++
	}
	if traces != 5 || spareRoomy < 0 || spareTight < 0 {
		t.Errorf("over %d traces, %d and %d driver calls fewer than PyTorch", traces, spareRoomy, spareTight)
	}
}

func TestPlotIsSVGThatNamesThePeaks(t *testing.T) {
	const title = `<script>"&` + "\x1b\uffff"
	for _, c := range []struct {
		input    string
		capacity int64
		want     []string
	}{
		{gaps, 0, []string{`<script>"&`, "live, peak 6.0 MiB", "reserved by berth, peak 8.0 MiB"}},
		{gaps, 2 * size.MiB, []string{"until out of memory"}},
		{"a 1 0\n", 0, []string{"live, peak 0 B"}},
		{readFile(t, "internal", "memory", "trace", "testdata", "snapshot.pickle"), 0, []string{"live, peak 84.0 MiB", "reserved by PyTorch, peak 100.0 MiB"}},
	} {
		var b bytes.Buffer
		if err := Plot(&b, title, parse(t, c.input), Options{Capacity: c.capacity}); err != nil {
			t.Fatal(err)
		}
		var svg struct {
			Text []string `xml:"text"`
		}
		if err := xml.Unmarshal(b.Bytes(), &svg); err != nil || bytes.Contains(b.Bytes(), []byte("NaN")) {
			t.Fatalf("%v in\n%s", err, &b)
		}
		for _, want := range c.want {
			if !strings.Contains(strings.Join(svg.Text, "\n"), want) {
				t.Errorf("no %q among %q", want, svg.Text)
			}
		}
	}
}
