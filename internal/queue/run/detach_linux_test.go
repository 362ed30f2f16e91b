package run

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/testenv"
)

// until is a line of sh that waits for a file.
func until(name string) string { return "until [ -e " + name + " ]; do sleep 0.01; done" }

func (m *machine) touch(name string) { check(m.t, os.WriteFile(m.path(name), nil, 0o644)) }

func TestDetach(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	// Reading the id through a pipe returns only if the job keeps no end of it.
	submit := m.sh(`umask 0; echo $(berth run --detach --name a --mem 20GiB -- sh -c 'echo one; cat; echo two >&2; %s; echo "three$BERTH_DETACHED"; exit 4' 2>&1)`, until("go"))
	a := submit.exits(0).word()
	if running := m.jobs(); len(running) != 1 || running[0].ID != a || running[0].PID == 0 {
		t.Fatalf("%q was printed, and the ledger has %+v", a, running)
	}
	check(t, syscall.Kill(-submit.pid, syscall.SIGHUP))
	b := m.sh("berth run --detach --mem 20GiB -- sh -c 'exit 5'").exits(0).word()
	c := m.sh("berth run --detach --mem 20GiB -- true").exits(0).word()
	m.sh("berth logs %s", c).exits(0).says("2nd in line")

	follow, wait := m.sh("berth logs -f %s", a).says("one\ntwo\n"), m.sh("berth wait %s %s %s", c, b, a)
	m.touch("go")
	follow.exits(0).says("three\nberth: exit 4")
	wait.exits(5)
	m.sh("berth wait ' %s'", strings.ToUpper(c)).exits(0)
	m.sh("berth cancel %s", a).exits(0).says("already ended")

	var waited struct {
		Jobs []struct {
			ID, Name, Log string
			Status        int
			Devices       []string
		}
	}
	check(t, json.Unmarshal([]byte(m.sh("berth wait --json %s", a).exits(4).stdout()), &waited))
	state := m.path("home/.local/state/berth")
	if got, want := fmt.Sprint(waited.Jobs), fmt.Sprintf("[{%s a %s/logs/%[1]s.log 4 [cuda:0]}]", a, state); got != want {
		t.Errorf("wait --json gave %s; want %s", got, want)
	}
	check(t, filepath.Walk(state, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
		return err
	}))
}

func TestUnknownIDs(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	m.hold("here", "")
	id := m.await("here", ledger.Running).ID
	m.sh("berth logs %s", id).exits(1).says("without --detach")
	m.sh("berth logs ../..").exits(1).says("no such job")
	m.sh("berth wait nosuchid").exits(125).says("no such job")
	m.sh("berth wait").exits(125)
	m.sh("berth cancel nosuchid %s", id).exits(1).says("berth top").says("cancelled job " + id)
	m.sh("unset HOME; berth run --detach -- true").exits(125).says("XDG_STATE_HOME")
	m.sh("XDG_STATE_HOME=/dev/null berth run --detach -- true").exits(125).says("XDG_STATE_HOME")
	m.sh("berth wait $(berth run --detach -- true)").exits(0).says("no GPU")
}

func TestLostIDs(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	a := m.sh("berth run --detach --name First -- true").exits(0).word()
	b := m.sh("berth run --detach --name 'x\033[2J' -- sleep %s", forever).exits(0).word()
	m.sh("berth wait '%s\n%[1]s,%[1]s'", a).exits(0)
	m.sh("berth logs").exits(2).says("your latest: ").says(b + ` (x\x1b[2J)`).says(a + " (First)")
	m.sh("berth wait ''").exits(125).says("give a job's id")
	m.sh("berth logs %s %s", a, b).exits(2).says("one job")
	m.sh("berth logs First").exits(1).says("did you mean: " + a + " (First)\n")
	m.sh("berth cancel %s", b[:7]).exits(1).says("did you mean: " + b)
	m.sh("berth __complete cancel '' | cut -f1 | grep -v :").prints(b)
}

func TestAKilledSupervisor(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	id := m.sh("berth run --detach --name a -- sh -c '%s; echo done'", until("go")).exits(0).word()
	kill(t, m.await("a", ledger.Running).Owner.PID)
	wait := m.sh("berth wait %s; echo status $?; berth logs %[1]s", id)
	m.touch("go")
	wait.exits(0).says("is lost").says("status 125").says("done\n")
}

func TestCancel(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	running := m.sh("berth run --detach --name a --mem 20GiB -- sh -c 'hog 18GiB %s; echo next line'", forever).exits(0).word()
	waiting := m.sh("berth run --detach --mem 20GiB -- touch started").exits(0).word()
	m.sh("berth logs -f %s", running).says("holds")
	check(t, syscall.Kill(m.await("a", ledger.Running).PID, syscall.SIGSTOP))
	m.sh("berth cancel %s %s", running, waiting).exits(0)
	m.sh("berth wait %s", waiting).exits(143)
	m.sh("berth wait %s", running).exits(143)
	m.sh("[ ! -e started ] && berth run --no-wait -- hog 20GiB 0").exits(0)
}

// enter points this process at the machine, for a test that chooses Cancel's grace.
func (m *machine) enter() {
	m.t.Setenv(ledger.EnvDir, m.path("ledger"))
	m.t.Setenv("XDG_STATE_HOME", m.path("home/.local/state"))
}

