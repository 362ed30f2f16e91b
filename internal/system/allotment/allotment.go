// Package allotment works out what a process has been given: cores, memory, and
// its place in a distributed job.
//
// The answer is a pure function of a [System]. Launchers speak through
// environment variables, which outlive their meaning and which anyone can set,
// so each is checked where it is read. One that cannot be right is named in a
// warning and treated as unset.
package allotment

import (
	"math"
	"slices"
)

// The sources of a limit.
const (
	FromSLURM    = "slurm"
	FromAffinity = "affinity"
	FromCgroup   = "cgroup"
	FromMachine  = "machine"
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
	Env    Env
	CPUs   Limits // before torchrun's workers divide them
	Memory Limits // shared by the job's tasks on this node
	Task

	// InSLURM is set on a node that SLURM allocated, and InStep in a task of
	// srun or one of its descendants.
	InSLURM, InStep bool

	// Warnings name the variables that look wrong, and say why.
	Warnings []string
}

// Read works out the Job of a process on s.
func Read(s System) *Job {
	r := &reader{env: s.Env}
	alloc := r.allocation()
	j := &Job{Env: s.Env, InSLURM: alloc.cpusOnNode > 0, InStep: alloc.step != nil}
	j.Task = r.task(alloc)
	j.CPUs = Limits{r.cpuShare(alloc), s.affinityLimit(), s.quotaLimit(), {FromMachine, int64(max(1, s.CPUs)), "CPUs online"}}
	j.Memory = Limits{r.memoryShare(alloc), s.memoryLimit(), {FromMachine, s.Memory, "memory installed"}}
	j.Warnings = r.warnings
	if j.Launcher == OpenMPI {
		j.InStep = false // the step is that of mpirun's own daemons
	}
	return j
}

// Sharers returns how many processes divide the least of j.CPUs among them.
func (j *Job) Sharers() int {
	if j.Launcher == Torchrun && j.localCounted {
		return j.LocalWorldSize
	}
	return 1
}

// Cores returns how many cores the process should use; at least 1.
func (j *Job) Cores() int {
	return max(1, int(min(j.CPUs.Least().Amount, math.MaxInt32))/j.Sharers())
}

// Workers returns Cores under SLURM, and 1 elsewhere.
func (j *Job) Workers() int {
	if j.InSLURM {
		return j.Cores()
	}
	return 1
}
