package library

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth"
)

// The table holds what torch.Device() makes of each string.
func TestParseDeviceAgreesWithPyTorch(t *testing.T) {
	data, err := os.ReadFile("testdata/device-strings.tsv")
	if err != nil {
		t.Fatal(err)
	}
	lenient := map[string]string{"CUDA": "cuda", "Cuda:0": "cuda:0", " cuda": "cuda", "cuda:0 ": "cuda:0", "cuda:0\n": "cuda:0"}
	for _, line := range strings.Split(strings.TrimSuffix(string(data), "\n"), "\n")[1:] {
		cells := strings.Split(line, "\t")
		var in string
		if err := json.Unmarshal([]byte(cells[0]), &in); err != nil {
			t.Fatal(err)
		}
		want := strings.TrimSuffix(cells[1]+":"+cells[2], ":")
		if strings.HasPrefix(cells[4], "wrapped") {
			want = ""
		}
		if s, ok := lenient[in]; ok {
			want = s
		}
		if d, err := berth.ParseDevice(in); d.String() != want || (err != nil) != (want == "") {
			t.Errorf("ParseDevice(%q) = %q, %v; want %q", in, d, err, want)
		}
	}
}

func TestDeviceAsText(t *testing.T) {
	type settings struct{ A, B berth.Device }
	var got settings
	if err := json.Unmarshal([]byte(`{"A": " CUDA:3", "B": ""}`), &got); err != nil || got != (settings{A: berth.CUDA(3)}) {
		t.Fatalf("got %v, %v", got, err)
	}
	if out, err := json.Marshal(got); string(out) != `{"A":"cuda:3","B":""}` {
		t.Errorf("got %s, %v", out, err)
	}
	if err := got.A.UnmarshalText([]byte("gpu")); err == nil || got.A != berth.CUDA(3) {
		t.Errorf("a bad name gave %v and left %v", err, got.A)
	}
}

func FuzzParseDevice(f *testing.F) {
	f.Add(" Cuda:12\n")
	f.Fuzz(func(t *testing.T, s string) {
		if d, err := berth.ParseDevice(s); err == nil {
			if again, err := berth.ParseDevice(d.String()); again != d || err != nil {
				t.Fatalf("%q gave %v, which reads back as %v, %v", s, d, again, err)
			}
		}
	})
}
