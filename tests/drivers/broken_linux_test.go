package drivers

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

const slurmJob = "SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=1 "

func TestABrokenDriverIsAnError(t *testing.T) {
	for setting, cause := range map[string]string{
		"CUDASIM_QUIRKS=nomodule":                      "kernel module is not loaded",
		"CUDASIM_QUIRKS=nouvm":                         "NVML lists 2 cards",
		"CUDASIM_FAIL=cuInit:1:SYSTEM_DRIVER_MISMATCH": "reboot after a driver upgrade",
		"CUDASIM_FAIL=cuInit:1:NONSENSE":               "crashed", // the simulator ends its process
	} {
		t.Run(setting, func(t *testing.T) {
			m := newMachine(t, "24GiB,24GiB", "")
			m.expect(0, "berth run -- true", "started on cuda") // a good answer is remembered
			m.env = append(m.env, setting)
			m.expect(125, "berth run -- touch ran", cause, "--devices cpu")
			m.expect(1, "test -e ran")
			m.expect(1, "berth doctor --timeout 10m", cause)
			m.expect(0, "berth run --devices cpu -- true")
			m.expect(0, slurmJob+"berth run -- true", "SLURM gave this job no GPU")
			m.expect(0, slurmJob+"berth devices --json", `"default": "cpu"`)
		})
	}
}

func TestMachinesWithoutAGPUAreNormal(t *testing.T) {
	m := newMachine(t, "", "")
	m.expect(0, "berth run -- true", "runs on the CPU")
	m.expect(0, "CUDASIM_QUIRKS=nomodule NVIDIA_VISIBLE_DEVICES=void berth run -- true", "given no GPU")
}

func TestSLURMsGPUsAreTheOnlyOnes(t *testing.T) {
	m := newMachine(t, "24GiB,16GiB,8GiB", "")
	model := filepath.Join(testenv.Root(t), "models", "tiny-llama.safetensors")
	m.expect(0, slurmJob+"SLURM_JOB_GPUS=1 berth load "+model, "cuda:1", "16GB")
	m.expect(1, slurmJob+"SLURM_JOB_GPUS=1 berth load --device cuda:0 "+model, "cuda:1")
	if out := m.expect(0, slurmJob+"berth load "+model, "cpu"); strings.Contains(out, "Simulated") {
		t.Errorf("a job without a GPU loaded onto one:\n%s", out)
	}
}

func TestAGoodAnswerIsRememberedUntilSomethingChanges(t *testing.T) {
	m := newMachine(t, "24GiB,16GiB", "")
	m.expect(0, "mkdir lib && cp $LD_LIBRARY_PATH/lib* lib")
	m.env = append(m.env, "LD_LIBRARY_PATH="+m.dir+"/lib")
	for _, c := range []struct {
		line   string
		starts int
	}{
		{"berth top --once", 1},
		{"berth devices && berth metrics && berth top --json", 0},
		{"CUDA_VISIBLE_DEVICES=1 berth devices | grep 24GB", 1},
		{"CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID berth devices | grep 16GB", 1},
		{"touch -d yesterday lib/libcuda.so.1 && berth devices", 1},
		{"for f in berth-cuda-*/*; do echo '{' >$f; done; berth devices | grep cuda:1", 1},
		{"chmod 777 berth-cuda-* && berth devices && berth devices", 2},
	} {
		before := m.startsOfCUDA()
		m.expect(0, c.line)
		if n := m.startsOfCUDA() - before; n != c.starts {
			t.Errorf("%s started CUDA %d times; want %d", c.line, n, c.starts)
		}
	}
	m.expect(125, "chmod 700 berth-cuda-* && echo junk >lib/libcuda.so.1 && berth run -- true", "does not load")
	m.expect(125, "rm lib/libcuda.so.1 && berth run -- true", "no libcuda.so.1")
	m.expect(0, "berth top --once", "24GB", "16GB")
}

func TestADriverThatBreaksWithoutATraceEndsTheJob(t *testing.T) {
	m := newMachine(t, "24GiB", "")
	m.expect(0, "berth devices && echo cuInit:1:SYSTEM_NOT_READY >gpus/fail")
	m.expect(125, "berth run -- sleep 600", "fabricmanager")
	if out := m.expect(125, "berth run -- true", "fabricmanager"); strings.Contains(out, "started") {
		t.Errorf("the next job started:\n%s", out)
	}
	m.expect(0, "rm gpus/fail && berth run -- true")
}

