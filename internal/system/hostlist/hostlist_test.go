package hostlist

import (
	"strings"
	"testing"
)

// The expansions are those of scontrol 22.05, but for text after the last
// bracket, which it refuses. tools/slurm compares random lists with it.
func TestExpand(t *testing.T) {
	for list, want := range map[string]string{
		"":                   "",
		"n[01-03,07]":        "n01 n02 n03 n07",
		"n[8-011]":           "n8 n9 n10 n11",
		"n[098-101]":         "n098 n099 n100 n101",
		"n0[8-10]":           "n08 n09 n010",
		"a,,b c\r\n":         "a b c",
		"a,a,n[1,1]":         "a a n1 n1",
		"[1-2]":              "1 2",
		"r[1-2]n[01-02],gpu": "r1n01 r1n02 r2n01 r2n02 gpu",
		"a[1-2]b[3-4]c[5-6]": "a1b3c5 a1b3c6 a2b3c5 a2b3c6 a1b4c5 a1b4c6 a2b4c5 a2b4c6",
		"n[1-2]-ib":          "n1-ib n2-ib",
	} {
		l, err := Parse(list)
		var hosts []string
		for i := range l.Len() {
			hosts = append(hosts, l.At(i))
		}
		if got := strings.Join(hosts, " "); err != nil || got != want || l.At(-1) != "" || l.At(l.Len()) != "" {
			t.Errorf("%q: got %q, %v; want %q", list, got, err, want)
		}
	}
}

func TestRefusals(t *testing.T) {
	for list, want := range map[string]string{
		"n[1-2":                              "unbalanced",
		"n1-2]":                              "unbalanced",
		"n[[1-2]]":                           "bad range",
		"n[]":                                "bad range",
		"n[3-1]":                             "bad range",
		"n[1,]":                              "bad range",
		"n[a-c]":                             "bad range",
		"n[1-99999999999999999999]":          "bad range",
		"n[0-9999999999]":                    "more than 65536",
		strings.Repeat("n[1-60000]", 9):      "more than 1048576",
		strings.Repeat("n[1-60000],", 20):    "more than 1048576",
		strings.Repeat("n[1-60000],", 1<<17): "longer than",
	} {
		if _, err := Parse(list); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v; want %q", list, err, want)
		}
	}
}

func TestCostDoesNotGrowWithHosts(t *testing.T) {
	allocations := testing.AllocsPerRun(10, func() {
		if l, err := Parse("r[1-100]n[00001-10000]"); err != nil || l.At(999_999) != "r100n10000" {
			t.Fatalf("got %q, %v", l.At(999_999), err)
		}
	})
	if allocations > 50 {
		t.Errorf("%v allocations", allocations)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("r[1-2]n[01-02,7]x,gpu")
	f.Fuzz(func(t *testing.T, text string) {
		l, err := Parse(text)
		if err != nil || l.Len() == 0 {
			return
		}
		for _, host := range []string{l.At(0), l.At(l.Len() / 2), l.At(l.Len() - 1)} {
			if l.Len() > MaxHosts || host == "" || strings.ContainsAny(host, "[], ") {
				t.Errorf("%q gives %d hosts, with %q", text, l.Len(), host)
			}
		}
	})
}
