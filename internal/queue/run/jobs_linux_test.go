package run

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/testenv"
)

// A listed job is one of berth ls --json.
type listed struct {
	ID, Name, Group, State, Cause, Dir, Host, Log string
	Status                                        *int
	Command, Devices                              []string
	Attempts                                      int
	Claim                                         int64 `json:"claim_bytes"`
}

// String gives "failed exit 3".
func (j listed) String() string {
	s := strings.TrimSpace(j.State + " " + j.Cause)
	if j.Status != nil {
		s += fmt.Sprint(" ", *j.Status)
	}
	return s
}

func (m *machine) lsAs(u *user, flags string) []listed {
	m.t.Helper()
	var out struct{ Jobs []listed }
	check(m.t, json.Unmarshal([]byte(m.as(u, "berth ls --json %s", flags).exits(0).stdout()), &out))
	return out.Jobs
}

func (m *machine) ls(flags ...string) []listed {
	m.t.Helper()
	return m.lsAs(nil, strings.Join(flags, " "))
}

// are checks the states of some jobs, as in "[done 0 blocked]".
func (m *machine) are(want string, flags ...string) {
	m.t.Helper()
	if got := fmt.Sprint(m.ls(flags...)); got != want {
		m.t.Fatalf("ls %s gives %s; want %s", flags, got, want)
	}
}

func (m *machine) become(want string, flags ...string) {
	m.t.Helper()
	testenv.Eventually(m.t, fmt.Sprint(flags, " to be ", want), func() bool { return fmt.Sprint(m.ls(flags...)) == want })
}

func (m *machine) detach(format string, args ...any) string {
	m.t.Helper()
	return m.sh("berth run --detach "+format, args...).exits(0).word()
}

func (m *machine) read(name string) string {
	data, _ := os.ReadFile(m.path(name))
	return strings.Join(strings.Fields(string(data)), " ")
}

// storeHolds reports whether any file of the store has a text in it.
func (m *machine) storeHolds(text string) bool {
	return m.sh("grep -rq %s home/.local/state", text).status() == 0
}

// boot makes later shells see a host name and a boot of their own. Earlier ones keep theirs.
func (m *machine) boot(host, id string) {
	runtime.LockOSThread() // for good, since the namespaces are this thread's
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWUTS); err != nil {
		m.t.Skipf("cannot make a namespace: %v", err)
	}
	check(m.t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	check(m.t, os.WriteFile(m.path("boot-"+id), []byte(id+"\n"), 0o644))
	const bootID = "/proc/sys/kernel/random/boot_id"
	_ = unix.Unmount(bootID, 0) // the last one's
	check(m.t, unix.Mount(m.path("boot-"+id), bootID, "", unix.MS_BIND, ""))
	check(m.t, unix.Sethostname([]byte(host)))
}

func TestEveryJobIsRemembered(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.sh(`echo 'exit $2' >train.sh; berth run --mem 2GiB -- sh train.sh "a b" 3`).exits(3)
	m.sh("berth run --mem 99GiB -- true").exits(125)
	all := m.ls()
	j := all[0]
	if len(all) != 1 || j.String() != "failed exit 3" || j.Name != "train.sh" || j.Dir != m.dir || j.Claim != 2<<30 || j.Log != "" ||
		!slices.Equal(j.Command, []string{"sh", "train.sh", "a b", "3"}) || !slices.Equal(j.Devices, []string{"cuda:0"}) {
		t.Errorf("ls gives %#v", all)
	}
	m.sh("berth show %s", j.ID).exits(0).says("sh train.sh 'a b' 3").says("--mem 2.0GiB").says("cuda:0")
	m.sh("berth retry --failed").exits(0).says("left out 1 job")
	m.sh("echo 'echo $WHO' >train.sh; WHO=me berth retry %s && berth wait %[1]s && berth logs %[1]s", j.ID).exits(0).says("this shell's").says("me\n")
	m.sh("HOME=/dev/null berth run -- echo ran").prints("ran").says("will not know")
	m.sh("berth ls --state nonsense").exits(2).says("blocked")
}

