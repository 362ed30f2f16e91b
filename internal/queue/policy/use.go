package policy

// A user's recent use is GPU time that fades with HalfLife. The ledger and the simulator both keep it so.

import (
	"math"
	"time"
)

// Decay returns the part of a user's recent use that is still remembered after d.
func Decay(d time.Duration) float64 { return math.Exp2(-max(d, 0).Seconds() / HalfLife.Seconds()) }

// Accrued returns the recent use that comes of having held one device for the last d.
func Accrued(d time.Duration) time.Duration {
	return time.Duration((1 - Decay(d)) * float64(HalfLife) / math.Ln2)
}
