package allotment

import "strconv"

// The launchers.
const (
	Torchrun = "torchrun"
	Srun     = "srun"
	OpenMPI  = "openmpi"
)

// A Task is a process's place in a distributed job.
type Task struct {
	Launcher                  string // "" for a process on its own
	Rank, WorldSize           int
	LocalRank, LocalWorldSize int
	MasterAddr                string // "" if unknown
	MasterPort                int    // 0 if unknown

	// Unranked is set when a launcher's variables were there but gave no rank.
	Unranked bool

	localCounted bool // the launcher gave LocalWorldSize; else it is the least possible
}

// rankVars are the names under which a launcher numbers its processes.
type rankVars struct{ launcher, rank, size, localRank, localSize string }

var (
	srunVars     = rankVars{Srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""}
	openMPIVars  = rankVars{OpenMPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"}
	torchrunVars = rankVars{Torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}
)

// task reads the launchers from the outermost in, and the innermost counts:
// mpirun starts its daemons with srun, and either may start torchrun.
func (r *reader) task(a allocation) Task {
	s, t := a.step, Task{WorldSize: 1, LocalWorldSize: 1}
	if s != nil {
		r.require("this task's rank is unknown", srunVars.rank, srunVars.size, srunVars.localRank)
		t.LocalWorldSize = max(1, s.tasksOnNode)
		t = r.ranks(srunVars, t)
	}
	if r.bothSet(openMPIVars, t) {
		t, s = r.ranks(openMPIVars, t), nil
	}
	if r.bothSet(torchrunVars, t) {
		t = r.torchrun(t, a.staleStep)
	} else if t.Launcher == Srun {
		r.checkLocalRank(t)
	}

	port, _ := r.number("MASTER_PORT", 1, 65535)
	t.MasterAddr, t.MasterPort = r.env.Get("MASTER_ADDR"), int(port)
	if s != nil && t.MasterAddr == "" {
		t.MasterAddr = s.firstHost
		if t.Launcher == Srun && t.Rank == 0 && s.node != 0 { // as with --distribution=arbitrary
			r.warnf("rank 0 is not on the step's first node, %.60q, where the tasks will look for it; set MASTER_ADDR to this node", s.firstHost)
		}
	}
	if s != nil && t.MasterPort == 0 {
		t.MasterPort = r.port(s)
	}
	return t
}

// torchrun returns the task that RANK and WORLD_SIZE describe, inside outer.
// They always count, but draw a warning if no launcher can have set them, as
// when a task of berth run submitted this job.
func (r *reader) torchrun(outer Task, staleStep bool) Task {
	t := r.ranks(torchrunVars, outer)
	switch {
	case t.Launcher != Torchrun || r.env.Get("TORCHELASTIC_RUN_ID") != "":
	case outer.Launcher == "":
		if staleStep {
			r.warnf("using RANK=%d and WORLD_SIZE=%d, but this job was submitted by a task; unset them if they are left over", t.Rank, t.WorldSize)
		}
	case t.Rank == outer.Rank && t.WorldSize == outer.WorldSize:
		// A script, or berth run, only copied the outer launcher's ranks.
		t.Launcher, t.LocalWorldSize = outer.Launcher, max(outer.LocalWorldSize, t.LocalRank+1)
	case t.WorldSize <= outer.WorldSize || !t.localCounted:
		r.warnf("using RANK=%d and WORLD_SIZE=%d, but %s started this as task %d of %d; unset them if they are left over",
			t.Rank, t.WorldSize, outer.Launcher, outer.Rank, outer.WorldSize)
	}
	return t
}

// checkLocalRank warns of a LOCAL_RANK that a batch script exported for all its
// tasks, which would put them all on one GPU.
func (r *reader) checkLocalRank(t Task) {
	value := r.env.Get(torchrunVars.localRank)
	if gpus, _ := r.env.listedGPUs(); value != "" && value != strconv.Itoa(t.LocalRank) && (value != "0" || gpus != 1) {
		r.ignore(torchrunVars.localRank, "srun started this as task %d on its node%s", t.LocalRank, stillSeen)
	}
}

// stillSeen ends a warning about a variable that berth run will not replace.
const stillSeen = "; unset it, or other programs will believe it"

// bothSet reports whether a launcher's rank and size are set. One alone proves
// nothing, and draws a warning unless it agrees with what is known.
func (r *reader) bothSet(v rankVars, known Task) bool {
	rank, size := r.env.Get(v.rank), r.env.Get(v.size)
	switch {
	case rank != "" && size != "":
		return true
	case rank != "" && rank != strconv.Itoa(known.Rank):
		r.ignore(v.rank, "%s is not set%s", v.size, stillSeen)
	case size != "" && size != strconv.Itoa(known.WorldSize):
		r.ignore(v.size, "%s is not set%s", v.rank, stillSeen)
	}
	return false
}

// ranks returns the task that v describes, or outer if v gives no rank.
func (r *reader) ranks(v rankVars, outer Task) Task {
	size, bound := r.count(v.size), maxCount
	if size > 0 {
		bound = size
	}
	rank, ok := r.index(v.rank, bound)
	if !ok || size == 0 {
		if outer.Launcher == "" {
			return Task{WorldSize: 1, LocalWorldSize: 1, Unranked: true}
		}
		return outer
	}
	t := Task{Launcher: v.launcher, Rank: rank, WorldSize: size, LocalWorldSize: 1}
	bound = size
	if v.localSize == "" {
		t.LocalWorldSize = min(outer.LocalWorldSize, size)
	} else if n, ok := r.number(v.localSize, 1, int64(size)); ok {
		t.LocalWorldSize, t.localCounted, bound = int(n), true, int(n)
	}
	if t.LocalRank, ok = r.index(v.localRank, bound); !ok && outer.LocalRank < bound {
		t.LocalRank = outer.LocalRank
	}
	t.LocalWorldSize = max(t.LocalWorldSize, t.LocalRank+1)
	return t
}
