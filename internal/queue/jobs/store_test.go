package jobs

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/testenv"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func waiting() Revision {
	return Revision{State: Waiting, Status: NoStatus, Site: Here("/no/ledger"), Request: "{}"}
}

// submit stores n jobs, and returns their ids.
func submit(t *testing.T, s Store, n int, submission Submission, first Revision) []string {
	t.Helper()
	ids := NewIDs(n)
	var jobs []*Job
	for _, id := range ids {
		jobs = append(jobs, &Job{ID: id, Name: "train.py", Script: "train.py", Args: []string{"python", "train.py"}})
	}
	_, err := s.Submit(submission, jobs, first)
	check(t, err)
	return ids
}

func set(t *testing.T, s Store, id string, edit func(*Revision)) {
	t.Helper()
	v := testenv.Must(s.Load())
	_, err := v.Change([]*Job{v.jobs[id]}, func(_ *Job, next *Revision) bool {
		edit(next)
		return true
	})
	check(t, err)
}

func stateOf(s Store, id string) string {
	j := testenv.Must(s.Load()).Job(id)
	return strings.TrimSpace(fmt.Sprint(j.State, " ", j.Cause))
}

func TestDefaultStore(t *testing.T) {
	t.Setenv("HOME", "/no/such/home")
	for xdg, want := range map[string]string{"": "/no/such/home/.local/state", "relative": "/no/such/home/.local/state", "/x/": "/x"} {
		t.Setenv("XDG_STATE_HOME", xdg)
		if s, err := DefaultStore(); err != nil || s.dir != want+"/berth" {
			t.Errorf("XDG_STATE_HOME=%q gives %q, %v", xdg, s.dir, err)
		}
	}
	if home := t.TempDir(); os.Chown(home, 61001, 61001) == nil {
		t.Setenv("XDG_STATE_HOME", home+"/state")
		if _, err := DefaultStore(); err == nil {
			t.Error("root was given a user's store")
		}
	}
}

func fullJob(arg string) *Job {
	at := time.Unix(1_800_000_000, 5).UTC()
	return &Job{
		ID: "abcdefgh", Name: arg, Script: "s", Args: []string{"", arg, "\t\n\\n\xff"}, stored: Failed,
		Submission: &Submission{
			Submitted: at, Dir: "/d" + arg, Group: "g", Sweep: "w", MaxRunning: 2, After: []string{"a", "b"}, AfterAny: []string{"c"},
			day: "d", firstRequest: "first",
		},
		Revision: Revision{
			At: at, State: Failed, Status: 3, Cause: CauseExit, Site: Site{"h", "m", "b", "s", "l"}, Request: "second" + arg,
			Environment: "e", Attached: true, Wrapper: proc.ID{PID: 1, Start: 2, NS: 3}, Cancelling: true, Arrived: 4, Claim: 5,
			Raised: true, Retried: 6, Attempts: 7,
			Last: Attempt{"h2", Outcome{
				Devices: []string{"cuda:0"}, Started: at, Ended: at, Claim: 8, Whole: true, Peak: 9, Need: 10, Status: 11, Cause: CauseSignal,
			}},
		},
	}
}

func FuzzLines(f *testing.F) {
	f.Add("plain")
	f.Add("2\tS\t0\t\t\t\t0\t99999999999\t\x00\\")
	f.Fuzz(func(t *testing.T, s string) {
		want := fullJob(s)
		fields, ok := checked(appendSubmission(nil, []*Job{want}))
		c, _ := newReader(string(fields))
		if got := readSubmission(&c, "d"); !ok || len(got) != 1 || !reflect.DeepEqual(got[0], want) {
			t.Fatalf("%+v came back as %+v", want, got)
		}
		c, _ = newReader(s) // any line at all can be read
		readSubmission(&c, "d")
		readRevision(s, want.Submission)
		lastVersion1Record([]byte(s))
	})
}

func copyFixture(t *testing.T, name string) Store {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS(filepath.Join("testdata", name, "berth"))))
	return StoreAt(dir)
}