func TestWatchersDoNotHoldTheDriver(t *testing.T) {
	m := newMachine(t, "24GiB", "")
	m.start("berth run -- sleep 600", "started")
	waiter := m.start("berth run -- true", "waiting")
	server := m.start("berth metrics --listen 127.0.0.1:0", "127.0.0.1")
	for name, p := range map[string]*os.Process{"a waiter": waiter, "metrics": server} {
		testenv.Eventually(t, name+" lets go of NVML", func() bool {
			r := m.reportOf(p.Pid)
			if r.Calls["cuInit"] > 0 {
				t.Fatalf("%s started CUDA", name)
			}
			return r.Calls["nvmlInit_v2"] > 0 && r.NVMLSessions == 0
		})
	}
}

func TestTheDispatcherDoesNotHoldTheDriver(t *testing.T) {
	m := newMachine(t, "24GiB", "")
	hog := m.start("hog 1GiB 600", "holds")
	m.expect(0, "berth devices")
	before := m.startsOfCUDA()
	id := strings.TrimSpace(m.expect(0, "berth run --detach -- true 2>/dev/null"))
	defer m.expect(0, "berth cancel "+id)
	m.eventually("berth top --json", `"waiting"`)
	testenv.Eventually(t, "every live process lets go of NVML", func() bool {
		for _, path := range testenv.Must(filepath.Glob(m.dir + "/report.*")) {
			if r := readReport(path); r.PID != hog.Pid && r.NVMLSessions > 0 && syscall.Kill(r.PID, 0) == nil {
				return false
			}
		}
		return true
	})
	if n := m.startsOfCUDA() - before; n > 1 { // one probe, since its environment is not the submitter's
		t.Errorf("%d processes started CUDA", n)
	}
}

func TestWithoutNVMLAProbeReadsTheMemory(t *testing.T) {
	m := newMachine(t, "24GiB", "")
	m.env = append(m.env, "CUDASIM_FAIL=nvmlInit:1+:UNKNOWN")
	job := m.start("berth run --mem 1GiB -- sh -c 'echo on $CUDA_VISIBLE_DEVICES; exec sleep 600'", "on 0")
	if n := m.reportOf(job.Pid).Calls["cuInit"]; n > 0 {
		t.Errorf("the wrapper called cuInit %d times", n)
	}
}

// As root the real library would make device nodes, so it runs as nobody, from copies.
func TestTheRealLibraryWithoutACard(t *testing.T) {
	library := filepath.Join(testenv.RealCUDA(t), "libcuda.so.1")
	dir := testenv.Must(os.MkdirTemp("", "berth-test"))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	for _, from := range []string{library, testenv.Berth(t)} {
		in := testenv.Must(os.Open(from))
		out := testenv.Must(os.OpenFile(filepath.Join(dir, filepath.Base(from)), os.O_CREATE|os.O_WRONLY, 0o755))
		testenv.Must(io.Copy(out, in))
		_, _ = in.Close(), out.Close()
	}
	m := &machine{t: t, dir: dir, env: []string{
		"PATH=" + dir + ":/usr/bin:/bin", "HOME=" + dir, "TMPDIR=" + dir, "BERTH_LEDGER_DIR=" + dir + "/ledger",
		"LD_LIBRARY_PATH=" + dir, "CUDA_MPS_PIPE_DIRECTORY=" + dir + "/mps",
	}}
	if os.Geteuid() == 0 {
		m.user = &syscall.Credential{Uid: 65534, Gid: 65534}
		if err := os.Chown(dir, 65534, 65534); err != nil {
			t.Fatal(err)
		}
	}
	for range 2 { // asked, then remembered
		m.expect(0, "berth run -- echo ran", "finds no card", "ran")
	}
	m.expect(125, "berth run --gpus 1 -- true", "there is no GPU")
	if out := m.expect(0, "berth doctor --timeout 10m", "finds no card", "Nothing failed"); strings.Contains(out, "simulated") {
		t.Errorf("it counts as simulated:\n%s", out)
	}
	// With a card in NVML, the same answer of the real cuInit means a broken machine.
	sim := testenv.CUDASim(t)
	for _, name := range []string{"libnvidia-ml.so.1", "libcudasim.so"} {
		if err := os.WriteFile(filepath.Join(dir, name), testenv.Must(os.ReadFile(filepath.Join(sim, name))), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	m.expect(125, "berth run -- true", "CUDA_ERROR_NO_DEVICE", "NVML lists 1 card")
}
