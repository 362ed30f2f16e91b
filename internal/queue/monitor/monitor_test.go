package monitor

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

const awkward = "a\"b\\c\n\x1b[2J\xff学習"

// busyMachine has one of everything that the screen can show.
func busyMachine() Snapshot {
	gib := func(n int64) *int64 { return new(n * size.GiB) }
	now := time.Unix(1_800_000_000, 0)
	since := new(now.Add(-252 * time.Second))
	return Snapshot{
		Time: now,
		Host: Host{Total: gib(64), Used: gib(12), Load: new(3.25), Cores: 16},
		Devices: []Device{
			{
				Device: "cuda:0", UUID: "GPU-a", Name: "Card", Simulated: true, SMIIndex: new(1), Total: gib(24), Used: gib(19), Claimed: gib(8), Outside: gib(13),
				ReservedFor: new("w7pq4hcd"), Available: gib(3), promised: 2 * size.GiB, Load: new(90.0), Celsius: new(71.0), Watts: new(280.0), WattsLimit: new(350.0),
			},
			{Device: "cuda:1", UUID: "GPU-b", Name: "Card", Claimed: gib(0), Drained: true, Error: new("fell off the bus")},
		},
		Jobs: []Job{
			{ID: new("k3m9x2ab"), User: new("user1"), Name: new("train"), State: ledger.Running, PID: new(41), Devices: []string{"cuda:0"}, Claim: gib(8), Used: gib(6), Since: since, IdleSeconds: new(185.0), Limit: new(3600.0)},
			{ID: new("p2hh7xcd"), User: new("user1"), Name: new(awkward), State: ledger.Running, Devices: []string{"GPU-01234567-89ab"}, Stray: []string{"cuda:0", "cuda:1"}, Whole: true, Stopped: true},
			{State: ledger.Outside, Devices: []string{"cuda:0"}, Used: gib(6)},
			{State: ledger.Outside, Devices: []string{"cuda:0"}, Used: gib(7)},
			{ID: new("w7pq4hcd"), User: new("user3"), Name: new("sweep"), State: ledger.Waiting, Claim: gib(10), Count: new(2), Place: new(1), Reason: new("need more"), Since: since, More: 9999, ExpectedStart: new(now.Add(41 * time.Minute))},
		},
	}
}

func TestLayouts(t *testing.T) {
	datadriven.RunTest(t, "testdata/layouts", func(t *testing.T, d *datadriven.TestData) string {
		var sc Screen
		sc.Add(busyMachine())
		switch d.Cmd {
		case "metrics":
			return busyMachine().Metrics()
		case "print":
			return sc.Print()
		}
		d.ScanArgs(t, "size", &sc.Width, &sc.Height)
		d.MaybeScanArgs(t, "scroll", &sc.Scroll)
		return sc.View() + "\n"
	})
}

func TestViewFitsEveryTerminal(t *testing.T) {
	style := regexp.MustCompile("\x1b\\[[0-9]+m")
	sc := Screen{Color: true}
	for sc.Width = 1; sc.Width < 200; sc.Width += 3 {
		sc.Add(busyMachine())
		for _, sc.Height = range []int{1, 5, 9, 16, 50} {
			sc.Scroll = sc.Width%20 - 5
			lines := strings.Split(style.ReplaceAllString(sc.View(), ""), "\n")
			if len(lines) > sc.Height || widest(lines) > sc.Width || text.Safe(strings.Join(lines, "")) != strings.Join(lines, "") {
				t.Fatalf("at %dx%d the view is\n%s", sc.Width, sc.Height, strings.Join(lines, "\n"))
			}
		}
	}
}

func TestPrometheusReadsTheMetrics(t *testing.T) {
	problems, err := promlint.New(strings.NewReader(busyMachine().Metrics())).Lint()
	if err != nil || len(problems) > 0 {
		t.Errorf("%v, %v", err, problems)
	}
}

