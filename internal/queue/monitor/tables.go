package monitor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// A column makes one cell of each row. Where a table is too wide, columns go in
// falling order of spare; those with 0 stay.
type column[T any] struct {
	title string
	right bool
	spare int
	cell  func(T) string
}

// layOut returns the header and one line a row, with as many columns as fit in
// width; 0 is no limit. A spare column with nothing to say is left out.
func layOut[T any](columns []column[T], rows []T, width int) []string {
	columns = slices.DeleteFunc(columns, func(c column[T]) bool {
		return c.spare > 0 && !slices.ContainsFunc(rows, func(row T) bool { return c.cell(row) != "" })
	})
	for {
		t := text.Table{Rows: make([][]string, len(rows))}
		for i, c := range columns {
			t.Header = append(t.Header, c.title)
			if c.right {
				t.Right = append(t.Right, i)
			}
			for r, row := range rows {
				t.Rows[r] = append(t.Rows[r], cmp.Or(c.cell(row), "-"))
			}
		}
		lines := strings.Split(strings.TrimSuffix(t.String(), "\n"), "\n")
		next := slices.MaxFunc(columns, func(a, b column[T]) int { return a.spare - b.spare })
		if width == 0 || widest(lines) <= width || next.spare == 0 {
			return lines
		}
		columns = slices.DeleteFunc(columns, func(c column[T]) bool { return c.title == next.title })
	}
}

func widest(lines []string) (n int) {
	for _, line := range lines {
		n = max(n, text.Width(line))
	}
	return n
}

func bytes(n *int64) string {
	if n == nil {
		return ""
	}
	return size.Format(*n)
}

func format[T any](layout string, v *T) string {
	if v == nil {
		return ""
	}
	return fmt.Sprintf(layout, *v)
}

// shorten keeps a user's text from crowding out the figures on a screen.
func shorten(s string, limit, width int) string {
	if width == 0 {
		return text.Safe(s)
	}
	return text.Truncate(text.Safe(s), limit)
}

func (d Device) label(width int) string {
	name := shorten(d.Name, 28, width)
	if d.Simulated && !strings.Contains(strings.ToLower(name), "simulated") {
		name += " (simulated)"
	}
	return name
}

func (d Device) power() string {
	if d.Watts != nil && d.WattsLimit != nil {
		return fmt.Sprintf("%.0f/%.0f W", *d.Watts, *d.WattsLimit)
	}
	return format("%.0f W", d.Watts)
}

// keptFor says why a new job may not get the device's room.
func (d Device) keptFor() string {
	if d.Drained {
		return "drained"
	}
	return value(d.ReservedFor)
}

func (h Host) String() string {
	var parts []string
	if h.Total != nil {
		parts = append(parts, fmt.Sprintf("%s of %s in use", bytes(h.Used), bytes(h.Total)))
	}
	if h.Load != nil {
		parts = append(parts, fmt.Sprintf("load %.1f on %s", *h.Load, text.Count(h.Cores, "core")))
	}
	return strings.Join(parts, ", ")
}

func (s Snapshot) deviceLines(width int) []string {
	return layOut([]column[Device]{
		{"DEVICE", false, 0, func(d Device) string { return d.Device }},
		{"SMI", true, 7, func(d Device) string { return format("%d", d.SMIIndex) }},
		{"NAME", false, 9, func(d Device) string { return d.label(width) }},
		{"TOTAL", true, 1, func(d Device) string { return bytes(d.Total) }},
		{"USED", true, 0, func(d Device) string { return bytes(d.Used) }},
		{"CLAIMED", true, 4, func(d Device) string { return bytes(d.Claimed) }},
		{"OUTSIDE", true, 8, func(d Device) string { return bytes(d.Outside) }},
		{"AVAILABLE", true, 0, func(d Device) string { return bytes(d.Available) }},
		{"LOAD", true, 3, func(d Device) string { return format("%.0f%%", d.Load) }},
		{"HEAT", true, 5, func(d Device) string { return format("%.0f°C", d.Celsius) }},
		{"POWER", true, 6, Device.power},
		{"RESERVED", false, 2, Device.keptFor},
	}, s.Devices, width)
}

