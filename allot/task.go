package allot

import (
	"fmt"
	"strings"

	"github.com/berth/berth/internal/system/allotment"
)

// A Task is this process's place in a distributed job. A process on its own,
// such as a batch script, is rank 0 of 1.
type Task struct {
	// Launcher is "torchrun", "openmpi", "mpich" (also for Intel MPI), "srun", or ""
	// for none. Where one started another, it is the innermost.
	Launcher string

	// Rank counts from 0 among all WorldSize tasks, and LocalRank among the
	// LocalWorldSize tasks on this node. If the launcher does not count those,
	// LocalWorldSize is LocalRank+1.
	Rank, LocalRank, WorldSize, LocalWorldSize int

	// MasterAddr and MasterPort say where the tasks meet: MASTER_ADDR and
	// MASTER_PORT if set; else, under srun, the step's first node and a port that
	// all its tasks share and that differs between steps; else "" and 0.
	MasterAddr string
	MasterPort int

	// Warnings name the environment variables that are malformed or look stale.
	Warnings []string
}

// CurrentTask returns this process's Task. It fails if a launcher's variables
// are set but give no rank, since every task might then take itself for the
// only one. The Task is then rank 0 of 1, for a caller that can go on alone.
func CurrentTask() (Task, error) {
	j := current()
	t := Task{
		Launcher: j.Launcher,
		Rank:     j.Rank, WorldSize: j.WorldSize,
		LocalRank: j.LocalRank, LocalWorldSize: j.LocalWorldSize,
		MasterAddr: j.MasterAddr, MasterPort: j.MasterPort,
		Warnings: j.Warnings,
	}
	if j.Unranked {
		return t, fmt.Errorf("allot: cannot tell this task's rank: %s", strings.Join(j.Warnings, "; "))
	}
	return t, nil
}

// GPU returns the index of the GPU that the task should use, given how many it
// can see. That is 0 if the launcher bound it to one GPU, and its local rank if
// it sees the whole node's; with too few to go round, tasks share them evenly.
// ok is false if it sees none.
func (t Task) GPU(visible int) (index int, ok bool) {
	if visible <= 0 {
		return 0, false
	}
	return allotment.GPUIndex(t.LocalRank, visible), true
}
