package policy

import "math"

// Tuning is temporary.
type Tuning struct {
	Recency, PriorRuns, Unknown, LimitHigh, LimitLow, AgeFactor, Tail, TailScale                                         float64
	ShareFloor, SharePower, UrgentShare, TimeFloor, SizePower, Patience, AgePower, HeldTime, OwnLength, Base, Wide, Norm, Cap, Crowd, Slack, PriorLong, UseLong float64
}

// T is temporary.
var T = Tuning{Recency: 1, PriorRuns: 0.5, Unknown: 3600, LimitHigh: 0.5, LimitLow: 0.3, AgeFactor: 1.5, Tail: 1, TailScale: 1,
	ShareFloor: 0.02, SharePower: 0.6, UrgentShare: 0.3, TimeFloor: 600, SizePower: 0.7, Patience: 20000, AgePower: 2.5, HeldTime: 3600, OwnLength: 1, Base: 1, Wide: 0.5, Norm: 3, Cap: 1e9, Crowd: 0, Slack: 0, PriorLong: 20000}

func pow(x, y float64) float64 {
	if y == 1 {
		return x
	}
	if x == 1 { return 1 }
	if y == 2 { return x*x }
	if y == 3 { return x*x*x }
	if y == 0.5 { return math.Sqrt(x) }
	if y == 0 { return 1 }
	return math.Exp(y * math.Log(x))
}
