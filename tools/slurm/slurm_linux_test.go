// Package slurm tests berth on the private SLURM that the cluster script starts.
package slurm

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/berth/berth/internal/system/hostlist"
	"github.com/berth/berth/internal/testenv"
)

// A cluster runs commands on the login node of a private SLURM.
type cluster struct {
	dir string // the working directory of commands and jobs
	env []string
}

func start(t *testing.T) *cluster {
	_, err := os.Stat("/usr/sbin/slurmctld")
	testenv.Need(t, err == nil && os.Geteuid() == 0, "needs root, and SLURM from 'tools/slurm/cluster install'")
	testenv.Need(t, exec.Command("unshare", "--net", "--uts", "--mount", "true").Run() == nil, "cannot make namespaces")
	dir, err := os.MkdirTemp("/tmp", "berth-slurm-") // munge's socket needs a short path
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	if err := os.Chmod(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	c := &cluster{dir: dir, env: []string{
		"PATH=" + strings.Join([]string{dir + "/slurm/bin", filepath.Dir(testenv.Berth(t)), "/usr/sbin:/usr/bin:/sbin:/bin"}, ":"),
		"CLUSTER_DIR=" + dir + "/slurm", "HOME=" + dir, "BERTH_LEDGER_DIR=" + dir + "/ledger", "XDG_STATE_HOME=" + dir + "/state",
		"TESTDATA=" + filepath.Join(testenv.Root(t), "tools/slurm/testdata"), "CLUSTER=" + filepath.Join(testenv.Root(t), "tools/slurm/cluster"),
	}}
	t.Cleanup(func() { c.sh(t, `"$CLUSTER" down`) })
	c.sh(t, `"$CLUSTER" up`)
	return c
}

// withPython puts PyTorch's python and torchrun on the PATH.
func (c *cluster) withPython(t *testing.T) *cluster {
	path := "PATH=" + testenv.Peers(t) + "/bin:" + strings.TrimPrefix(c.env[0], "PATH=")
	return &cluster{c.dir, append([]string{path}, c.env[1:]...)}
}

// sh runs a command line and returns what it printed.
func (c *cluster) sh(t *testing.T, line string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 8*time.Minute)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "sh", append([]string{"-ec", line, "sh"}, args...)...)
	cmd.Dir, cmd.Env, cmd.Stderr, cmd.WaitDelay = c.dir, c.env, &stderr, time.Minute
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", line, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// await is testenv.Eventually with the patience that SLURM's own timers need.
func (c *cluster) await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(5 * time.Minute); !done(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s\n%s", what, c.sh(t, "squeue -t all; tail -n 20 *.log *.out slurm/log/* 2>&1 || true"))
		}
	}
}

func TestOnSLURM(t *testing.T) {
	c := start(t)
	t.Run("NodeLists", c.testNodeLists)
	t.Run("Job", c.testJob)
	t.Run("SubmittedByATask", c.testSubmittedByATask)
	t.Run("GPUs", c.testGPUs)
	t.Run("RanksOfASubmittedJob", c.testRanksOfASubmittedJob)
	t.Run("Claims", c.testClaims)
	t.Run("Sweep", c.testSweep)
	t.Run("Signals", c.testSignals)
	t.Run("MPIExec", c.testMPIExec)
	t.Run("Lightning", c.testLightning)
	t.Run("AllReduce", c.testAllReduce)
	t.Run("Requeue", c.testRequeue)
}

func (c *cluster) testNodeLists(t *testing.T) {
	span := rapid.Custom(func(t *rapid.T) string {
		first, width := rapid.SampledFrom([]int{0, 1, 8, 9, 42, 98, 999}).Draw(t, "first"), rapid.IntRange(1, 4).Draw(t, "width")
		if n := rapid.IntRange(0, 3).Draw(t, "more"); n > 0 {
			return fmt.Sprintf("%0*d-%0*d", width, first, width, first+n)
		}
		return fmt.Sprintf("%0*d", width, first)
	})
	word := rapid.SampledFrom([]string{"n", "gpu-", "r1n", "a0", "x_y.", "B"})
	pattern := rapid.Custom(func(t *rapid.T) (p string) {
		for range rapid.IntRange(0, 3).Draw(t, "sets") {
			p += word.Draw(t, "word") + "[" + strings.Join(rapid.SliceOfN(span, 1, 3).Draw(t, "spans"), ",") + "]"
		}
		if p == "" {
			return word.Draw(t, "host")
		}
		return p
	})
	rounds := 60
	if testenv.Long() {
		rounds = 2000
	}
	for seed := range rounds {
		list := strings.Join(rapid.SliceOfN(pattern, 1, 5).Example(seed), ",")
		want := strings.Fields(c.sh(t, `scontrol show hostnames "$1"`, list))
		l, err := hostlist.Parse(list)
		var got []string
		for i := range l.Len() {
			got = append(got, l.At(i))
		}
		if err != nil || !slices.Equal(got, want) {
			t.Fatalf("%s:\ngot  %v, %v\nwant %v", list, got, err, want)
		}
	}
}

type job struct {
	CPUs       int    `json:"slurm_cpus"`
	Memory     int64  `json:"slurm_memory_bytes"`
	Launcher   string `json:"launcher"`
	Rank       int    `json:"rank"`
	WorldSize  int    `json:"world_size"`
	LocalRank  int    `json:"local_rank"`
	MasterAddr string `json:"master_addr"`
	MasterPort int    `json:"master_port"`
}

func (c *cluster) job(t *testing.T, file string) (j job) {
	t.Helper()
	if err := json.Unmarshal([]byte(c.sh(t, `cat "$1"`, file)), &j); err != nil {
		t.Fatal(err)
	}
	return j
}

func (c *cluster) testJob(t *testing.T) {
	c.sh(t, `salloc -w 'n[02-03]' --exclusive --ntasks-per-node=2 --mem=1G sh -ec '
		srun -o a%t.json -e a%t.log berth job --json
		srun -o b%t.json -e b%t.log berth run -- berth job --json'`)
	ports := map[int]bool{}
	for _, step := range []string{"a", "b"} {
		port := c.job(t, step+"0.json").MasterPort
		ports[port] = true
		for rank, cpus := range []int{2, 2, 1, 1} {
			got := c.job(t, fmt.Sprint(step, rank, ".json"))
			if want := (job{cpus, 1 << 30, "srun", rank, 4, rank % 2, "n02", port}); got != want {
				t.Errorf("got %+v; want %+v", got, want)
			}
		}
	}
	if len(ports) != 2 || ports[0] {
		t.Errorf("two steps have the ports %v", ports)
	}
}

// The new job inherits the step's variables, and starts on the step's first node.
func (c *cluster) testSubmittedByATask(t *testing.T) {
	c.sh(t, `srun -w 'n[01-02]' -n2 --mem=100 sh -c '[ $SLURM_PROCID = 1 ] ||
		sbatch -w n01 -N1 -n2 --mem=100 --wrap "berth job --json >nested.tmp; mv nested.tmp nested.json"'`)
	c.await(t, "the second job", func() bool { return c.sh(t, "ls nested.json || true") != "" })
	if got, want := c.job(t, "nested.json"), (job{CPUs: 2, Memory: 100 << 20, WorldSize: 1}); got != want {
		t.Errorf("got %+v; want %+v", got, want)
	}
}

func (c *cluster) testGPUs(t *testing.T) {
	for flags, want := range map[string]string{
		"--gpus-per-task=1": "0: 0 of 0\n1: 0 of 1",
		"--gres=gpu:2":      "0: 0 of 0,1\n1: 1 of 0,1",
	} {
		c.await(t, "an idle cluster", func() bool { return c.sh(t, "squeue -h") == "" })
		got := c.sh(t, `srun -n2 "$1" berth run -- sh -c 'echo "$RANK: $LOCAL_RANK of $CUDA_VISIBLE_DEVICES"' | sort`, flags)
		if got != want {
			t.Errorf("%s: got\n%s\nwant\n%s", flags, got, want)
		}
	}
}

// expect runs a command line once the cluster is idle, and compares what it printed.
func (c *cluster) expect(t *testing.T, line, want string) {
	t.Helper()
	c.await(t, "an idle cluster", func() bool { return c.sh(t, "squeue -h") == "" })
	if got := c.sh(t, line); got != want {
		t.Errorf("%s: got\n%s\nwant\n%s", line, got, want)
	}
}

// withGPUs puts four simulated GPUs behind the ones that SLURM pretends to have.
func (c *cluster) withGPUs(t *testing.T) *cluster {
	return &cluster{c.dir, append(slices.Clone(c.env), "LD_LIBRARY_PATH="+testenv.CUDASim(t),
		"CUDASIM_DEVICES=80GiB,80GiB,80GiB,80GiB", "CUDASIM_STATE="+t.TempDir(), "CUDA_DEVICE_ORDER=PCI_BUS_ID")}
}

// The new job is as wide as the old step and starts on the same node, so SLURM's variables
// alone would make its batch script a task.
func (c *cluster) testRanksOfASubmittedJob(t *testing.T) {
	c.sh(t, `printf %s "$1" >second.sh
		srun -w 'n[01-02]' -n2 --mem=100 berth run -- sh -c '[ $RANK = 0 ] || sbatch -w "n[01-02]" -n2 --mem=100 second.sh'`, `#!/bin/sh
		{
			berth run -q -- sh -c 'echo script ${RANK-none} ${MASTER_ADDR-none}'
			srun -N1 -n1 -w n02 berth run -- sh -c 'echo alone $RANK of $WORLD_SIZE at $MASTER_ADDR'
			srun berth run -- sh -c 'echo task $RANK of $WORLD_SIZE at $MASTER_ADDR' | sort
		} >second.out`)
	c.expect(t, "cat second.out", "script none none\nalone 0 of 1 at n02\ntask 0 of 2 at n01\ntask 1 of 2 at n01")
}

func (c *cluster) testClaims(t *testing.T) {
	c = c.withGPUs(t)
	const show = ` berth run --mem 16GiB -- sh -c 'echo "$RANK: $LOCAL_RANK of $CUDA_VISIBLE_DEVICES"' | sort`
	for _, flag := range []string{"--gres=gpu:4", "--gpus-per-task=1"} {
		c.expect(t, "srun -n4 "+flag+show, "0: 0 of 0\n1: 0 of 1\n2: 0 of 2\n3: 0 of 3")
	}

	// A job that was given no GPU leaves the node's alone.
	const load = ` berth load --json "$TESTDATA/../../../models/tiny-llama.safetensors" | grep -Eo '"(cpu|cuda:.)"' | sort -u`
	c.expect(t, "srun -w n07"+load, `"cpu"`)
	c.expect(t, "srun -w n07 env -u CUDA_VISIBLE_DEVICES"+load, `"cpu"`)
	c.expect(t, "srun --gres=gpu:1"+load, `"cuda:0"`)
}

func (c *cluster) testSignals(t *testing.T) {
	c = c.withPython(t)
	const job = `berth run --devices cpu --mem 64MiB -- python -I -S "$TESTDATA/signals.py"`
	for _, how := range []struct{ script, flag string }{{"srun " + job, ""}, {"exec " + job, "--batch"}, {"exec " + job, "--full"}} {
		id := c.sh(t, `: >signals; sbatch --parsable -n1 --mem=200 --wrap "$1"`, how.script)
		want := "ready"
		for _, name := range []string{"USR1", "USR2", "USR1", "USR2", "USR1", "HUP"} {
			c.await(t, want, func() bool { return len(c.sh(t, "cat signals")) >= len(want) })
			c.sh(t, `scancel $1 --signal="$2" "$3"`, how.flag, name, id)
			want += "\nSIG" + name
		}
		c.expect(t, "cat signals", want)
	}
}

// mpiexec starts its daemons with srun.
func (c *cluster) testMPIExec(t *testing.T) {
	c.expect(t, `salloc -w 'n[01-02]' --ntasks-per-node=2 --mem=1G `+testenv.MPIExec(t)+` sh -c 'echo $(berth job | grep -E "launcher|rank")' | sort`,
		"launcher mpich rank 0 of 4 local rank 0 of 2\nlauncher mpich rank 1 of 4 local rank 1 of 2\n"+
			"launcher mpich rank 2 of 4 local rank 0 of 2\nlauncher mpich rank 3 of 4 local rank 1 of 2")
}

func (c *cluster) testLightning(t *testing.T) {
	c.withPython(t).expect(t, `srun -J interactive -n1 -c2 berth run -- python "$TESTDATA/workers.py" | grep worker | sort`,
		"worker 0 of 2\nworker 1 of 2")
}

// documented returns the block of shell in docs/clusters.md that has marker.
func documented(t *testing.T, marker string) string {
	page, err := os.ReadFile(filepath.Join(testenv.Root(t), "docs/clusters.md"))
	if err != nil {
		t.Fatal(err)
	}
	for _, block := range regexp.MustCompile("(?s)```(?:bash|sh)\n(.*?)```").FindAllSubmatch(page, -1) {
		if bytes.Contains(block[1], []byte(marker)) {
			return string(block[1])
		}
	}
	t.Fatalf("no block has %q", marker)
	return ""
}

func (c *cluster) testAllReduce(t *testing.T) {
	c = c.withPython(t)
	c.sh(t, `cp "$TESTDATA/allreduce.py" train.py`)
	check := func(command, threads string) {
		got := c.sh(t, `rm -f sum-*; salloc -w 'n[01-03]' -N3 --ntasks-per-node=1 --cpus-per-task=1 --mem=1G sh -ec "$1" >&2; cat sum-*`, command)
		if runtime.NumCPU() == 1 { // a share of one core may be the whole machine
			got = strings.ReplaceAll(got, "threads unset", "threads "+threads)
		}
		if want := fmt.Sprintf("rank 0 on n01: %[1]s\nrank 1 on n02: %[1]s\nrank 2 on n03: %[1]s", "sum 6, threads "+threads); got != want {
			t.Errorf("%s: got\n%s\nwant\n%s", command, got, want)
		}
	}
	check("srun berth run -- python train.py", "1")
	check(strings.Replace(documented(t, "--node-rank"), "--nproc-per-node=gpu", "--nproc-per-node=1", 1), "unset")
}

// The documented script runs, is warned, requeues itself, and resumes.
func (c *cluster) testRequeue(t *testing.T) {
	c = c.withPython(t)
	id := c.sh(t, `cp "$TESTDATA/train.py" .; printf %s "$1" >job.sh
		sbatch --parsable --nodes=1 --ntasks-per-node=2 --cpus-per-task=2 --mem=1G job.sh`, documented(t, "#SBATCH"))
	state := func() string { return c.sh(t, `squeue -h -t all -j "$1" -o %T`, id) }
	var want [2]string
	expect := func(line string) {
		t.Helper()
		for rank := range want {
			want[rank] += strings.ReplaceAll(line, "RANK", fmt.Sprint(rank)) + "\n"
			var got []byte
			c.await(t, line, func() bool {
				got, _ = os.ReadFile(fmt.Sprintf("%s/rank%d.log", c.dir, rank))
				return len(got) >= len(want[rank])
			})
			if string(got) != want[rank] {
				t.Fatalf("rank %d logged\n%swant\n%s", rank, got, want[rank])
			}
		}
	}
	run := func(resume, end string) {
		expect("resume " + resume + ", cuda:RANK, wrapped False")
		c.sh(t, `scancel --signal=USR1 "$1"`, id) // to the tasks, as --signal does
		expect("USR1")
		c.sh(t, `scancel --signal=USR2 "$1"`, id)
		c.await(t, end, func() bool { return state() == end })
	}

	run("none", "PENDING")
	// SLURM holds a requeued job for two minutes, lest a node take its new
	// credential for the revoked one. They are told apart by whole seconds.
	revoked := time.Now().Unix()
	c.await(t, "a later second", func() bool { return time.Now().Unix() > revoked+1 })
	c.sh(t, `scontrol update JobId="$1" StartTime=now || [ "$(squeue -h -j "$1" -o %T)" = RUNNING ]`, id)
	run("runs/train/step=10.ckpt", "COMPLETED")
	if got := c.sh(t, "cat rank0.log rank1.log") + "\n"; got != want[0]+want[1] {
		t.Errorf("in the end the ranks logged\n%s", got)
	}
}
