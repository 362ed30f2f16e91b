package allotment

// PBS, Torque, Grid Engine and LSF give a job slots on one or more hosts, and seldom confine it
// to them. Each lists the hosts with their slots, in a file or a variable, and also has a plain
// count. The list is right for this host, so the count serves only where the list says nothing.

import (
	"cmp"
	"strconv"
	"strings"
)

// otherSchedulerCPUs returns the CPUs that a scheduler other than SLURM gave the job on this
// host. The limit has no amount if there is no such job.
func (r *reader) otherSchedulerCPUs(s System) Limit {
	isSet := func(name string) bool { return r.env.Get(name) != "" }
	switch {
	case isSet("PBS_JOBID"), isSet("PBS_ENVIRONMENT"):
		return r.pbsCPUs(s)
	case isSet("LSB_JOBID"):
		return r.lsfCPUs(s)
	case isSet("NSLOTS") && (isSet("JOB_ID") || isSet("SGE_ROOT")):
		return r.gridEngineCPUs(s)
	}
	return Limit{}
}

// pbsCPUs serves OpenPBS, PBS Professional and Torque. Torque's node file has a line for each
// core. That of PBS has one for each MPI process, and NCPUS counts the threads of one.
func (r *reader) pbsCPUs(s System) Limit {
	var hosts slotList
	for host := range strings.FieldsSeq(s.readFile(r.env.Get("PBS_NODEFILE"))) {
		hosts.add(host, 1)
	}
	listed := Limit{FromPBS, hosts.on(s.Hostname), "this host's lines in PBS_NODEFILE"}
	threads := r.countLimit(FromPBS, "NCPUS")
	if threads.Amount > listed.Amount {
		return threads
	}
	return firstSet(listed, r.countLimit(FromPBS, "PBS_NUM_PPN"), r.perHost(FromPBS, "PBS_NP", "PBS_NUM_NODES"))
}

// gridEngineCPUs reads PE_HOSTFILE, whose lines start with a host and its slots.
func (r *reader) gridEngineCPUs(s System) Limit {
	var hosts slotList
	for line := range strings.Lines(s.readFile(r.env.Get("PE_HOSTFILE"))) {
		fields := strings.Fields(line)
		if len(fields) >= 2 && !hosts.addPairs(fields[:2]) {
			r.ignore("PE_HOSTFILE", "want a host and a number of slots at the start of each line")
		}
	}
	listed := Limit{FromGridEngine, hosts.on(s.Hostname), "this host's slots in PE_HOSTFILE"}
	return firstSet(listed, r.perHost(FromGridEngine, "NSLOTS", "NHOSTS"))
}

// lsfCPUs reads LSB_MCPU_HOSTS, which is "hostA 4 hostB 2", or LSB_HOSTS, which names a host
// once for each slot.
func (r *reader) lsfCPUs(s System) Limit {
	var counted, repeated slotList
	if !counted.addPairs(strings.Fields(r.env.Get("LSB_MCPU_HOSTS"))) {
		r.ignore("LSB_MCPU_HOSTS", "want hosts that are each followed by a number of slots")
		counted = slotList{}
	}
	for host := range strings.FieldsSeq(r.env.Get("LSB_HOSTS")) {
		repeated.add(host, 1)
	}
	return firstSet(
		Limit{FromLSF, counted.on(s.Hostname), "this host's slots in LSB_MCPU_HOSTS"},
		Limit{FromLSF, repeated.on(s.Hostname), "this host's entries in LSB_HOSTS"},
		r.countLimit(FromLSF, "LSB_DJOB_NUMPROC"),
	)
}

func (r *reader) countLimit(from, name string) Limit { return Limit{from, int64(r.count(name)), name} }

// perHost returns an even share of a count that is for the whole job.
func (r *reader) perHost(from, total, hosts string) Limit {
	limit := r.countLimit(from, total)
	if n := int64(r.count(hosts)); n > 1 && limit.Amount > 0 {
		limit.Amount = max(1, limit.Amount/n)
		limit.Detail += " over " + hosts
	}
	return limit
}

func firstSet(limits ...Limit) Limit {
	for _, limit := range limits {
		if limit.Amount > 0 {
			return limit
		}
	}
	return Limit{}
}

// A slotList counts a job's slots by host. Names are compared without their domains.
type slotList struct {
	first string
	slots map[string]int64
}

func shortName(host string) string {
	name, _, _ := strings.Cut(strings.ToLower(host), ".")
	return name
}

func (l *slotList) add(host string, slots int64) {
	if l.slots == nil {
		l.first = shortName(host)
		l.slots = map[string]int64{}
	}
	l.slots[shortName(host)] += slots
}

// addPairs adds words that are a host and its slots in turn, and reports whether they all were.
func (l *slotList) addPairs(words []string) bool {
	for ; len(words) >= 2; words = words[2:] {
		slots, err := strconv.ParseUint(words[1], 10, 31)
		if err != nil {
			return false
		}
		l.add(words[0], int64(slots))
	}
	return len(words) == 0
}

// on returns the slots of a host. One that the scheduler knows by another name is taken to be
// the first, where a job's script runs.
func (l *slotList) on(host string) int64 { return cmp.Or(l.slots[shortName(host)], l.slots[l.first]) }
