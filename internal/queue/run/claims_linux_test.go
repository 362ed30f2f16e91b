package run

import (
	"encoding/json"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/internal/text/size"
)

// An ending is what berth ls says of a job's memory and its end.
type ending struct {
	Name, State, Cause string
	Attempts           int
	Claim              int64 `json:"claim_bytes"`
	Peak               int64 `json:"peak_bytes"`
}

func (m *machine) endings() []ending {
	var list struct{ Jobs []ending }
	check(m.t, json.Unmarshal([]byte(m.sh("berth ls --all --json").exits(0).stdout()), &list))
	return list.Jobs
}

func (m *machine) ending(name string) ending {
	m.t.Helper()
	for _, e := range m.endings() {
		if e.Name == name {
			return e
		}
	}
	m.t.Fatalf("no job is named %s", name)
	return ending{}
}

func (m *machine) expectCause(name, want string) {
	m.t.Helper()
	if got := m.ending(name).Cause; got != want {
		m.t.Errorf("the cause of %s is %q; want %q", name, got, want)
	}
}

func (s *shell) neverSaid(text string) *shell {
	s.t.Helper()
	if strings.Contains(s.stderr(), text) {
		s.t.Errorf("%s\nsaid %q:\n%s", s.line, text, s.stderr())
	}
	return s
}

func TestAClaimGrowsIntoFreeRoom(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.hold("neighbour", "--mem 4GiB").says("started")
	grower := m.sh("exec berth run --mem 4GiB -- hog 15GiB %s", forever).says("holds").says("the claim grows")
	m.sh("berth run --no-wait --mem 6GiB -- true").exits(124)
	grower.signal(syscall.SIGTERM).exits(143).neverSaid("out of memory")
}

func TestAJobThatTakesPromisedRoomIsEnded(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	honest := m.sh("berth run --name honest --mem 16GiB -- sh -c 'read line; hog 15GiB 0'").says("started")
	m.sh("berth run --name liar --mem 4GiB -- sh -c 'hog 15GiB %s & wait'", forever).
		exits(137).says(`"honest"`).says("ask for --mem").neverSaid("out of memory")
	honest.send().exits(0)
	m.expectCause("liar", "over_claim")
}

func TestNoJobIsEndedOnUseThatCannotBeAttributed(t *testing.T) {
	t.Parallel()
	for _, quirk := range []string{"nopids", "wddm"} {
		m := newMachine(t, "24GiB")
		m.env = append(m.env, "CUDASIM_QUIRKS="+quirk)
		m.hold("neighbour", "--mem 16GiB").says("started")
		m.sh("berth run --mem 4GiB -- hog 15GiB 0.3").exits(0)
	}
}

func TestAVictimIsToldWhoTookItsRoom(t *testing.T) {
	t.Parallel()
	for taker, named := range map[string]string{"berth run --enforce off --name liar --mem 4GiB --": `"liar"`, "": "outside the queue"} {
		m := newMachine(t, "24GiB")
		victim := m.sh("berth run --name victim --mem 16GiB -- sh -c 'read line; hog 15GiB 0'").says("started")
		m.sh("%s hog 15GiB %s", taker, forever).says("holds")
		victim.send().exits(1).says("ran out of memory").says(named).neverSaid("next time")
		m.expectCause("victim", "out_of_memory")
	}
}

func TestErrorsThatGoToAPipe(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	const run = "berth run --mem 2GiB"
	m.sh("%s --name piped -- hog 30GiB 0 2>&1 | cat", run).exits(0).says("while allocating\nberth: ").says("the job ran out of memory")
	m.expectCause("piped", "out_of_memory")
	m.sh(`%s -q -- sh -c 'for i in $(seq 500); do echo $i; echo $i >&2; done' 2>&1 | uniq | sort -nuc`, run).exits(0)
	m.sh(`%s -q -- sh -c 'head -c 3000000 /dev/zero >&2; echo apart' 2>&1 >apart | wc -c; cat apart`, run).prints("3000000\napart")
	m.sh("(%s -q -- yes 2>&1; echo $? >status) | head -1; cat status", run).prints("y\n141")

	late := m.sh("%s -q -- sh -c '(%s; echo late) &' 2>&1 | cat", run, until("left")).says("left ")
	m.touch("left")
	late.exits(0).says("late")

	orphan := m.sh("%s --name orphan -- sh -c 'echo early; %s; echo late >&2' 2>&1 | cat", run, until("go")).says("early")
	kill(t, m.await("orphan", ledger.Running).Owner.PID)
	m.touch("go")
	orphan.exits(0).says("late")
}

// As on a terminal, berth cannot read why the job failed.
func TestARetryClaimsWhatTheJobGrewTo(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	job := m.sh("berth run --retries 1 --mem 1GiB -- sh -c '[ -e tried ] && exit; touch tried; hog 4720MiB %s & read line; kill $!; exit 1'", forever)
	job.says("the claim grows").send().exits(0).says("trying again, 1 of 1, with a claim of").neverSaid("out of memory")
}

