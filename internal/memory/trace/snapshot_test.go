package trace

import (
	"bytes"
	"encoding/binary"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
)

const mib = 1 << 20

type (
	dict = map[string]any
	list = []any
	raw  string // opcodes
)

// pickled writes v in protocol 2.
func pickled(v any) []byte { return append(appendPickle([]byte("\x80\x02"), v), '.') }

func appendPickle(b []byte, v any) []byte {
	switch v := v.(type) {
	case raw:
		return append(b, v...)
	case int:
		return binary.LittleEndian.AppendUint64(append(b, 0x8a, 8), uint64(v))
	case string:
		return append(binary.LittleEndian.AppendUint32(append(b, 'X'), uint32(len(v))), v...)
	case list:
		b = append(b, "]("...)
		for _, item := range v {
			b = appendPickle(b, item)
		}
		return append(b, 'e')
	}
	b = append(b, "}("...)
	for _, key := range slices.Sorted(maps.Keys(v.(dict))) {
		b = appendPickle(appendPickle(b, key), v.(dict)[key])
	}
	return append(b, 'u')
}

func read(t *testing.T, data []byte, gpu int) *Trace {
	t.Helper()
	tr, err := Read(bytes.NewReader(data), gpu)
	if err != nil {
		t.Fatal(err)
	}
	checkValid(t, tr)
	return tr
}

