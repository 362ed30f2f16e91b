// Package allotment works out what a process has been given: cores, memory, and
// its place in a distributed job.
//
// The answer is a pure function of a [System]. Launchers speak through
// environment variables, which outlive their meaning and which anyone can set,
// so each is checked where it is read. One that cannot be right is named in a
// warning and treated as unset.
package allotment

import (
	"cmp"
	"math"
	"slices"
)

// The sources of a limit.
const (
	FromSLURM      = "slurm"
	FromPBS        = "pbs" // also Torque
	FromGridEngine = "gridengine"
	FromLSF        = "lsf"
	FromAffinity   = "affinity"
	FromCgroup     = "cgroup"
	FromMachine    = "machine"
)

// A Limit is one bound on cores or on bytes of memory.
type Limit struct {
	From   string
	Amount int64  // 0 if this source sets none
	Detail string // where the figure comes from, for people
}

// Limits are all the bounds on one resource. The earlier wins a tie.
type Limits []Limit

// Least returns the limit that binds, or the zero Limit if none is set.
func (ls Limits) Least() Limit {
	var least Limit
	for _, l := range ls {
		if l.Amount > 0 && (least.Amount == 0 || l.Amount < least.Amount) {
			least = l
		}
	}
	return least
}

// From returns the amount that one source allows, or 0 if it sets no limit.
func (ls Limits) From(source string) int64 {
	if i := slices.IndexFunc(ls, func(l Limit) bool { return l.From == source }); i >= 0 {
		return ls[i].Amount
	}
	return 0
}

// A Job is what one process has been given.
type Job struct {
	Env    Env      // without what berth set for another task
	Undone []string // the variables in which Env differs from the environment for that reason
	CPUs   Limits   // before the ranks on this node divide them
	Memory Limits   // shared by the job's tasks on this node
	Task

	// InSLURM is set on a node that SLURM allocated, and InStep in a task of
	// srun or one of its descendants.
	InSLURM, InStep bool

	// Warnings name the variables that look wrong, and say why.
	Warnings []string

	scheduled  bool // SLURM or another scheduler gave the job CPUs on this node
	daemonStep bool // this is a rank of MPI, inside the step that runs mpirun's daemons
}

// Read works out the Job of a process on s.
func Read(s System) *Job {
	j := &Job{}
	j.Env, j.Undone = s.Env.undoForOtherTask()
	r := &reader{env: j.Env}
	alloc := r.allocation()
	j.Task = r.task(alloc)
	j.InSLURM = alloc.cpusOnNode > 0
	j.InStep = alloc.step != nil && !j.UnderMPI()
	j.daemonStep = alloc.step != nil && j.UnderMPI()

	scheduler := r.cpuShare(alloc)
	if !j.InSLURM { // SLURM can set the variables of PBS too
		scheduler = cmp.Or(r.otherSchedulerCPUs(s), scheduler)
	}
	j.scheduled = scheduler.Amount > 0
	j.CPUs = Limits{scheduler, s.affinityLimit(), s.quotaLimit(), {FromMachine, int64(max(1, s.CPUs)), "CPUs online"}}
	j.Memory = Limits{r.memoryShare(alloc), s.memoryLimit(), {FromMachine, s.Memory, "memory installed"}}
	j.Warnings = r.warnings
	return j
}

// Cores returns how many cores the process should use; at least 1.
func (j *Job) Cores() int {
	cores := int64(math.MaxInt32)
	for _, limit := range j.CPUs {
		if limit.Amount > 0 {
			cores = min(cores, limit.Amount/int64(j.ranksUnder(limit)))
		}
	}
	return max(1, int(cores))
}

// ranksUnder returns how many processes divide a limit on CPUs among them.
func (j *Job) ranksUnder(limit Limit) int {
	// mpirun gives each rank a mask of its own, and asks srun for one rank's CPUs.
	forOneRank := limit.From == FromAffinity || (limit.From == FromSLURM && j.daemonStep)
	if !j.localCounted || (j.UnderMPI() && forOneRank) {
		return 1
	}
	return j.LocalWorldSize
}

// Scheduled reports whether SLURM or another scheduler gave the job CPUs on this node.
func (j *Job) Scheduled() bool { return j.scheduled }

// Workers returns Cores in a scheduler's job, and 1 elsewhere.
func (j *Job) Workers() int {
	if j.scheduled {
		return j.Cores()
	}
	return 1
}
