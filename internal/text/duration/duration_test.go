package duration

import (
	"strings"
	"testing"
	"time"
)

func TestParse(t *testing.T) {
	for want, forms := range map[time.Duration][]string{
		0:                 {"0", "0s", "00:00:00"},
		time.Second / 10:  {"100ms", "0.1", ".1s"},
		90 * time.Second:  {"90", "90s", "90 sec", "1m30s", "0:01:30", "+90s"},
		30 * time.Minute:  {"30m", "30min", "30 Minutes", "0.5h", "00:30:00", "0-0:30"},
		2 * time.Hour:     {"2h", "2 hours", "2hrs", " 2\u00a0hours\r\n", "0-2"},
		150 * time.Minute: {"2:30:00", "2H 30m", "2 hours 30 minutes", "2 hours, 30 min", "2 hours and 30 minutes"},
		day:               {"1d", "1 day", "1-00:00:00", "24:00:00", "1-0"},
		38 * time.Hour:    {"1.5d2h", "1-14", "1-14:00"},
		14 * day:          {"2w", "2 weeks"},
	} {
		for _, typed := range forms {
			if got, err := Parse(typed); got != want || err != nil {
				t.Errorf("%q gives %v, %v; want %v", typed, got, err, want)
			}
		}
	}
}

func TestParseRefuses(t *testing.T) {
	for reason, forms := range map[string][]string{
		"want a time":       {"", "d", "1dd", "inf", "1d-3h", "1h30", "1,5h", "1:61:00", "1:00:00:00", "2 months", "1 2"},
		"negative":          {"-1d", "-0:01:00"},
		"2h30m or 2m30s":    {"2:30"},
		"too long":          {"999999d", strings.Repeat("9", 60)},
		"at most 64 charac": {strings.Repeat("1s", 40)},
	} {
		for _, typed := range forms {
			if got, err := Parse(typed); err == nil || !strings.Contains(err.Error(), reason) {
				t.Errorf("%q gives %v, %v; want an error with %q", typed, got, err, reason)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"1h30m", "2 hours, 3 s", "1-02:03:04", "2:30", ".5"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, typed string) {
		d, err := Parse(typed)
		if err != nil {
			return
		}
		again, err := Parse(d.String())
		if d < 0 || err != nil || (again-d).Abs() > d>>40 {
			t.Errorf("%q gives %v, which reads back as %v, %v", typed, d, again, err)
		}
	})
}