func TestVersion1(t *testing.T) {
	s := copyFixture(t, "v1")
	v := testenv.Must(s.Load())
	for id, want := range map[string]string{"endedjob": "failed 3 exit", "lostjob2": "lost -1 "} {
		j := v.Job(id)
		if got := fmt.Sprint(j.State, " ", j.Status, " ", j.Cause); got != want || j.Name != "train" || j.Site.Host != "gpubox" ||
			v.Command(j).PID != 5774 || j.Last.Devices[0] != "cpu" || j.Last.Started.Sub(j.Submitted) != 2062536 {
			t.Errorf("%s was read as %+v", id, j)
		}
		var log bytes.Buffer
		if _, err := s.CopyLog(&log, j, 0); err != nil || !strings.Contains(log.String(), "epoch 1\n") {
			t.Errorf("the log of %s is %q, %v", id, &log, err)
		}
	}
	s.Prune(time.Now().Add(Keep + time.Hour))
	if left := testenv.Must(s.names(version1Folder)); left != nil {
		t.Errorf("%v have not expired", left)
	}
}

func TestVersion2(t *testing.T) {
	s := copyFixture(t, "v2")
	v := testenv.Must(s.Load())
	var got []string
	for _, j := range v.order { // whether or not they have expired by now
		got = append(got, fmt.Sprint(j.Group, " ", j.Args, " ", j.State, " ", j.Status, " ", j.Attempts, " ", j.Last.Claim>>20, " ", len(j.After)))
	}
	want := []string{"g [sh -c echo out; exit 0] done 0 1 16 0", "g [sh -c echo out; exit 3] failed 3 2 16 0", " [true] failed -1 0 0 2"}
	if !slices.Equal(got, want) {
		t.Fatalf("got %q; want %q", got, want)
	}
	failed := v.order[1]
	if attempts := testenv.Must(v.Attempts(failed)); len(attempts) != 2 || attempts[0].Status != 3 || attempts[0].Ended.After(attempts[1].Started) {
		t.Errorf("the attempts are %+v", attempts)
	}
	if env := testenv.Must(s.Environment(failed.Environment)); !slices.Contains(env.Variables, "COLOUR=green") {
		t.Errorf("the environment is %+v", env)
	}
	if runs := s.History(failed.CommandKey()); len(runs) != 3 {
		t.Errorf("the history is %+v", runs)
	}
}

func TestASweepIsStoredWholeOrNotAtAll(t *testing.T) {
	s := StoreAt(t.TempDir())
	submit(t, s, 3, Submission{Group: "cut"}, waiting())
	path := s.journalPath(ownJournal(testenv.Must(s.days())[0]))
	whole := testenv.Must(os.ReadFile(path))
	for cut := range len(whole) - 1 {
		check(t, os.WriteFile(path, whole[:cut], 0o600))
		v := testenv.Must(s.Load())
		next := submit(t, s, 1, Submission{}, Revision{State: Held, Attached: true})
		check(t, v.Refresh())
		if jobs := v.Jobs(); len(jobs) != 1 || jobs[0].ID != next[0] {
			t.Fatalf("after a write that was cut at byte %d, the store has %d jobs", cut, len(jobs))
		}
	}
}

