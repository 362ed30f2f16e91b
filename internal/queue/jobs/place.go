package jobs

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/berth/berth/internal/system/proc"
)

// A Place is where a job waits or runs. Each place has a dispatcher of its own.
type Place struct {
	Host    string
	Machine string // tells apart hosts of one name; may be empty
	Boot    string // the running kernel
	Scope   string // the SLURM allocation or container, or "" for the machine itself
	Ledger  string // the directory of its line
}

const slurmScope = "SLURM job "

// Here returns the place of this process, with the line in ledgerDir.
func Here(ledgerDir string) Place {
	place := here()
	place.Ledger = ledgerDir
	return place
}

var here = sync.OnceValue(func() Place {
	host, _ := os.Hostname()
	place := Place{Host: host, Boot: bootID(), Scope: scope()}
	if id, err := os.ReadFile("/etc/machine-id"); err == nil {
		place.Machine = digest("berth", string(id))[:8] // the id itself is confidential
	}
	return place
})

func scope() string {
	var parts []string
	// The shell of salloc has a job's id too, but runs on no node of the job.
	if id := os.Getenv("SLURM_JOB_ID"); id != "" && os.Getenv("SLURM_CPUS_ON_NODE") != "" {
		part := slurmScope + id
		if restarts := cmp.Or(os.Getenv("SLURM_RESTART_COUNT"), "0"); restarts != "0" {
			part += ", restart " + restarts
		}
		parts = append(parts, part)
	}
	if !proc.OnHost() {
		// The number of a namespace is soon used again, but not with the same first process.
		first := proc.Identify(1)
		parts = append(parts, "container "+digest(fmt.Sprint(first.NS, first.Start))[:8])
	}
	return strings.Join(parts, ", ")
}

// IsHere reports whether this process is in the place, and so can start its dispatcher.
func (p Place) IsHere() bool { return p == Here(p.Ledger) }

// OnThisKernel reports whether the place's processes and locks belong to the running kernel.
func (p Place) OnThisKernel() bool { return p.Boot == here().Boot }

// OnThisMachine reports whether the place is on this machine, now or before a restart.
func (p Place) OnThisMachine() bool {
	return p.Host == here().Host && (p.Machine == "" || p.Machine == here().Machine)
}

// IsAllocation reports whether the place is a SLURM job.
func (p Place) IsAllocation() bool { return strings.HasPrefix(p.Scope, slurmScope) }

func (p Place) wasRestarted() bool { return p.OnThisMachine() && !p.OnThisKernel() }

// String gives "gpubox" or "node3 (SLURM job 812)".
func (p Place) String() string {
	if p.Scope == "" || p.Scope == here().Scope {
		return p.Host
	}
	return p.Host + " (" + p.Scope + ")"
}

// shortBoot makes a boot's id fit to be the name of a file.
func shortBoot(id string) string { return digest(strings.TrimSpace(id))[:12] }

// hostAsBoot stands in where the kernel does not tell its boots apart.
func hostAsBoot() string {
	host, _ := os.Hostname()
	return shortBoot(host)
}
