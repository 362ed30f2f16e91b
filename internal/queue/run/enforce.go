package run

// How a job is held to its claim. Under watch, its wrapper samples it and ends it if it takes
// room that is promised to another job: see package watch. Under driver it is watched too, but a
// library inside its processes refuses the allocation first.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/internal/driver"
	"github.com/berth/berth/internal/queue/cudalimit"
	"github.com/berth/berth/internal/queue/settings"
)

// The values of --enforce.
const (
	EnforceWatch  = "watch"
	EnforceDriver = "driver"
	EnforceOff    = "off"
)

// enforcement returns the mode that the user asked for, or else the administrator's default.
func (o *Options) enforcement() string {
	if o.Enforce != "" {
		return o.Enforce
	}
	admin, err := settings.Load()
	if err != nil { // the ledger reports it
		return EnforceWatch
	}
	return cmp.Or(admin.Enforce, EnforceWatch)
}

// checkEnforce says, before the job waits, where the driver cannot hold it to its claim. That is
// an error if the user asked for it, and a warning if it is the administrator's default.
func (r *runner) checkEnforce(c choice) error {
	if r.enforcement() != EnforceDriver {
		return nil
	}
	asked := r.Enforce != ""
	claims := r.Mem != nil || r.MemAuto
	switch {
	case asked && c.kind() != driver.CUDA:
		return fmt.Errorf("--enforce driver limits CUDA's memory, but this job would run on the %s; use --enforce watch", c.kind())
	case asked && !claims:
		return errors.New("--enforce driver holds a job to its claim, so it needs --mem")
	case c.kind() != driver.CUDA || !claims:
		return nil
	}
	err := cudalimit.Check()
	if err != nil && asked {
		return fmt.Errorf("--enforce driver cannot work here: %w; use --enforce watch", err)
	}
	if err != nil {
		r.warn(fmt.Sprintf("the default of --enforce driver cannot work here, so the job is only watched: %v", err))
	}
	return nil
}

// newLimit returns the driver's limit for this attempt, or nil if it has none.
func (a *attempt) newLimit(mode string, devices []driver.Device) (*cudalimit.Limit, error) {
	if mode != EnforceDriver || a.claim.bytes == 0 || a.grant.kind() != driver.CUDA {
		return nil, nil
	}
	if a.Enforce == "" && cudalimit.Check() != nil { // checkEnforce has warned
		return nil, nil
	}
	var uuids []string
	for _, d := range devices {
		uuids = append(uuids, d.Info().UUID)
	}
	return cudalimit.New(uuids, a.claim.bytes)
}

// limitSettings returns the assignments that put a command under limit, which may be nil.
func (r *runner) limitSettings(limit *cudalimit.Limit) []string {
	if limit == nil {
		return nil
	}
	before := cudalimit.Without(r.allotted.Env)
	return slices.DeleteFunc(limit.Environ(before), func(entry string) bool { return slices.Contains(before, entry) })
}
