package trace

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
)

const clean = "# a comment\na 7 100\na 9 0\na 18446744073709551615 50\nf 7\na 7 30\nf 9\n"

func gzipped(s string) string {
	var b bytes.Buffer
	z := gzip.NewWriter(&b)
	_, _ = z.Write([]byte(s)) // a Buffer does not fail
	_ = z.Close()
	return b.String()
}

func TestTextReadsTheSameHoweverSaved(t *testing.T) {
	want := &Trace{Events: []Event{{100, 0}, {0, 1}, {50, 2}, {Free, 0}, {30, 0}, {Free, 1}}, Slots: 3, PeakLive: 150}
	for name, text := range map[string]string{
		"clean":            clean,
		"gzip":             gzipped(clean),
		"joined gzips":     gzipped(clean[:20]) + gzipped(clean[20:]),
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(clean, "\n", "\r"),
		"BOM":              "\ufeff" + clean,
		"BOM inside gzip":  gzipped("\ufeff" + clean[12:]),
		"blank lines":      "\n" + strings.ReplaceAll(clean, "\n", "\n \t\n\n"),
		"tabs and indents": strings.NewReplacer(" ", " \t", "\n", " \n  ").Replace(clean),
		"no last newline":  strings.TrimSpace(clean),
		"end comments":     strings.ReplaceAll(clean, "\n", " # why\n"),
	} {
		got, err := Read(iotest.OneByteReader(strings.NewReader(text)), AnyGPU)
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %+v, %v", name, got, err)
		}
	}
}

func TestBadTextNamesTheCause(t *testing.T) {
	var long strings.Builder
	for i := range 5000 {
		fmt.Fprintf(&long, "a %d %d\n", i, i*7919)
	}
	packed := gzipped(long.String())
	for text, want := range map[string]string{
		"":                          "no events",
		"# only this\n":             "no events",
		"a 1 5\r\n\r\nx 1\r\n":      `line 3: want 'a ID BYTES' or 'f ID', found "x 1"`,
		"a 1\n":                     "line 1: want 'a ID BYTES'",
		"a 1 5\nf 1 5\n":            "line 2: want 'a ID BYTES'",
		"a one 5\n":                 "whole number as the ID",
		"a 1 1,024\n":               "whole number of bytes",
		"a 1 -5\n":                  "outside 0 to 16.0 TiB",
		"a 1 17592186044417\n":      "outside 0 to 16.0 TiB",
		"a 1 5\na 1 5\n":            "line 2: ID 1 is already live",
		"a 1 5\nf 1\nf 1\n":         "line 3: ID 1 is not live",
		"h\x10\x00\x00{}":           "binary data",
		"<!DOCTYPE html>":           "HTML",
		`{"traceEvents": []}`:       "JSON",
		"PK\x03\x04":                "zip archive",
		"version https://git-lfs.":  "Git LFS",
		strings.Repeat("\x00", 1e5): "longer than 64.0 KiB",
		packed[:len(packed)/2]:      "cut short",
		packed[:5]:                  "cut short",
	} {
		if _, err := Read(strings.NewReader(text), AnyGPU); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.30q: %v; want %q", text, err, want)
		}
	}
}

// checkValid replays t by itself and holds it to what Trace promises.
func checkValid(t *testing.T, tr *Trace) {
	t.Helper()
	sizes := map[int32]int64{}
	var live, peak int64
	for i, e := range tr.Events {
		old, taken := sizes[e.Slot]
		if taken != (e.Size == Free) || int(e.Slot) >= tr.Slots || e.Size < Free {
			t.Fatalf("event %d is %+v", i, e)
		}
		if taken {
			live -= old
			delete(sizes, e.Slot)
		} else {
			sizes[e.Slot] = e.Size
			live += e.Size
		}
		peak = max(peak, live)
	}
	if peak != tr.PeakLive {
		t.Fatalf("the peak is %d, not %d", peak, tr.PeakLive)
	}
	if s := tr.Snapshot; s != nil && (s.Live+s.Rounding+s.Awaiting+s.Fragmented+s.Releasable != s.Reserved || s.PeakReserved < peak || len(s.Steps) == 0) {
		t.Fatalf("the figures do not add up: %+v", *s)
	}
}

func FuzzText(f *testing.F) {
	f.Add(clean)
	f.Add(gzipped(clean))
	f.Fuzz(func(t *testing.T, text string) {
		if tr, err := Read(strings.NewReader(text), AnyGPU); err == nil {
			checkValid(t, tr)
		}
	})
}

func TestTextInUTF16(t *testing.T) {
	for _, text := range []string{"\xff\xfea\x00 \x001\x00 \x005\x00\r\x00\n\x00", "\xfe\xff\x00a\x00 \x001\x00 \x005"} {
		if got, err := Read(strings.NewReader(text), AnyGPU); err != nil || got.PeakLive != 5 {
			t.Errorf("%q gave %+v, %v", text, got, err)
		}
	}
}
