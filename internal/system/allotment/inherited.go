package allotment

// A scheduler copies the submitter's environment into a new job. So the ranks, the master and
// the thread counts that berth set for one task reach every task of a job that it submits, where
// they would pass for the user's own choice. To tell them apart, berth notes what it has set,
// and for which task, in one more variable. In any other task they are put back as they were,
// unless someone has changed them since.

import (
	"cmp"
	"maps"
	"net/url"
	"os"
	"slices"
	"strings"
)

// noteVariable holds a URL query. Under the name of each variable that berth set are the value
// that it gave and, if there was one, the value before. The keys below are not such names.
const noteVariable = "BERTH_SET"

const (
	jobKey  = "job"
	taskKey = "task"
	srunKey = "srun"
)

// torchrunSets are the variables that torchrun gives its workers, whatever they were before.
var torchrunSets = []string{"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"}

// identity returns the note's entries that name the task whose environment is e.
func (e Env) identity() url.Values {
	job := cmp.Or(e.Get("SLURM_JOB_ID"), e.Get("PBS_JOBID"), e.Get("LSB_JOBID"))
	if e.Get("NSLOTS") != "" {
		job = cmp.Or(job, e.Get("JOB_ID"))
	}
	return url.Values{
		jobKey:  {job},
		taskKey: {e.Get("SLURM_STEP_ID") + "." + e.Get("SLURM_PROCID")},
		srunKey: {e.Get("SLURM_STEP_LAUNCHER_PORT")},
	}
}

func (e Env) note() url.Values {
	note, _ := url.ParseQuery(e.Get(noteVariable)) // what can be read of it still counts
	return note
}

// Note returns the NAME=value entry that must go with assignments that berth makes in e.
func (e Env) Note(assignments []string) string {
	note := e.note()
	maps.Copy(note, e.identity())
	for _, assignment := range assignments {
		name, value, _ := strings.Cut(assignment, "=")
		before, wasSet := e.Lookup(name)
		switch earlier := note[name]; {
		case len(earlier) > 0 && earlier[0] == before: // an outer berth set it
			earlier[0] = value
		case wasSet:
			note[name] = []string{value, before}
		default:
			note[name] = []string{value}
		}
	}
	return noteVariable + "=" + note.Encode()
}

// stillHas reports whether a variable in the note has the value that berth gave it.
func (e Env) stillHas(name string, note url.Values) bool {
	value, isSet := e.Lookup(name)
	return isSet && value == note[name][0]
}

// restore returns e with a variable in the note as it was before berth set it.
func (e Env) restore(name string, note url.Values) Env {
	if len(note[name]) > 1 {
		return e.With(name + "=" + note[name][1])
	}
	return e.without(name)
}

// BeforeBerth returns e as it was before berth run changed it. A variable that someone has
// changed since stays as it is.
func (e Env) BeforeBerth() Env {
	note := e.note()
	for name := range note {
		if e.stillHas(name, note) {
			e = e.restore(name, note)
		}
	}
	return e.without(noteVariable)
}

// undoForOtherTask returns e without what berth set for another task, and the names that it changed.
func (e Env) undoForOtherTask() (clean Env, undone []string) {
	note := e.note()
	here := e.identity()
	sameJob := note.Get(jobKey) == here.Get(jobKey)
	if len(note) == 0 || (sameJob && note.Get(taskKey) == here.Get(taskKey)) {
		return e, nil
	}
	clean = e.without(noteVariable)
	undone = []string{noteVariable}
	for _, name := range slices.Sorted(maps.Keys(note)) {
		if !e.stillHas(name, note) || e.setAgain(name) {
			continue
		}
		if sameJob && !isForOneTask(name) {
			here[name] = note[name] // a step inside a claim stays inside it
			continue
		}
		clean = clean.restore(name, note)
		undone = append(undone, name)
	}
	if sameJob {
		clean = clean.With(noteVariable + "=" + here.Encode())
	}
	// A batch script that still has the port of the old job's srun has all that step's variables.
	if port := note.Get(srunKey); !sameJob && port != "" && port == here.Get(srunKey) {
		clean = clean.without("SLURM_STEP_ID")
		undone = append(undone, "SLURM_STEP_ID")
	}
	return clean, undone
}

func isForOneTask(name string) bool {
	return slices.Contains(torchrunSets, name) || strings.HasSuffix(name, "_NUM_THREADS")
}

// ForgetOtherTask takes what berth set for another task out of this process's own environment,
// where GPU drivers and child processes would find it.
func ForgetOtherTask() {
	clean, undone := Env(os.Environ()).undoForOtherTask()
	clean.apply(undone...)
}

// ShowGPUsAgain is for a berth run inside a job that was given no GPU, and from which berth
// therefore hid them all. It puts this process's CUDA_VISIBLE_DEVICES back as the user had it.
func ShowGPUsAgain() {
	const name = "CUDA_VISIBLE_DEVICES"
	e := Env(os.Environ())
	if note := e.note(); note.Has(name) && note.Get(name) == "" && e.stillHas(name, note) {
		e.restore(name, note).apply(name)
	}
}

// apply makes the named variables of this process as they are in e.
func (e Env) apply(names ...string) {
	for _, name := range names {
		// Both fail only for a name that no environment can have.
		if value, isSet := e.Lookup(name); isSet {
			_ = os.Setenv(name, value)
		} else {
			_ = os.Unsetenv(name)
		}
	}
}

// setAgain reports whether a launcher has set a variable for this task, perhaps to the very
// value that berth gave it for another.
func (e Env) setAgain(name string) bool {
	if name == "CUDA_VISIBLE_DEVICES" {
		return e.Get("SLURM_GPUS_ON_NODE")+e.Get("SLURM_JOB_GPUS")+e.Get("SLURM_STEP_GPUS") != ""
	}
	return slices.Contains(torchrunSets, name) && e.Get("TORCHELASTIC_RUN_ID") != ""
}
