package cli

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/memory/replay"
	"github.com/berth/berth/internal/memory/trace"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

// replayReport is the JSON of berth replay.
type replayReport struct {
	Events           int             `json:"events"`
	PeakLive         int64           `json:"peak_live"`
	PeakReserved     int64           `json:"peak_reserved"`
	DriverCalls      int64           `json:"driver_calls"`
	NsPerEvent       *float64        `json:"ns_per_event"`
	OK               bool            `json:"ok"`
	MinCapacity      *int64          `json:"min_capacity"`
	DriverCallsAtMin *int64          `json:"driver_calls_at_min"`
	PageMoves        int64           `json:"page_moves"`
	Threads          int             `json:"threads"`
	Capacity         *int64          `json:"capacity"`
	Device           *string         `json:"device"`
	DeviceName       *string         `json:"device_name"`
	TeardownCalls    *int64          `json:"teardown_calls"`
	OutOfMemory      *replayFull     `json:"out_of_memory"`
	Snapshot         *snapshotReport `json:"snapshot"`
}

type replayFull struct {
	Event     int   `json:"event"`
	Requested int64 `json:"requested_bytes"`
	Live      int64 `json:"live_bytes"`
}

type snapshotReport struct {
	GPU           int            `json:"gpu"`
	OtherGPUs     []int          `json:"other_gpus"`
	Reserved      int64          `json:"reserved_bytes"`
	Live          int64          `json:"live_bytes"`
	Rounding      int64          `json:"rounding_bytes"`
	Awaiting      int64          `json:"awaiting_free_bytes"`
	Fragmented    int64          `json:"fragmented_bytes"`
	Releasable    int64          `json:"releasable_bytes"`
	LargestGap    int64          `json:"largest_gap_bytes"`
	Lines         []snapshotLine `json:"lines"`
	HistoryEvents int            `json:"history_events"`
	OlderBlocks   int            `json:"older_blocks"`
	PeakReserved  int64          `json:"peak_reserved"`
	PeakLines     []snapshotLine `json:"peak_lines"`
	OOMs          []int64        `json:"oom_request_bytes"`
}

type snapshotLine struct {
	File     *string `json:"file"`
	Line     *int    `json:"line"`
	Function *string `json:"function"`
	Via      *string `json:"via"`
	Bytes    int64   `json:"bytes"`
	Blocks   int     `json:"blocks"`
}

func newReplayReport(t *trace.Trace, o replay.Options, pass replay.Pass) *replayReport {
	r := &replayReport{
		Events: len(t.Events), PeakLive: t.PeakLive, Threads: o.Threads, Capacity: nullIfZero(o.Capacity),
		PeakReserved: pass.PeakReserved, DriverCalls: pass.DriverCalls, PageMoves: pass.PageMoves,
		OK: pass.Full == nil, OutOfMemory: (*replayFull)(pass.Full),
	}
	if s := t.Snapshot; s != nil {
		r.Snapshot = &snapshotReport{
			GPU: s.GPU, OtherGPUs: append([]int{}, s.Others...),
			Reserved: s.Reserved, Live: s.Live, Rounding: s.Rounding, Awaiting: s.Awaiting,
			Fragmented: s.Fragmented, Releasable: s.Releasable, LargestGap: s.LargestGap, Lines: snapshotLines(s.Lines),
			HistoryEvents: s.History, OlderBlocks: s.Before, PeakReserved: s.PeakReserved,
			PeakLines: snapshotLines(s.PeakLines), OOMs: append([]int64{}, s.OOMs...),
		}
	}
	return r
}

func snapshotLines(lines []trace.Line) []snapshotLine {
	out := make([]snapshotLine, len(lines))
	for i, l := range lines {
		out[i] = snapshotLine{nullIfZero(l.File), nullIfZero(l.Line), nullIfZero(l.Function), nullIfZero(l.Via), l.Bytes, l.Blocks}
	}
	return out
}

func (a *app) printReplay(r *replayReport, lines int) error {
	var sections []string
	if s := r.Snapshot; s != nil {
		sections = append(s.sections(r.PeakLive, lines), "Replayed through berth's allocator:\n"+r.table())
	} else {
		sections = []string{r.table()}
	}
	return a.printf("%s", strings.Join(sections, "\n"))
}

