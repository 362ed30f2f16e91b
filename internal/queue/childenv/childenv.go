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
// claims no memory: SLURM has placed it, and signals every process of a task,
// so a wrapper that forwards signals would double them.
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
		set("LOCAL_RANK", strconv.Itoa(local))
		set("MASTER_ADDR", j.MasterAddr)
		set("MASTER_PORT", strconv.Itoa(j.MasterPort))
	}
	limited := j.CPUs.Least().Amount < j.CPUs.From(allotment.FromMachine)
	if limited && !slices.ContainsFunc(threadVars[:], isSet) && !isTorchrun(argv) {
		for _, name := range threadVars {
			set(name, strconv.Itoa(j.Cores()))
		}
	}
	return vars
}

// Environ returns the job's environment with [Vars] added. No name that it adds
// appears twice, so the result suits exec.
func Environ(j *allotment.Job, argv []string, gpus int) []string {
	env := slices.Clone(j.Env)
	for _, v := range Vars(j, argv, gpus) {
		name, _, _ := strings.Cut(v, "=")
		env = slices.DeleteFunc(env, func(old string) bool { return strings.HasPrefix(old, name+"=") })
		env = append(env, v)
	}
	return env
}

// Script returns NAME=value entries as lines that a POSIX shell can evaluate.
func Script(vars []string) string {
	var b strings.Builder
	for _, v := range vars {
		name, value, _ := strings.Cut(v, "=")
		if strings.Trim(value, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-") != "" {
			value = "'" + strings.ReplaceAll(value, "'", `'\''`) + "'"
		}
		b.WriteString("export " + name + "=" + value + "\n")
	}
	return b.String()
}
