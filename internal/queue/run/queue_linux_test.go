package run

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/system/proc"
	"github.com/berth/berth/internal/testenv"
)

// forever is how long a hog works, in seconds: until the test ends it.
const forever = "1000000"

func TestRefusalsComeBeforeAnyWaiting(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,8GiB")
	m.hold("all", "--gpus 2")
	m.await("all", ledger.Running)
	for _, c := range []struct {
		line   string
		status int
		says   string
	}{
		{"berth run", 125, "no command"},
		{"berth run --nonsense -- true", 125, "berth run --help"},
		{"berth run --memory=8G -- true", 125, "try --mem;"},
		{"berth run -mem 8G -- true", 125, "try --mem;"},
		{"berth run --gpu 1 -- true", 125, "try --gpu-mem or --gpus;"},
		{"berth run --no_wait -- true", 125, "try --no-wait;"},
		{"berth run --mem 20 -- true", 125, "--mem 20GiB"},
		{"berth run --gpu-mem 8000 -- true", 125, "--mem 8000MiB"},
		{"berth run --mem 0 -- true", 125, "give a unit"},
		{"berth run --mem lots -- true", 125, "lots"},
		{"berth run --mem 25GiB -- true", 125, "can never fit"},
		{"berth run --mem 24GiB -- true", 125, "can never fit"}, // the driver keeps some
		{"berth run --mem 20GiB --headroom 0.5 -- true", 125, "after headroom"},
		{"berth run --mem 10GiB --gpus 2 -- true", 125, "can never fit"},
		{"berth run --mem 10GiB --devices 1 -- true", 125, "can never fit"},
		{"berth run --gpus 3 -- true", 125, "can never fit"},
		{"berth run --gpus 0 -- true", 125, "--devices cpu"},
		{"berth run --gpus all -- true", 125, "a number of GPUs"},
		{"berth run --gpus 0,1 -- true", 125, "--devices 0,1"},
		{"berth run --gpus 010 -- true", 125, "asks for 10,"},
		{"berth run --mem -- true", 125, "not a size"},
		{"berth run --name --mem 8GiB -- true", 125, "without its value"},
		{"berth run --name my run-7 -- true", 125, `"run-7" stands before --`},
		{"berth run --devices 0, 1 -- true", 125, "with a space"},
		{"berth run --expandable-segments true python train.py", 125, "after ="},
		{"berth run --detach False -- true", 125, "after ="},
		{"berth run --no-wait echo -- x", 124, "no room now"},
		{"berth run -- no-such-command -- x", 127, "command not found"},
		{"CUDA_VISIBLE_DEVICES=1 berth run --devices 1 -- true", 125, "count within CUDA_VISIBLE_DEVICES"},
		{"berth run --mem 20GiB --headroom 50% -- true", 125, "after headroom"},
		{"berth run --headroom 2GiB -- true", 125, "such as 0.1"},
		{"berth run --headroom 10 -- true", 125, "such as 0.1"},
		{"berth run --headroom NaN -- true", 125, "such as 0.1"},
		{"berth run --timeout soon -- true", 125, "such as 90s"},
		{"berth run --timeout -1s -- true", 125, "negative"},
		{"berth run --devices 2 -- true", 125, "cuda:0, cuda:1"},
		{"berth run --devices '' -- true", 125, "empty"},
		{"berth run --devices 0,cuda:0 -- true", 125, "twice"},
		{"berth run --devices cpu,0 -- true", 125, "mixes"},
		{"berth run --devices cpu --gpus 1 -- true", 125, "drop one"},
		{"berth run --devices cpu --mem 900TiB -- true", 125, "can never fit"},
		{"berth run --cap -- true", 125, "needs --mem"},
		{"berth run --cap --mem 1GiB -- true", 125, "more than that"},
		{"berth run --mem 4GiB -- no-such-command", 127, "command not found"},
		{"berth run --mem 4GiB -- /etc/passwd", 126, "chmod"},
		{"berth run --mem 4GiB --no-wait -- true", 124, "no room now"},
		{"berth run --mem 4GiB --timeout 0 -- true", 124, "no room now"},
		{"berth run --mem 4GiB --timeout 10ms -- true", 124, "gave up after 10"},
		{"berth run --detach --mem 25GiB -- true", 125, "can never fit"},
		{"berth run --detach --no-wait -- true", 124, "no room now"},
		{"berth run --detach -- no-such-command", 127, "command not found"},
		{"CUDA_VISIBLE_DEVICES= berth run --gpus 1 -- true", 125, "there is no GPU"},
		{"CUDA_VISIBLE_DEVICES= berth run --devices 0 -- true", 125, "there is no GPU"},
		{"CUDASIM_FAIL=cuInit:1+:SYSTEM_DRIVER_MISMATCH,nvmlInit_v2:1+:LIB_RM_VERSION_MISMATCH berth run -- true", 125, "does not work"},
		{"BERTH_LEDGER_DIR=/dev/null/x berth run --mem 1GiB -- true", 125, "BERTH_LEDGER_DIR"},
	} {
		if s := m.sh("%s", c.line).exits(c.status).says(c.says); s.stdout() != "" {
			t.Errorf("%s printed %q", c.line, s.stdout())
		}
	}
	m.are("[running failed time_limit 124]") // only the one that waited has left a record
}

