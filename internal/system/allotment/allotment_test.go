package allotment

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/berth/berth/internal/system/cgroup"
)

// node returns a machine of 96 CPUs and 512 GiB with no limits of its own.
func node(env ...string) System {
	return System{Env: env, CPUs: 96, Affinity: 96, Memory: 512 << 30, Cgroup: cgroup.Open(fstest.MapFS{})}
}

// task is the environment of rank 5 of 6, the second of two tasks on its node.
const task = `SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=3 SLURM_CPUS_ON_NODE=8 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[01-03]
	SLURMD_NODENAME=n03 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x3) SLURM_STEP_NUM_TASKS=6 SLURM_PROCID=5 SLURM_LOCALID=1 `

func read(env string) *Job { return Read(node(strings.Fields(env)...)) }

// TestCaptured replays environments from SLURM 22.05 and torchrun 2.13.
func TestCaptured(t *testing.T) {
	data, err := os.ReadFile("testdata/cases.json")
	if err != nil {
		t.Fatal(err)
	}
	type answer struct {
		CPUs      int64  `json:"slurm_cpus"`
		Memory    int64  `json:"slurm_memory_bytes"`
		Rank      int    `json:"rank"`
		WorldSize int    `json:"world_size"`
		LocalRank int    `json:"local_rank"`
		Master    string `json:"master_addr"`
	}
	var cases []struct {
		Name string
		Env  map[string]string
		Want answer
	}
	if err := json.Unmarshal(data, &cases); err != nil || len(cases) == 0 {
		t.Fatal(err)
	}
	stale := map[string]string{"step-stale-cpus-per-task": "SLURM_CPUS_PER_TASK", "batch-submitted-from-step": "SLURM_STEP_NODELIST"}
	for _, c := range cases {
		var env []string
		for name, value := range c.Env {
			env = append(env, name+"="+value)
		}
		j := Read(node(env...))
		if got := (answer{j.CPUs.From(FromSLURM), j.Memory.From(FromSLURM), j.Rank, j.WorldSize, j.LocalRank, j.MasterAddr}); got != c.Want {
			t.Errorf("%s: got %+v; want %+v", c.Name, got, c.Want)
		}
		checkWarning(t, c.Name, j, stale[c.Name])
	}
}

func checkWarning(t *testing.T, name string, j *Job, variable string) {
	t.Helper()
	if got := strings.Join(j.Warnings, "\n"); !strings.Contains(got, variable) || variable == "" && got != "" {
		t.Errorf("%s: got the warnings %q; want one for %q", name, got, variable)
	}
}

