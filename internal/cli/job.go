package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/driver/platform"
	"github.com/berth/berth/internal/queue/childenv"
	"github.com/berth/berth/internal/system/allotment"
	"github.com/berth/berth/internal/text"
	"github.com/berth/berth/internal/text/size"
)

func newJob(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "job",
		Short: "Show this task's cores, memory, rank and device",
		Long: `Show what the scheduler (SLURM, PBS, Torque, Grid Engine or LSF), the launcher
(srun, torchrun or mpiexec), the affinity mask and cgroups have given this process,
and the device that it should use. A malformed or stale variable is named on
standard error and ignored.

--export prints the variables that "berth run" would add, for a shell to evaluate.`,
		Example: `  srun berth job
  berth job --json
  eval "$(berth job --export)"`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	export := cmd.Flags().Bool("export", false, `print what "berth run" would set, as shell assignments`)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *export && *asJSON {
			return usageError(cmd, errors.New("give --export or --json, not both"))
		}
		j := a.readJob()
		if *export {
			vars := childenv.Vars(j, nil, childenv.VisibleGPUs(j, platform.Real()))
			return a.printf("%s", childenv.Script(j, vars))
		}
		p := childenv.Place(j, platform.Real())
		if p.Warning != "" {
			a.notef("%s", p.Warning)
		}
		if *asJSON {
			return a.printJSON(allotmentOf(j, p))
		}
		return a.printTable(allotmentTable(j, p))
	}
	return cmd
}

type allotmentJSON struct {
	coresJSON
	MemoryBytes      *int64  `json:"memory_bytes"`
	SLURMCPUs        *int64  `json:"slurm_cpus"`
	SLURMMemoryBytes *int64  `json:"slurm_memory_bytes"`
	Launcher         *string `json:"launcher"`
	Rank             int     `json:"rank"`
	WorldSize        int     `json:"world_size"`
	LocalRank        int     `json:"local_rank"`
	MasterAddr       *string `json:"master_addr"`
	MasterPort       *int    `json:"master_port"`
	Device           string  `json:"device"`
	Backend          *string `json:"backend"`
}

func allotmentOf(j *allotment.Job, p childenv.Placement) allotmentJSON {
	return allotmentJSON{
		coresJSON:        coresOf(j),
		MemoryBytes:      nullIfZero(j.Memory.Least().Amount),
		SLURMCPUs:        nullIfZero(j.CPUs.From(allotment.FromSLURM)),
		SLURMMemoryBytes: nullIfZero(j.Memory.From(allotment.FromSLURM)),
		Launcher:         nullIfZero(j.Launcher),
		Rank:             j.Rank,
		WorldSize:        j.WorldSize,
		LocalRank:        j.LocalRank,
		MasterAddr:       nullIfZero(j.MasterAddr),
		MasterPort:       nullIfZero(j.MasterPort),
		Device:           p.Device,
		Backend:          nullIfZero(p.Backend),
	}
}

func allotmentTable(j *allotment.Job, p childenv.Placement) text.Table {
	memory := "unknown"
	master := cmp.Or(j.MasterAddr, "none")
	device := p.Device
	if l := j.Memory.Least(); l.Amount > 0 {
		memory = fmt.Sprintf("%s (%s)", size.Format(l.Amount), l.From)
	}
	if j.MasterAddr != "" && j.MasterPort != 0 {
		master = net.JoinHostPort(j.MasterAddr, strconv.Itoa(j.MasterPort))
	}
	if p.Backend != "" {
		device += " (" + p.Backend + ")"
	}
	return text.Table{Rows: [][]string{
		{"cores", fmt.Sprintf("%d (%s)", j.Cores(), j.CPUs.Least().From)},
		{"workers", strconv.Itoa(j.Workers())},
		{"memory", memory},
		{"launcher", cmp.Or(j.Launcher, "none")},
		{"rank", fmt.Sprintf("%d of %d", j.Rank, j.WorldSize)},
		{"local rank", fmt.Sprintf("%d of %d", j.LocalRank, j.LocalWorldSize)},
		{"master", master},
		{"device", device},
	}}
}
