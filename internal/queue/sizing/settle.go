package sizing

// A training job's memory rises in steps: a context, the weights, then the activations of the
// first batches. It may rest on a step for minutes while it reads its data. So a peak counts as
// settled only when it has stood for as long as it took to reach, while the GPU works. Without
// that sign it must stand much longer, unless runs like it have shown how long they take.

import (
	"time"

	"github.com/berth/berth/internal/text/size"
)

// A peak under contextBytes may be nothing but a CUDA context.
const contextBytes = size.GiB

// A Settler follows the memory of one running job.
type Settler struct {
	After time.Duration // see [Trim]
	Host  bool          // the memory is the host's

	Peak   int64
	PeakAt time.Duration // when it last grew by more than a fiftieth

	step    int64 // the peak at PeakAt
	worked  bool  // the GPU has been busy since
	settled bool
}

// Add takes a sample from so long after the job's start. Busy says that the job is known to be
// computing. It reports whether the peak has just settled, which it can do again after it grows.
func (s *Settler) Add(at time.Duration, used int64, busy bool) bool {
	s.Peak = max(s.Peak, used)
	if used > s.step+s.step/50 {
		s.step, s.PeakAt = used, at
		s.worked, s.settled = false, false
		return false
	}
	s.worked = s.worked || busy
	if s.settled || s.Peak == 0 || at < s.After || at-s.PeakAt < s.timeToStand() {
		return false
	}
	s.settled = true
	return true
}

// Settled reports whether the peak has settled and not grown since.
func (s *Settler) Settled() bool { return s.settled }

func (s *Settler) timeToStand() time.Duration {
	switch {
	case s.After > 0:
		return max(100*time.Millisecond, s.PeakAt/2)
	case s.worked:
		return min(max(time.Second, s.PeakAt), 5*time.Minute)
	case s.Host || s.Peak > contextBytes:
		return min(max(3*time.Second, 10*s.PeakAt), 15*time.Minute)
	}
	return min(max(time.Minute, 10*s.PeakAt), 15*time.Minute)
}