func TestAJobIsToldOfAGPUThatItWasNotGiven(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB")
	for _, flags := range []string{"--devices 0 --mem 2GiB", "--devices cpu"} {
		m.sh("berth run %s -- env CUDA_VISIBLE_DEVICES=1 hog 1GiB %s", flags, forever).says("on cuda:1, a GPU that it was not given")
	}
}

func TestAJobInsideAnotherIsNotItsUse(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB")
	m.sh("berth run --devices cpu --mem 200MiB -- berth run --mem 4GiB -- hog 1GiB 0.5").exits(0).says("started on cuda:").neverSaid("warning")
	m.hold("neighbour", "--devices 0 --mem 12GiB").says("started")
	m.sh("berth run --devices 0 --mem 2GiB -- berth run --mem 11GiB -- hog 10GiB 0.5").exits(0)
}

// The inner job must not wait behind one that waits for the outer job's memory.
func TestAJobInsideAHostJobPassesThoseThatItsParentBlocks(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.limit(1024)
	outer := m.sh("berth run --devices cpu --mem 600MiB -- sh -c 'read line; berth run --mem 4GiB -- hog 1GiB 0'").says("started")
	blocked := m.sh("berth run --ram 600MiB -- true").says("waiting")
	outer.send().exits(0).says("started on cuda:0")
	blocked.exits(0)
}

func TestJAXAndTensorFlowAreTold(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	for line, want := range map[string]string{
		"berth run --mem 1GiB":               "false true",
		"berth run --mem auto":               "false true",
		"berth run":                          "- -",
		"berth run --mem 1GiB --enforce off": "- -",
		"XLA_PYTHON_CLIENT_MEM_FRACTION=.1 TF_FORCE_GPU_ALLOW_GROWTH=false berth run --mem 1GiB": "- false",
	} {
		m.sh("%s -- sh -c 'echo ${XLA_PYTHON_CLIENT_PREALLOCATE--} ${TF_FORCE_GPU_ALLOW_GROWTH--}'", line).prints(want)
	}
}

func TestEnforceDriver(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.sh("berth run --enforce driver --mem 4GiB -- hog 3GiB 0").exits(0)
	m.sh("berth run --enforce driver --name liar --mem 4GiB -- hog 5GiB 0 2>&1 | cat").says("the job ran out of memory").says("try --mem 6GiB").exits(0)
	m.expectCause("liar", "out_of_memory")
	m.sh("berth run --enforce driver -- true").exits(125).says("needs --mem")
	m.sh("berth run --enforce driver --devices cpu --mem 1GiB -- true").exits(125).says("use --enforce watch")
	m.sh("berth run --enforce strictly --mem 1GiB -- true").exits(125).says("watch, driver or off")

	check(t, os.WriteFile(m.path("berth.toml"), []byte(`enforce = "driver"`), 0o644))
	m.env = append(m.env, "BERTH_CONFIG="+m.path("berth.toml"))
	m.sh("berth run --mem 4GiB -- hog 5GiB 0").exits(1)
	m.sh("berth run --mem 4GiB --enforce watch -- hog 5GiB 0").exits(0)
	m.sh("berth run -- hog 5GiB 0 && berth run --devices cpu --mem 64MiB -- true").exits(0)
}

func TestTheKernelsKillIsRecognised(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	m.limit(256)
	m.sh("berth run --name large --mem 64MiB -- dd if=/dev/zero of=/dev/null bs=1G count=1").exits(137).says("ran out of memory")
	m.sh("berth run --name killed --mem 64MiB -- sh -c 'kill -KILL $$'").exits(137).neverSaid("out of memory")
	m.expectCause("large", "out_of_memory")
	m.expectCause("killed", "signal")
}

func TestProcessesLeftBehindKeepTheClaim(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	first := m.sh("berth run --mem 20GiB -- bash -c 'exec 200>&-; hog 19GiB %[1]s %[1]s &'", forever).exits(0).says("left 1 process running")
	m.sh("berth run --no-wait --mem 20GiB -- true").exits(124)
	id := regexp.MustCompile(`berth cancel (\w+)`).FindStringSubmatch(first.stderr())[1]
	m.sh("berth cancel %s", id).exits(0).says("cancelled")
	m.sh("berth run --no-wait --mem 20GiB -- hog 19GiB 0").exits(0)
}

// The command kills its wrapper as soon as it can, which is often before its pid is recorded.
func TestAWrapperKilledAtTheFork(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	source := `#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(void) { kill(getppid(), SIGKILL); close(200); printf("%d %s ready\n", getpid(), getenv("BERTH_LEASE")); fflush(stdout); pause(); }`
	check(t, os.WriteFile(m.path("killer.c"), []byte(source), 0o644))
	m.sh("cc -static -o killer killer.c").exits(0)
	for range scaled(10, 100) {
		m.hold("bystander", "--devices cpu") // none of its processes may keep a dead claim alive
		s := m.sh("exec berth run --mem 20GiB -- ./killer").says("ready")
		s.status()
		words := strings.Fields(s.stdout())
		m.sh("berth run --no-wait --mem 20GiB -- true").exits(124)
		m.sh("berth cancel %s", words[1]).exits(0).neverSaid("already ended")
		if alive(testenv.Must(strconv.Atoi(words[0]))) {
			t.Fatal("the command outlived berth cancel")
		}
	}
}