func TestASweep(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	const job = `--param n=1,2,3,4 --param 'code=0,3' --name 'r{n}' -- sh -c 'mkdir one && rmdir one && [ -e fixed ] || { echo "bad $0 $KEY{x}"; exit $1; }' {n} {code}`
	m.sh("berth run --dry-run %s | wc -l", job).prints("8")
	m.sh("berth run --param m=1,2 %s", job).exits(125).says("--param m is not used")
	m.are("[]")
	ids := strings.Fields(m.sh("KEY=v SECRET=hunter2 berth run --group g --max-running 1 --mem 1GiB %s", job).exits(0).stdout())
	report := m.detach("--after g --mem 1GiB -- true")
	anyway := m.detach("--after-any g --mem 1GiB -- true")
	last := m.detach("--after %s --mem 1GiB -- true", report)
	m.sh("berth wait --group g").exits(3)
	m.sh("berth wait %s", last).exits(125).says("did not run")
	m.sh("berth wait %s", anyway).exits(0)
	m.are("[failed exit 3 failed exit 3 failed exit 3 failed exit 3]", "--group g --failed")
	m.are("[failed dependency failed dependency]", report, last)
	if out := m.sh("berth ls; berth show %s; berth show --json %[1]s", ids[1]).exits(0).stdout(); len(ids) != 8 ||
		!strings.Contains(out, "8 jobs: 4 done, 4 failed") || !strings.Contains(out, "| bad 1 v{x}") || strings.Contains(out, "hunter2") {
		t.Errorf("%d ids, and the listing is\n%s", len(ids), out)
	}
	if !m.storeHolds("hunter2") {
		t.Error("the failed jobs have lost their environment")
	}

	m.touch("fixed")
	m.sh("berth retry --group g --failed --mem 99GiB").exits(1).says("can never fit")
	m.sh("cd / && berth retry --group g --failed --mem 2GiB | wc -l").prints("6")
	m.sh("berth wait --all").exits(0)
	if j := m.ls(ids[1])[0]; j.Attempts != 2 || j.Claim != 2<<30 || j.Name != "r1" || m.storeHolds("hunter2") {
		t.Errorf("after the retry the job is %#v, or its environment is still kept", j)
	}
	testenv.Eventually(t, "the dispatcher to leave", func() bool { return len(m.helpers("")) == 0 })
}

func TestCommandsFromAFile(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.sh(`printf '# c\r\necho 1 >>out\r\n\r\necho 2 >>out\r\necho 3 >>out' | berth run --from - | xargs berth wait`).exits(0)
	if got := m.read("out"); got != "1 2 3" {
		t.Errorf("the jobs wrote %q", got)
	}
	m.sh("berth run --from nowhere").exits(125).says("no such file")
}

func TestMaxRunningAndHolds(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	m.sh("berth run --group g --max-running 2 --param i=1,2,3,4 -- sh -c '%s'", until("go{i}")).exits(0)
	m.become("[running running waiting waiting]", "--group g")
	if n := len(m.jobs()); n != 2 {
		t.Errorf("%d jobs are in the ledger; want the two that run", n)
	}
	m.sh("berth hold %s", m.ls()[0].ID).exits(1).says("only a job that waits")
	m.sh("berth hold --group g | wc -l").prints("2")
	m.touch("go1")
	m.become("[done 0 running held held]", "--group g")
	m.sh("berth release --all").exits(0)
	m.become("[done 0 running running waiting]", "--group g")
	m.sh("berth cancel --group g").exits(0)
	m.are("[done 0 cancelled signal 143 cancelled signal 143 cancelled 143]", "--group g")
}

func TestABlockedJobHoldsNoRoom(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	first := m.hold("first", "--mem 1GiB").says("started")
	id := m.ls()[0].ID
	after := m.detach("--after %s --mem 22GiB -- true", id)
	attached := m.sh("berth run --after %s --mem 1GiB -- echo ran", after).says("waiting for job")
	m.are("[running blocked blocked]")
	m.sh("berth run --no-wait --mem 20GiB -- true").exits(0)
	first.send().exits(0)
	attached.prints("ran")
	m.sh("berth run --detach --after nothing -- true").exits(125).says("no job or group")
}

