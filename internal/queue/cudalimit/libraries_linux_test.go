package cudalimit

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

const gib = 1 << 30

// A rig is a simulated machine of two GPUs, and testdata/client.c built for it.
type rig struct {
	sim, headers, client, uuid string
	libraries                  string // a build with a sanitizer; empty for the embedded one
}

func newRig(t *testing.T, flags ...string) *rig {
	t.Helper()
	r := &rig{sim: testenv.CUDASim(t), client: filepath.Join(t.TempDir(), "client")}
	r.headers = testenv.Must(filepath.Glob(filepath.Join(r.sim, "../nvidia-*/targets/*/include")))[0]
	mustRun(t, exec.Command("cc", append([]string{"-D_GNU_SOURCE", "-Wall", "-Werror", "-g", "-isystem", r.headers,
		"-o", r.client, "testdata/client.c", "-pthread", "-ldl"}, flags...)...))
	devices := exec.Command(testenv.Berth(t), "devices", "--json")
	devices.Env = r.environ(t)
	r.uuid = regexp.MustCompile(`GPU-[-0-9a-f]+`).FindString(mustRun(t, devices))
	return r
}

func mustRun(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return string(out)
}

func (r *rig) environ(t *testing.T) []string {
	return []string{"LD_LIBRARY_PATH=" + r.sim, "CUDASIM_DEVICES=24GiB,24GiB", "CUDASIM_STATE=" + t.TempDir(),
		"CUDA_DEVICE_ORDER=PCI_BUS_ID", "HOME=" + t.TempDir(), "BERTH_LEDGER_DIR=" + t.TempDir()}
}

func (r *rig) limit(t *testing.T) *Limit {
	t.Helper()
	testenv.Need(t, Check() == nil, fmt.Sprint(Check()))
	limit := testenv.Must(New([]string{r.uuid}, 4*gib))
	t.Cleanup(func() { _ = limit.Close() })
	if r.libraries != "" {
		limit.dir = r.libraries
	}
	return limit
}

// run runs the client under a new limit. It must succeed, and the simulator must have no complaint.
func (r *rig) run(t *testing.T, env []string, args ...string) {
	t.Helper()
	cmd := exec.Command(r.client, args...)
	cmd.Env = r.limit(t).Environ(append(r.environ(t), env...))
	if out := mustRun(t, cmd); out != "" {
		t.Errorf("%s printed:\n%s", args, out)
	}
}

func (r *rig) runScenarios(t *testing.T, env ...string) {
	for scenario, setting := range map[string]string{
		"plain": "", "lookup": "", "kinds": "", "virtual": "", "pools": "", "graphs": "", "contexts": "",
		"nvml": "", "threads": "", "race": "", "forks": "",
		"failures": "CUDASIM_FAIL=cuMemAlloc:1:OUT_OF_MEMORY,cuMemFree:1:UNKNOWN",
		"unlisted": "CUDASIM_QUIRKS=hostpids",
	} {
		t.Run(scenario, func(t *testing.T) { r.run(t, append(strings.Fields(setting), env...), scenario, "libcuda.so.1") })
	}
}

func TestEveryWayToAllocate(t *testing.T) {
	r := newRig(t)
	r.runScenarios(t)
	for range 20 {
		r.run(t, nil, "race", "libcuda.so.1")
	}
}

func TestUnderSanitizers(t *testing.T) {
	for _, sanitizer := range []string{"address,undefined", "thread"} {
		t.Run(sanitizer, func(t *testing.T) {
			t.Parallel()
			flags := []string{"-fsanitize=" + sanitizer, "-fno-sanitize-recover=all", "-O1", "-g"}
			empty := filepath.Join(t.TempDir(), "empty")
			try := exec.Command("cc", append(flags, "-o", empty, "-xc", "-")...)
			try.Stdin = strings.NewReader("int main(void) {}")
			testenv.Need(t, try.Run() == nil && exec.Command(empty).Run() == nil, "this machine's cc lacks the sanitizer")

			r := newRig(t, flags...)
			r.libraries = t.TempDir()
			mustRun(t, exec.Command("bash", append([]string{"c/build", "--with", r.libraries, "cc"}, flags...)...))
			// The simulator never frees a handle, and the thread sanitizer has a megabyte for each thread.
			env := []string{"ASAN_OPTIONS=detect_leaks=0", "TSAN_OPTIONS=atexit_sleep_ms=0", "GLIBC_TUNABLES=" + tlsTunable + "2000000"}
			r.runScenarios(t, env...)
			t.Run("real driver", func(t *testing.T) { r.checkRealDriver(t, env...) })
		})
	}
}

