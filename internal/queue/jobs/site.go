package jobs

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/berth/berth/internal/system/proc"
)

// A Site is where a job waits or runs. Each site has a dispatcher of its own.
type Site struct {
	Host    string
	Machine string // tells apart hosts of one name; may be empty
	Boot    string // the running kernel
	Scope   string // the SLURM allocation or container, or "" for the machine itself
	Ledger  string // the directory of its line
}

const slurmScope = "SLURM job "

// Here returns the site of this process, with the line in ledgerDir.
func Here(ledgerDir string) Site {
	site := here()
	site.Ledger = ledgerDir
	return site
}

var here = sync.OnceValue(func() Site {
	host, _ := os.Hostname()
	site := Site{Host: host, Boot: bootID(), Scope: scope()}
	if id, err := os.ReadFile("/etc/machine-id"); err == nil {
		site.Machine = digest("berth", string(id))[:8] // the id itself is confidential
	}
	return site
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

// IsHere reports whether this process is in the site, and so can start its dispatcher.
func (p Site) IsHere() bool { return p == Here(p.Ledger) }

// OnThisKernel reports whether the site's processes and locks belong to the running kernel.
func (p Site) OnThisKernel() bool { return p.Boot == here().Boot }

// OnThisMachine reports whether the site is on this machine, now or before a restart.
func (p Site) OnThisMachine() bool {
	return p.Host == here().Host && (p.Machine == "" || p.Machine == here().Machine)
}

// IsAllocation reports whether the site is a SLURM job.
func (p Site) IsAllocation() bool { return strings.HasPrefix(p.Scope, slurmScope) }

func (p Site) wasRestarted() bool { return p.OnThisMachine() && !p.OnThisKernel() }

// String gives "gpubox" or "node3 (SLURM job 812)".
func (p Site) String() string {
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