func TestAClaimOutlivesItsDirectory(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.hold("first", "--mem 20GiB").says("started")
	for range 5 {
		m.sh("rm -rf ledger; berth run --no-wait --mem 20GiB -- true").exits(124)
	}
}

func TestMemAutoLearnsFromTheSameCommand(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	check(t, os.WriteFile(m.path("train"), []byte("#!/bin/sh\nexec hog 4720MiB 0.5"), 0o755))
	m.sh("berth run --mem auto -- ./train").exits(0).says("chose a whole GPU")
	m.sh("berth run --mem auto -- ./train").exits(0).says("chose 5.5 GiB: the same command peaked at 5.0 GiB")
}

func TestASweepPacksOnceAPeakHasSettled(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.sh("berth run --mem auto --group g --param seed=1,2,3,4 -- sh -c 'exec hog 4GiB %s' {seed}", forever).exits(0)
	testenv.Eventually(t, "all four to run at once", func() bool {
		running := 0
		for _, e := range m.endings() {
			if e.State == "running" {
				running++
			}
		}
		return running == 4
	})
	m.sh("berth cancel --group g").exits(0)
}

func TestAJobThatRanShortIsRunAgainWithMore(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.sh("berth run --mem auto -- hog 1GiB 0.5").exits(0)
	m.sh("berth wait $(berth run --detach --name auto --enforce driver --mem auto -- hog 9GiB 0)").exits(0)
	m.sh("berth wait $(berth run --detach --name huge --enforce driver --mem auto -- hog 30GiB 0)").exits(1)
	m.sh("berth run --name retried --retries 1 --enforce driver --mem 4GiB -- hog 5GiB 0").exits(0).says("with a claim of 6.0 GiB")
	m.sh("berth wait $(berth run --detach --name broken --mem auto -- hog nonsense)").exits(2)
	if auto, huge, broken := m.ending("auto"), m.ending("huge"), m.ending("broken"); auto.Attempts < 2 || auto.Claim < 9*size.GiB ||
		huge.Cause != "out_of_memory" || huge.Attempts < 2 || broken.Attempts != 1 {
		t.Errorf("got %+v, %+v and %+v", auto, huge, broken)
	}
}

func TestAJobThatRanShortMovesToALargerGPU(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB,40GiB")
	for i, c := range []struct {
		flags, need string
		status      int
	}{{"--mem auto", "30GiB", 0}, {"--mem auto", "39GiB", 0}, {"--retries 1", "30GiB", 0}, {"--mem auto", "41GiB", 1}} {
		id := m.sh("mkdir %d; cd %[1]d; berth run --detach --devices 0,1,2 %s -- hog %s 0", i, c.flags, c.need).exits(0).word()
		m.sh("berth wait %s", id).exits(c.status)
		if j := m.ls(id)[0]; j.Attempts < 2 || j.Devices[0] != "cuda:2" {
			t.Errorf("with %s, a job of %s ended as %#v", c.flags, c.need, j)
		}
	}
}

// Jobs of three users, of which every fifth takes several times its claim. bench/claims counts the
// failures under the other modes, which depend on the machine's speed.
func TestLiarsCannotHarmOthersUnderTheDriversLimit(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB,24GiB", true)
	rng := rand.New(rand.NewPCG(5, 6))
	lies := func(i int) bool { return i%5 == 4 }
	shells := make([]*shell, scaled(25, 200))
	for i := range shells {
		claim := 2 + rng.IntN(9)
		takes := claim
		if lies(i) {
			claim, takes = 2+rng.IntN(3), 8+rng.IntN(8)
		}
		shells[i] = m.as(&labUsers[i%3], "berth run --enforce driver --mem %dGiB -- hog %dMiB %.3f %.3f",
			claim, takes<<10-600, rng.Float64()/5, rng.Float64()/5)
	}
	for i, s := range shells {
		if lies(i) {
			s.exits(1).says("ran out of memory")
		} else {
			s.exits(0)
		}
	}
}

func TestALiarInHostMemory(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	kills := m.limit(512)
	honest := m.sh("berth run --mem 350MiB -- sh -c 'read line; dd if=/dev/zero of=/dev/null bs=300M count=1'").says("started")
	m.sh("berth run --name liar --mem 50MiB -- sh -c 'dd if=/dev/zero bs=300M count=1 | sleep %s'", forever).exits(137)
	honest.send().exits(0)
	m.expectCause("liar", "over_claim")
	if kills() > 0 {
		t.Error("the kernel killed a process")
	}
}