func TestRetries(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	const third = `sh -c 'echo >>$0; echo try; [ $(wc -l <$0) = 3 ]'`
	m.sh("berth run --retries 5 -- %s a | wc -l", third).prints("3").says("trying again, 2 of 5")
	enough, tooFew := m.detach("--retries 2 -- %s b", third), m.detach("--retries 1 -- %s c", third)
	m.sh("berth wait %s %s", enough, tooFew).exits(1)
	m.sh("berth logs %s | grep -c ^try", enough).prints("3")
	m.sh(`berth show --json %s | grep -c '"status": 1'`, enough).prints("2")
	m.are("[done 0 failed exit 1]", enough, tooFew)

	cancelled := m.detach(`--retries 9 -- sh -c 'trap "exit 1" TERM; echo up; %s'`, until("never"))
	m.sh("berth logs -f %s", cancelled).says("up")
	m.sh("berth cancel %s", cancelled).exits(0)
	m.are("[cancelled exit 1]", cancelled)
	m.sh("exec berth run --retries 9 -- sh -c 'echo up; exec sleep %s'", forever).says("up").signal(syscall.SIGTERM).exits(143)
}

func TestTimeLimits(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.sh("berth run --time 50ms -- sleep %s", forever).exits(143).says("time limit")
	m.are("[failed time_limit 143]")
	check(t, os.WriteFile(m.path("berth.toml"), []byte("default_time = \"100ms\"\nmax_time = \"1h\"\n"), 0o644))
	m.sh("BERTH_CONFIG=$PWD/berth.toml berth run --time 2h -- true").exits(125).says("1h")
	id := m.sh("BERTH_CONFIG=$PWD/berth.toml berth run --detach -- sleep %s", forever).exits(0).word()
	m.sh("berth wait %s", id).exits(143).says("time limit")

	m.hold("all", "").says("started")
	m.sh("berth wait $(berth run --detach --timeout 20ms -- true)").exits(124)
	m.sh("berth wait --timeout 10ms $(berth run --detach -- true)").exits(124).says("the jobs go on")
}

func TestPriorityAndRAM(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	gate := m.hold("gate", "").says("started")
	for _, priority := range []int{0, -1, 5, 0} {
		m.detach("--priority %d -- sh -c 'echo %[1]d >>order'", priority)
	}
	gate.send().exits(0)
	m.sh("berth wait --all").exits(0)
	if got := m.read("order"); got != "5 0 0 -1" {
		t.Errorf("the order was %s", got)
	}

	m.limit(1024)
	m.sh("berth run --mem 1GiB --ram 2GiB -- true").exits(125).says("can never fit")
	first := m.hold("first", "--mem 1GiB --ram 600MiB").says("started")
	second := m.detach("--mem 1GiB --ram 600MiB -- true")
	m.are("[waiting]", second)
	first.send()
	m.sh("berth wait %s", second).exits(0)
}

func TestAPreemptibleJobGivesWayAndComesBack(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	id := m.detach("--preemptible -- sh -c '%s'", until("go"))
	urgent := m.hold("urgent", "").says("started")
	m.become("[waiting]", id)
	m.touch("go")
	urgent.send().exits(0)
	m.sh("berth wait %s && berth show %[1]s", id).exits(0).says("(preempted)")
	m.sh("berth run --preemptible -- true").exits(125).says("needs --detach")
}

func TestLogsOnlyGrow(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	id := m.detach("-q -- sh -c 'echo one; echo two >/dev/stderr; echo $PYTHONUNBUFFERED >/dev/stdout; (%s; echo late) &'", until("go"))
	m.sh("berth wait %s && berth logs %[1]s | grep -v ^berth:", id).prints("one\ntwo\n1")
	m.touch("go")
	testenv.Eventually(t, "a leftover's output", func() bool { return m.sh("berth logs --tail 1 %s", id).exits(0).word() == "late" })
}