func TestWithoutAGPU(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	m.sh("echo in | berth run -- cat").prints("in").says("no GPU").says("started on cpu")
	m.sh("berth run --mem 1MiB sh -c 'exit 3' --mem 2").exits(3).says("claims host memory").says("exit 3 after")
	m.sh("berth run -- sh -c 'kill -KILL $$'").exits(137).says("exit 137 (SIGKILL)")
	m.sh("berth run -q --devices CPU -- true 2>&1").prints("")
	m.sh("BERTH_LEDGER_DIR=/dev/null/x berth run -- echo ran").prints("ran").says("claims nothing")
	m.sh("berth run -- echo 'a\033[2Jb' >/dev/null 2>&1 && berth run -- 'a\033[2Jb'").exits(127).says(`a\x1b[2Jb`)
	// Messages to a pipe that nobody reads do not end the job.
	m.sh("mkfifo p; exec 3<>p 4>p 3<&-; berth run -- echo ran 2>&4").prints("ran")
	// The number that shell scripts like to lock stays the caller's.
	m.sh(`echo mine >f; bash -c 'berth run -- bash -c "cat <&200" 200<f'`).prints("mine")
	m.sh(`bash -c 'berth run -- bash -c "cat <&3; cat <&202; cat <&203; cat <&700" 3<f 202<f 203<f 700<f | uniq -c'`).prints("4 mine")
	m.sh(`bash -c 'exec 99<f; ulimit -n 64; berth run -- cat /dev/fd/99'`).prints("mine")
	m.sh("ulimit -n 64; berth run -- sh -c 'ulimit -n'").prints("64")
}

