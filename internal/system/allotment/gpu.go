package allotment

import (
	"slices"
	"strconv"
	"strings"
)

// GPUIndex returns which of its visible GPUs the task with a local rank should
// use. A task bound to one GPU gets 0; tasks that see the whole node's get one
// each, and share them evenly if there are too few. visible must be positive.
func GPUIndex(localRank, visible int) int { return localRank % visible }

// ListedGPUs returns how many GPUs CUDA_VISIBLE_DEVICES names, without asking a
// driver whether they exist. ok is false if the variable is not set.
func (j *Job) ListedGPUs() (n int, ok bool) { return j.Env.listedGPUs() }

func (e Env) listedGPUs() (n int, ok bool) {
	list, ok := e.Lookup("CUDA_VISIBLE_DEVICES")
	seen := map[string]bool{}
	for entry := range strings.SplitSeq(list, ",") {
		entry = strings.TrimSpace(entry)
		isIndex := entry != "" && '0' <= entry[0] && entry[0] <= '9'
		if !isIndex && !strings.HasPrefix(entry, "GPU-") && !strings.HasPrefix(entry, "MIG-") {
			break // a bad entry ends the list
		}
		if seen[entry] {
			return 0, ok // a repeat hides them all
		}
		seen[entry] = true
	}
	return len(seen), ok
}

// GrantedGPUs returns SLURM's numbers for the GPUs that it gave this step or
// job on this node.
func (j *Job) GrantedGPUs() []string {
	if !j.InSLURM {
		return nil
	}
	list := j.Env.Get("SLURM_STEP_GPUS")
	if job := j.Env.Get("SLURM_JOB_GPUS"); job != "" && (list == "" || !j.InStep) {
		list = job
	}
	return strings.FieldsFunc(list, func(c rune) bool { return c == ',' })
}

// MayUse reports whether a GPU that the driver shows belongs to the job. index
// is nvidia-smi's number for it, and visible how many the driver shows.
//
// SLURM names a job's GPUs in CUDA_VISIBLE_DEVICES, which the driver obeys. But
// it leaves that unset in a job without GPUs, which then sees everybody's
// unless the site hides them. A user's own value is believed as long as it shows
// no more than SLURM gave, or SLURM gave none: some sites do not schedule GPUs.
func (j *Job) MayUse(index, visible int) bool {
	if !j.InSLURM {
		return true
	}
	granted := j.GrantedGPUs()
	onNode, _ := strconv.Atoi(j.Env.Get("SLURM_GPUS_ON_NODE"))
	given := max(len(granted), onNode)
	if _, listed := j.ListedGPUs(); listed && len(granted) == 0 {
		return true
	}
	return given >= visible || slices.Contains(granted, strconv.Itoa(index))
}