func TestEveryWayToOpenTheDriver(t *testing.T) {
	r := newRig(t)
	full := filepath.Join(r.sim, "libcuda.so.1")
	links := t.TempDir()
	for _, name := range []string{"libcuda.so", "libcuda.so.595.45.04"} {
		if err := os.Symlink(full, filepath.Join(links, name)); err != nil {
			t.Fatal(err)
		}
	}
	foreign := t.TempDir()
	if err := os.WriteFile(filepath.Join(foreign, "libcuda.so.1"), testenv.Must(embedded.ReadFile("lib/arm64/audit.so")), 0o755); err != nil {
		t.Fatal(err)
	}
	path := []string{"LD_LIBRARY_PATH=" + strings.Join([]string{t.TempDir(), foreign, links, r.sim}, ":")}
	for _, names := range [][]string{
		{"libcuda.so.1"}, {"libcuda.so"}, {full}, {filepath.Join(links, "libcuda.so.595.45.04")},
		{"libcuda.so.1", full}, {full, "libcuda.so.1"}, {"libcuda.so", "libcuda.so.1", full, "libcuda.so"},
		{"/nowhere/libcuda.so.1", "libcuda.so.1"}, {"libnvidia-ml.so.1", "libcuda.so.1"},
	} {
		r.run(t, path, append([]string{"plain"}, names...)...)
	}
	r.run(t, []string{"LD_PRELOAD=" + full}, "plain")

	linked := newRig(t, "-Wl,--no-as-needed,-rpath,"+r.sim, full)
	linked.run(t, nil, "plain")
	linked.run(t, []string{"LD_LIBRARY_PATH="}, "unlisted", full) // NVML is not found
}

func TestProcessTreeSharesTheClaim(t *testing.T) {
	r := newRig(t)
	limit := r.limit(t)
	const script = `hog 2GiB 600 >first & until [ -s first ]; do sleep 0.01; done
		hog 2GiB 0; echo "beside it: $?"
		kill -9 $!; wait $!
		hog 2GiB 0; echo "after it: $?"`
	cmd := exec.Command("sh", "-c", script)
	cmd.Dir = t.TempDir()
	cmd.Env = limit.Environ(append(r.environ(t), "PATH="+r.sim+":"+os.Getenv("PATH")))
	out := mustRun(t, cmd)
	for _, want := range []string{"out of memory", "beside it: 1", "after it: 0"} {
		if !strings.Contains(out, want) {
			t.Errorf("want %q in:\n%s", want, out)
		}
	}
	if got, want := limit.Wanted(), int64(4*gib+800<<20); got != want {
		t.Errorf("the job wanted %d bytes, want %d", got, want)
	}
}

func TestProcessThatOutlivesItsJobIsStillLimited(t *testing.T) {
	r := newRig(t)
	limit := r.limit(t)
	cmd := exec.Command(r.client, "plain", "libcuda.so.1")
	cmd.Env = limit.Environ(r.environ(t))
	if err := limit.Close(); err != nil {
		t.Fatal(err)
	}
	mustRun(t, cmd)
}

func TestLibraryWithMuchThreadLocalStorageLoads(t *testing.T) {
	r := newRig(t)
	library := filepath.Join(t.TempDir(), "liballocator.so")
	cc := exec.Command("cc", "-shared", "-fPIC", "-ftls-model=initial-exec", "-o", library, "-xc", "-")
	cc.Stdin = strings.NewReader("__thread char cache[8000]; char *get(void) { return cache; }")
	mustRun(t, cc)
	r.run(t, []string{"LD_PRELOAD=" + library}, "plain", "libcuda.so.1")
}

