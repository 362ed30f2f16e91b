package python

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/internal/testenv"
)

const (
	ordinaryUser  = 65534
	scenarioLimit = 4 * time.Minute
)

// A user has a home with the wheel, the scenarios and the programs that they need.
type user struct{ home string }

func (u user) path(parts ...string) string {
	return filepath.Join(append([]string{u.home}, parts...)...)
}

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// lend makes a folder readable in the home, since root's own may be closed to others.
func (u user) lend(t *testing.T, dir, name string) {
	t.Helper()
	if os.Geteuid() != 0 {
		output(t, exec.Command("ln", "-s", dir, u.path(name)))
		return
	}
	output(t, exec.Command("sh", "-c", `cp -al "$0" "$1" || { rm -rf "$1" && cp -a "$0" "$1"; }`, dir, u.path(name)))
}

// shell runs a script in the home, on a simulated machine of its own, with no Go on the path.
func (u user) shell(t *testing.T, script string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), scenarioLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, "/bin/sh", "-euc", `mkdir -p "$CUDASIM_STATE"; `+script)
	machine := u.path("machines", filepath.Base(t.Name()))
	cmd.Dir = u.home
	cmd.Env = []string{
		"HOME=" + u.home, "PATH=" + u.path("tools"), "OMP_NUM_THREADS=1",
		"BERTH_LEDGER_DIR=" + machine + "/ledger", "XDG_STATE_HOME=" + machine + "/state",
		"LD_LIBRARY_PATH=" + u.path("cudasim"), "CUDASIM_STATE=" + machine + "/sim", "CUDASIM_DEVICES=24GiB,40GiB",
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: ordinaryUser, Gid: ordinaryUser}
	}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 10 * time.Second // what a failed scenario leaves behind may hold its output open
	output(t, cmd)
}

func newUser(t *testing.T) user {
	root := testenv.Root(t)
	peers := testenv.Peers(t)
	installers := filepath.Join(filepath.Dir(peers), "installers")
	_, err := os.Stat(filepath.Join(installers, "complete"))
	testenv.Need(t, err == nil, "Python 3.9, pipx and uv are not installed; run tools/installers")
	sim := testenv.CUDASim(t)

	u := user{testenv.Must(os.MkdirTemp("", "berth-python"))}
	t.Cleanup(func() { _ = os.RemoveAll(u.home) })
	output(t, exec.Command(testenv.Python(t), root+"/tools/wheels", u.path("dist"), "linux/"+runtime.GOARCH))
	u.lend(t, peers, "peers")
	u.lend(t, installers, "installers")
	output(t, exec.Command("cp", "-rL", sim, u.path("cudasim")))
	output(t, exec.Command("cp", "-r", root+"/tests/python/testdata", u.path("scenarios")))
	output(t, exec.Command("cp", root+"/models/tiny-llama.safetensors", u.home))
	output(t, exec.Command("mkdir", u.path("tools")))
	for _, tool := range []string{"sh", "cat", "mkdir", "sleep", "uname"} {
		output(t, exec.Command("ln", "-s", testenv.Must(exec.LookPath(tool)), u.path("tools")))
	}
	output(t, exec.Command("chmod", "-R", "a+rX", u.path("cudasim"), u.path("scenarios"), u.path("dist"), u.path("tools"), u.path("tiny-llama.safetensors")))
	if os.Geteuid() == 0 {
		output(t, exec.Command("chown", "65534", u.home))
	}
	return u
}

func TestWheel(t *testing.T) {
	u := newUser(t)
	u.shell(t, `
		installers/oldest/bin/python -m venv --without-pip old
		installers/oldest/bin/python -m pip --python old/bin/python install --no-index --find-links dist berth
		peers/bin/python -m venv --without-pip --system-site-packages new
		new/bin/python -m pip install --no-index --find-links dist berth`)

	for name, script := range map[string]string{
		"pip": `old/bin/berth run --mem 1GiB -- old/bin/berth load --verify tiny-llama.safetensors
			old/bin/python -m berth version`,
		"pipx and uv": `
			installers/tools/bin/uv tool install --offline --python "$HOME/installers/oldest/bin/python" dist/berth-*.whl
			.local/bin/berth version
			export PIPX_BIN_DIR=$HOME/pipx-bin PIP_NO_INDEX=1
			export PIP_FIND_LINKS=$HOME/installers/tools/lib/python3.12/ensurepip/_bundled # pipx installs a pip of its own
			installers/tools/bin/python -m pipx install dist/berth-*.whl
			pipx-bin/berth version`,
		"the package": "old/bin/python -W error scenarios/package.py",
		"jobs":        "old/bin/python -W error scenarios/jobs.py",
		"Jupyter":     "new/bin/python scenarios/notebook.py",
		"PyTorch":     "new/bin/python scenarios/training.py",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			u.shell(t, script)
		})
	}
}