func TestRanksAndShares(t *testing.T) {
	const mpi = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=4 "
	const mpich = "PMI_RANK=3 PMI_SIZE=8 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4 "
	const first = task + "SLURMD_NODENAME=n01 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0 ENVIRONMENT=BATCH "
	for _, c := range []struct{ name, env, want, warns string }{
		{"alone", "", "96 cores:  0/1 local 0/1 at ", ""},
		{"a task", task, "4 cores: srun 5/6 local 1/2 at n01", ""},
		{"fewer CPUs asked for", task + "SLURM_CPUS_PER_TASK=3", "3 cores: srun 5/6 local 1/2 at n01", ""},
		{"overcommitted", task + "SLURM_CPUS_ON_NODE=1", "1 cores: srun 5/6 local 1/2 at n01", ""},
		{"another component's CPUs", task + "SLURM_HET_SIZE=2 SLURM_CPUS_PER_TASK=1", "4 cores: srun 5/6 local 1/2 at n01", ""},
		{"--preserve-env", task + "SLURM_NTASKS=64", "4 cores: srun 5/6 local 1/2 at n01", ""},
		{"salloc's shell", task + "SLURM_STEP_ID=4294967290", "8 cores:  0/1 local 0/1 at ", ""},
		{"the first task", first + "SLURM_GTIDS=0,1", "4 cores: srun 0/6 local 0/2 at n01", ""},
		{"submitted by a task, same node", first + "SLURM_GTIDS=0", "8 cores:  0/1 local 0/1 at ", "SLURM_STEP_ID"},
		{"submitted by a wider step", first + "SLURM_GTIDS=0 SLURM_STEP_TASKS_PER_NODE=1(x3) SLURM_JOB_NUM_NODES=1", "8 cores:  0/1 local 0/1 at ", "SLURM_STEP_ID"},
		{"10,000 nodes", task + "SLURM_STEP_NODELIST=n[00001-10000] SLURM_NODEID=9999 SLURMD_NODENAME=n10000 SLURM_STEP_TASKS_PER_NODE=2(x10000)", "4 cores: srun 5/6 local 1/2 at n00001", ""},
		{"ranks copied from srun", task + "RANK=5 WORLD_SIZE=6 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", "4 cores: srun 5/6 local 0/2 at n01", ""},
		{"copied without the local rank", task + "RANK=5 WORLD_SIZE=6", "4 cores: srun 5/6 local 1/2 at n01", ""},
		{"torchrun under srun", task + "RANK=11 WORLD_SIZE=12 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", "2 cores: torchrun 11/12 local 1/2 at n01", ""},
		{"more workers than cores", task + "RANK=0 WORLD_SIZE=48 LOCAL_RANK=0 LOCAL_WORLD_SIZE=8", "1 cores: torchrun 0/48 local 0/8 at n01", ""},
		{"torchrun alone", "RANK=2 WORLD_SIZE=3 LOCAL_RANK=2 LOCAL_WORLD_SIZE=3 MASTER_ADDR=localhost", "32 cores: torchrun 2/3 local 2/3 at localhost", ""},
		{"workers that nobody counted", "RANK=2 WORLD_SIZE=3 LOCAL_RANK=2", "96 cores: torchrun 2/3 local 2/3 at ", ""},
		{"the local rank of a task with one GPU", task + "LOCAL_RANK=0 CUDA_VISIBLE_DEVICES=3", "4 cores: srun 5/6 local 1/2 at n01", ""},
		{"mpirun", mpi, "24 cores: openmpi 3/8 local 2/4 at ", ""},
		{"mpirun's daemons under srun", task + mpi, "4 cores: openmpi 3/8 local 2/4 at ", ""},
		{"mpiexec", mpich, "24 cores: mpich 3/8 local 2/4 at ", ""},
		{"mpiexec in a batch script", mpich + "SLURM_CPUS_ON_NODE=8", "2 cores: mpich 3/8 local 2/4 at ", ""},
		{"mpiexec's daemons under srun", task + mpich, "4 cores: mpich 3/8 local 2/4 at ", ""},
		{"srun --mpi=pmi2", task + "PMI_RANK=5 PMI_SIZE=6", "4 cores: srun 5/6 local 1/2 at n01", ""},
		{"mpiexec -pmi-port", "PMI_PORT=a:1 PMI_ID=1 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", "96 cores:  0/1 local 0/1 at ", "-pmi-port"},

		{"a size alone", "WORLD_SIZE=4", "96 cores:  0/1 local 0/1 at ", "WORLD_SIZE"},
		{"ranks left over", task + "RANK=0 WORLD_SIZE=1", "4 cores: torchrun 0/1 local 0/1 at n01", "RANK=0"},
		{"ranks left over from a wider job", task + "RANK=0 WORLD_SIZE=64 LOCAL_RANK=0", "4 cores: torchrun 0/64 local 0/1 at n01", "WORLD_SIZE=64"},
		{"ranks left over in a batch script", task + "SLURMD_NODENAME=n09 RANK=0 WORLD_SIZE=6", "8 cores: torchrun 0/6 local 0/1 at ", "WORLD_SIZE=6"},
		{"one local rank for all tasks", task + "LOCAL_RANK=0", "4 cores: srun 5/6 local 1/2 at n01", "LOCAL_RANK"},
		{"rank 0 on a later node", task + "SLURM_PROCID=0", "4 cores: srun 0/6 local 1/2 at n01", "MASTER_ADDR"},
		{"bad CPUs a task in a batch script", "SLURM_CPUS_ON_NODE=4 SLURM_CPUS_PER_TASK=x", "4 cores:  0/1 local 0/1 at ", "SLURM_CPUS_PER_TASK"},
		{"too many CPUs", "SLURM_CPUS_ON_NODE=99999999999999999999", "96 cores:  0/1 local 0/1 at ", "from 1 to 2147483647"},
		{"a rank past the size", task + "RANK=4 WORLD_SIZE=4", "4 cores: srun 5/6 local 1/2 at n01", "RANK"},
		{"no workers", "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=0", "96 cores: torchrun 0/2 local 0/1 at ", "LOCAL_WORLD_SIZE"},
		{"no CPUs", "SLURM_CPUS_ON_NODE=0", "96 cores:  0/1 local 0/1 at ", "SLURM_CPUS_ON_NODE"},
		{"bad CPUs, good ranks", task + "SLURM_CPUS_ON_NODE=4(x2)", "96 cores: srun 5/6 local 1/2 at n01", "SLURM_CPUS_ON_NODE"},
		{"negative CPUs a task", task + "SLURM_CPUS_PER_TASK=-1", "4 cores: srun 5/6 local 1/2 at n01", "SLURM_CPUS_PER_TASK"},
		{"no tasks here", task + "SLURM_STEP_TASKS_PER_NODE=0(x3)", "1 cores: srun 5/6 local 1/2 at n01", "SLURM_STEP_TASKS_PER_NODE"},
		{"too short a list", task + "SLURM_STEP_TASKS_PER_NODE=2,2 SLURM_CPUS_PER_TASK=2", "2 cores: srun 5/6 local 1/2 at n01", "SLURM_STEP_TASKS_PER_NODE"},
		{"an absurd repeat", task + "SLURM_STEP_TASKS_PER_NODE=2(x99999999999)", "1 cores: srun 5/6 local 1/2 at n01", "SLURM_STEP_TASKS_PER_NODE"},
		{"an absurd range", task + "SLURM_STEP_NODELIST=n[0-99999999999]", "8 cores:  0/1 local 0/1 at ", "SLURM_STEP_NODELIST"},
		{"a node past the list", task + "SLURM_NODEID=3", "8 cores:  0/1 local 0/1 at ", "SLURM_NODEID"},
		{"a bad step", task + "SLURM_STEP_ID=x", "8 cores:  0/1 local 0/1 at ", "SLURM_STEP_ID"},
		{"a bad rank", task + "SLURM_PROCID=6", "4 cores:  0/1 local 0/1 at n01", "SLURM_PROCID"},
		{"a bad port", task + "MASTER_PORT=70000", "4 cores: srun 5/6 local 1/2 at n01", "MASTER_PORT"},
	} {
		j := read(c.env)
		got := fmt.Sprintf("%d cores: %s %d/%d local %d/%d at %s", j.Cores(), j.Launcher, j.Rank, j.WorldSize, j.LocalRank, j.LocalWorldSize, j.MasterAddr)
		if got != c.want {
			t.Errorf("%s: got %q; want %q", c.name, got, c.want)
		}
		checkWarning(t, c.name, j, c.warns)
	}
}