func TestExactlyOneChangeWins(t *testing.T) {
	s := StoreAt(t.TempDir())
	ids := submit(t, s, 100, Submission{}, waiting())
	var starts atomic.Int32
	var wg sync.WaitGroup
	for range 6 {
		v := testenv.Must(s.Load())
		wg.Go(func() {
			for _, id := range ids {
				won, err := v.Change([]*Job{v.Job(id)}, func(j *Job, next *Revision) bool {
					next.State = Done
					return j.State == Waiting
				})
				starts.Add(int32(len(won)))
				if err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	if int(starts.Load()) != len(ids) {
		t.Errorf("%d jobs were started %d times", len(ids), starts.Load())
	}
}

func TestAnotherMachinesRevisionsMayComeFirst(t *testing.T) {
	s := StoreAt(t.TempDir())
	id := submit(t, s, 1, Submission{}, waiting())[0]
	j := testenv.Must(s.Load()).Job(id)
	newer := j.Revision
	newer.Number, newer.State = 5, Done
	check(t, os.WriteFile(s.journalPath(journal{j.day, "0"}), appendRevision(nil, j, newer, "other"), 0o600))
	if got := stateOf(s, id); got != "done" {
		t.Errorf("the job is %s", got)
	}
	j.Attempts = 1
	if first, second := s.LockAttempt(j), s.LockAttempt(j); first != nil || !os.IsExist(second) {
		t.Errorf("claiming an attempt twice gave %v and %v", first, second)
	}
}

func TestZerosFromNFSAreReadAgain(t *testing.T) {
	s := StoreAt(t.TempDir())
	ids := submit(t, s, 2, Submission{}, waiting())
	v := testenv.Must(s.Load())
	var lines [2][]byte
	for i, id := range ids {
		lines[i] = appendRevision([]byte("\n"), v.Job(id), Revision{Number: 1, At: time.Now(), State: Done}, "other")
	}
	for _, first := range [][]byte{make([]byte, len(lines[0])), lines[0]} {
		check(t, os.WriteFile(s.journalPath(journal{v.Job(ids[0]).day, "0"}), slices.Concat(first, lines[1]), 0o600))
		v.readRemote = time.Time{}
		check(t, v.Refresh())
	}
	if len(v.Unfinished()) != 0 {
		t.Error("a line that came late was missed")
	}
}

func TestJudging(t *testing.T) {
	own := Here("/no/ledger")
	restarted, elsewhere, container := own, own, own
	restarted.Boot = "earlier"
	elsewhere.Host, elsewhere.Boot = "other", "other"
	container.Scope = "container x"
	dead := proc.ID{PID: 1 << 22, Start: 1, NS: proc.Self().NS}
	for _, c := range []struct {
		state    State
		site     Site
		wrapper  proc.ID
		attached bool
		beat     time.Duration // the age of the dispatcher's heartbeat, or 0 for none
		want     string
	}{
		{Running, own, proc.Self(), false, 0, "running"},
		{Running, own, dead, false, 0, "lost"},
		{Running, restarted, proc.Self(), false, 0, "lost reboot"},
		{Running, elsewhere, dead, false, 0, "running"},
		{Waiting, own, proc.ID{}, false, 0, "waiting"},
		{Waiting, own, dead, true, 0, "lost"},
		{Waiting, restarted, dead, true, 0, "held reboot"},
		{Waiting, restarted, proc.ID{}, false, time.Second, "held reboot"},
		{Waiting, elsewhere, proc.ID{}, false, time.Second, "waiting"},
		{Waiting, elsewhere, proc.ID{}, false, 2 * staleAfter, "held"},
		{Waiting, elsewhere, proc.ID{}, false, 0, "held"},
		{Waiting, container, proc.ID{}, false, time.Second, "held"}, // on one kernel only the lock counts
	} {
		s := StoreAt(t.TempDir())
		id := submit(t, s, 1, Submission{}, Revision{State: c.state, Site: c.site, Wrapper: c.wrapper, Attached: c.attached})[0]
		if c.beat > 0 {
			check(t, testenv.Must(createPrivate(s.dispatcherPath(c.site), os.O_WRONLY)).Close())
			check(t, os.Chtimes(s.dispatcherPath(c.site), time.Time{}, time.Now().Add(-c.beat)))
		}
		if got := stateOf(s, id); got != c.want {
			t.Errorf("%+v is %s", c, got)
		}
	}
}

func TestDependencies(t *testing.T) {
	s := StoreAt(t.TempDir())
	first := submit(t, s, 3, Submission{}, waiting())
	id := submit(t, s, 1, Submission{After: first[:2], AfterAny: first[2:]}, waiting())[0]
	v := testenv.Must(s.LoadLean())
	after := v.Job(id).Submission
	for _, step := range []struct {
		job             int
		state           State
		pending, failed string
	}{
		{0, Done, first[1], ""},
		{1, Cancelled, "", first[1]},
		{1, Held, first[1], ""},
		{1, Done, first[2], ""},
		{2, Failed, "", ""},
	} {
		set(t, s, first[step.job], func(r *Revision) { r.State = step.state })
		check(t, v.Read())
		if v.OutOfDate() {
			v = testenv.Must(s.LoadLean())
		}
		v.TakeChanges()
		if pending, failed := v.Dependencies(after); pending != step.pending || failed != step.failed {
			t.Errorf("after %+v it waits for %q and was failed by %q", step, pending, failed)
		}
	}
}

func TestPrune(t *testing.T) {
	s := StoreAt(t.TempDir())
	first := waiting()
	first.Environment = testenv.Must(s.SaveEnvironment(Environment{Variables: []string{"A=b"}}, 2))
	ids := submit(t, s, 2, Submission{}, first)
	set(t, s, ids[0], func(r *Revision) { r.State = Failed })
	set(t, s, ids[1], func(r *Revision) { r.State = Held })
	for _, j := range testenv.Must(s.Load()).Jobs() {
		check(t, testenv.Must(s.OpenLog(j)).Close())
	}
	left := func(days int) string {
		s.Prune(time.Now().Add(time.Duration(days) * 24 * time.Hour))
		return fmt.Sprint(len(testenv.Must(s.days())), len(testenv.Must(s.names(logFolder))), len(testenv.Must(s.names(environmentFolder))))
	}
	if young, old := left(29), left(32); young != "1 2 1" || old != "1 1 1" {
		t.Errorf("days, logs and environments are %s, and then %s while a job is held", young, old)
	}
	set(t, s, ids[1], func(r *Revision) { r.State = Cancelled })
	if got := left(34); got != "0 0 0" {
		t.Errorf("days, logs and environments are %s after all has expired", got)
	}
}

func TestTailOffset(t *testing.T) {
	s := StoreAt(t.TempDir())
	id := submit(t, s, 1, Submission{}, waiting())[0]
	j := testenv.Must(s.Load()).Job(id)
	check(t, testenv.Must(s.OpenLog(j)).Close())
	long := strings.Repeat("x", 200<<10)
	for _, lines := range [][]string{{}, {"\n"}, {"a\n", "\n", "b"}, {"a\n", long + "\n", long + "\n", "b\n"}} {
		log := strings.Join(lines, "")
		check(t, os.WriteFile(s.LogPath(j), []byte(log), 0o600))
		for n := range 6 {
			if got := log[testenv.Must(s.TailOffset(j, n)):]; got != strings.Join(lines[max(0, len(lines)-n):], "") {
				t.Errorf("the last %d of %d lines are %.20q", n, len(lines), got)
			}
		}
	}
}

func TestHistoryKeepsTheLatest(t *testing.T) {
	s := StoreAt(t.TempDir())
	for i := range 500 {
		run := Run{ID: fmt.Sprint(i), Args: []string{strings.Repeat("x", 500)}, Running: true}
		check(t, s.Remember("key", run))
		run.Running = false
		check(t, s.Remember("key", run))
	}
	runs := s.History("key")
	if latest := s.LatestRuns("key", 30); len(latest) != 30 || latest[0].ID != "470" {
		t.Errorf("the latest 30 are %d", len(latest))
	}
	if s.HistorySize("key") > maxHistory || len(runs) < 50 || runs[len(runs)-1].ID != "499" || slices.ContainsFunc(runs, func(r Run) bool { return r.Running }) {
		t.Errorf("%d bytes hold %d runs", s.HistorySize("key"), len(runs))
	}
}

func TestIDsDiffer(t *testing.T) {
	ids := NewIDs(100_000)
	if slices.Sort(ids); len(slices.Compact(ids)) != 100_000 {
		t.Error("a sweep has the same id twice")
	}
}