func (r *replayReport) table() string {
	var t text.Table
	if r.Device != nil {
		t.Add("device", *r.Device+", "+*r.DeviceName)
	}
	copies := ""
	reserved := overLivePeak(r.PeakReserved, r.PeakLive)
	if r.Threads > 1 {
		copies = fmt.Sprintf(" in each of %d threads", r.Threads)
		reserved = size.Format(r.PeakReserved)
	}
	t.Add("events", strconv.Itoa(r.Events)+copies)
	t.Add("peak live", size.Format(r.PeakLive)+copies)
	t.Add("peak reserved", reserved)
	t.Add("driver calls", strconv.FormatInt(r.DriverCalls, 10))
	t.Add("pages moved", strconv.FormatInt(r.PageMoves, 10))
	if r.NsPerEvent != nil {
		t.Add("time an event", fmt.Sprintf("%.1f ns", *r.NsPerEvent))
	}
	if r.MinCapacity != nil {
		calls := text.Count(*r.DriverCallsAtMin, "driver call")
		t.Add("least capacity", overLivePeak(*r.MinCapacity, r.PeakLive)+", with "+calls)
	}
	switch full := r.OutOfMemory; {
	case full != nil:
		t.Add("result", fmt.Sprintf("out of memory at event %d: asked for %s with %s live",
			full.Event, size.Format(full.Requested), size.Format(full.Live)))
	case r.Capacity != nil:
		t.Add("result", "fits in "+size.Format(*r.Capacity))
	}
	return t.String()
}

// overLivePeak words n and, where that says something, how far it is above live.
func overLivePeak(n, live int64) string {
	if live < size.MiB || n < live {
		return size.Format(n)
	}
	return fmt.Sprintf("%s (%.1f%% over the live peak)", size.Format(n), 100*float64(n-live)/float64(live))
}

func (s *snapshotReport) sections(peakLive int64, lines int) []string {
	state := text.Table{Right: []int{1, 2}}
	for _, row := range []struct {
		name    string
		bytes   int64
		meaning string
	}{
		{"reserved", s.Reserved, ""},
		{"live", s.Live, "in tensors"},
		{"fragmented", s.Fragmented, "free, but held in place by live neighbours"},
		{"releasable", s.Releasable, "cached; torch.cuda.empty_cache() gives it back"},
		{"rounding", s.Rounding, "in live blocks, beyond what was asked for"},
		{"awaiting free", s.Awaiting, "freed, but still in use by a stream"},
	} {
		state.Add(row.name, size.Format(row.bytes), percentOf(row.bytes, s.Reserved), row.meaning)
	}
	state.Add("largest gap", size.Format(s.LargestGap), "", "the largest cached block")
	out := []string{fmt.Sprintf("PyTorch on GPU %d, at the snapshot:\n%s", s.GPU, state)}
	out = append(out, lineTable("at the snapshot", s.Lines, lines))

	var history text.Table
	heading := "No history was recorded; for one, call torch.cuda.memory._record_memory_history() first.\n"
	if s.HistoryEvents > 0 {
		heading = "PyTorch over the history:\n"
		history.Add("events", fmt.Sprintf("%d, after %s from before it began", s.HistoryEvents, text.Count(s.OlderBlocks, "block")))
		history.Add("peak live", size.Format(peakLive))
		history.Add("peak reserved", overLivePeak(s.PeakReserved, peakLive))
	}
	if n := len(s.OOMs); n > 0 {
		history.Add("out of memory", fmt.Sprintf("%s, the last asking for %s", text.Count(n, "time"), size.Format(s.OOMs[n-1])))
	}
	out = append(out, heading+history.String())
	if s.HistoryEvents > 0 {
		out = append(out, lineTable("at the live peak", s.PeakLines, lines))
	}
	return slices.DeleteFunc(out, func(s string) bool { return s == "" })
}

func percentOf(n, whole int64) string {
	return fmt.Sprintf("%.1f%%", 100*float64(n)/float64(max(whole, 1)))
}

// lineTable lists the first n lines, and adds up the rest.
func lineTable(when string, lines []snapshotLine, n int) string {
	if n == 0 || len(lines) == 0 {
		return ""
	}
	var total, restBytes int64
	restBlocks := 0
	for i, l := range lines {
		total += l.Bytes
		if i >= n {
			restBytes += l.Bytes
			restBlocks += l.Blocks
		}
	}
	t := text.Table{Header: []string{"LIVE", "SHARE", "BLOCKS", "LINE"}, Right: []int{0, 1, 2}}
	for _, l := range lines[:min(n, len(lines))] {
		t.Add(size.Format(l.Bytes), percentOf(l.Bytes, total), strconv.Itoa(l.Blocks), l.where())
	}
	if len(lines) > n {
		rest := "(" + text.Count(len(lines)-n, "other line") + ")"
		t.Add(size.Format(restBytes), percentOf(restBytes, total), strconv.Itoa(restBlocks), rest)
	}
	return fmt.Sprintf("Lines that held the most %s:\n%s", when, t)
}

// where names a line by its file and the folder of that; JSON has the whole path.
func (l snapshotLine) where() string {
	if l.File == nil {
		return "(no Python stack: a backward pass, or not recorded)"
	}
	s := lastTwo(*l.File)
	if l.Line != nil {
		s += ":" + strconv.Itoa(*l.Line)
	}
	if l.Function != nil {
		s += " in " + *l.Function
	}
	if l.Via != nil {
		s += ", via " + lastTwo(*l.Via)
	}
	return text.Truncate(s, 200)
}

func lastTwo(path string) string {
	parts := strings.Split(strings.ReplaceAll(path, `\`, "/"), "/")
	return strings.Join(parts[max(len(parts)-2, 0):], "/")
}
