package run

// The claim of each attempt. Package sizing does the arithmetic.

import (
	"fmt"
	"maps"
	"slices"

	"github.com/berth/berth/internal/queue/jobs"
	"github.com/berth/berth/internal/queue/ledger"
	"github.com/berth/berth/internal/queue/settings"
	"github.com/berth/berth/internal/queue/sizing"
	"github.com/berth/berth/internal/text/size"
)

// A claim is the memory that one attempt asks for on each of its devices.
type claim struct {
	bytes int64  // 0 is whole GPUs, or nothing in host memory
	why   string // how berth chose it, or "" if the user did
	trim  sizing.Trim
	// largest is for whole GPUs: a smaller one is known not to be enough, so only the largest will do.
	largest bool
}

// claimOf returns what a job's next attempt asks for on any of devices. Calling history reads the
// earlier runs of the same script in the same folder.
func (req *request) claimOf(j *jobs.Job, devices []ledger.Device, history func() []jobs.Run) (c claim) {
	switch {
	case j.Raised:
		// It may be far too much, but the job is known to need what it had last time.
		took := j.Last.Ended.Sub(j.Last.Started)
		c = claim{bytes: j.Claim, trim: sizing.Trim{Allowed: j.Claim > 0, Floor: max(j.Last.Peak, j.Last.Claim), After: 2 * took}}
		c.largest = j.Claim == 0
		if req.MemAuto && j.Claim > 0 {
			c.bytes = max(c.bytes, req.guessFromOthers(j, devices, history()))
		}
	case req.MemAuto:
		c = req.guessClaim(j, devices, history())
	default:
		c = claim{bytes: req.mem(), largest: req.Mem == nil && j.Last.Cause == jobs.CauseOutOfMemory}
	}
	// Only for such a job is a wrong guess made good by another attempt.
	c.trim.Allowed = c.trim.Allowed && req.MemAuto && !j.Attached
	return c
}

func (req *request) guessClaim(j *jobs.Job, devices []ledger.Device, history []jobs.Run) claim {
	var runs []sizing.Run
	for _, run := range history {
		if run.Host == req.OnHost {
			runs = append(runs, sizingRun(run))
		}
	}
	most := req.largestClaim(devices)
	choice := sizing.Choose(jobs.RunArgs(j.Args), sweepOf(j), runs, most)
	if choice.Bytes == 0 && req.OnHost { // nobody can have the host to itself
		choice.Bytes = most
		if choice.Unseen {
			choice.Bytes = most / 2 / size.MiB * size.MiB
		}
	}
	why := fmt.Sprintf("--mem auto chose %s: %s", claimWords(choice.Bytes), choice.Why)
	return claim{bytes: choice.Bytes, why: why, trim: choice.Trim, largest: choice.Bytes == 0 && !choice.Unseen}
}

// guessFromOthers returns the claim that runs with other arguments suggest, or 0. Those that have
// ended since a job was first sized may show that it needs far more than its failure does.
func (req *request) guessFromOthers(j *jobs.Job, devices []ledger.Device, history []jobs.Run) int64 {
	args := jobs.RunArgs(j.Args)
	others := slices.DeleteFunc(slices.Clone(history), func(run jobs.Run) bool {
		return slices.Equal(run.Args, args) || wantsMore(run.Cause, run.Claim, run.Need)
	})
	if len(others) == 0 {
		return 0
	}
	return req.guessClaim(j, devices, others).bytes
}

func sizingRun(run jobs.Run) sizing.Run {
	state := sizing.Failed
	switch {
	case run.Running:
		state = sizing.Settled
	case run.Cause == "":
		state = sizing.Succeeded
	case wantsMore(run.Cause, run.Claim, run.Need):
		state = sizing.RanShort
	}
	return sizing.Run{Args: run.Args, Sweep: run.Sweep, State: state, Peak: run.Peak, PeakAt: run.PeakAt, Need: run.Need}
}

// wantsMore reports whether an attempt failed for lack of memory that a larger claim would give it.
func wantsMore(cause jobs.Cause, claim, need int64) bool {
	ranShort := cause == jobs.CauseOutOfMemory || cause == jobs.CauseOverClaim
	return ranShort && (need == 0 || need > claim)
}

// nextClaim returns the claim of the attempt that follows a failed one, which had asked
// for last. With extra, a detached job makes that attempt even if --retries allows no more.
func (o *Options) nextClaim(last claim, failed jobs.Outcome) (next claim, extra bool) {
	claims := o.Mem != nil || o.MemAuto
	hadTheLargest := failed.Whole && failed.Need == 0
	switch {
	case !claims || hadTheLargest:
		return last, false
	case wantsMore(failed.Cause, failed.Claim, failed.Need):
		return claim{bytes: failed.Need}, o.MemAuto
	case failed.Need > failed.Claim: // it outgrew its claim, whatever else went wrong
		return claim{bytes: failed.Need}, false
	}
	return last, false
}

func claimWords(bytes int64) string {
	if bytes == 0 {
		return "a whole GPU"
	}
	return size.Format(bytes)
}

// largestClaim returns the most that berth itself would claim on one of the devices. It leaves a
// little of the largest for a desktop, and more of the host, which is never empty.
func (o *Options) largestClaim(devices []ledger.Device) int64 {
	headroom := o.Headroom
	if admin, err := settings.Load(); err == nil {
		headroom = max(headroom, admin.Headroom)
	}
	var largest float64
	for _, d := range devices {
		total, _, _ := d.Memory() // one that cannot be read has no room
		share := 0.95
		if d.Host || d.Unified {
			share = 0.8
		}
		largest = max(largest, share*(float64(total)*(1-headroom)-float64(d.Reserved)))
	}
	return int64(largest) / size.MiB * size.MiB
}

// largestOf returns the count largest of devices, and all others of about their size, in their order.
func largestOf(devices []ledger.Device, count int) []ledger.Device {
	totals := map[string]int64{}
	for _, d := range devices {
		totals[d.UUID], _, _ = d.Memory() // one that cannot be read has no room
	}
	ascending := slices.Sorted(maps.Values(totals))
	least := ascending[max(0, len(ascending)-count)]
	least -= least / 20 // cards of one class differ a little
	return slices.DeleteFunc(slices.Clone(devices), func(d ledger.Device) bool { return totals[d.UUID] < least })
}