func TestTheChildsEnvironment(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,16GiB,80GiB")
	gpus := m.gpus()
	for flags, want := range map[string]string{
		"--mem 1GiB":                     gpus[1].UUID,
		"--mem 1GiB --disperse":          gpus[2].UUID,
		"--mem 30GiB":                    gpus[2].UUID,
		"--mem 1GiB --devices 2,1":       gpus[2].UUID,
		"--gpus 2 --devices 'cuda:2, 0'": gpus[2].UUID + "," + gpus[0].UUID,
		"--gpus 2 --devices 1-2":         gpus[1].UUID + "," + gpus[2].UUID,
		"--devices " + gpus[1].UUID:      gpus[1].UUID,
		"--devices 2 --indices":          "2",
		"--device cuda:1":                gpus[1].UUID,
		"--devices cpu":                  "",
	} {
		m.sh("berth run --indices=false %s -- printenv CUDA_VISIBLE_DEVICES", flags).prints(want)
	}

	// However berth's own view is narrowed and ordered, the child lands on the card that was claimed.
	bus := func(s *shell) string { return s.exits(0).word()[strings.LastIndex(s.word(), " "):] }
	for _, view := range []string{
		"unset CUDA_DEVICE_ORDER;",
		"unset CUDA_DEVICE_ORDER; CUDA_VISIBLE_DEVICES=2,1",
		"unset CUDA_DEVICE_ORDER; CUDA_VISIBLE_DEVICES=" + gpus[2].UUID,
		"CUDA_VISIBLE_DEVICES=2,0",
	} {
		want := bus(m.sh("%s hog 1MiB 0", view))
		for _, command := range []string{"--indices=false -- hog 1MiB 0", `-- sh -c '[ "$CUDA_VISIBLE_DEVICES" -ge 0 ] && hog 1MiB 0'`} {
			if got := bus(m.sh("%s berth run --devices 0 %s", view, command)); got != want {
				t.Errorf("%s berth run %s ran on%s; want%s", view, command, got, want)
			}
		}
	}

	const show = `-- sh -c 'echo "${PYTORCH_CUDA_ALLOC_CONF-unset} ${PYTORCH_ALLOC_CONF-unset}"'`
	m.sh("berth run --mem 8GiB %s", show).prints("unset unset")
	m.sh("PYTORCH_CUDA_ALLOC_CONF='a: b' PYTORCH_ALLOC_CONF=c:d berth run --mem 8GiB %s", show).prints("a: b c:d")
	m.sh("berth run --expandable-segments=false %s", show).prints("expandable_segments:False unset")
	m.sh("berth run --mem 8GiB --cap --devices cpu --no-wait %s || [ $? -ge 124 ]", show).exits(0).says("no effect")
	var fraction float64
	_, err := fmt.Sscanf(m.sh("berth run --mem 8GiB --cap --gpus 2 --devices 0,2 %s", show).exits(0).word(), "per_process_memory_fraction:%g", &fraction)
	if gib := fraction * 80; err != nil || gib > 7.05 || gib < 6.9 {
		t.Errorf("the cap is %v GiB on the larger GPU (%v); want 7", gib, err)
	}
}

func TestSixteenJobsThatAllocateLate(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB")
	var jobs []*shell
	for range 16 {
		jobs = append(jobs, m.sh(`exec berth run --mem 10GiB -- sh -c 'echo begun; read go; exec hog 9GiB %s'`, forever))
	}
	for len(jobs) > 0 {
		var begun, waiting []*shell
		testenv.Eventually(t, "four jobs to run and the rest to wait", func() bool {
			begun, waiting = nil, nil
			for _, s := range jobs {
				if s.stdout() != "" {
					begun = append(begun, s)
				} else if strings.Contains(s.stderr(), "waiting, ") {
					waiting = append(waiting, s)
				}
			}
			return len(begun) >= 4 && len(begun)+len(waiting) == len(jobs)
		})
		for _, s := range begun {
			s.send().says("holds 9GiB")
		}
		if len(begun) != 4 || slices.ContainsFunc(waiting, func(s *shell) bool { return s.stdout() != "" }) {
			t.Fatal("more than four jobs run")
		}
		for _, s := range begun {
			s.signal(syscall.SIGTERM).exits(143)
		}
		jobs = waiting
	}
}

func TestUsedMemoryIsCountedOnce(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.env = append(m.env, "CUDASIM_CONTEXT=0")
	m.sh("berth run --mem 8GiB -- hog 6GiB %s", forever).says("holds")
	m.await("hog", ledger.Running)
	m.sh("hog 4GiB %s", forever).says("holds")
	// 24 less the claim of 8, the outsider's 4 and the driver's 384 MiB.
	m.sh("berth run --no-wait --mem 11904MiB -- true").exits(0)
	m.sh("berth run --no-wait --mem 11905MiB -- true").exits(124).says("best is 11.6 GiB (1.0 MiB short) on cuda:0")
	m.sh("berth run --no-wait --mem 10GiB --headroom 0.1 -- true").exits(124)
}

