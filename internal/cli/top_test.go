package cli

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/monitor"
	"github.com/berth/berth/internal/testenv"
	"github.com/berth/berth/internal/text/size"
)

// A watched machine has two simulated GPUs of 24 GiB, on which a context costs 1 GiB.
type watched struct {
	t   *testing.T
	env []string
}

func newWatched(t *testing.T, env ...string) *watched {
	sim := testenv.CUDASim(t)
	return &watched{t, append([]string{
		"PATH=" + strings.Join([]string{filepath.Dir(testenv.Berth(t)), sim, os.Getenv("PATH")}, ":"), "HOME=" + t.TempDir(), "TERM=xterm", "LANG=C.UTF-8",
		"LD_LIBRARY_PATH=" + sim, "CUDASIM_DEVICES=24GiB,24GiB", "CUDASIM_CONTEXT=1GiB", "CUDASIM_STATE=" + t.TempDir(), ledger.EnvDir + "=" + t.TempDir(),
	}, env...)}
}

func (w *watched) command(script string) *exec.Cmd {
	cmd := exec.Command("sh", "-c", script)
	cmd.Env = w.env
	return cmd
}

func (w *watched) output(script string) string {
	w.t.Helper()
	out, err := w.command(script).Output()
	if err != nil {
		w.t.Fatalf("%s: %v", script, err)
	}
	return string(out)
}

// start returns the first line with marker in it. The script lives until the test ends.
func (w *watched) start(marker, script string) string {
	w.t.Helper()
	cmd := w.command("exec " + script + " 2>&1")
	out, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		w.t.Fatal(err)
	}
	w.t.Cleanup(func() { _, _ = cmd.Process.Signal(syscall.SIGTERM), cmd.Wait() })
	for lines := bufio.NewScanner(out); lines.Scan(); {
		if strings.Contains(lines.Text(), marker) {
			return lines.Text()
		}
	}
	w.t.Fatalf("%s never said %q", script, marker)
	return ""
}

// snapshot waits until the wrappers have recorded their commands.
func (w *watched) snapshot(env string) (s monitor.Snapshot) {
	w.t.Helper()
	testenv.Eventually(w.t, "every running job to have a pid", func() bool {
		s = monitor.Snapshot{}
		if err := json.Unmarshal([]byte(w.output(env+" berth top --json")), &s); err != nil {
			w.t.Fatal(err)
		}
		return !slices.ContainsFunc(s.Jobs, func(j monitor.Job) bool { return j.State == ledger.Running && j.PID == nil })
	})
	return s
}

func TestTopCountsJobsAndOutsiders(t *testing.T) {
	w := newWatched(t)
	const capacity = 24*size.GiB - 384*size.MiB
	w.start("holds", "berth run --name train --devices 0 --mem 8GiB -- hog 5GiB 86400")
	w.start("holds", "hog 3GiB 86400")
	w.start("waiting", "berth run --name next --devices 0 --mem 14GiB -- true")

	s := w.snapshot("")
	d := s.Devices[0]
	if len(s.Devices) != 2 || *d.Total != 24*size.GiB || *d.Used != 10*size.GiB || *d.Claimed != 8*size.GiB || *d.Available != capacity-12*size.GiB || *d.SMIIndex != 1 || !d.Simulated {
		t.Errorf("the devices are wrong:\n%s", w.output("berth top --json"))
	}
	if j := s.Jobs; len(j) != 3 ||
		j[0].State != "running" || *j[0].Name != "train" || *j[0].Used != 6*size.GiB || *j[0].Claim != 8*size.GiB || !slices.Equal(j[0].Devices, []string{"cuda:0"}) ||
		j[1].State != "outside" || j[1].ID != nil || j[1].Claim != nil || *j[1].Name != "hog" || *j[1].Used != 4*size.GiB ||
		j[2].State != "waiting" || j[2].PID != nil || j[2].Used != nil || *j[2].Claim != 14*size.GiB || *j[2].Place != 1 {
		t.Errorf("the jobs are wrong:\n%s", w.output("berth top --json"))
	}

	// From where only the other card is visible, that one is cuda:0.
	if other := w.snapshot("CUDA_VISIBLE_DEVICES=1"); len(other.Devices) != 1 || other.Devices[0].UUID != s.Devices[1].UUID || other.Jobs[0].Devices[0] != d.UUID {
		t.Errorf("with one card hidden:\n%s", w.output("CUDA_VISIBLE_DEVICES=1 berth top --json"))
	}

	for command, want := range map[string]string{"top": "1st in line: need 14.0 GiB, best is 11.6 GiB on cuda:0", "metrics": `berth_jobs{state="waiting"} 1`} {
		report := filepath.Join(t.TempDir(), "report")
		if out := w.output("CUDASIM_REPORT='" + report + "' berth " + command); !strings.Contains(out, want) || strings.Contains(out, "\x1b") {
			t.Errorf("berth %s printed\n%s\nwant %q", command, out, want)
		}
		if calls, _ := os.ReadFile(report); !strings.Contains(string(calls), "nvmlDeviceGetMemoryInfo") || strings.Contains(string(calls), "CtxRetain") {
			t.Errorf("berth %s should read NVML and open no context, but called %s", command, calls)
		}
	}
}

