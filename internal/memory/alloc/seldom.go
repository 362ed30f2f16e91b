package alloc

import "time"

// Seldom returns a [Config.Memory] for one Pool that spares a burst of misses from
// measuring each time: while a quarter of the device is free, an answer stands for a
// moment. The driver must itself refuse what does not fit.
func Seldom(measure func() (total, free int64, err error), now func() time.Time) func() (total, free int64, err error) {
	const moment = 20 * time.Millisecond
	var total, free int64
	var until time.Time
	return func() (int64, int64, error) {
		if now().Before(until) {
			return total, free, nil
		}
		var err error
		if total, free, err = measure(); err == nil && free > total/4 {
			until = now().Add(moment)
		}
		return total, free, err
	}
}
