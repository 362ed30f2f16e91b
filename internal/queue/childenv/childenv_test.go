package childenv

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/system/cgroup"
)

// task is the environment of rank 7 of 8, the last of four tasks on its node.
const task = `SLURM_JOB_ID=0 SLURM_CPUS_ON_NODE=8 SLURM_STEP_ID=5 SLURM_STEP_NODELIST=n[01-02] SLURMD_NODENAME=n02
	SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=7 SLURM_LOCALID=3 `

// alone turns task into the only task of its step.
const alone = "SLURM_STEP_NODELIST=n02 SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=1 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 "

// job returns the Job on a machine of 384 CPUs, under the given cpu.max.
func job(env, quota string) *allotment.Job {
	return allotment.Read(allotment.System{Env: strings.Fields(env), CPUs: 384, Affinity: 384, Cgroup: cgroup.Open(fstest.MapFS{
		"proc/self/cgroup":    {Data: []byte("0::/")},
		"proc/self/mountinfo": {Data: []byte("1 0 0:1 / /cg rw - cgroup2 none rw")},
		"cg/cpu.max":          {Data: []byte(quota)},
	})})
}

func threads(n string) string {
	return "OMP_NUM_THREADS=" + n + " MKL_NUM_THREADS=" + n + " OPENBLAS_NUM_THREADS=" + n
}

func ranks(local string) string {
	return "RANK=7 WORLD_SIZE=8 LOCAL_RANK=" + local + " MASTER_ADDR=n01 MASTER_PORT=17005 "
}

func TestVars(t *testing.T) {
	for _, c := range []struct {
		name, env, quota, command string
		gpus                      int
		want                      string
	}{
		{"the whole machine", "", "", "python", 1, ""},
		{"a quota", "", "800000 100000", "python", 0, threads("8")},
		{"the user chose threads", "MKL_NUM_THREADS=3", "800000 100000", "python", 0, ""},
		{"an empty choice", "OMP_NUM_THREADS=", "800000 100000", "python", 0, threads("8")},
		{"a batch script", "SLURM_CPUS_ON_NODE=4 SLURM_PROCID=0 SLURM_NTASKS=4", "", "python", 0, threads("4")},
		{"a task without GPUs", task, "", "python", 0, ranks("3") + threads("2")},
		{"a task that sees the node's GPUs", task, "", "python", 4, ranks("3") + threads("2")},
		{"a task that sees one GPU", task, "", "python", 1, ranks("0") + threads("2")},
		{"a task that sees two", task, "", "python", 2, ranks("1") + threads("2")},
		{"torchrun as a task", task, "", "torchrun", 4, ranks("3")},
		{"the user chose the master", task + "MASTER_ADDR=x MASTER_PORT=1 WORLD_SIZE=8", "", "python", 4, "RANK=7 LOCAL_RANK=3 " + threads("2")},
		{"an interactive task", task + alone + "SLURM_JOB_NAME=interactive", "", "python", 4, "RANK=0 WORLD_SIZE=1 MASTER_ADDR=n02 MASTER_PORT=17005 " + threads("8")},
		{"a shell", task + alone + "SLURM_JOB_NAME=bash", "", "python", 4, "RANK=0 WORLD_SIZE=1 MASTER_ADDR=n02 MASTER_PORT=17005 " + threads("8")},
		{"one task of a named job", task + alone + "SLURM_JOB_NAME=train", "", "python", 4, "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 MASTER_ADDR=n02 MASTER_PORT=17005 " + threads("8")},
		{"several tasks of a shell", task + "SLURM_JOB_NAME=bash", "", "python", 4, ranks("3") + threads("2")},
		{"a rank of mpiexec", "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4", "", "python", 0, threads("96")},
		{"a task of unknown rank", task + "SLURM_PROCID=x", "", "python", 4, threads("2")},
	} {
		if got := Vars(job(c.env, c.quota), []string{c.command}, c.gpus); !slices.Equal(got, strings.Fields(c.want)) {
			t.Errorf("%s: got %q; want %q", c.name, got, c.want)
		}
	}
}

func TestEnvironReplacesEmptyVariables(t *testing.T) {
	j := job("A=1 OMP_NUM_THREADS=", "800000 100000")
	got := Environ(j, Vars(j, nil, 0))
	if want := strings.Fields("A=1 " + threads("8")); !slices.Equal(got[:len(got)-1], want) {
		t.Errorf("got %q; want %q", got, want)
	}
}

func TestExecs(t *testing.T) {
	if !Execs(job(task, ""), false) || Execs(job(task, ""), true) || Execs(job("SLURM_CPUS_ON_NODE=4", ""), false) {
		t.Error("only a task of srun without a claim is replaced by its command")
	}
}

func TestIsTorchrun(t *testing.T) {
	for command, want := range map[string]bool{
		"":                                       false,
		"/opt/env/bin/torchrun|train.py":         true,
		"python3.12|-u|-m|torch.distributed.run": true,
		"python|-W|ignore|/env/bin/torchrun":     true,
		"uv|run|torchrun|train.py":               true,
		"sh|-c|cd x&&exec torchrun train.py":     true,
		"python|train.py|--launcher|torchrun":    false,
		"cat|torchrun":                           false,
		"bash|torchrun.sh":                       false,
	} {
		if got := isTorchrun(strings.Split(command, "|")); got != want {
			t.Errorf("%q: got %v", command, got)
		}
	}
}

