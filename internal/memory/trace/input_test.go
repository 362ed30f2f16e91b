package trace

import (
	"bytes"
	"runtime"
	"strings"
	"testing"

	"github.com/berth/berth/internal/text/size"
)

// bomb returns a gzip file of head and then 1 GiB of unit.
func bomb(head, unit string) string {
	return gzipped(head) + strings.Repeat(gzipped(strings.Repeat(unit, mib/len(unit))), 1024)
}

func TestFileThatMultipliesIsRefusedEarly(t *testing.T) {
	batch := func(item string) string { return "(" + strings.Repeat(item, 1000) + "e" }
	for name, c := range map[string]struct{ file, want string }{
		"empty lists":   {"\x80\x02]" + strings.Repeat(batch("]"), 1<<14), "multiplies"},
		"nested marks":  {"\x80\x02" + strings.Repeat("(", 16*mib), "nests"},
		"packed lists":  {bomb("\x80\x02]", batch("]")), "multiplies"},
		"packed string": {bomb("\x80\x04\x8d\x00\x00\x00\x40\x00\x00\x00\x00", "x"), "gunzip it first"},
	} {
		file := strings.NewReader(c.file)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Read(file, AnyGPU)
		runtime.ReadMemStats(&after)
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: %v; want %q", name, err, c.want)
		}
		// Garbage counts too, so the heap was never larger than this.
		if took := after.TotalAlloc - before.TotalAlloc; took > 384*mib || file.Len() < len(c.file)/2 {
			t.Errorf("%s: refused after allocating %s, with %d of %d bytes unread", name, size.Format(int64(took)), file.Len(), len(c.file))
		}
	}
}

// deepStacks returns a snapshot that is nearly all references to one frame, as
// real ones with long histories are. It takes 5 MiB to decode.
func deepStacks() []byte {
	frame := raw(append(appendPickle(nil, dict{"filename": "lib.so"}), 'q', 1))
	history := list{dict{"action": "snapshot", "frames": list{frame}}}
	stack := raw("](" + strings.Repeat("h\x01", 200) + "e")
	for i := range 1000 {
		history = append(history, dict{"action": "alloc", "addr": i * 7919 << 9, "size": 1 + i*i%4093, "frames": stack})
	}
	return pickled(dict{"segments": list{}, "device_traces": list{history}})
}

func TestLargeSnapshotIsReadIfThereIsRoom(t *testing.T) {
	data := deepStacks()
	within := func(data []byte, room int64) (*Trace, error) {
		in, err := newInput(bytes.NewReader(data))
		if err != nil {
			t.Fatal(err)
		}
		in.floor, in.room = mib, func() int64 { return room }
		return readSnapshot(in, AnyGPU)
	}
	for _, data := range [][]byte{data, []byte(gzipped(string(data)))} {
		if tr, err := within(data, maxDecoded); err != nil || len(tr.Events) != 1000 {
			t.Errorf("from %d bytes: %v", len(data), err)
		}
	}
	if _, err := within(data, 2*mib); err == nil || !strings.Contains(err.Error(), "more than 2.0 MiB of memory") {
		t.Errorf("without room: %v", err)
	}
}