func fixture(t testing.TB) []byte {
	data, err := os.ReadFile("testdata/snapshot.pickle")
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestSnapshotWhoseHistoryStartsMidRun(t *testing.T) {
	weights := Line{Site{File: "/src/app/model.py", Line: 12, Function: "build"}, 8 * mib, 1}
	scores := Line{Site{"/src/app/model.py", 40, "attend", "/env/lib/python3.12/site-packages/einops/_backends.py:291"}, 64 * mib, 1}
	want := &Trace{
		Events: []Event{{8 * mib, 0}, {12 * mib, 1}, {64 * mib, 2}, {Free, 1}, {3 * mib, 1}, {Free, 2}},
		Slots:  3, PeakLive: 84 * mib,
		Snapshot: &Snapshot{
			Others:   []int{1},
			Reserved: 100 * mib, Live: 11 * mib, Rounding: mib, Fragmented: 24 * mib, Releasable: 64 * mib, LargestGap: 64 * mib,
			Lines:   []Line{weights, {Site{File: "/src/app/train.py", Line: 7, Function: "step"}, 3 * mib, 1}},
			History: 4, Before: 2, PeakReserved: 100 * mib,
			PeakLines: []Line{scores, {Bytes: 12 * mib, Blocks: 1}, weights},
			Steps:     []Step{{0, 20 * mib}, {2, 84 * mib}, {4, 100 * mib}},
			OOMs:      []int64{900 * mib},
		},
	}
	for _, data := range [][]byte{fixture(t), []byte(gzipped(string(fixture(t))))} {
		if got := read(t, data, AnyGPU); !reflect.DeepEqual(got, want) {
			t.Errorf("got  %+v\n%+v\nwant %+v", got, *got.Snapshot, *want.Snapshot)
		}
	}
	if got := read(t, fixture(t), 1); got.PeakLive != 2*mib || got.Snapshot.History != 0 {
		t.Errorf("GPU 1: %+v", *got.Snapshot)
	}
}

func segment(total int, blocks ...any) dict {
	return dict{"device": 0, "address": 1 << 40, "total_size": total, "blocks": blocks}
}

func TestOldSnapshotAndBareSegments(t *testing.T) {
	frames := list{dict{"filename": `C:\app\a.py`, "line": 3, "name": "f"}}
	s := segment(4096,
		dict{"size": 1024, "state": "active_allocated", "history": list{dict{"real_size": 1000, "frames": frames}}},
		dict{"size": 1024, "state": "active_pending_free"},
		dict{"size": 2048, "state": "inactive", "history": list{dict{"real_size": 9, "frames": frames}}})
	for _, top := range []any{list{s}, dict{"segments": list{s}}, dict{"segments": list{s}, "device_traces": list{list{dict{"action": "snapshot"}}}}} {
		got := read(t, pickled(top), AnyGPU).Snapshot
		if got.Live != 1000 || got.Awaiting != 1024 || got.Fragmented != 2048 || got.History != 0 ||
			!slices.Equal(got.Lines, []Line{{Site{File: `C:\app\a.py`, Line: 3, Function: "f"}, 1000, 1}}) {
			t.Errorf("%+v", *got)
		}
	}
}

func TestExpandableSegmentGivesBackWholePages(t *testing.T) {
	s := segment(80*mib, dict{"size": 5 * mib, "state": "active_allocated"}, dict{"size": 75 * mib, "state": "inactive"})
	s["is_expandable"] = raw("\x88")
	history := list{
		dict{"action": "segment_map", "addr": 1 << 40, "size": 100 * mib},
		dict{"action": "segment_unmap", "addr": 1<<40 + 80*mib, "size": 20 * mib},
	}
	got := read(t, pickled(dict{"segments": list{s}, "device_traces": list{history}}), AnyGPU).Snapshot
	if got.Releasable != 60*mib || got.Fragmented != 15*mib || got.PeakReserved != 100*mib {
		t.Errorf("%+v", *got)
	}
}

func TestProtocolsWithoutAHeader(t *testing.T) {
	segments := string(appendPickle(nil, list{segment(512, dict{"size": 512, "state": "active_allocated"})}))
	for _, start := range []string{"(dp0\n", "}q\x00"} {
		if got := read(t, []byte(start+"Vsegments\n"+segments+"s."), AnyGPU); got.PeakLive != 512 {
			t.Errorf("%q: %+v", start, got)
		}
	}
}

func TestHistoryWithPauses(t *testing.T) {
	event := func(action string, n int) dict { return dict{"action": action, "addr": 1 << 40, "size": n} }
	history := list{event("alloc", 100), event("alloc", 200), event("free_completed", 200), event("free_completed", 300)}
	s := segment(512, dict{"size": 512, "state": "active_allocated"})
	got := read(t, pickled(dict{"segments": list{s}, "device_traces": list{history}}), AnyGPU)
	if want := []Event{{100, 0}, {Free, 0}, {200, 0}, {Free, 0}, {512, 0}}; !slices.Equal(got.Events, want) {
		t.Errorf("%+v", got.Events)
	}
}

func TestBadSnapshotNamesTheCause(t *testing.T) {
	blocks := raw(append(appendPickle(nil, list{dict{"size": 512, "state": "inactive"}}), 'q', 1))
	for want, data := range map[string][]byte{
		"cut short":                      fixture(t)[:900],
		"not a PyTorch memory snapshot":  pickled(dict{"state_dict": 1}),
		"holds no GPU memory":            pickled(dict{"segments": list{}, "device_traces": list{list{}}}),
		"segment is not a dictionary":    pickled(list{raw("cos\nsystem\n)R")}),
		`"total_size" is missing or out`: pickled(list{segment(-1)}),
		`"size" is missing or out`:       pickled(list{segment(512, dict{"size": 1024})}),
		"add up to 0 bytes, not 512":     pickled(list{segment(512)}),
		"one list stands twice":          pickled(list{dict{"address": 0, "total_size": 512, "blocks": blocks}, dict{"address": 0, "total_size": 512, "blocks": raw("h\x01")}}),
	} {
		if _, err := Read(bytes.NewReader(data), AnyGPU); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v; want %q", err, want)
		}
	}
	if _, err := Read(bytes.NewReader(fixture(t)), 5); err == nil || !strings.Contains(err.Error(), "covers [0 1]") {
		t.Errorf("a GPU that is not there: %v", err)
	}
}

func FuzzSnapshot(f *testing.F) {
	f.Add(fixture(f))
	f.Add(pickled(list{segment(512, dict{"size": 512, "state": "active_allocated"})}))
	f.Fuzz(func(t *testing.T, data []byte) {
		if tr, err := Read(bytes.NewReader(data), AnyGPU); err == nil {
			checkValid(t, tr)
		}
	})
}
