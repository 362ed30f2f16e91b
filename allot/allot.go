// Package allot tells a program what it has been given: how many cores, how
// much memory, and which rank and GPU in a distributed job.
//
// It understands SLURM, PBS, Torque, Grid Engine and LSF; torchrun, Open MPI, MPICH
// and Intel MPI; and affinity masks and cgroups (v1 and v2).
// Each call reads them anew, so keep the answer rather than ask in a loop.
//
// The package loads no GPU driver and needs no C library, so a program that
// imports it links statically.
package allot

import (
	"errors"
	"os"

	"github.com/berth/berth/internal/system/allotment"
)

// An Allotment is the part of the machine that this process should use.
type Allotment struct {
	// Cores is the least of the scheduler's share for this task, the affinity mask, the
	// tightest cgroup quota (rounded down) and the machine's CPUs, divided among
	// the ranks of torchrun or MPI on this node. It is at least 1.
	Cores int
	// CoresFrom is "slurm", "pbs", "gridengine", "lsf", "affinity", "cgroup" or "machine".
	CoresFrom string

	// Memory is the least, in bytes, of SLURM's grant, the tightest cgroup limit
	// and the machine's memory. The job's tasks on this node share it.
	Memory int64
	// MemoryFrom is "slurm", "cgroup" or "machine".
	MemoryFrom string

	// Warnings name the environment variables that are malformed or look
	// stale. The other fields are safe to use all the same.
	Warnings []string
}

// Detect returns this process's Allotment. It fails only if nothing says how
// much memory there is; Memory is then 0 and the cores are still right.
func Detect() (Allotment, error) {
	j := current()
	memory := j.Memory.Least()
	a := Allotment{
		Cores: j.Cores(), CoresFrom: j.CPUs.Least().From,
		Memory: memory.Amount, MemoryFrom: memory.From,
		Warnings: j.Warnings,
	}
	if a.Memory == 0 {
		return a, errors.New("allot: this system does not say how much memory it has")
	}
	return a, nil
}

// Cores returns how many threads this process should keep busy, as
// [Allotment] describes. It is at least 1.
func Cores() int { return current().Cores() }

// Workers returns how many worker processes to start: [Cores] on a node that
// a scheduler allocated, and 1 elsewhere, where the machine may be shared.
func Workers() int { return current().Workers() }

func current() *allotment.Job { return allotment.Read(allotment.Host(os.Environ())) }