func jobLines(rows []Job, now time.Time, width int) []string {
	return layOut([]column[Job]{
		{"ID", false, 0, func(j Job) string { return value(j.ID) }},
		{"USER", false, 3, func(j Job) string { return shorten(value(j.User), 12, width) }},
		{"NAME", false, 2, func(j Job) string { return shorten(value(j.Name), min(max(width/6, 10), 32), width) }},
		{"STATE", false, 0, func(j Job) string { return string(j.State) }},
		{"PID", true, 7, func(j Job) string { return format("%d", j.PID) }},
		{"DEVICE", false, 1, func(j Job) string { return shorten(deviceList(j.Devices), 20, width) }},
		{"CLAIM", true, 0, Job.claim},
		{"USED", true, 4, Job.used},
		{"TIME", true, 6, func(j Job) string { return j.age(now) }},
		{"IDLE", true, 5, Job.idle},
	}, rows, width)
}

// brief writes a time to two units at most.
func brief(d time.Duration) string {
	if d >= 48*time.Hour {
		return fmt.Sprintf("%dd%dh", d/(24*time.Hour), d%(24*time.Hour)/time.Hour)
	}
	return text.Duration(max(0, d).Truncate(time.Second))
}

func seconds(n float64) time.Duration { return time.Duration(n * float64(time.Second)) }

func (j Job) age(now time.Time) string {
	if j.Since == nil {
		return ""
	}
	return brief(now.Sub(*j.Since))
}

func (j Job) idle() string {
	if j.IdleSeconds == nil {
		return ""
	}
	return brief(seconds(*j.IdleSeconds))
}

// deviceList writes cuda:0 and cuda:1 as "cuda:0,1", and a UUID by its first group.
func deviceList(names []string) string {
	short := make([]string, len(names))
	for i, name := range names {
		kind, number, numbered := strings.Cut(name, ":")
		if numbered && i > 0 && strings.HasPrefix(names[i-1], kind+":") {
			name = number
		}
		short[i] = name[:min(len(name), len("GPU-01234567"))]
	}
	return strings.Join(short, ",")
}

func (j Job) claim() string {
	each := bytes(j.Claim)
	if j.Whole {
		each = "whole"
	}
	if n := value(j.Count); n > 1 && each != "" {
		return fmt.Sprintf("%d × %s", n, each)
	}
	return each
}

func (j Job) used() string {
	if j.Used == nil && j.State != ledger.Waiting {
		return "?"
	}
	return bytes(j.Used)
}

// troubled reports whether the job takes memory that it was not given.
func (j Job) troubled() bool { return len(j.Stray) > 0 || j.over > 0 }

func (j Job) note(now time.Time) string {
	var notes []string
	add := func(when bool, note string) {
		if when {
			notes = append(notes, note)
		}
	}
	if j.State == ledger.Waiting {
		add(j.More > 0, "first of "+text.Count(j.More+1, "job"))
		add(j.Stopped, value(j.Reason))
		add(!j.Stopped, fmt.Sprintf("%s in line: %s", ledger.Ordinal(value(j.Place)), cmp.Or(value(j.Reason), "about to start")))
		add(j.overdue, "overdue, so nothing may pass it")
		add(j.ExpectedStart != nil, ledger.Prediction(value(j.ExpectedStart).Sub(now), j.guess))
		add(j.Priority != 0, fmt.Sprint("priority ", j.Priority))
	} else {
		add(len(j.Stray) > 0, "uses "+deviceList(j.Stray)+", which it was not given")
		add(j.over > 0, size.Format(j.over)+" over its claim")
		add(j.grown > 0, "its claim has grown by "+size.Format(j.grown))
		add(j.Stopped, "stopped")
		add(j.leftBehind, "left behind by its command")
		add(j.Parent != nil, "inside "+value(j.Parent))
		add(j.RAM != nil, "and "+bytes(j.RAM)+" of host memory")
		add(j.Limit != nil, "at most "+brief(value(j.Since).Add(seconds(value(j.Limit))).Sub(now))+" more")
		add(j.State == ledger.Running && j.Used == nil, "use unknown, so its claim counts in full")
		add(j.State == ledger.Outside && j.PID == nil, "hidden pid; may be one of the jobs")
	}
	add(j.Preemptible, "preemptible")
	return text.Safe(strings.Join(notes, "; "))
}