func TestAJobKeepsItsSubmittersSettings(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	gate := m.hold("gate", "").says("started")
	m.detach("-- true") // the dispatcher has other settings
	id := m.sh(`umask 027; ulimit -n 100; mkdir in; cd in; V=$(printf 'a\377\tb') nice -n 3 berth run -q --detach -- sh -c 'echo $(umask; ulimit -n; nice; basename $PWD; printf %%s "$V$0" | od -An -tx1)' "$(printf '\376')"`).exits(0).word()
	gate.send()
	m.sh("berth logs -f %s", id).prints(fmt.Sprintf("0027 100 %s in 61 ff 09 62 fe", m.sh("nice -n 3 nice").exits(0).word()))
}

func TestWaitingJobsAreRecords(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	gate := m.hold("gate", "").says("started")
	m.sh("seq 2000 | sed 's/.*/true/' | berth run --group many --from - >/dev/null").exits(0)
	m.sh("berth run --group few --param i=1,2,3 -- sh -c 'echo {i} >>ran'").exits(0)
	m.sh("berth cancel --group many").exits(0).says("cancelled 2000 jobs")
	helpers := m.helpers("")
	if len(helpers) != 1 {
		t.Fatalf("%d processes wait; want the dispatcher alone", len(helpers))
	}
	kill(t, helpers[0])
	gate.send().exits(0) // which starts another
	testenv.Eventually(t, "the jobs to run", func() bool { return m.read("ran") == "1 2 3" })
}

func TestManyJobsThatCannotStartDoNotHideOneThatCan(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"", "--mem $((1000+i))MiB"} { // one kind of request, and forty
		m := newMachine(t, "24GiB,24GiB")
		m.hold("gate", "--devices 0").says("started")
		m.sh("for i in $(seq 40); do berth run --group g$i --devices 0 %s -- true; done", flags).exits(0)
		m.sh("berth wait $(berth run --detach --devices 1 -- true)").exits(0)
	}
}

func TestARestart(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.boot("box", "first")
	m.sh("berth run --group g --param i=1,2 -- sh -c ': {i}; %s'", until("go")).exits(0)
	m.become("[running waiting]")
	m.powerOff()
	m.boot("box", "second")
	m.are("[lost reboot held reboot]")
	m.sh("berth ls").exits(0).says("berth retry --lost").says("berth release --all")
	m.sh("berth wait --group g").exits(125).says("box has restarted")
	m.touch("go")
	m.sh("berth retry --lost && berth release --all && berth wait --group g").exits(0)
}

func TestAShutdownLeavesJobsLostAndNotFailed(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.sh(`printf '#!/bin/sh\necho stopping; exit 1\n' >bin/systemctl; chmod +x bin/systemctl`).exits(0)
	m.sh("berth run --retries 3 --param i=1 -- sh -c 'echo up{i}; exec sleep %s'", forever).exits(0)
	m.sh("berth logs -f %s", m.ls()[0].ID).says("up1")
	check(t, syscall.Kill(m.await("sh", ledger.Running).Owner.PID, syscall.SIGTERM))
	m.become("[lost reboot]")
}

func TestAHomeSharedBetweenMachines(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.boot("far", "far")
	running, waiting := m.detach("-- sh -c '%s'", until("go")), m.detach("-- false")
	m.boot("near", "near")
	m.env = append(m.env, ledger.EnvDir+"="+m.path("near"))
	m.are("[running waiting]")
	m.sh("berth ls").exits(0).says("far cuda:0")
	m.sh("berth cancel %s", running).exits(1).says("running on far").says("cancel it there")
	m.sh("berth hold %s", waiting).exits(1).says("on far")
	m.sh("berth cancel --all").exits(0).says("no unfinished job")
	m.touch("go")
	m.sh("berth wait %s %s", running, waiting).exits(1)
	m.sh("berth retry %s >/dev/null && berth wait %[1]s; berth show %[1]s | grep -cE '^(1 +far|2 +near) '", waiting).prints("2")
}