func TestMemory(t *testing.T) {
	for _, c := range []struct {
		env   string
		mib   int64
		warns string
	}{
		{"SLURM_MEM_PER_NODE=100 SLURM_MEM_PER_CPU=1", 100, ""},
		{"SLURM_MEM_PER_NODE=100 SLURM_HET_SIZE=2 SLURM_JOB_ID_HET_GROUP_1=8", 512 << 10, ""},
		{"SLURM_MEM_PER_NODE=0", 512 << 10, ""},
		{"SLURM_MEM_PER_GPU=100", 512 << 10, ""},
		{"SLURM_MEM_PER_NODE=1048576", 512 << 10, ""},
		{"SLURM_MEM_PER_NODE=4G SLURM_MEM_PER_CPU=10", 80, "SLURM_MEM_PER_NODE"},
		{"SLURM_MEM_PER_CPU=2147483647 SLURM_CPUS_ON_NODE=2147483647", 512 << 10, "SLURM_MEM_PER_CPU"},
	} {
		j := read(task + c.env)
		if got := j.Memory.Least().Amount; got != c.mib<<20 {
			t.Errorf("%s: got %d bytes; want %d MiB", c.env, got, c.mib)
		}
		checkWarning(t, c.env, j, c.warns)
	}
}

func TestLeastLimit(t *testing.T) {
	for _, c := range []struct {
		env            string
		cpus, affinity int
		parent, leaf   string
		want           string
	}{
		{"", 96, 96, "", "", "96 machine, 1 workers: CPUs online"},
		{"", 96, 4, "", "", "4 affinity, 1 workers: CPUs in this process's mask"},
		{"", 384, 384, "", "800000 100000", "8 cgroup, 1 workers: quota of 8 in /cg/a/b/cpu.max"},
		{"", 96, 96, "", "250000 100000", "2 cgroup, 1 workers: quota of 2.5 in /cg/a/b/cpu.max"},
		{"", 96, 96, "", "50000 100000", "1 cgroup, 1 workers: quota of 0.5 in /cg/a/b/cpu.max"},
		{"", 2, 2, "200000 100000", "max 100000", "2 cgroup, 1 workers: quota of 2 in /cg/a/cpu.max"},
		{"SLURM_CPUS_ON_NODE=4", 96, 4, "", "", "4 slurm, 4 workers: SLURM_CPUS_ON_NODE"},
		{"SLURM_CPUS_ON_NODE=8", 96, 4, "", "", "4 affinity, 4 workers: CPUs in this process's mask"},
		{"SLURM_JOB_ID=1", 96, 96, "", "", "96 machine, 1 workers: CPUs online"},
	} {
		j := Read(System{Env: Env{c.env}, CPUs: c.cpus, Affinity: c.affinity, Cgroup: cgroup.Open(fstest.MapFS{
			"proc/self/cgroup":    {Data: []byte("0::/a/b")},
			"proc/self/mountinfo": {Data: []byte("1 0 0:1 / /cg rw - cgroup2 none rw")},
			"cg/a/cpu.max":        {Data: []byte(c.parent)},
			"cg/a/b/cpu.max":      {Data: []byte(c.leaf)},
		})})
		least := j.CPUs.Least()
		if got := fmt.Sprintf("%d %s, %d workers: %s", j.Cores(), least.From, j.Workers(), least.Detail); got != c.want {
			t.Errorf("got %q; want %q", got, c.want)
		}
	}
}

