package allotment

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/berth/berth/internal/system/hostlist"
)

// SLURM describes a job and, within it, a step: one run of srun. A process is
// on a login node (no allocation here), or is the job's script or shell (the
// whole of this node's allocation), or is a task of a step (a share of it).
// Job and step number their nodes differently, so a task reads only the step's
// variables.

// firstSpecialStep is the lowest id of the steps that are not runs of srun: the
// batch script, salloc's shell, ssh sessions.
const firstSpecialStep = 0xfffffff0

type allocation struct {
	cpusOnNode int   // 0 where SLURM has allocated nothing
	step       *step // nil unless this is a task
	staleStep  bool  // the variables of a step are set, but are not this process's
}

type step struct {
	id          int64
	firstHost   string
	node        int // this one's place in the step
	tasksOnNode int // 0 if unknown
}

func (r *reader) allocation() allocation {
	if r.env.Get("SLURM_CPUS_ON_NODE") == "" {
		return allocation{}
	}
	a := allocation{cpusOnNode: r.count("SLURM_CPUS_ON_NODE")}
	if id, ok := r.number("SLURM_STEP_ID", 0, math.MaxUint32); ok && id < firstSpecialStep {
		a.step = r.step(id)
		a.staleStep = a.step == nil
	}
	return a
}

// step returns the step with the given id, or nil if this is not one of its tasks.
func (r *reader) step(id int64) *step {
	const leftOver = "the SLURM_STEP_* variables are left over from the job that submitted this one"
	r.require("without it this is not a task of srun", "SLURM_STEP_NODELIST", "SLURM_NODEID", "SLURMD_NODENAME")
	hosts, err := hostlist.Parse(r.env.Get("SLURM_STEP_NODELIST"))
	if err != nil {
		r.ignore("SLURM_STEP_NODELIST", "the list %v", err)
		return nil
	}
	node, ok := r.index("SLURM_NODEID", maxCount)
	name := r.env.Get("SLURMD_NODENAME")
	if !ok || name == "" || hosts.Len() == 0 {
		return nil
	}
	if hosts.At(node) != name {
		r.ignore("SLURM_STEP_NODELIST", "its entry SLURM_NODEID=%d is not this node, %.60q; %s", node, name, leftOver)
		return nil
	}
	s := &step{id: id, firstHost: hosts.At(0), node: node}
	if s.tasksOnNode, ok = repeatedAt(r.env.Get("SLURM_STEP_TASKS_PER_NODE"), node); !ok {
		r.ignore("SLURM_STEP_TASKS_PER_NODE", "want a list like 4(x2),2 that covers node %d", node)
	}
	if r.inheritedStep(s, hosts.Len()) {
		r.ignore("SLURM_STEP_ID", "this is a batch script; %s", leftOver)
		return nil
	}
	return s
}

// inheritedStep spots a batch script that a task submitted and that landed on
// that step's first node. It looks like task 0, but of a step that cannot be
// this job's: one with more nodes than the job, or more tasks here than ids.
func (r *reader) inheritedStep(s *step, nodes int) bool {
	if r.env.Get("ENVIRONMENT") != "BATCH" || r.env.Get("SLURM_GTIDS") != "0" || r.heterogeneous() {
		return false
	}
	jobNodes := r.count("SLURM_JOB_NUM_NODES")
	widerThanJob := jobNodes > 0 && nodes > jobNodes
	return s.tasksOnNode > 1 || widerThanJob
}

func (r *reader) heterogeneous() bool {
	return r.count("SLURM_HET_SIZE") > 1 || r.count("SLURM_PACK_SIZE") > 1
}

// repeatedAt returns entry i of a list such as "4(x2),2", which means 4,4,2.
func repeatedAt(list string, i int) (value int, ok bool) {
	for entry := range strings.SplitSeq(list, ",") {
		times := "1"
		if before, after, found := strings.Cut(entry, "(x"); found {
			if times, found = strings.CutSuffix(after, ")"); !found {
				return 0, false
			}
			entry = before
		}
		n, err1 := strconv.ParseUint(entry, 10, 31)
		repeats, err2 := strconv.ParseUint(times, 10, 31)
		if err1 != nil || err2 != nil || repeats == 0 {
			return 0, false
		}
		if 0 <= i && i < int(repeats) {
			value = int(n)
		}
		i = max(-1, i-int(repeats))
	}
	return value, value > 0
}

// cpuShare returns the CPUs that SLURM means this task or script to use.
func (r *reader) cpuShare(a allocation) Limit {
	perTask := r.count("SLURM_CPUS_PER_TASK")
	switch {
	case a.cpusOnNode == 0:
		return Limit{FromSLURM, 0, "no allocation on this node"}
	case a.step == nil:
		return Limit{FromSLURM, int64(a.cpusOnNode), "SLURM_CPUS_ON_NODE"}
	case r.heterogeneous(): // every component gets the last one's value
		perTask = 0
	}
	tasks := a.step.tasksOnNode
	if tasks == 0 {
		return Limit{FromSLURM, int64(min(max(1, perTask), a.cpusOnNode)), "the least that a task has"}
	}
	share := max(1, a.cpusOnNode/tasks)
	if perTask > share {
		r.ignore("SLURM_CPUS_PER_TASK", "this step has %d for each task; pass --cpus-per-task to srun too", share)
	} else if perTask > 0 {
		return Limit{FromSLURM, int64(perTask), "SLURM_CPUS_PER_TASK"}
	}
	detail := fmt.Sprintf("SLURM_CPUS_ON_NODE (%d) over the step's tasks here (%d)", a.cpusOnNode, tasks)
	return Limit{FromSLURM, int64(share), detail}
}

// memoryShare returns the memory that SLURM gave the job on this node.
func (r *reader) memoryShare(a allocation) Limit {
	switch {
	case a.cpusOnNode == 0:
		return Limit{FromSLURM, 0, "no allocation on this node"}
	case a.step != nil && r.env.Get("SLURM_JOB_ID_HET_GROUP_1") != "":
		return Limit{FromSLURM, 0, "every component of a heterogeneous job gets the first one's figure"}
	}
	for _, v := range [...]struct{ name, times string }{
		{"SLURM_MEM_PER_NODE", ""},
		{"SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"},
		{"SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE"},
	} {
		times := int64(1)
		detail := v.name
		mib, _ := r.number(v.name, 0, maxCount) // 0 asks for all of the node's
		if mib > 0 && v.times != "" {
			times, _ = r.number(v.times, 0, maxCount)
			detail += " times " + v.times
		}
		if mib*times > math.MaxInt64>>20 {
			r.ignore(v.name, "no node has %s", detail)
		} else if mib*times > 0 {
			return Limit{FromSLURM, mib * times << 20, detail}
		}
	}
	return Limit{FromSLURM, 0, "not exported"}
}

// port returns a port that all tasks of the step agree on. It lies below the
// ports that the kernel hands out and torchrun's defaults. The steps of one job
// take consecutive ports, and the stride keeps jobs with near ids far apart.
func (r *reader) port(s *step) int {
	const first, count, stride = 17000, 11987, 7409
	job, _ := r.number("SLURM_JOB_ID", 0, math.MaxUint32)
	return first + int((job*stride+s.id)%count)
}