// wrapped returns the rows of WRAPPED: symbol, name, version and stream.
func wrapped() [][]string {
	var rows [][]string
	source := string(testenv.Must(os.ReadFile("c/limit.h")))
	for _, m := range regexp.MustCompile(`X\((\w+), (\w+), (\d+), (\w+)\)`).FindAllStringSubmatch(source, -1) {
		rows = append(rows, m[1:])
	}
	return rows
}

// When NVIDIA's headers gain a call or a revision that may take device memory, this names it.
func TestHeadersHaveNoOtherWayToAllocate(t *testing.T) {
	typedefs := string(testenv.Must(os.ReadFile(filepath.Join(newRig(t).headers, "cudaTypedefs.h"))))
	mayAllocate := regexp.MustCompile(`Alloc|Create|Instantiate|Retain`)
	takesNone := regexp.MustCompile(`Host|Get|Node$|^cu(Event|Stream|Link|Tex|Surf|UserObject|Multicast|GreenCtx|Graph(Create|Retain|Conditional))`)
	rows := wrapped()
	for _, m := range regexp.MustCompile(`\*PFN_(cu\w+?)_v(\d+)(_ptsz)?\)`).FindAllStringSubmatch(typedefs, -1) {
		name, version, perThread := m[1], m[2], m[3] != ""
		isWrapped := slices.ContainsFunc(rows, func(row []string) bool {
			return row[1] == name && row[2] == version && (row[3] == "PER_THREAD") == perThread
		})
		if mayAllocate.MatchString(name) && !takesNone.MatchString(name) && !isWrapped {
			t.Errorf("%s is not wrapped", m[0])
		}
	}
}

func TestInFrontOfTheRealDriver(t *testing.T) { newRig(t).checkRealDriver(t) }

// With NVIDIA's own libcuda behind the wrapper, each wrapped call leads to the wrapper, by its symbol
// and by cuGetProcAddress, and a launch leads straight to the driver. It needs no device.
func (r *rig) checkRealDriver(t *testing.T, env ...string) {
	driver := testenv.RealCUDA(t)
	var questions, want []string
	ask := func(question, answer string) {
		questions = append(questions, question)
		want = append(want, answer)
	}
	for _, row := range wrapped() {
		symbol, name, version, stream := row[0], row[1], row[2], row[3]
		flags := map[string]string{"ANY_STREAM": "0", "LEGACY": "1", "PER_THREAD": "2"}[stream]
		ask(symbol, "wrapper "+symbol)
		ask(name+" "+version+" "+flags, "wrapper "+symbol)
	}
	ask("cuMemAlloc 12090 2", "wrapper cuMemAlloc_v2")
	ask("cuCtxCreate 12040 0", "wrapper cuCtxCreate_v3")
	ask("cuNoSuchCall 12000 0", "none")
	for _, launch := range []string{"cuLaunchKernel", "cuLaunchKernelEx", "cuGraphLaunch", "cuMemcpyAsync", "cuStreamSynchronize"} {
		ask(launch, "driver")
		ask(launch+" 12090 2", "driver")
	}

	for _, library := range []string{"libcuda.so.1", filepath.Join(driver, "libcuda.so.1")} {
		cmd := exec.Command(r.client, "where", library)
		cmd.Env = r.limit(t).Environ(append(env, "LD_LIBRARY_PATH="+driver))
		cmd.Stdin = strings.NewReader(strings.Join(questions, "\n") + "\n")
		answers := strings.Split(strings.TrimSpace(mustRun(t, cmd)), "\n")
		if len(answers) != len(questions) {
			t.Fatalf("%d answers to %d questions: %q", len(answers), len(questions), answers)
		}
		for i, answer := range answers {
			if !strings.HasPrefix(answer+" ", want[i]+" ") {
				t.Errorf("%s leads to %q, want %q", questions[i], answer, want[i])
			}
		}
	}
}