func TestDetachedJobsInJSON(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	var got struct {
		ID, Text string
		Bytes    int
		Ended    []string
	}
	check(t, json.Unmarshal([]byte(m.sh("berth run -q --detach --json -- sh -c 'yes | head -c 3000000; echo end'").exits(0).stdout()), &got))
	id := got.ID
	check(t, json.Unmarshal([]byte(m.sh("berth logs -f --json %s", id).exits(0).stdout()), &got))
	if got.Bytes < 3000004 || len(got.Text) != 1<<20 || !strings.Contains(got.Text, "y\nend\n") {
		t.Errorf("logs --json gave %d of %d bytes, or not the last", len(got.Text), got.Bytes)
	}
	check(t, json.Unmarshal([]byte(m.sh("berth cancel --json %s", id).exits(0).stdout()), &got))
	if len(got.Ended) != 1 || got.Ended[0] != id {
		t.Errorf("cancel --json %s gave %q", id, got.Ended)
	}
	m.sh("berth run --json -- true").exits(125).says("needs --detach")
}

func TestCancelKillsWhatOutlastsTheGrace(t *testing.T) {
	m := newMachine(t, "")
	m.enter()
	id := m.sh(`berth run --detach -- sh -c 'trap "" TERM; (setsid sh -c "echo orphan \$\$.; exec sleep %s" &); exec sleep %[1]s'`, forever).exits(0).word()
	var orphan int
	_, after, _ := strings.Cut(m.sh("berth logs -f %s", id).says("orphan ").stdout(), "orphan ")
	_, err := fmt.Sscanf(after, "%d.", &orphan)
	check(t, err)
	var notes string
	check(t, Cancel(testenv.Must(Open(nil)), []string{id}, 0, func(note string) { notes += note }))
	if alive(orphan) || !strings.Contains(notes, "was killed") {
		_ = syscall.Kill(orphan, syscall.SIGKILL)
		t.Errorf("the orphan lives, or cancel said only %q", notes)
	}
	m.sh("berth wait %s", id).exits(137)
}

func TestANestedJobGetsTERMOnce(t *testing.T) {
	m := newMachine(t, "")
	m.enter()
	// Signals pass through a wrapper in order of number, so after 64 no TERM is on its way.
	check(t, os.WriteFile(m.path("job"), []byte(`trap 'echo TERM' TERM; trap 'echo last; exit 6' 64; echo ready
		while :; do sleep 0.01; done`), 0o644))
	outer := m.sh("exec berth run --name outer -- berth run --name inner -- sh job").says("ready")
	id, inner := m.await("outer", ledger.Running).ID, m.await("inner", ledger.Running)
	done := make(chan error)
	go func() { done <- Cancel(testenv.Must(Open(nil)), []string{id}, time.Hour, func(string) {}) }()
	outer.says("TERM")
	check(t, syscall.Kill(inner.Owner.PID, syscall.Signal(64)))
	if got := outer.exits(6).word(); got != "ready\nTERM\nlast" {
		t.Errorf("the job printed %q", got)
	}
	check(t, <-done)
}

func TestCancelSparesTheShellsOtherChildren(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	// Start times are counted in hundredths of a second, and pids may wrap around.
	s := m.sh("sleep %s & echo $!; sleep 0.05; exec berth run --name a -- sleep %[1]s", forever)
	m.sh("berth cancel %s", m.await("a", ledger.Running).ID).exits(0)
	if other, err := strconv.Atoi(s.exits(143).word()); err != nil || !alive(other) {
		t.Errorf("process %q has been ended", s.word())
	}
}

func TestOnlyTheOwnerCancels(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB", true)
	ann, bob := &labUsers[1], &labUsers[2]
	first := m.as(ann, "berth run --detach --mem 20GiB -- sleep %s", forever).exits(0).word()
	second := m.as(bob, "berth run --detach --name second --mem 20GiB -- sleep %s", forever).exits(0).word()
	m.as(ann, "berth run --mem 20GiB -- true").says("2nd in line")
	m.as(bob, "berth cancel %s", first).exits(1).says("only your own")
	for _, intruder := range []*user{bob, nil} {
		m.as(intruder, "berth logs %s", first).exits(1).says("private")
	}
	m.as(ann, "berth cancel %s", second).exits(1).says("only your own")
	m.await("second", ledger.Waiting)
	m.as(ann, "berth cancel %s", first).exits(0)
	m.await("second", ledger.Running)
}

func TestRootCancelsAnyJob(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB", true)
	ann := &labUsers[1]
	ids := strings.Fields(m.as(ann, `berth run --retries 3 --param i=1,2,3 -- sh -c '[ {i} = 3 ] || exec sleep %s'`, forever).exits(0).stdout())
	m.await("sh", ledger.Running)
	m.await("sh", ledger.Waiting)
	m.sh("berth cancel %s %s", ids[0], ids[1]).exits(0)
	m.as(ann, "berth wait %s", ids[2]).exits(0)
	if got := fmt.Sprint(m.lsAs(ann, "")); got != "[cancelled signal 143 cancelled 143 done 0]" {
		t.Errorf("the jobs are %s", got)
	}
}