func TestAnAllocationHasItsOwnDispatcher(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB")
	in := func(job, gpu int) string {
		return fmt.Sprintf("export SLURM_JOB_ID=%d SLURM_CPUS_ON_NODE=2 SLURM_JOB_GPUS=%d CUDA_VISIBLE_DEVICES=%[2]d;", job, gpu)
	}
	m.sh("%s berth run --group g --param i=1,2 -- sh -c 'echo $SLURM_JOB_ID:$CUDA_VISIBLE_DEVICES >>ran; : {i}; %s'", in(7, 1), until("go")).exits(0)
	m.become("[running waiting]")
	testenv.Eventually(t, "the job to write", func() bool { return m.read("ran") != "" })
	for _, pid := range slices.Concat(m.helpers(DispatchCommand), m.helpers(WrapCommand)) {
		_ = syscall.Kill(pid, syscall.SIGTERM) // as SLURM does at the time limit
	}
	m.become("[lost held]")
	m.touch("go")
	m.sh("CUDA_VISIBLE_DEVICES= berth release --group g").exits(1).says("needs a GPU")
	m.sh("%s berth retry --group g && berth release --group g && berth wait --group g", in(8, 0)).exits(0).says("moving 1 job here")
	if got := m.read("ran"); got != "7:1 8:0 8:0" {
		t.Errorf("the jobs ran in %s", got)
	}
}

func TestAContainersJobsAreHeldWhenItEnds(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	if m.sh("unshare -pf --mount-proc true").status() != 0 {
		t.Skip("cannot make a PID namespace")
	}
	container := m.sh(`unshare -pf --mount-proc sh -c 'berth run --max-running 1 --param i=1,2 -- sh -c ": {i}; %s"; read line'`, until("go"))
	m.become("[running waiting]")
	container.send().exits(0)
	m.become("[lost held]")
	m.touch("go")
	m.sh("berth retry --lost && berth release --all && berth wait --all").exits(0)
	m.are("[done 0 done 0]")
}

func TestAJobDetachedInsideAnother(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB")
	outer := m.sh(`berth run --name outer --devices 0 -- sh -c 'berth run --group g --mem 20GiB --param i=1,2,3 -- sh -c ": {i}; %s"; read line'`, until("go"))
	m.become("[running running waiting]", "--group g")
	if inner := m.ls("--group g"); inner[0].Devices[0] == inner[1].Devices[0] {
		t.Errorf("both jobs are on %s", inner[0].Devices)
	}
	m.sh("berth cancel %s", m.await("outer", ledger.Running).ID).exits(0)
	outer.exits(143)
	m.are("[running running waiting]", "--group g")
	m.touch("go")
	m.sh("berth wait --group g").exits(0)
}

func TestALimitOnProcesses(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "", true)
	ann := &user{61010, "022"}
	m.as(ann, `exec bash -c 'ulimit -u 120; berth run --group g --max-running 99 --param i=$(seq -s, 16) -- sh -c ": {i}; exec sleep 0.3" && berth wait --group g'`).exits(0)
	logs, _ := filepath.Glob(m.path("home61010/.local/state/berth/logs/*.log"))
	if s := m.sh("cat %s", strings.Join(logs, " ")).exits(0); len(logs) != 16 || strings.Contains(s.stdout(), "goroutine") {
		t.Errorf("%d logs:\n%s", len(logs), s.stdout())
	}
}

func TestOthersSeeOnlyTheScript(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB", true)
	m.as(&labUsers[0], `echo 'sleep %s' >train.sh; berth run --group hunter1 --param p=hunter2,hunter3 -- sh train.sh {p}`, forever).exits(0)
	m.await("train.sh", ledger.Waiting)
	if s := m.as(&labUsers[1], "berth top --json; cat $(find ledger home* -type f 2>/dev/null); true").exits(0); strings.Contains(s.stdout(), "hunter") {
		t.Errorf("another user sees\n%s", s.stdout())
	}
}

func TestShellWord(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	for _, word := range []string{"plain", "", "a b", "it's", "$(x)", "é", "a\nb\x1b[2J'\\\xff1"} {
		m.env = append(m.env, "LINE=printf %s. "+ShellWord(word))
		if got := m.sh(`bash -c "$LINE"`).exits(0).stdout(); got != word+"." {
			t.Errorf("%q came back as %q", word, got)
		}
	}
}
