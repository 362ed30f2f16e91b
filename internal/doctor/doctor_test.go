package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/text/size"
)

var testProbes = map[string]func(reporter){
	"noisy": func(r reporter) {
		fmt.Println("{ a driver talks")
		r.find("first", OK, "", "")
	},
	"crash": func(r reporter) {
		r.find("first", OK, "", "")
		r.step("calling the driver")
		fmt.Fprintln(os.Stderr, "assertion failed\nand a long trace")
		os.Exit(70)
	},
	"hang": func(reporter) { time.Sleep(time.Hour) },
}

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "probe" {
		_ = serve(testProbes[os.Args[2]])
		os.Exit(0)
	}
	m.Run()
}

func summary(events []event) string {
	var lines []string
	for _, e := range events {
		if f := e.Finding; f != nil {
			lines = append(lines, strings.TrimSpace(fmt.Sprint(f.Check, " ", f.Status, " ", f.Detail)))
		}
	}
	return strings.Join(lines, "; ")
}

func TestChildren(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for _, c := range []struct {
		ctx            context.Context
		program, probe string
		timeout        time.Duration
		want           string
	}{
		{t.Context(), self, "noisy", time.Hour, "first ok"},
		{t.Context(), self, "crash", time.Hour, "first ok; x fail crashed while calling the driver: assertion failed (exit status 70)"},
		{t.Context(), self, "hang", 20 * time.Millisecond, "x fail no answer for 20ms while starting"},
		{cancelled, self, "hang", time.Hour, "x fail interrupted while starting"},
		{t.Context(), self + ".absent", "noisy", time.Hour, "x fail cannot start a probe: fork/exec " + self + ".absent: no such file or directory"},
	} {
		o := Options{Command: []string{c.program, "probe"}, Timeout: c.timeout}
		if got := summary(o.run(c.ctx, c.probe, "x")); got != c.want {
			t.Errorf("got  %s\nwant %s", got, c.want)
		}
	}
}

func record(probe func(reporter)) (events []event) {
	probe(func(e event) { events = append(events, e) })
	return events
}

func TestFailureNamesTheCheckAndStopsTheMeasuring(t *testing.T) {
	d := virtual.New(0, size.GiB)
	d.FailAfter(3, errors.New("injected"))
	events := record(func(r reporter) { conform(r, d, nil) })
	if got := summary(events); !strings.Contains(got, "round trip fail virtual cuda:0: Alloc: injected; separate blocks ok") ||
		slices.ContainsFunc(events, func(e event) bool { return e.Speed != nil }) {
		t.Errorf("got %s", got)
	}
	if u := d.Usage(); u != (virtual.Usage{}) {
		t.Errorf("left %+v", u)
	}
}

// unmapCounter counts the ranges that are unmapped before the last block is written.
type unmapCounter struct {
	driver.Context
	driver.Mapper
	unmaps, beforeWrite int
}

func (c *unmapCounter) Unmap(a driver.Addr, n int64) error {
	c.unmaps++
	return c.Mapper.Unmap(a, n)
}

func (c *unmapCounter) Write(a driver.Addr, b []byte) error {
	c.beforeWrite = c.unmaps
	return c.Context.Write(a, b)
}

func TestPoolCheckMovesPages(t *testing.T) {
	d := virtual.New(0, 24*size.GiB)
	ctx, err := d.Open()
	if err != nil {
		t.Fatal(err)
	}
	c := &unmapCounter{Context: ctx, Mapper: ctx.(driver.Mapper)}
	if err := checkPool(d, c); err != nil || c.beforeWrite == 0 {
		t.Errorf("%d moves, %v", c.beforeWrite, err)
	}
}