func TestOrderOfPreference(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB,24GiB,24GiB")
	m.sh("CUDA_VISIBLE_DEVICES=1 hog 22GiB %s", forever).says("holds")
	for _, want := range []string{"cuda:0", "cuda:3", "cuda:2"} {
		m.hold("j", "--mem 20GiB --devices 0,1,3,2").says("started on " + want)
	}
	m.hold("j", "--mem 20GiB --devices 0,1,3,2").says("waiting, 1st in line: need 20.0 GiB, best is")
}

func TestWholeGPUs(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB,24GiB")
	m.sh("CUDA_VISIBLE_DEVICES=0 hog 1MiB %s", forever).says("holds")
	small := m.hold("small", "--mem 1GiB --devices 1").says("started")
	m.hold("whole", "").says("started on cuda:2")
	m.sh("berth run --no-wait --mem 1MiB --devices 2 -- true").exits(124)
	next := m.hold("next", "").says("need an idle GPU").says("without --mem")
	small.send().exits(0)
	next.says("started on cuda:1 after")
}

func TestAnOverdueJobIsNotPassed(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB")
	check(t, os.WriteFile(m.path("berth.toml"), []byte(`max_wait = "1ms"`), 0o644))
	m.env = append(m.env, "BERTH_CONFIG="+m.path("berth.toml"))
	first := m.hold("first", "--mem 4GiB").says("started")
	large := m.hold("large", "--mem 22GiB --gpus 2").says("1st in line")
	later := m.hold("later", "--mem 4GiB").says("2nd in line").says("kept for job")
	first.send().exits(0)
	large.says("started on cuda:")
	m.await("later", ledger.Waiting)
	large.send().exits(0)
	later.says("started")
}

func TestASliceIsADevice(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "80GiB:20GiB")
	m.sh("berth run --mem 30GiB -- true").exits(125).says("can never fit")
	m.sh("berth run --mem 10GiB -- sh -c 'echo $CUDA_VISIBLE_DEVICES; hog 9GiB 0'").exits(0).says("MIG-")
}

func TestUnifiedMemoryIsOnePool(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "128GiB")
	m.env = append(m.env, "CUDASIM_QUIRKS=unified")
	m.hold("gpu", "--mem 32MiB").says("started on cuda:0")
	m.hold("host", "--mem 16MiB --devices cpu").says("started on cpu")
	if top := m.sh("berth top --json").exits(0).stdout(); strings.Count(top, fmt.Sprint(`"claimed_bytes": `, 48<<20)) != 2 {
		t.Errorf("the GPU and the host should each count both claims:\n%s", top)
	}
}

func TestPeakAndWarning(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	// The hog is an orphan, and still part of the job.
	s := m.sh("berth run --mem 2GiB -- sh -c '(hog 12GiB %s &); read line'", forever).says("holds").says("more than its claim of 2.0 GiB")
	s.send().exits(0).says("sampled peak ").says(" of 2.0 GiB; next time try --mem ")
	if n := strings.Count(s.stderr(), "warning"); n != 1 {
		t.Errorf("%d warnings; want 1", n)
	}
}

func TestWaitingOpensNoContext(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	m.sh("berth run --mem 20GiB -- hog 10GiB %s", forever).says("holds")
	m.env = append(m.env, "CUDASIM_REPORT="+m.mkdir("reports", 0o755)+"/%p")
	var shells []*shell
	for range 50 {
		shells = append(shells, m.hold("waiter", "--mem 20GiB"))
	}
	for _, s := range shells {
		s.says("waiting")
	}
	for _, s := range shells {
		s.signal(syscall.SIGTERM).exits(143).says("cancelled by SIGTERM")
	}
	for _, command := range []string{"devices", "top", "metrics", "run --mem 1GiB -- true"} {
		shells = append(shells, m.sh("exec berth %s", command).exits(0))
	}
	for _, s := range shells {
		data, err := os.ReadFile(m.path(fmt.Sprint("reports/", s.pid)))
		check(t, err)
		var report struct {
			Calls      map[string]int
			Violations int `json:"violation_count"`
		}
		check(t, json.Unmarshal(data, &report))
		if len(report.Calls) == 0 || report.Violations > 0 || report.Calls["cuDevicePrimaryCtxRetain"] > 0 {
			t.Errorf("%s: %s", s.line, data)
		}
	}
}

