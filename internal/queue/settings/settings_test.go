package settings

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode/utf16"
)

const example = `# Our lab's machine
ledger = "/var/lib/berth"
headroom = "5%"   # for the desktop

gpus_per_user = 4
jobs_per_gpu = 3
default_time = "2 hours"
max_time = "2-00:00:00"
max_wait = '1d'
enforce = "driver"
`

func load(t *testing.T, contents string) (Settings, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "berth.toml")
	if err := os.WriteFile(path, []byte(contents), 0o644); err != nil {
		t.Fatal(err)
	}
	t.Setenv(EnvFile, path)
	return Load()
}

func TestFileAsPeopleSaveIt(t *testing.T) {
	want := Settings{"/var/lib/berth", 0.05, 4, 3, 2 * time.Hour, 48 * time.Hour, 24 * time.Hour, "driver"}
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(example)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for name, contents := range map[string]string{
		"plain":          example,
		"CRLF and a BOM": "\ufeff" + strings.ReplaceAll(example, "\n", "\r\n"),
		"UTF-16":         string(wide),
		"other forms":    strings.NewReplacer(`"5%"`, "0.05", "= 4", `= "4"`, "jobs_per_gpu", "Jobs-Per-GPU", `"2 hours"`, "02:00:00").Replace(example),
	} {
		if got, err := load(t, contents); got != want || err != nil {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestMistakesAreNamedWithTheirLine(t *testing.T) {
	for line, want := range map[string]string{
		`gpus_per_usr = 2`:     "gpus_per_usr: there is no such key",
		`gpus_per_user = 0`:    "from 1 up",
		`gpus_per_user = 1.5`:  "whole number",
		`jobs_per_gpu = [1]`:   "whole number",
		`headroom = 10`:        `"5%"`,
		`headroom = nan`:       "fraction",
		`ledger = "~/ledger"`:  "full path",
		`max_wait = 48h`:       "with quotes",
		`max_wait = 48`:        `as in "48h"`,
		`max_wait = "8d"`:      "only be shortened",
		`max_wait = "soon"`:    "want a time",
		`default_time = "25h"`: "longer than max_time",
		`max_time = "1h"`:      "already",
		`enforce = true`:       `"watch"`,
		`[limits]`:             "no sections",
	} {
		_, err := load(t, "# a comment\nmax_time = \"1d\"\n"+line+"\n")
		if err == nil || !strings.Contains(err.Error(), Path()+", line 3: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v; want line 3 and %q", line, err, want)
		}
	}
}

func TestUnreadableFile(t *testing.T) {
	if _, err := load(t, strings.Repeat("#", maxFile+1)); err == nil || !strings.Contains(err.Error(), "larger than") {
		t.Errorf("a huge file gave %v", err)
	}
	for _, path := range []string{t.TempDir(), filepath.Join(t.TempDir(), "missing")} {
		t.Setenv(EnvFile, path)
		if _, err := Load(); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("%s gave %v", path, err)
		}
	}
}

func TestTimeLimit(t *testing.T) {
	const h = time.Hour
	for _, c := range []struct{ usual, longest, asked, want time.Duration }{
		{0, 0, 0, 0}, {0, 0, h, h}, {2 * h, 0, 0, 2 * h}, {0, 3 * h, 0, 3 * h}, {2 * h, 3 * h, 3 * h, 3 * h},
	} {
		if got, err := (Settings{DefaultTime: c.usual, MaxTime: c.longest}).TimeLimit(c.asked); got != c.want || err != nil {
			t.Errorf("%+v gave %v, %v", c, got, err)
		}
	}
	if _, err := (Settings{MaxTime: h}).TimeLimit(2 * h); err == nil || !strings.Contains(err.Error(), "ask for 1h") {
		t.Errorf("too long a time gave %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(example))
	f.Add([]byte("a.b = {c = 1}\n[[d]]\n\"\" = 1"))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := parse(data)
		if err != nil && !strings.HasPrefix(err.Error(), "line ") {
			t.Fatalf("the error names no line: %v", err)
		}
		if s.Headroom < 0 || s.Headroom >= 1 || s.GPUsPerUser < 0 || s.MaxTime < 0 {
			t.Fatalf("got %+v", s)
		}
	})
}
