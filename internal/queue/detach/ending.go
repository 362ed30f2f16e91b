package detach

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/berth/berth/internal/system/proc"
)

// SlurmStep returns the slurmstepd that this process descends from, or zero. It ends with the
// batch script or the step. Where SLURM tracks a job by its process tree or group, a detached
// process escapes it, and must watch this one so as not to use GPUs that are no longer its own.
func SlurmStep() proc.ID {
	for pid := os.Getppid(); pid > 1; {
		parent, ok := proc.Stat(pid)
		if !ok {
			break
		}
		if parent.Name == "slurmstepd" {
			return proc.Identify(pid)
		}
		pid = parent.Parent
	}
	return proc.ID{}
}

// HasEnded reports whether a process from [SlurmStep] is gone.
func HasEnded(step proc.ID) bool {
	_, found := proc.Find(step)
	return step != proc.ID{} && !found
}

// MachineIsStopping reports whether systemd is shutting the machine down.
func MachineIsStopping() bool {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	state, _ := exec.CommandContext(ctx, "systemctl", "is-system-running").Output() // it fails unless all is well
	return strings.TrimSpace(string(state)) == "stopping"
}
