package childenv

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/driver/backends"
	"github.com/berth/berth/internal/driver/virtual"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/system/cgroup"
)

// task is the environment of rank 7 of 8, the last of four tasks on its node.
const task = `SLURM_JOB_ID=0 SLURM_CPUS_ON_NODE=8 SLURM_STEP_ID=5 SLURM_STEP_NODELIST=n[01-02] SLURMD_NODENAME=n02
	SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=7 SLURM_LOCALID=3 `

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
		{"a task of unknown rank", task + "SLURM_PROCID=x", "", "python", 4, threads("2")},
	} {
		if got := Vars(job(c.env, c.quota), []string{c.command}, c.gpus); !slices.Equal(got, strings.Fields(c.want)) {
			t.Errorf("%s: got %q; want %q", c.name, got, c.want)
		}
	}
}

func TestEnvironReplacesEmptyVariables(t *testing.T) {
	got := Environ(job("A=1 OMP_NUM_THREADS=", "800000 100000"), []string{"python"}, 0)
	if want := strings.Fields("A=1 " + threads("8")); !slices.Equal(got, want) {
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
		out, err := exec.Command("sh", "-c", Script([]string{"V=" + value})+`sh -c 'printf %s "$V"'`).Output()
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
		{task, 4, "cuda:3", "no GPU"},
	} {
		var gpus []driver.Device
		for i := range c.gpus {
			gpus = append(gpus, virtual.New(i, 1<<30))
		}
		p := Place(job(c.env, ""), backends.Of(gpus...))
		if p.Device != c.device || (p.Backend == "nccl") != (c.device != "cpu") ||
			!strings.Contains(p.Warning, c.warning) || c.warning == "" && p.Warning != "" {
			t.Errorf("%s with %d GPUs: got %+v; want %s and the warning %q", c.env, c.gpus, p, c.device, c.warning)
		}
	}
}
