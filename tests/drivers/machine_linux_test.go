package drivers

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

// A machine runs shell lines with berth and hog on the path, and a driver of its own.
type machine struct {
	t    *testing.T
	dir  string
	env  []string
	user *syscall.Credential // nil for the test's own
}

func newMachine(t *testing.T, devices, quirks string) *machine {
	t.Parallel()
	dir, sim := t.TempDir(), testenv.CUDASim(t)
	return &machine{t: t, dir: dir, env: []string{
		"PATH=" + strings.Join([]string{filepath.Dir(testenv.Berth(t)), sim, os.Getenv("PATH")}, ":"),
		"HOME=" + dir, "TMPDIR=" + dir, "BERTH_LEDGER_DIR=" + dir + "/ledger",
		"LD_LIBRARY_PATH=" + sim, "CUDASIM_DEVICES=" + devices, "CUDASIM_QUIRKS=" + quirks,
		"CUDASIM_STATE=" + dir + "/gpus", "CUDASIM_REPORT=" + dir + "/report.%p",
	}}
}

func (m *machine) command(line string) *exec.Cmd {
	cmd := exec.Command("sh", "-c", line)
	cmd.Dir, cmd.Env = m.dir, m.env
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Credential: m.user}
	return cmd
}

// expect runs a line, and checks its exit status and that its output holds each text.
func (m *machine) expect(status int, line string, texts ...string) string {
	m.t.Helper()
	cmd := m.command(line)
	out, _ := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != status || !holdsAll(out, texts) {
		m.t.Errorf("%s\ngave %v; want %d and %q:\n%s", line, cmd.ProcessState, status, texts, out)
	}
	return string(out)
}

// eventually repeats a line until its output holds each text.
func (m *machine) eventually(line string, texts ...string) {
	m.t.Helper()
	testenv.Eventually(m.t, fmt.Sprintf("%q from %s", texts, line), func() bool {
		out, _ := m.command(line).CombinedOutput()
		return holdsAll(out, texts)
	})
}

func holdsAll(out []byte, texts []string) bool {
	return !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(string(out), text) })
}

// start leaves a command running until the test ends, once its output holds the text.
func (m *machine) start(line, text string) *os.Process {
	m.t.Helper()
	log := testenv.Must(os.CreateTemp(m.dir, "log"))
	defer log.Close()
	cmd := m.command("exec " + line)
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		m.t.Fatal(err)
	}
	m.t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM)
		_ = cmd.Wait()
	})
	testenv.Eventually(m.t, fmt.Sprintf("%q from %s", text, line), func() bool {
		return strings.Contains(string(testenv.Must(os.ReadFile(log.Name()))), text)
	})
	return cmd.Process
}

// A report is cudasim's record of one process.
type report struct {
	PID          int
	Calls        map[string]int
	NVMLSessions int `json:"nvml_sessions"`
}

// readReport returns the zero report for a process that is rewriting it, or has none.
func readReport(path string) (r report) {
	data, _ := os.ReadFile(path)
	_ = json.Unmarshal(data, &r)
	return r
}

func (m *machine) reportOf(pid int) report { return readReport(fmt.Sprint(m.dir, "/report.", pid)) }

// startsOfCUDA counts the processes that have called cuInit.
func (m *machine) startsOfCUDA() (n int) {
	for _, path := range testenv.Must(filepath.Glob(m.dir + "/report.*")) {
		n += min(1, readReport(path).Calls["cuInit"])
	}
	return n
}
