package allotment

// A process may carry the variables of several launchers: mpirun starts its daemons with srun,
// and either may start torchrun. They are read from the outermost in, and the innermost counts.

import (
	"cmp"
	"strconv"
)

// The launchers.
const (
	Torchrun = "torchrun"
	Srun     = "srun"
	OpenMPI  = "openmpi"
	MPICH    = "mpich" // also Intel MPI and MVAPICH, which share its launcher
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

// UnderMPI reports whether mpirun or mpiexec started the task.
func (t Task) UnderMPI() bool { return t.Launcher == OpenMPI || t.Launcher == MPICH }

// rankVars are the names under which a launcher numbers its processes.
type rankVars struct{ launcher, rank, size, localRank, localSize string }

var (
	srunVars     = rankVars{Srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""}
	torchrunVars = rankVars{Torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}
	mpichVars    = rankVars{MPICH, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"}
	openMPIVars  = rankVars{
		OpenMPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
	}
)

func (r *reader) task(a allocation) Task {
	t := Task{WorldSize: 1, LocalWorldSize: 1}
	step := a.step
	if step != nil {
		r.require("this task's rank is unknown", srunVars.rank, srunVars.size, srunVars.localRank)
		t.LocalWorldSize = max(1, step.tasksOnNode)
		t = r.ranks(srunVars, t)
	}
	t = r.mpi(t)
	if t.UnderMPI() {
		step = nil // it is that of mpirun's own daemons
	}
	if r.hasRankAndSize(torchrunVars, t) {
		t = r.torchrun(t, a.staleStep)
	} else if t.Launcher == Srun {
		r.checkLocalRank(t)
	}
	return r.withMaster(t, step)
}

// mpi returns the task that mpirun or mpiexec started inside outer, or else outer.
func (r *reader) mpi(outer Task) Task {
	localRankSet := r.env.Get(mpichVars.localRank) != ""
	switch {
	case r.hasRankAndSize(openMPIVars, outer):
		return r.ranks(openMPIVars, outer)
	case outer.Launcher == Srun && !localRankSet:
		return outer // srun --mpi=pmi2 sets PMI_RANK and PMI_SIZE too
	case r.hasRankAndSize(mpichVars, outer):
		return r.ranks(mpichVars, outer)
	case localRankSet && r.env.Get("PMI_PORT") != "":
		r.ignore(mpichVars.size, "mpiexec -pmi-port does not say how many ranks there are; leave that flag out")
		return Task{WorldSize: 1, LocalWorldSize: 1, Unranked: true}
	}
	return outer
}

// withMaster fills in where the tasks meet: where the user said, or else on the step's first node.
func (r *reader) withMaster(t Task, s *step) Task {
	port, _ := r.number("MASTER_PORT", 1, 65535)
	t.MasterPort = int(port)
	t.MasterAddr = r.env.Get("MASTER_ADDR")
	if s == nil {
		return t
	}
	if t.MasterAddr == "" {
		t.MasterAddr = s.firstHost
		if t.Launcher == Srun && t.Rank == 0 && s.node != 0 { // as with --distribution=arbitrary
			r.warnf("rank 0 is not on the step's first node, %.60q, where the tasks will look for it; set MASTER_ADDR to this node",
				s.firstHost)
		}
	}
	if t.MasterPort == 0 {
		t.MasterPort = r.port(s)
	}
	return t
}

// torchrun returns the task that RANK and WORLD_SIZE describe, inside outer. They always count,
// but draw a warning if no launcher can have set them.
func (r *reader) torchrun(outer Task, staleStep bool) Task {
	const remedy = "unset them if they are left over"
	t := r.ranks(torchrunVars, outer)
	switch {
	case t.Launcher != Torchrun || r.env.Get("TORCHELASTIC_RUN_ID") != "":
	case outer.Launcher == "":
		if staleStep {
			r.warnf("using RANK=%d and WORLD_SIZE=%d, but this job was submitted by a task; %s", t.Rank, t.WorldSize, remedy)
		}
	case t.Rank == outer.Rank && t.WorldSize == outer.WorldSize:
		// A script, or berth run, only copied the outer launcher's ranks.
		t.Launcher = outer.Launcher
		t.LocalWorldSize = max(outer.LocalWorldSize, t.LocalRank+1)
		t.localCounted = outer.localCounted
	case t.WorldSize <= outer.WorldSize || !t.localCounted:
		r.warnf("using RANK=%d and WORLD_SIZE=%d, but %s started this as task %d of %d; %s",
			t.Rank, t.WorldSize, outer.Launcher, outer.Rank, outer.WorldSize, remedy)
	}
	return t
}

// checkLocalRank warns of a LOCAL_RANK that a batch script exported for all its
// tasks, which would put them all on one GPU.
func (r *reader) checkLocalRank(t Task) {
	value := r.env.Get(torchrunVars.localRank)
	gpus, _ := r.env.listedGPUs()
	namesOnlyGPU := value == "0" && gpus == 1
	if value != "" && value != strconv.Itoa(t.LocalRank) && !namesOnlyGPU {
		r.ignore(torchrunVars.localRank, "srun started this as task %d on its node%s", t.LocalRank, adviceToUnset)
	}
}

// adviceToUnset ends a warning about a variable that berth run will not replace.
const adviceToUnset = "; unset it, or other programs will believe it"

// hasRankAndSize reports whether a launcher's rank and size are set. One alone proves
// nothing, and draws a warning unless it agrees with what is known.
func (r *reader) hasRankAndSize(v rankVars, known Task) bool {
	rank := r.env.Get(v.rank)
	size := r.env.Get(v.size)
	switch {
	case rank != "" && size != "":
		return true
	case rank != "" && rank != strconv.Itoa(known.Rank):
		r.ignore(v.rank, "%s is not set%s", v.size, adviceToUnset)
	case size != "" && size != strconv.Itoa(known.WorldSize):
		r.ignore(v.size, "%s is not set%s", v.rank, adviceToUnset)
	}
	return false
}

// ranks returns the task that v describes, or outer if v gives no rank.
func (r *reader) ranks(v rankVars, outer Task) Task {
	size := r.count(v.size)
	rank, ok := r.index(v.rank, cmp.Or(size, maxCount))
	if !ok || size == 0 {
		if outer.Launcher == "" {
			return Task{WorldSize: 1, LocalWorldSize: 1, Unranked: true}
		}
		return outer
	}
	t := Task{Launcher: v.launcher, Rank: rank, WorldSize: size, LocalWorldSize: 1}
	localBound := size
	if v.localSize == "" {
		t.LocalWorldSize = min(outer.LocalWorldSize, size)
	} else if n, ok := r.number(v.localSize, 1, int64(size)); ok {
		t.LocalWorldSize = int(n)
		t.localCounted = true
		localBound = int(n)
	}
	t.LocalRank, ok = r.index(v.localRank, localBound)
	if !ok && outer.LocalRank < localBound {
		t.LocalRank = outer.LocalRank
	}
	t.LocalWorldSize = max(t.LocalWorldSize, t.LocalRank+1)
	return t
}