func TestScriptSurvivesAShell(t *testing.T) {
	for _, value := range []string{"n01", "a b", "it's", "a$(echo x)`echo y`b", "~", "a\nb", `a\"b`, "a;b"} {
		out, err := exec.Command("sh", "-c", Script(job("", ""), []string{"V=" + value})+`sh -c 'printf %s "$V"'`).Output()
		if err != nil || string(out) != value {
			t.Errorf("got %q, %v; want %q", out, err, value)
		}
	}
}

func TestPlace(t *testing.T) {
	for _, c := range []struct {
		env             string
		gpus            int
		device, warning string
	}{
		{"", 0, "cpu", ""},
		{"CUDA_VISIBLE_DEVICES=0", 0, "cpu", ""},
		{"", 2, "cuda:0", ""},
		{"RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", 2, "cuda:1", ""},
		{task + "CUDA_VISIBLE_DEVICES=3", 1, "cuda:0", ""},
		{task + "CUDA_VISIBLE_DEVICES=0,1,2,3", 4, "cuda:3", ""},
		{task + "CUDA_VISIBLE_DEVICES=3 SLURM_STEP_GPUS=3", 0, "cuda:0", "the driver shows none"},
		{task, 4, "cpu", "no GPU"},
	} {
		var gpus []driver.Device
		for i := range c.gpus {
			gpus = append(gpus, virtual.New(i, 1<<30))
		}
		p := Place(job(c.env, ""), platform.Of(gpus...))
		if p.Device != c.device || (p.Backend == "nccl") != (c.device != "cpu") ||
			!strings.Contains(p.Warning, c.warning) || c.warning == "" && p.Warning != "" {
			t.Errorf("%s with %d GPUs: got %+v; want %s and the warning %q", c.env, c.gpus, p, c.device, c.warning)
		}
	}
}

func TestAJobSubmittedByATask(t *testing.T) {
	const other = " SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=m[1-2] SLURMD_NODENAME=m1 SLURM_NODEID=0 " +
		"SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_STEP_LAUNCHER_PORT=2 "
	old := job(task+"SLURM_STEP_LAUNCHER_PORT=1 PYTORCH_ALLOC_CONF=mine", "")
	inherited := strings.Join(Environ(old, append(Vars(old, nil, 4), "CUDA_VISIBLE_DEVICES=0", "PYTORCH_ALLOC_CONF=mine,cap")), " ")
	for _, c := range []struct{ name, set, want string }{
		{"the same task", "", "7 8 3 n01 17005 2 0 mine,cap"},
		{"a task of the new job", other, "1 4 1 m1 24409 4 - mine"},
		{"which SLURM gave that GPU", other + "SLURM_STEP_GPUS=0", "1 4 1 m1 24409 4 0 mine"},
		{"whose user chose a master", other + "MASTER_ADDR=x WORLD_SIZE=4", "1 4 1 x 24409 4 - mine"},
		{"its batch script, on the same node", " SLURM_JOB_ID=1", "- - - - - 8 - mine"},
		{"a worker of torchrun there", " SLURM_JOB_ID=1 TORCHELASTIC_RUN_ID=x WORLD_SIZE=16 LOCAL_WORLD_SIZE=4", "7 16 3 n01 17005 2 - mine"},
	} {
		j := job(inherited+c.set, "")
		const show = `echo ${RANK--} ${WORLD_SIZE--} ${LOCAL_RANK--} ${MASTER_ADDR--} ${MASTER_PORT--} $OMP_NUM_THREADS ${CUDA_VISIBLE_DEVICES--} $PYTORCH_ALLOC_CONF`
		run := exec.Command("sh", "-c", show)
		run.Env = Environ(j, Vars(j, nil, 4))
		export := exec.Command("sh", "-c", Script(j, Vars(j, nil, 4))+show)
		export.Env = strings.Fields(inherited + c.set)
		for _, cmd := range []*exec.Cmd{run, export} {
			if out, err := cmd.Output(); err != nil || strings.TrimSpace(string(out)) != c.want || len(j.Warnings) > 0 {
				t.Errorf("%s: got %q, %v and the warnings %q; want %q", c.name, out, err, j.Warnings, c.want)
			}
		}
	}
}

func TestOwnGPUs(t *testing.T) {
	for _, c := range []struct {
		tasks, gpus, each int
		want              string
	}{
		{1, 3, 1, "[[0 1 2]]"},
		{4, 4, 1, "[[0] [1] [2] [3]]"},
		{2, 5, 1, "[[0 2 4] [1 3]]"},
		{2, 4, 2, "[[0 2] [1 3]]"},
		{4, 2, 1, "[[0] [1] [0] [1]]"},
		{2, 1, 1, "[[0] [0]]"},
		{2, 2, 2, "[[0 1] [0 1]]"},
	} {
		var got [][]int
		for rank := range c.tasks {
			got = append(got, OwnGPUs(allotment.Task{LocalRank: rank, LocalWorldSize: c.tasks}, []int{0, 1, 2, 3, 4}[:c.gpus], c.each))
		}
		if fmt.Sprint(got) != c.want {
			t.Errorf("%d tasks that want %d of %d GPUs get %v; want %s", c.tasks, c.each, c.gpus, got, c.want)
		}
	}
}

func TestOuter(t *testing.T) {
	first := Environ(job("A=mine", ""), []string{"A=1", "B=1", "C=1", "BERTH_LEASE=x"})
	second := Environ(job(strings.Join(first, " "), ""), []string{"A=2", "BERTH_LEASE=y"})
	got := Outer(allotment.Env(second).With("C=changed"))
	if slices.Sort(got); !slices.Equal(got, []string{"A=mine", "C=changed"}) {
		t.Errorf("got %q", got)
	}
}