func TestOnlineCPUs(t *testing.T) {
	if n := onlineCPUs(fstest.MapFS{"sys/devices/system/cpu/online": {Data: []byte("0-47,50,96-143\n")}}); n != 97 {
		t.Errorf("got %d; want 97", n)
	}
}

func TestPort(t *testing.T) {
	if a, b := read(task).MasterPort, read(task+"SLURMD_NODENAME=n01 SLURM_NODEID=0 SLURM_PROCID=0").MasterPort; a != b {
		t.Errorf("two tasks of a step have the ports %d and %d", a, b)
	}
	if port := read(task + "MASTER_PORT=12355").MasterPort; port != 12355 {
		t.Errorf("got %d; want the user's port", port)
	}
	seen := map[int]bool{}
	for job := range 50 {
		for step := range 50 {
			port := read(task + "SLURM_JOB_ID=" + strconv.Itoa(4_000_000+job) + " SLURM_STEP_ID=" + strconv.Itoa(step)).MasterPort
			if seen[port] || port < 1024 || port >= 29400 {
				t.Fatalf("job %d, step %d: the port %d is taken", job, step, port)
			}
			seen[port] = true
		}
	}
}

func TestListedGPUs(t *testing.T) {
	for list, want := range map[string]int{"": 0, "3": 1, "0,1,2,3": 4, "GPU-ab,GPU-cd": 2, "MIG-ab": 1, "0,-1,2": 1, "1,1": 0, "NoDevFiles": 0} {
		if n, ok := read("CUDA_VISIBLE_DEVICES=" + list).ListedGPUs(); n != want || !ok {
			t.Errorf("%q: got %d, %v; want %d", list, n, ok, want)
		}
	}
}

func TestMayUse(t *testing.T) {
	for env, want := range map[string][]int{
		"":                                    {0, 1, 2, 3},
		task:                                  nil,
		task + "CUDA_VISIBLE_DEVICES=4,5,6,7": {0, 1, 2, 3},
		task + "SLURM_JOB_GPUS=1,3":           {1, 3},
		task + "SLURM_JOB_GPUS=4,5,6,7":       {0, 1, 2, 3}, // the site hides the others
		task + "SLURM_JOB_GPUS=1,3 SLURM_STEP_GPUS=3": {3},
	} {
		j := read(env)
		got := slices.DeleteFunc([]int{0, 1, 2, 3}, func(i int) bool { return !j.MayUse(i, 4) })
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %v; want %v", strings.TrimPrefix(env, task), got, want)
		}
	}
}

func FuzzEnvironment(f *testing.F) {
	f.Add("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 SLURM_MEM_PER_CPU=5")
	f.Add("SLURM_STEP_TASKS_PER_NODE=4(x2),9 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1")
	f.Fuzz(func(t *testing.T, env string) {
		j := read(task + env)
		if j.Cores() < 1 || j.Cores() > 96 || j.Memory.Least().Amount <= 0 || j.MasterPort < 0 || j.MasterPort > 65535 ||
			j.Rank < 0 || j.Rank >= j.WorldSize || j.LocalRank < 0 || j.LocalRank >= j.LocalWorldSize || j.LocalWorldSize > j.WorldSize {
			t.Errorf("unsafe: %d cores, %+v", j.Cores(), j.Task)
		}
	})
}