func TestTopFlagsAJobOnTheWrongDevice(t *testing.T) {
	w := newWatched(t)
	w.start("holds", "berth run --devices 1 --mem 8GiB -- env CUDA_VISIBLE_DEVICES=1 hog 2GiB 86400")
	if j := w.snapshot("").Jobs[0]; !slices.Equal(j.Devices, []string{"cuda:1"}) || !slices.Equal(j.Stray, []string{"cuda:0"}) || *j.Used != 3*size.GiB {
		t.Errorf("the job is wrong:\n%s", w.output("berth top --json"))
	}
	if out := w.output("berth top"); !strings.Contains(out, "uses cuda:0, which it was not given") {
		t.Errorf("the job is not flagged:\n%s", out)
	}
}

func TestTopShowsAnIdleJobBesideABusyOne(t *testing.T) {
	w := newWatched(t)
	w.start("holds", "berth run --devices 0 --name busy --mem 4GiB -- hog 2GiB 86400")
	w.start("started", "berth run --devices 0 --name idle --mem 4GiB -- sleep 86400")
	testenv.Eventually(t, "only the job that does nothing to be idle", func() bool {
		idle := map[string]bool{}
		for _, j := range w.snapshot("").Jobs {
			idle[*j.Name] = j.IdleSeconds != nil
		}
		return idle["idle"] && !idle["busy"]
	})
}

func TestTopWithHiddenPIDs(t *testing.T) {
	for _, quirk := range []string{"nopids", "hostpids", "wddm"} {
		w := newWatched(t, "CUDASIM_QUIRKS="+quirk)
		w.start("holds", "berth run --devices 0 --mem 8GiB -- hog 5GiB 86400")
		if s := w.snapshot(""); s.Jobs[0].Used != nil || *s.Devices[0].Available != 10*size.GiB-384*size.MiB {
			t.Errorf("with %s the claim should count in full:\n%s", quirk, w.output("berth top --json"))
		}
	}
}

func TestTopIsLiveOnATerminal(t *testing.T) {
	_, err := exec.LookPath("tmux")
	testenv.Need(t, err == nil, "tmux is not installed")
	w := newWatched(t)
	dir, err := os.MkdirTemp("/tmp", "top") // a socket's path must be short
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	tmux := "tmux -u -f /dev/null -S " + dir + "/socket "
	w.output(tmux + `new-session -d -x 120 -y 24 sh -c 'berth top --interval 100ms; echo "status $?"; read x'`)
	defer w.output(tmux + "kill-server")
	shows := func(want string) {
		t.Helper()
		testenv.Eventually(t, "the screen to show "+want, func() bool { return strings.Contains(w.output(tmux+"capture-pane -p"), want) })
	}
	shows("0 running, 0 waiting")
	w.start("holds", "berth run --mem 8GiB -- hog 5GiB 86400")
	shows("1 running, 0 waiting")
	w.output(tmux + "send-keys q")
	shows("status 0")
}
