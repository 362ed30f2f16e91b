package run

import "github.com/berth/berth/internal/queue/jobs"

// A claim is the memory that one attempt asks for on each of its devices.
type claim struct {
	bytes int64  // 0 is whole GPUs, or nothing in host memory
	why   string // how berth chose it, or "" if the user did
}

// firstClaim returns the claim of a job that has not yet run short of memory. The job has
// the command args and belongs to sweep, which is "" outside one. Calling history reads
// the earlier runs of the same script in the same folder.
func (o *Options) firstClaim(args []string, sweep string, history func() []jobs.Run) claim {
	return claim{bytes: o.mem()}
}

// nextClaim returns the claim of the attempt that follows a failed one, which had asked
// for last. With extra, that attempt is made even if --retries allows no more.
func (o *Options) nextClaim(last claim, failed jobs.Outcome) (next claim, extra bool) {
	return last, false
}
