package jobs

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/internal/system/proc"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// The files under testdata/v1 are in the first release's format. They must never change.
func TestJobsOfTheFirstRelease(t *testing.T) {
	dir, err := filepath.Abs("testdata/v1")
	check(t, err)
	t.Setenv("XDG_STATE_HOME", dir)
	s, err := DefaultStore()
	check(t, err)
	for id, want := range map[string]struct {
		state  string
		status int
	}{"endedjob": {Ended, 3}, "lostjob2": {Lost, 0}} {
		j, err := s.Open(id)
		check(t, err)
		r, err := j.Wait()
		check(t, err)
		if r.State != want.state || r.Status != want.status || r.Name != "train" || r.Host != "gpubox" ||
			r.Child.PID != 5774 || r.Devices[0] != "cpu" || r.Started.Sub(r.Submitted) != 2062536 {
			t.Errorf("%s was read as %+v", id, r)
		}
		var log bytes.Buffer
		if check(t, j.CopyLog(&log, true)); !strings.Contains(log.String(), "epoch 1\n") {
			t.Errorf("the log of %s is %q", id, &log)
		}
	}
}

func TestDefaultStore(t *testing.T) {
	t.Setenv("HOME", "/home/u")
	for xdg, want := range map[string]string{"": "/home/u/.local/state", "relative": "/home/u/.local/state", "/x/": "/x"} {
		t.Setenv("XDG_STATE_HOME", xdg)
		if s, err := DefaultStore(); err != nil || s.dir != want+"/berth/jobs" {
			t.Errorf("XDG_STATE_HOME=%q gives %q, %v", xdg, s.dir, err)
		}
	}
}

func put(t *testing.T, s Store, id, state string) {
	log, err := s.create(id)
	check(t, err)
	check(t, log.Close())
	check(t, os.WriteFile(s.path(id, stateName), []byte(state), 0o600))
}

func TestStatesAsTheyMayBeFound(t *testing.T) {
	const ended = `{"version":1,"state":"ended","status":7}` + "\n"
	for state, want := range map[string]string{
		ended + `{"version":1,"sta`: "",
		"junk\n" + ended:            "",
		`{"version":9,"state":"ended","status":7,"new":[1]}` + "\r\n": "",
		"":                             "no such detached job",
		`{"version":1,"sta`:            "no such detached job",
		"junk\n":                       "damaged",
		strings.Repeat(ended, 100_000): "too large",
	} {
		s := Store{t.TempDir()}
		put(t, s, "a", state)
		j, err := s.Open("a")
		var r Record
		if err == nil {
			r, err = j.Record()
		}
		if want == "" && (err != nil || r.Status != 7) || want != "" && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%.60q: status %d, %v; want %q", state, r.Status, err, want)
		}
	}
}

func FuzzLastRecord(f *testing.F) {
	f.Add([]byte(`{"version":1,"state":"ended","status":7}` + "\n{"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if r, err := lastRecord(bytes.NewReader(data)); err == nil && (r.Version < 1 || r.State == "") {
			t.Errorf("accepted %+v", r)
		}
	})
}

func TestPrune(t *testing.T) {
	s, now := Store{t.TempDir()}, time.Now()
	host, _ := os.Hostname()
	for id, r := range map[string]Record{
		"ended":     {State: Ended},
		"recent":    {State: Ended},
		"lost":      {State: Running, Host: host, Boot: "earlier"},
		"elsewhere": {State: Running, Host: host + "2", Boot: "other"},
		"orphaned":  {State: Running, Host: host, Boot: bootID(), Child: proc.Self()},
		"locked":    {State: Waiting, Host: host},
	} {
		r.Version = version
		line, err := json.Marshal(r)
		check(t, err)
		put(t, s, id, string(line)+"\n")
		then := now.Add(-Keep - time.Hour)
		if id == "recent" {
			then = now.Add(-Keep + time.Hour)
		}
		for _, name := range []string{logName, stateName, ""} {
			check(t, os.Chtimes(s.path(id, name), then, then))
		}
	}
	lock, err := os.Open(s.path("locked", stateName))
	check(t, err)
	defer lock.Close()
	check(t, flock(lock, syscall.LOCK_EX))
	check(t, os.Mkdir(s.path("starting", ""), 0o700)) // another submitter has got this far

	s.prune(now)
	entries, err := os.ReadDir(s.dir)
	check(t, err)
	var left []string
	for _, e := range entries {
		left = append(left, e.Name())
	}
	if got, want := strings.Join(left, " "), ".pruned elsewhere locked orphaned recent starting"; got != want {
		t.Errorf("left %s; want %s", got, want)
	}
}
