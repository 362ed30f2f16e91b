// Package childenv decides how a command is started inside a job: whether it
// queues, and which variables tell it its rank and its number of threads.
package childenv

import (
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/system/allotment"
)

// threadVars size the thread pools of OpenMP, MKL and OpenBLAS. One overrides
// another, so they are set all together or not at all.
var threadVars = [...]string{"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"}

// Execs reports whether the command should replace berth, without queueing and
// with CUDA_VISIBLE_DEVICES left alone. That is so for a task of srun that
// claims no memory, since SLURM has placed it.
func Execs(j *allotment.Job, claimsMemory bool) bool { return j.InStep && !claimsMemory }

// Vars returns the NAME=value entries to add to the environment of the command
// argv, which will see the given number of GPUs. It leaves out the variables
// that the user set, but not those that are set and empty.
func Vars(j *allotment.Job, argv []string, gpus int) []string {
	var vars []string
	isSet := func(name string) bool { return j.Env.Get(name) != "" }
	set := func(name, value string) {
		if !isSet(name) {
			vars = append(vars, name+"="+value)
		}
	}
	if j.InStep && j.Launcher != "" {
		// Scripts use the local rank to pick their GPU.
		local := j.LocalRank
		if gpus > 0 {
			local = allotment.GPUIndex(local, gpus)
		}
		set("RANK", strconv.Itoa(j.Rank))
		set("WORLD_SIZE", strconv.Itoa(j.WorldSize))
		if !startsOwnWorkers(j) {
			set("LOCAL_RANK", strconv.Itoa(local))
		}
		set("MASTER_ADDR", j.MasterAddr)
		set("MASTER_PORT", strconv.Itoa(j.MasterPort))
	}
	limited := int64(j.Cores()) < j.CPUs.From(allotment.FromMachine)
	if limited && !slices.ContainsFunc(threadVars[:], isSet) && !isTorchrun(argv) {
		for _, name := range threadVars {
			set(name, strconv.Itoa(j.Cores()))
		}
	}
	return vars
}

// startsOwnWorkers reports whether the task is one from which Lightning starts a worker for each
// GPU. It does so in jobs of these names, unless LOCAL_RANK says that a launcher already has.
func startsOwnWorkers(j *allotment.Job) bool {
	name := j.Env.Get("SLURM_JOB_NAME")
	return j.WorldSize == 1 && (name == "interactive" || name == "bash")
}

// Environ returns the job's environment with berth's NAME=value assignments, and with the note
// by which another job that inherits them knows that they are not the user's.
func Environ(j *allotment.Job, assignments []string) []string {
	if len(assignments) == 0 {
		return j.Env
	}
	return j.Env.With(assignments...).With(j.Env.Note(assignments))
}

// Outer returns the environment of a process inside a job as it was outside, but for the
// variables that the job itself has changed.
func Outer(env []string) []string {
	isLease := func(entry string) bool { return strings.HasPrefix(entry, "BERTH_LEASE=") }
	return slices.DeleteFunc(allotment.Env(env).BeforeBerth(), isLease)
}

// Script returns lines for a POSIX shell that turn its environment into that of [Environ].
func Script(j *allotment.Job, assignments []string) string {
	var script strings.Builder
	for _, name := range j.Undone {
		if value, wasSet := j.Env.Lookup(name); wasSet {
			script.WriteString(export(name + "=" + value))
		} else if consistsOf(name, nameCharacters) {
			script.WriteString("unset " + name + "\n")
		}
	}
	for _, assignment := range assignments {
		script.WriteString(export(assignment))
	}
	if len(assignments) > 0 {
		script.WriteString(export(j.Env.Note(assignments)))
	}
	return script.String()
}

const nameCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

func consistsOf(s, characters string) bool { return strings.Trim(s, characters) == "" }

// export returns a shell's line for an assignment, or nothing if a shell can have no such variable.
func export(assignment string) string {
	name, value, _ := strings.Cut(assignment, "=")
	if !consistsOf(name, nameCharacters) {
		return ""
	}
	if !consistsOf(value, nameCharacters+".-") {
		value = "'" + strings.ReplaceAll(value, "'", `'\''`) + "'"
	}
	return "export " + name + "=" + value + "\n"
}
