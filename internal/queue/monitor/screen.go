package monitor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/text"
)

// The terminal's own palette, so that it suits light and dark alike.
const (
	bold    = "1"
	faint   = "2"
	red     = "31"
	green   = "32"
	yellow  = "33"
	magenta = "35"
	cyan    = "36"
)

const maxHistory = 40

// A Screen lays snapshots out for people.
type Screen struct {
	Width, Height int // of a terminal; Print ignores Height, and takes a Width of 0 for none
	Color         bool
	Scroll        int // the first line of jobs that View shows; it keeps that in range

	last    Snapshot
	history map[string][]sample // by UUID, oldest first
}

// A sample holds memory, load, heat and power as fractions, negative where unknown.
type sample [4]float64

var gauges = [len(sample{})]struct{ name, color string }{{"mem", green}, {"load", cyan}, {"heat", yellow}, {"power", magenta}}

// Add makes s the snapshot on show.
func (sc *Screen) Add(s Snapshot) {
	sc.last = s
	if sc.history == nil {
		sc.history = map[string][]sample{}
	}
	fraction := func(v *float64, of float64) float64 {
		if v == nil || of <= 0 {
			return -1
		}
		return *v / of
	}
	for _, d := range s.Devices {
		memory := fraction(new(float64(value(d.Used))), float64(value(d.Total)))
		now := sample{memory, fraction(d.Load, 100), fraction(d.Celsius, 100), fraction(d.Watts, value(d.WattsLimit))}
		h := append(sc.history[d.UUID], now)
		sc.history[d.UUID] = h[max(0, len(h)-maxHistory):]
	}
}

// A span is text in one colour.
type span struct{ color, text string }

// line joins spans, cut to the width.
func (sc *Screen) line(spans ...span) string {
	var b strings.Builder
	left := sc.Width
	for _, s := range spans {
		if sc.Width > 0 {
			s.text = text.Truncate(s.text, left)
			left -= text.Width(s.text)
		}
		if sc.Color && s.color != "" && s.text != "" {
			s.text = "\x1b[" + s.color + "m" + s.text + "\x1b[0m"
		}
		b.WriteString(s.text)
	}
	return b.String()
}

// Print returns the two tables, once and in full.
func (sc *Screen) Print() string {
	return strings.Join(slices.Concat(sc.devices(false), []string{""}, sc.jobs()), "\n") + "\n"
}

// View returns one frame of the live display, no larger than the terminal.
func (sc *Screen) View() string {
	s := sc.last
	jobs := sc.jobs()
	title := []span{{bold, "berth top"}}
	if slices.ContainsFunc(s.Devices, func(d Device) bool { return d.Simulated }) {
		title = append(title, span{yellow, "  simulated"})
	}
	counts := fmt.Sprintf("  %d running, %d waiting, %d outside",
		s.count(ledger.Running), s.count(ledger.Waiting), s.count(ledger.Outside))
	title = append(title, span{"", counts})
	// Bars and history give way to the jobs on a low terminal.
	graphs := sc.Height >= 2*len(s.Devices)+6+min(len(jobs), 10)
	lines := slices.Concat([]string{sc.line(title...), ""}, sc.devices(graphs), []string{"", jobs[0]})

	jobs = jobs[1:]
	room := max(0, sc.Height-len(lines)-1)
	sc.Scroll = max(0, min(sc.Scroll, len(jobs)-room))
	keys := "q quits"
	if len(jobs) > room {
		keys = fmt.Sprintf("q quits, ↑↓ scroll (%d-%d of %d)", sc.Scroll+1, sc.Scroll+room, len(jobs))
		jobs = jobs[sc.Scroll : sc.Scroll+room]
	}
	lines = append(append(lines, jobs...), make([]string, room-len(jobs))...)
	footer := []span{{faint, keys}}
	legend := []span{
		{green, "   █"}, {faint, " jobs  "},
		{cyan, "▒"}, {faint, " claimed, unused  "},
		{magenta, "▓"}, {faint, " outside"},
	}
	if graphs && text.Width(keys)+40 <= sc.Width {
		footer = append(footer, legend...)
	}
	lines = append(lines, sc.line(footer...))
	return strings.Join(lines[:min(len(lines), max(sc.Height, 1))], "\n")
}

