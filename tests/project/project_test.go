package project

import (
	"bytes"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

const module = "github.com/berth/berth"

// goCommand runs the go command in the top folder and returns its lines.
func goCommand(t *testing.T, env []string, args ...string) []string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Env, cmd.Stderr = testenv.Root(t), append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

// local returns a package's path within the module, with "." for the root.
func local(path string) (string, bool) {
	if path == module {
		return ".", true
	}
	return strings.CutPrefix(path, module+"/")
}
