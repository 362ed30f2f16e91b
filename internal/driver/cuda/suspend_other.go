//go:build !linux

package cuda

import "time"

// timeSuspended is never called: berth supports CUDA only on Linux.
func timeSuspended() time.Duration { return 0 }