func TestHiddenPidsOnlyWasteRoom(t *testing.T) {
	t.Parallel()
	for _, quirk := range []string{"hostpids", "nopids", "wddm"} {
		m := newMachine(t, "24GiB")
		m.env = append(m.env, "CUDASIM_QUIRKS="+quirk)
		first := m.sh("exec berth run --mem 14GiB -- sh -c 'read go; exec hog 13GiB %s'", forever).says("started")
		second := m.sh("berth run --mem 14GiB -- hog 13GiB 0").says("waiting")
		first.send().says("holds")
		m.sh("berth run --no-wait -- true").exits(124)
		first.signal(syscall.SIGTERM).exits(143)
		second.exits(0)
	}
}

func TestAClaimOutlivesItsWrapper(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"echo up; read line", "exec 200>&-; echo up; read line"} {
		m := newMachine(t, "24GiB")
		first := m.sh("exec berth run --name first --mem 14GiB -- bash -c '%s'", command).says("up\n")
		m.await("first", ledger.Running)
		first.signal(syscall.SIGKILL).exits(-9)
		second := m.hold("second", "--mem 14GiB").says("waiting")
		first.send()
		second.says("started")
	}
}

func TestAStoppedHolderKeepsItsClaim(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "")
	m.limit(1024)
	first := m.hold("first", "--mem 600MiB")
	check(t, syscall.Kill(m.await("first", ledger.Running).PID, syscall.SIGSTOP))
	first.signal(syscall.SIGSTOP)
	testenv.Eventually(t, "the wrapper to stop", func() bool { info, _ := proc.Stat(first.pid); return info.Stopped })
	second := m.hold("second", "--mem 600MiB").says("waiting")
	check(t, syscall.Kill(-first.pid, syscall.SIGCONT))
	first.send().exits(0)
	second.says("started")
}

func TestASurvivorsMemoryIsNotHandedOut(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	first := m.sh("berth run --mem 14GiB -- sh -c 'hog 13GiB %s & read line'", forever).says("holds")
	first.send().exits(0)
	second := m.sh("berth run --mem 14GiB -- hog 13GiB 0").says("waiting")
	killSession(first.pid)
	second.exits(0)
}

func TestJunkInTheLedger(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	first := m.hold("first", "--mem 14GiB").says("started")
	m.sh(`echo precious >target; cd ledger; echo junk >notes; mkdir folder h.0000000000000004.dddd
		echo '{' >h.0000000000000001.aaaa; ln -s ../target h.0000000000000002.bbbb; mkfifo h.0000000000000003.cccc
		ln -s .. q.0000000000000005.eeee`).exits(0)
	second := m.hold("second", "--mem 14GiB").says("waiting")
	first.send().exits(0)
	second.send().exits(0)
	m.sh("cat target").prints("precious")
}

