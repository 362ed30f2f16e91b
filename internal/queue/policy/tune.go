package policy

import "math"

// Tuning is temporary.
type Tuning struct {
	Recency, PriorRuns, Unknown, LimitHigh, LimitLow, AgeFactor, Tail, TailScale                                         float64
	ShareFloor, SharePower, UrgentShare, TimeFloor, SizePower, Patience, AgePower, HeldTime, OwnLength, Base, Wide, Norm float64
}

// T is temporary.
var T = Tuning{Recency: 0.9, PriorRuns: 0.5, Unknown: 3600, LimitHigh: 0.5, LimitLow: 0.3, AgeFactor: 1.5, Tail: 1, TailScale: 1,
	ShareFloor: 0.02, SharePower: 0.6, UrgentShare: 0.3, TimeFloor: 600, SizePower: 0.7, Patience: 20000, AgePower: 2.5, HeldTime: 3600, OwnLength: 1, Base: 1, Wide: 0.5, Norm: 3}

func pow(x, y float64) float64 {
	if y == 1 {
		return x
	}
	return math.Exp(y * math.Log(x))
}
