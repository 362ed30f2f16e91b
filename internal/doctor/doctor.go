// Package doctor says what berth sees on this machine and what to fix.
//
// Drivers hang and crash, so the calling process loads none. Each part of the
// examination is a probe that runs in a child process and sends events as it goes
// (child.go). When a child falls silent or dies, the report keeps what it had sent
// and names the step that it was on.
package doctor

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
)

// A Status grades a Finding.
type Status string

// The statuses. Only Fail means that berth will not work as it should.
const (
	OK   Status = "ok"
	None Status = "none" // not installed or not applicable, which is normal
	Warn Status = "warn"
	Fail Status = "fail"
)

// A Finding is the result of one check.
type Finding struct {
	Check  string
	Status Status
	Detail string
	Fix    string // empty if there is nothing to do, or Detail says it
}

// A Device is one that berth can use, or a card hidden from it.
type Device struct {
	driver.Info
	Device      string // such as "cuda:0"; empty if hidden
	Total, Free int64  // both 0 if unknown
	Idle        *bool  // whether a job could take it whole now; nil for the host, or if unknown
	SMIIndex    int    // -1 if it has none
}

// A Test is the outcome of testing one device.
type Test struct {
	Device    string
	Simulated bool
	Findings  []Finding
	Speed     Speed
}

// A Report is all that was found.
type Report struct {
	Findings []Finding
	Devices  []Device
	Tests    []Test
}

// Count returns how many findings have the status, those of tests included.
func (r *Report) Count(s Status) (n int) {
	all := slices.Clone(r.Findings)
	for _, t := range r.Tests {
		all = append(all, t.Findings...)
	}
	for _, f := range all {
		if f.Status == s {
			n++
		}
	}
	return n
}

// Options say how to examine the machine.
type Options struct {
	// Command, followed by a probe's name, starts a process that calls [Serve] with that name.
	Command []string
	// Timeout is how long one step of a probe may take.
	Timeout time.Duration
}

// Examine looks at the machine and opens no device.
func Examine(ctx context.Context, o Options) *Report {
	probes := probes()
	results := make([][]event, len(probes))
	var wg sync.WaitGroup
	for i, p := range probes {
		wg.Go(func() { results[i] = o.run(ctx, p.name, p.name) })
	}
	wg.Wait()
	r := &Report{}
	for _, e := range slices.Concat(results...) {
		if e.Finding != nil {
			r.Findings = append(r.Findings, *e.Finding)
		}
		if e.Device != nil {
			r.Devices = append(r.Devices, *e.Device)
		}
	}
	return r
}

// A described stands for a device that only a probe has seen.
type described struct {
	driver.Device // nil: nothing but Info may be called
	row           Device
}

func (d described) Info() driver.Info { return d.row.Info }

// Testable returns the selected devices, or for nil all that this process can open.
func (r *Report) Testable(selection *platform.Selection) ([]Device, error) {
	var devices []driver.Device
	for _, row := range r.Devices {
		if row.Device != "" && !row.ChildOnly {
			devices = append(devices, described{row: row})
		}
	}
	if selection != nil {
		var err error
		devices, err = selection.From(devices)
		if err != nil {
			return nil, fmt.Errorf("cannot test: %w", err)
		}
	}
	var rows []Device
	for _, d := range devices {
		rows = append(rows, d.(described).row)
	}
	return rows, nil
}

// TestDevice runs the conformance suite on d and measures it. The process is
// d's alone, because one fault can leave CUDA unusable until exit.
func TestDevice(ctx context.Context, o Options, d Device) Test {
	t := Test{Device: d.Device, Simulated: d.Simulated}
	for _, e := range o.run(ctx, testPrefix+d.Device, "test") {
		if e.Finding != nil {
			t.Findings = append(t.Findings, *e.Finding)
		}
		if e.Speed != nil {
			t.Speed = *e.Speed
		}
	}
	return t
}