func TestAFullDisk(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	disk := m.mkdir("disk", 0o755)
	if err := syscall.Mount("tmpfs", disk, "tmpfs", 0, "size=256k"); err != nil {
		t.Skipf("cannot mount a small disk: %v", err)
	}
	t.Cleanup(func() { _ = syscall.Unmount(disk, syscall.MNT_DETACH) })
	m.env = append(m.env, ledger.EnvDir+"="+disk+"/ledger", "XDG_STATE_HOME="+disk)
	first := m.hold("first", "--mem 14GiB").says("started")
	id := m.sh("berth run --detach --mem 14GiB -- sh -c 'exit 3'").exits(0).word()
	t.Cleanup(func() { m.sh("berth cancel %s", id).status() })
	m.sh("cat /dev/zero >disk/filler").exits(1)

	m.sh("berth run --mem 14GiB -- true").exits(125).says("no space left")
	m.sh("berth run --detach --mem 1GiB -- true").exits(125).says("no space left")
	m.sh("berth run --devices cpu -- echo ran").prints("ran")
	first.send().exits(0)
	m.sh("berth wait %s", id).exits(3)
}

func TestNestedJobsDrawOnTheirParent(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	outer := m.sh("berth run --mem 20GiB -- sh -c 'read go; berth run --mem 15GiB -- hog 14GiB 0'").says("started")
	next := m.hold("next", "--mem 20GiB").says("waiting")
	outer.send().exits(0).says("holds 14GiB")
	next.send().exits(0)
	m.sh("berth run -- berth run -- hog 20GiB 0").exits(0)
}

func TestATaskOfSrunIsNotWrapped(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB")
	m.hold("all", "--gpus 2").says("started")
	m.env = append(m.env, strings.Fields(`SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=2 SLURM_STEP_ID=0 SLURM_NODEID=0 SLURMD_NODENAME=n1
		SLURM_STEP_NODELIST=n1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=1`)...)
	const show = `sh -c 'echo $$ $RANK $WORLD_SIZE $LOCAL_RANK $CUDA_VISIBLE_DEVICES'`
	s := m.sh("CUDA_VISIBLE_DEVICES=0,1 exec berth run -- %s", show)
	s.prints(fmt.Sprint(s.pid, " 1 2 1 0,1"))
	s = m.sh("CUDA_VISIBLE_DEVICES=1 exec berth run -- %s", show)
	s.prints(fmt.Sprint(s.pid, " 1 2 0 1"))
	m.sh("CUDA_VISIBLE_DEVICES=1 berth run --gpus 2 -- true").exits(125)
	m.sh("CUDA_VISIBLE_DEVICES=1 berth run --mem 1GiB --no-wait -- true").exits(124)
	m.sh("berth run --mem 1MiB -- true").exits(0).says("SLURM gave this job no GPU")
}

func TestNestedJobsGetAWholeGPUEach(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB,24GiB")
	outer := m.sh("berth run --gpus 2 -- sh -c 'for i in 1 2 3; do berth run -- hog 20GiB %s & done; read line'", forever)
	outer.says("which this runs inside")
	testenv.Eventually(t, "two hogs to hold their memory", func() bool { return strings.Count(outer.stdout(), "holds") == 2 })
	if strings.Contains(outer.stderr(), "out of memory") {
		t.Error(outer.stderr())
	}
}

// Crediting them to the job would make its claim look used, and hand it out again.
func TestTheShellsOtherChildrenAreNotTheJob(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "24GiB")
	for devices, other := range map[string]string{
		"0":   "hog 10GiB " + forever,
		"cpu": "dd if=/dev/zero bs=32M count=1 iflag=fullblock | (head -c1 >/dev/null; echo holds; sleep " + forever + ")",
	} {
		m.sh("%s & read go; sleep 0.02; exec berth run --name on%s --devices %[2]s --mem 32MiB -- cat", other, devices).says("holds").send()
		m.await("on"+devices, ledger.Running)
	}
	var top struct {
		Jobs []struct {
			Name, State string
			Used        int64 `json:"used_bytes"`
		}
	}
	check(t, json.Unmarshal([]byte(m.sh("berth top --json").exits(0).stdout()), &top))
	if j := top.Jobs; len(j) != 3 || j[0].Used > 16<<20 || j[1].Used > 16<<20 || j[2].State != "outside" {
		t.Errorf("top lists %+v; want two jobs that use next to nothing, and the hog", j)
	}
}