func (sc *Screen) devices(graphs bool) []string {
	table := sc.last.deviceLines(sc.Width)
	lines := []string{sc.line(span{bold, table[0]})}
	for i, d := range sc.last.Devices {
		lines = append(lines, sc.line(span{"", table[i+1]}))
		if d.Error != nil {
			lines = append(lines, sc.line(span{red, "  " + text.Safe(*d.Error)}))
		} else if graphs {
			lines = append(lines, sc.line(sc.graphs(d, min(sc.Width, max(widest(table), 72)))...))
		}
	}
	if host := sc.last.Host.String(); host != "" {
		lines = append(lines, sc.line(span{"", "host    "}, span{faint, host}))
	}
	return lines
}

// graphs draws where a device's memory is, and as much history as fits.
func (sc *Screen) graphs(d Device, width int) []span {
	barWidth := min(width, max(16, width*3/10))
	spans := bar(d, barWidth)
	history := sc.history[d.UUID]
	var shown []int
	for i, v := range history[len(history)-1] {
		if v >= 0 {
			shown = append(shown, i)
		}
	}
	const label, shortest = len("  load "), 5
	shown = shown[:min(len(shown), (width-barWidth)/(label+shortest))]
	for _, i := range shown {
		n := min((width-barWidth)/len(shown)-label, maxHistory)
		spans = append(spans, span{faint, "  " + gauges[i].name + " "}, span{gauges[i].color, sparkline(history, i, n)})
	}
	return spans
}

func bar(d Device, width int) (spans []span) {
	var sum int64
	drawn := 0
	for _, part := range []struct {
		span
		bytes int64
	}{
		{span{green, "█"}, value(d.Used) - value(d.Outside)},
		{span{cyan, "▒"}, d.promised},
		{span{magenta, "▓"}, value(d.Outside)},
	} {
		sum += max(0, part.bytes)
		end := min(width, int(float64(sum)/float64(max(1, value(d.Total)))*float64(width)+0.5))
		spans = append(spans, span{part.color, strings.Repeat(part.text, end-drawn)})
		drawn = end
	}
	return append(spans, span{faint, strings.Repeat("·", width-drawn)})
}

// sparkline draws the last n samples of one gauge, newest on the right.
func sparkline(history []sample, gauge, n int) string {
	levels := []rune("▁▂▃▄▅▆▇█")
	line := slices.Repeat([]rune{' '}, n)
	history = history[max(0, len(history)-n):]
	for i, s := range history {
		if s[gauge] >= 0 {
			line[n-len(history)+i] = levels[min(int(s[gauge]*float64(len(levels))), len(levels)-1)]
		}
	}
	return string(line)
}

// jobs returns a header and the rows. A note with no room beside its row goes under it.
func (sc *Screen) jobs() []string {
	if len(sc.last.Jobs) == 0 {
		return []string{sc.line(span{faint, "No jobs. Queue one with: berth run --mem 8GiB -- COMMAND"})}
	}
	rows := fold(sc.last.Jobs)
	table := jobLines(rows, sc.last.Time, sc.Width)
	start := widest(table) + 2
	padded := func(line string) string { return line + strings.Repeat(" ", start-text.Width(line)) }
	lines, beside := []string{""}, false
	for i, j := range rows {
		row, note := span{"", table[i+1]}, span{faint, j.note(sc.last.Time)}
		switch {
		case j.troubled():
			note.color = red
		case j.State == ledger.Waiting:
			row.color, note.color = yellow, ""
		case j.State == ledger.Outside:
			row.color = magenta
		}
		switch {
		case note.text == "":
			lines = append(lines, sc.line(row))
		case sc.Width == 0 || start+text.Width(note.text) <= sc.Width:
			lines = append(lines, sc.line(span{row.color, padded(row.text)}, note))
			beside = true
		default:
			lines = append(lines, sc.line(row))
			indent := "  └ "
			for _, part := range wrap(note.text, sc.Width-text.Width(indent)) {
				lines = append(lines, sc.line(span{faint, indent}, span{note.color, part}))
				indent = "    "
			}
		}
	}
	if beside {
		table[0] = padded(table[0]) + "NOTE"
	}
	lines[0] = sc.line(span{bold, table[0]})
	return lines
}

// wrap breaks s between words into lines of the given width. A longer word stands alone.
func wrap(s string, width int) (lines []string) {
	for word := range strings.FieldsSeq(s) {
		if last := len(lines) - 1; last >= 0 && text.Width(lines[last])+1+text.Width(word) <= width {
			lines[last] += " " + word
		} else {
			lines = append(lines, word)
		}
	}
	return lines
}