func TestLabelsStayText(t *testing.T) {
	if got, want := labels("name", "a\u009b\u202e\r層"), "name=\"a\ufffd\ufffd\ufffd層\""; got != want {
		t.Errorf("got %q; want %q", got, want)
	}
}

func TestListenAddress(t *testing.T) {
	for typed, want := range map[string]string{
		"9400": "127.0.0.1:9400", " :9400": "127.0.0.1:9400", "0.0.0.0:9400": "0.0.0.0:9400", "[::1]:9400": "[::1]:9400",
		"": "", "localhost": "", "70000": "", "http://localhost:9400": "",
	} {
		if got, err := listenAddress(typed); got != want || (err == nil) != (want != "") {
			t.Errorf("%q gave %q, %v; want %q", typed, got, err, want)
		}
	}
}

func TestServe(t *testing.T) {
	dir := t.TempDir()
	m, _ := New(platform.Of(), ledger.New(dir, nil), 0)
	ctx, stop := context.WithCancel(t.Context())
	urls, done := make(chan string, 1), make(chan error, 1)
	go func() { done <- m.Serve(ctx, "0", func(url string) { urls <- url }); close(urls) }()
	url := <-urls
	if !strings.HasPrefix(url, "http://127.0.0.1:") {
		t.Fatalf("serving %q; want loopback", url)
	}
	want := func(status int, part string) {
		t.Helper()
		response, err := http.Get(url)
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		if page, _ := io.ReadAll(response.Body); response.StatusCode != status || !strings.Contains(string(page), part) {
			t.Errorf("got %s: %s; want %d with %q", response.Status, page, status, part)
		}
	}
	want(http.StatusOK, `berth_device_total_bytes{device="cpu"`)
	if err := os.Chmod(dir, 0o777); err != nil {
		t.Fatal(err)
	}
	want(http.StatusInternalServerError, "not sticky")
	if stop(); <-done != nil {
		t.Error("stopping the server was an error")
	}
}

func TestSweepsAreFolded(t *testing.T) {
	var jobs []Job
	add := func(n, uid int, command uint16, j Job) {
		j.uid, j.command, j.State = uid, command, cmp.Or(j.State, ledger.Waiting)
		jobs = append(jobs, slices.Repeat([]Job{j}, n)...)
	}
	add(3, 1, 7, Job{State: ledger.Running})
	add(500, 1, 7, Job{})
	add(2, 2, 7, Job{})
	add(2, 2, 8, Job{More: 4999, dispatched: true})
	for command := range uint16(30) {
		add(1, 3, command+1, Job{dispatched: true})
	}
	var got []int
	for _, row := range fold(jobs) {
		got = append(got, row.More+1)
	}
	if want := []int{1, 1, 1, 500, 1, 1, 10000, 1, 1, 1, 1, 26}; !slices.Equal(got, want) {
		t.Errorf("the rows stand for %v jobs; want %v", got, want)
	}
}

func TestIdleTimeLastsFromOneRunToTheNext(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	t.Setenv("HOME", t.TempDir())
	load := 0.0
	devices := []ledger.Device{{UUID: "GPU-a", Load: func() float64 { return load }}}
	jobs := []ledger.Job{{State: ledger.Outside, PID: os.Getpid(), Uses: []ledger.Use{{UUID: "GPU-a"}}}}
	first := time.Unix(1_800_000_000, 0)
	look := func(after time.Duration) time.Time { return new(idleWatch).update(jobs, devices, first.Add(after))[0] }
	if look(0); !look(24 * time.Hour).Equal(first) {
		t.Error("a process that did nothing for a day is not idle since then")
	}
	if load = 80; !look(25 * time.Hour).IsZero() {
		t.Error("a process on a loaded card is idle")
	}
	if load = 0; !look(26 * time.Hour).Equal(first.Add(26 * time.Hour)) {
		t.Error("its idle time does not count from its last work")
	}
	worked := sighting{Seen: first.Add(time.Hour), CPU: 10 * time.Minute}
	if worked.continues(sighting{Seen: first}) {
		t.Error("a process that computed between two looks has stayed idle")
	}
}
