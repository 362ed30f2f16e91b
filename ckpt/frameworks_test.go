package ckpt_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/berth/berth/internal/testenv"
)

// Real Lightning, Trainer, PEFT, accelerate and DCP runs are killed while they save,
// and each must then resume from what the command prints.
func TestKilledRunsResume(t *testing.T) {
	rounds := "8"
	if testenv.Long() {
		rounds = "200"
	}
	cmd := exec.Command(testenv.Python(t), "testdata/kill.py", testenv.Berth(t), t.TempDir(), rounds)
	cmd.Env = append(os.Environ(), "HF_HUB_OFFLINE=1", "OMP_NUM_THREADS=1")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	t.Logf("%s", out)
}
